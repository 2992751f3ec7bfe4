"""What a benchmark case provides."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

OURS = "jax_mla"
XLA = "XLA"
PLAIN = "Plain"
"""jax_mla doing the same work without the option under test."""


@dataclasses.dataclass(frozen=True)
class Subject:
    """The code under test."""

    library: Any
    """The jax_mla package, or a variant of it that tools/tune.py built."""
    implementation: Literal["cuda", "xla"] = "cuda"
    calls: int | None = None
    """The most calls to chain. One is enough for a result or a profile."""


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


Contenders = dict[str, Callable[[Subject], Chain]]


@dataclasses.dataclass
class Workload:
    bytes: int
    """The least that a call must read and write."""
    flops: int
    contenders: Contenders
    """Ours, then the baseline, then any others."""
    extras: Contenders = dataclasses.field(default_factory=dict)
    """Contenders that are slow to compile and far behind, and so run only on request."""
    fp8: bool = False
    """Whether the products' operands are FP8."""
    steady: bool = False
    """Whether to time it under steady load, and not in bursts."""


class Case(Protocol):
    def prepare(self) -> Workload: ...


def describe(case: Any) -> str:
    values = ((field, getattr(case, field.name)) for field in dataclasses.fields(case))
    return " ".join(f"{field.name}={value}" for field, value in values if value != field.default)
