"""Small operations on rows that several modules share."""

import jax
import jax.numpy as jnp


def join_parts(nope: jax.Array, rope: jax.Array | None) -> jax.Array:
    """Concatenates a split input, whose rope part may have one head for all."""
    if rope is None:
        return nope
    return jnp.concatenate([nope, jnp.broadcast_to(rope, (*nope.shape[:-1], rope.shape[-1]))], axis=-1)
