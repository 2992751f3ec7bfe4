"""Checks the arguments of the indexer's loss, and finds each query's keys."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_mla._core import checks
from jax_mla._core.backend import Implementation, choose_backend
from jax_mla._core.mesh import sharded_like
from jax_mla._core.split import join_parts
from jax_mla._loss import cuda, op
from jax_mla._loss.call import Attention, Indexer, LossSettings


def indexer_loss(
    index_q: ArrayLike,
    index_k: ArrayLike,
    weights: ArrayLike,
    q: checks.Split,
    k: checks.Split,
    lse: ArrayLike,
    *,
    softmax_scale: float | None = None,
    indices: ArrayLike | None = None,
    scores: ArrayLike | None = None,
    causal: bool = False,
    starts: ArrayLike | None = None,
    ends: ArrayLike | None = None,
    axis_name: str | tuple[str, ...] | None = None,
    deterministic: bool = False,
    implementation: Implementation | None = None,
) -> jax.Array:
    """For each query, the KL divergence of the indexer's softmax from the attention summed over heads.

    Both are normalised over the query's keys: those in `indices`, or without them, all that it sees.
    Differentiable in `index_q`, `index_k` and `weights`. The attention is a target, and gets no gradient.

    Args:
      index_q: `[batch, q_len, index_heads, index_dim]`. All arrays may leave out the batch axis together.
      index_k: `[batch, kv_len, index_dim]`.
      weights: `[batch, q_len, index_heads]`. A score is `sum_h weights[h] * relu(index_q[h] . index_k)`.
      q: `[batch, q_len, heads, dim]`, or a pair `(nope, rope)`.
      k: `[batch, kv_len, kv_heads, dim]`, or a pair: `mla_attention`'s keys. Or latent rows, with one head
        or without that axis.
      lse: `[batch, q_len, heads]`, from the attention of `q` to `k`.
      softmax_scale: That attention's. Static; `dim ** -0.5` by default.
      indices: `[batch, q_len, topk]` chosen keys. One that the query does not see, or that is outside
        `[0, kv_len)`, is skipped. A repeated one counts each time.
      scores: The scores of those keys, as `lightning_indexer` returns them. By default they are computed.
      causal: A query sees the keys up to its own position. The last query has the last key's.
      starts, ends: `[batch, q_len]`. A query sees only the keys in `[start, end)`, such as its document's.
      axis_name: Inside `shard_map`, the mesh axes that divide the attention's heads.
      deterministic: Make the gradient of `index_k` bitwise repeatable. The others always are.
      implementation: `"cuda"`, `"xla"`, or None for the kernels where they can run.

    Returns:
      f32 `[batch, q_len]`. A query without keys has 0.
    """
    index_q = checks.float_array("index_q", index_q)
    batch = "" if index_q.ndim == 3 else "batch "
    axes = f"{batch}q_len index_heads index_dim"
    checks.expect_shape("index_q", index_q, axes)
    sizes = dict(zip(axes.split(), index_q.shape, strict=True))
    index_k = checks.float_array("index_k", index_k)
    index_k = _without_head_axis("index_k", index_k, f"{batch}kv_len index_dim", sizes)
    sizes["kv_len"] = index_k.shape[-2]
    weights = checks.float_array("weights", weights, f"{batch}q_len index_heads", **sizes)
    checks.expect_compatible_dtypes(index_q=index_q, index_k=index_k)
    attention = _attention(q, k, lse, batch, sizes)
    dim = checks.joint_dim(attention["q"], attention["q_rope"])

    keys = {
        name: checks.optional_index_array(name, limits, f"{batch}q_len", **sizes)
        for name, limits in (("starts", starts), ("ends", ends))
    }
    if indices is None:
        checks.expect_none("indices", scores=scores)
    else:
        axes = f"{batch}q_len topk"
        keys["indices"] = indices = _without_head_axis(
            "indices", checks.index_array("indices", indices), axes, sizes
        )
        checks.expect_at_most("topk", indices.shape[-1], checks.MAX_TOPK)
        if scores is not None:
            sizes["topk"] = indices.shape[-1]
            scores = _without_head_axis("scores", checks.float_array("scores", scores), axes, sizes)

    indexer = {"index_q": index_q, "index_k": index_k, "weights": weights.astype(jnp.float32)}
    settings = LossSettings(
        checks.static_scale("softmax_scale", softmax_scale, dim),
        (axis_name,) if isinstance(axis_name, str) else tuple(axis_name or ()),
        checks.static_flag("deterministic", deterministic),
        choose_backend(implementation, lambda: cuda.why_unsupported(attention | indexer), needs_hopper=True),
        implementation,
    )
    return _loss(attention, indexer, keys, scores, checks.static_flag("causal", causal), settings)


def _without_head_axis(name: str, array: jax.Array, axes: str, sizes: dict[str, int]) -> jax.Array:
    """The sparse functions' arrays have one kv head before their last axis."""
    if array.ndim == len(axes.split()) + 1 and array.shape[-2] == 1:
        array = array.squeeze(-2)
    checks.expect_shape(name, array, axes, **sizes)
    return array


def _attention(
    q: checks.Split, k: checks.Split, lse: ArrayLike, batch: str, sizes: dict[str, int]
) -> dict[str, Any]:
    q_nope, q_rope = checks.split_array("q", q, f"{batch}q_len heads dim", **sizes)
    if not isinstance(k, tuple | list):
        k = checks.float_array("k", k)
        k = jnp.expand_dims(k, -2) if k.ndim == q_nope.ndim - 1 else k
    k_nope, k_rope = checks.split_array("k", k, f"{batch}kv_len kv_heads dim", **sizes)
    checks.expect_compatible_dtypes(q=q_nope, k=k_nope)
    q_dim, k_dim = checks.joint_dim(q_nope, q_rope), checks.joint_dim(k_nope, k_rope)
    if q_dim != k_dim or q_dim == 0:
        raise ValueError(f"q and k have dims {q_dim} and {k_dim}; expected them equal, and not 0.")
    heads, kv_heads = q_nope.shape[-2], k_nope.shape[-2]
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"k has {kv_heads} heads; expected a divisor of q's {heads}.")
    # The kernel reads both in the same two parts.
    if q_nope.shape[-1] == 0 or (k_rope is not None and q_nope.shape[-1] != k_nope.shape[-1]):
        q_nope, q_rope = join_parts(q_nope, q_rope), None
    if k_nope.shape[-1] == 0:
        k_nope, k_rope = join_parts(k_nope, k_rope), None
    lse = checks.float_array("lse", lse, f"{batch}q_len heads", heads=heads, **sizes).astype(jnp.float32)
    return {"q": q_nope, "q_rope": q_rope, "k": k_nope, "k_rope": k_rope, "lse": lse}


@functools.partial(jax.jit, static_argnums=(4, 5))
def _loss(
    attention: Any, indexer: Any, keys: Any, scores: Any, causal: bool, settings: LossSettings
) -> jax.Array:
    if indexer["index_q"].ndim == 3:
        batched = jax.tree.map(lambda array: array[None], (attention, indexer, keys, scores))
        return _loss(*batched, causal, settings)[0]
    zeros = jnp.zeros_like(indexer["weights"].sum(axis=2), jnp.int32)
    keys = _narrowed(zeros, indexer["index_k"].shape[1], causal, **keys)
    attention, indexer = Attention(**attention, **keys), Indexer(**indexer, **keys)
    attention.check_sizes()
    indexer.check_sizes()
    if any(array.size == 0 for array in jax.tree.leaves((attention, indexer))):
        return zeros.astype(jnp.float32)
    return op.indexer_loss(
        attention, indexer, None if scores is None else scores.astype(jnp.float32), settings
    )


def _narrowed(
    zeros: jax.Array, kv_len: int, causal: bool, starts: Any, ends: Any, indices: Any = None
) -> dict[str, Any]:
    """The operands of `Keys`, sharded like `zeros [batch, q_len]`."""
    ends = zeros + kv_len if ends is None else sharded_like(ends, zeros).clip(0, kv_len)
    if causal:
        later_queries = zeros.shape[1] - 1 - jax.lax.broadcasted_iota(jnp.int32, zeros.shape, 1)
        ends = jnp.minimum(ends, (kv_len - later_queries).clip(0))
    starts = zeros if starts is None else sharded_like(starts, zeros).clip(0)
    if indices is not None:
        indices = sharded_like(indices, zeros[..., None])
        indices = jnp.where((starts[..., None] <= indices) & (indices < ends[..., None]), indices, -1)
        # Without a sign, -1 is the largest.
        starts = indices.view(jnp.uint32).min(axis=2, initial=kv_len).view(jnp.int32)
        ends = indices.max(axis=2, initial=-1) + 1
    return {"starts": jnp.minimum(starts, ends), "ends": ends, "indices": indices}
