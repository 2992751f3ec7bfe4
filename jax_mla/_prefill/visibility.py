"""Who attends whom in dense prefill: by sequence, by token, and by tile."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_mla._core.masks import MaskRule
from jax_mla._core.ragged import Ranges
from jax_mla._prefill.call import PrefillOperands

SKIPPED, MASKED, UNMASKED = range(3)


def _query_shard(operands: PrefillOperands) -> tuple[Any, Any]:
    """The index of the first query that these operands hold, and the number on all shards."""
    shard = operands.query_shard
    return (0, operands.q_len) if shard is None else (shard[0], shard[1])


class Span(NamedTuple):
    """Consecutive tokens of each sequence, `[batch, sequences]`."""

    start: jax.Array
    length: jax.Array
    position: jax.Array
    """Of the first token."""

    def without_first(self, count: jax.Array) -> "Span":
        count = count.clip(0, self.length)
        return Span(self.start + count, self.length - count, self.position + count)


class Sequences(NamedTuple):
    queries: Span
    keys: Span
    invalid: jax.Array

    @classmethod
    def of(cls, operands: PrefillOperands) -> "Sequences":
        """Those of a call, or their parts on a shard of its queries. An invalid one has no keys."""
        first, all_queries = _query_shard(operands)

        def ranges(boundaries: jax.Array | None, tokens: Any) -> Ranges:
            if boundaries is None:
                boundaries = jax.lax.broadcasted_iota(jnp.int32, (len(operands.q), 2), 1) * tokens
            return Ranges.from_boundaries(boundaries, tokens)

        q, k = ranges(operands.cu_seqlens_q, all_queries), ranges(operands.cu_seqlens_kv, operands.kv_len)
        invalid = q.invalid | k.invalid
        keys = Span(k.start, jnp.where(invalid, 0, k.length), jnp.zeros_like(k.start))
        queries = Span(q.start, q.length, keys.length - q.length)
        if operands.query_shard is not None:
            start, length, position = queries.without_first(first - queries.start)
            start = (start - first).clip(0, operands.q_len)
            queries = Span(start, jnp.minimum(length, operands.q_len - start), position)
        return cls(queries, keys, invalid)

    def trimmed(self, rule: MaskRule) -> "Sequences":
        """Without the queries that see no key and the keys that no query sees, all of which come first."""
        queries, keys, invalid = self
        blind = jnp.where(
            keys.length > 0, rule.transposed().visible(keys.position)[0] - queries.position, queries.length
        )
        queries = queries.without_first(jnp.where(invalid, 0, blind))
        unseen = jnp.where(queries.length > 0, rule.visible(queries.position)[0], keys.length)
        return Sequences(queries, keys.without_first(unseen), invalid)


class Tags(NamedTuple):
    """Each token's segment and position, `[batch, tokens]`."""

    segment: jax.Array
    position: jax.Array

    @classmethod
    def given_or_default(cls, operands: PrefillOperands) -> tuple["Tags", "Tags"]:
        """Those of the queries, and of the keys."""

        def side(segment: jax.Array | None, position: jax.Array | None, tokens: int, first: Any) -> Tags:
            index = jax.lax.broadcasted_iota(jnp.int32, (len(operands.q), tokens), 1)
            return cls(
                jnp.zeros_like(index) if segment is None else segment,
                index + first if position is None else position,
            )

        first, all_queries = _query_shard(operands)
        return (
            side(
                operands.q_segments,
                operands.q_positions,
                operands.q_len,
                operands.kv_len - all_queries + first,
            ),
            side(operands.kv_segments, operands.kv_positions, operands.kv_len, 0),
        )


def pair_mask(own: Tags, other: Tags, rule: MaskRule) -> jax.Array:
    """`[batch, own, other]`."""
    first, last = rule.first_and_last(own.position[:, :, None])
    position = other.position[:, None]
    return (own.segment[:, :, None] == other.segment[:, None]) & (first <= position) & (position <= last)


class _TileSummary(NamedTuple):
    low: Tags
    high: Tags
    segment_bits: jax.Array
    complete: jax.Array


def _summarise(tags: Tags, rows: int, axis: int) -> _TileSummary:
    batch, tokens = tags.segment.shape
    tiles = -(-tokens // rows)
    segment, position = (
        jnp.pad(x, [(0, 0), (0, -tokens % rows)], "edge").reshape(batch, tiles, rows) for x in tags
    )
    # Unsorted ids give a tile a wide range. A hashed set of its ids rules out most of what that lets in.
    bits = 1 << (segment.astype(jnp.uint32) * jnp.uint32(0x9E3779B1) >> 27)
    summary = _TileSummary(
        Tags(segment.min(axis=2), position.min(axis=2)),
        Tags(segment.max(axis=2), position.max(axis=2)),
        jax.lax.reduce_or(bits, [2]),
        jnp.arange(tiles)[None] < tokens // rows,
    )
    return jax.tree.map(lambda x: jnp.expand_dims(x, axis), summary)


def classify_tiles(own: Tags, other: Tags, rule: MaskRule, own_rows: int, other_rows: int) -> jax.Array:
    """uint8 `[batch, own tiles, other tiles]`. One that is not provably hidden or open is `MASKED`."""
    a, b = _summarise(own, own_rows, 2), _summarise(other, other_rows, 1)
    (widest_first, narrowest_last), (narrowest_first, widest_last) = map(
        rule.first_and_last, (a.low.position, a.high.position)
    )
    may_meet = (a.low.segment <= b.high.segment) & (b.low.segment <= a.high.segment)
    may_meet &= (
        (a.segment_bits & b.segment_bits != 0)
        & (widest_first <= b.high.position)
        & (b.low.position <= widest_last)
    )
    all_meet = (a.low.segment == b.high.segment) & (b.low.segment == a.high.segment) & a.complete & b.complete
    all_meet &= (narrowest_first <= b.low.position) & (b.high.position <= narrowest_last)
    return jnp.where(all_meet, UNMASKED, jnp.where(may_meet, MASKED, SKIPPED)).astype(jnp.uint8)
