"""Planning a decode step."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_mla import _checks as checks
from jax_mla._backend import on_backend
from jax_mla._cuda import decode as cuda
from jax_mla._cuda import extension
from jax_mla._transforms import Axes, Operands, distribute, vary_like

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
    if topk is not None or extension.why_unavailable() or extension.why_not_hopper():
        # Only Hopper's dense kernels read a plan.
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
    return distribute(lambda operands, _: operation(operands), _PLAN_AXES, (rows, kv_heads))(
        {"lengths": lengths}
    )
