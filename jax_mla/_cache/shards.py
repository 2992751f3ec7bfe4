"""Turns the slots and block tables of a whole cache into those of a shard of its pages."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp


class PageShard(NamedTuple):
    rank: jax.Array
    shards: int

    @classmethod
    def along(cls, mesh_axes: tuple[str, ...]) -> "PageShard":
        if not mesh_axes:
            return cls(jnp.int32(0), 1)
        return cls(jax.lax.axis_index(mesh_axes), jax.lax.axis_size(mesh_axes))

    def own_slots(self, slots: jax.Array, cache: jax.Array) -> jax.Array:
        """Slots of the whole cache as slots of this shard of it, or -1."""
        held = cache.shape[0] * cache.shape[1]
        return jnp.where(slots // max(held, 1) == self.rank, slots - self.rank * held, -1)


@dataclasses.dataclass(frozen=True)
class OwnPages:
    """A block table in which a shard has moved its own pages to the front.

    That keeps their order, so each query still sees one interval of keys, and the work falls with the number
    of shards.
    """

    table: jax.Array
    page_size: int
    is_own: jax.Array
    own_before: jax.Array
    source_column: jax.Array

    @classmethod
    def of(cls, shard: PageShard, table: jax.Array, cache: jax.Array) -> "OwnPages":
        pages, page_size, _, _ = cache.shape
        # A page outside the whole cache goes to the nearest shard, for which it is outside too.
        is_own = (table // pages).clip(0, shard.shards - 1) == shard.rank
        before = jnp.cumsum(is_own, axis=1, dtype=jnp.int32) - is_own.astype(jnp.int32)
        request, column = jnp.indices(table.shape, jnp.int32)
        source = (
            jnp.zeros_like(table)
            .at[request, jnp.where(is_own, before, table.shape[1])]
            .set(column, mode="drop")
        )
        return cls(
            jnp.take_along_axis(table, source, axis=1) - shard.rank * pages, page_size, is_own, before, source
        )

    def _entry(self, request: jax.Array, position: jax.Array) -> tuple[jax.Array, jax.Array]:
        batch, max_pages = self.table.shape
        return request.clip(0, batch - 1), (position // self.page_size).clip(0, max_pages - 1)

    def keys_before(self, request: jax.Array, position: jax.Array) -> jax.Array:
        """How many of the shard's keys come before a position of the whole request."""
        at = self._entry(request, position)
        return self.own_before[at] * self.page_size + jnp.where(
            self.is_own[at], position - at[1] * self.page_size, 0
        )

    def position_of(self, request: jax.Array, key: jax.Array) -> jax.Array:
        """Where one of the shard's keys lies in the whole request."""
        return self.source_column[self._entry(request, key)] * self.page_size + key % self.page_size
