"""The static arguments of each operation, as both back ends receive them."""

import dataclasses
import enum
from typing import NamedTuple

import jax

from jax_mla._cuda.extension import why_not_hopper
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
    batch_invariant: bool = False
    hopper: bool = dataclasses.field(default_factory=lambda: why_not_hopper() is None)


class Product(enum.Enum):
    """What to make of the products of queries with the rows that they pick."""

    ATTENTION_GRADIENTS = 0
    PROBABILITIES = 1
    INDEX_GRADIENTS = 2
    INDEX_SCORES = 3

    @property
    def is_backward(self) -> bool:
        return self in (Product.ATTENTION_GRADIENTS, Product.INDEX_GRADIENTS)


class IndexerSettings(NamedTuple):
    topk: int
    kv_format: Format
    shares_keys: bool
    """Whether there are more queries than requests."""
    wants_scores: bool = False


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
