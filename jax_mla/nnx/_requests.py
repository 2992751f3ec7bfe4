"""The requests of a serving step: which new token is whose, and which requests are wrong."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jax_mla
from jax_mla.nnx._arguments import integers


class Requests(NamedTuple):
    """New tokens have the axes `[batch, q_len]`, or `[tokens]` if there are boundaries."""

    table: jax.Array
    lengths: jax.Array
    """Including the new tokens."""
    boundaries: jax.Array | None

    @classmethod
    def checked(cls, x: Any, block_table: Any, cache_seqlens: Any, cu_seqlens_q: Any) -> "Requests":
        boundaries = None if cu_seqlens_q is None else integers("cu_seqlens_q", cu_seqlens_q, "batch+1")
        batch = len(x) if boundaries is None else len(boundaries) - 1
        return cls(
            integers("block_table", block_table, "batch max_pages", batch=batch),
            integers("cache_seqlens", cache_seqlens, "batch", batch=batch),
            boundaries,
        )

    def owners(self, tokens: tuple[int, ...]) -> jax.Array:
        """Each ragged token's request. -1 for padding, and for a request whose boundaries are wrong."""
        # Where request `i` has the one slot `i`, a token's slot is its request.
        own_slot = jnp.arange(len(self.lengths), dtype=jnp.int32)[:, None]
        return jax_mla.logical_to_slots(
            jnp.zeros(tokens, jnp.int32), own_slot, 1, cu_seqlens_q=self.boundaries
        )

    def for_tokens(self, values: jax.Array, tokens: tuple[int, ...], padding: Any = 0) -> jax.Array:
        """Gives each token its request's entry of `values [batch]`."""
        if self.boundaries is None:
            return jnp.repeat(values[:, None], tokens[1], axis=1)
        return jnp.pad(values, (0, 1), constant_values=padding)[self.owners(tokens)]

    def largest(self, values: jax.Array) -> jax.Array:
        """For each request, the largest of its tokens' `values`, and at least -1."""
        if self.boundaries is None:
            return values.max(axis=1, initial=-1)
        largest = jnp.full(len(self.lengths) + 1, -1, values.dtype)
        return largest.at[self.owners(values.shape)].max(values)[:-1]

    def counts(self, tokens: tuple[int, ...]) -> jax.Array:
        """How many new tokens each request has, if its boundaries are right."""
        return (
            jnp.full_like(self.lengths, tokens[1]) if self.boundaries is None else jnp.diff(self.boundaries)
        )

    def offsets(self, tokens: tuple[int, ...]) -> jax.Array:
        """Each token's place among its request's new tokens."""
        index = jax.lax.broadcasted_iota(jnp.int32, tokens, len(tokens) - 1)
        return index if self.boundaries is None else index - self.for_tokens(self.boundaries[:-1], tokens)

    def positions(self, tokens: tuple[int, ...], page_size: int) -> jax.Array:
        """Where each token goes in its request. Negative if it must not be written.

        A table's spare entries may name other requests' pages, so a request that outgrows it writes nothing.
        """
        fits = (self.lengths >= 0) & (self.lengths <= self.capacity(page_size))
        first = self.for_tokens(self.lengths - self.counts(tokens), tokens)
        return jnp.where(self.for_tokens(fits, tokens, False), first + self.offsets(tokens), -1)

    def capacity(self, page_size: int) -> int:
        return min(self.table.shape[1] * page_size, 2**31 - 1)

    def slots(self, positions: jax.Array, page_size: int) -> jax.Array:
        return jax_mla.logical_to_slots(positions, self.table, page_size, cu_seqlens_q=self.boundaries)

    def are_wrong(self, cache: jax.Array, starts: jax.Array | None = None) -> jax.Array:
        """Whether a length is negative or beyond the table, or a page from `starts` on does not exist."""
        pages, page_size = cache.shape[:2]
        column = jax.lax.broadcasted_iota(jnp.int32, self.table.shape, 1)
        is_live = column <= (self.lengths[:, None] - 1) // page_size
        if starts is not None:
            is_live &= column >= starts[:, None] // page_size
        has_stray_page = (is_live & ((self.table < 0) | (self.table >= pages))).any(axis=1)
        return has_stray_page | (self.lengths < 0) | (self.lengths > self.capacity(page_size))
