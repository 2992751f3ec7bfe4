"""Each query's choice of keys in a whole sequence, and the faster way of attending to chosen keys."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

import jax_mla
from jax_mla.nnx._config import MLAConfig
from jax_mla.nnx._indexer import IndexerInputs
from jax_mla.nnx._projections import Projections
from jax_mla.nnx._sequence import Documents, Shards, pick


class Choice(NamedTuple):
    indices: jax.Array
    """`[batch, len, topk]`, into the whole row, or -1."""
    scores: jax.Array | None = None


class Costs(NamedTuple):
    """Picoseconds on an H100 at DeepSeek V3.2's dims, for one query and key."""

    masked_head: float
    """For each head, and every key that the query sees."""
    gathered: float
    """Only for chosen keys. Moving a row costs the same for any number of heads."""
    gathered_head: float

    def favour_mask(self, config: MLAConfig, heads: int, visible_pairs: float, chosen_pairs: float) -> bool:
        expanded = (config.nope_dim + config.rope_dim + config.value_dim) / 320
        latent = (2 * config.kv_rank + config.rope_dim) / 1088
        masked = visible_pairs * expanded * self.masked_head * heads
        return masked <= chosen_pairs * latent * (self.gathered + self.gathered_head * heads)


TRAINING, PREFILL = Costs(4.7, 700, 12.5), Costs(1.0, 30, 2.9)
MOST_MASKED_PAIRS = 2**32
"""A mask takes a bit for each."""


def trains_under_mask(config: MLAConfig, heads: int, length: int, topk: int) -> bool:
    """Whether dense attention that hides the other keys is faster than gathering the chosen ones."""
    topk = min(topk, length)
    return length**2 <= MOST_MASKED_PAIRS and TRAINING.favour_mask(
        config, heads, length**2 / 2, topk * (length - topk / 2)
    )


def prefills_under_mask(
    config: MLAConfig, heads: int, tokens: int, max_keys: int, longest: int, topk: int
) -> bool:
    """Likewise. Lengths are traced, so it assumes the worst: one request of `longest` keys."""

    def pairs(most: int) -> float:
        most = min(most, longest)
        return tokens * most - max(most - max(longest - tokens, 0), 0) ** 2 / 2

    # A mask expands every key, where gathering absorbs as much into each query and its output.
    expansion = (max_keys - tokens) * config.kv_rank * 0.7
    return (
        tokens <= max_keys
        and tokens * max_keys <= MOST_MASKED_PAIRS
        and PREFILL.favour_mask(config, heads, pairs(longest) + expansion, pairs(topk))
    )


def choose_keys(
    layer: Projections, inputs: IndexerInputs, documents: Documents, is_packed: bool, shards: Shards
) -> Choice:
    """The indexer takes each document's queries and keys as one run."""
    assert layer.config.indexer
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

    places, scores = jax.vmap(in_row)(IndexerInputs(q, k, weights), documents.starts, place, first)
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
