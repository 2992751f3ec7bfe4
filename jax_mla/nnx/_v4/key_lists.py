"""The keys that a query attends to, as lists for sparse attention."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_mla.nnx._v4.config import DeepseekV4Config

MOST_LISTED = 2**26
"""Entries in the lists of one kernel call: 256 MiB of indices."""


def window_of(places: jax.Array, window: int) -> jax.Array:
    """`[tokens, window]`. The places before a sequence's start are negative."""
    return places[:, None] + jnp.arange(1 - window, 1, dtype=jnp.int32)[None]


def shifted(rows: jax.Array, first: jax.Array) -> jax.Array:
    """Counts each token's `rows` from its `first`. The negative ones become -1, which attention skips."""
    return jnp.where(rows < 0, -1, rows + first[:, None])


class Queries(NamedTuple):
    """All arrays lead with `tokens`."""

    q: jax.Array
    window: jax.Array
    """The slots of the window's rows."""
    source: jax.Array
    """Where the sequence's entries are: the first one's row in training, and the request in serving."""
    visible: jax.Array
    """How many of them are complete."""
    chosen: jax.Array | None
    """The indexer's choice."""

    def entries(self, width: int) -> jax.Array:
        """Those that each query attends to, then -1s. A sequence has at most `width`."""
        if self.chosen is not None:
            return self.chosen
        entries = jnp.arange(width, dtype=jnp.int32)[None]
        return jnp.where(entries < self.visible[:, None], entries, -1)


def visible_entries(places: jax.Array, config: DeepseekV4Config) -> jax.Array:
    return (places + 1) // config.compress_ratio if config.compress_ratio else jnp.zeros_like(places)


Results = tuple[jax.Array, ...]


def in_blocks(attend: Callable[[Queries], Results], queries: Queries, width: int) -> Results:
    """Lists of all entries for all queries would be quadratic, so long calls make them block by block."""
    tokens = len(queries.q)
    blocks = -(-tokens * width // MOST_LISTED)
    if blocks <= 1 or queries.chosen is not None:
        return attend(queries)

    # Tokens are dealt out in turn, so that each block keeps all shards of a sequence busy.
    def deal(x: jax.Array) -> jax.Array:
        padded = jnp.pad(x, [(0, -tokens % blocks)] + [(0, 0)] * (x.ndim - 1))
        return padded.reshape(-1, blocks, *x.shape[1:]).swapaxes(0, 1)

    results = jax.lax.map(jax.checkpoint(attend), jax.tree.map(deal, queries))
    return tuple(jax.lax.collapse(x.swapaxes(0, 1), 0, 2)[:tokens] for x in results)
