"""The loss for a block of queries and all keys, one head at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_mla._core.mesh import vary_like
from jax_mla._core.operands import Results
from jax_mla._core.softmax import accumulator_dtype, common_dtype, product, softmax_weights
from jax_mla._core.split import join_parts
from jax_mla._loss.call import Attention, Indexer, LossSettings, ScoredAttention


def divergence(targets: jax.Array, scores: jax.Array, counts: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Of the softmax of `scores` from the normalised `targets`, where keys count; and its gradient."""
    targets = jnp.where(counts, targets, 0)
    total = targets.sum(axis=-1, keepdims=True)
    targets /= jnp.where(total == 0, 1, total)
    logits = jnp.where(counts, scores, jnp.finfo(scores.dtype).min / 2)
    log_predicted = jnp.where(counts, jax.nn.log_softmax(logits), 0)
    losses = (jax.scipy.special.xlogy(targets, targets) - targets * log_predicted).sum(axis=-1)
    return losses, jnp.where(counts & (total != 0), jnp.exp(log_predicted) - targets, 0)


def with_range(array: jax.Array) -> jax.Array:
    """The scores' gradients are rounded to the inputs' dtype, and most would be subnormal in fp16."""
    return array.astype(jnp.float32) if array.dtype == jnp.float16 else array


def _sum_over_heads(term: Callable[[Any], jax.Array], heads: int, own: Any) -> jax.Array:
    shape = jax.eval_shape(term, 0)
    zeros = vary_like(jnp.zeros(shape.shape, shape.dtype), own)
    return jax.lax.fori_loop(0, heads, lambda head, sums: sums + term(head), zeros).astype(jnp.float32)


def probabilities(own: Attention, scale: float) -> jax.Array:
    """`[batch, q_len, kv_len]`, which is meaningless outside a query's interval."""
    heads = own.q.shape[2]

    def of_head(head: Any) -> jax.Array:
        q, q_rope, k, k_rope, lse = jax.tree.map(
            lambda x: x[:, :, head // (heads // x.shape[2])], (own.q, own.q_rope, own.k, own.k_rope, own.lse)
        )
        logits = product("bqd,bkd->bqk", join_parts(q, q_rope), join_parts(k, k_rope))
        return softmax_weights(logits * scale, lse)

    return _sum_over_heads(of_head, heads, own)


def _products(own: Indexer, head: Any) -> jax.Array:
    return product("bqd,bkd->bqk", own.index_q[:, :, head], own.index_k)


def over_intervals(own: Indexer, targets: jax.Array) -> tuple[jax.Array, jax.Array | None]:
    """The losses, and the `d_scores` that `gradients` takes."""

    def of_head(head: Any) -> jax.Array:
        products = _products(own, head)
        return own.weights[:, :, head, None].astype(products.dtype) * jnp.maximum(products, 0)

    key = jax.lax.broadcasted_iota(jnp.int32, targets.shape, 2)
    counts = (own.starts[..., None] <= key) & (key < own.ends[..., None])
    return divergence(targets, _sum_over_heads(of_head, own.weights.shape[2], own), counts)


def gather(targets: jax.Array, indices: jax.Array) -> jax.Array:
    return jnp.take_along_axis(targets, indices, axis=2, mode="clip", wrap_negative_indices=False)


def over_indices(own: ScoredAttention, targets: jax.Array) -> Results:
    """The losses and `d_scores`. The targets are those of all keys."""
    assert own.indices is not None
    return divergence(gather(targets, own.indices), own.scores, own.indices >= 0)


def gradients(own: Indexer, _: LossSettings) -> Results:
    """Returns `(dq, dk, d_weights)`, with `dk` not yet rounded. The keys must be finite."""
    assert own.d_scores is not None and own.d_losses is not None
    d_scores, d_losses = own.d_scores, own.d_losses[..., None]
    wide = accumulator_dtype(own.index_q, own.index_k)
    dtype = common_dtype(with_range(own.index_q), own.index_k)

    def of_head(dk: jax.Array, head: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        q, weights = (
            own.index_q[:, :, head].astype(wide),
            (own.weights[:, :, head, None] * d_losses).astype(wide),
        )
        passed = jnp.where(_products(own, head) > 0, d_scores, 0).astype(dtype)
        # A zero in `passed` would not keep a query's NaN from the keys that it does not see.
        weighted = jnp.where(jnp.isfinite(q * weights), q * weights, 0).astype(dtype)
        sums = product("bqk,bkd->bqd", passed, own.index_k)
        dq, d_weights = (jnp.where(sums == 0, 0, sums * x) for x in (weights, q * d_losses.astype(wide)))
        # Under vmap, XLA's CPU back end lacks this product in bf16 the other way round.
        dk += product("bdq,bqk->bdk", weighted.mT, passed).mT
        return dk, (dq.astype(own.index_q.dtype), d_weights.sum(axis=-1).astype(jnp.float32))

    zeros = vary_like(jnp.zeros(own.index_k.shape, wide), own)
    dk, by_head = jax.lax.scan(of_head, zeros, jnp.arange(own.weights.shape[2]))
    dq, d_weights = (jnp.moveaxis(part, 0, 2) for part in by_head)
    return dq, dk, d_weights
