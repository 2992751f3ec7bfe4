"""Tables and charts. `python -m benchmarks.report RESULTS.json` redraws them without a GPU."""

import json
import statistics
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.case import OURS


def _others(results: dict[str, Any]) -> list[str]:
    return list(
        dict.fromkeys(name for case in results["cases"] for name in case["microseconds"] if name != OURS)
    )


def _speedup(case: dict[str, Any], other: str) -> float | None:
    times = case["microseconds"]
    return times[other] / times[OURS] if other in times else None


def table(results: dict[str, Any]) -> str:
    """A Markdown table, with each other contender's time and how many times ours that is."""
    others = _others(results)
    rows = [
        [
            "Case",
            f"{OURS} µs",
            "GB/s",
            "TFLOP/s",
            *(cell for name in others for cell in (f"{name} µs", "Ratio")),
        ]
    ]
    for case in results["cases"]:
        ours = case["microseconds"][OURS]
        row = [
            case["case"],
            f"{ours:.1f}",
            f"{case['bytes'] / ours / 1e3:.0f}",
            f"{case['flops'] / ours / 1e6:.0f}",
        ]
        for name in others:
            ratio = _speedup(case, name)
            row += [f"{case['microseconds'][name]:.1f}", f"{ratio:.2f}"] if ratio else ["", ""]
        rows.append(row)
    means = [
        statistics.geometric_mean(filter(None, (_speedup(c, name) for c in results["cases"])))
        for name in others
    ]
    rows.append(["Geometric mean", "", "", "", *(cell for mean in means for cell in ("", f"{mean:.2f}"))])

    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    lines = (" | ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)
    return f"{results['suite']} on {results['device']}\n\n" + "\n".join(f"| {line} |" for line in lines)


def chart(results: dict[str, Any], path: Path) -> None:
    """Bars of each contender's speed relative to the baseline, which is the first after ours."""
    cases, others = results["cases"], _others(results)
    names = [OURS, *others]
    baseline = others[0] if others else OURS
    cases = [case for case in cases if baseline in case["microseconds"]]
    figure = Figure(figsize=(9, 1.2 + 0.14 * len(names) * len(cases)), layout="constrained")
    axes = figure.subplots()
    height = 0.8 / len(names)
    for index, name in enumerate(names):
        speeds = [c["microseconds"][baseline] / c["microseconds"].get(name, float("inf")) for c in cases]
        bars = axes.barh([row + index * height for row in range(len(cases))], speeds, height, label=name)
        if name == OURS:
            axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    axes.set_yticks(
        [row + 0.4 - height / 2 for row in range(len(cases))], [c["case"] for c in cases], fontsize=8
    )
    axes.invert_yaxis()
    axes.margins(x=0.07, y=0.01)
    axes.set(xlabel=f"Speed relative to {baseline}", title=f"{results['suite']} on {results['device']}")
    axes.legend(loc="best")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    source = Path(sys.argv[1])
    stored = json.loads(source.read_text())
    print(table(stored))
    chart(stored, source.with_suffix(".png"))
