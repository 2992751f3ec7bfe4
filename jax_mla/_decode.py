"""Decode: a few queries per request against a paged cache."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_mla import _checks as checks
from jax_mla._backend import Backend, Implementation, choose_backend, on_backend, require_platform
from jax_mla._cuda import decode as cuda
from jax_mla._cuda import extension
from jax_mla._settings import DecodeSettings
from jax_mla._transforms import (
    Axes,
    Operands,
    distribute,
    fold_vmap,
    present,
    refuse_derivatives,
    vary_like,
    vary_together,
)
from jax_mla._xla import decode as xla

_MAX_KEYS = 2**30

_AXES = Axes(
    operands={
        "q": "batch _ heads _",
        "q_rope": "batch _ heads _",
        "cache": "_ _ _ _",
        "table": "batch _",
        "lengths": "batch",
        "sink": "heads",
        "cuts": "_ _",
        "stamp": "_",
    },
    results=("batch _ heads _", "batch heads _"),
    pools={"cache": "table"},
    hints=frozenset({"cuts", "stamp"}),
)
_PLAN_AXES = Axes(operands={"lengths": "_"}, results=("_ _", "_"))


def get_mla_metadata(
    cache_seqlens: ArrayLike | None = None,
    num_q_tokens_per_head_k: int | None = None,
    num_heads_k: int = 1,
    num_heads_q: int | None = None,
    is_fp8_kvcache: bool = False,
    topk: int | None = None,
) -> tuple[Any, Any]:
    """Plans how a decode step's work is split over the GPU, once for all layers.

    A plan only balances work: a stale one still gives the right result, and a call that it does not fit plans
    for itself.

    Args:
      cache_seqlens: `[batch]` lengths. Without them the result is `(None, None)`.
      num_q_tokens_per_head_k: `q_len * heads // kv_heads`.
      num_heads_k: `kv_heads`.
      num_heads_q, is_fp8_kvcache, topk: Accepted as in FlashMLA. The plan does not depend on them.

    Returns:
      `(tile_scheduler_metadata, num_splits)`, opaque, for `flash_mla_with_kvcache`.
    """
    if cache_seqlens is None:
        return None, None
    lengths = checks.index_array("cache_seqlens", cache_seqlens, "batch")
    rows = checks.static_int("num_q_tokens_per_head_k", num_q_tokens_per_head_k, minimum=0)
    kv_heads = checks.static_int("num_heads_k", num_heads_k, minimum=1)
    checks.expect_at_most("batch * q_len * heads", lengths.size * rows * kv_heads, checks.INT32_MAX)
    if extension.why_unavailable():
        # Only the kernels read a plan.
        return jnp.zeros((0, 2), jnp.int32), jnp.zeros(0, jnp.int32)
    return _plan(lengths, rows, kv_heads)


get_mla_decoding_metadata = get_mla_metadata


@functools.partial(jax.jit, static_argnums=(1, 2))
def _plan(lengths: jax.Array, rows: int, kv_heads: int) -> tuple[jax.Array, ...]:
    def no_plan(operands: Operands) -> tuple[jax.Array, ...]:
        return tuple(vary_like(jnp.zeros(s.shape, s.dtype), operands["lengths"]) for s in cuda.plan_shapes())

    def on_device(operands: Operands) -> tuple[jax.Array, ...]:
        return tuple(
            vary_like(x, operands["lengths"]) for x in cuda.plan(operands["lengths"], rows, kv_heads)
        )

    operation = on_backend("by_platform" if lengths.size and rows else "xla", on_device, no_plan)
    return distribute(operation, _PLAN_AXES, (rows, kv_heads))({"lengths": lengths})


def flash_mla_with_kvcache(
    q: checks.Split,
    k_cache: ArrayLike,
    block_table: ArrayLike | None,
    cache_seqlens: ArrayLike,
    head_dim_v: int,
    tile_scheduler_metadata: Any = None,
    num_splits: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool | None = None,
    indices: ArrayLike | None = None,
    attn_sink: ArrayLike | None = None,
    *,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Attends to cached latent rows.

    The key is a row's first `dim` columns, and the value its first `head_dim_v`. Not differentiable. A
    request gets NaN if its length is negative or beyond its table, or if a live page is outside the cache.

    Args:
      q: `[batch, q_len, heads, dim]`, or a pair `(nope, rope)`.
      k_cache: `[pages, page_size, kv_heads, row]`, with `row >= dim` and `kv_heads` dividing `heads`.
      block_table: `[batch, max_pages]`, or None to read page `i` for request `i`.
      cache_seqlens: `[batch]` lengths, including the new tokens.
      head_dim_v: Width of the values.
      tile_scheduler_metadata, num_splits: From `get_mla_metadata`. Without them the call plans for itself.
      softmax_scale: Static; `dim ** -0.5` by default.
      causal: Each query sees the keys up to its own position. The last query has the last key's.
      is_fp8_kvcache: Checked against the cache.
      indices: Must be None.
      attn_sink: `[heads]`. Scales the output by `1 / (1 + exp(sink - lse))`.
      implementation: `"cuda"`, `"xla"`, or None for the kernels where they can run.

    Returns:
      `out [batch, q_len, heads, head_dim_v]` and f32 `lse [batch, heads, q_len]`, which excludes the sink.
      A query without keys has zeros and `+inf`.
    """
    if indices is not None:
        raise NotImplementedError("indices is given, but this release has only dense decode.")
    q, q_rope = checks.split_array("q", q, "batch q_len heads dim")
    batch, q_len, heads, _ = q.shape
    dim = q.shape[-1] + (0 if q_rope is None else q_rope.shape[-1])
    cache = checks.float_array("k_cache", k_cache, "pages page_size kv_heads row")
    checks.expect_compatible_dtypes(q=q, k_cache=cache)
    if is_fp8_kvcache:
        raise ValueError(f"is_fp8_kvcache is True, but k_cache has dtype {cache.dtype}. Leave it as None.")
    pages, page_size, kv_heads, row = cache.shape
    if page_size == 0 or kv_heads == 0 or heads % kv_heads or row < dim:
        raise ValueError(
            f"k_cache has shape {cache.shape}; expected [pages, page_size, kv_heads, row] with "
            f"page_size >= 1, kv_heads dividing q's {heads} heads, and row at least q's dim of {dim}."
        )
    dim_v = checks.static_int("head_dim_v", head_dim_v, minimum=1)
    if dim_v > dim:
        raise ValueError(f"head_dim_v is {dim_v}; expected at most q's dim of {dim}.")

    table = None
    if block_table is not None:
        table = checks.index_array("block_table", block_table, "batch max_pages", batch=batch)
    elif pages < batch:
        raise ValueError(
            f"k_cache has {pages} pages; with block_table=None, expected one per request ({batch})."
        )
    elif pages > batch:
        table = _own_pages(batch)
    checks.expect_at_most(
        "max_pages * page_size", (1 if table is None else table.shape[1]) * page_size, _MAX_KEYS
    )
    checks.expect_at_most("pages * page_size", pages * page_size, checks.INT32_MAX)
    checks.expect_at_most("batch * q_len * heads", batch * q_len * heads, checks.INT32_MAX)

    operands = present(
        q=q,
        q_rope=q_rope,
        cache=cache,
        table=table,
        lengths=checks.index_array("cache_seqlens", cache_seqlens, "batch", batch=batch),
        sink=checks.sink_array(attn_sink, heads),
    )
    if tile_scheduler_metadata is not None and num_splits is not None:
        operands["cuts"] = checks.index_array("tile_scheduler_metadata", tile_scheduler_metadata, "cuts pair")
        operands["stamp"] = checks.index_array("num_splits", num_splits, "stamp")
    scale = checks.static_scale("softmax_scale", softmax_scale, dim)
    settings = DecodeSettings(dim, dim_v, scale, checks.static_flag("causal", causal))
    backend = choose_backend(implementation, lambda: cuda.why_unsupported(operands, settings))
    out, lse = _decode(operands, settings, backend)
    return out, lse


def _own_pages(batch: int) -> jax.Array:
    return jnp.arange(batch, dtype=jnp.int32)[:, None]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _decode(operands: Operands, settings: DecodeSettings, backend: Backend) -> tuple[jax.Array, ...]:
    kernel = fold_vmap(functools.partial(cuda.decode, settings=settings), _AXES)
    attend = on_backend(backend, kernel, functools.partial(xla.decode, settings=settings))

    def on_shard(operands: Operands) -> tuple[jax.Array, ...]:
        if "table" not in operands:
            operands = operands | {"table": vary_like(_own_pages(len(operands["q"])), operands["q"])}
        return attend(operands)

    # A contiguous cache is divided with the batch, and several kv heads with the heads.
    cache_axes = (
        f"{'_' if 'table' in operands else 'batch'} _ {'heads' if operands['cache'].shape[2] > 1 else '_'} _"
    )
    axes = dataclasses.replace(_AXES, operands={**_AXES.operands, "cache": cache_axes})
    message = "flash_mla_with_kvcache is not differentiable. Apply jax.lax.stop_gradient to its inputs."
    operation = refuse_derivatives(distribute(on_shard, axes, (settings, backend)), message)
    return operation(vary_together(operands | {"q": require_platform(backend, operands["q"])}))
