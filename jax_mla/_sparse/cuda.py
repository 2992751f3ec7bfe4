"""The kernels that multiply each query's heads with the rows that it picks."""

import functools
import math

import jax
import jax.numpy as jnp

from jax_mla._core.backward import log2_sum_exp
from jax_mla._core.extension import KERNEL_DTYPES, SLAB_COLUMNS, kernels
from jax_mla._core.ffi import Attribute, call_kernel
from jax_mla._core.operands import Results
from jax_mla._core.split import join_parts, split_parts
from jax_mla._sparse.call import GatheredOperands, Product

MAX_DIM, DIM_MULTIPLE = 576, 32
_MOST_GAIN = 16


def why_unsupported(operands: GatheredOperands) -> str | None:
    q, rows = operands.q, operands.rows
    if q.dtype not in KERNEL_DTYPES or rows.dtype != q.dtype:
        return f"the kernels take bfloat16 or float16, and q is {q.dtype} with keys of {rows.dtype}"
    if (dim := rows.shape[-1]) > MAX_DIM or dim % DIM_MULTIPLE:
        return f"these kernels take a dim that is a multiple of {DIM_MULTIPLE} up to {MAX_DIM}, not {dim}"
    return None


def weight_gain(scale: float) -> float:
    """A power of two by which the backward kernels multiply their 16-bit weights, against underflow.

    It is at most `1 / scale`, so that scaled gradients overflow no sooner than the unscaled ones would.
    """
    most = _MOST_GAIN if abs(scale) * _MOST_GAIN <= 1 else 1 / abs(scale)
    return math.ldexp(0.5, math.frexp(most)[1])


def _largest_factors(arrays: dict[str, jax.Array]) -> jax.Array:
    """`[tokens, kinds]`: the largest value that each kind of a token's weights is multiplied with."""
    kinds = [("q", "q_rope"), ("d_out",)] if "d_out" in arrays else [("weighted_q",)]
    largest = [
        functools.reduce(
            jnp.maximum,
            (jnp.abs(arrays[name]).max(axis=(1, 2), initial=0) for name in kind if name in arrays),
        )
        for kind in kinds
    ]
    return jnp.stack(largest, axis=1).astype(jnp.float32)


def multiply(product: Product, scale: float, deterministic: bool) -> Results:
    nope_width, is_split = product.q.shape[-1], product.q_rope is not None
    if nope_width % SLAB_COLUMNS or nope_width == 0:
        product = product.replace(q=join_parts(product.q, product.q_rope), q_rope=None)
    arrays, rows = product.arrays(), product.rows
    if "lse" in arrays:
        arrays["log2_sum_exp"] = log2_sum_exp(arrays.pop("lse"))
    if deterministic:
        arrays["largest_factors"] = _largest_factors(arrays)

    (tokens, heads, _), topk, gain = product.q.shape, product.indices.shape[1], weight_gain(scale)
    groups, scratch_bytes = kernels().gathered_sizes(
        product.name, tokens, heads, topk, *rows.shape, deterministic
    )
    sums_shape = rows.shape if product.is_backward else (tokens, groups, topk)
    results = {"sums": jax.ShapeDtypeStruct(sums_shape, jnp.float32)}
    for name in ("q", "q_rope") if product.is_backward else ():
        if name in arrays:
            results[f"d{name}"] = jax.ShapeDtypeStruct(arrays[name].shape, arrays[name].dtype)
    if scratch_bytes:
        results["scratch"] = jax.ShapeDtypeStruct((scratch_bytes,), jnp.uint8)
    attributes: dict[str, Attribute] = {"product": product.name, "scale": scale, "weight_gain": gain}
    outputs = call_kernel("jax_mla_gathered", arrays, results, attributes)
    if not product.is_backward:
        return (outputs["sums"].sum(axis=1),)

    # Of every 16 columns, the kernel leaves pairs from the two halves in turn.
    d_rows = outputs["sums"].reshape(len(rows), -1, 4, 2, 2).swapaxes(2, 3).reshape(rows.shape)
    dq = (
        [outputs["dq"], outputs["dq_rope"]]
        if "dq_rope" in outputs
        else split_parts(outputs["dq"], nope_width, is_split)
    )
    return *dq, (d_rows / gain).astype(rows.dtype)
