"""Sparse prefill and its indexer's scores as differentiable operations.

Attention runs on decode's kernels. Everything else is a product of queries with gathered rows.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jax_mla._core.axes import BATCH, Axes
from jax_mla._core.backend import Backend, choose_backend, on_backend, require_platform
from jax_mla._core.backward import (
    SPARSE_DERIVATIVES_ERROR,
    fold_cotangents,
    forward_rule,
    gradients_of,
    refuse_derivatives,
)
from jax_mla._core.mesh import sharded_like, vary_together
from jax_mla._core.operands import Results
from jax_mla._core.sharding import distribute
from jax_mla._core.softmax import accumulator_dtype
from jax_mla._core.vmap import fold_vmap
from jax_mla._decode.call import DecodeSettings, SparsePrefillOperands
from jax_mla._decode.op import attend
from jax_mla._sparse import cuda, xla
from jax_mla._sparse.call import (
    AttentionGradients,
    AttentionOperands,
    IndexGradients,
    IndexScores,
    Probabilities,
    Product,
)


def _multiply(
    product: Product, scale: float, backend: Backend, deterministic: bool = False
) -> dict[str, jax.Array]:
    """Each result goes by the name of the operand whose axes it has."""
    arrays, declared = product.arrays(), product.declared_axes()
    like = (
        [name for name in ("q", "q_rope", "rows") if name in arrays] if product.is_backward else ["indices"]
    )
    axes = Axes.of(
        product,
        [declared[name] for name in like],
        "batch heads",
        {"tokens": BATCH},
        pools={"rows": "indices"},
        summed=frozenset({BATCH, "heads"}),
    )
    on_platform = on_backend(
        backend,
        *(
            fold_vmap(functools.partial(module.multiply, scale=scale, deterministic=deterministic), axes)
            for module in (cuda, xla)
        ),
    )

    def on_shard(product: Product, _: Any) -> Results:
        if product.indices.size and product.rows.size and product.q.shape[1]:
            return on_platform(product)
        if product.is_backward:
            return tuple(jnp.zeros_like(getattr(product, name)) for name in like)
        return (
            jnp.full_like(product.indices, -jnp.inf if isinstance(product, IndexScores) else 0, jnp.float32),
        )

    operation = distribute(on_shard, axes, (product.name, scale, backend, deterministic))
    return dict(zip(like, refuse_derivatives(operation, SPARSE_DERIVATIVES_ERROR)(product), strict=True))


def as_decode(operands: AttentionOperands) -> SparsePrefillOperands:
    return SparsePrefillOperands(
        q=operands.q[:, None],
        q_rope=None if operands.q_rope is None else operands.q_rope[:, None],
        cache=operands.rows[:, None, None],
        sink=operands.sink,
        indices=operands.indices[:, None],
        topk_length=operands.topk_length,
    )


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def sparse_prefill(
    operands: AttentionOperands, settings: DecodeSettings, backend: Backend, deterministic: bool
) -> Results:
    """Returns `(out, lse, max_logits)`."""
    return _attend(vary_together(operands), settings, backend, deterministic)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _attend(
    operands: AttentionOperands, settings: DecodeSettings, backend: Backend, deterministic: bool
) -> Results:
    out, *statistics = attend(as_decode(operands), settings, backend)
    return out[:, 0], *(x[..., 0] for x in statistics)


def _attend_backward(
    settings: DecodeSettings, backend: Backend, deterministic: bool, residuals: Any, cotangents: Any
) -> Any:
    operands, out, lse = residuals
    # The forward kernels serve more GPUs than these.
    backend = choose_backend(None if backend == "by_platform" else backend, lambda: None, needs_hopper=True)
    d_out, delta, d_sink = fold_cotangents(out, lse, cotangents[0], cotangents[1], operands.sink)
    product = AttentionGradients(**operands.replace(sink=None).arrays(), d_out=d_out, lse=lse, delta=delta)
    return gradients_of(operands, **_multiply(product, settings.scale, backend, deterministic), sink=d_sink)


_attend.defvjp(forward_rule(_attend), _attend_backward)


@functools.partial(jax.jit, static_argnums=(1, 2))
def probabilities(product: Probabilities, scale: float, backend: Backend) -> jax.Array:
    product = jax.lax.stop_gradient(product.replace(q=require_platform(backend, product.q)))
    return _multiply(vary_together(product), scale, backend)["indices"]


@functools.partial(jax.jit, static_argnums=(1, 2))
def index_scores(product: IndexScores, backend: Backend, deterministic: bool = False) -> jax.Array:
    return _index_scores(
        vary_together(product.replace(q=require_platform(backend, product.q))), backend, deterministic
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _index_scores(product: IndexScores, backend: Backend, deterministic: bool) -> jax.Array:
    return _multiply(product, 1.0, backend)["indices"]


def _index_scores_backward(
    backend: Backend, deterministic: bool, product: IndexScores, d_scores: jax.Array
) -> Any:
    # relu(q . k) is q . k where it is positive, so an unweighted query's gradient gives its weight's too.
    dtype, wide = product.q.dtype, accumulator_dtype(product.q)
    q, weights = product.q.astype(wide), sharded_like(product.weights[..., None], product.q).astype(wide)
    inputs = IndexGradients(
        q=product.q,
        rows=product.rows,
        indices=product.indices,
        weighted_q=(q * weights).astype(dtype),
        d_scores=d_scores,
    )
    gradients = _multiply(inputs, 1.0, backend, deterministic)
    unweighted = sharded_like(gradients["q"], q).astype(wide)
    # A query without keys may hold NaN.
    d_weights, dq = (jnp.where(unweighted == 0, 0, unweighted * x) for x in (q, weights))
    d_weights = d_weights.sum(axis=-1).astype(jnp.float32)
    return gradients_of(product, q=dq.astype(dtype), rows=gradients["rows"], weights=d_weights)


_index_scores.defvjp(
    lambda product, *static: (_index_scores(product, *static), product), _index_scores_backward
)
