"""Choosing the keys for sparse attention."""

import functools
import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_mla import _checks as checks
from jax_mla._backend import Backend, Implementation, choose_backend
from jax_mla._cuda import indexer as cuda
from jax_mla._formats import E4M3, FORMATS, FP8, Format, format_of
from jax_mla._indexer_op import choose_keys, key_limit, top_k
from jax_mla._masks import Owners, Sequences
from jax_mla._settings import IndexerSettings
from jax_mla._transforms import Operands, replicated


def top_k_indices(
    scores: ArrayLike,
    k: int,
    *,
    starts: ArrayLike | None = None,
    ends: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """The indices of each row's `k` largest scores, exactly.

    Ties go to the lower index. `-0` equals `0`, and NaN ranks above `+inf`.

    Args:
      scores: `[..., width]` floats.
      k: Static.
      starts, ends: `[...]`, or shapes that broadcast to it. Only indices in `[start, end)` are chosen.
      implementation: `"cuda"`, `"xla"`, or None for the kernel where it can run.

    Returns:
      int32 `[..., k]`, in ascending order. A row with fewer than `k` scores ends in `-1`.
    """
    values = checks.float_array("scores", scores)
    if values.ndim == 0:
        raise ValueError("scores has shape (); expected [..., width].")
    *leading, width = values.shape
    checks.expect_at_most("The number of scores in a row", width, checks.MAX_KEYS)
    checks.expect_at_most("The number of rows", math.prod(leading), checks.MAX_TOPK - 1)
    operands = {"scores": values}
    for name, limits in (("starts", starts), ("ends", ends)):
        if limits is not None:
            array = checks.index_array(name, limits)
            if array.ndim > len(leading) or any(
                n not in (1, m) for n, m in zip(array.shape[::-1], leading[::-1], strict=False)
            ):
                raise ValueError(
                    f"{name} has shape {array.shape}; expected one that broadcasts to {tuple(leading)}."
                )
            operands[name] = jnp.broadcast_to(array, leading)
    return top_k(
        operands,
        _count("k", k),
        choose_backend(implementation, lambda: cuda.why_no_top_k(values.dtype, width)),
    )


def lightning_indexer(
    q: ArrayLike,
    k: ArrayLike,
    weights: ArrayLike,
    topk: int,
    *,
    cu_seqlens_q: ArrayLike | None = None,
    cu_seqlens_kv: ArrayLike | None = None,
    k_scale: ArrayLike | None = None,
    block_table: ArrayLike | None = None,
    cache_seqlens: ArrayLike | None = None,
    causal: bool = True,
    implementation: Implementation | None = None,
) -> jax.Array:
    """For each query, the `topk` keys with the largest `sum_h weights[h] * relu(q[h] . k)`.

    Args:
      q: `[batch, q_len, heads, dim]`, or `[tokens, heads, dim]` with `cu_seqlens_q`. May be `float8_e4m3fn`,
        with its scale folded into `weights`.
      k: Packed keys `[tokens_kv, dim]`, which may be `float8_e4m3fn`. Or with `cache_seqlens`, a cache
        `[pages, page_size, 1, row]` of floats or in `"index_fp8"`.
      weights: In `q`'s shape, less its last axis.
      topk: Static.
      cu_seqlens_q: `[batch + 1]` boundaries of ragged queries.
      cu_seqlens_kv: `[batch + 1]` boundaries of packed keys. With a batch of one, all keys by default.
      k_scale: `[tokens_kv]`, the positive scales of packed FP8 keys; 1 by default.
      block_table: `[batch, max_pages]`, or None to read page `i` for request `i`.
      cache_seqlens: `[batch]` lengths, including the new tokens.
      causal: Each query chooses among the keys up to its own position. The last query has the last key's.
      implementation: `"cuda"`, `"xla"`, or None for the kernels where they can run.

    Returns:
      int32 positions within each request, in `q`'s leading axes and `topk`, chosen as by `top_k_indices`.
      Padding queries get only `-1`, and so does a request with a wrong length, boundary or page.
    """
    ragged = cu_seqlens_q is not None
    axes = "tokens heads" if ragged else "batch q_len heads"
    queries = checks.float_array("q", q, f"{axes} dim", True)
    *leading, dim = queries.shape
    checks.expect_at_most("The number of queries times heads", math.prod(leading), checks.INT32_MAX)
    head_weights = checks.float_array(
        "weights", weights, axes, **dict(zip(axes.split(), leading, strict=True))
    )
    operands = {"q": queries, "weights": head_weights.astype(jnp.float32)}
    batch = len(queries)
    if cu_seqlens_q is not None:
        operands = {name: array[:, None] for name, array in operands.items()}
        operands["cu_q"] = checks.boundaries("cu_seqlens_q", cu_seqlens_q)
        batch = len(operands["cu_q"]) - 1

    if cache_seqlens is None:
        checks.expect_none("cache_seqlens", block_table=block_table)
        keys, kv_format = _packed_keys(k, cu_seqlens_kv, k_scale, batch, dim)
    else:
        for name, value in (("cu_seqlens_kv", cu_seqlens_kv), ("k_scale", k_scale)):
            if value is not None:
                raise ValueError(f"{name} is for packed keys, and cache_seqlens for a cache; pass only one.")
        keys, kv_format = _paged_keys(k, block_table, cache_seqlens, batch, dim)
    operands |= keys
    checks.expect_compatible_dtypes(q=queries, k=operands["keys"])

    settings = IndexerSettings(_count("topk", topk), kv_format, shares_keys=math.prod(leading[:-1]) > batch)
    backend = choose_backend(
        implementation, lambda: cuda.why_no_indexer(queries, operands["keys"], key_limit(operands))
    )
    positions = _index(operands, settings, checks.static_flag("causal", causal), backend)
    return positions[:, 0] if ragged else positions


def _count(name: str, value: int) -> int:
    count = checks.static_int(name, value, minimum=0)
    checks.expect_at_most(name, count, checks.MAX_TOPK)
    return count


def _packed_keys(
    k: ArrayLike, boundaries: ArrayLike | None, scales: ArrayLike | None, batch: int, dim: int
) -> tuple[Operands, Format]:
    keys = checks.without_head_axis("k", checks.float_array("k", k, None, True), "tokens_kv dim", dim=dim)
    checks.expect_at_most("tokens_kv", len(keys), checks.MAX_KEYS)
    if boundaries is None and batch != 1:
        raise ValueError(
            f"cu_seqlens_kv is None with a batch of {batch}; pass it, or a cache and cache_seqlens."
        )
    given = [0, len(keys)] if boundaries is None else boundaries
    operands = {
        "keys": keys,
        "cu_kv": checks.index_array("cu_seqlens_kv", given, "batch+1", **{"batch+1": batch + 1}),
    }
    if scales is not None:
        if keys.dtype != E4M3:
            raise ValueError(
                f"k_scale is given, but only float8_e4m3fn keys have one, and k is {keys.dtype}."
            )
        operands["scales"] = checks.float_array("k_scale", scales, "tokens_kv", tokens_kv=len(keys)).astype(
            jnp.float32
        )
    return operands, FP8 if keys.dtype == E4M3 else Format(keys.dtype.name, keys.dtype, 0)


def _paged_keys(
    k: ArrayLike, table: ArrayLike | None, lengths: ArrayLike, batch: int, dim: int
) -> tuple[Operands, Format]:
    cache = checks.cache_array("k", k)
    kv_format = format_of("k", cache, dim, None)
    if cache.shape[2] != 1 or (kv_format.is_quantised and kv_format is not FORMATS["index_fp8"]):
        raise ValueError(
            f"k has dtype {cache.dtype} and shape {cache.shape}; expected a cache with one kv head, "
            "of floats or in 'index_fp8'."
        )
    return {"keys": cache, **checks.block_table("k", cache, table, lengths, batch, always=True)}, kv_format


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _index(operands: Operands, settings: IndexerSettings, causal: bool, backend: Backend) -> jax.Array:
    """Finds how many keys each query has, and where they are."""
    operands = dict(operands)
    (rows, q_len, _, _), keys = operands["q"].shape, operands["keys"]
    if "table" in operands:
        lengths, table = operands.pop("lengths"), operands["table"]
        is_live = jnp.arange(table.shape[1]) * keys.shape[1] < lengths[:, None]
        invalid = (is_live & ((table < 0) | (table >= len(keys)))).any(axis=1) | (
            lengths > key_limit(operands)
        )
        sources = jnp.arange(len(table), dtype=jnp.int32)
    else:
        boundaries = replicated(operands.pop("cu_kv"))[None]
        _, spans, invalid = Sequences.from_boundaries(boundaries, boundaries, len(keys), len(keys))
        sources, lengths, invalid = spans.start[0], spans.length[0], invalid[0]
    lengths = jnp.where(invalid, 0, lengths.clip(0))

    later_queries = q_len - 1 - jnp.arange(q_len, dtype=jnp.int32)[None]
    if "cu_q" in operands:
        owners = Owners.from_boundaries(replicated(operands.pop("cu_q")), rows)
        operands["sources"], lengths = (
            jnp.pad(replicated(x), (0, 1))[owners.request] for x in (sources, lengths)
        )
        lengths = jnp.where(owners.invalid, 0, lengths)
        later_queries = (owners.queries - 1 - owners.place).clip(0)[:, None]
    elif "table" not in operands:
        operands["sources"] = sources
    operands["ends"] = (lengths[:, None] - causal * later_queries).clip(0)
    return choose_keys(operands, settings, backend)
