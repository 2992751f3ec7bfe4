"""Writes docs/performance.md and its charts from benchmarks/results.json and benchmarks/page.md."""

import argparse
import hashlib
import json
import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import report
from benchmarks.case import OURS

RESULTS = Path(__file__).with_name("results.json")
TEMPLATE = Path(__file__).with_name("page.md")
DOCS = Path(__file__).parents[1] / "docs"

HEADLINE = {
    "decode": "Dense decode",
    "decode-fp8": "FP8 decode",
    "sparse-decode": "Sparse decode",
    "sparse-prefill": "Sparse prefill",
    "prefill-forward": "Dense prefill, forward",
    "prefill-backward": "Dense prefill, backward",
}
_PLACEHOLDER = re.compile(r"\{\{ (.*?) \}\}")


class Page:
    """`{{ table decode }}` in the template stands for `self.table("decode")`."""

    def __init__(self, run: dict[str, Any]):
        if run["device"] not in report.LIMITS:
            raise SystemExit(f"Add the limits of {run['device']} to LIMITS in benchmarks/report.py.")
        self.run, self.limits = run, report.LIMITS[run["device"]]

    def text(self) -> str:
        def fill(placeholder: re.Match[str]) -> str:
            method, *arguments = placeholder[1].split()
            return getattr(self, method)(*arguments)

        return _PLACEHOLDER.sub(fill, TEMPLATE.read_text())

    def results(self, suite: str) -> list[report.Result]:
        results = [r for r in self.run["suites"].get(suite, {}).values() if OURS in r["microseconds"]]
        if not results:
            raise SystemExit(f"The page needs the suite {suite}. Measure it, and pass that file as well.")
        return results

    def provenance(self) -> str:
        versions = ", ".join(f"{name} {version}" for name, version in self.run["versions"].items())
        return f"commit `{self.run['commit']}` on one {self.run['device']}, with {versions}"

    def card_limits(self) -> str:
        return "{:g} TB/s from memory, {:,g} TFLOP/s in bf16 and {:,g} in FP8".format(*self.limits)

    def headline(self) -> str:
        rows = [["Operation", "Baseline", "Speed-up", "Range", "Median share of limit", "Best share"]]
        for suite, operation in HEADLINE.items():
            results = self.results(suite)
            shares = [self.limits.share(result) for result in results]
            for baseline in report.others(results)[:1]:
                ratios = report.ratios(results, baseline)
                speed = [
                    f"{statistics.geometric_mean(ratios):.2f}x",
                    f"{min(ratios):.2f} to {max(ratios):.2f}",
                ]
                rows.append(
                    [operation, baseline, *speed, f"{statistics.median(shares):.0%}", f"{max(shares):.0%}"]
                )
        return report.markdown(rows, text_columns=2)

    def table(self, *suites: str) -> str:
        results = [result for suite in suites for result in self.results(suite)]
        return report.table(results, self.limits, mean=suites[0] in HEADLINE)

    def chart(self, suite: str) -> str:
        return f"![The share of the card's limit that the {suite} cases reach](charts/{suite}.png)"

    def stamp(self, suite: str) -> str:
        """Kept in a chart's file, so that a test can tell which results it shows."""
        return hashlib.sha256(json.dumps([self.limits, self.results(suite)]).encode()).hexdigest()

    def draw(self, suite: str, path: Path) -> None:
        from matplotlib.figure import Figure  # Checking the page does without it.

        results = self.results(suite)
        names = [OURS, *report.others(results)[:1]]
        figure = Figure(figsize=(9, 1.3 + 0.17 * len(names) * len(results)), layout="constrained")
        axes, height = figure.subplots(), 0.8 / len(names)
        for index, name in enumerate(names):
            shares = [100 * self.limits.share(r, name) if name in r["microseconds"] else 0 for r in results]
            bars = axes.barh(
                [row + index * height for row in range(len(results))], shares, height, label=name
            )
            axes.bar_label(bars, fmt="%.0f", padding=2, fontsize=7)
        middles = [row + 0.4 - height / 2 for row in range(len(results))]
        axes.set_yticks(middles, [result["case"] for result in results], fontsize=8)
        axes.invert_yaxis()
        axes.margins(y=0.01)
        axes.set(
            xlim=(0, 105), xlabel="Share of the card's limit, %", title=f"{suite} on {self.run['device']}"
        )
        figure.legend(loc="outside lower right", ncols=len(names))
        figure.savefig(path, dpi=110, metadata={"Comment": self.stamp(suite)})

    def write(self, docs: Path) -> None:
        (docs / "performance.md").write_text(self.text())
        for suite in charted_suites():
            self.draw(suite, docs / "charts" / f"{suite}.png")

    def stale_files(self, docs: Path) -> list[str]:
        stale = [] if (docs / "performance.md").read_text() == self.text() else ["performance.md"]
        charts = {f"charts/{suite}.png": self.stamp(suite).encode() for suite in charted_suites()}
        return stale + [name for name, stamp in charts.items() if stamp not in (docs / name).read_bytes()]


def charted_suites() -> list[str]:
    return re.findall(r"\{\{ chart (\S+) \}\}", TEMPLATE.read_text())


def merge(runs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """A later run's cases replace an earlier one's."""
    merged: dict[str, Any] = runs[0] | {"suites": {}}
    for run in runs:
        for key in ("commit", "device", "versions"):
            if run[key] != merged[key]:
                raise SystemExit(
                    f"The page comes from one {key}, and these differ: {merged[key]}, {run[key]}."
                )
        for suite, results in run["suites"].items():
            merged["suites"].setdefault(suite, {}).update(results)
    return merged


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.page", description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, default=[RESULTS], help="new results, to store first")
    run = merge([json.loads(path.read_text()) for path in parser.parse_args().runs])
    Page(run).write(DOCS)
    RESULTS.write_text(json.dumps(run, indent=1) + "\n")
    if problems := report.problems(run):
        raise SystemExit(
            "\n".join(["The page is written, but these cases must be measured again:", *problems])
        )


if __name__ == "__main__":
    main()
