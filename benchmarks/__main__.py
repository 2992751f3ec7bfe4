"""Runs benchmark suites on the GPU, checks that the contenders agree, and reports their speed."""

import argparse
import contextlib
import json
import re
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import report, suites
from benchmarks.case import Case
from benchmarks.workers import Workers


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "cases",
        nargs="*",
        default=list(suites.DOCUMENTED),
        help=f"{suites.SELECTION_HELP}. The default is those of docs/performance.md.",
    )
    parser.add_argument("--output", type=Path, help="a JSON file, rewritten after every case")
    parser.add_argument("--commit", help="what to record, where git cannot tell")
    parser.add_argument("--extras", action="store_true", help="also time plain XLA and jax.nn")
    parser.add_argument("--workers", type=int, default=4, help="processes; they share the GPU's memory")
    arguments = parser.parse_args()
    if arguments.output and not arguments.commit:
        status, arguments.commit = subprocess.getstatusoutput("git describe --always --dirty --exclude='*'")
        if status:
            parser.error("git cannot name the commit that is being measured; pass --commit")
    return arguments


def _run(
    chosen: Sequence[tuple[str, Case]], count: int, arguments: argparse.Namespace, results: dict[str, Any]
) -> list[tuple[str, Case]]:
    """Adds to `results`, and returns the cases that ran out of memory."""
    too_large, start = [], time.monotonic()
    with contextlib.closing(Workers(min(count, len(chosen)), arguments.extras)) as workers:
        results |= workers.machine()
        for (suite, case), result in zip(chosen, workers.measure([case for _, case in chosen]), strict=True):
            results["suites"].setdefault(suite, {})[result["case"]] = result
            print(f"{time.monotonic() - start:3.0f} s  {suite}  {report.line(result)}", flush=True)
            if arguments.output:
                arguments.output.write_text(json.dumps(results, indent=1) + "\n")
            if re.search("out of memory|RESOURCE_EXHAUSTED", str(result["problems"]), re.IGNORECASE):
                too_large.append((suite, case))
    return too_large


def main() -> None:
    arguments = _parse_arguments()
    results: dict[str, Any] = {"commit": arguments.commit, "device": None, "versions": None, "suites": {}}
    too_large = _run(suites.select(arguments.cases), arguments.workers, arguments, results)
    if too_large and arguments.workers > 1:
        _run(too_large, 1, arguments, results)
    if problems := report.problems(results):
        raise SystemExit("\n".join(problems))


if __name__ == "__main__":
    main()
