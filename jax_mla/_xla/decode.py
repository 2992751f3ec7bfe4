"""Attention over latent rows: dense paged decode, and sparse attention."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_mla._formats import E4M3, FP8, Format
from jax_mla._reach import Reach, key_capacity
from jax_mla._settings import DecodeSettings
from jax_mla._transforms import Operands, vary_like
from jax_mla._xla.cache import read_rows
from jax_mla._xla.rows import BLOCK_ELEMENTS, join_parts, map_chunks
from jax_mla._xla.softmax import OnlineSoftmax, product, sink_factor

_FEWEST_KEYS, _MOST_KEYS, _INVARIANT_KEYS = 16, 1024, 512

_State = tuple[OnlineSoftmax, jax.Array]
"""The softmax so far, and which requests are invalid."""
_Lookup = Callable[[jax.Array], tuple[jax.Array, jax.Array, jax.Array]]
"""For some keys of each request: their slots, which queries see them, and whether they invalidate it."""


def decode(operands: Operands, settings: DecodeSettings) -> tuple[jax.Array, ...]:
    q = join_parts(operands["q"], operands.get("q_rope"))
    q = q.astype(jnp.bfloat16) if q.dtype == E4M3 else q
    attend = _sparse if "indices" in operands else _ragged if "cu_q" in operands else _dense
    out, lse, largest, invalid = attend(q, operands, settings)
    if "sink" in operands:
        out = out * sink_factor(lse, operands["sink"])[..., None]
    empty = lse == -jnp.inf
    statistics = [jnp.where(empty, jnp.inf, lse), jnp.where(empty, lse, largest)][
        : 1 + settings.wants_max_logits
    ]
    return (
        jnp.where(invalid[:, None, None, None], jnp.nan, out).astype(q.dtype),
        *(
            jnp.where(invalid[:, None, None], jnp.nan, x).astype(jnp.float32).swapaxes(1, 2)
            for x in statistics
        ),
    )


def _dense(q: jax.Array, operands: Operands, settings: DecodeSettings) -> tuple[jax.Array, ...]:
    rows = Reach.of(operands, settings.rule), operands.get("tree")
    if not settings.batch_invariant:
        return _attend_pages(q, *rows, operands, settings)
    return _in_chunks(
        lambda q, rows: _attend_pages(q, rows[0], rows[1], operands, settings), q, rows, operands, settings
    )


def _ragged(q: jax.Array, operands: Operands, settings: DecodeSettings) -> tuple[jax.Array, ...]:
    reach = Reach.of(operands, settings.rule)
    *results, invalid = _in_chunks(
        lambda q, rows: _attend_pages(q, rows[0], rows[1], operands, settings),
        q,
        (reach, operands.get("tree")),
        operands,
        settings,
    )
    # A wrong page spoils the whole request, whichever of its queries sees it.
    spoiled = jax.ops.segment_max(invalid, reach.request, len(operands["cu_q"]))
    return *results, spoiled[reach.request]


def _attend_pages(
    q: jax.Array, reach: Reach, tree: jax.Array | None, operands: Operands, settings: DecodeSettings
) -> tuple[jax.Array, ...]:
    cache, table, capacity = operands["cache"], operands["table"], key_capacity(operands)
    pages, page_size, _, _ = cache.shape
    first = reach.begin.min(axis=1, keepdims=True, initial=capacity)

    def look_up(offsets: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        keys = first + offsets
        visible = reach.sees(keys, tree)
        page = table.at[reach.request[:, None], keys // page_size].get(mode="clip")
        spoiled = visible.any(axis=1) & ((page < 0) | (page >= pages))
        return page * page_size + keys % page_size, visible, spoiled.any(axis=1)

    state = _start(q, operands, settings, reach.invalid)
    softmax, invalid = _attend(
        state, q, cache, settings.formats[0], look_up, reach.end - first, capacity, operands, settings
    )
    return *_finish(softmax), invalid


def _sparse(q: jax.Array, operands: Operands, settings: DecodeSettings) -> tuple[jax.Array, ...]:
    """Each token counts as a request."""
    batch, q_len, heads, dim = q.shape
    prefixes = ("", "extra_")[: len(settings.formats)]
    invalid = vary_like(jnp.zeros(batch, bool), q)
    lists = []
    for prefix in prefixes:
        indices = operands[f"{prefix}indices"]
        lengths = operands.get(f"{prefix}lengths", jnp.full(batch, indices.shape[2], jnp.int32))
        invalid |= lengths < 0
        lists.append((jax.lax.collapse(indices, 0, 2), jnp.repeat(lengths.clip(0, indices.shape[2]), q_len)))

    def attend_chunk(q: jax.Array, lists: list[tuple[jax.Array, jax.Array]]) -> tuple[jax.Array, ...]:
        state = _start(q, operands, settings, jnp.zeros(len(q), bool))
        for prefix, kv_format, (indices, lengths) in zip(prefixes, settings.formats, lists, strict=True):
            cache = operands[f"{prefix}cache"]
            slots = cache.shape[0] * cache.shape[1]

            def look_up(
                keys: jax.Array,
                indices: jax.Array = indices,
                lengths: jax.Array = lengths,
                slots: int = slots,
            ) -> tuple[jax.Array, jax.Array, jax.Array]:
                slot = jnp.take(indices, keys, axis=1, mode="clip")
                return (
                    slot,
                    ((keys < lengths[:, None]) & (slot >= 0) & (slot < slots))[:, None],
                    jnp.zeros(len(slot), bool),
                )

            capacity = indices.shape[1] if slots else 0
            state = _attend(
                state, q, cache, kv_format, look_up, lengths[:, None], capacity, operands, settings
            )
        return _finish(state[0])

    results = _in_chunks(attend_chunk, q.reshape(batch * q_len, 1, heads, dim), lists, operands, settings)
    return *(x.reshape(batch, q_len, *x.shape[2:]) for x in results), invalid


def _in_chunks(
    attend: Callable[[jax.Array, Any], tuple[jax.Array, ...]],
    q: jax.Array,
    per_token: Any,
    operands: Operands,
    settings: DecodeSettings,
) -> tuple[jax.Array, ...]:
    """Returns `attend(q, per_token)` in bounded memory."""
    _, _, heads, dim = q.shape

    def attend_chunk(arguments: tuple[jax.Array, Any]) -> tuple[jax.Array, ...]:
        out, *others = attend(*arguments)
        # A sink rounds once more otherwise.
        return out if "sink" in operands else out.astype(q.dtype), *others

    most = BLOCK_ELEMENTS // max(128 * (dim + heads) + heads * settings.dim_v, 1)
    # XLA's order of summation depends on shapes.
    return map_chunks(attend_chunk, (q, per_token), 1 if settings.batch_invariant else most)


def _start(q: jax.Array, operands: Operands, settings: DecodeSettings, invalid: jax.Array) -> _State:
    batch, q_len, heads, _ = q.shape
    kv_heads = operands["cache"].shape[2]
    dtypes = [q.dtype, *(f.dtype for f in settings.formats if not f.is_quantised)]
    rows = (batch, q_len, kv_heads, heads // kv_heads)
    return OnlineSoftmax.start(
        rows, settings.dim_v, jnp.result_type(jnp.float32, *dtypes), like=q
    ), vary_like(invalid, q)


def _finish(softmax: OnlineSoftmax) -> tuple[jax.Array, ...]:
    return tuple(jax.lax.collapse(array, 2, 4) for array in (*softmax.finish(), softmax.largest))


def _attend(
    state: _State,
    q: jax.Array,
    cache: jax.Array,
    kv_format: Format,
    look_up: _Lookup,
    counts: jax.Array,
    capacity: int,
    operands: Operands,
    settings: DecodeSettings,
) -> _State:
    """Adds keys a block at a time, up to the largest of `counts`."""
    if capacity == 0:
        return state
    batch, q_len, heads, dim = q.shape
    kv_heads = cache.shape[2]
    grouped = q.reshape(batch, q_len, kv_heads, heads // kv_heads, dim)
    affordable = max(BLOCK_ELEMENTS // max(batch * (kv_heads * dim + q_len * heads), 1), _FEWEST_KEYS)
    block = min(
        1 << (affordable.bit_length() - 1),
        _MOST_KEYS,
        _INVARIANT_KEYS if settings.batch_invariant else capacity,
    )
    scale = settings.scale * operands["descale_q"][0] if "descale_q" in operands else settings.scale
    cache_scale = operands.get("descale_k") if kv_format is FP8 else None

    def attend_block(index: jax.Array, state: _State) -> _State:
        softmax, invalid = state
        keys = index * block + jnp.arange(block, dtype=jnp.int32)
        slots, visible, spoiled = look_up(keys)
        # Without the barrier, jaxlib 0.10 widens a whole bf16 cache to f32 ahead of the loop on a CPU.
        pool, slots = jax.lax.optimization_barrier((cache, slots))
        rows = read_rows(pool, kv_format, slots, cache_scale)[..., :dim]
        rows = rows.astype(q.dtype) if kv_format.is_quantised else rows
        # A weight of zero would not hide a NaN.
        rows = jnp.where(visible.any(axis=1)[:, :, None, None], rows, 0)
        logits = jnp.where(
            visible[:, :, None, None], product("bqhgd,bkhd->bqhgk", grouped, rows) * scale, -jnp.inf
        )
        values, weight_dtype = rows[..., : settings.dim_v], jnp.result_type(q, rows)
        return softmax.add(
            logits, lambda p: product("bqhgk,bkhd->bqhgd", p.astype(weight_dtype), values)
        ), invalid | spoiled

    return jax.lax.fori_loop(0, -(-counts.max(initial=0) // block), attend_block, state)
