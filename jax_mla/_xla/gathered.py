"""Products of each query's heads with the rows that it picks, a chunk of queries at a time.

Operands are `q [tokens, heads, dim]`, `rows [count, dim]` and `indices [tokens, topk]`.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_mla._transforms import Operands, vary_like
from jax_mla._xla.rows import BLOCK_ELEMENTS, join_parts, scan_chunks
from jax_mla._xla.softmax import accumulator_dtype, product


class _Chunk:
    def __init__(self, operands: Operands, rows: jax.Array):
        indices = operands["indices"]
        self.counts = (indices >= 0) & (indices < len(rows))
        if "lengths" in operands:
            self.counts &= jnp.arange(indices.shape[1]) < operands["lengths"][:, None]
        self.indices = jnp.where(self.counts, indices, len(rows))
        self.q = join_parts(operands["q"], operands.get("q_rope"))
        self.keys = rows.at[self.indices].get(mode="fill", fill_value=0)
        self.products = product("qhd,qkd->qhk", self.q, self.keys)

    def as_weights(self, values: jax.Array) -> jax.Array:
        return jnp.where(self.counts[:, None], values, 0).astype(jnp.result_type(self.q, self.keys))

    def probabilities(self, lse: jax.Array, scale: float) -> jax.Array:
        return jnp.where(self.counts[:, None], jnp.exp(self.products * scale - lse[..., None]), 0)


def _over_chunks(
    body: Callable[[_Chunk, Operands], tuple[jax.Array, jax.Array | None]], operands: Operands, backward: bool
) -> tuple[jax.Array, ...]:
    """`body` gives the queries' result, and if `backward`, what to add to each picked row's gradient."""
    rows, (_, heads, _) = operands["rows"], operands["q"].shape
    per_token = {name: array for name, array in operands.items() if name != "rows"}

    def step(sums: jax.Array, own: Operands, is_new: jax.Array) -> tuple[jax.Array, jax.Array]:
        chunk = _Chunk(own, rows)
        result, added = body(chunk, own)
        if added is None:
            return sums, result
        return sums.at[jnp.where(is_new[:, None], chunk.indices, len(rows))].add(added, mode="drop"), result

    sums = jnp.zeros(rows.shape if backward else (), accumulator_dtype(operands["q"], rows))
    most = BLOCK_ELEMENTS // (operands["indices"].shape[1] * (rows.shape[1] + heads))
    sums, result = scan_chunks(step, vary_like(sums, rows), per_token, most)
    if not backward:
        return (result.astype(jnp.float32),)
    dq = result.astype(operands["q"].dtype)
    parts = jnp.split(dq, [operands["q"].shape[-1]], axis=-1) if "q_rope" in operands else [dq]
    return *parts, sums.astype(rows.dtype)


def attention_gradients(operands: Operands, scale: float) -> tuple[jax.Array, ...]:
    def body(chunk: _Chunk, own: Operands) -> tuple[jax.Array, jax.Array]:
        d_out, dim_v = own["d_out"], own["d_out"].shape[-1]
        p = chunk.probabilities(own["lse"], scale)
        dp = product("qhd,qkd->qhk", d_out, chunk.keys[..., :dim_v])
        ds = chunk.as_weights(p * (dp - own["delta"][..., None]))
        as_keys = product("qhk,qhd->qkd", ds, chunk.q) * scale
        as_values = product("qhk,qhd->qkd", chunk.as_weights(p), d_out)
        dq = (product("qhk,qkd->qhd", ds, chunk.keys) * scale).astype(chunk.q.dtype)
        return dq, as_keys.at[..., :dim_v].add(as_values)

    return _over_chunks(body, operands, backward=True)


def probabilities(operands: Operands, scale: float) -> tuple[jax.Array, ...]:
    return _over_chunks(
        lambda chunk, own: (chunk.probabilities(own["lse"], scale).sum(axis=1), None),
        operands,
        backward=False,
    )


def index_gradients(operands: Operands, scale: float) -> tuple[jax.Array, ...]:
    def body(chunk: _Chunk, own: Operands) -> tuple[jax.Array, jax.Array]:
        passed = chunk.as_weights(jnp.where(chunk.products > 0, own["d_scores"][:, None], 0))
        return product("qhk,qkd->qhd", passed, chunk.keys), product("qhk,qhd->qkd", passed, own["weighted_q"])

    return _over_chunks(body, operands, backward=True)


def index_scores(operands: Operands, scale: float) -> tuple[jax.Array, ...]:
    def body(chunk: _Chunk, own: Operands) -> tuple[jax.Array, None]:
        scores = (own["weights"][..., None] * jnp.maximum(chunk.products, 0)).sum(axis=1)
        return jnp.where(chunk.counts, scores, -jnp.inf), None

    return _over_chunks(body, operands, backward=False)
