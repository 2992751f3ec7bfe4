"""Checks the arguments that describe a cache."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_mla._cache.call import CACHE_AXES, expect_few_enough_slots
from jax_mla._cache.formats import FP8, Format
from jax_mla._core import checks


def cache_array(name: str, value: Any) -> jax.Array:
    value = checks.host_or_device_array(name, value)
    checks.expect_shape(name, value, CACHE_AXES)
    if 0 in value.shape[1:]:
        raise ValueError(
            f"{name} has shape {value.shape}; expected page_size, kv_heads and row of at least 1."
        )
    expect_few_enough_slots(value)
    return jnp.asarray(value)


def cache_scale(name: str, value: Any, *formats: Format) -> jax.Array | None:
    if value is not None and FP8 not in formats:
        raise ValueError(
            f"{name} is given, but only an 'fp8' cache has one, not {formats[0].name!r}. Leave it as None."
        )
    return checks.scalar_array(name, value)


def own_pages(batch: int) -> jax.Array:
    """The block table of a contiguous cache."""
    return jax.lax.broadcasted_iota(jnp.int32, (batch, 1), 0)


def block_table(name: str, cache: jax.Array, table: Any, batch: int) -> jax.Array:
    """The table of the cache argument `name`, in which None stands for one page a request."""
    if table is None and len(cache) < batch:
        raise ValueError(
            f"{name} has {len(cache)} pages; with block_table=None, expected one per request ({batch})."
        )
    given = own_pages(batch) if table is None else table
    checked = checks.index_array("block_table", given, "batch max_pages", batch=batch)
    expect_few_enough_keys(checked, cache)
    return checked


def expect_few_enough_keys(table: jax.Array, cache: jax.Array) -> None:
    checks.expect_at_most("max_pages * page_size", table.shape[1] * cache.shape[1], checks.MAX_KEYS)
