"""The kernels that multiply each query's heads with the rows that it picks."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jax_mla._cuda.extension import KERNEL_DTYPES, SLAB_COLUMNS, absent, kernels
from jax_mla._settings import Product
from jax_mla._transforms import Operands

_MAX_DIM, _RUN_COLUMNS = 576, 32


def why_unsupported(q: jax.Array, rows: jax.Array) -> str | None:
    if q.dtype not in KERNEL_DTYPES or rows.dtype != q.dtype:
        return f"the kernels take bfloat16 or float16, and q is {q.dtype} with keys of {rows.dtype}"
    if (dim := rows.shape[-1]) > _MAX_DIM or dim % _RUN_COLUMNS:
        return f"these kernels take a dim that is a multiple of {_RUN_COLUMNS} up to {_MAX_DIM}, not {dim}"
    return None


def multiply(operands: Operands, product: Product, scale: float) -> tuple[jax.Array, ...]:
    given = [operands[name] for name in ("q", "q_rope") if name in operands]
    parts = (
        [jnp.concatenate(given, axis=-1)] if given[0].shape[-1] % SLAB_COLUMNS or not given[0].size else given
    )
    rows, indices, (tokens, heads, _) = operands["rows"], operands["indices"], parts[0].shape
    groups, scratch_bytes = kernels().gathered_sizes(product.value, tokens, heads, indices.shape[1])
    nothing = jax.ShapeDtypeStruct((0,), rows.dtype)
    gradients = [jax.ShapeDtypeStruct(part.shape, part.dtype) for part in parts if product.is_backward]
    results = (
        jax.ShapeDtypeStruct(
            rows.shape if product.is_backward else (tokens, groups, indices.shape[1]), jnp.float32
        ),
        *[*gradients, nothing, nothing][:2],
        jax.ShapeDtypeStruct((scratch_bytes,), jnp.uint8),
    )
    per_head = operands["lse"] * math.log2(math.e) if "lse" in operands else operands.get("weights")
    sums, *dq, _ = jax.ffi.ffi_call("jax_mla_gathered", results)(
        *[*parts, absent(rows.dtype)][:2],
        operands.get("d_out", operands.get("weighted_q", absent(rows.dtype))),
        rows,
        indices,
        operands.get("lengths", absent(jnp.int32)),
        *(
            absent(jnp.float32) if x is None else x
            for x in (per_head, operands.get("delta"), operands.get("d_scores"))
        ),
        product=np.int32(product.value),
        scale=np.float32(scale),
    )
    if not product.is_backward:
        return (sums.sum(axis=1),)
    in_order = sums.reshape(len(rows), -1, 4, 2, 2).swapaxes(2, 3).reshape(rows.shape)
    if len(parts) < len(given):
        dq = jnp.split(dq[0], [given[0].shape[-1]], axis=-1)
    return *dq[: len(given)], (in_order / kernels().weight_gain).astype(rows.dtype)
