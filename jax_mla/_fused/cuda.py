"""The kernels that finish projections, and that expand the values."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_mla._cache.cuda import can_convert
from jax_mla._core.checks import INT32_MAX
from jax_mla._core.extension import KERNEL_DTYPES
from jax_mla._core.ffi import Attribute, call_kernel
from jax_mla._fused.call import ExpandOperands, ProjectionOperands, ProjectionSettings

MOST_PROJECTIONS = 6
WIDEST_ROW = 2048
WIDEST_ABSORBED = 192
LARGEST_RANK = 512
_OCTET, _CHUNK = 8, 32  # The columns that a thread reads at once, and that a warp multiplies at once.


def narrow_dtypes(operands: ProjectionOperands, settings: ProjectionSettings) -> set[str]:
    """Those other than f32. A launch has only one."""
    return {settings.dtype.name, *(part.dtype.name for part in operands.parts())} - {"float32"}


def why_unsupported(operands: ProjectionOperands, settings: ProjectionSettings) -> str | None:
    dtypes, kv_format = narrow_dtypes(operands, settings), settings.kv_format
    if len(dtypes) > 1 or "float64" in dtypes:
        return f"the kernel takes float32 and one 16-bit dtype, not {' and '.join(sorted(dtypes))}"
    if any(len(part) > 1 and part.dtype != jnp.float32 for part in operands.parts()):
        return "the kernel takes partial sums only in float32"
    sizes = [size for cut in settings.cuts for size in (cut.start, cut.dim)]
    sizes += [x.shape[-1] for x in (*operands.parts(), operands.cos) if x is not None]
    if any(size % _OCTET for size in sizes):
        return f"the kernel needs starts, widths and the number of pairs to be multiples of {_OCTET}"
    if settings.dim > WIDEST_ROW:
        return f"the kernel takes rows of up to {WIDEST_ROW} columns, not {settings.dim}"
    if any(x.size == 0 for x in operands.arrays().values()) or not all(
        c.heads * c.dim for c in settings.cuts
    ):
        return "the kernel takes no empty arrays"
    if math.prod(operands.tokens_and_heads()) * settings.cuts[0].heads > INT32_MAX // 2:
        return f"the kernel takes up to {INT32_MAX // 2:,} rows"
    if operands.members is not None and operands.first.dtype != jnp.float32:
        return "the kernel pools only a float32 state"
    if operands.k_up is not None:
        rank, _, dim = operands.k_up.shape
        if settings.norm != "none" or {"cos", "second", "members"} & operands.arrays().keys():
            return "the kernel absorbs k_up only into queries that take no other step"
        if settings.dtype not in KERNEL_DTYPES or rank % _CHUNK or dim % _CHUNK or dim > WIDEST_ABSORBED:
            return (
                f"the kernel absorbs into 16-bit queries of up to {WIDEST_ABSORBED} columns, "
                f"with a rank and a dim that are multiples of {_CHUNK}"
            )
    if operands.cache is not None and kv_format is not None:
        _, _, kv_heads, row = operands.cache.shape
        if kv_format.is_quantised:
            if settings.dtype not in KERNEL_DTYPES or not can_convert(kv_format, kv_heads, [settings.dim]):
                return "the kernel quantises 16-bit rows with one kv head, and a multiple of 16 columns"
        elif operands.cache.dtype != settings.dtype or row % _OCTET:
            return f"the kernel needs a cache in the rows' dtype, and a multiple of {_OCTET} wide"
    return None


def _arrays(operands: ProjectionOperands, settings: ProjectionSettings, dtype: str) -> dict[str, jax.Array]:
    arrays = operands.replace(prefetch=None).arrays()
    dtypes = dict.fromkeys(("cos", "sin", "gate_bias"), "float32") | {"k_up": dtype}
    if {arrays[name].dtype.name for name in ("weight", "bias") if name in arrays} != {dtype}:
        dtypes |= dict.fromkeys(("weight", "bias"), "float32")
    arrays |= {name: arrays[name].astype(to) for name, to in dtypes.items() if name in arrays}
    arrays |= {
        name: jax.lax.collapse(x, 2) for name, x in zip(("first", "second"), operands.parts(), strict=False)
    }
    return {"target" if name == "cache" else name: array for name, array in arrays.items()}


def _attributes(operands: ProjectionOperands, settings: ProjectionSettings) -> dict[str, Attribute]:
    tokens, heads = operands.tokens_and_heads()
    attributes: dict[str, Attribute] = {"tokens": tokens, "heads": heads * settings.cuts[0].heads}
    for name, cut in zip(("first", "second"), settings.cuts, strict=False):
        attributes |= {f"{name}_start": cut.start, f"{name}_dim": cut.dim}
    attributes |= {
        name: getattr(settings, name) for name in ("norm", "epsilon", "gain", "pairing", "rope_start")
    }
    if settings.kv_format:
        attributes["format"] = settings.kv_format.name if settings.kv_format.is_quantised else "bf16"
    return attributes


def _result(operands: ProjectionOperands, settings: ProjectionSettings) -> jax.ShapeDtypeStruct:
    if operands.cache is not None:
        return jax.ShapeDtypeStruct(operands.cache.shape, operands.cache.dtype)
    tokens, heads = operands.tokens_and_heads()
    dim = settings.dim if operands.k_up is None else len(operands.k_up)
    return jax.ShapeDtypeStruct((tokens, heads * settings.cuts[0].heads, dim), settings.dtype)


def finish_projections(
    operands: Sequence[ProjectionOperands], settings: Sequence[ProjectionSettings]
) -> tuple[jax.Array, ...]:
    """One launch. Each name ends in its projection's number."""
    (dtype,) = set().union(*map(narrow_dtypes, operands, settings)) or {"bfloat16"}
    arrays = {"prefetch": operands[0].prefetch}
    results = {}
    attributes: dict[str, Attribute] = {"count": len(operands), "dtype": dtype}
    for i, projection in enumerate(zip(operands, settings, strict=True)):
        arrays |= {f"{name}{i}": array for name, array in _arrays(*projection, dtype).items()}
        attributes |= {f"{name}{i}": value for name, value in _attributes(*projection).items()}
        results[f"target{i}"] = _result(*projection)
    return tuple(call_kernel("jax_mla_finish_projections", arrays, results, attributes).values())


def why_no_expansion(operands: ExpandOperands) -> str | None:
    rank, _, dim = operands.v_up.shape
    if operands.latents.dtype not in KERNEL_DTYPES:
        return f"the kernel takes bfloat16 or float16, and latents is {operands.latents.dtype}"
    if rank % _CHUNK or dim % _CHUNK or rank > LARGEST_RANK:
        return f"the kernel needs a rank of up to {LARGEST_RANK} and a dim that are multiples of {_CHUNK}"
    if not all(0 < x.size <= INT32_MAX for x in operands.arrays().values()):
        return f"the kernel takes from 1 to {INT32_MAX:,} values"
    return None


def expand_values(operands: ExpandOperands) -> jax.Array:
    latents = operands.latents
    values = jax.ShapeDtypeStruct((*latents.shape[:2], operands.v_up.shape[2]), latents.dtype)
    arrays = operands.replace(v_up=operands.v_up.astype(latents.dtype)).arrays()
    return call_kernel("jax_mla_expand_values", arrays, {"values": values}, {})["values"]
