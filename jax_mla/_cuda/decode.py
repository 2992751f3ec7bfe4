"""The planner and the decode kernel."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_mla import _checks as checks
from jax_mla._cuda.extension import KERNEL_DTYPES, SLAB_COLUMNS, absent, kernels
from jax_mla._formats import E4M3, FP8
from jax_mla._masks import MaskRule
from jax_mla._reach import Reach, key_capacity
from jax_mla._settings import DecodeSettings
from jax_mla._transforms import Operands

_DIMS = ((576, 512), (512, 512), (320, 256), (288, 256))


def why_unsupported(operands: Operands, settings: DecodeSettings) -> str | None:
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


class _Shape(NamedTuple):
    """The kernels' `DecodeShape`."""

    element: int
    hopper: int
    sparse: int
    ragged: int
    wants_max_logits: int
    batch_invariant: int
    tokens: int
    batch: int
    q_len: int
    heads: int
    kv_heads: int
    dim: int
    dim_v: int
    capacity: int

    @classmethod
    def of(cls, q: jax.Array, operands: Operands, settings: DecodeSettings) -> "_Shape":
        rows, q_len, heads, _ = q.shape
        sparse, ragged = "indices" in operands, "cu_q" in operands
        if sparse:
            queries = q_len, rows * q_len, 1
            capacity = sum(
                operands[name].shape[2] for name in ("indices", "extra_indices") if name in operands
            )
        else:
            queries = 1, len(operands["table"]), rows if ragged else q_len
            capacity = key_capacity(operands)
        flags = map(
            int, (settings.hopper, sparse, ragged, settings.wants_max_logits, settings.batch_invariant)
        )
        sizes = heads, operands["cache"].shape[2], settings.dim, settings.dim_v, capacity
        return cls._make(((*KERNEL_DTYPES, E4M3).index(q.dtype), *flags, *queries, *sizes))


def _list_units(operands: Operands, shape: _Shape, rule: MaskRule) -> Operands:
    """A call of its own, which XLA runs once for all layers."""
    results = (
        jax.ShapeDtypeStruct(kernels().unit_list_shape(shape), jnp.int32),
        jax.ShapeDtypeStruct((3,), jnp.int32),
    )
    units, counts = jax.ffi.ffi_call("jax_mla_list_units", results)(
        operands["cu_q"],
        operands["lengths"],
        *(operands.get(name, absent(jnp.int32)) for name in ("starts", "bounds")),
        shape=np.array(shape, np.int32),
        rule=np.array(rule, np.int32),
        max_q_len=np.int32(operands["tree"].shape[2] if "tree" in operands else checks.INT32_MAX),
    )
    return {"units": units, "unit_counts": counts}


def _unseen_new_keys(operands: Operands, settings: DecodeSettings) -> jax.Array:
    """For each query, whether the masks hide its own key from all. A weight of zero would not hide a NaN."""
    reach, tree = Reach.of(operands, settings.rule), operands["tree"]
    column = jnp.arange(tree.shape[2], dtype=jnp.int32)
    seen = (reach.sees(reach.first_new_key[:, None] + column, None) & tree).any(axis=1)
    if "cu_q" not in operands:
        return ~seen
    token = jnp.where(seen, reach.first_token[:, None] + column, len(seen))
    return jnp.ones_like(reach.invalid).at[token].set(False, mode="drop")


def decode(operands: Operands, settings: DecodeSettings) -> tuple[jax.Array, ...]:
    parts = [operands[name] for name in ("q", "q_rope") if name in operands]
    sparse = "indices" in operands
    fp8_products = settings.hopper and parts[0].dtype == E4M3 and not sparse and settings.formats[0] is FP8
    if parts[0].dtype == E4M3 and not fp8_products:
        parts = [part.astype(jnp.bfloat16) for part in parts]
    if parts[0].shape[-1] * parts[0].dtype.itemsize % (2 * SLAB_COLUMNS):
        parts = [jnp.concatenate(parts, axis=-1)]

    rows, q_len, heads, _ = parts[0].shape
    out = jax.ShapeDtypeStruct(
        (rows, q_len, heads, settings.dim_v), jnp.bfloat16 if fp8_products else parts[0].dtype
    )
    lse = jax.ShapeDtypeStruct((rows, heads, q_len), jnp.float32)
    wanted = 2 + settings.wants_max_logits
    if out.size == 0:
        return tuple(jnp.zeros(shape.shape, shape.dtype) for shape in (out, lse, lse)[:wanted])

    shape = _Shape.of(parts[0], operands, settings)
    if [operands[n].shape for n in ("cuts", "stamp") if n in operands] != [s.shape for s in plan_shapes()]:
        operands = operands | dict.fromkeys(("cuts", "stamp"), absent(jnp.int32))
    if shape.ragged:
        operands = operands | _list_units(operands, shape, settings.rule)
    if "tree" in operands:
        operands = operands | {"unseen": _unseen_new_keys(operands, settings)}

    def by_kv_head(part: jax.Array) -> jax.Array:
        # Moves no data with one kv head, or with one token.
        batch, kv_heads = 1 if shape.ragged else rows, shape.kv_heads
        grouped = part.reshape(batch, -1, kv_heads, heads // kv_heads, part.shape[-1]).swapaxes(1, 2)
        return grouped.reshape(batch, kv_heads, -1, part.shape[-1])

    def optional(dtype: Any, *names: str) -> list[jax.Array]:
        return [operands.get(name, absent(dtype)) for name in names]

    max_logits = jax.ShapeDtypeStruct(lse.shape if settings.wants_max_logits else (0,), jnp.float32)
    scratch = jax.ShapeDtypeStruct((kernels().decode_scratch_bytes(shape),), jnp.uint8)
    results = jax.ffi.ffi_call("jax_mla_decode", (out, lse, max_logits, scratch))(
        *[*map(by_kv_head, parts), absent(parts[0].dtype)][:2],
        *optional(jnp.int32, "cache", "indices" if sparse else "table", "lengths"),
        *optional(jnp.int32, "extra_cache", "extra_indices", "extra_lengths"),
        *optional(jnp.int32, "starts", "bounds", "tree", "unseen"),
        *optional(jnp.float32, "sink", "descale_q", "descale_k"),
        *optional(jnp.int32, "cuts", "stamp", "units", "unit_counts"),
        shape=np.array(shape, np.int32),
        rule=np.array(settings.rule, np.int32),
        formats=np.array([kv_format.kernel_id for kv_format in settings.formats], np.int32),
        softmax_scale=np.float32(settings.scale),
    )
    return tuple(results[:wanted])
