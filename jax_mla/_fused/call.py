"""The operands and settings of a projection's steps, and of the values' expansion."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_mla._cache.call import CACHE_AXES
from jax_mla._cache.formats import Format
from jax_mla._core.operands import Operands, operand
from jax_mla._fused.arguments import Pairing


class Cut(NamedTuple):
    """Where a part lies along its operand's last axis."""

    start: int
    heads: int
    """1 if the operand's own axis has them."""
    dim: int


class ProjectionOperands(Operands):
    first: jax.Array = operand(jnp.floating, "terms tokens heads width")
    second: jax.Array | None = operand(jnp.floating, "terms tokens heads width", default=None)
    members: jax.Array | None = operand(jnp.int32, "tokens span", default=None)
    """With these, `first` is the state that they pool, and its rows and series stand for tokens and heads."""
    gate_bias: jax.Array | None = operand(jnp.floating, "ratio series dim", default=None)
    weight: jax.Array | None = operand(jnp.floating, "dim", default=None)
    bias: jax.Array | None = operand(jnp.floating, "dim", default=None)
    cos: jax.Array | None = operand(jnp.floating, "tokens pairs", default=None)
    sin: jax.Array | None = operand(jnp.floating, "tokens pairs", default=None)
    k_up: jax.Array | None = operand(jnp.floating, "rank heads dim", default=None)
    cache: jax.Array | None = operand(jnp.number, CACHE_AXES, default=None)
    slots: jax.Array | None = operand(jnp.int32, "tokens", default=None)
    scale: jax.Array | None = operand(jnp.float32, "one", default=None)
    prefetch: jax.Array | None = operand(jnp.number, "size", default=None)
    """A hint for the whole launch, from its first projection."""

    def tokens_and_heads(self) -> tuple[int, ...]:
        return self.first.shape[1:3] if self.members is None else (len(self.members), 1)

    def parts(self) -> list[jax.Array]:
        return [self.first] if self.second is None else [self.first, self.second]


class ProjectionSettings(NamedTuple):
    cuts: tuple[Cut, ...]
    dtype: Any
    norm: str = "none"
    """Or `"rms"`, or `"centred"`."""
    epsilon: float = 0.0
    gain: float = 1.0
    pairing: Pairing = "interleaved"
    rope_start: int = 0
    kv_format: Format | None = None

    @property
    def dim(self) -> int:
        return sum(cut.dim for cut in self.cuts)


class ExpandOperands(Operands):
    latents: jax.Array = operand(jnp.floating, "tokens heads rank")
    v_up: jax.Array = operand(jnp.floating, "rank heads dim")
    prefetch: jax.Array | None = operand(jnp.number, "size", default=None)
