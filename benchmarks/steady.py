"""Heavy calls in bursts and under steady load, where the card lowers its clock to keep within its power."""

import dataclasses

from benchmarks import decode, prefill
from benchmarks.case import Case, Workload

_CASES: dict[str, Case] = {"prefill-forward": prefill.FORWARD[0], "decode": decode.MAIN[0]}


@dataclasses.dataclass(frozen=True)
class Load:
    first_of: str
    """The suite whose first case this is."""
    steady: bool = False

    def prepare(self) -> Workload:
        return dataclasses.replace(_CASES[self.first_of].prepare(), steady=self.steady)


MAIN = [Load(suite, steady) for suite in _CASES for steady in (False, True)]
