"""Creating, writing, converting, reading and copying the rows of a paged cache."""

from typing import Any

import jax
from jax.typing import ArrayLike

from jax_mla._cache import op
from jax_mla._cache.call import ConvertOperands, CopyOperands, WriteOperands
from jax_mla._cache.checks import cache_array, cache_scale, expect_few_enough_keys
from jax_mla._cache.formats import Format, PackedFormat, format_of, named_format
from jax_mla._cache.slots import slots_of_positions
from jax_mla._core import checks

_DEFAULT_DIM = 576


def init_kv_cache(
    pages: int, page_size: int, *, kv_format: str = "bf16", dim: int | None = None
) -> jax.Array:
    """Returns a cache of zeros, `[pages, page_size, 1, row]`. `dim` is 576, or what a packed format holds."""
    chosen = named_format("kv_format", kv_format)
    dim = checks.static_int("dim", getattr(chosen, "dim", _DEFAULT_DIM) if dim is None else dim, minimum=1)
    pages, page_size = (
        checks.static_int("pages", pages, minimum=0),
        checks.static_int("page_size", page_size, minimum=1),
    )
    checks.expect_at_most("pages * page_size", pages * page_size, checks.INT32_MAX)
    _expect_to_fit(chosen, 1, dim)
    return op.empty_cache(pages, page_size, dim, chosen)


def _expect_to_fit(kv_format: Format, kv_heads: int, dim: int) -> None:
    if isinstance(kv_format, PackedFormat) and (kv_heads, dim) != (1, kv_format.dim):
        raise ValueError(
            f"kv_format {kv_format.name!r} holds one kv head with a dim of {kv_format.dim}, "
            f"not {kv_heads} with {dim}."
        )


def quantize_k_cache(k_cache: ArrayLike, kv_format: str, *, scale: ArrayLike | None = None) -> jax.Array:
    """Converts a cache of floats, `[pages, page_size, kv_heads, dim]`, to `kv_format`.

    `scale` is the one scale of an `"fp8"` cache, and 1 by default. Finite values too large for a format
    saturate, and infinities become NaN where it has no code for them.
    """
    values = checks.float_array("k_cache", cache_array("k_cache", k_cache))
    chosen = named_format("kv_format", kv_format)
    _expect_to_fit(chosen, *values.shape[2:])
    return op.quantize(ConvertOperands(cache=values, scale=cache_scale("scale", scale, chosen)), chosen)


def dequantize_k_cache(
    k_cache: ArrayLike, kv_format: str | None = None, *, scale: ArrayLike | None = None
) -> jax.Array:
    """Returns a cache's values, `[pages, page_size, kv_heads, dim]`: bf16 if it is quantised."""
    cache = cache_array("k_cache", k_cache)
    found = format_of("k_cache", cache, None, kv_format)
    return op.dequantize(ConvertOperands(cache=cache, scale=cache_scale("scale", scale, found)), found)


def concat_and_cache_mla(
    kv_c: checks.Split,
    k_pe: ArrayLike | None,
    k_cache: ArrayLike,
    slot_mapping: ArrayLike,
    *,
    kv_format: str | None = None,
    scale: ArrayLike | None = None,
) -> jax.Array:
    """Writes new rows into the cache, quantising as its format needs. In place if the cache is donated.

    Args:
      kv_c: `[tokens, latent]`, or `[tokens, kv_heads, latent]`. Or a pair `(kv_c, k_pe)`.
      k_pe: `[tokens, rope]`, shared by all kv heads, or `[tokens, kv_heads, rope]`, or None.
      k_cache: `[pages, page_size, kv_heads, row]`. Spare columns of a wide row keep their contents.
      slot_mapping: `[tokens]` slots, `page * page_size + offset`. One that is negative or past the cache is
        dropped. The others must be distinct.
      kv_format: Needed where two formats fit the cache.
      scale: The one scale of an `"fp8"` cache; 1 by default.

    Returns:
      The updated cache. Values are converted as by `quantize_k_cache`.
    """
    cache = cache_array("k_cache", k_cache)
    slots = _slot_list("slot_mapping", slot_mapping)
    if isinstance(kv_c, tuple) and len(kv_c) == 2 and k_pe is None:
        kv_c, k_pe = kv_c
    nope = _new_rows("kv_c", kv_c, len(slots), cache.shape[2], may_share=False)
    rope = None if k_pe is None else _new_rows("k_pe", k_pe, len(slots), cache.shape[2], may_share=True)
    found = format_of("k_cache", cache, checks.joint_dim(nope, rope), kv_format)
    scale = cache_scale("scale", scale, found)
    return op.write_rows(WriteOperands(cache=cache, scale=scale, nope=nope, rope=rope, slots=slots), found)


def _slot_list(name: str, value: ArrayLike, **sizes: int) -> jax.Array:
    slots = checks.index_array(name, value, "tokens", **sizes)
    checks.expect_at_most(f"The length of {name}", len(slots), checks.INT32_MAX)
    return slots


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


def copy_cache_rows(
    k_cache: ArrayLike, source_slots: ArrayLike, target_slots: ArrayLike, *, kv_format: str | None = None
) -> jax.Array:
    """Copies rows within a cache, bit for bit and in any format. In place if the cache is donated.

    All rows are read before any is written, so the sources and the targets may overlap.

    Args:
      k_cache: `[pages, page_size, kv_heads, row]`.
      source_slots, target_slots: `[tokens]`. A pair in which either slot is negative or past the cache is
        dropped. The targets of the others must be distinct.
      kv_format: Needed where two formats fit the cache.

    Returns:
      The updated cache.
    """
    cache = cache_array("k_cache", k_cache)
    sources = _slot_list("source_slots", source_slots)
    targets = _slot_list("target_slots", target_slots, tokens=len(sources))
    operands = CopyOperands(cache=cache, source_slots=sources, target_slots=targets)
    return op.copy_rows(operands, format_of("k_cache", cache, None, kv_format))


def gather_cache(
    k_cache: ArrayLike,
    block_table: ArrayLike,
    cu_seqlens: ArrayLike,
    num_tokens: int,
    *,
    cache_starts: ArrayLike | None = None,
    kv_format: str | None = None,
    scale: ArrayLike | None = None,
) -> jax.Array:
    """Reads requests' rows out of the cache and lays them end to end, for prefill over a cached context.

    Args:
      k_cache: `[pages, page_size, kv_heads, row]`.
      block_table: `[batch, max_pages]`.
      cu_seqlens: `[batch + 1]` boundaries of the requests in the result.
      num_tokens: Static; the rows of the result.
      cache_starts: `[batch]`. The position of each request's first row; 0 by default.
      kv_format, scale: As in `concat_and_cache_mla`.

    Returns:
      `[num_tokens, dim]`, or `[num_tokens, kv_heads, dim]` with several kv heads; bf16 if the cache is
      quantised. Rows outside the boundaries are zeros. Rows outside the table or the cache are NaN, as are
      those of a request whose boundaries descend or pass `num_tokens`.
    """
    cache = cache_array("k_cache", k_cache)
    found = format_of("k_cache", cache, None, kv_format)
    table = checks.index_array("block_table", block_table, "batch max_pages")
    expect_few_enough_keys(table, cache)
    count = checks.static_int("num_tokens", num_tokens, minimum=0)
    checks.expect_at_most("num_tokens", count, checks.INT32_MAX)
    return op.gather_rows(
        ConvertOperands(cache=cache, scale=cache_scale("scale", scale, found)),
        table,
        checks.boundaries("cu_seqlens", cu_seqlens, len(table)),
        checks.optional_index_array("cache_starts", cache_starts, "batch", batch=len(table)),
        found,
        count,
    )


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
      table, for a token that no request owns, for a request whose boundaries descend or pass the end, and
      for a page id that no cache can hold.
    """
    table = checks.index_array("block_table", block_table, "batch max_pages")
    positions = checks.index_array("positions", positions)
    page_size = checks.static_int("page_size", page_size, minimum=1)
    if positions.ndim == 0 or (cu_seqlens_q is None and len(positions) != len(table)):
        wanted = f"batch={len(table)}" if cu_seqlens_q is None else "tokens"
        raise ValueError(f"positions has shape {positions.shape}; expected [{wanted}, ...].")
    checks.expect_at_most("page_size", page_size, checks.INT32_MAX)
    checks.expect_at_most("The length of positions", len(positions), checks.INT32_MAX)
    boundaries = None if cu_seqlens_q is None else checks.boundaries("cu_seqlens_q", cu_seqlens_q, len(table))
    return slots_of_positions(positions, table, boundaries, page_size)
