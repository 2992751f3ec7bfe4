"""Attention over latent rows: decode against a paged cache, dense or sparse."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_mla import _checks as checks
from jax_mla._backend import Implementation, choose_backend
from jax_mla._cuda import decode as cuda
from jax_mla._formats import E4M3, Format, format_of
from jax_mla._latent_op import attend
from jax_mla._masks import MaskRule, Owners
from jax_mla._settings import DecodeSettings
from jax_mla._transforms import Operands, present, replicated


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
      shared_prefix_len: A traced scalar. All requests start with this many keys on the same pages, which are
        then read once. Ignored with a window, a chunk or starts.
      implementation: `"cuda"`, `"xla"`, or None for the kernels where they can run.

    Returns:
      `out [batch, q_len, heads, head_dim_v]`, in bf16 for an FP8 `q`, and f32 `lse [batch, heads, q_len]`,
      which excludes the sink. A query without keys has zeros and `+inf`.
    """
    ragged = cu_seqlens_q is not None
    operands, dim = checks.latent_queries(
        q, "tokens heads dim" if ragged else "batch q_len heads dim", fp8=True
    )
    leading = dict(zip(["tokens"] if ragged else ["batch", "q_len"], operands["q"].shape, strict=False))
    batch, heads = len(operands["q"]), operands["q"].shape[-2]
    if ragged:
        operands = {name: part[:, None] for name, part in operands.items()}
        operands["cu_q"] = checks.boundaries("cu_seqlens_q", cu_seqlens_q)
        batch = len(operands["cu_q"]) - 1
    causal = checks.static_flag("causal", causal)
    rule = MaskRule.from_arguments(causal, window, chunk)
    invariant = checks.static_flag("enable_batch_invariant", enable_batch_invariant)
    operands["cache"], found = _cache(
        "k_cache", k_cache, kv_format, operands["q"], dim, sparse=indices is not None
    )
    formats = [found]
    if is_fp8_kvcache is not None and bool(is_fp8_kvcache) != found.is_quantised:
        raise ValueError(
            f"is_fp8_kvcache is {is_fp8_kvcache}, but k_cache's format is {found.name!r}. Leave it as None."
        )

    extra = {"extra_k_cache": extra_k_cache, "extra_indices_in_kvcache": extra_indices_in_kvcache}
    extra_options = {"extra_topk_length": extra_topk_length, "extra_kv_format": extra_kv_format}
    if indices is None:
        checks.expect_none("indices", topk_length=topk_length, **extra, **extra_options)
        operands |= checks.block_table(
            "k_cache", operands["cache"], block_table, cache_seqlens, batch, always=ragged
        )
        if cache_starts is not None:
            operands["starts"] = checks.index_array("cache_starts", cache_starts, "batch", batch=batch)
        if tree_mask is not None:
            axes = "tokens max_q_len" if ragged else "batch q_len q_len"
            tree = checks.bool_array("tree_mask", tree_mask, axes, **leading)
            operands["tree"] = tree[:, None] if ragged else tree
        if shared_prefix_len is not None:
            prefix = checks.index_array("shared_prefix_len", shared_prefix_len)
            checks.expect_scalar("shared_prefix_len", prefix)
            if "table" in operands and not (invariant or rule.is_local or "starts" in operands):
                operands["prefix"] = prefix.reshape(1)
        if tile_scheduler_metadata is not None and num_splits is not None and not ragged:
            operands["cuts"] = checks.index_array(
                "tile_scheduler_metadata", tile_scheduler_metadata, "cuts pair"
            )
            operands["stamp"] = checks.index_array("num_splits", num_splits, "stamp")
    elif causal:
        raise ValueError("causal is True, but indices already says which keys count. Pass causal=False.")
    else:
        masks = {"window": window, "chunk": chunk, "cache_starts": cache_starts, "tree_mask": tree_mask}
        for name, mask in (masks | {"shared_prefix_len": shared_prefix_len}).items():
            if mask is not None:
                raise ValueError(f"{name} is given, but indices already says which keys count. Leave it out.")
        operands |= _slot_list("", "indices", indices, topk_length, leading)
        if extra_k_cache is None:
            checks.expect_none("extra_k_cache", **extra, **extra_options)
        else:
            operands["extra_cache"], found = _cache(
                "extra_k_cache", extra_k_cache, extra_kv_format, operands["q"], dim, sparse=True
            )
            formats.append(found)
            operands |= _slot_list(
                "extra_", "extra_indices_in_kvcache", extra_indices_in_kvcache, extra_topk_length, leading
            )
        if ragged:
            operands = _without_boundaries(operands)

    operands |= present(
        sink=checks.sink_array(attn_sink, heads),
        descale_q=checks.scalar_array("descale_q", descale_q),
        descale_k=checks.cache_scale("descale_k", descale_k, *formats),
    )
    scale = checks.static_scale("softmax_scale", softmax_scale, dim)
    dim_v = checks.value_dim("head_dim_v", head_dim_v, dim)
    settings = DecodeSettings(dim, dim_v, scale, rule, tuple(formats), batch_invariant=invariant)
    backend = choose_backend(
        implementation, lambda: cuda.why_unsupported(operands, settings), needs_hopper=False
    )
    out, lse = attend(operands, settings, backend)
    return (out[:, 0], lse[..., 0]) if ragged else (out, lse)


def _cache(
    name: str, value: ArrayLike, kv_format: str | None, q: jax.Array, dim: int, sparse: bool
) -> tuple[jax.Array, Format]:
    cache = checks.cache_array(name, value)
    found = format_of(name, cache, dim, kv_format)
    if q.dtype == E4M3 and not found.is_quantised:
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
    prefix: str, name: str, indices: ArrayLike | None, lengths: ArrayLike | None, leading: dict[str, int]
) -> Operands:
    """`leading` has the names and sizes of the one or two axes before `topk`."""
    slots = checks.index_array(name, indices, " ".join([*leading, "topk"]), **leading)
    checks.expect_at_most("topk", slots.shape[-1], checks.MAX_TOPK)
    operands = {f"{prefix}indices": slots[:, None] if len(leading) == 1 else slots}
    if lengths is not None:
        operands[f"{prefix}lengths"] = checks.index_array(
            f"{prefix}topk_length", lengths, next(iter(leading)), **leading
        )
    return operands


@jax.jit
def _own_lengths(boundaries: jax.Array, lengths: jax.Array) -> jax.Array:
    owners = Owners.from_boundaries(replicated(boundaries), len(lengths))
    return jnp.where(owners.invalid, -1, jnp.where(owners.queries > 0, lengths, 0))


def _without_boundaries(operands: Operands) -> Operands:
    """Sparse queries are independent, so ragged ones differ from a batch only in their padding."""
    operands = dict(operands)
    boundaries = operands.pop("cu_q")
    for prefix in ("", "extra_"):
        if (indices := operands.get(f"{prefix}indices")) is not None:
            lengths = operands.get(f"{prefix}lengths", jnp.full(len(indices), indices.shape[2], jnp.int32))
            operands[f"{prefix}lengths"] = _own_lengths(boundaries, lengths)
    return operands
