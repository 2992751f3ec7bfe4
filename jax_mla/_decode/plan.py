"""Planning a decode step."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_mla._core import checks, extension
from jax_mla._core.axes import Axes
from jax_mla._core.backend import on_backend
from jax_mla._core.mesh import vary_like
from jax_mla._core.operands import Results
from jax_mla._core.sharding import ShardOperation, distribute
from jax_mla._decode import cuda
from jax_mla._decode.call import PlanOperands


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
      num_heads_q, is_fp8_kvcache: Accepted as in FlashMLA. The plan does not depend on them.
      topk: Given for sparse decode, whose calls always plan for themselves.

    Returns:
      `(tile_scheduler_metadata, num_splits)`, opaque, for `flash_mla_with_kvcache`.
    """
    if cache_seqlens is None:
        return None, None
    lengths = checks.index_array("cache_seqlens", cache_seqlens, "batch")
    rows = checks.static_int("num_q_tokens_per_head_k", num_q_tokens_per_head_k, minimum=0)
    kv_heads = checks.static_int("num_heads_k", num_heads_k, minimum=1)
    checks.expect_at_most("batch * q_len * heads", lengths.size * rows * kv_heads, checks.INT32_MAX)
    checks.expect_at_most("q_len * heads", max(rows, 1) * kv_heads, checks.INT32_MAX)
    if topk is not None or extension.why_unavailable() or not extension.takes_hopper():
        # Only Hopper's dense kernels read a plan.
        return _empty_plan()
    return _plan(PlanOperands(lengths=lengths), rows, kv_heads)


get_mla_decoding_metadata = get_mla_metadata


@jax.jit
def _empty_plan() -> tuple[jax.Array, jax.Array]:
    return jnp.zeros((0, 2), jnp.int32), jnp.zeros(0, jnp.int32)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _plan(operands: PlanOperands, rows: int, kv_heads: int) -> Results:
    def no_plan(operands: PlanOperands) -> Results:
        return tuple(vary_like(jnp.zeros(s.shape, s.dtype), operands) for s in cuda.plan_shapes().values())

    def on_device(operands: PlanOperands) -> Results:
        return tuple(vary_like(x, operands) for x in cuda.plan(operands, rows, kv_heads))

    operation = on_backend("by_platform" if operands.lengths.size and rows else "xla", on_device, no_plan)
    axes = Axes.of(operands, ["cuts pair", "pair"], labels="")
    on_shard: ShardOperation[PlanOperands] = lambda operands, _: operation(operands)
    return distribute(on_shard, axes, (rows, kv_heads))(operands)
