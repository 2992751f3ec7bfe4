"""Runs the tests marked `memcheck` under compute-sanitizer. Other arguments go to pytest."""

import argparse
import dataclasses
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
CHECKS = ("memcheck", "racecheck", "synccheck")

_SANITIZER = [
    *("compute-sanitizer", "--error-exitcode", "9", "--target-processes", "application-only"),
    # XLA's own kernels, and its probing calls that are expected to fail, are not of interest.
    *("--kernel-name", "kns=jax_mla", "--report-api-errors", "no"),
]
_PYTEST = [sys.executable, "-u", "-m", "pytest", "-p", "no:cacheprovider"]
# The first line of a report. Its other lines are indented, and pytest's banners have more equals signs.
_REPORT = re.compile(r"(?<!=)={9} (?!COMPUTE-SANITIZER|\w+ SUMMARY)(\S.*[^=\n])$", re.MULTILINE)


@dataclasses.dataclass
class Shard:
    """The sanitizer stalls pytest-xdist's workers, so the tests are dealt out to processes here."""

    check: str
    tests: list[str]
    log: Path

    def start(self) -> subprocess.Popen[bytes]:
        # Without -s, pytest would hide the reports of a test that passes.
        command = [*_SANITIZER, "--tool", self.check, *_PYTEST, "-vs", *self.tests]
        with self.log.open("w") as log:
            return subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log, start_new_session=True)

    def summary(self, status: int | None) -> str:
        text = self.log.read_text(errors="replace")
        reports = _REPORT.findall(text)
        passed = len(re.findall(r"\bPASSED\b", text))
        verdict = {None: "out of time", 0: "clean" if passed else "nothing ran"}.get(
            status, f"failed with status {status}"
        )
        first = (
            f"{self.log.name}: {verdict}; {passed} of {len(self.tests)} tests passed; {len(reports)} reports"
        )
        kinds = dict.fromkeys(re.sub(r"0x\w+", "0x", report)[:300] for report in reports)
        return "\n    ".join([first, *list(kinds)[:5]])


def _collect(pytest_arguments: list[str]) -> list[str]:
    command = [*_PYTEST, "--collect-only", "-q", "-m", "memcheck", "-k", "cuda or default", *pytest_arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stdout + done.stderr)
    return re.findall(r"^\S+\.py::.*", done.stdout, re.MULTILINE)


def _finish(process: subprocess.Popen[bytes], deadline: float) -> int | None:
    try:
        return process.wait(max(deadline - time.monotonic(), 0))
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)  # The sanitizer, and the pytest that it started.
        return None


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.sanitize", description=__doc__, allow_abbrev=False)
    parser.add_argument("--check", action="append", choices=CHECKS, help="the default is all three")
    parser.add_argument("--shards", type=int, default=4, help="processes for each check")
    parser.add_argument("--seconds", type=float, default=1800, help="stop then, and report what was found")
    parser.add_argument("--logs", type=Path, default=ROOT / "build" / "sanitizer", help="a folder")
    arguments, pytest_arguments = parser.parse_known_args()
    if not shutil.which(_SANITIZER[0]):
        parser.error(f"{_SANITIZER[0]} is not on the PATH; it comes with the CUDA toolkit")

    deadline, tests = time.monotonic() + arguments.seconds, _collect(pytest_arguments)
    count = min(arguments.shards, len(tests))
    arguments.logs.mkdir(parents=True, exist_ok=True)
    shards = [
        Shard(check, tests[index::count], arguments.logs / f"{check}-{index}.log")
        for check in arguments.check or CHECKS
        for index in range(count)
    ]
    processes = [shard.start() for shard in shards]
    try:
        statuses = [_finish(process, deadline) for process in processes]
    except KeyboardInterrupt:
        statuses = [_finish(process, deadline=0) for process in processes]
    print(*map(Shard.summary, shards, statuses), f"The logs are in {arguments.logs}.", sep="\n")
    raise SystemExit(any(status != 0 for status in statuses))


if __name__ == "__main__":
    main()
