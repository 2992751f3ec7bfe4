"""Tunes a kernel: builds variants on any machine, then checks, times or profiles them on a GPU."""

import argparse
import functools
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping
from types import ModuleType

from benchmarks.case import OURS, Case, Subject, describe
from tools import spills, variants

# The benchmarks' other modules are imported where they are used, since building needs no torch.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch needs memory too.

_PORTABLE = "the portable path"


def build(arguments: argparse.Namespace) -> None:
    recipes = [variants.Recipe.parse(text) for text in arguments.variants]
    for recipe in recipes:
        recipe.files()  # A mistake in the last should not have to wait for the others.
    if not arguments.keep:
        shutil.rmtree(variants.VARIANTS, ignore_errors=True)
    for recipe in recipes:
        start = time.monotonic()
        usages = variants.build(recipe, arguments.operations.split(","), not arguments.all_shapes)
        print(
            f"{recipe.name}: compiled {len(usages)} kernels in {time.monotonic() - start:.0f} s", flush=True
        )
        if spilling := [usage for usage in usages if usage.spill_stores]:
            print(spills.table(spilling))
        for fault in spills.faults(usages, {usage.kernel: usage.spill_stores for usage in usages}):
            print(fault)


def _try_case(case: Case, libraries: Mapping[str, ModuleType], arguments: argparse.Namespace) -> list[str]:
    """Prints a line for each contender, and returns what went wrong."""
    import torch

    from benchmarks.trial import Trial

    trial, first = Trial(case), next(iter(libraries.values()))
    baselines = dict(trial.workload.contenders)
    ours = baselines.pop(OURS)
    for name, library in libraries.items():
        trial.enter(name, functools.partial(ours, Subject(library)))
    for name in () if arguments.no_baseline else baselines:
        trial.enter(name, functools.partial(baselines[name], Subject(first)))
    if not arguments.no_check:
        trial.enter(_PORTABLE, functools.partial(ours, Subject(first, "xla", calls=1)))
    portable = trial.chains.pop(_PORTABLE, None)

    times = trial.time()["microseconds"]
    for name, chain in trial.chains.items():
        leader = next(iter(times))
        line = f"  {name:20} {times[name]:10.2f} µs {times[name] / times[leader] - 1:+7.1%}"
        if portable:
            line += f"  error {trial.check(name, portable, _PORTABLE)}"
        if name in libraries and name != leader:
            same = all(map(torch.equal, chain.first_results, trial.chains[leader].first_results))
            line += f"; {'the same bits as' if same else 'other bits than'} {leader}"
        print(line, flush=True)
    return trial.problems


def run(arguments: argparse.Namespace) -> None:
    from benchmarks import suites
    from benchmarks.trial import release_memory

    names = arguments.variants.split(",") if arguments.variants else variants.built()
    if not names:
        raise SystemExit(f"{variants.VARIANTS} is empty. Run: python -m tools.tune build")
    libraries = {name: variants.load(name) for name in names}
    problems = []
    for suite, case in suites.select(arguments.cases):
        print(suite, describe(case), flush=True)
        problems += [f"{describe(case)}: {problem}" for problem in _try_case(case, libraries, arguments)]
        release_memory()
    if problems:
        raise SystemExit("\n".join(problems))


def profile(arguments: argparse.Namespace) -> None:
    # Leaving the clocks alone needs no privileges, and keeps the times those of the benchmarks.
    ncu = "ncu --clock-control none --profile-from-start off"
    target = [sys.executable, "-m", "tools.tune", "launch", arguments.variant, arguments.case]
    raise SystemExit(subprocess.call([*ncu.split(), *shlex.split(arguments.ncu), *target], cwd=variants.ROOT))


def launch(arguments: argparse.Namespace) -> None:
    import torch

    from benchmarks import suites

    _, case = suites.select([arguments.case])[0]
    print(describe(case), flush=True)
    chain = case.prepare().contenders[OURS](Subject(variants.load(arguments.variant), calls=1))
    with torch.cuda.profiler.profile():
        chain.wait(chain.launch())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.tune", description=__doc__)
    commands = parser.add_subparsers(required=True)

    command = commands.add_parser("build", help="build variants into build/variants")
    command.set_defaults(action=build)
    command.add_argument("operations", help="folders of csrc, with commas: prefill, or sparse,decode")
    command.add_argument("variants", nargs="+", help="NAME, or NAME='[FOLDER or COMMIT] [-DMACRO=VALUE ...]'")
    command.add_argument(
        "--all-shapes", action="store_true", help="also fp16, and dims other than DeepSeek V3's"
    )
    command.add_argument("--keep", action="store_true", help="keep the variants that were built before")

    command = commands.add_parser("run", help="check and time the variants")
    command.set_defaults(action=run)
    command.add_argument(
        "cases", nargs="+", help="SUITE or SUITE:FIELD=VALUE,..., as for python -m benchmarks"
    )
    command.add_argument("--variants", help="names with commas, `installed` among them. The first leads")
    command.add_argument("--no-baseline", action="store_true", help="leave out FlashMLA, cuDNN and the like")
    command.add_argument("--no-check", action="store_true", help="do not run the portable path")

    for action, summary in (profile, "one call under Nsight Compute"), (launch, "one call, for any profiler"):
        command = commands.add_parser(action.__name__, help=summary)
        command.set_defaults(action=action)
        command.add_argument("variant")
        command.add_argument("case", help="as for run; the first that fits is taken")
        if action is profile:
            command.add_argument(
                "--ncu", default="--set full", help="its options: --ncu='--set full -o report'"
            )

    arguments = parser.parse_args()
    arguments.action(arguments)


if __name__ == "__main__":
    main()
