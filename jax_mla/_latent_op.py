"""Attention over latent rows, dense or sparse, as one operation."""

import functools

import jax
import jax.numpy as jnp

from jax_mla._backend import Backend, Implementation, choose_backend, on_backend, require_platform
from jax_mla._cuda import decode as cuda
from jax_mla._settings import DecodeSettings
from jax_mla._transforms import (
    Axes,
    Operands,
    distribute,
    fold_vmap,
    refuse_derivatives,
    vary_like,
    vary_together,
)
from jax_mla._xla import decode as xla


def attend(
    operands: Operands, settings: DecodeSettings, implementation: Implementation | None
) -> tuple[jax.Array, ...]:
    """Returns `out`, then `lse` and any `max_logits`, both as `[batch, heads, q_len]`."""
    return _attend(
        operands, settings, choose_backend(implementation, lambda: cuda.why_unsupported(operands, settings))
    )


def own_pages(batch: int) -> jax.Array:
    """The block table of a contiguous cache."""
    return jnp.arange(batch, dtype=jnp.int32)[:, None]


def _batch_label(operands: Operands) -> str:
    """Ragged queries do not divide where their requests do."""
    return "_" if "cu_q" in operands else "batch"


def _axes(operands: Operands, settings: DecodeSettings, cache_axes: str = "_ _ _ _") -> Axes:
    sparse, batch = "indices" in operands, _batch_label(operands)
    # Sparse queries are independent of each other, and dense ones are tied by their positions.
    token = "token" if sparse else "_"
    return Axes(
        operands={
            **dict.fromkeys(("q", "q_rope"), f"{batch} {token} heads _"),
            "cache": cache_axes,
            "extra_cache": "_ _ _ _",
            "table": f"{batch} _",
            **dict.fromkeys(("indices", "extra_indices", "tree"), f"{batch} {token} _"),
            **dict.fromkeys(("lengths", "extra_lengths", "starts"), batch),
            "sink": "heads",
            "cuts": "_ _",
            **dict.fromkeys(("cu_q", "stamp", "descale_q", "descale_k"), "_"),
        },
        results=(f"{batch} {token} heads _", *[f"{batch} heads {token}"] * (1 + settings.wants_max_logits)),
        pools={"cache": "indices", "extra_cache": "extra_indices"} if sparse else {"cache": "table"},
        pool_axes=2 if sparse else 1,
        hints=frozenset({"cuts", "stamp"}),
    )


@functools.partial(jax.jit, static_argnums=(1, 2))
def _attend(operands: Operands, settings: DecodeSettings, backend: Backend) -> tuple[jax.Array, ...]:
    contiguous = "indices" not in operands and "table" not in operands
    kernel = fold_vmap(functools.partial(cuda.decode, settings=settings), _axes(operands, settings))
    on_platform = on_backend(backend, kernel, functools.partial(xla.decode, settings=settings))

    def on_shard(operands: Operands) -> tuple[jax.Array, ...]:
        if contiguous:
            operands = operands | {"table": vary_like(own_pages(len(operands["lengths"])), operands["q"])}
        return on_platform(operands)

    # A contiguous cache is divided with the batch, and several kv heads with the heads.
    pages = _batch_label(operands) if contiguous else "_"
    cache_axes = f"{pages} _ {'heads' if operands['cache'].shape[2] > 1 else '_'} _"
    name = "flash_mla_sparse_fwd" if settings.wants_max_logits else "flash_mla_with_kvcache"
    operation = refuse_derivatives(
        distribute(on_shard, _axes(operands, settings, cache_axes), (settings, backend)),
        f"{name} is not differentiable. Apply jax.lax.stop_gradient to its inputs.",
    )
    return operation(vary_together(operands | {"q": require_platform(backend, operands["q"])}))
