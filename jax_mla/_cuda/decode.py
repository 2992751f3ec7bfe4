"""The planner and the decode kernel."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_mla._cuda.extension import KERNEL_DTYPES, SLAB_COLUMNS, absent, kernels
from jax_mla._settings import DecodeSettings
from jax_mla._transforms import Operands

_DIMS = ((576, 512), (512, 512), (320, 256), (288, 256))


def why_unsupported(operands: Operands, settings: DecodeSettings) -> str | None:
    q, cache = operands["q"], operands["cache"]
    if q.dtype not in KERNEL_DTYPES or cache.dtype != q.dtype:
        return f"the kernels take bfloat16 or float16, and q is {q.dtype} with k_cache {cache.dtype}"
    if (settings.dim, settings.dim_v) not in _DIMS:
        served = ", ".join(f"{dim}/{dim_v}" for dim, dim_v in _DIMS)
        return f"the decode kernels have dims {served}, not {settings.dim}/{settings.dim_v}"
    if cache.shape[-1] % 8:
        return f"the kernels need k_cache's rows to be a multiple of 8 wide, not {cache.shape[-1]}"
    if settings.scale <= 0:
        return f"the kernels need a positive softmax_scale, not {settings.scale}"
    return None


def plan_shapes() -> tuple[jax.ShapeDtypeStruct, ...]:
    return jax.ShapeDtypeStruct((kernels().plan_cuts, 2), jnp.int32), jax.ShapeDtypeStruct((2,), jnp.int32)


def plan(lengths: jax.Array, rows: int, kv_heads: int) -> tuple[jax.Array, ...]:
    call = jax.ffi.ffi_call("jax_mla_plan", plan_shapes(), vmap_method="sequential")
    return tuple(call(lengths, rows=np.int32(rows), kv_heads=np.int32(kv_heads)))


def decode(operands: Operands, settings: DecodeSettings) -> tuple[jax.Array, ...]:
    q, q_rope, cache = operands["q"], operands.get("q_rope"), operands["cache"]
    batch, q_len, heads, _ = q.shape
    kv_heads = cache.shape[2]
    rows = q_len * heads // kv_heads
    out = jax.ShapeDtypeStruct((batch, q_len, heads, settings.dim_v), q.dtype)
    lse = jax.ShapeDtypeStruct((batch, heads, q_len), jnp.float32)
    if out.size == 0:
        return jnp.zeros(out.shape, out.dtype), jnp.zeros(lse.shape, lse.dtype)
    if q_rope is not None and q.shape[-1] % SLAB_COLUMNS:
        q, q_rope = jnp.concatenate([q, q_rope], axis=-1), None

    def by_kv_head(part: jax.Array) -> jax.Array:
        # Moves no data with one kv head, or with one token.
        grouped = part.reshape(batch, q_len, kv_heads, heads // kv_heads, -1).swapaxes(1, 2)
        return grouped.reshape(batch, kv_heads, rows, -1)

    hints = [operands.get(name, absent(jnp.int32)) for name in ("cuts", "stamp")]
    if [hint.shape for hint in hints] != [shape.shape for shape in plan_shapes()]:
        hints = [absent(jnp.int32)] * 2
    scratch = jax.ShapeDtypeStruct((kernels().decode_scratch_bytes(rows, settings.dim_v),), jnp.uint8)
    results = jax.ffi.ffi_call("jax_mla_decode", (out, lse, scratch))(
        by_kv_head(q),
        absent(q.dtype) if q_rope is None else by_kv_head(q_rope),
        cache,
        operands["table"],
        operands["lengths"],
        operands.get("sink", absent(jnp.float32)),
        *hints,
        dim=np.int32(settings.dim),
        softmax_scale=np.float32(settings.scale),
        causal=settings.causal,
    )
    return tuple(results[:2])
