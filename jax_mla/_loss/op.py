"""The indexer's loss as a differentiable operation, over chosen keys or over all visible ones."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jax_mla._core.axes import Axes
from jax_mla._core.backend import on_backend, require_platform
from jax_mla._core.backward import gradients_of, refuse_derivatives
from jax_mla._core.layout import MeshAxes
from jax_mla._core.mesh import may_be_sharded, sharded_like, vary_together
from jax_mla._core.operands import Operands, Results
from jax_mla._core.sharding import distribute
from jax_mla._core.split import join_parts
from jax_mla._core.vmap import fold_vmap
from jax_mla._loss import cuda, dense, xla
from jax_mla._loss.call import (
    LEARNED,
    Attention,
    AttentionAndIndexer,
    Indexer,
    LossSettings,
    ScoredAttention,
)
from jax_mla._sparse.api import indexer_scores, sparse_attention_probs

_DERIVATIVES_ERROR = "jax_mla's indexer_loss has only first derivatives, in reverse mode."


def _run(
    function: Callable[..., Results], operands: Operands, like: Sequence[str], settings: LossSettings
) -> Results:
    """`function` takes a back end's module. Its results have the axes of the operands named in `like`."""
    arrays, declared = operands.arrays(), operands.declared_axes()
    heads_of = {"kv_heads": arrays.get("k"), "rope_heads": arrays.get("k_rope")}
    axes = Axes.of(
        operands,
        [declared[name] for name in like],
        "batch q_len heads",
        {axis: "heads" for axis, x in heads_of.items() if x is not None and x.shape[2] > 1},
        summed=frozenset({"q_len", "heads"}),
    )

    def on_shard(operands: Operands, mesh_axes: MeshAxes) -> Results:
        own = settings._replace(head_axes=settings.head_axes + mesh_axes.get("heads", ()))
        on_cuda, on_xla = (functools.partial(function, module, settings=own) for module in (cuda, xla))
        return on_backend(settings.backend, fold_vmap(on_cuda, axes), on_xla)(operands)

    operation = distribute(on_shard, axes, (function.__name__, settings))
    return refuse_derivatives(operation, _DERIVATIVES_ERROR)(operands)


def _named(array: jax.Array) -> jax.Array:
    return checkpoint_name(array, "jax_mla")


def indexer_loss(
    attention: Attention, indexer: Indexer, scores: jax.Array | None, settings: LossSettings
) -> jax.Array:
    attention = jax.lax.stop_gradient(attention.replace(q=require_platform(settings.backend, attention.q)))

    def over_heads(term: jax.Array) -> jax.Array:
        return jax.lax.psum(term, settings.head_axes) if settings.head_axes else term

    if indexer.indices is None:
        operands = vary_together(AttentionAndIndexer(**attention.arrays() | indexer.arrays()))
        return _named(over_heads(_over_visible_keys(operands, settings)))
    share = dense.Share(settings.head_axes, indexer.indices.shape[1])
    own = share.of_indexer(indexer)
    assert own.indices is not None
    if scores is None:
        scores = _chosen_scores(own.indices, settings.implementation, *jax.lax.stop_gradient(_learned(own)))
    else:
        scores = share.of(jax.lax.stop_gradient(scores))
    losses, d_scores = map(_named, _divergence(attention, own.indices, scores, share, settings))
    losses = _with_gradients(*vary_together((own.replace(d_scores=d_scores), losses)), settings)
    return over_heads(share.among_zeros(losses))


def _learned(indexer: Indexer) -> list[jax.Array]:
    return [getattr(indexer, name) for name in LEARNED]


def _over_visible_keys_forward(operands: AttentionAndIndexer, settings: LossSettings) -> tuple[Any, Any]:
    return _run(dense.over_visible_keys, operands, ["starts"], settings)[0], operands


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _over_visible_keys(operands: AttentionAndIndexer, settings: LossSettings) -> jax.Array:
    return _over_visible_keys_forward(operands, settings)[0]


def _over_visible_keys_backward(settings: LossSettings, operands: AttentionAndIndexer, d_losses: Any) -> Any:
    """Keeping the scores' gradient would take memory for every pair, so it is computed again."""
    gradients = _run(dense.over_visible_keys, operands.replace(d_losses=d_losses), LEARNED, settings)
    return gradients_of(operands, **dict(zip(LEARNED, gradients, strict=True)))


_over_visible_keys.defvjp(_over_visible_keys_forward, _over_visible_keys_backward)


def _divergence(
    attention: Attention, indices: jax.Array, scores: jax.Array, share: dense.Share, settings: LossSettings
) -> Results:
    """The losses and `d_scores` of a share's queries. Shards of the heads must first add their targets up."""
    if attention.k.shape[2] > 1 and not (share.axes or may_be_sharded(attention)):
        scored = vary_together(ScoredAttention(**attention.arrays(), scores=scores))
        return _run(dense.over_chosen_keys, scored, ["starts", "scores"], settings)
    targets = share.of_sum(_chosen_probabilities(vary_together(attention), settings))
    return xla.divergence(sharded_like(targets, indices), sharded_like(scores, indices), indices >= 0)


def _chosen_probabilities(attention: Attention, settings: LossSettings) -> jax.Array:
    """Latent rows are gathered. Keys for each head are too many bytes for that, so all are multiplied."""
    if attention.k.shape[2] > 1:
        return _run(dense.chosen_probabilities, attention, ["indices"], settings)[0]

    def in_row(own: Attention, rows: jax.Array) -> jax.Array:
        assert own.indices is not None
        ordinal = jax.lax.broadcasted_iota(jnp.int32, own.indices.shape, 1) + 1
        return sparse_attention_probs(
            (own.q, own.q_rope),  # type: ignore[arg-type]
            rows,
            own.indices,
            own.lse,
            settings.scale,
            topk_length=jnp.where(own.indices >= 0, ordinal, 0).max(axis=1),
            implementation=settings.implementation,
        )

    return jax.vmap(in_row)(attention, join_parts(attention.k, attention.k_rope))


def _chosen_scores(
    indices: Any, implementation: Any, *learned: jax.Array, deterministic: bool = False
) -> jax.Array:
    in_row: Any = functools.partial(
        indexer_scores, deterministic=deterministic, implementation=implementation
    )
    return jax.vmap(in_row)(*learned, indices)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _with_gradients(indexer: Indexer, losses: jax.Array, settings: LossSettings) -> jax.Array:
    """Returns `losses`, whose gradient in the scores is `indexer.d_scores`."""
    return losses


def _kernel_gradients(_: Any, own: Indexer, settings: LossSettings) -> Results:
    dq, dk, d_weights = dense.gradients(cuda, own, settings)
    return dq, dk.astype(own.index_k.dtype), d_weights


def _with_gradients_backward(settings: LossSettings, indexer: Indexer, d_losses: jax.Array) -> Any:
    def on_cuda(own: Indexer) -> Results:
        gradients = _run(_kernel_gradients, own, LEARNED, settings._replace(backend="cuda"))
        return tuple(map(sharded_like, gradients, _learned(own)))

    def on_xla(own: Indexer) -> Results:
        assert own.indices is not None and own.d_scores is not None and own.d_losses is not None
        scores_of = lambda *learned: _chosen_scores(
            own.indices, "xla", *map(xla.with_range, learned), deterministic=settings.deterministic
        )
        scores, pull_back = jax.vjp(scores_of, *_learned(own))
        return pull_back(sharded_like(own.d_scores * own.d_losses[..., None], scores))

    gradients = on_backend(settings.backend, on_cuda, on_xla)(indexer.replace(d_losses=d_losses))
    return *gradients_of(indexer, **dict(zip(LEARNED, gradients, strict=True))), None


_with_gradients.defvjp(lambda indexer, losses, _: (losses, indexer), _with_gradients_backward)
