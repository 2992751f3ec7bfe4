"""Checks decode's arguments, and chooses its mode."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_mla._cache import checks as cache_checks
from jax_mla._cache.formats import Format, format_of
from jax_mla._core import checks
from jax_mla._core.backend import Implementation, choose_backend
from jax_mla._core.masks import MaskRule
from jax_mla._core.ragged import RaggedTokens
from jax_mla._decode import cuda
from jax_mla._decode.call import DecodeOperands, DecodeSettings, DenseOperands, RaggedOperands, SparseOperands
from jax_mla._decode.op import attend


def flash_mla_with_kvcache(
    q: checks.Split,
    k_cache: ArrayLike,
    block_table: ArrayLike | None,
    cache_seqlens: ArrayLike | None,
    head_dim_v: int,
    tile_scheduler_metadata: Any = None,
    num_splits: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool | None = None,
    indices: ArrayLike | None = None,
    attn_sink: ArrayLike | None = None,
    extra_k_cache: ArrayLike | None = None,
    extra_indices_in_kvcache: ArrayLike | None = None,
    topk_length: ArrayLike | None = None,
    extra_topk_length: ArrayLike | None = None,
    *,
    descale_q: ArrayLike | None = None,
    descale_k: ArrayLike | None = None,
    kv_format: str | None = None,
    extra_kv_format: str | None = None,
    enable_batch_invariant: bool = False,
    cu_seqlens_q: ArrayLike | None = None,
    cache_starts: ArrayLike | None = None,
    window: int | None = None,
    chunk: int | None = None,
    tree_mask: ArrayLike | None = None,
    shared_prefix_len: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Attends to cached latent rows: all of each request's, or with `indices`, chosen ones.

    The key is a row's first `dim` columns, and the value its first `head_dim_v`. Not differentiable. A
    request gets NaN if a length is negative or beyond its table, or if a live page is outside the cache.

    Args:
      q: `[batch, q_len, heads, dim]`, or a pair `(nope, rope)`. May be `float8_e4m3fn`.
      k_cache: `[pages, page_size, kv_heads, row]`, in any format. `kv_heads` divides `heads`.
      block_table: `[batch, max_pages]`, or None to read page `i` for request `i`. Ignored with `indices`.
      cache_seqlens: `[batch]` lengths, including the new tokens. Ignored with `indices`.
      head_dim_v: Width of the values.
      tile_scheduler_metadata, num_splits: From `get_mla_metadata`. Without them the call plans for itself.
      softmax_scale: Static; `dim ** -0.5` by default.
      causal: Each query sees the keys up to its own position. The last query has the last key's.
      is_fp8_kvcache: Checked against the cache.
      indices: `[batch, q_len, topk]` slots. One outside the cache is skipped; a repeat counts again.
      attn_sink: `[heads]`. Scales the output by `1 / (1 + exp(sink - lse))`.
      extra_k_cache, extra_indices_in_kvcache: A second cache and its indices, in the same softmax.
      topk_length, extra_topk_length: `[batch]`. Only that many leading indices count.
      descale_q, descale_k: The scale of an FP8 `q`, and of an `"fp8"` cache. Positive; 1 by default.
      kv_format, extra_kv_format: Needed where two formats fit a cache.
      enable_batch_invariant: A request gets the same bits whatever else is in the batch, for equal `q_len`,
        heads and sharding. No plan changes them. Ignores `shared_prefix_len`, and takes more scratch.
      cu_seqlens_q: `[batch + 1]` boundaries of ragged queries. `q`, `indices`, `tree_mask` and both results
        then have one axis `tokens` for `batch` and `q_len`, and `topk_length` is `[tokens]`.
      cache_starts: `[batch]`. Keys before this position are skipped.
      window: Static. Keep keys less than this far away, on either side.
      chunk: Static. Keep keys with the same `position // chunk`.
      tree_mask: bool `[batch, q_len, q_len]` over the last `q_len` keys. All earlier keys are visible.
      shared_prefix_len: A traced scalar. A hint that all requests start with this many keys on the same
        pages. As far as the tables agree, those are read once. Ignored with a window, a chunk or starts.
      implementation: `"cuda"`, `"xla"`, or None for the kernels where they can run.

    Returns:
      `out [batch, q_len, heads, head_dim_v]`, in bf16 for an FP8 `q`, and f32 `lse [batch, heads, q_len]`,
      which excludes the sink. A query without keys has zeros and `+inf`.
    """
    queries = _Queries(q, cu_seqlens_q)
    causal = checks.static_flag("causal", causal)
    rule = MaskRule.from_arguments(causal, window, chunk)
    invariant = checks.static_flag("enable_batch_invariant", enable_batch_invariant)
    cache, found = _cache("k_cache", k_cache, kv_format, queries, sparse=indices is not None)
    formats = [found]
    if is_fp8_kvcache is not None and bool(is_fp8_kvcache) != found.is_quantised:
        raise ValueError(
            f"is_fp8_kvcache is {is_fp8_kvcache}, but k_cache's format is {found.name!r}. Leave it as None."
        )

    operands: DecodeOperands
    extra = {"extra_k_cache": extra_k_cache, "extra_indices_in_kvcache": extra_indices_in_kvcache}
    extra_options = {"extra_topk_length": extra_topk_length, "extra_kv_format": extra_kv_format}
    contiguous = (
        indices is None and block_table is None and cu_seqlens_q is None and len(cache) == queries.batch
    )
    if indices is None:
        checks.expect_none("indices", topk_length=topk_length, **extra, **extra_options)
        operands = _dense_operands(queries, cache, block_table, cache_seqlens, cache_starts, tree_mask)
        if shared_prefix_len is not None:
            prefix = checks.index_array("shared_prefix_len", shared_prefix_len)
            checks.expect_scalar("shared_prefix_len", prefix)
            if not (contiguous or invariant or rule.is_local or cache_starts is not None):
                operands = operands.replace(prefix=prefix.reshape(1))
        if tile_scheduler_metadata is not None and num_splits is not None and cu_seqlens_q is None:
            operands = operands.replace(
                cuts=checks.index_array("tile_scheduler_metadata", tile_scheduler_metadata, "cuts pair"),
                stamp=checks.index_array("num_splits", num_splits, "stamp"),
            )
    elif causal:
        raise ValueError("causal is True, but indices already says which keys count. Pass causal=False.")
    else:
        masks = {"window": window, "chunk": chunk, "cache_starts": cache_starts, "tree_mask": tree_mask}
        for name, mask in (masks | {"shared_prefix_len": shared_prefix_len}).items():
            if mask is not None:
                raise ValueError(f"{name} is given, but indices already says which keys count. Leave it out.")
        slots, counts = _slot_list(queries, "indices", indices, "topk_length", topk_length)
        operands = SparseOperands(
            q=queries.nope, q_rope=queries.rope, cache=cache, indices=slots, topk_length=counts
        )
        if extra_k_cache is None:
            checks.expect_none("extra_k_cache", **extra, **extra_options)
        else:
            extra_cache, found = _cache("extra_k_cache", extra_k_cache, extra_kv_format, queries, sparse=True)
            formats.append(found)
            slots, counts = _slot_list(
                queries,
                "extra_indices_in_kvcache",
                extra_indices_in_kvcache,
                "extra_topk_length",
                extra_topk_length,
            )
            operands = operands.replace(
                extra_cache=extra_cache, extra_indices=slots, extra_topk_length=counts
            )

    operands = operands.replace(
        sink=checks.sink_array(attn_sink, queries.heads),
        descale_q=checks.scalar_array("descale_q", descale_q),
        descale_k=cache_checks.cache_scale("descale_k", descale_k, *formats),
    )
    scale = checks.static_scale("softmax_scale", softmax_scale, queries.dim)
    dim_v = checks.value_dim("head_dim_v", head_dim_v, queries.dim)
    settings = DecodeSettings(queries.dim, dim_v, scale, rule, tuple(formats), contiguous, invariant)
    backend = choose_backend(implementation, lambda: cuda.why_unsupported(operands, settings))
    out, lse = attend(operands, settings, backend)
    return (out, lse) if cu_seqlens_q is None else (out.squeeze(1), lse.squeeze(2))


class _Queries:
    """The checked queries. Ragged ones get a `q_len` axis of 1."""

    def __init__(self, q: checks.Split, cu_seqlens_q: ArrayLike | None):
        axes = ["batch", "q_len"] if cu_seqlens_q is None else ["tokens"]
        nope, rope = checks.split_array("q", q, " ".join([*axes, "heads dim"]), True)
        checks.expect_few_enough_queries(nope)
        self.leading = dict(zip(axes, nope.shape, strict=False))
        self.boundaries = None if cu_seqlens_q is None else checks.boundaries("cu_seqlens_q", cu_seqlens_q)
        self.batch = len(nope) if self.boundaries is None else len(self.boundaries) - 1
        self.heads, self.dim = nope.shape[-2], checks.joint_dim(nope, rope)
        self.nope, self.rope = jax.tree.map(self.with_q_len, (nope, rope))

    def with_q_len(self, array: jax.Array) -> jax.Array:
        return array if self.boundaries is None else array[:, None]


def _dense_operands(
    queries: _Queries, cache: jax.Array, table: Any, lengths: Any, starts: Any, tree: Any
) -> DenseOperands:
    operands = DenseOperands(
        q=queries.nope,
        q_rope=queries.rope,
        cache=cache,
        table=cache_checks.block_table("k_cache", cache, table, queries.batch),
        lengths=checks.index_array("cache_seqlens", lengths, "batch", batch=queries.batch),
        starts=checks.optional_index_array("cache_starts", starts, "batch", batch=queries.batch),
    )
    if tree is not None:
        axes = "batch q_len q_len" if queries.boundaries is None else "tokens max_q_len"
        tree = checks.bool_array("tree_mask", tree, axes, **queries.leading)
        operands = operands.replace(tree=queries.with_q_len(tree))
    if queries.boundaries is None:
        return operands
    return RaggedOperands(**operands.arrays(), cu_seqlens_q=queries.boundaries)


def _cache(
    name: str, value: ArrayLike, kv_format: str | None, queries: _Queries, sparse: bool
) -> tuple[jax.Array, Format]:
    q, cache = queries.nope, cache_checks.cache_array(name, value)
    found = format_of(name, cache, queries.dim, kv_format)
    if q.dtype == checks.E4M3 and not found.is_quantised:
        raise TypeError(f"q is {q.dtype}, which needs a quantised cache, and {name} is {cache.dtype}.")
    checks.expect_compatible_dtypes(q=q, **{name: cache})
    if q.shape[2] % cache.shape[2] or (sparse and cache.shape[2] > 1):
        wanted = "of 1 with indices" if sparse else f"dividing q's {q.shape[2]} heads"
        raise ValueError(
            f"{name} has shape {cache.shape}; expected [pages, page_size, kv_heads, row] "
            f"with kv_heads {wanted}."
        )
    return cache, found


def _slot_list(
    queries: _Queries, name: str, indices: ArrayLike | None, length_name: str, topk_length: ArrayLike | None
) -> tuple[jax.Array, jax.Array | None]:
    leading = queries.leading
    slots = checks.index_array(name, indices, " ".join([*leading, "topk"]), **leading)
    checks.expect_at_most("topk", slots.shape[-1], checks.MAX_TOPK)
    counts = checks.optional_index_array(length_name, topk_length, next(iter(leading)), **leading)
    if queries.boundaries is not None:
        counts = _ragged_topk_length(queries.boundaries, slots, counts)
    return queries.with_q_len(slots), counts


@jax.jit
def _ragged_topk_length(boundaries: jax.Array, slots: jax.Array, topk_length: jax.Array | None) -> jax.Array:
    """Sparse queries are independent, so ragged ones differ from a batch only in their padding."""
    tokens = RaggedTokens.from_boundaries(boundaries, len(slots))
    counts = jnp.int32(slots.shape[1]) if topk_length is None else topk_length
    return jnp.where(tokens.invalid, -1, jnp.where(tokens.request_size > 0, counts, 0))
