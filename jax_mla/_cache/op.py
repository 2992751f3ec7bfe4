"""The cache's operations, on any mesh."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_mla._cache import cuda, xla
from jax_mla._cache.call import CACHE_AXES, ConvertOperands, CopyOperands, ReadOperands, WriteOperands
from jax_mla._cache.formats import Format
from jax_mla._cache.shards import PageShard
from jax_mla._cache.slots import INVALID_SLOT, NO_SLOT, look_up_slots
from jax_mla._core.axes import Axes
from jax_mla._core.backend import with_kernel_where_possible
from jax_mla._core.layout import MeshAxes
from jax_mla._core.mesh import replicated, sharded_like, vary_together
from jax_mla._core.operands import Operands, OperandsT
from jax_mla._core.ragged import RaggedTokens, of_requests
from jax_mla._core.sharding import distribute

_Backend = Callable[[OperandsT, Format], jax.Array]
_PAGES = frozenset({"pages"})


def _run(
    has_kernel: bool,
    kernel: _Backend[OperandsT],
    portable: _Backend[OperandsT],
    operands: OperandsT,
    kv_format: Format,
) -> jax.Array:
    return with_kernel_where_possible(
        has_kernel, lambda x: kernel(x, kv_format), lambda x: portable(x, kv_format), operands
    )


def _axes(operands: Operands, result: str) -> Axes:
    return Axes.of(operands, [result], "pages", summed=_PAGES, stationary=_PAGES)


def _is_left_to_xla(cache: jax.Array, kv_format: Format) -> bool:
    """XLA divides plain rows over a mesh well by itself, which keeps them differentiable."""
    return not kv_format.is_quantised or cache.shape[2] > 1


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def empty_cache(pages: int, page_size: int, dim: int, kv_format: Format) -> jax.Array:
    return jnp.zeros((pages, page_size, 1, kv_format.row_width(dim)), kv_format.dtype)


@functools.partial(jax.jit, static_argnums=1)
def quantize(operands: ConvertOperands, kv_format: Format) -> jax.Array:
    return _run(cuda.can_write(kv_format, operands.cache), cuda.quantize, xla.quantize, operands, kv_format)


@functools.partial(jax.jit, static_argnums=1)
def dequantize(operands: ConvertOperands, kv_format: Format) -> jax.Array:
    cache = operands.cache
    has_kernel = cache.size > 0 and cuda.can_convert(kv_format, cache.shape[2], [kv_format.dim_of(cache)])
    return _run(has_kernel, cuda.dequantize, xla.dequantize, operands, kv_format)


@functools.partial(jax.jit, static_argnums=1)
def write_rows(operands: WriteOperands, kv_format: Format) -> jax.Array:
    def on_shard(operands: WriteOperands, mesh_axes: MeshAxes) -> tuple[jax.Array]:
        if "pages" in mesh_axes:
            slots = PageShard.along(mesh_axes["pages"]).own_slots(operands.slots, operands.cache)
            operands = operands.replace(slots=slots)
        has_kernel = cuda.can_write(kv_format, operands.nope, operands.rope)
        return (_run(has_kernel, cuda.write_rows, xla.write_rows, operands, kv_format),)

    if operands.cache.size == 0:
        return operands.cache
    if _is_left_to_xla(operands.cache, kv_format):
        return on_shard(operands, {})[0]
    (cache,) = distribute(on_shard, _axes(operands, CACHE_AXES), ("write", kv_format))(operands)
    return sharded_like(cache, operands.cache)  # Its type keeps mesh axes of size 1 too.


def _read_rows(operands: ReadOperands, kv_format: Format) -> jax.Array:
    def on_shard(operands: ReadOperands, mesh_axes: MeshAxes) -> tuple[jax.Array]:
        cache, slots = operands.cache, operands.slots
        if "pages" in mesh_axes:
            # The other shards' rows read as zeros, and the results add up.
            own = PageShard.along(mesh_axes["pages"]).own_slots(slots, cache)
            operands = operands.replace(slots=jnp.minimum(own, slots))
        has_kernel = slots.size > 0 and cuda.can_convert(kv_format, cache.shape[2], [kv_format.dim_of(cache)])
        return (_run(has_kernel, cuda.read_rows, xla.read_rows, operands, kv_format),)

    if _is_left_to_xla(operands.cache, kv_format):
        return on_shard(operands, {})[0]
    return distribute(on_shard, _axes(operands, "tokens kv_heads dim"), ("read", kv_format))(operands)[0]


@functools.partial(jax.jit, static_argnums=(4, 5))
def gather_rows(
    source: ConvertOperands,
    table: jax.Array,
    boundaries: jax.Array,
    starts: jax.Array | None,
    kv_format: Format,
    count: int,
) -> jax.Array:
    pages, page_size, kv_heads, _ = source.cache.shape
    tokens = RaggedTokens.from_boundaries(boundaries, count)
    positions = tokens.place if starts is None else tokens.place + of_requests(starts, tokens.request)
    slots = look_up_slots(tokens.request, positions, table, page_size)
    slots = jnp.where(tokens.invalid | (slots < 0) | (slots >= pages * page_size), INVALID_SLOT, slots)
    slots = jnp.where(tokens.request == len(table), NO_SLOT, slots)
    rows = _read_rows(ReadOperands(**source.arrays(), slots=slots), kv_format)
    return rows[:, 0] if kv_heads == 1 else rows


@functools.partial(jax.jit, static_argnums=1)
def copy_rows(operands: CopyOperands, kv_format: Format) -> jax.Array:
    def on_shard(operands: CopyOperands, mesh_axes: MeshAxes) -> tuple[jax.Array]:
        cache, across = operands.cache, mesh_axes.get("pages", ())
        sources, targets = (
            PageShard.along(across).own_slots(slots, cache)
            for slots in (operands.source_slots, operands.target_slots)
        )
        rows = xla.read_stored(cache, kv_format, sources)
        if across:
            # One shard holds each row. Adding zeros to an integer leaves its bits alone.
            bits = jnp.where(sources[:, None, None] >= 0, rows.view(f"uint{8 * rows.dtype.itemsize}"), 0)
            rows = jax.lax.psum(bits, across).view(cache.dtype)
        return (xla.write_stored(cache, kv_format, rows, targets),)

    pages, page_size, _, _ = operands.cache.shape
    if pages == 0:
        return operands.cache
    sources = replicated(operands.source_slots)
    has_source = (sources >= 0) & (sources < pages * page_size)
    operands = operands.replace(target_slots=jnp.where(has_source, operands.target_slots, NO_SLOT))
    axes = Axes.of(operands, [CACHE_AXES], "pages kv_heads", stationary=_PAGES | {"kv_heads"})
    (cache,) = distribute(on_shard, axes, ("copy", kv_format))(vary_together(operands))
    return sharded_like(cache, operands.cache)
