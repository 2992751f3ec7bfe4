"""From positions within requests to slots. A slot is the index of a cache's row, counted over all pages."""

import functools

import jax
import jax.numpy as jnp

from jax_mla._core import checks
from jax_mla._core.mesh import gather_sharding
from jax_mla._core.ragged import RaggedTokens

NO_SLOT = -1
INVALID_SLOT = -2


@functools.partial(jax.jit, static_argnums=3)
def slots_of_positions(
    positions: jax.Array, table: jax.Array, boundaries: jax.Array | None, page_size: int
) -> jax.Array:
    request = jnp.arange(len(positions), dtype=jnp.int32)
    if boundaries is not None:
        tokens = RaggedTokens.from_boundaries(boundaries, len(positions))
        request = jnp.where(tokens.invalid, len(table), tokens.request)
    return look_up_slots(request.reshape(-1, *(1,) * (positions.ndim - 1)), positions, table, page_size)


def look_up_slots(request: jax.Array, positions: jax.Array, table: jax.Array, page_size: int) -> jax.Array:
    if table.size == 0:
        return jnp.full_like(positions, NO_SLOT)
    page = table.at[request, positions // page_size].get(
        mode="fill",
        fill_value=-1,
        wrap_negative_indices=False,
        out_sharding=gather_sharding(positions, table),
    )
    addressable = (page >= 0) & (page < checks.INT32_MAX // page_size)
    return jnp.where(addressable, page * page_size + positions % page_size, NO_SLOT)
