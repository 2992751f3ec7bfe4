"""Reading and writing the rows of a cache, in any format."""

import jax
import jax.numpy as jnp

from jax_mla._cache.call import ConvertOperands, ReadOperands, WriteOperands
from jax_mla._cache.formats import Format
from jax_mla._cache.slots import NO_SLOT
from jax_mla._core.mesh import explicit_sharding, gather_sharding
from jax_mla._core.split import join_parts


def _index_split_pages(
    cache: jax.Array, kv_format: Format, slots: jax.Array, unit: int
) -> tuple[jax.Array, jax.Array]:
    """For a format with trailers: each slot's page, and where in it each `unit` bytes of its row are."""
    _, page_size, _, row = cache.shape
    body, trailer = row - kv_format.trailer_bytes, kv_format.trailer_bytes
    offset = (slots % page_size)[..., None]
    byte = jax.lax.broadcast_to_rank(jnp.arange(0, row, unit, dtype=jnp.int32), offset.ndim)
    in_page = jnp.where(byte < body, offset * body + byte, page_size * body + offset * trailer + byte - body)
    return (slots // page_size)[..., None], in_page


def read_stored(cache: jax.Array, kv_format: Format, slots: jax.Array) -> jax.Array:
    """The encoded rows `[*slots, kv_heads, row]`. A slot outside the cache gives some row within it."""
    pages, page_size, kv_heads, row = cache.shape
    rows = cache.at[slots // page_size, slots % page_size]
    if unit := kv_format.trailer_bytes:
        page, byte = _index_split_pages(cache, kv_format, slots, unit)
        rows = cache.reshape(pages, page_size * row // unit, unit).at[page, byte // unit]
    stored = rows.get(mode="clip", out_sharding=gather_sharding(slots, cache))
    return stored.reshape(*slots.shape, kv_heads, row)


def write_stored(cache: jax.Array, kv_format: Format, stored: jax.Array, slots: jax.Array) -> jax.Array:
    """Writes the encoded rows `[tokens, kv_heads, columns]`, dropping slots outside the cache."""
    _, page_size, _, row = cache.shape
    target = cache.at[slots // page_size, slots % page_size, :, : stored.shape[-1]]
    if kv_format.trailer_bytes:
        # Byte by byte, since XLA would copy a reshaped cache.
        page, byte = _index_split_pages(cache, kv_format, slots, 1)
        target, stored = cache.at[page, byte // row, 0, byte % row], stored[:, 0]
    return target.set(stored, mode="drop", wrap_negative_indices=False, out_sharding=explicit_sharding(cache))


def read_rows(operands: ReadOperands, kv_format: Format) -> jax.Array:
    cache, slots = operands.cache, operands.slots[:, None, None]
    source = cache if len(cache) else jnp.zeros((1, *cache.shape[1:]), cache.dtype)
    rows = kv_format.decode(read_stored(source, kv_format, operands.slots), operands.scale)
    return jnp.where(slots >= 0, rows, jnp.where(slots == NO_SLOT, 0, jnp.nan).astype(rows.dtype))


def write_rows(operands: WriteOperands, kv_format: Format) -> jax.Array:
    stored = kv_format.encode(join_parts(operands.nope, operands.rope), operands.scale)
    return write_stored(operands.cache, kv_format, stored.view(operands.cache.dtype), operands.slots)


def quantize(operands: ConvertOperands, kv_format: Format) -> jax.Array:
    rows = kv_format.encode(operands.cache, operands.scale)
    if not kv_format.trailer_bytes:
        return rows
    parts = jnp.split(rows, [rows.shape[-1] - kv_format.trailer_bytes], axis=-1)
    return jnp.concatenate([jax.lax.collapse(part, 1) for part in parts], axis=1).reshape(rows.shape)


def dequantize(operands: ConvertOperands, kv_format: Format) -> jax.Array:
    rows = operands.cache
    if kv_format.trailer_bytes:
        pages, page_size, _, row = rows.shape
        widths = row - kv_format.trailer_bytes, kv_format.trailer_bytes
        parts = jnp.split(jax.lax.collapse(rows, 1), [page_size * widths[0]], axis=1)
        rows = jnp.concatenate(
            [x.reshape(pages, page_size, 1, n) for x, n in zip(parts, widths, strict=True)], axis=-1
        )
    return kv_format.decode(rows, operands.scale)
