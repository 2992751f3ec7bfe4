"""From positions within requests to slots of the cache."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_mla import _checks as checks
from jax_mla._transforms import gather_sharding
from jax_mla._xla.cache import NO_SLOT


def logical_to_slots(
    positions: ArrayLike, block_table: ArrayLike, page_size: int, *, cu_seqlens_q: ArrayLike | None = None
) -> jax.Array:
    """Turns positions within requests into slots of the cache.

    Args:
      positions: `[batch, ...]`, or `[tokens, ...]` with `cu_seqlens_q`.
      block_table: `[batch, max_pages]`.
      page_size: Static.
      cu_seqlens_q: `[batch + 1]`. Request `i` owns the tokens from entry `i` up to entry `i + 1`.

    Returns:
      int32 slots in the shape of `positions`. The slot is `-1` for a position that is negative or past the
      table, for a token that no request owns, and for a page id that no cache can hold.
    """
    table = checks.index_array("block_table", block_table, "batch max_pages")
    positions = checks.index_array("positions", positions)
    page_size = checks.static_int("page_size", page_size, minimum=1)
    if positions.ndim == 0 or (cu_seqlens_q is None and len(positions) != len(table)):
        wanted = f"batch={len(table)}" if cu_seqlens_q is None else "tokens"
        raise ValueError(f"positions has shape {positions.shape}; expected [{wanted}, ...].")
    if cu_seqlens_q is not None:
        cu_seqlens_q = checks.index_array(
            "cu_seqlens_q", cu_seqlens_q, "batch+1", **{"batch+1": len(table) + 1}
        )
    return _logical_to_slots(positions, table, cu_seqlens_q, page_size)


@functools.partial(jax.jit, static_argnums=3)
def _logical_to_slots(
    positions: jax.Array, table: jax.Array, boundaries: jax.Array | None, page_size: int
) -> jax.Array:
    request = (
        jnp.arange(len(positions)) if boundaries is None else requests_of_tokens(boundaries, len(positions))
    )
    return look_up_slots(request.reshape(-1, *(1,) * (positions.ndim - 1)), positions, table, page_size)


def requests_of_tokens(boundaries: jax.Array, tokens: int) -> jax.Array:
    """Tokens outside the boundaries get -1, or the number of requests."""
    method = "compare_all" if len(boundaries) <= 256 else "scan_unrolled"
    return jnp.searchsorted(boundaries, jnp.arange(tokens, dtype=jnp.int32), side="right", method=method) - 1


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
