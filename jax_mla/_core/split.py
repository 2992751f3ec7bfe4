"""Inputs that come in two parts, `(nope, rope)`."""

import jax
import jax.numpy as jnp

from jax_mla._core.mesh import sharded_like
from jax_mla._core.softmax import common_dtype


def join_parts(nope: jax.Array, rope: jax.Array | None) -> jax.Array:
    """Concatenates a split input, whose rope part may have one head for all."""
    if rope is None:
        return nope
    parts = nope, sharded_like(jnp.broadcast_to(rope, (*nope.shape[:-1], rope.shape[-1])), nope)
    return jnp.concatenate([part.astype(common_dtype(*parts)) for part in parts], axis=-1)


def split_parts(whole: jax.Array, nope_width: int, is_split: bool) -> list[jax.Array]:
    """Undoes `join_parts`, as for a gradient."""
    return jnp.split(whole, [nope_width], axis=-1) if is_split else [whole]
