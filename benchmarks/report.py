"""Results as text. This needs neither a GPU nor torch."""

import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from benchmarks.case import OURS

Result = dict[str, Any]
"""Of one case, as `Trial.time` returns it."""


class Limits(NamedTuple):
    """The best that large copies and products reach on a card, which is less than its data sheet says."""

    terabytes_per_second: float
    teraflops: float
    fp8_teraflops: float

    def share(self, result: Result, contender: str = OURS) -> float:
        """The time that the bytes or the products need, whichever is longer, over the time taken."""
        teraflops = self.fp8_teraflops if result["fp8"] else self.teraflops
        floor = max(result["bytes"] / self.terabytes_per_second, result["flops"] / teraflops) / 1e6
        return floor / result["microseconds"][contender]


LIMITS = {"NVIDIA H100 80GB HBM3": Limits(3.1, 795, 1510)}


def others(results: Sequence[Result]) -> list[str]:
    """The other contenders, the baseline first."""
    return list(dict.fromkeys(name for r in results for name in r["microseconds"] if name != OURS))


def ratios(results: Sequence[Result], other: str) -> list[float]:
    times = (result["microseconds"] for result in results)
    return [own[other] / own[OURS] for own in times if other in own]


def line(result: Result) -> str:
    times = ", ".join(f"{name} {time:.1f} µs" for name, time in result["microseconds"].items())
    return "; ".join(filter(None, [f"{result['case']}: {times}", *result["problems"]]))


def problems(run: dict[str, Any]) -> list[str]:
    return [
        f"{suite}  {line(result)}"
        for suite, results in run["suites"].items()
        for result in results.values()
        if result["problems"]
    ]


def markdown(rows: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    rule = ["---"] * text_columns + ["---:"] * (len(rows[0]) - text_columns)
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], rule, *rows[1:]])


def table(results: Sequence[Result], limits: Limits, mean: bool) -> str:
    """With each other contender's time, and how many times ours that is."""
    names = others(results)
    rows = [["Case", f"{OURS} µs", "Share of limit", "GB/s", "TFLOP/s"]]
    rows[0] += [cell for name in names for cell in (f"{name} µs", "Ratio")]
    for result in results:
        times = result["microseconds"]
        ours = times[OURS]
        row = [
            result["case"],
            f"{ours:.1f}",
            f"{limits.share(result):.0%}",
            f"{result['bytes'] / ours / 1e3:.0f}",
        ]
        row.append(f"{result['flops'] / ours / 1e6:.0f}" if result["flops"] else "")
        for name in names:
            row += [f"{times[name]:.1f}", f"{times[name] / ours:.2f}"] if name in times else ["", ""]
        rows.append(row)
    if mean:
        means = (statistics.geometric_mean(ratios(results, name)) for name in names)
        rows.append(["Geometric mean", *[""] * 4, *(cell for mean in means for cell in ("", f"{mean:.2f}"))])
    return markdown(rows)
