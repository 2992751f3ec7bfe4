"""Loops over blocks of rows, which bound the portable path's memory."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_mla._core.mesh import vary_like

BLOCK_ELEMENTS = 2**25
"""About the most that one step of a loop holds in temporaries."""


def scan_blocks(
    step: Callable[[Any, Any, jax.Array], tuple[Any, Any]], carry: Any, rows: Any, most: int, axis: int = 0
) -> Any:
    """Like `lax.scan`, over equal blocks of at most `most` rows along `axis`.

    Padding would copy the inputs, so the last block overlaps the one before instead.
    `step(carry, block, counts)` is told which rows come for the last time. Only their results are kept.
    """
    count = jax.tree.leaves(rows)[0].shape[axis]
    blocks = -(-count // max(most, 1))
    if blocks <= 1:
        return step(carry, rows, jnp.ones(count, bool))
    size = -(-count // blocks)

    def run_block(index: Any, carry: Any) -> tuple[Any, Any, Any]:
        first = jnp.minimum(index * size, count - size)
        block = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, first, size, axis), rows)
        return first, *step(carry, block, (index == blocks - 1) | (first + jnp.arange(size) < count - size))

    def body(index: jax.Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
        first, carry, parts = run_block(index, state[0])
        return carry, jax.tree.map(
            lambda x, part: jax.lax.dynamic_update_slice_in_dim(x, part, first, axis), state[1], parts
        )

    def room_for(part: jax.ShapeDtypeStruct) -> jax.Array:
        return vary_like(jnp.zeros((*part.shape[:axis], count, *part.shape[axis + 1 :]), part.dtype), rows)

    results = jax.tree.map(room_for, jax.eval_shape(run_block, 0, carry)[2])
    return jax.lax.fori_loop(0, blocks, body, (carry, results))


def map_blocks(function: Callable[[Any], Any], rows: Any, most: int, axis: int = 0) -> Any:
    """Returns `function(rows)`, which treats each row by itself, in bounded memory."""
    return scan_blocks(lambda _, block, __: (None, function(block)), None, rows, most, axis)[1]
