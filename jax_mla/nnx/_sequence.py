"""A training sequence: its documents, its order, and the shards that hold it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


def pick(arrays: Any, index: jax.Array) -> Any:
    """From each row of arrays `[batch, len, ...]`, the tokens in that row of `index`."""
    return jax.tree.map(lambda array: jax.vmap(lambda row, own: row[own])(array, index), arrays)


class Documents(NamedTuple):
    """`[batch, len]` arrays over whole rows. In *reading order*, each document is one run of tokens."""

    starts: jax.Array
    """In reading order, whether a token begins a document."""
    order: jax.Array | None
    """For each place in reading order, the token's index. None if they are the same."""
    place: jax.Array
    """Each token's place in reading order."""
    first: jax.Array
    """For each token, the place at which its document starts. So it also names the document."""

    @classmethod
    def of(cls, positions: jax.Array, segment_ids: jax.Array | None, permuted: bool) -> "Documents":
        index = jax.lax.broadcasted_iota(jnp.int32, positions.shape, 1)
        if segment_ids is None and not permuted:  # XLA would fold the scan below, and take seconds over it.
            return cls(index == 0, None, index, jnp.zeros_like(index))
        ids, order = jnp.zeros_like(positions) if segment_ids is None else segment_ids, None
        if permuted:
            ids, _, order = jax.lax.sort((ids, positions, index), dimension=1, num_keys=2)
        starts = (index == 0) | (ids != jnp.roll(ids, 1, axis=1))
        first = jax.lax.cummax(jnp.where(starts, index, 0), axis=1)
        if order is None:
            return cls(starts, None, index, first)
        place = jnp.argsort(order, axis=1).astype(jnp.int32)
        return cls(starts, order, place, pick(first, place))

    def largest(self, values: jax.Array) -> jax.Array:
        """For each token, the largest of its document's `values`."""
        by_first = jax.vmap(lambda row, first: jax.ops.segment_max(row, first, len(row)))(values, self.first)
        return pick(by_first, self.first)


class Shards(NamedTuple):
    """Moves arrays `[batch, len, ...]` along mesh axes that divide the tokens, inside `shard_map`."""

    axes: tuple[str, ...]

    @property
    def number(self) -> int:
        return jax.lax.axis_size(self.axes) if self.axes else 1

    @property
    def rank(self) -> Any:
        return jax.lax.axis_index(self.axes) if self.axes else 0

    def gather(self, parts: Any) -> Any:
        return jax.lax.all_gather(parts, self.axes, axis=1, tiled=True) if self.axes else parts

    def own_tokens(self, whole: jax.Array) -> jax.Array:
        size = whole.shape[1] // self.number
        return jax.lax.dynamic_slice_in_dim(whole, self.rank * size, size, axis=1) if self.axes else whole

    def own_turns(self, whole: jax.Array) -> jax.Array:
        """Of tokens that are dealt to the shards one at a time."""
        if not self.axes:
            return whole
        return whole.reshape(len(whole), -1, self.number, *whole.shape[2:])[:, :, self.rank]

    def join_turns(self, own: jax.Array) -> jax.Array:
        if not self.axes:
            return own
        return jax.lax.collapse(jax.lax.all_gather(own, self.axes, axis=2, to="invarying"), 1, 3)

    def _pad_heads(self, array: jax.Array, axis: int) -> jax.Array:
        """Heads of zeros let any number of shards divide them."""
        widths = [(0, -size % self.number * (i == axis)) for i, size in enumerate(array.shape)]
        return jnp.pad(array, widths)

    def own_heads(self, weight: jax.Array, axis: int) -> jax.Array:
        weight = self._pad_heads(weight, axis)
        size = weight.shape[axis] // self.number
        return jax.lax.dynamic_slice_in_dim(weight, self.rank * size, size, axis)

    def to_heads(self, own_tokens: jax.Array) -> jax.Array:
        """From all heads of this shard's tokens, to its heads of all tokens."""
        return jax.lax.all_to_all(self._pad_heads(own_tokens, 2), self.axes, 2, 1, tiled=True)

    def to_tokens(self, own_heads: jax.Array, heads: int) -> jax.Array:
        if not self.axes:
            return own_heads
        return jax.lax.all_to_all(own_heads, self.axes, 1, 2, tiled=True)[:, :, :heads]
