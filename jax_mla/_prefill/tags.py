"""Turns segment ids and positions of any integer dtype into int32, without changing who attends whom."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_mla._core import checks
from jax_mla._core.mesh import replicated


def _narrowed(values: Any) -> Any:
    """As int32, if that is known to hold them."""
    on_host = isinstance(values, np.ndarray)
    fits = np.can_cast(values.dtype, np.int32) or (on_host and (checks.within_int32(values) == values).all())
    return values.astype(np.int32) if fits else values


def segment_ids(*all_ids: Any) -> list[jax.Array]:
    """Ids `[batch, tokens]` are equal afterwards exactly where they were before, across the arrays too."""
    narrowed = [_narrowed(ids) for ids in all_ids]
    if len({ids.dtype for ids in narrowed}) == 1 and narrowed[0].dtype.itemsize == 4:
        return [jnp.asarray(ids).view(jnp.int32) for ids in narrowed]
    return _ranks(
        [
            jax.jit(_words)(x) if isinstance(x, jax.Array) else list(map(jnp.asarray, _words(x)))
            for x in narrowed
        ]
    )


def _words(ids: Any) -> list[Any]:
    """32-bit words, which JAX has in every mode. The sign tells -1 from the largest unsigned value."""
    return [word.astype(np.uint32) for word in (ids < 0, ids >> 31 >> 1, ids)]


@jax.jit
def _ranks(words_of_arrays: list[list[jax.Array]]) -> list[jax.Array]:
    """Numbers the distinct ids of each row in ascending order."""
    words = [
        jnp.concatenate(list(map(replicated, parts)), axis=1) for parts in zip(*words_of_arrays, strict=True)
    ]
    index = jax.lax.broadcasted_iota(jnp.int32, words[0].shape, 1)
    *ascending, source = jax.lax.sort([*words, index], num_keys=len(words))
    is_new = jnp.stack([word != jnp.roll(word, 1, axis=1) for word in ascending]).any(axis=0)
    _, ranks = jax.lax.sort_key_val(source, jnp.cumsum(is_new, axis=1, dtype=jnp.int32))
    return jnp.split(ranks, np.cumsum([parts[0].shape[1] for parts in words_of_arrays])[:-1], axis=1)


def positions(name: str, values: Any) -> tuple[jax.Array, jax.Array | None]:
    """Returns them saturated, and which were outside int32, unless none can be."""
    values = _narrowed(values)
    if values.dtype == np.int32:
        return jnp.asarray(values), None
    if isinstance(values, np.ndarray):
        raise ValueError(
            f"{name} runs from {values.min():,} to {values.max():,}; expected values that fit int32. "
            "Count each sequence's positions from 0."
        )
    return _saturated(values)


@jax.jit
def _saturated(values: jax.Array) -> tuple[jax.Array, jax.Array]:
    clipped = checks.within_int32(values)
    return clipped.astype(jnp.int32), clipped != values
