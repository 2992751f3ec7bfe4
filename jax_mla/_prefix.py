"""Reads a prefix that all requests share once, with all their queries as one request."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_mla._masks import NO_MASK
from jax_mla._merge import merge_decoded
from jax_mla._reach import Reach, key_capacity
from jax_mla._settings import DecodeSettings
from jax_mla._transforms import Operands

Decode = Callable[[Operands, DecodeSettings], tuple[jax.Array, ...]]


def attend_with_prefix(decode: Decode, operands: Operands, settings: DecodeSettings) -> tuple[jax.Array, ...]:
    """No mask may hide the start of a request."""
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

    together: Operands = {
        name: operands[name] for name in ("cache", "descale_q", "descale_k") if name in operands
    }
    for name in ("q", "q_rope"):
        if name in operands:
            together[name] = jax.lax.collapse(operands[name], 0, 2)[None]
    together |= {"table": operands["table"][reach.request[is_live.argmax()]][None], "lengths": prefix}
    out, lse = decode(together, dataclasses.replace(settings, rule=NO_MASK))
    lse = jnp.where(is_live[:, None, None], lse.reshape(heads, rows, q_len).swapaxes(0, 1), jnp.inf)

    apart = decode(operands | {"starts": jnp.broadcast_to(prefix, operands["lengths"].shape)}, settings)
    return merge_decoded([(out.reshape(apart[0].shape), lse), apart], sink)
