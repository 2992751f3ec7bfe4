"""Reads a prefix that all requests share once, with all their queries as one request."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_mla._formats import E4M3
from jax_mla._masks import NO_MASK
from jax_mla._merge import merge_decoded
from jax_mla._reach import Reach, key_capacity
from jax_mla._settings import DecodeSettings
from jax_mla._transforms import Operands

Decode = Callable[[Operands, DecodeSettings], tuple[jax.Array, ...]]

_NARROW_ROWS = 32


def attend_with_prefix(
    decode: Decode, operands: Operands, settings: DecodeSettings, in_one_call: bool
) -> tuple[jax.Array, ...]:
    """No mask may hide the start of a request. `in_one_call` lets the kernels overlap the two parts."""
    if "prefix" not in operands:
        return decode(operands, settings)
    operands = dict(operands)
    prefix = operands.pop("prefix")
    rows, q_len, heads, _ = operands["q"].shape
    # With this many rows for each key, a request is bound by its products already.
    if q_len * heads >= 128 * operands["cache"].shape[2] or rows * q_len == 0 or key_capacity(operands) == 0:
        return decode(operands, settings)
    sink = operands.pop("sink", None)

    # The prefix ends where the first mask starts. Idle requests have no part in it.
    reach = Reach.of(operands, settings.rule)
    is_live = reach.length > 0
    unmasked = reach.end.min(axis=1)
    if "tree" in operands:
        unmasked = jnp.minimum(unmasked, reach.first_new_key)
    prefix = jnp.minimum(prefix, unmasked.min(where=is_live, initial=key_capacity(operands))).clip(0)

    common = {name: operands[name] for name in ("cache", "descale_q", "descale_k") if name in operands}
    queries: Operands = {
        name: jax.lax.collapse(operands[name], 0, 2) for name in ("q", "q_rope") if name in operands
    }
    shared = {"table": operands["table"][reach.request[is_live.argmax()]][None], "lengths": prefix}
    unmasked_settings = dataclasses.replace(settings, rule=NO_MASK)
    # Only the narrow core can run beside the wide one, which takes the prefix.
    is_narrow = q_len * heads <= _NARROW_ROWS * operands["cache"].shape[2] and operands["q"].dtype != E4M3
    if in_one_call and is_narrow and not {"cu_q", "tree"} & operands.keys():
        ragged = _prefix_then_requests(queries, shared, operands, reach)
        out, lse = (
            x.reshape(2, rows, q_len, *x.shape[1:]) for x in decode(common | ragged, unmasked_settings)
        )
        (out, own_out), (lse, own_lse) = out[:, :, :, 0], lse[..., 0].swapaxes(2, 3)
    else:
        out, lse = decode(common | shared | {name: x[None] for name, x in queries.items()}, unmasked_settings)
        lse = lse.reshape(heads, rows, q_len).swapaxes(0, 1)
        starts = jnp.broadcast_to(prefix, operands["lengths"].shape)
        own_out, own_lse = decode(operands | {"starts": starts}, settings)
    lse = jnp.where(is_live[:, None, None], lse, jnp.inf)
    return merge_decoded([(out.reshape(own_out.shape), lse), (own_out, own_lse)], sink)


def _prefix_then_requests(queries: Operands, shared: Operands, operands: Operands, reach: Reach) -> Operands:
    """A ragged batch in which every query comes twice."""
    rows, q_len = reach.end.shape
    prefix = jnp.broadcast_to(shared["lengths"], reach.end.shape)
    begin, end = jnp.stack([jnp.zeros_like(prefix), prefix]), jnp.stack([prefix, reach.end])
    return {
        **{name: jnp.concatenate([x, x])[:, None] for name, x in queries.items()},
        **{name: jnp.concatenate([x, operands[name]]) for name, x in shared.items()},
        "cu_q": jnp.pad(q_len * jnp.arange(rows, 2 * rows + 1, dtype=jnp.int32), (1, 0)),
        "bounds": jnp.stack([begin, end], axis=-1).reshape(-1, 1, 2),
    }
