"""Reads a prefix that all requests share once, with all their queries as one request."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_mla._core.checks import E4M3, INT32_MAX
from jax_mla._core.masks import NO_MASK
from jax_mla._core.merge import merge_decoded
from jax_mla._core.operands import Results
from jax_mla._decode.call import DecodeOperands, DecodeSettings, DenseOperands, Mode, RaggedOperands
from jax_mla._decode.visibility import Visibility

Decode = Callable[[DecodeOperands, DecodeSettings], Results]

LISTED_NARROW_ROWS = 32
"""A ragged request with up to this many query rows for each key goes to the kernel's narrow core."""
_COMPUTE_BOUND_ROWS = 128  # With this many rows for each key, a request is bound by its products already.


def attend_with_prefix(
    decode: Decode, operands: DecodeOperands, settings: DecodeSettings, in_one_call: bool
) -> Results:
    """No mask may hide the start of a request. `in_one_call` lets the kernels overlap the two parts."""
    if not isinstance(operands, DenseOperands) or operands.prefix is None:
        return decode(operands, settings)
    rows, q_len, heads, _ = operands.q.shape
    rows_per_key = q_len * heads // operands.cache.shape[2]
    if rows_per_key >= _COMPUTE_BOUND_ROWS or rows * q_len == 0 or operands.capacity == 0:
        return decode(operands.replace(prefix=None), settings)

    visibility = Visibility.of(operands, settings.rule)
    table, prefix = _true_prefix(operands, operands.prefix, visibility)
    own = operands.replace(prefix=None, sink=None)
    shared = DenseOperands(
        q=jax.lax.collapse(own.q, 0, 2)[None],
        q_rope=None if own.q_rope is None else jax.lax.collapse(own.q_rope, 0, 2)[None],
        cache=own.cache,
        descale_q=own.descale_q,
        descale_k=own.descale_k,
        table=table,
        lengths=prefix,
    )
    unmasked_settings = dataclasses.replace(settings, rule=NO_MASK)
    # Only the narrow core can run beside the wide one, which takes the prefix.
    is_narrow = rows_per_key <= LISTED_NARROW_ROWS and own.q.dtype != E4M3
    fits_twice = 2 * rows * q_len * heads <= INT32_MAX
    if in_one_call and is_narrow and fits_twice and own.mode is Mode.DENSE and own.tree is None:
        both = decode(_prefix_then_requests(shared, own, visibility.masks.end), unmasked_settings)
        out, lse = (x.reshape(2, rows, q_len, *x.shape[1:]) for x in both)
        (out, own_out), (lse, own_lse) = out[:, :, :, 0], lse[..., 0].swapaxes(2, 3)
    else:
        out, lse = decode(shared, unmasked_settings)
        lse = lse.reshape(heads, rows, q_len).swapaxes(0, 1)
        own_out, own_lse = decode(own.replace(starts=jnp.broadcast_to(prefix, own.lengths.shape)), settings)
    lse = jnp.where(visibility.length[:, None, None] > 0, lse, jnp.inf)
    return merge_decoded([(out.reshape(own_out.shape), lse), (own_out, own_lse)], operands.sink)


def _true_prefix(
    operands: DenseOperands, hint: jax.Array, visibility: Visibility
) -> tuple[jax.Array, jax.Array]:
    """The prefix's table `[1, max_pages]` and length `[1]`.

    It ends where the first mask starts, or the tables first differ. Idle requests have no part in it.
    """
    table, capacity = operands.table, operands.capacity
    unmasked = visibility.masks.end.min(axis=1)
    if operands.tree is not None:
        unmasked = jnp.minimum(unmasked, visibility.first_new_key)
    is_live = visibility.length > 0
    is_compared = is_live
    if isinstance(operands, RaggedOperands):
        is_compared = (operands.lengths > 0) & (jnp.diff(operands.cu_seqlens_q) > 0)
    shared = table[is_compared.argmax()][None]
    first_key = jax.lax.broadcasted_iota(jnp.int32, table.shape, 1) * operands.cache.shape[1]
    limit = jnp.where(is_compared[:, None] & (table != shared), first_key, capacity)
    unmasked = jnp.where(is_live, unmasked, capacity)
    # Where the rows are the table's, one reduction does for both.
    limit = jnp.minimum(limit, unmasked[:, None] if operands.mode is Mode.DENSE else unmasked.min())
    return shared, jnp.minimum(hint, limit.min()).clip(0)


def _prefix_then_requests(shared: DenseOperands, own: DenseOperands, end: jax.Array) -> RaggedOperands:
    """A ragged batch in which every query comes twice. `end` is that of each query's keys."""
    rows, q_len = end.shape
    prefix = jnp.broadcast_to(shared.lengths, end.shape)
    bounds = jnp.stack([jnp.zeros_like(prefix), prefix]), jnp.stack([prefix, end])

    def twice(part: jax.Array) -> jax.Array:
        return jnp.concatenate([part[0], part[0]])[:, None]

    return RaggedOperands(
        q=twice(shared.q),
        q_rope=None if shared.q_rope is None else twice(shared.q_rope),
        cache=own.cache,
        descale_q=own.descale_q,
        descale_k=own.descale_k,
        table=jnp.concatenate([shared.table, own.table]),
        lengths=jnp.concatenate([shared.lengths, own.lengths]),
        bounds=jnp.stack(bounds, axis=-1).reshape(-1, 1, 2),
        cu_seqlens_q=jnp.pad(q_len * jnp.arange(rows, 2 * rows + 1, dtype=jnp.int32), (1, 0)),
    )
