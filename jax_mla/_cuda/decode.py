"""The planner and the decode kernel."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_mla._cuda.extension import KERNEL_DTYPES, SLAB_COLUMNS, absent, kernels
from jax_mla._formats import E4M3, FP8
from jax_mla._settings import DecodeSettings
from jax_mla._transforms import Operands

_DIMS = ((576, 512), (512, 512), (320, 256), (288, 256))


def why_unsupported(operands: Operands, settings: DecodeSettings) -> str | None:
    if settings.rule.is_local or operands.keys() & {"starts", "tree", "cu_q"}:
        return "the dense decode kernels take no window, chunk, cache_starts, tree_mask or cu_seqlens_q"
    q = operands["q"]
    caches = [operands[name] for name in ("cache", "extra_cache") if name in operands]
    unquantised = [
        cache for cache, kv_format in zip(caches, settings.formats, strict=True) if not kv_format.is_quantised
    ]
    dtype = jnp.bfloat16 if q.dtype == E4M3 else q.dtype
    if dtype not in KERNEL_DTYPES or any(cache.dtype != dtype for cache in unquantised):
        return f"the kernels take bfloat16 or float16, and q is {q.dtype} with k_cache {caches[0].dtype}"
    if (settings.dim, settings.dim_v) not in _DIMS:
        served = ", ".join(f"{dim}/{dim_v}" for dim, dim_v in _DIMS)
        return f"the decode kernels have dims {served}, not {settings.dim}/{settings.dim_v}"
    for cache in unquantised:
        if cache.shape[-1] % 8:
            return f"the kernels need a cache's rows to be a multiple of 8 wide, not {cache.shape[-1]}"
    if settings.scale <= 0:
        return f"the kernels need a positive softmax_scale, not {settings.scale}"
    return None


def plan_shapes() -> tuple[jax.ShapeDtypeStruct, ...]:
    return jax.ShapeDtypeStruct((kernels().plan_cuts, 2), jnp.int32), jax.ShapeDtypeStruct((2,), jnp.int32)


def plan(lengths: jax.Array, rows: int, kv_heads: int) -> tuple[jax.Array, ...]:
    call = jax.ffi.ffi_call("jax_mla_plan", plan_shapes(), vmap_method="sequential")
    return tuple(call(lengths, rows=np.int32(rows), kv_heads=np.int32(kv_heads)))


def decode(operands: Operands, settings: DecodeSettings) -> tuple[jax.Array, ...]:
    parts, cache = [operands[name] for name in ("q", "q_rope") if name in operands], operands["cache"]
    sparse = "indices" in operands
    fp8_products = parts[0].dtype == E4M3 and not sparse and settings.formats[0] is FP8
    if parts[0].dtype == E4M3 and not fp8_products:
        parts = [part.astype(jnp.bfloat16) for part in parts]
    if parts[0].shape[-1] * parts[0].dtype.itemsize % (2 * SLAB_COLUMNS):
        parts = [jnp.concatenate(parts, axis=-1)]

    batch, q_len, heads, _ = parts[0].shape
    kv_heads = cache.shape[2]
    rows = heads if sparse else q_len * heads // kv_heads
    out = jax.ShapeDtypeStruct(
        (batch, q_len, heads, settings.dim_v), jnp.bfloat16 if fp8_products else parts[0].dtype
    )
    lse = jax.ShapeDtypeStruct((batch, heads, q_len), jnp.float32)
    wanted = 2 + settings.wants_max_logits
    if out.size == 0:
        return tuple(jnp.zeros(shape.shape, shape.dtype) for shape in (out, lse, lse)[:wanted])

    def by_kv_head(part: jax.Array) -> jax.Array:
        # Moves no data with one kv head, or with one token.
        grouped = part.reshape(batch, q_len, kv_heads, heads // kv_heads, -1).swapaxes(1, 2)
        return grouped.reshape(batch, kv_heads, -1, part.shape[-1])

    def optional(dtype: Any, *names: str) -> list[jax.Array]:
        return [operands.get(name, absent(dtype)) for name in names]

    hints = optional(jnp.int32, "cuts", "stamp")
    if [hint.shape for hint in hints] != [shape.shape for shape in plan_shapes()]:
        hints = [absent(jnp.int32)] * 2
    max_logits = jax.ShapeDtypeStruct(lse.shape if settings.wants_max_logits else (0,), jnp.float32)
    scratch = jax.ShapeDtypeStruct(
        (kernels().decode_scratch_bytes(rows, settings.dim_v, fp8_products, settings.wants_max_logits),),
        jnp.uint8,
    )
    results = jax.ffi.ffi_call("jax_mla_decode", (out, lse, max_logits, scratch))(
        *[*map(by_kv_head, parts), absent(parts[0].dtype)][:2],
        cache,
        *optional(
            jnp.int32,
            "indices" if sparse else "table",
            "lengths",
            "extra_cache",
            "extra_indices",
            "extra_lengths",
        ),
        *optional(jnp.float32, "sink", "descale_q", "descale_k"),
        *hints,
        dim=np.int32(settings.dim),
        softmax_scale=np.float32(settings.scale),
        causal=settings.rule.after == 0,
        format=np.int32(settings.formats[0].kernel_id),
        extra_format=np.int32(settings.formats[-1].kernel_id),
    )
    return tuple(results[:wanted])
