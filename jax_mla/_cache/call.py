"""The operands of the cache's operations."""

import math

import jax
import jax.numpy as jnp

from jax_mla._core import checks
from jax_mla._core.operands import Operands, operand

CACHE_AXES = "pages page_size kv_heads row"


def expect_few_enough_slots(cache: jax.Array) -> None:
    checks.expect_at_most("pages * page_size", math.prod(cache.shape[:2]), checks.INT32_MAX)


class ConvertOperands(Operands):
    cache: jax.Array = operand(jnp.number, CACHE_AXES)
    """A whole cache, of values or in a format."""
    scale: jax.Array | None = operand(jnp.float32, "one", default=None)
    """Of an `"fp8"` cache."""


class ReadOperands(ConvertOperands):
    slots: jax.Array = operand(jnp.int32, "tokens")
    """`NO_SLOT` reads as zeros, and `INVALID_SLOT` as NaN."""


class WriteOperands(ConvertOperands):
    nope: jax.Array = operand(jnp.floating, "tokens kv_heads columns")
    rope: jax.Array | None = operand(jnp.floating, "tokens kv_heads columns", default=None)
    """May have one head for all."""
    slots: jax.Array = operand(jnp.int32, "tokens")
    """One outside the cache is dropped."""


class CopyOperands(Operands):
    cache: jax.Array = operand(jnp.number, CACHE_AXES)
    source_slots: jax.Array = operand(jnp.int32, "tokens")
    target_slots: jax.Array = operand(jnp.int32, "tokens")
    """Outside the cache wherever the source is."""
