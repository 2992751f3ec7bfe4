"""Each query's choice of keys in a whole sequence, and the faster way of attending to chosen keys."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

import jax_mla
from jax_mla.nnx._config import MLAConfig
from jax_mla.nnx._indexer import IndexerInputs
from jax_mla.nnx._projections import Projections
from jax_mla.nnx._sequence import Documents, Shards, pick
from jax_mla.nnx._sharding import Layout


class Choice(NamedTuple):
    indices: jax.Array
    """`[batch, len, topk]`, into the whole row, or -1."""
    scores: jax.Array | None = None


class Costs(NamedTuple):
    """Picoseconds on an H100 at DeepSeek V3.2's dims, for one query and key.

    Gathering is up to twice as fast where neighbours choose alike, and these lie between.
    """

    masked_head: float
    """For each head, and every key that the query sees."""
    gathered: float
    """Only for chosen keys. Moving a row costs the same for any number of heads."""
    gathered_head: float

    def saved_by_mask(self, config: MLAConfig, heads: int, queries: int, keys: int, topk: int) -> float:
        """The queries are the last of the keys."""

        def pairs(most: int) -> float:
            most = min(most, keys)
            return queries * most - max(most - max(keys - queries, 0), 0) ** 2 / 2

        expanded = (config.nope_dim + config.rope_dim + config.value_dim) / 320
        latent = (2 * config.kv_rank + config.rope_dim) / 1088
        gathered = pairs(topk) * latent * (self.gathered + self.gathered_head * heads)
        return gathered - pairs(keys) * expanded * self.masked_head * heads


TRAINING, PREFILL = Costs(4.7, 700, 12.5), Costs(0.95, 90, 2.35)
EXPANDING, ABSORBING = 430, 2000
"""Likewise for each head in prefill. A mask expands every key, and gathering absorbs into every query."""
MOST_MASKED_PAIRS = 2**32
"""A mask takes a bit for each."""


def trains_under_mask(config: MLAConfig, heads: int, length: int, topk: int) -> bool:
    """Whether dense attention that hides the other keys is faster than gathering the chosen ones."""
    return length**2 <= MOST_MASKED_PAIRS and TRAINING.saved_by_mask(config, heads, length, length, topk) >= 0


def prefills_under_mask(
    config: MLAConfig, heads: int, tokens: int, max_keys: int, longest: int, topk: int
) -> bool:
    """Likewise. Lengths are traced, so it assumes the worst: one request of `longest` keys."""
    if tokens > max_keys or tokens * max_keys > MOST_MASKED_PAIRS:
        return False
    weights = heads * config.kv_rank * (config.nope_dim + config.value_dim) / (512 * 256)
    projections = weights * (EXPANDING * max_keys - ABSORBING * tokens)
    return PREFILL.saved_by_mask(config, heads, tokens, longest, topk) >= projections


def choose_keys(
    layer: Projections, inputs: IndexerInputs, documents: Documents, is_packed: bool, layout: Layout
) -> Choice:
    """The indexer takes each document's queries and keys as one run."""
    assert layer.config.indexer
    shards = Shards(layout.sequence)
    q, k, weights = jax.lax.stop_gradient(inputs._replace(k=shards.gather(inputs.k)))
    place, first = shards.own_tokens(documents.place), shards.own_tokens(documents.first)
    length, topk, to_sort = k.shape[1], min(layer.config.indexer.topk, k.shape[1]), None
    if documents.order is not None:
        k, to_sort = pick(k, documents.order), jnp.argsort(place, axis=1)
        q, weights, place, first = pick((q, weights, place, first), to_sort)

    def in_row(inputs: IndexerInputs, starts: jax.Array, place: jax.Array, first: jax.Array) -> Choice:
        of_keys, of_queries = jnp.array([0, length]), jnp.array([0, len(place)])
        if is_packed:
            (of_keys,) = jnp.nonzero(starts, size=length + 1, fill_value=length)
            is_whole = len(place) == length
            of_queries = of_keys if is_whole else jnp.searchsorted(place, of_keys, method="scan_unrolled")
        _, rows, scores = jax_mla.lightning_indexer(
            *inputs,
            topk,
            cu_seqlens_q=of_queries,
            cu_seqlens_kv=of_keys,
            causal=False,
            ends=place - first + 1,
            return_slots=True,
            return_scores=True,
            implementation=layer.implementation,
        )
        return Choice(rows, scores)

    # Shards of the heads all hold the indexer. Taking queries in turn gives them equally many keys.
    turns = Shards(layout.heads if q.shape[1] % layout.shards(layout.heads) == 0 else ())
    q, weights, place, first = map(turns.own_turns, (q, weights, place, first))
    choice = jax.vmap(in_row)(IndexerInputs(q, k, weights), documents.starts, place, first)
    places, scores = jax.tree.map(turns.join_turns, choice)
    if to_sort is None:
        return Choice(places, scores)
    indices = jnp.where(places < 0, -1, pick(documents.order, places))
    return pick(Choice(indices, scores), jnp.argsort(to_sort, axis=1))


def given_keys(indices: jax.Array, documents: Documents, shards: Shards) -> Choice:
    """Skips indices that point at a later token or into another document."""
    places = indices if documents.order is None else jax.vmap(jnp.take)(documents.place, indices)
    first, last = (shards.own_tokens(limit)[..., None] for limit in (documents.first, documents.place))
    is_visible = (indices >= 0) & (first <= places) & (places <= last)
    return Choice(jnp.where(is_visible, indices, -1))
