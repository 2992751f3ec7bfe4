"""Products of each query's heads with the rows that it picks, a block of queries at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_mla._core.blocks import BLOCK_ELEMENTS, scan_blocks
from jax_mla._core.mesh import vary_like
from jax_mla._core.operands import Results
from jax_mla._core.softmax import accumulator_dtype, common_dtype, product, softmax_weights
from jax_mla._core.split import join_parts, split_parts
from jax_mla._sparse.call import AttentionGradients, IndexGradients, IndexScores, Probabilities, Product

_Outcome = tuple[jax.Array, jax.Array | None]
"""The queries' result, and in a backward product, what to add to each picked row's gradient."""


class _Block:
    """Some queries, the keys that they pick, and their logits `[tokens, heads, topk]`."""

    def __init__(self, operands: Product, scale: float):
        indices, rows = operands.indices, operands.rows
        self.counts = (indices >= 0) & (indices < len(rows))
        if operands.topk_length is not None:
            self.counts &= (
                jax.lax.broadcasted_iota(jnp.int32, indices.shape, 1) < operands.topk_length[:, None]
            )
        self.indices = jnp.where(self.counts, indices, len(rows))
        self.q, self.scale = join_parts(operands.q, operands.q_rope), scale
        self.keys = rows.at[self.indices].get(mode="fill", fill_value=0)
        self.logits = product("qhd,qkd->qhk", self.q, self.keys) * scale

    def as_weights(self, values: jax.Array) -> jax.Array:
        return jnp.where(self.counts[:, None], values, 0).astype(common_dtype(self.q, self.keys))

    def probabilities(self, lse: jax.Array) -> jax.Array:
        return jnp.where(self.counts[:, None], softmax_weights(self.logits, lse), 0)


def _probabilities(block: _Block, own: Probabilities) -> _Outcome:
    return block.probabilities(own.lse).sum(axis=1), None


def _attention_gradients(block: _Block, own: AttentionGradients) -> _Outcome:
    p, dim_v = block.probabilities(own.lse), own.d_out.shape[-1]
    dp = product("qhd,qkd->qhk", own.d_out, block.keys[..., :dim_v])
    ds = block.as_weights(p * (dp - own.delta.astype(dp.dtype)[..., None]))
    as_keys = product("qhk,qhd->qkd", ds, block.q) * block.scale
    as_values = product("qhk,qhd->qkd", block.as_weights(p), own.d_out)
    dq = (product("qhk,qkd->qhd", ds, block.keys) * block.scale).astype(block.q.dtype)
    return dq, as_keys.at[..., :dim_v].add(as_values)


def _index_scores(block: _Block, own: IndexScores) -> _Outcome:
    scores = (own.weights.astype(block.logits.dtype)[..., None] * jnp.maximum(block.logits, 0)).sum(axis=1)
    return jnp.where(block.counts, scores, -jnp.inf), None


def _index_gradients(block: _Block, own: IndexGradients) -> _Outcome:
    passed = block.as_weights(jnp.where(block.logits > 0, own.d_scores[:, None], 0))
    return product("qhk,qkd->qhd", passed, block.keys), product("qhk,qhd->qkd", passed, own.weighted_q)


_BODIES: dict[type, Callable[[_Block, Any], _Outcome]] = {
    Probabilities: _probabilities,
    AttentionGradients: _attention_gradients,
    IndexScores: _index_scores,
    IndexGradients: _index_gradients,
}


def _add_in_order(sums: jax.Array, rows: jax.Array, added: jax.Array) -> jax.Array:
    """A GPU adds to a repeated row in any order. So this sums each row's terms first, in a fixed tree."""
    rows, order = jax.lax.sort_key_val(rows.ravel(), jnp.arange(rows.size))

    def join(earlier: Any, later: Any) -> Any:
        return later[0], later[1] + jnp.where((earlier[0] == later[0])[:, None], earlier[1], 0)

    _, totals = jax.lax.associative_scan(join, (rows, added.reshape(len(rows), -1)[order]))
    is_last = jnp.diff(rows, append=len(sums)) != 0
    return sums.at[jnp.where(is_last, rows, len(sums))].add(totals, mode="drop")


def multiply(operands: Product, scale: float, deterministic: bool) -> Results:
    q, rows = operands.q, operands.rows

    def step(sums: jax.Array, per_token: Product, is_new: jax.Array) -> tuple[jax.Array, jax.Array]:
        own = per_token.replace(rows=rows)
        block = _Block(own, scale)
        result, added = _BODIES[type(own)](block, own)
        if added is None:
            return sums, result
        targets = jnp.where(is_new[:, None], block.indices, len(rows))
        if deterministic:
            return _add_in_order(sums, targets, added), result
        return sums.at[targets].add(added, mode="drop"), result

    sums = jnp.zeros(rows.shape if operands.is_backward else (), accumulator_dtype(q, rows))
    most = BLOCK_ELEMENTS // (operands.indices.shape[1] * (rows.shape[1] + q.shape[1]))
    sums, result = scan_blocks(step, vary_like(sums, rows), operands.replace(rows=None), most)
    if not operands.is_backward:
        return (result.astype(jnp.float32),)
    return *split_parts(result.astype(q.dtype), q.shape[-1], operands.q_rope is not None), sums.astype(
        rows.dtype
    )
