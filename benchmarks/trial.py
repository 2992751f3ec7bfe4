"""One case's contenders: compiled, compared and timed."""

import dataclasses
import gc
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch

from benchmarks import timing
from benchmarks.case import Case, Chain, describe

_AGREEMENT = 0.02  # Rounding to bf16 accounts for about a quarter of it.
_FP8_AGREEMENT = 0.05  # FlashMLA rounds its probabilities to e4m3.
_ROW_AGREEMENT = 0.25  # One wrong row hardly moves the whole result's error.


@dataclasses.dataclass
class Difference:
    whole: float
    """The relative RMS difference."""
    worst_row: float
    """Likewise for a row. One that is smaller than usual is judged as if it had the usual size."""

    def is_small(self, fp8: bool) -> bool:
        return self.whole < (_FP8_AGREEMENT if fp8 else _AGREEMENT) and self.worst_row < _ROW_AGREEMENT

    def __str__(self) -> str:
        return f"{self.whole:.2g} overall and {self.worst_row:.2g} in the worst row"


def difference(results: Sequence[torch.Tensor], references: Sequence[torch.Tensor]) -> Difference:
    """The largest over the results that both sides give. NaN counts as an infinite difference."""
    whole = worst_row = 0.0
    for result, reference in zip(results, references, strict=False):
        exact = reference.to(result.device).float()
        sizes = exact.norm(dim=-1)
        errors = (result - exact).norm(dim=-1).nan_to_num(nan=torch.inf, posinf=torch.inf)
        whole = max(whole, float((errors.norm() / sizes.norm()).nan_to_num(nan=torch.inf, posinf=torch.inf)))
        worst_row = max(worst_row, float((errors / sizes.clamp(min=sizes.square().mean().sqrt())).max()))
    return Difference(whole, worst_row)


class Trial:
    """A contender that fails is noted in `problems`, and the others go on."""

    def __init__(self, case: Case):
        self.case, self.workload = case, case.prepare()
        self.chains: dict[str, Chain] = {}
        self.problems: list[str] = []

    def enter(self, name: str, build: Callable[[], Chain]) -> None:
        try:
            self.chains[name] = build()
        except Exception as error:
            traceback.print_exc()
            self.problems.append(f"{name} failed: {error!r:.300}")

    def check(self, name: str, reference: Chain, reference_name: str) -> Difference:
        found = difference(self.chains[name].first_results, reference.first_results)
        if not found.is_small(self.workload.fp8):
            self.problems.append(f"{name} and {reference_name} differ by {found}")
        return found

    def time(self) -> dict[str, Any]:
        measure = (
            timing.steady_microseconds_per_call if self.workload.steady else timing.microseconds_per_call
        )
        return {
            "case": describe(self.case),
            "bytes": self.workload.bytes,
            "flops": self.workload.flops,
            "fp8": self.workload.fp8,
            "microseconds": {name: round(time, 2) for name, time in measure(self.chains).items()},
            "problems": self.problems,
        }


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
