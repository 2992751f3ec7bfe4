"""Which keys the queries of dense decode see."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_mla._masks import MaskRule, Owners
from jax_mla._transforms import Operands


class Reach(NamedTuple):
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
    begin: jax.Array
    """`[rows, q_len]`, like `end`: each query's interval of keys, before any tree mask."""
    end: jax.Array

    @classmethod
    def of(cls, operands: Operands, rule: MaskRule) -> "Reach":
        rows, q_len = operands["q"].shape[:2]
        row, length = jnp.arange(rows, dtype=jnp.int32), operands["lengths"]
        start = operands.get("starts", jnp.zeros_like(length))
        if "cu_q" in operands:
            request, queries, place, invalid = Owners.from_boundaries(operands["cu_q"], rows)
            start, length = (jnp.pad(x, (0, 1))[request] for x in (start, length))
            first_token, place = row - place, place[:, None]
            if "tree" in operands:
                invalid |= queries > operands["tree"].shape[2]
        else:
            request, queries, invalid = row, jnp.int32(q_len), jnp.zeros(rows, bool)
            first_token, place = row * q_len, jnp.arange(q_len, dtype=jnp.int32)

        invalid |= (length < 0) | (length > key_capacity(operands))
        length = jnp.where(invalid, 0, length)
        if "bounds" in operands:
            begin, end = jnp.unstack(operands["bounds"], axis=-1)
        else:
            begin, end = rule.visible((length - queries)[:, None] + place)
        begin, end = (x.clip(0, length[:, None]) for x in (jnp.maximum(begin, start[:, None]), end))
        return cls(request, length, invalid, length - queries, first_token, begin, end)

    def sees(self, keys: jax.Array, tree: jax.Array | None) -> jax.Array:
        """`[rows, q_len, keys]`, for the positions `keys [rows, keys]`."""
        visible = (self.begin[:, :, None] <= keys[:, None]) & (keys[:, None] < self.end[:, :, None])
        return visible if tree is None else visible & self.tree_allows(keys, tree)

    def tree_allows(self, keys: jax.Array, tree: jax.Array) -> jax.Array:
        # The first column stands for all earlier keys.
        tree = jnp.pad(tree, [(0, 0), (0, 0), (1, 0)], constant_values=True)
        column = (keys - self.first_new_key[:, None] + 1).clip(0, tree.shape[2] - 1)
        return jnp.take_along_axis(tree, column[:, None], axis=2, mode="clip")


def key_capacity(operands: Operands) -> int:
    """The longest valid request."""
    (batch, max_pages), (pages, page_size, _, _) = operands["table"].shape, operands["cache"].shape
    return max_pages * page_size if batch and pages else 0
