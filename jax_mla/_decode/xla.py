"""Attention over latent rows: dense paged decode, and sparse attention."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_mla._cache.formats import FP8, Format, saturate
from jax_mla._cache.xla import read_stored
from jax_mla._core.blocks import BLOCK_ELEMENTS, map_blocks, scan_blocks
from jax_mla._core.checks import E4M3
from jax_mla._core.mesh import vary_like
from jax_mla._core.operands import Results
from jax_mla._core.softmax import OnlineSoftmax, accumulator_dtype, common_dtype, product, sink_factor
from jax_mla._core.split import join_parts
from jax_mla._decode.call import DecodeOperands, DecodeSettings, DenseOperands, Mode, SparseOperands
from jax_mla._decode.visibility import QueryMasks, Visibility

_FEWEST_KEYS, _MOST_KEYS, _INVARIANT_KEYS = 16, 1024, 512

_Queries = tuple[jax.Array, jax.Array | None]
"""`(nope, rope)`. They are joined a block at a time, to copy no more than that."""
_Lookup = Callable[[jax.Array], tuple[jax.Array, jax.Array, jax.Array]]
"""For offsets `[1, keys]`: each request's slots, which queries see them, and whether a page is wrong."""


class _Keys(NamedTuple):
    cache: jax.Array
    kv_format: Format
    look_up: _Lookup
    counts: jax.Array
    """The loop runs to the largest of these."""
    capacity: int


def decode(operands: DecodeOperands, settings: DecodeSettings) -> Results:
    attention = _Attention(operands, settings)
    if isinstance(operands, SparseOperands):
        (out, lse, largest), invalid = _sparse(attention, operands)
    else:
        assert isinstance(operands, DenseOperands)
        (out, lse, largest), invalid = _dense(attention, operands)
    empty = lse == -jnp.inf
    statistics = {"lse": jnp.where(empty, jnp.inf, lse), "max_logits": jnp.where(empty, lse, largest)}
    return (
        jnp.where(invalid[:, None, None, None], jnp.nan, out),
        *(
            jnp.where(invalid[:, None, None], jnp.nan, statistics[name]).astype(jnp.float32).swapaxes(1, 2)
            for name in operands.mode.statistics
        ),
    )


def _dense(attention: "_Attention", operands: DenseOperands) -> tuple[Results, jax.Array]:
    """Takes a block of requests at a time, and of those, a block of queries."""
    cache, table, capacity = operands.cache, operands.table, operands.capacity
    (pages, page_size, _, _), (_, q_len, _, _) = cache.shape, operands.q.shape

    def of_requests(block: tuple[_Queries, Visibility]) -> tuple[Results, jax.Array]:
        queries, rows = block

        def of_queries(invalid: jax.Array, block: tuple[_Queries, QueryMasks], _: Any) -> Any:
            queries, masks = block
            first = masks.begin.min(axis=1, keepdims=True, initial=capacity)

            def look_up(offsets: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
                keys = first + offsets
                visible = rows._replace(masks=masks).sees(keys)
                page = table.at[rows.request[:, None], keys // page_size].get(mode="clip")
                is_wrong = visible.any(axis=1) & ((page < 0) | (page >= pages))
                return page * page_size + keys % page_size, visible, is_wrong.any(axis=1)

            keys = _Keys(cache, attention.settings.formats[0], look_up, masks.end - first, capacity)
            results, has_wrong_page = attention.attend(queries, [keys])
            return invalid | has_wrong_page, results

        invalid, results = scan_blocks(
            of_queries,
            vary_like(rows.invalid, queries),
            (queries, rows.masks),
            attention.most_queries(),
            axis=1,
        )
        return results, invalid

    rows = Visibility.of(operands, attention.settings.rule)
    results, invalid = map_blocks(
        of_requests, ((operands.q, operands.q_rope), rows), attention.most_requests(q_len)
    )
    if operands.mode is Mode.RAGGED:
        # A wrong page spoils the whole request, whichever of its queries sees it.
        invalid = jax.ops.segment_max(invalid, rows.request, len(table) + 1)[rows.request]
    return results, invalid


def _sparse(attention: "_Attention", operands: SparseOperands) -> tuple[Results, jax.Array]:
    """Each token counts as a request."""
    batch, q_len, _, _ = operands.q.shape
    invalid = vary_like(jnp.zeros(batch, bool), operands.q)
    lists = []
    for _, indices, topk_length in operands.key_lists():
        counts = jnp.full(batch, indices.shape[2], jnp.int32) if topk_length is None else topk_length
        invalid |= counts < 0
        lists.append((jax.lax.collapse(indices, 0, 2), jnp.repeat(counts.clip(0, indices.shape[2]), q_len)))

    def listed_keys(cache: jax.Array, kv_format: Format, listed: tuple[jax.Array, jax.Array]) -> _Keys:
        (indices, counts), slots = listed, cache.shape[0] * cache.shape[1]

        def look_up(offsets: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
            slot = jnp.take(indices, offsets[0], axis=1, mode="clip")
            visible = (offsets < counts[:, None]) & (slot >= 0) & (slot < slots)
            return slot, visible[:, None], jnp.zeros(len(slot), bool)

        return _Keys(cache, kv_format, look_up, counts, indices.shape[1] if slots else 0)

    def of_tokens(block: tuple[_Queries, Any]) -> Results:
        keys = map(listed_keys, operands.caches(), attention.settings.formats, block[1])
        return attention.attend(block[0], list(keys))[0]

    queries = jax.tree.map(lambda part: jax.lax.collapse(part, 0, 2)[:, None], (operands.q, operands.q_rope))
    results = map_blocks(of_tokens, (queries, lists), attention.most_requests(q_len=1))
    return tuple(x.reshape(batch, q_len, *x.shape[2:]) for x in results), invalid


@dataclasses.dataclass(frozen=True)
class _Attention:
    """The arithmetic that all modes share."""

    operands: DecodeOperands
    settings: DecodeSettings

    def _elements(self, queries: int) -> int:
        """What one request holds for a block of 128 keys."""
        heads, dim = self.operands.q.shape[2], self.settings.dim
        return 128 * dim + queries * heads * (128 + self.settings.dim_v)

    def most_queries(self) -> int:
        return BLOCK_ELEMENTS // max(self._elements(1) - self._elements(0), 1)

    def most_requests(self, q_len: int) -> int:
        # XLA's order of summation depends on shapes.
        return 1 if self.settings.batch_invariant else BLOCK_ELEMENTS // self._elements(q_len)

    def attend(self, queries: _Queries, all_keys: list[_Keys]) -> tuple[Results, jax.Array]:
        """Returns `(out, lse, max_logits)` with heads after queries, and which requests read a wrong page."""
        q, settings = join_parts(*queries), self.settings
        q = q.astype(jnp.bfloat16) if q.dtype == E4M3 else q
        (batch, q_len, heads, dim), kv_heads = q.shape, self.operands.cache.shape[2]
        grouped = q.reshape(batch, q_len, kv_heads, heads // kv_heads, dim)
        dtype = accumulator_dtype(q, *(f.dtype for f in settings.formats if not f.is_quantised))
        state = (
            OnlineSoftmax.start(grouped.shape[:4], settings.dim_v, dtype, q),
            vary_like(jnp.zeros(batch, bool), q),
        )
        for keys in all_keys:
            state = self._add_keys(state, grouped, keys) if keys.capacity else state
        softmax, has_wrong_page = state
        out, lse, largest = (jax.lax.collapse(x, 2, 4) for x in (*softmax.finish(), softmax.largest))
        if self.operands.sink is not None:
            out *= sink_factor(lse, self.operands.sink)[..., None]
        return (out.astype(q.dtype), lse, largest), has_wrong_page

    def _add_keys(self, state: Any, q: jax.Array, keys: _Keys) -> Any:
        """A block of keys at a time. `q` is `[batch, q_len, kv_heads, group, dim]`."""
        (batch, q_len, kv_heads, group, dim), settings = q.shape, self.settings
        affordable = max(BLOCK_ELEMENTS // max(batch * kv_heads * (dim + q_len * group), 1), _FEWEST_KEYS)
        most = min(_MOST_KEYS, _INVARIANT_KEYS if settings.batch_invariant else keys.capacity)
        block = min(1 << (affordable.bit_length() - 1), most)
        descale_q, dtype = self.operands.descale_q, state[0].total.dtype
        scale = settings.scale if descale_q is None else (settings.scale * descale_q[0]).astype(dtype)

        def add_block(index: jax.Array, state: Any) -> Any:
            softmax, has_wrong_page = state
            slots, visible, is_wrong = keys.look_up(index * block + jnp.arange(block, dtype=jnp.int32)[None])
            # A weight of zero would not hide a NaN.
            rows = jnp.where(visible.any(axis=1)[:, :, None, None], self._read(keys, slots, q.dtype), 0)
            logits = product("bqhgd,bkhd->bqhgk", q, rows).astype(dtype) * scale

            def weigh_values(weights: jax.Array) -> jax.Array:
                # In any other order einsum may put `d` first. XLA on a GPU then keeps the whole result
                # transposed, and ends with a copy of it.
                weights, values = weights.astype(common_dtype(q, rows)), rows[..., : settings.dim_v]
                return product("bqhgk,bkhd->bhqgd", weights, values).swapaxes(1, 2).astype(dtype)

            logits = jnp.where(visible[:, :, None, None], logits, -jnp.inf)
            return softmax.add(logits, weigh_values), has_wrong_page | is_wrong

        blocks = -(-keys.counts.max(initial=0) // block)
        return jax.lax.fori_loop(jnp.int32(0), blocks, add_block, state)

    def _read(self, keys: _Keys, slots: jax.Array, q_dtype: Any) -> jax.Array:
        # Without the barrier, jaxlib 0.10 widens a whole bf16 cache to f32 ahead of the loop on a CPU.
        cache, slots = jax.lax.optimization_barrier((keys.cache, slots))
        scale = self.operands.descale_k if keys.kv_format is FP8 else None
        rows = keys.kv_format.decode(read_stored(cache, keys.kv_format, slots), scale)[
            ..., : self.settings.dim
        ]
        if not keys.kv_format.is_quantised:
            return rows
        if q_dtype == jnp.float16:
            # Quantising can round a value up past fp16's largest.
            return saturate(jnp.where(jnp.isinf(rows), jnp.nan, rows), q_dtype)
        return rows.astype(q_dtype)
