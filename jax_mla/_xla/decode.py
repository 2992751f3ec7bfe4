"""Dense paged decode."""

import jax
import jax.numpy as jnp

from jax_mla._settings import DecodeSettings
from jax_mla._transforms import Operands, vary_like
from jax_mla._xla.rows import join_parts
from jax_mla._xla.softmax import OnlineSoftmax, accumulator_dtype, product, sink_factor

# Gathered rows and logits of one step of the loop, across the batch.
_BLOCK_ELEMENTS = 2**25


def _block_keys(elements_per_key: int, capacity: int) -> int:
    affordable = max(_BLOCK_ELEMENTS // max(elements_per_key, 1), 16)
    return min(1 << (affordable.bit_length() - 1), 1024, capacity)


def decode(operands: Operands, settings: DecodeSettings) -> tuple[jax.Array, ...]:
    q, cache, table, lengths = (operands[name] for name in ("q", "cache", "table", "lengths"))
    q = join_parts(q, operands.get("q_rope"))
    batch, q_len, heads, dim = q.shape
    pages, page_size, kv_heads, _ = cache.shape
    capacity = table.shape[1] * page_size if pages else 0
    invalid = (lengths < 0) | (lengths > capacity)
    lengths = jnp.where(invalid, 0, lengths)

    grouped = q.reshape(batch, q_len, kv_heads, heads // kv_heads, dim)
    later_queries = jnp.arange(q_len)[::-1] if settings.causal else jnp.zeros(q_len, jnp.int32)
    ends = (lengths[:, None] - later_queries)[:, :, None, None, None]
    block = _block_keys(batch * (kv_heads * dim + q_len * heads), capacity)

    def attend_block(
        index: jax.Array, carry: tuple[OnlineSoftmax, jax.Array]
    ) -> tuple[OnlineSoftmax, jax.Array]:
        softmax, invalid = carry
        keys = index * block + jnp.arange(block, dtype=jnp.int32)
        live = keys < lengths[:, None]
        page = jnp.take(table, keys // page_size, axis=1, mode="clip")
        invalid |= (live & ((page < 0) | (page >= pages))).any(axis=1)
        # Without the barrier, jaxlib 0.10 widens a whole bf16 cache to f32 ahead of the loop on a CPU.
        pool, page = jax.lax.optimization_barrier((cache, page))
        rows = pool.at[page, keys % page_size].get(mode="clip")[..., :dim]
        # A weight of zero would not hide a NaN.
        rows = jnp.where(live[:, :, None, None], rows, 0)
        logits = product("bqhgd,bkhd->bqhgk", grouped, rows) * settings.scale
        values = rows[..., : settings.dim_v]
        softmax = softmax.add(
            jnp.where(keys < ends, logits, -jnp.inf),
            lambda weights: product("bqhgk,bkhd->bqhgd", weights.astype(jnp.result_type(q, cache)), values),
        )
        return softmax, invalid

    softmax = OnlineSoftmax.start(grouped.shape[:-1], settings.dim_v, accumulator_dtype(q, cache), like=q)
    if capacity:
        blocks = -(-lengths.max(initial=0) // block)
        softmax, invalid = jax.lax.fori_loop(0, blocks, attend_block, (softmax, vary_like(invalid, q)))
    out, lse = softmax.finish()
    out, lse = out.reshape(batch, q_len, heads, settings.dim_v), lse.reshape(batch, q_len, heads)
    if "sink" in operands:
        out *= sink_factor(lse, operands["sink"])[..., None]
    lse = jnp.where(lse == -jnp.inf, jnp.inf, lse).swapaxes(1, 2)
    return (
        jnp.where(invalid[:, None, None, None], jnp.nan, out).astype(q.dtype),
        jnp.where(invalid[:, None, None], jnp.nan, lse).astype(jnp.float32),
    )
