"""Creating, writing, converting and reading a paged cache."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_mla import _checks as checks
from jax_mla._backend import with_kernel_where_possible
from jax_mla._cuda import cache as cuda
from jax_mla._formats import Format, PackedFormat, format_of, named_format
from jax_mla._page_shards import PageShard
from jax_mla._slots import look_up_slots, requests_of_tokens
from jax_mla._transforms import Axes, MeshAxes, Operands, ShardOperation, distribute, present
from jax_mla._xla import cache as xla
from jax_mla._xla.rows import join_parts

_DEFAULT_DIM = 576


def init_kv_cache(
    pages: int, page_size: int, *, kv_format: str = "bf16", dim: int | None = None
) -> jax.Array:
    """Returns a cache of zeros, `[pages, page_size, 1, row]`. `dim` is 576, or what a packed format holds."""
    chosen = named_format("kv_format", kv_format)
    dim = checks.static_int("dim", getattr(chosen, "dim", _DEFAULT_DIM) if dim is None else dim, minimum=1)
    pages, page_size = (
        checks.static_int("pages", pages, minimum=0),
        checks.static_int("page_size", page_size, minimum=1),
    )
    checks.expect_at_most("pages * page_size", pages * page_size, checks.INT32_MAX)
    return jnp.zeros((pages, page_size, 1, _row_width(chosen, 1, dim)), chosen.dtype)


def _row_width(kv_format: Format, kv_heads: int, dim: int) -> int:
    if not isinstance(kv_format, PackedFormat):
        return dim
    if (kv_heads, dim) != (1, kv_format.dim):
        raise ValueError(
            f"kv_format {kv_format.name!r} holds one kv head with a dim of {kv_format.dim}, "
            f"not {kv_heads} with {dim}."
        )
    return kv_format.row_bytes


def _dim_of(cache: jax.Array, kv_format: Format) -> int:
    return getattr(kv_format, "dim", cache.shape[-1])


def quantize_k_cache(k_cache: ArrayLike, kv_format: str, *, scale: ArrayLike | None = None) -> jax.Array:
    """Converts a cache of floats, `[pages, page_size, kv_heads, dim]`, to `kv_format`.

    `scale` is the one scale of an `"fp8"` cache, and 1 by default. Values too large for a format saturate.
    """
    values = checks.float_array("k_cache", checks.cache_array("k_cache", k_cache))
    chosen = named_format("kv_format", kv_format)
    _row_width(chosen, *values.shape[2:])
    return _quantize(present(values=values, scale=checks.cache_scale("scale", scale, chosen)), chosen)


@functools.partial(jax.jit, static_argnums=1)
def _quantize(operands: Operands, kv_format: Format) -> jax.Array:
    shape = (*operands["values"].shape[:3], _row_width(kv_format, *operands["values"].shape[2:]))
    new_cache = jax.ShapeDtypeStruct(shape, kv_format.dtype)
    return with_kernel_where_possible(
        cuda.can_write(kv_format, [operands["values"]]),
        lambda x: cuda.write_rows(new_cache, kv_format, [x["values"]], None, x.get("scale")),
        lambda x: xla.to_pages(kv_format.encode(x["values"], x.get("scale")), kv_format),
        operands,
    )


def dequantize_k_cache(
    k_cache: ArrayLike, kv_format: str | None = None, *, scale: ArrayLike | None = None
) -> jax.Array:
    """Returns a cache's values, `[pages, page_size, kv_heads, dim]`: bf16 if it is quantised."""
    cache = checks.cache_array("k_cache", k_cache)
    found = format_of("k_cache", cache, None, kv_format)
    return _dequantize(present(cache=cache, scale=checks.cache_scale("scale", scale, found)), found)


@functools.partial(jax.jit, static_argnums=1)
def _dequantize(operands: Operands, kv_format: Format) -> jax.Array:
    cache = operands["cache"]
    dim = _dim_of(cache, kv_format)
    shape = (*cache.shape[:3], dim)
    return with_kernel_where_possible(
        cache.size > 0 and cuda.can_convert(kv_format, cache.shape[2], [dim]),
        lambda x: cuda.read_rows(x["cache"], kv_format, dim, None, x.get("scale")).reshape(shape),
        lambda x: kv_format.decode(xla.from_pages(x["cache"], kv_format), x.get("scale")),
        operands,
    )


def concat_and_cache_mla(
    kv_c: checks.Split,
    k_pe: ArrayLike | None,
    k_cache: ArrayLike,
    slot_mapping: ArrayLike,
    *,
    kv_format: str | None = None,
    scale: ArrayLike | None = None,
) -> jax.Array:
    """Writes new rows into the cache, quantising as its format needs. In place if the cache is donated.

    Args:
      kv_c: `[tokens, latent]`, or `[tokens, kv_heads, latent]`. Or a pair `(kv_c, k_pe)`.
      k_pe: `[tokens, rope]`, shared by all kv heads, or `[tokens, kv_heads, rope]`, or None.
      k_cache: `[pages, page_size, kv_heads, row]`. Spare columns of a wide row keep their contents.
      slot_mapping: `[tokens]` slots, `page * page_size + offset`. One that is negative or past the cache is
        dropped. The others must be distinct.
      kv_format: Needed where two formats fit the cache.
      scale: The one scale of an `"fp8"` cache; 1 by default.

    Returns:
      The updated cache. Values too large for its format saturate.
    """
    cache = checks.cache_array("k_cache", k_cache)
    slots = checks.index_array("slot_mapping", slot_mapping, "tokens")
    if isinstance(kv_c, tuple) and len(kv_c) == 2 and k_pe is None:
        kv_c, k_pe = kv_c
    parts = {"nope": _new_rows("kv_c", kv_c, len(slots), cache.shape[2], may_share=False)}
    if k_pe is not None:
        parts["rope"] = _new_rows("k_pe", k_pe, len(slots), cache.shape[2], may_share=True)
    found = format_of("k_cache", cache, sum(part.shape[-1] for part in parts.values()), kv_format)
    return _write(
        present(**parts, cache=cache, slots=slots, scale=checks.cache_scale("scale", scale, found)), found
    )


def _new_rows(name: str, value: Any, tokens: int, kv_heads: int, may_share: bool) -> jax.Array:
    rows = checks.float_array(name, value)
    if rows.ndim == 2 and (may_share or kv_heads == 1):
        checks.expect_shape(name, rows, "tokens columns", tokens=tokens)
        rows = rows[:, None]
    shared = may_share and rows.shape[1:2] == (1,)
    checks.expect_shape(
        name, rows, "tokens kv_heads columns", tokens=tokens, kv_heads=1 if shared else kv_heads
    )
    return rows


@functools.partial(jax.jit, static_argnums=1)
def _write(operands: Operands, kv_format: Format) -> jax.Array:
    def parts(x: Operands) -> list[jax.Array]:
        return [x[name] for name in ("nope", "rope") if name in x]

    def on_shard(operands: Operands, mesh_axes: MeshAxes) -> tuple[jax.Array]:
        if "pages" in mesh_axes:
            slots = PageShard.along(mesh_axes["pages"]).own_slots(operands["slots"], operands["cache"])
            operands = operands | {"slots": slots}
        written = with_kernel_where_possible(
            cuda.can_write(kv_format, parts(operands)),
            lambda x: cuda.write_rows(x["cache"], kv_format, parts(x), x["slots"], x.get("scale")),
            lambda x: xla.write_rows(
                x["cache"], kv_format, join_parts(x["nope"], x.get("rope")), x["slots"], x.get("scale")
            ),
            operands,
        )
        return (written,)

    if operands["cache"].size == 0:
        return operands["cache"]
    return _on_each_shard(on_shard, operands, kv_format, "pages _ _ _")


def _on_each_shard(
    operation: ShardOperation, operands: Operands, kv_format: Format, result_axes: str
) -> jax.Array:
    """XLA divides plain rows well by itself, which keeps them differentiable."""
    if not kv_format.is_quantised or operands["cache"].shape[2] > 1:
        return operation(operands, {})[0]
    operand_axes = {"cache": "pages _ _ _", "nope": "_ _ _", "rope": "_ _ _", "slots": "_", "scale": "_"}
    axes = Axes(operand_axes, (result_axes,), summed=frozenset({"pages"}), anchored=frozenset({"pages"}))
    return distribute(operation, axes, (result_axes, kv_format))(operands)[0]


def gather_cache(
    k_cache: ArrayLike,
    block_table: ArrayLike,
    cu_seqlens: ArrayLike,
    num_tokens: int,
    *,
    cache_starts: ArrayLike | None = None,
    kv_format: str | None = None,
    scale: ArrayLike | None = None,
) -> jax.Array:
    """Reads requests' rows out of the cache and lays them end to end, for prefill over a cached context.

    Args:
      k_cache: `[pages, page_size, kv_heads, row]`.
      block_table: `[batch, max_pages]`.
      cu_seqlens: `[batch + 1]` boundaries of the requests in the result.
      num_tokens: Static; the rows of the result.
      cache_starts: `[batch]`. The position of each request's first row; 0 by default.
      kv_format, scale: As in `concat_and_cache_mla`.

    Returns:
      `[num_tokens, dim]`, or `[num_tokens, kv_heads, dim]` with several kv heads; bf16 if the cache is
      quantised. Rows outside the boundaries are zeros, and rows outside the table or the cache are NaN.
    """
    cache = checks.cache_array("k_cache", k_cache)
    found = format_of("k_cache", cache, None, kv_format)
    table = checks.index_array("block_table", block_table, "batch max_pages")
    operands = present(
        cache=cache,
        table=table,
        boundaries=checks.index_array("cu_seqlens", cu_seqlens, "batch+1", **{"batch+1": len(table) + 1}),
        scale=checks.cache_scale("scale", scale, found),
    )
    if cache_starts is not None:
        operands["starts"] = checks.index_array("cache_starts", cache_starts, "batch", batch=len(table))
    return _gather(operands, found, checks.static_int("num_tokens", num_tokens, minimum=0))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _gather(operands: Operands, kv_format: Format, tokens: int) -> jax.Array:
    cache, table, boundaries = operands["cache"], operands["table"], operands["boundaries"]
    pages, page_size, kv_heads, _ = cache.shape
    dim = _dim_of(cache, kv_format)
    request = requests_of_tokens(boundaries, tokens)
    first = boundaries - jnp.pad(operands["starts"], (0, 1)) if "starts" in operands else boundaries
    slots = look_up_slots(request, jnp.arange(tokens, dtype=jnp.int32) - first[request], table, page_size)
    slots = jnp.where((slots < 0) | (slots >= pages * page_size), xla.INVALID_SLOT, slots)
    slots = jnp.where((request < 0) | (request >= len(table)), xla.NO_SLOT, slots)

    def portable(x: Operands) -> jax.Array:
        source = x["cache"] if pages else jnp.zeros((1, *cache.shape[1:]), cache.dtype)
        rows, slot = xla.read_rows(source, kv_format, x["slots"], x.get("scale")), x["slots"][:, None, None]
        rows = jnp.where(slot >= 0, rows, jnp.where(slot == xla.NO_SLOT, 0, jnp.nan).astype(rows.dtype))
        return rows[:, 0] if kv_heads == 1 else rows

    def on_shard(operands: Operands, mesh_axes: MeshAxes) -> tuple[jax.Array]:
        if "pages" in mesh_axes:
            # The other shards' rows read as zeros, and the results add up.
            own = PageShard.along(mesh_axes["pages"]).own_slots(operands["slots"], operands["cache"])
            operands = operands | {"slots": jnp.minimum(own, operands["slots"])}
        rows = with_kernel_where_possible(
            tokens > 0 and cuda.can_convert(kv_format, kv_heads, [dim]),
            lambda x: cuda.read_rows(x["cache"], kv_format, dim, x["slots"], x.get("scale")),
            portable,
            operands,
        )
        return (rows,)

    return _on_each_shard(
        on_shard, present(cache=cache, slots=slots, scale=operands.get("scale")), kv_format, "_ _"
    )
