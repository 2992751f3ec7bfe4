"""Dense prefill, forward and backward, in blocks of queries and keys."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_mla._core.blocks import BLOCK_ELEMENTS
from jax_mla._core.mesh import vary_like
from jax_mla._core.operands import Results
from jax_mla._core.softmax import (
    OnlineSoftmax,
    accumulator_dtype,
    common_dtype,
    product,
    sink_factor,
    softmax_weights,
)
from jax_mla._core.split import join_parts, split_parts
from jax_mla._prefill import bitmask
from jax_mla._prefill.call import BackwardOperands, PrefillOperands, PrefillSettings
from jax_mla._prefill.visibility import SKIPPED, Sequences, Span, Tags, classify_tiles, pair_mask


def _tag_spans(span: Span, tokens: int, outside: int) -> Tags:
    token = jnp.arange(tokens, dtype=jnp.int32)[None]
    passed = jax.vmap(lambda starts: jnp.searchsorted(starts, token[0], side="right"))(span.start)
    sequence = passed.astype(jnp.int32) - 1
    start, length, position = (jnp.take_along_axis(x, sequence.clip(0), axis=1) for x in span)
    inside = (start <= token) & (token < start + length)
    return Tags(jnp.where(inside, sequence, outside), jnp.where(inside, position + token - start, 0))


def _finite(array: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the array with its non-finite rows zeroed, and which rows are finite.

    A weight of zero does not hide a NaN. Moving the NaN to the row's logits lets the mask hide it.
    """
    finite = jnp.isfinite(array).all(axis=-1)
    return jnp.where(finite[..., None], array, 0), finite


class _Blocked(NamedTuple):
    """The inputs, padded to whole blocks. Queries are `[batch, tokens, kv_heads, group, dim]`."""

    q: jax.Array
    k: jax.Array
    v: jax.Array
    q_tags: Tags
    k_tags: Tags
    mask: jax.Array | None
    invalid: jax.Array
    needed: jax.Array
    """`[query blocks, key blocks]`."""
    tokens_q: int
    tokens_kv: int
    block: int
    settings: PrefillSettings
    descales: jax.Array | None

    @classmethod
    def of(cls, operands: PrefillOperands, settings: PrefillSettings) -> "_Blocked":
        operands = operands.widened()
        q = join_parts(settings.q.of(operands.q), operands.q_rope)
        k = join_parts(settings.k.of(operands.k), operands.k_rope)
        (batch, tokens_q, heads, _), (_, tokens_kv, kv_heads, _) = q.shape, k.shape
        if operands.cu_seqlens_q is not None:
            sequences = Sequences.of(operands)
            q_tags, k_tags = (
                _tag_spans(sequences.queries, tokens_q, -1),
                _tag_spans(sequences.keys, tokens_kv, -2),
            )
            invalid = (q_tags.segment >= 0) & jnp.take_along_axis(
                sequences.invalid, q_tags.segment.clip(0), axis=1
            )
        else:
            q_tags, k_tags = Tags.given_or_default(operands)
            invalid = jnp.zeros((batch, tokens_q), bool)
        # XLA would take seconds to fold long constant tags.
        q_tags, k_tags = jax.lax.optimization_barrier((q_tags, k_tags))
        affordable = max((BLOCK_ELEMENTS // max(batch * heads, 1)).bit_length() // 2, 4)
        block = min(1 << affordable, 512, max(tokens_q, tokens_kv))
        needed = (classify_tiles(q_tags, k_tags, settings.rule, block, block) != SKIPPED).any(axis=0)
        if operands.mask is not None:
            needed &= _chosen_blocks(operands.mask, block, needed.shape[1])
        arrays = (
            q.reshape(batch, tokens_q, kv_heads, heads // kv_heads, q.shape[3]),
            k,
            settings.v.of(operands.v),
            q_tags,
            k_tags,
            operands.mask,
        )
        q, k, v, q_tags, k_tags, mask = jax.tree.map(lambda array: _pad(array, block), arrays)
        return cls(
            q,
            k,
            v,
            q_tags,
            k_tags,
            mask,
            invalid,
            needed,
            tokens_q,
            tokens_kv,
            block,
            settings,
            operands.descales,
        )

    def take(self, arrays: Any, index: jax.Array) -> Any:
        return jax.tree.map(
            lambda x: jax.lax.dynamic_slice_in_dim(x, index * self.block, self.block, axis=1), arrays
        )

    def logits(self, i: jax.Array, j: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The scaled logits `[batch, queries, kv_heads, group, keys]` of two blocks, and their mask."""
        offsets = jnp.arange(self.block, dtype=jnp.int32)[None]
        is_query, is_key = i * self.block + offsets < self.tokens_q, j * self.block + offsets < self.tokens_kv
        exists = is_query[:, :, None] & is_key[:, None]
        mask = exists & pair_mask(self.take(self.q_tags, i), self.take(self.k_tags, j), self.settings.rule)
        if self.mask is not None:
            mask &= bitmask.unpack(self.take(self.mask, i), j * self.block + offsets[0])
        products = product("bqhgd,bkhd->bqhgk", self.take(self.q, i), self.take(self.k, j))
        scale = self.settings.scale if self.descales is None else self.settings.scale * self.descales[0]
        return products.astype(accumulator_dtype(self.q, self.k, self.v)) * scale, mask[:, :, None, None]


def _pad(array: jax.Array, block: int) -> jax.Array:
    return jnp.pad(array, [(0, 0), (0, -array.shape[1] % block), *[(0, 0)] * (array.ndim - 2)])


def _chosen_blocks(bits: jax.Array, block: int, key_blocks: int) -> jax.Array:
    """`[query blocks, key blocks]`: whether any bit is set."""
    of_any_query = jax.lax.reduce_or(_pad(bits, block).reshape(len(bits), -1, block, bits.shape[2]), [0, 2])
    chosen = bitmask.unpack(of_any_query[None], jnp.arange(key_blocks * block, dtype=jnp.int32))
    return chosen.reshape(-1, key_blocks, block).any(axis=2)


def _unblock(blocks: jax.Array, tokens: int) -> jax.Array:
    return jax.lax.collapse(blocks.swapaxes(0, 1), 1, 3)[:, :tokens]


def _loop_over_needed(needed: jax.Array, body: Any, state: Any) -> Any:
    """Runs from the first needed block to the last."""
    index = jnp.arange(len(needed), dtype=jnp.int32)
    return jax.lax.fori_loop(
        index.min(where=needed, initial=len(needed)), index.max(where=needed, initial=-1) + 1, body, state
    )


def forward(operands: PrefillOperands, settings: PrefillSettings) -> Results:
    x = _Blocked.of(operands, settings)
    weight_dtype = common_dtype(x.q, x.k, x.v)

    def query_block(i: jax.Array) -> tuple[jax.Array, ...]:
        def add_keys(j: jax.Array, softmax: OnlineSoftmax) -> OnlineSoftmax:
            logits, mask = x.logits(i, j)
            values, finite = _finite(x.take(x.v, j))
            logits = jnp.where(
                mask, jnp.where(finite.swapaxes(1, 2)[:, None, :, None], logits, jnp.nan), -jnp.inf
            )
            return softmax.add(logits, lambda p: product("bqhgk,bkhd->bqhgd", p.astype(weight_dtype), values))

        rows = (len(x.q), x.block, *x.q.shape[2:4])
        softmax = OnlineSoftmax.start(rows, x.v.shape[-1], accumulator_dtype(x.q, x.k, x.v), like=x.q)
        softmax = _loop_over_needed(x.needed[i], add_keys, softmax)
        out, lse = softmax.finish()
        if x.descales is not None:
            out *= x.descales[1]
        if operands.sink is not None:
            out *= sink_factor(lse, operands.sink.reshape(rows[2:]))[..., None]
        largest = jnp.where(lse == -jnp.inf, lse, softmax.largest)
        return out.astype(x.q.dtype), lse.astype(jnp.float32), largest.astype(jnp.float32)

    results = jax.lax.map(query_block, jnp.arange(len(x.needed), dtype=jnp.int32))[
        : 1 + len(settings.statistics)
    ]
    merged = (jax.lax.collapse(_unblock(result, x.tokens_q), 2, 4) for result in results)
    return tuple(jnp.where(jnp.expand_dims(x.invalid, range(2, r.ndim)), jnp.nan, r) for r in merged)


def backward(operands: BackwardOperands, settings: PrefillSettings) -> Results:
    x = _Blocked.of(operands, settings)
    weight_dtype, sum_dtype = common_dtype(x.q, x.k, x.v), accumulator_dtype(x.q, x.k, x.v)
    padded = (_pad(array, x.block) for array in (operands.d_out, operands.lse, operands.delta))
    rows = [array.reshape(*x.q.shape[:4], *array.shape[3:]) for array in padded]

    def zeros(like: jax.Array) -> jax.Array:
        return vary_like(jnp.zeros(like.shape, sum_dtype), x.q)

    def key_block(dq: jax.Array, j: jax.Array) -> tuple[jax.Array, Any]:
        keys, values = x.take((x.k, x.v), j)

        def add_queries(i: jax.Array, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            dq, dk, dv = sums
            logits, mask = x.logits(i, j)
            d_out, lse, delta = x.take(rows, i)
            d_out, finite = _finite(d_out)
            p = softmax_weights(logits, jnp.where(finite, lse, jnp.nan))
            dp = product("bqhgd,bkhd->bqhgk", d_out, values).astype(sum_dtype)
            ds = p * (dp - delta.astype(sum_dtype)[..., None])
            p, ds = (jnp.where(mask, array, 0).astype(weight_dtype) for array in (p, ds))
            dq_block = x.take(dq, i) + product("bqhgk,bkhd->bqhgd", ds, _finite(keys)[0])
            return (
                jax.lax.dynamic_update_slice_in_dim(dq, dq_block, i * x.block, axis=1),
                dk + product("bqhgk,bqhgd->bkhd", ds, _finite(x.take(x.q, i))[0]),
                dv + product("bqhgk,bqhgd->bkhd", p, d_out),
            )

        dq, dk, dv = _loop_over_needed(x.needed[:, j], add_queries, (dq, zeros(keys), zeros(values)))
        return dq, ((dk * settings.scale).astype(x.k.dtype), dv.astype(x.v.dtype))

    dq, (dk, dv) = jax.lax.scan(key_block, zeros(x.q), jnp.arange(x.needed.shape[1], dtype=jnp.int32))
    dq = jax.lax.collapse((dq[:, : x.tokens_q] * settings.scale).astype(x.q.dtype), 2, 4)
    dk, dv = _unblock(dk, x.tokens_kv), _unblock(dv, x.tokens_kv)
    return (
        *split_parts(dq, settings.q.width, operands.q_rope is not None),
        *split_parts(dk, settings.k.width, operands.k_rope is not None),
        dv,
    )
