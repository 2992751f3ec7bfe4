"""Reports registers, spills and serialised wgmma from the log of a build with -Xptxas=-v.

Exits with 1 if any wgmma is serialised, or a kernel spills more than tools/known_spills.json allows.
"""

import argparse
import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from tools.names import readable

KNOWN_SPILLS = Path(__file__).with_name("known_spills.json")

_KERNEL = re.compile(
    r"Compiling entry function '(?P<symbol>\S+)' for '(?P<architecture>\w+)'"
    r".*?(?P<stores>\d+) bytes spill stores, (?P<loads>\d+) bytes spill loads"
    r".*?Used (?P<registers>\d+) registers",
    re.DOTALL,
)
_SERIALISED = re.compile(r"instructions are serialized due to (.*?) (?:in|for) the function '(\S+)'")


@dataclasses.dataclass(frozen=True)
class Usage:
    kernel: str
    registers: int
    spill_stores: int
    """In bytes, like `spill_loads`. A spill in a loop counts once."""
    spill_loads: int
    serialised_by: str | None

    def __str__(self) -> str:
        return f"{self.registers:9} {self.spill_stores:12} {self.spill_loads:11}  {self.kernel}"


def read_log(log: str) -> list[Usage]:
    causes = {symbol: cause for cause, symbol in _SERIALISED.findall(log)}
    found = list(_KERNEL.finditer(log))
    usages = (
        Usage(
            f"{kernel['architecture']} {name}",
            int(kernel["registers"]),
            int(kernel["stores"]),
            int(kernel["loads"]),
            causes.get(kernel["symbol"]),
        )
        for kernel, name in zip(found, readable([kernel["symbol"] for kernel in found]), strict=True)
    )
    return sorted(usages, key=lambda usage: usage.kernel)


def table(usages: Sequence[Usage]) -> str:
    return "\n".join(["Registers Spill stores Spill loads  Kernel", *map(str, usages)])


def faults(usages: Sequence[Usage], known: Mapping[str, int]) -> list[str]:
    return [
        *(f"{u.kernel}: wgmma is serialised by {u.serialised_by}" for u in usages if u.serialised_by),
        *(
            f"{u.kernel}: spills {u.spill_stores} bytes, up from {known.get(u.kernel, 0)}"
            for u in usages
            if u.spill_stores > known.get(u.kernel, 0)
        ),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.spills", description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("--all", action="store_true", help="also list the kernels that do not spill")
    parser.add_argument("--accept", action="store_true", help="make a full build's spills the known ones")
    arguments = parser.parse_args()
    usages = read_log(arguments.log.read_text(errors="replace"))
    if not usages:
        parser.error(f"{arguments.log} names no kernels; build from scratch with -Xptxas=-v, and pip's -v")

    spilling = [usage for usage in usages if usage.spill_stores]
    print(table(usages if arguments.all else spilling))
    print(f"{len(spilling)} of {len(usages)} kernels spill.")
    if arguments.accept:
        KNOWN_SPILLS.write_text(json.dumps({u.kernel: u.spill_stores for u in spilling}, indent=0) + "\n")
    if found := faults(usages, json.loads(KNOWN_SPILLS.read_text())):
        raise SystemExit("\n".join([*found, "To allow a spill that costs no time, run again with --accept."]))


if __name__ == "__main__":
    main()
