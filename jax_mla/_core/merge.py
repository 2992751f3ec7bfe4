"""Joins attention results over disjoint sets of keys."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_mla._core import checks
from jax_mla._core.softmax import accumulator_dtype, common_dtype, sink_factor


def merge_attn_states(
    outs: Sequence[ArrayLike] | jax.Array,
    lses: Sequence[ArrayLike] | jax.Array,
    *,
    attn_sink: ArrayLike | None = None,
    lse_heads_first: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Returns the `(out, lse)` of attention over the union of the parts' keys. Differentiable.

    Args:
      outs: The parts' outputs, `[..., heads, dim_v]` each, computed without a sink. A sequence, or one array
        stacked along a first axis.
      lses: Their `lse`, `[..., heads]` each. Either infinity marks a part without keys.
      attn_sink: `[heads]`, applied once to the result.
      lse_heads_first: Take and return `lse` as decode does, `[batch, heads, q_len]`.

    Returns:
      `out` in the parts' dtype, and f32 `lse`. Where all parts are empty, zeros and `-inf`.
    """
    if len(outs) == 0 or len(outs) != len(lses):
        raise ValueError(
            f"outs has {len(outs)} parts and lses has {len(lses)}; expected the same, at least 1."
        )
    out_parts = [checks.float_array(f"outs[{i}]", out) for i, out in enumerate(outs)]
    lse_parts = [checks.float_array(f"lses[{i}]", lse) for i, lse in enumerate(lses)]
    heads_first = checks.static_flag("lse_heads_first", lse_heads_first)
    shape = out_parts[0].shape
    if len(shape) < 2 + heads_first:
        raise ValueError(f"outs[0] has shape {shape}; expected [..., {'q_len, ' * heads_first}heads, dim_v].")
    lse_shape = (*shape[:-3], shape[-2], shape[-3]) if heads_first else shape[:-1]
    for i, (out, lse) in enumerate(zip(out_parts, lse_parts, strict=True)):
        if out.shape != shape:
            raise ValueError(f"outs[{i}] has shape {out.shape}; expected {shape}, like outs[0].")
        if lse.shape != lse_shape:
            raise ValueError(
                f"lses[{i}] has shape {lse.shape}; expected {lse_shape} with lse_heads_first={heads_first}."
            )
    return _merge(out_parts, lse_parts, checks.sink_array(attn_sink, shape[-2]), heads_first)


def merge_decoded(
    parts: Sequence[Sequence[jax.Array]], sink: jax.Array | None, mesh_axes: tuple[str, ...] = ()
) -> tuple[jax.Array, jax.Array]:
    """Takes and returns `(out, lse)` as decode gives them. Devices along `mesh_axes` have more parts."""
    out, lse = _merge([part[0] for part in parts], [part[1] for part in parts], sink, True, mesh_axes)
    return out, jnp.where(lse == -jnp.inf, jnp.inf, lse)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _merge(
    outs: list[jax.Array],
    lses: list[jax.Array],
    sink: jax.Array | None,
    heads_first: bool,
    mesh_axes: tuple[str, ...] = (),
) -> tuple[jax.Array, jax.Array]:
    dtype = accumulator_dtype(*outs, *lses)
    lses = [(lse.swapaxes(-1, -2) if heads_first else lse).astype(dtype) for lse in lses]
    lses = [jnp.where(jnp.isinf(lse), -jnp.inf, lse) for lse in lses]
    largest = jax.lax.stop_gradient(functools.reduce(jnp.maximum, lses))
    largest = jax.lax.pmax(largest, mesh_axes) if mesh_axes else largest
    largest = jnp.where(jnp.isfinite(largest), largest, 0)
    weights = [jnp.exp(lse - largest) for lse in lses]
    # An empty part's output may hold anything.
    out = sum(
        weight[..., None] * jnp.where(jnp.isinf(part_lse)[..., None], 0, part).astype(dtype)
        for weight, part_lse, part in zip(weights, lses, outs, strict=True)
    )
    out, total = jax.lax.psum((out, sum(weights)), mesh_axes) if mesh_axes else (out, sum(weights))
    empty = total == 0
    total = jnp.where(empty, 1, total)
    lse = jnp.where(empty, -jnp.inf, largest + jnp.log(total))
    out *= ((1 if sink is None else sink_factor(lse, sink)) / total)[..., None]
    lse = lse.swapaxes(-1, -2) if heads_first else lse
    return jnp.asarray(out, common_dtype(*outs)), lse.astype(jnp.float32)
