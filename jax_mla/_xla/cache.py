"""Reading and writing the rows of a cache, in any format."""

import jax
import jax.numpy as jnp

from jax_mla._formats import Format
from jax_mla._transforms import explicit_sharding, gather_sharding

NO_SLOT = -1
INVALID_SLOT = -2


def _index_split_pages(
    cache: jax.Array, kv_format: Format, slots: jax.Array, unit: int
) -> tuple[jax.Array, jax.Array]:
    """For a format with trailers: each slot's page, and where in it each `unit` bytes of its row are."""
    _, page_size, _, row = cache.shape
    body, trailer = row - kv_format.trailer_bytes, kv_format.trailer_bytes
    byte, offset = jnp.arange(0, row, unit), (slots % page_size)[..., None]
    in_page = jnp.where(byte < body, offset * body + byte, page_size * body + offset * trailer + byte - body)
    return (slots // page_size)[..., None], in_page


def read_rows(cache: jax.Array, kv_format: Format, slots: jax.Array, scale: jax.Array | None) -> jax.Array:
    """The values `[*slots, kv_heads, columns]`."""
    return kv_format.decode(read_stored(cache, kv_format, slots), scale)


def read_stored(cache: jax.Array, kv_format: Format, slots: jax.Array) -> jax.Array:
    """The encoded rows `[*slots, kv_heads, row]`. A slot outside the cache gives some row within it."""
    pages, page_size, kv_heads, row = cache.shape
    rows = cache.at[slots // page_size, slots % page_size]
    if unit := kv_format.trailer_bytes:
        page, byte = _index_split_pages(cache, kv_format, slots, unit)
        rows = cache.reshape(pages, page_size * row // unit, unit).at[page, byte // unit]
    stored = rows.get(mode="clip", out_sharding=gather_sharding(slots, cache))
    return stored.reshape(*slots.shape, kv_heads, row)


def write_rows(
    cache: jax.Array, kv_format: Format, rows: jax.Array, slots: jax.Array, scale: jax.Array | None
) -> jax.Array:
    """Writes `rows [tokens, kv_heads, columns]`, dropping slots outside the cache."""
    _, page_size, _, row = cache.shape
    stored = kv_format.encode(rows, scale).view(cache.dtype)
    target = cache.at[slots // page_size, slots % page_size, :, : stored.shape[-1]]
    if kv_format.trailer_bytes:
        # Byte by byte, since XLA would copy a reshaped cache.
        page, byte = _index_split_pages(cache, kv_format, slots, 1)
        target, stored = cache.at[page, byte // row, 0, byte % row], stored[:, 0]
    return target.set(stored, mode="drop", wrap_negative_indices=False, out_sharding=explicit_sharding(cache))


def to_pages(rows: jax.Array, kv_format: Format) -> jax.Array:
    """Lays out the encoded rows `[pages, page_size, kv_heads, row]` of a whole cache."""
    if not kv_format.trailer_bytes:
        return rows
    parts = jnp.split(rows, [rows.shape[-1] - kv_format.trailer_bytes], axis=-1)
    return jnp.concatenate([jax.lax.collapse(part, 1) for part in parts], axis=1).reshape(rows.shape)


def from_pages(cache: jax.Array, kv_format: Format) -> jax.Array:
    """The inverse of `to_pages`."""
    if not kv_format.trailer_bytes:
        return cache
    pages, page_size, _, row = cache.shape
    widths = row - kv_format.trailer_bytes, kv_format.trailer_bytes
    parts = jnp.split(jax.lax.collapse(cache, 1), [page_size * widths[0]], axis=1)
    return jnp.concatenate(
        [x.reshape(pages, page_size, 1, n) for x, n in zip(parts, widths, strict=True)], axis=-1
    )
