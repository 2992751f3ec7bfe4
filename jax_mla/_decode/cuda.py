"""The planner and the decode kernel."""

import jax
import jax.numpy as jnp

from jax_mla._cache.formats import FP8
from jax_mla._core.checks import E4M3, INT32_MAX
from jax_mla._core.extension import KERNEL_DTYPES, SLAB_COLUMNS, kernels
from jax_mla._core.ffi import Attribute, call_kernel
from jax_mla._core.masks import MaskRule
from jax_mla._core.operands import Results
from jax_mla._decode.call import (
    DecodeOperands,
    DecodeSettings,
    DenseOperands,
    Mode,
    PlanOperands,
    RaggedOperands,
    SparseOperands,
)
from jax_mla._decode.visibility import Visibility

DIMS = ((576, 512), (512, 512), (320, 256), (288, 256))


def why_unsupported(operands: DecodeOperands, settings: DecodeSettings) -> str | None:
    q, caches = operands.q, operands.caches()
    unquantised = [
        cache for cache, kv_format in zip(caches, settings.formats, strict=True) if not kv_format.is_quantised
    ]
    dtype = jnp.bfloat16 if q.dtype == E4M3 else q.dtype
    if dtype not in KERNEL_DTYPES or any(cache.dtype != dtype for cache in unquantised):
        return f"the kernels take bfloat16 or float16, and q is {q.dtype} with k_cache {caches[0].dtype}"
    if (settings.dim, settings.dim_v) not in DIMS:
        served = ", ".join(f"{dim}/{dim_v}" for dim, dim_v in DIMS)
        return f"the decode kernels have dims {served}, not {settings.dim}/{settings.dim_v}"
    for cache in unquantised:
        if cache.shape[-1] % 8:
            return f"the kernels need a cache's rows to be a multiple of 8 wide, not {cache.shape[-1]}"
    if settings.scale <= 0:
        return f"the kernels need a positive softmax_scale, not {settings.scale}"
    return None


def plan_shapes() -> dict[str, jax.ShapeDtypeStruct]:
    return {
        "cuts": jax.ShapeDtypeStruct((kernels().plan_cuts, 2), jnp.int32),
        "stamp": jax.ShapeDtypeStruct((2,), jnp.int32),
    }


def plan(operands: PlanOperands, rows: int, kv_heads: int) -> Results:
    sizes = {"rows": rows, "kv_heads": kv_heads}
    return tuple(call_kernel("jax_mla_plan", operands.arrays(), plan_shapes(), sizes, "sequential").values())


def _shape(operands: DecodeOperands, settings: DecodeSettings) -> dict[str, Attribute]:
    """To the kernels, each sparse query is a request, and all ragged queries are one `q_len`."""
    rows, q_len, heads, _ = operands.q.shape
    if isinstance(operands, SparseOperands):
        capacity = sum(keys.indices.shape[2] for keys in operands.key_lists())
        sizes = {"tokens": q_len, "batch": rows * q_len, "q_len": 1, "capacity": capacity}
    else:
        assert isinstance(operands, DenseOperands)
        q_len = rows if operands.mode is Mode.RAGGED else q_len
        sizes = {"tokens": 1, "batch": len(operands.table), "q_len": q_len, "capacity": operands.capacity}
    return {
        "dtype": operands.q.dtype.name,
        "mode": operands.mode.value,
        "hopper": settings.hopper,
        "batch_invariant": settings.batch_invariant,
        "heads": heads,
        "kv_heads": operands.cache.shape[2],
        "dim": settings.dim,
        "dim_v": settings.dim_v,
        **sizes,
    }


def _list_units(
    operands: RaggedOperands, shape: dict[str, Attribute], rule: MaskRule
) -> dict[str, jax.Array]:
    """A call of its own, which XLA runs once for all layers."""
    return call_kernel(
        "jax_mla_list_units",
        {name: getattr(operands, name) for name in ("cu_seqlens_q", "lengths", "starts", "bounds")},
        {
            "units": jax.ShapeDtypeStruct(kernels().unit_list_shape(shape), jnp.int32),
            "unit_counts": jax.ShapeDtypeStruct((3,), jnp.int32),
        },
        {
            **shape,
            **rule.attributes(),
            "max_q_len": INT32_MAX if operands.tree is None else operands.tree.shape[2],
        },
    )


def _unseen_new_keys(operands: DenseOperands, tree: jax.Array, rule: MaskRule) -> jax.Array:
    """For each query, whether the masks hide its own key from all. A weight of zero would not hide a NaN."""
    rows = Visibility.of(operands, rule)
    column = jnp.arange(tree.shape[2], dtype=jnp.int32)[None]
    intervals = rows._replace(masks=rows.masks._replace(tree=None))
    seen = (intervals.sees(rows.first_new_key[:, None] + column) & tree).any(axis=1)
    if operands.mode is Mode.DENSE:
        return ~seen
    token = jnp.where(seen, rows.first_token[:, None] + column, len(seen))
    return jnp.ones_like(rows.invalid).at[token].set(False, mode="drop")


def _with_readable_queries(operands: DecodeOperands, settings: DecodeSettings) -> DecodeOperands:
    """Widens FP8 queries unless the products are in FP8, and joins parts that cannot be read in place."""
    parts = operands.q_parts()
    has_fp8_products = settings.hopper and isinstance(operands, DenseOperands) and settings.formats[0] is FP8
    if operands.q.dtype == E4M3 and not has_fp8_products:
        parts = [part.astype(jnp.bfloat16) for part in parts]
    if parts[0].shape[-1] * parts[0].dtype.itemsize % (2 * SLAB_COLUMNS):
        parts = [jnp.concatenate(parts, axis=-1)]
    return operands.replace(q=parts[0], q_rope=parts[1] if len(parts) > 1 else None)


def _by_kv_head(part: jax.Array, batch: int, kv_heads: int) -> jax.Array:
    """`[batch, kv_heads, rows, dim]`. It moves no data with one kv head, or with one token."""
    *_, heads, dim = part.shape
    grouped = part.reshape(batch, -1, kv_heads, heads // kv_heads, dim).swapaxes(1, 2)
    return grouped.reshape(batch, kv_heads, -1, dim)


def decode(operands: DecodeOperands, settings: DecodeSettings) -> Results:
    operands = _with_readable_queries(operands, settings)
    (rows, q_len, heads, _), dtype = operands.q.shape, operands.q.dtype
    results = {
        "out": jax.ShapeDtypeStruct(
            (rows, q_len, heads, settings.dim_v), jnp.bfloat16 if dtype == E4M3 else dtype
        ),
        **dict.fromkeys(operands.mode.statistics, jax.ShapeDtypeStruct((rows, heads, q_len), jnp.float32)),
    }
    if results["out"].size == 0:
        return tuple(jnp.zeros(result.shape, result.dtype) for result in results.values())

    shape, arrays = _shape(operands, settings), operands.arrays()
    if any(name not in arrays or arrays[name].shape != s.shape for name, s in plan_shapes().items()):
        arrays = {name: array for name, array in arrays.items() if name not in plan_shapes()}
    if isinstance(operands, RaggedOperands):
        del arrays["cu_seqlens_q"]
        arrays |= _list_units(operands, shape, settings.rule)
    if isinstance(operands, DenseOperands) and operands.tree is not None:
        arrays["unseen"] = _unseen_new_keys(operands, operands.tree, settings.rule)
    for name, part in zip(("q", "q_rope"), operands.q_parts(), strict=False):
        arrays[name] = _by_kv_head(part, 1 if operands.mode is Mode.RAGGED else rows, operands.cache.shape[2])

    formats = {name: x.name for name, x in zip(("format", "extra_format"), settings.formats, strict=False)}
    outputs = call_kernel(
        "jax_mla_decode",
        arrays,
        results | {"scratch": jax.ShapeDtypeStruct((kernels().decode_scratch_bytes(shape),), jnp.uint8)},
        {**shape, **settings.rule.attributes(), **formats, "softmax_scale": settings.scale},
    )
    return tuple(outputs[name] for name in results)
