"""Checks the arguments of the top-k and the indexer, and finds each query's keys."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_mla._cache import checks as cache_checks
from jax_mla._cache.formats import FORMATS, FP8, Format, format_of
from jax_mla._core import checks
from jax_mla._core.backend import Backend, Implementation, choose_backend
from jax_mla._core.checks import E4M3
from jax_mla._core.mesh import replicated, sharded_like
from jax_mla._core.operands import Results
from jax_mla._core.ragged import RaggedTokens, Ranges, of_requests
from jax_mla._indexer import cuda
from jax_mla._indexer.call import IndexerOperands, IndexerSettings, TopKOperands
from jax_mla._indexer.op import choose_keys, top_k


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
    operands = TopKOperands(scores=values)
    operands.check_sizes()
    for name, limits in (("starts", starts), ("ends", ends)):
        if limits is not None:
            array = checks.index_array(name, limits)
            if array.ndim > len(leading) or any(
                n not in (1, m) for n, m in zip(array.shape[::-1], leading[::-1], strict=False)
            ):
                raise ValueError(
                    f"{name} has shape {array.shape}; expected one that broadcasts to {tuple(leading)}."
                )
            operands = operands.replace(**{name: jnp.broadcast_to(array, leading)})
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
    ends: ArrayLike | None = None,
    return_slots: bool = False,
    return_scores: bool = False,
    implementation: Implementation | None = None,
) -> Any:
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
      ends: One integer for each query, in `q`'s leading axes. Only keys before that position count. It
        narrows what `causal` and the lengths allow.
      return_slots: Adds a result: each key's row in the cache, as `logical_to_slots` gives it, or in the
        packed keys. It is `-1` where the position is.
      return_scores: Adds a last result: each key's f32 score, which has no gradient. It is `-inf` where the
        position is `-1`.
      implementation: `"cuda"`, `"xla"`, or None for the kernels where they can run.

    Returns:
      int32 positions within each request, in `q`'s leading axes and `topk`, chosen as by `top_k_indices`.
      Padding queries get only `-1`, and so does a request with a wrong length, boundary or page.
    """
    ragged = cu_seqlens_q is not None
    axes = "tokens heads" if ragged else "batch q_len heads"
    queries = checks.float_array("q", q, f"{axes} dim", True)
    *leading, dim = queries.shape
    checks.expect_few_enough_queries(queries)
    sizes = dict(zip(axes.split(), leading, strict=True))
    head_weights = checks.float_array("weights", weights, axes, **sizes).astype(jnp.float32)
    given_ends = checks.optional_index_array("ends", ends, axes.removesuffix(" heads"), **sizes)
    boundaries = checks.boundaries("cu_seqlens_q", cu_seqlens_q) if ragged else None
    batch = len(queries) if boundaries is None else len(boundaries) - 1

    if cache_seqlens is None:
        checks.expect_none("cache_seqlens", block_table=block_table)
        keys, kv_format = _packed_keys(k, cu_seqlens_kv, k_scale, batch, dim)
    else:
        for name, value in (("cu_seqlens_kv", cu_seqlens_kv), ("k_scale", k_scale)):
            if value is not None:
                raise ValueError(f"{name} is for packed keys, and cache_seqlens for a cache; pass only one.")
        keys, kv_format = _paged_keys(k, block_table, cache_seqlens, batch, dim)
    checks.expect_compatible_dtypes(q=queries, k=keys.cache)

    settings = IndexerSettings(
        _count("topk", topk),
        kv_format,
        shares_keys=math.prod(leading[:-1]) > batch,
        returns_slots=checks.static_flag("return_slots", return_slots),
        returns_scores=checks.static_flag("return_scores", return_scores),
    )
    backend = choose_backend(implementation, lambda: cuda.why_no_indexer(queries, keys.cache, keys.capacity))
    causal = checks.static_flag("causal", causal)
    chosen = _index(queries, head_weights, boundaries, given_ends, keys, settings, causal, backend)
    return chosen if len(chosen) > 1 else chosen[0]


def _count(name: str, value: int) -> int:
    count = checks.static_int(name, value, minimum=0)
    checks.expect_at_most(name, count, checks.MAX_TOPK)
    return count


class _PackedKeys(NamedTuple):
    cache: jax.Array
    """`[tokens_kv, dim]`."""
    boundaries: jax.Array | None
    scales: jax.Array | None

    @property
    def capacity(self) -> int:
        return len(self.cache)

    def locate(self) -> tuple[dict[str, Any], jax.Array]:
        """The operands that say where the keys are, and each request's length, which is 0 if invalid."""
        boundaries = jnp.array([0, self.capacity], jnp.int32) if self.boundaries is None else self.boundaries
        start, length, invalid = Ranges.from_boundaries(replicated(boundaries), self.capacity)
        operands = {"keys": self.cache[:, None, None], "scales": self.scales, "sources": start}
        return operands, jnp.where(invalid, 0, length)


class _PagedKeys(NamedTuple):
    cache: jax.Array
    table: jax.Array
    lengths: jax.Array

    @property
    def capacity(self) -> int:
        return self.table.shape[1] * self.cache.shape[1]

    def locate(self) -> tuple[dict[str, Any], jax.Array]:
        cache, table, lengths = self
        is_live = jnp.arange(table.shape[1], dtype=jnp.int32)[None] * cache.shape[1] < lengths[:, None]
        invalid = (is_live & ((table < 0) | (table >= len(cache)))).any(axis=1) | (lengths > self.capacity)
        return {"keys": cache, "table": table}, jnp.where(invalid, 0, lengths.clip(0))


_Keys = _PackedKeys | _PagedKeys


def _packed_keys(
    k: ArrayLike, boundaries: ArrayLike | None, scales: ArrayLike | None, batch: int, dim: int
) -> tuple[_Keys, Format]:
    keys = checks.without_head_axis("k", checks.float_array("k", k, None, True), "tokens_kv dim", dim=dim)
    checks.expect_at_most("tokens_kv", len(keys), checks.MAX_KEYS)
    if boundaries is None and batch != 1:
        raise ValueError(
            f"cu_seqlens_kv is None with a batch of {batch}; pass it, or a cache and cache_seqlens."
        )
    if scales is not None and keys.dtype != E4M3:
        raise ValueError(f"k_scale is given, but only float8_e4m3fn keys have one, and k is {keys.dtype}.")
    checked = _PackedKeys(
        keys,
        None if boundaries is None else checks.boundaries("cu_seqlens_kv", boundaries, batch),
        None
        if scales is None
        else checks.float_array("k_scale", scales, "tokens_kv", tokens_kv=len(keys)).astype(jnp.float32),
    )
    return checked, FP8 if keys.dtype == E4M3 else Format(keys.dtype.name, keys.dtype)


def _paged_keys(
    k: ArrayLike, table: ArrayLike | None, lengths: ArrayLike, batch: int, dim: int
) -> tuple[_Keys, Format]:
    cache = cache_checks.cache_array("k", k)
    kv_format = format_of("k", cache, dim, None)
    if cache.shape[2] != 1 or (kv_format.is_quantised and kv_format is not FORMATS["index_fp8"]):
        raise ValueError(
            f"k has dtype {cache.dtype} and shape {cache.shape}; expected a cache with one kv head, "
            "of floats or in 'index_fp8'."
        )
    checked_table = cache_checks.block_table("k", cache, table, batch)
    checked_lengths = checks.index_array("cache_seqlens", lengths, "batch", batch=batch)
    return _PagedKeys(cache, checked_table, checked_lengths), kv_format


@functools.partial(jax.jit, static_argnums=(5, 6, 7))
def _index(
    q: jax.Array,
    weights: jax.Array,
    boundaries: jax.Array | None,
    given_ends: jax.Array | None,
    keys: _Keys,
    settings: IndexerSettings,
    causal: bool,
    backend: Backend,
) -> Results:
    """Finds how many keys each query has, and where they are."""
    located, lengths = keys.locate()
    if boundaries is None:
        later_queries = q.shape[1] - 1 - jnp.arange(q.shape[1], dtype=jnp.int32)[None]
    else:
        q, weights, given_ends = jax.tree.map(lambda x: x[:, None], (q, weights, given_ends))
        tokens = RaggedTokens.from_boundaries(boundaries, len(q))
        sources = located.get("sources")
        sources = jnp.arange(len(lengths), dtype=jnp.int32) if sources is None else sources
        located["sources"] = of_requests(sources, tokens.request)
        lengths = jnp.where(tokens.invalid, 0, of_requests(lengths, tokens.request))
        later_queries = (tokens.request_size - 1 - tokens.place).clip(0)[:, None]
    ends = lengths[:, None] - int(causal) * later_queries
    if given_ends is not None:
        ends = jnp.minimum(sharded_like(ends, given_ends), given_ends)
    operands = IndexerOperands(q=q, weights=weights, ends=ends.clip(0), **located)
    chosen = choose_keys(operands, settings, backend)
    return tuple(part if boundaries is None else part[:, 0] for part in chosen)
