"""The kernels that write rows into a quantised cache and read them back."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_mla._cache.call import ConvertOperands, ReadOperands, WriteOperands
from jax_mla._cache.formats import Format
from jax_mla._core.extension import KERNEL_DTYPES
from jax_mla._core.ffi import call_kernel

RUN_COLUMNS = 16  # A thread converts this many values at once.


def can_convert(kv_format: Format, kv_heads: int, widths: Sequence[int]) -> bool:
    """XLA is as fast on rows that need no conversion."""
    return (
        kv_format.is_quantised
        and kv_heads == 1
        and all(width > 0 and width % RUN_COLUMNS == 0 for width in widths)
    )


def can_write(kv_format: Format, nope: jax.Array, rope: jax.Array | None = None) -> bool:
    parts = [nope] if rope is None else [nope, rope]
    if nope.dtype not in KERNEL_DTYPES or any(part.dtype != nope.dtype or part.size == 0 for part in parts):
        return False
    return can_convert(kv_format, nope.shape[-2], [part.shape[-1] for part in parts])


def _write(arrays: dict[str, jax.Array], cache: jax.ShapeDtypeStruct, kv_format: Format) -> jax.Array:
    rows = {name: jax.lax.collapse(arrays[name], 0, -1) for name in ("nope", "rope") if name in arrays}
    return call_kernel("jax_mla_write_rows", arrays | rows, {"cache": cache}, {"format": kv_format.name})[
        "cache"
    ]


def write_rows(operands: WriteOperands, kv_format: Format) -> jax.Array:
    return _write(
        operands.arrays(), jax.ShapeDtypeStruct(operands.cache.shape, operands.cache.dtype), kv_format
    )


def quantize(operands: ConvertOperands, kv_format: Format) -> jax.Array:
    """Without slots, the kernel fills a new cache."""
    arrays, (*leading, dim) = operands.arrays(), operands.cache.shape
    arrays["nope"] = arrays.pop("cache")
    return _write(
        arrays, jax.ShapeDtypeStruct((*leading, kv_format.row_width(dim)), kv_format.dtype), kv_format
    )


def _read(operands: ConvertOperands, count: int, kv_format: Format) -> jax.Array:
    rows = jax.ShapeDtypeStruct((count, kv_format.dim_of(operands.cache)), jnp.bfloat16)
    return call_kernel("jax_mla_read_rows", operands.arrays(), {"rows": rows}, {"format": kv_format.name})[
        "rows"
    ]


def read_rows(operands: ReadOperands, kv_format: Format) -> jax.Array:
    return _read(operands, len(operands.slots), kv_format)[:, None]


def dequantize(operands: ConvertOperands, kv_format: Format) -> jax.Array:
    """Without slots, the kernel reads them all."""
    pages, page_size, _, _ = operands.cache.shape
    return _read(operands, pages * page_size, kv_format).reshape(pages, page_size, 1, -1)
