"""The static arguments of each operation, as both back ends receive them."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class DecodeSettings:
    dim: int
    dim_v: int
    scale: float
    causal: bool
