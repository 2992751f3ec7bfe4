"""Who attends whom: by position, by sequence, and by tile."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_mla import _checks as checks
from jax_mla._slots import requests_of_tokens

MAX_POSITION = 2**29 - 1
_UNBOUNDED = 2**30 - 1

SKIPPED, MASKED, UNMASKED = range(3)


class MaskRule(NamedTuple):
    """Causal, window and chunk masks together: how far a position sees each way, within its chunk."""

    before: int
    after: int
    chunk: int
    """Zero for none."""

    @classmethod
    def from_arguments(cls, causal: Any, window: Any, chunk: Any) -> "MaskRule":
        reach = _UNBOUNDED if window is None else min(checks.static_int("window", window, 1) - 1, _UNBOUNDED)
        chunk = 0 if chunk is None else min(checks.static_int("chunk", chunk, 1), MAX_POSITION + 1)
        return cls(reach, 0 if checks.static_flag("causal", causal) else reach, chunk)

    @property
    def is_local(self) -> bool:
        """Whether there is a window or a chunk."""
        return self.before < _UNBOUNDED or self.chunk > 0

    def transposed(self) -> "MaskRule":
        """The rule by which keys see queries."""
        return MaskRule(self.after, self.before, self.chunk)

    def visible(self, position: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The interval of positions that `position` sees. Both ends rise with it."""
        begin, end = position - self.before, position + self.after + 1
        if not self.chunk:
            return begin, end
        first = position - position % self.chunk
        return jnp.maximum(begin, first), jnp.minimum(end, first + self.chunk)


NO_MASK = MaskRule(_UNBOUNDED, _UNBOUNDED, 0)


def query_shard(operands: dict[str, jax.Array], tokens_q: int) -> tuple[Any, Any]:
    """The index of the first query that these operands hold, and the number on all shards."""
    return (operands["q_shard"][0], operands["q_shard"][1]) if "q_shard" in operands else (0, tokens_q)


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
    def from_boundaries(cls, cu_q: jax.Array, cu_kv: jax.Array, tokens_q: Any, tokens_kv: int) -> "Sequences":
        """Spans ascend and lie within the tokens. A sequence that had to be moved for that is invalid."""
        given = jnp.stack([cu_q, cu_kv])
        bounds = jax.lax.cummax(jnp.stack([cu_q.clip(0, tokens_q), cu_kv.clip(0, tokens_kv)]), axis=2)
        moved = (bounds != given).any(axis=0)
        invalid = moved[:, :-1] | moved[:, 1:]
        (q_start, k_start), (q_length, k_length) = bounds[..., :-1], jnp.diff(bounds)
        k_length = jnp.where(invalid, 0, k_length)
        queries = Span(q_start, q_length, k_length - q_length)
        return cls(queries, Span(k_start, k_length, jnp.zeros_like(k_start)), invalid)

    @classmethod
    def of(cls, operands: dict[str, jax.Array], tokens_q: int, tokens_kv: int) -> "Sequences":
        """Those of a prefill call, or their parts on a shard of its queries."""
        first, all_queries = query_shard(operands, tokens_q)
        if "cu_q" in operands:
            cu_q, cu_kv = operands["cu_q"], operands["cu_kv"]
        else:
            ends = jax.lax.broadcasted_iota(jnp.int32, (len(operands["q"]), 2), 1)
            cu_q, cu_kv = ends * all_queries, ends * tokens_kv
        queries, keys, invalid = cls.from_boundaries(cu_q, cu_kv, all_queries, tokens_kv)
        if "q_shard" in operands:
            start, length, position = queries.without_first(first - queries.start)
            start = (start - first).clip(0, tokens_q)
            queries = Span(start, jnp.minimum(length, tokens_q - start), position)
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


class Owners(NamedTuple):
    """For each ragged query, `[tokens]`, its request and its place there."""

    request: jax.Array
    """One past the last for padding."""
    queries: jax.Array
    """How many the request has. Zero for padding."""
    place: jax.Array
    invalid: jax.Array

    @classmethod
    def from_boundaries(cls, boundaries: jax.Array, tokens: int) -> "Owners":
        spans, _, invalid = Sequences.from_boundaries(boundaries[None], boundaries[None], tokens, tokens)
        start, count, invalid = (jnp.pad(x[0], (0, 1)) for x in (spans.start, spans.length, invalid))
        request = requests_of_tokens(jax.lax.cummax(boundaries), tokens) % len(boundaries)
        index = jnp.arange(tokens, dtype=jnp.int32) - start[request]
        return cls(request, count[request], index, invalid[request])


class Tags(NamedTuple):
    """Each token's segment and position, `[batch, tokens]`."""

    segment: jax.Array
    position: jax.Array

    @classmethod
    def given_or_default(
        cls, operands: dict[str, jax.Array], tokens_q: int, tokens_kv: int
    ) -> tuple["Tags", "Tags"]:
        def side(prefix: str, tokens: int, first_position: Any) -> Tags:
            index = jax.lax.broadcasted_iota(jnp.int32, (len(operands["q"]), tokens), 1)
            position = operands.get(f"{prefix}_positions", index + first_position)
            segment = operands.get(f"{prefix}_segments", jnp.zeros_like(index))
            return cls(segment, position.clip(-MAX_POSITION, MAX_POSITION))

        first, all_queries = query_shard(operands, tokens_q)
        return side("q", tokens_q, tokens_kv - all_queries + first), side("kv", tokens_kv, 0)


def pair_mask(own: Tags, other: Tags, rule: MaskRule) -> jax.Array:
    """`[batch, own, other]`."""
    begin, end = rule.visible(own.position[:, :, None])
    position = other.position[:, None]
    return (own.segment[:, :, None] == other.segment[:, None]) & (begin <= position) & (position < end)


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
    (widest_begin, narrowest_end), (narrowest_begin, widest_end) = map(
        rule.visible, (a.low.position, a.high.position)
    )
    may_meet = (a.low.segment <= b.high.segment) & (b.low.segment <= a.high.segment)
    may_meet &= (
        (a.segment_bits & b.segment_bits != 0)
        & (widest_begin <= b.high.position)
        & (b.low.position < widest_end)
    )
    all_meet = (a.low.segment == b.high.segment) & (b.low.segment == a.high.segment) & a.complete & b.complete
    all_meet &= (narrowest_begin <= b.low.position) & (b.high.position < narrowest_end)
    return jnp.select([all_meet, may_meet], [UNMASKED, MASKED], SKIPPED).astype(jnp.uint8)
