"""The indexer's scores, a block of keys at a time, and the exact top-k."""

import jax
import jax.numpy as jnp

from jax_mla._cache.slots import NO_SLOT, look_up_slots
from jax_mla._cache.xla import read_stored
from jax_mla._core.blocks import BLOCK_ELEMENTS, map_blocks
from jax_mla._core.checks import E4M3
from jax_mla._core.mesh import vary_like
from jax_mla._core.operands import Results
from jax_mla._core.softmax import product
from jax_mla._indexer.call import IndexerSettings, ScoreOperands, TopKOperands


def top_k(operands: TopKOperands, k: int) -> jax.Array:
    width = operands.scores.shape[1]

    def of_block(own: TopKOperands) -> jax.Array:
        scores, index = own.scores, jnp.arange(width, dtype=jnp.int32)[None]
        # Integers order every score on every platform, and leave one value below them all.
        bits = scores.view(f"int{8 * scores.dtype.itemsize}")
        limits = jnp.iinfo(bits.dtype)
        keys = jnp.where(jnp.isnan(scores), limits.max, jnp.where(bits < 0, -(bits & limits.max), bits))
        if own.starts is not None:
            keys = jnp.where(index >= own.starts[:, None], keys, limits.min)
        if own.ends is not None:
            keys = jnp.where(index < own.ends[:, None], keys, limits.min)
        best, chosen = jax.lax.top_k(keys, min(k, width))
        ascending = jnp.sort(jnp.where(best == limits.min, width, chosen), axis=1)
        return jnp.pad(
            jnp.where(ascending == width, -1, ascending), [(0, 0), (0, max(k - width, 0))], constant_values=-1
        )

    return map_blocks(of_block, operands, BLOCK_ELEMENTS // width)


def slots(operands: ScoreOperands, positions: jax.Array) -> jax.Array:
    sources = operands.sources[:, None]
    if operands.table is None:
        return jnp.where(positions < 0, NO_SLOT, sources + positions)
    return look_up_slots(sources, positions, operands.table, operands.keys.shape[1])


def choose(operands: ScoreOperands, settings: IndexerSettings, width: int) -> Results:
    all_scores = scores(operands, settings, width)
    positions = top_k(TopKOperands(scores=all_scores, ends=operands.ends), settings.topk)
    return settings.asked_for(positions, slots(operands, positions), pick(all_scores, positions, -jnp.inf))


def pick(rows: jax.Array, indices: jax.Array, padding: float) -> jax.Array:
    return jnp.where(indices < 0, padding, jnp.take_along_axis(rows, indices, axis=1, mode="clip"))


def scores(operands: ScoreOperands, settings: IndexerSettings, width: int) -> jax.Array:
    q, keys, sources = operands.q, operands.keys, operands.sources
    tokens, heads, dim = q.shape
    q = q.astype(jnp.bfloat16) if q.dtype == E4M3 else q
    block = min(max(BLOCK_ELEMENTS // (tokens * (heads + dim)), 16), 2048, width)

    def read(positions: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        if operands.table is None:
            rows = sources[:, None] + positions
            scales = None if operands.scales is None else operands.scales.at[rows].get(mode="clip")
            return keys.at[rows, 0, 0].get(mode="clip"), scales
        page_size = keys.shape[1]
        pages = operands.table.at[sources[:, None], positions // page_size].get(mode="clip")
        # Without the barrier, jaxlib 0.10 widens a whole bf16 cache to f32 ahead of the loop on a CPU.
        pool, slots = jax.lax.optimization_barrier((keys, pages * page_size + positions % page_size))
        stored = read_stored(pool, settings.kv_format, slots)[:, :, 0]
        if not settings.kv_format.is_quantised:
            return stored[..., :dim], None
        return stored[..., :dim].view(E4M3), stored[..., dim:].view(jnp.uint8).view(jnp.float32)[..., 0]

    def score_block(index: jax.Array, scores: jax.Array) -> jax.Array:
        first = jnp.minimum(index * block, width - block)
        rows, scales = read(first + jnp.arange(block, dtype=jnp.int32)[None])
        products = product("qhd,qkd->qhk", q, rows.astype(q.dtype) if rows.dtype == E4M3 else rows)
        own = (
            (operands.weights.astype(products.dtype)[..., None] * jnp.maximum(products, 0))
            .sum(axis=1)
            .astype(jnp.float32)
        )
        return jax.lax.dynamic_update_slice_in_dim(
            scores, own if scales is None else own * scales, first, axis=1
        )

    empty = vary_like(jnp.zeros((tokens, width), jnp.float32), q)
    return jax.lax.fori_loop(jnp.int32(0), -(-operands.ends.max() // block), score_block, empty)
