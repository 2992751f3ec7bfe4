"""The kernels that write rows into a quantised cache and read them back."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_mla._cuda.extension import KERNEL_DTYPES, absent
from jax_mla._formats import Format

_RUN_COLUMNS = 16


def can_convert(kv_format: Format, kv_heads: int, widths: Sequence[int]) -> bool:
    """XLA is as fast on rows that need no conversion."""
    return (
        kv_format.is_quantised
        and kv_heads == 1
        and all(width > 0 and width % _RUN_COLUMNS == 0 for width in widths)
    )


def can_write(kv_format: Format, parts: Sequence[jax.Array]) -> bool:
    if parts[0].dtype not in KERNEL_DTYPES or any(
        part.dtype != parts[0].dtype or part.size == 0 for part in parts
    ):
        return False
    return can_convert(kv_format, parts[0].shape[-2], [part.shape[-1] for part in parts])


def write_rows(
    cache: jax.Array | jax.ShapeDtypeStruct,
    kv_format: Format,
    parts: Sequence[jax.Array],
    slots: jax.Array | None,
    scale: jax.Array | None,
) -> jax.Array:
    """Without `slots`, fills a new cache of that shape."""
    nope, rope, *_ = (*(part.reshape(-1, part.shape[-1]) for part in parts), absent(parts[0].dtype))
    shape = jax.ShapeDtypeStruct(cache.shape, cache.dtype)
    call = jax.ffi.ffi_call("jax_mla_write_rows", shape, input_output_aliases={} if slots is None else {0: 0})
    return call(
        absent(cache.dtype) if slots is None else cache,
        nope,
        rope,
        absent(jnp.int32) if slots is None else slots,
        absent(jnp.float32) if scale is None else scale,
        format=np.int32(kv_format.kernel_id),
    )


def read_rows(
    cache: jax.Array, kv_format: Format, dim: int, slots: jax.Array | None, scale: jax.Array | None
) -> jax.Array:
    """Without `slots`, reads them all."""
    count = cache.shape[0] * cache.shape[1] if slots is None else len(slots)
    return jax.ffi.ffi_call("jax_mla_read_rows", jax.ShapeDtypeStruct((count, dim), jnp.bfloat16))(
        cache,
        absent(jnp.int32) if slots is None else slots,
        absent(jnp.float32) if scale is None else scale,
        format=np.int32(kv_format.kernel_id),
    )
