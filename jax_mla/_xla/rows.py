"""Small operations on rows that several modules share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_mla._transforms import vary_like

BLOCK_ELEMENTS = 2**25
"""About the most that one step of a loop holds in temporaries."""


def join_parts(nope: jax.Array, rope: jax.Array | None) -> jax.Array:
    """Concatenates a split input, whose rope part may have one head for all."""
    if rope is None:
        return nope
    return jnp.concatenate([nope, jnp.broadcast_to(rope, (*nope.shape[:-1], rope.shape[-1]))], axis=-1)


def scan_chunks(
    step: Callable[[Any, Any, jax.Array], tuple[Any, Any]], carry: Any, rows: Any, most: int
) -> Any:
    """Like `lax.scan`, over equal chunks of at most `most` rows.

    Padding would copy the inputs, so the last chunk overlaps the one before instead.
    `step(carry, chunk, is_new)` is told which rows it has not seen yet.
    """
    leaves = jax.tree.leaves(rows)
    count = len(leaves[0])
    chunks = -(-count // max(most, 1))
    if chunks <= 1:
        return step(carry, rows, jnp.ones(count, bool))
    size = -(-count // chunks)

    def run_chunk(index: Any, carry: Any) -> tuple[Any, Any, Any]:
        first = jnp.minimum(index * size, count - size)
        chunk = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, first, size), rows)
        return first, *step(carry, chunk, first + jnp.arange(size) >= index * size)

    def body(index: jax.Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
        first, carry, parts = run_chunk(index, state[0])
        return carry, jax.tree.map(
            lambda x, part: jax.lax.dynamic_update_slice_in_dim(x, part, first, 0), state[1], parts
        )

    shapes = jax.eval_shape(run_chunk, 0, carry)[2]
    results = jax.tree.map(lambda x: vary_like(jnp.zeros((count, *x.shape[1:]), x.dtype), *leaves), shapes)
    return jax.lax.fori_loop(0, chunks, body, (carry, results))


def map_chunks(function: Callable[[Any], Any], rows: Any, most: int) -> Any:
    """Returns `function(rows)`, which treats each row by itself, in bounded memory."""
    return scan_chunks(lambda _, chunk, __: (None, function(chunk)), None, rows, most)[1]
