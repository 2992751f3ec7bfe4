"""The products that train sparse attention and its indexer, as one operation."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jax_mla._backend import Backend, on_backend, require_platform
from jax_mla._backward import SPARSE_DERIVATIVES_ERROR
from jax_mla._cuda import gathered as cuda
from jax_mla._settings import Product
from jax_mla._transforms import (
    Axes,
    Operands,
    distribute,
    fold_vmap,
    refuse_derivatives,
    sharded_like,
    vary_together,
)
from jax_mla._xla import gathered as xla

_OPERAND_AXES = {
    **dict.fromkeys(("q", "q_rope", "d_out", "weighted_q"), "batch heads _"),
    "rows": "_ _",
    **dict.fromkeys(("indices", "d_scores"), "batch _"),
    "lengths": "batch",
    **dict.fromkeys(("lse", "delta", "weights"), "batch heads"),
}


def multiply(operands: Operands, product: Product, scale: float, backend: Backend) -> tuple[jax.Array, ...]:
    """Forward, returns f32 `[tokens, topk]`. Backward, the gradients of `q`, any `q_rope`, and `rows`."""
    like = (
        [name for name in ("q", "q_rope", "rows") if name in operands] if product.is_backward else ["indices"]
    )
    axes = Axes(
        _OPERAND_AXES,
        tuple(_OPERAND_AXES[name] for name in like),
        pools={"rows": "indices"},
        summed=frozenset({"batch", "heads"}),
    )
    on_platform = on_backend(
        backend,
        fold_vmap(functools.partial(cuda.multiply, product=product, scale=scale), axes),
        fold_vmap(functools.partial(getattr(xla, product.name.lower()), scale=scale), axes),
    )

    def on_shard(operands: Operands, _: Any) -> tuple[jax.Array, ...]:
        if all(operands[name].size for name in ("indices", "rows")) and operands["q"].shape[1]:
            return on_platform(operands)
        if product.is_backward:
            return tuple(jnp.zeros_like(operands[name]) for name in like)
        return (
            jnp.full_like(
                operands["indices"], -jnp.inf if product is Product.INDEX_SCORES else 0, jnp.float32
            ),
        )

    operation = distribute(on_shard, axes, (product, scale, backend))
    results = refuse_derivatives(operation, SPARSE_DERIVATIVES_ERROR)(operands)
    if not product.is_backward:
        return results
    return tuple(sharded_like(result, operands[name]) for name, result in zip(like, results, strict=True))


@functools.partial(jax.jit, static_argnums=(1, 2))
def probabilities(operands: Operands, scale: float, backend: Backend) -> jax.Array:
    operands = vary_together(
        jax.lax.stop_gradient(operands | {"q": require_platform(backend, operands["q"])})
    )
    return multiply(operands, Product.PROBABILITIES, scale, backend)[0]


@functools.partial(jax.jit, static_argnums=1)
def index_scores(operands: Operands, backend: Backend) -> jax.Array:
    return _index_scores(vary_together(operands | {"q": require_platform(backend, operands["q"])}), backend)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _index_scores(operands: Operands, backend: Backend) -> jax.Array:
    return multiply(operands, Product.INDEX_SCORES, 1.0, backend)[0]


def _index_scores_backward(backend: Backend, operands: Operands, d_scores: jax.Array) -> tuple[Any]:
    # relu(q . k) is q . k where it is positive, so an unweighted query's gradient gives its weight's too.
    q, weights = operands["q"], sharded_like(operands["weights"][..., None], operands["q"])
    inputs = {name: operands[name] for name in ("q", "rows", "indices")}
    inputs |= {"weighted_q": (q * weights).astype(q.dtype), "d_scores": d_scores}
    unweighted, d_rows = multiply(inputs, Product.INDEX_GRADIENTS, 1.0, backend)
    # A query without keys may hold NaN.
    d_weights, dq = (jnp.where(unweighted == 0, 0, unweighted.astype(jnp.float32) * x) for x in (q, weights))
    d_weights = sharded_like(d_weights.sum(axis=-1).astype(jnp.float32), operands["weights"])
    return ({"q": dq.astype(q.dtype), "rows": d_rows, "indices": None, "weights": d_weights},)


_index_scores.defvjp(
    lambda operands, backend: (_index_scores(operands, backend), operands), _index_scores_backward
)
