"""Creating, addressing and writing a paged cache."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_mla import _checks as checks

_FORMATS = {"bf16": jnp.bfloat16, "fp16": jnp.float16}
_DEFAULT_DIM = 576


def _format_dtype(kv_format: str) -> Any:
    if not isinstance(kv_format, str) or kv_format.lower() not in _FORMATS:
        raise ValueError(f"kv_format is {kv_format!r}; expected one of {', '.join(map(repr, _FORMATS))}.")
    return _FORMATS[kv_format.lower()]


def init_kv_cache(
    pages: int, page_size: int, *, kv_format: str = "bf16", dim: int | None = None
) -> jax.Array:
    """Returns a cache of zeros, `[pages, page_size, 1, dim]`. `dim` is 576 by default."""
    shape = (
        checks.static_int("pages", pages, minimum=0),
        checks.static_int("page_size", page_size, minimum=1),
        1,
        checks.static_int("dim", _DEFAULT_DIM if dim is None else dim, minimum=1),
    )
    checks.expect_at_most("pages * page_size", shape[0] * shape[1], checks.INT32_MAX)
    return jnp.zeros(shape, _format_dtype(kv_format))


def concat_and_cache_mla(
    kv_c: checks.Split,
    k_pe: ArrayLike | None,
    k_cache: ArrayLike,
    slot_mapping: ArrayLike,
    *,
    kv_format: str | None = None,
    scale: ArrayLike | None = None,
) -> jax.Array:
    """Writes new rows into the cache. In place if the cache is donated.

    Args:
      kv_c: `[tokens, latent]`, or `[tokens, kv_heads, latent]`. Or a pair `(kv_c, k_pe)`.
      k_pe: `[tokens, rope]`, shared by all kv heads, or `[tokens, kv_heads, rope]`, or None.
      k_cache: `[pages, page_size, kv_heads, row]`. Columns past `latent + rope` keep their contents.
      slot_mapping: `[tokens]` slots, `page * page_size + offset`. One that is negative or past the cache is
        dropped. The others must be distinct.
      kv_format: Checked against the cache.
      scale: Must be None for these formats.

    Returns:
      The updated cache. Finite values too large for its dtype saturate.
    """
    cache = checks.float_array("k_cache", k_cache, "pages page_size kv_heads row")
    if kv_format is not None and _format_dtype(kv_format) != cache.dtype:
        raise ValueError(f"kv_format is {kv_format!r}, but k_cache has dtype {cache.dtype}.")
    if scale is not None:
        raise ValueError(f"scale is given, but a {cache.dtype} cache has none. Leave it as None.")
    checks.expect_at_most("pages * page_size", cache.shape[0] * cache.shape[1], checks.INT32_MAX)
    slots = checks.index_array("slot_mapping", slot_mapping, "tokens")
    if isinstance(kv_c, tuple) and len(kv_c) == 2 and k_pe is None:
        kv_c, k_pe = kv_c

    kv_heads, row = cache.shape[2:]
    parts = [_new_rows("kv_c", kv_c, len(slots), kv_heads, may_share=False)]
    if k_pe is not None:
        parts.append(_new_rows("k_pe", k_pe, len(slots), kv_heads, may_share=True))
    if (width := sum(part.shape[-1] for part in parts)) > row:
        raise ValueError(f"kv_c and k_pe are {width} wide together; k_cache's rows hold {row}.")
    return _write_rows(cache, parts, slots)


def _new_rows(name: str, value: Any, tokens: int, kv_heads: int, may_share: bool) -> jax.Array:
    rows = checks.float_array(name, value)
    if rows.ndim == 2 and (may_share or kv_heads == 1):
        checks.expect_shape(name, rows, "tokens columns", tokens=tokens)
        rows = rows[:, None]
    shared = may_share and rows.shape[1:2] == (1,)
    checks.expect_shape(
        name, rows, "tokens kv_heads columns", tokens=tokens, kv_heads=1 if shared else kv_heads
    )
    return rows


def _saturate(values: jax.Array, dtype: Any) -> jax.Array:
    largest = float(jnp.finfo(dtype).max)
    if float(jnp.finfo(values.dtype).max) > largest:
        values = values.astype(jnp.promote_types(values.dtype, jnp.float32))
        values = jnp.where(jnp.isinf(values), values, values.clip(-largest, largest))
    return values.astype(dtype)


@jax.jit
def _write_rows(cache: jax.Array, parts: list[jax.Array], slots: jax.Array) -> jax.Array:
    if cache.size == 0:
        return cache
    _, page_size, kv_heads, _ = cache.shape
    parts = [jnp.repeat(part, kv_heads, axis=1) if part.shape[1] < kv_heads else part for part in parts]
    rows = jnp.concatenate([_saturate(part, cache.dtype) for part in parts], axis=-1)
    return cache.at[slots // page_size, slots % page_size, :, : rows.shape[-1]].set(
        rows, mode="drop", wrap_negative_indices=False, out_sharding=_explicit_sharding(cache)
    )


def _explicit_sharding(array: jax.Array) -> Any:
    """Indexing an explicitly sharded array needs to be told how the result is sharded."""
    sharding = jax.typeof(array).sharding
    return sharding if sharding.mesh.explicit_axes else None


def logical_to_slots(
    positions: ArrayLike, block_table: ArrayLike, page_size: int, *, cu_seqlens_q: ArrayLike | None = None
) -> jax.Array:
    """Turns positions within requests into slots of the cache.

    Args:
      positions: `[batch, ...]`, or `[tokens, ...]` with `cu_seqlens_q`.
      block_table: `[batch, max_pages]`.
      page_size: Static.
      cu_seqlens_q: `[batch + 1]`. Request `i` owns the tokens from entry `i` up to entry `i + 1`.

    Returns:
      int32 slots in the shape of `positions`. The slot is `-1` for a position that is negative or past the
      table, for a token that no request owns, and for a page id that no cache can hold.
    """
    table = checks.index_array("block_table", block_table, "batch max_pages")
    positions = checks.index_array("positions", positions)
    page_size = checks.static_int("page_size", page_size, minimum=1)
    if positions.ndim == 0 or (cu_seqlens_q is None and len(positions) != len(table)):
        wanted = f"batch={len(table)}" if cu_seqlens_q is None else "tokens"
        raise ValueError(f"positions has shape {positions.shape}; expected [{wanted}, ...].")
    if cu_seqlens_q is not None:
        cu_seqlens_q = checks.index_array(
            "cu_seqlens_q", cu_seqlens_q, "batch+1", **{"batch+1": len(table) + 1}
        )
    return _look_up_slots(positions, table, cu_seqlens_q, page_size)


@functools.partial(jax.jit, static_argnums=3)
def _look_up_slots(
    positions: jax.Array, table: jax.Array, starts: jax.Array | None, page_size: int
) -> jax.Array:
    if table.size == 0:
        return jnp.full_like(positions, -1)
    request = jnp.arange(len(positions))
    if starts is not None:
        request = jnp.searchsorted(starts, request, side="right", method="compare_all") - 1
    request = request.reshape(-1, *(1,) * (positions.ndim - 1))
    page = table.at[request, positions // page_size].get(
        mode="fill", fill_value=-1, wrap_negative_indices=False, out_sharding=_explicit_sharding(positions)
    )
    addressable = (page >= 0) & (page < checks.INT32_MAX // page_size)
    return jnp.where(addressable, page * page_size + positions % page_size, -1)
