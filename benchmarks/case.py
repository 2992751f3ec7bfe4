"""What a benchmark case provides."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

OURS = "jax_mla"
XLA = "XLA"
PLAIN = "Plain"
"""jax_mla doing the same work without the option under test."""


@dataclasses.dataclass
class Chain:
    """Back-to-back calls of one implementation, compiled, each on its own buffers."""

    launch: Callable[[], Any]
    """Enqueues all the calls."""
    wait: Callable[[Any], Any]
    """Takes what `launch` returned, and blocks until the GPU is done."""
    calls: int
    first_results: Sequence[Any]
    """The first call's results as torch tensors, to compare between implementations."""


@dataclasses.dataclass
class Workload:
    bytes: int
    """The least that a call must read and write."""
    flops: int
    contenders: dict[str, Callable[[], Chain]]
    """Ours, then the baseline, then any others."""


class Case(Protocol):
    def prepare(self) -> Workload: ...
