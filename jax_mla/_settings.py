"""The static arguments of each operation, as both back ends receive them."""

import dataclasses
from typing import NamedTuple

import jax

from jax_mla._formats import Format
from jax_mla._masks import MaskRule
from jax_mla._transforms import Operands


@dataclasses.dataclass(frozen=True)
class DecodeSettings:
    dim: int
    dim_v: int
    scale: float
    rule: MaskRule
    formats: tuple[Format, ...]
    """Of the cache, and of the extra one if there is any."""
    wants_max_logits: bool = False


class View(NamedTuple):
    """Some columns of an operand, which may be packed with others."""

    operand: str
    first: int
    width: int

    def of(self, operands: Operands) -> jax.Array:
        return operands[self.operand][..., self.first : self.first + self.width]

    def dim(self, operands: Operands) -> int:
        """The width, with that of the operand's rope part if it has one."""
        rope = operands.get(f"{self.operand}_rope")
        return self.width + (0 if rope is None else rope.shape[-1])

    def tokens(self, operands: Operands) -> int:
        return operands[self.operand].shape[1]


@dataclasses.dataclass(frozen=True)
class PrefillSettings:
    q: View
    k: View
    v: View
    scale: float
    rule: MaskRule
    deterministic: bool
    wants_max_logits: bool
    attends_itself: bool
    """Every query is also a key with the same segment and position, so no query or key is left out."""
