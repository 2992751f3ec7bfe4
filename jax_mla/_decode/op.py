"""Attention over latent rows, dense or sparse, as one operation."""

import functools

import jax

from jax_mla._cache.checks import own_pages
from jax_mla._cache.shards import PageShard
from jax_mla._core.axes import BATCH, Axes
from jax_mla._core.backend import Backend, on_backend, require_platform
from jax_mla._core.backward import SPARSE_DERIVATIVES_ERROR, refuse_derivatives
from jax_mla._core.layout import MeshAxes
from jax_mla._core.merge import merge_decoded
from jax_mla._core.mesh import vary_like, vary_together
from jax_mla._core.operands import Results
from jax_mla._core.sharding import distribute
from jax_mla._core.vmap import fold_vmap
from jax_mla._decode import cuda, xla
from jax_mla._decode.call import (
    OUT_AXES,
    STATISTIC_AXES,
    DecodeOperands,
    DecodeSettings,
    DenseOperands,
    Mode,
    SparseOperands,
)
from jax_mla._decode.prefix import attend_with_prefix
from jax_mla._decode.shards import own_indices, own_keys

_PAGE_LABELS = ("pages", "extra_pages")
# Dense queries are tied by their positions, and ragged ones do not divide where their requests do. The keys
# of sparse prefill are activations, which are gathered.
_LABELS = {
    Mode.DENSE: "batch heads pages",
    Mode.RAGGED: "heads pages",
    Mode.SPARSE: "batch q_len heads pages extra_pages",
    Mode.SPARSE_PREFILL: "batch q_len heads",
}


def _axes(operands: DecodeOperands, renamed: dict[str, str] | None = None) -> Axes:
    sparse = isinstance(operands, SparseOperands)
    return Axes.of(
        operands,
        [OUT_AXES, *(STATISTIC_AXES for _ in operands.mode.statistics)],
        _LABELS[operands.mode],
        renamed,
        pools={"cache": "indices", "extra_cache": "extra_indices"} if sparse else {"cache": "table"},
        pool_axes=2 if sparse else 1,
        hints=frozenset({"cuts", "stamp"}),
        stationary=frozenset(_PAGE_LABELS),
    )


def _kernel(operands: DecodeOperands, settings: DecodeSettings) -> Results:
    return fold_vmap(functools.partial(cuda.decode, settings=settings), _axes(operands))(operands)


def decode_on_shard(operands: DecodeOperands, settings: DecodeSettings, backend: Backend) -> Results:
    """Returns `out`, and then the mode's statistics."""
    kernel = functools.partial(attend_with_prefix, _kernel, settings=settings, in_one_call=settings.hopper)
    portable = functools.partial(attend_with_prefix, xla.decode, settings=settings, in_one_call=False)
    return on_backend(backend, kernel, portable)(operands)


def _decode_across_pages(
    operands: DecodeOperands, mesh_axes: MeshAxes, settings: DecodeSettings, backend: Backend
) -> Results:
    """Each device attends to the pages that it holds."""
    across = tuple(dict.fromkeys(axis for label in _PAGE_LABELS for axis in mesh_axes.get(label, ())))
    own = operands.replace(sink=None)
    if isinstance(own, DenseOperands):
        own = own_keys(own, PageShard.along(across), settings.rule)
    elif isinstance(own, SparseOperands):
        own = own_indices(own, mesh_axes, across)
    return merge_decoded([decode_on_shard(own, settings, backend)], operands.sink, across)


@functools.partial(jax.jit, static_argnums=(1, 2))
def attend(operands: DecodeOperands, settings: DecodeSettings, backend: Backend) -> Results:
    """Returns what `decode_on_shard` does, on any mesh."""

    def on_shard(operands: DecodeOperands, mesh_axes: MeshAxes) -> Results:
        if settings.contiguous:
            operands = operands.replace(table=vary_like(own_pages(len(operands.q)), operands.q))
        if mesh_axes.keys() & _PAGE_LABELS:
            return _decode_across_pages(operands, mesh_axes, settings, backend)
        return decode_on_shard(operands, settings, backend)

    renamed = {"pages": BATCH} if settings.contiguous else {}
    if operands.cache.shape[2] > 1:
        renamed["kv_heads"] = "heads"
    operation = refuse_derivatives(
        distribute(on_shard, _axes(operands, renamed), (operands.mode, settings, backend)),
        SPARSE_DERIVATIVES_ERROR
        if operands.mode is Mode.SPARSE_PREFILL
        else "flash_mla_with_kvcache is not differentiable. Apply jax.lax.stop_gradient to its inputs.",
    )
    return operation(vary_together(operands.replace(q=require_platform(backend, operands.q))))
