"""A projection's steps one by one, and the values' expansion."""

import jax
import jax.numpy as jnp

from jax_mla._core.mesh import explicit_sharding, gather_sharding, replicated, sharded_like
from jax_mla._core.softmax import accumulator_dtype
from jax_mla._core.split import join_parts
from jax_mla._fused.call import Cut, ExpandOperands, ProjectionOperands, ProjectionSettings


def pooled(operands: ProjectionOperands) -> ProjectionOperands:
    """With the means in place of any state to pool."""
    if operands.members is None or operands.gate_bias is None:
        return operands
    state, members, (ratio, series, dim) = operands.first[0], operands.members, operands.gate_bias.shape
    present = ((members >= 0) & (members < len(state)))[..., None]
    source = state if len(state) else jnp.zeros((1, *state.shape[1:]), state.dtype)
    picked = source.at[members, jnp.arange(series * ratio)[None] // ratio].get(
        mode="clip", wrap_negative_indices=False, out_sharding=gather_sharding(members, state)
    )
    values, gates = jnp.split(jnp.where(present, picked.astype(accumulator_dtype(state)), 0), 2, axis=-1)
    bias = replicated(operands.gate_bias).astype(gates.dtype).swapaxes(0, 1).reshape(1, series * ratio, dim)
    weights = jax.nn.softmax(jnp.where(present, gates + bias, jnp.finfo(gates.dtype).min), axis=1)
    means = (weights * values).sum(axis=1)
    return operands.replace(first=means[None, :, None], members=None, gate_bias=None)


def _cut_out(terms: jax.Array, cut: Cut) -> jax.Array:
    columns = terms[..., cut.start : cut.start + cut.heads * cut.dim].astype(accumulator_dtype(terms)).sum(0)
    return columns if cut.heads == 1 else columns.reshape(len(columns), cut.heads, cut.dim)


def _normalised(x: jax.Array, operands: ProjectionOperands, settings: ProjectionSettings) -> jax.Array:
    if settings.norm == "centred":
        x -= x.mean(axis=-1, keepdims=True)
    x *= jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + settings.epsilon)
    if operands.weight is not None:
        x *= replicated(operands.weight).astype(x.dtype)[None, None]
    if operands.bias is not None:
        x += replicated(operands.bias).astype(x.dtype)[None, None]
    return x * settings.gain


def _rotated(x: jax.Array, cos: jax.Array, sin: jax.Array, settings: ProjectionSettings) -> jax.Array:
    before, rope, after = jnp.split(x, [settings.rope_start, settings.rope_start + 2 * cos.shape[1]], axis=-1)
    first, second = (
        jnp.split(rope, 2, axis=-1) if settings.pairing == "halves" else (rope[..., 0::2], rope[..., 1::2])
    )
    cos, sin = (
        sharded_like(jnp.broadcast_to(t.astype(x.dtype)[:, None], first.shape), x) for t in (cos, sin)
    )
    turned = [first * cos - second * sin, second * cos + first * sin]
    if settings.pairing == "interleaved":
        turned = [jnp.stack(turned, axis=-1).reshape(rope.shape)]
    return jnp.concatenate([before, *turned, after], axis=-1)


def _by_head(equation: str, x: jax.Array, matrix: jax.Array) -> jax.Array:
    if sharding := explicit_sharding(x):
        matrix = jax.sharding.reshard(matrix, sharding.update(spec=jax.P(None, sharding.spec[1])))
    else:
        matrix = replicated(matrix)
    return jnp.einsum(equation, x, matrix.astype(x.dtype))


def finished_rows(operands: ProjectionOperands, settings: ProjectionSettings) -> jax.Array:
    """`[tokens, heads, dim]`, after every step but the cache write."""
    first, *second = map(_cut_out, pooled(operands).parts(), settings.cuts)
    if settings.norm != "none":
        first = _normalised(first, operands, settings)
    rows = join_parts(first, second[0] if second else None)
    if operands.cos is not None and operands.sin is not None:
        rows = _rotated(rows, operands.cos, operands.sin, settings)
    rows = rows.astype(settings.dtype)
    return rows if operands.k_up is None else _by_head("thn,rhn->thr", rows, operands.k_up)


def expand_values(operands: ExpandOperands) -> jax.Array:
    return _by_head("thr,rhv->thv", operands.latents, operands.v_up)
