"""Compares two builds' machine code, kernel by kernel. Exits with 1 if they differ in more than offsets."""

import argparse
import collections
import difflib
import enum
import re
import tempfile
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

import numpy as np
from rapidfuzz.distance import Levenshtein
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from tools.machine_code import Kernel, read_kernels

Pair = tuple[Kernel, Kernel]

_FARTHEST_MATCH = 0.3  # The share of instructions that two kernels do not have in common.
_NAME_WEIGHT = 0.01  # Instantiations of one template can be almost equal. Their names break the tie.


class Verdict(enum.Enum):
    SAME = "the same"
    OFFSETS = "the same but for constant-bank offsets"
    DIFFERENT = "different"


def without_offsets(instructions: Sequence[str]) -> list[str]:
    """A kernel reads its parameters from a constant bank, so moving a struct's member changes these."""
    offset = re.compile(r"(c\[0x\w+\]\s*\[(?:U?R\d+)?)\+?(?:-?0x\w+|U?RZ)?\]")
    return [offset.sub(r"\1]", line) for line in instructions]


def without_registers(instructions: Sequence[str]) -> list[str]:
    register = re.compile(r"\b(U?[RP]|B)\d+\b|\.reuse")
    return [register.sub(r"\1", line) for line in without_offsets(instructions)]


def _pair_by(key: Callable[[Kernel], Hashable], old: list[Kernel], new: list[Kernel]) -> list[Pair]:
    waiting = collections.defaultdict(list)
    for kernel in old:
        waiting[key(kernel)].append(kernel)
    return [(waiting[key(kernel)].pop(0), kernel) for kernel in new if waiting[key(kernel)]]


def _pair_nearest(old: list[Kernel], new: list[Kernel]) -> list[Pair]:
    if not old or not new:
        return []
    counts = [collections.Counter(without_registers(kernel.instructions)) for kernel in old + new]
    columns = {line: column for column, line in enumerate(set().union(*counts))}
    histograms = np.zeros((len(counts), len(columns)))
    for row, count in zip(histograms, counts, strict=True):
        row[[columns[line] for line in count]] = list(count.values())
    distances = cdist(histograms[: len(old)], histograms[len(old) :], "braycurtis")
    names = np.array([[Levenshtein.normalized_distance(a.name, b.name) for b in new] for a in old])
    chosen = linear_sum_assignment(np.minimum(distances, _FARTHEST_MATCH) + _NAME_WEIGHT * names)
    return [(old[i], new[j]) for i, j in zip(*chosen, strict=True) if distances[i, j] < _FARTHEST_MATCH]


def match(old: Sequence[Kernel], new: Sequence[Kernel]) -> list[Pair]:
    """Equal code counts for more than an equal name, since renumbering an enum swaps names."""
    stages: list[Callable[[list[Kernel], list[Kernel]], list[Pair]]] = [
        lambda *both: _pair_by(lambda kernel: (kernel.name, kernel.code), *both),
        lambda *both: _pair_by(lambda kernel: kernel.code, *both),
        lambda *both: _pair_by(lambda kernel: kernel.name, *both),
        lambda *both: _pair_by(lambda kernel: re.sub(r"\w+::", "", kernel.name), *both),
        _pair_nearest,
    ]
    pairs: list[Pair] = []
    for architecture in sorted({kernel.architecture for kernel in old}):
        for stage in stages:
            taken = {kernel for pair in pairs for kernel in pair}
            left = (
                [k for k in side if k.architecture == architecture and k not in taken] for side in (old, new)
            )
            pairs += stage(*left)
    return pairs


def judge(old: Kernel, new: Kernel) -> Verdict:
    if old.code == new.code:
        return Verdict.SAME
    # Equal text with unequal code means other branch targets or scheduling bits.
    moved = old.instructions != new.instructions
    if moved and without_offsets(old.instructions) == without_offsets(new.instructions):
        return Verdict.OFFSETS
    return Verdict.DIFFERENT


def _opcodes(kernel: Kernel) -> collections.Counter[str]:
    return collections.Counter(re.sub(r"^@\S+\s+|[. ].*", "", line) for line in kernel.instructions)


def how_different(old: Kernel, new: Kernel) -> str:
    edits, edits_without_registers = (
        Levenshtein.distance(form(old.instructions), form(new.instructions))
        for form in (without_offsets, without_registers)
    )
    changes = _opcodes(new)
    changes.subtract(_opcodes(old))
    largest = sorted(changes.items(), key=lambda item: -abs(item[1]))[:6]
    return (
        f"instructions {len(old.instructions)} -> {len(new.instructions)}, "
        f"{edits} edited ({edits_without_registers} ignoring register names); "
        f"registers {old.registers} -> {new.registers}; stack {old.stack_bytes} -> {new.stack_bytes}"
        + "".join(f"; {opcode} {count:+}" for opcode, count in largest if count)
    )


def report(old: Sequence[Kernel], new: Sequence[Kernel], arguments: argparse.Namespace) -> bool:
    """Prints the comparison, and returns whether the builds are equivalent."""
    pairs = match(old, new)
    totals: collections.Counter[str] = collections.Counter()
    for before, after in sorted(pairs, key=lambda pair: (pair[1].architecture, pair[1].name)):
        verdict = judge(before, after)
        totals[verdict.value] += 1
        if verdict is Verdict.DIFFERENT or arguments.verbose:
            print(f"{after.architecture} {after.name}: {verdict.value}")
            if before.name != after.name:
                print(f"    was {before.name}")
        if verdict is Verdict.DIFFERENT:
            print(f"    {how_different(before, after)}")
            if arguments.diff:
                left, right = (without_registers(kernel.instructions) for kernel in (before, after))
                print(*difflib.unified_diff(left, right, lineterm=""), sep="\n")
    matched = {kernel for pair in pairs for kernel in pair}
    for label, side in ("removed", () if arguments.partial else old), ("added", new):
        for kernel in side:
            if kernel not in matched:
                totals[label] += 1
                print(f"{kernel.architecture} {kernel.name}: {label}")
    print("Kernels:", ", ".join(f"{count} {label}" for label, count in totals.most_common()))
    return totals.keys() <= {Verdict.SAME.value, Verdict.OFFSETS.value}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.compare", description=__doc__)
    for side in ("old", "new"):
        parser.add_argument(
            side, type=Path, help="a library, an object file, a cubin, or a folder of .o files"
        )
    parser.add_argument("--match", default="", help="only new kernels whose name matches; implies --partial")
    parser.add_argument("--partial", action="store_true", help="the new build has only some of the kernels")
    parser.add_argument("--diff", action="store_true", help="print the instructions that differ")
    parser.add_argument("--verbose", action="store_true", help="also list the kernels that are the same")
    arguments = parser.parse_args()
    arguments.partial |= bool(arguments.match)

    with tempfile.TemporaryDirectory() as scratch:

        def read(path: Path, pattern: str = "") -> list[Kernel]:
            files = sorted(path.rglob("*.cu.o")) if path.is_dir() else [path]
            kernels = [k for k in read_kernels(files, Path(scratch)) if re.search(pattern, k.name)]
            if not kernels:
                parser.error(f"found no kernels in {path}")
            return kernels

        raise SystemExit(not report(read(arguments.old), read(arguments.new, arguments.match), arguments))


if __name__ == "__main__":
    main()
