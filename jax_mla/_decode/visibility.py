"""Which keys the queries of dense decode see."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_mla._core.masks import MaskRule
from jax_mla._core.ragged import RaggedTokens, of_requests
from jax_mla._decode.call import DenseOperands, RaggedOperands


class QueryMasks(NamedTuple):
    """For each query, `[rows, q_len]`, its half-open interval of keys, and any tree mask within that."""

    begin: jax.Array
    end: jax.Array
    tree: jax.Array | None


class Visibility(NamedTuple):
    """One row for each request, or with ragged queries, for each token."""

    request: jax.Array
    """One past the last for padding."""
    length: jax.Array
    """Zero if invalid."""
    invalid: jax.Array
    first_new_key: jax.Array
    """The position of the request's first query."""
    first_token: jax.Array
    """That query's index among all."""
    masks: QueryMasks

    @classmethod
    def of(cls, operands: DenseOperands, rule: MaskRule) -> "Visibility":
        rows, q_len = operands.q.shape[:2]
        row, length = jnp.arange(rows, dtype=jnp.int32), operands.lengths
        start = jnp.zeros_like(length) if operands.starts is None else operands.starts
        if isinstance(operands, RaggedOperands):
            request, queries, place, invalid = RaggedTokens.from_boundaries(operands.cu_seqlens_q, rows)
            start, length = of_requests(start, request), of_requests(length, request)
            first_token, place = row - place, place[:, None]
            if operands.tree is not None:
                invalid |= queries > operands.tree.shape[2]
        else:
            request, queries, invalid = row, jnp.int32(q_len), jnp.zeros(rows, bool)
            first_token, place = row * q_len, jnp.arange(q_len, dtype=jnp.int32)[None]

        invalid |= (length < 0) | (length > operands.capacity)
        length = jnp.where(invalid, 0, length)
        if operands.bounds is None:
            begin, end = rule.visible((length - queries)[:, None] + place)
        else:
            begin, end = jnp.unstack(operands.bounds, axis=-1)
        begin, end = (x.clip(0, length[:, None]) for x in (jnp.maximum(begin, start[:, None]), end))
        return cls(
            request, length, invalid, length - queries, first_token, QueryMasks(begin, end, operands.tree)
        )

    def sees(self, keys: jax.Array) -> jax.Array:
        """`[rows, q_len, keys]`, for the positions `keys [rows, keys]`."""
        begin, end, tree = self.masks
        visible = (begin[:, :, None] <= keys[:, None]) & (keys[:, None] < end[:, :, None])
        return visible if tree is None else visible & self.tree_allows(keys, tree)

    def tree_allows(self, keys: jax.Array, tree: jax.Array) -> jax.Array:
        # The first column stands for all earlier keys.
        tree = jnp.pad(tree, [(0, 0), (0, 0), (1, 0)], constant_values=True)
        column = (keys - self.first_new_key[:, None] + 1).clip(0, tree.shape[2] - 1)
        return jnp.take_along_axis(tree, column[:, None], axis=2, mode="clip")
