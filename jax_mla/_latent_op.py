"""Attention over latent rows, dense or sparse, as one operation."""

import functools

import jax
import jax.numpy as jnp

from jax_mla._backend import Backend, on_backend, require_platform
from jax_mla._backward import SPARSE_DERIVATIVES_ERROR
from jax_mla._checks import own_pages
from jax_mla._cuda import decode as cuda
from jax_mla._merge import merge_decoded
from jax_mla._page_shards import PageShard
from jax_mla._prefix import attend_with_prefix
from jax_mla._settings import DecodeSettings
from jax_mla._transforms import (
    Axes,
    MeshAxes,
    Operands,
    distribute,
    fold_vmap,
    refuse_derivatives,
    vary_like,
    vary_together,
)
from jax_mla._xla import decode as xla


def _axes(operands: Operands, settings: DecodeSettings, cache_axes: str = "_ _ _ _") -> Axes:
    sparse = "indices" in operands
    # Ragged queries do not divide where their requests do.
    batch = "_" if "cu_q" in operands else "batch"
    # Sparse queries are independent of each other, and dense ones are tied by their positions.
    token = "token" if sparse else "_"
    return Axes(
        operands={
            **dict.fromkeys(("q", "q_rope"), f"{batch} {token} heads _"),
            "cache": cache_axes,
            "extra_cache": "extra_pages _ _ _",
            "table": f"{batch} _",
            **dict.fromkeys(("indices", "extra_indices", "tree", "bounds"), f"{batch} {token} _"),
            **dict.fromkeys(("lengths", "extra_lengths", "starts"), batch),
            "sink": "heads",
            "cuts": "_ _",
            **dict.fromkeys(("cu_q", "prefix", "stamp", "descale_q", "descale_k"), "_"),
        },
        results=(f"{batch} {token} heads _", *[f"{batch} heads {token}"] * (1 + settings.wants_max_logits)),
        pools={"cache": "indices", "extra_cache": "extra_indices"} if sparse else {"cache": "table"},
        pool_axes=2 if sparse else 1,
        hints=frozenset({"cuts", "stamp"}),
        anchored=frozenset({"pages", "extra_pages"}),
    )


def _kernel(operands: Operands, settings: DecodeSettings) -> tuple[jax.Array, ...]:
    return fold_vmap(functools.partial(cuda.decode, settings=settings), _axes(operands, settings))(operands)


def decode_on_shard(operands: Operands, settings: DecodeSettings, backend: Backend) -> tuple[jax.Array, ...]:
    """Returns `out`, then `lse` and any `max_logits`, both as `[batch, heads, q_len]`."""
    kernel = functools.partial(attend_with_prefix, _kernel, settings=settings, in_one_call=settings.hopper)
    portable = functools.partial(attend_with_prefix, xla.decode, settings=settings, in_one_call=False)
    return on_backend(backend, kernel, portable)(operands)


def _decode_across_pages(
    operands: Operands, mesh_axes: MeshAxes, settings: DecodeSettings, backend: Backend
) -> tuple[jax.Array, ...]:
    """Each device attends to the pages that it holds."""
    operands = dict(operands)
    sink = operands.pop("sink", None)
    across = tuple(dict.fromkeys((*mesh_axes.get("pages", ()), *mesh_axes.get("extra_pages", ()))))
    if "table" in operands:
        operands = PageShard.along(across).own_keys(operands, settings.rule)
    for prefix in ("", "extra_"):
        if (indices := operands.get(f"{prefix}indices")) is not None:
            own_axes = mesh_axes.get(f"{prefix}pages", ())
            slots = PageShard.along(own_axes).own_slots(indices, operands[f"{prefix}cache"])
            # Where only the other cache is divided, the first of this one's copies counts.
            copy = PageShard.along(tuple(axis for axis in across if axis not in own_axes)).rank
            operands[f"{prefix}indices"] = jnp.where(copy == 0, slots, -1)
    return merge_decoded([decode_on_shard(operands, settings, backend)], sink, across)


@functools.partial(jax.jit, static_argnums=(1, 2))
def attend(operands: Operands, settings: DecodeSettings, backend: Backend) -> tuple[jax.Array, ...]:
    """Returns what `decode_on_shard` does, on any mesh."""
    contiguous = "indices" not in operands and "table" not in operands

    def on_shard(operands: Operands, mesh_axes: MeshAxes) -> tuple[jax.Array, ...]:
        if contiguous:
            operands = operands | {"table": vary_like(own_pages(len(operands["lengths"])), operands["q"])}
        if mesh_axes.keys() & {"pages", "extra_pages"}:
            return _decode_across_pages(operands, mesh_axes, settings, backend)
        return decode_on_shard(operands, settings, backend)

    # A contiguous cache is divided with the batch, and several kv heads with the heads.
    pages = "batch" if contiguous else "_" if settings.wants_max_logits else "pages"
    cache_axes = f"{pages} _ {'heads' if operands['cache'].shape[2] > 1 else '_'} _"
    operation = refuse_derivatives(
        distribute(on_shard, _axes(operands, settings, cache_axes), (settings, backend)),
        SPARSE_DERIVATIVES_ERROR
        if settings.wants_max_logits
        else "flash_mla_with_kvcache is not differentiable. Apply jax.lax.stop_gradient to its inputs.",
    )
    return operation(vary_together(operands | {"q": require_platform(backend, operands["q"])}))
