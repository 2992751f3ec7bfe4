"""Dense prefill as one differentiable operation, on arrays `[batch, tokens, heads, columns]`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jax_mla._backend import Backend, on_backend, require_platform
from jax_mla._cuda import prefill as cuda
from jax_mla._settings import PrefillSettings
from jax_mla._transforms import (
    Axes,
    Operands,
    Operation,
    distribute,
    explicit_sharding,
    fold_vmap,
    may_be_sharded,
    refuse_derivatives,
    vary_together,
)
from jax_mla._xla import prefill as xla
from jax_mla._xla.softmax import sink_factor

CHECKPOINT_NAME = "jax_mla"


@functools.partial(jax.jit, static_argnums=(1, 2))
def prefill(operands: Operands, settings: PrefillSettings, backend: Backend) -> tuple[jax.Array, ...]:
    """Returns `(out, lse)`, and `max_logits` if the settings ask for it."""
    name = settings.q.operand
    return _attend(
        vary_together(operands | {name: require_platform(backend, operands[name])}), settings, backend
    )


def _run(
    on_cuda: Any, on_xla: Any, axes: Axes, operands: Operands, settings: PrefillSettings, backend: Backend
) -> tuple[jax.Array, ...]:
    kernel: Operation = fold_vmap(functools.partial(on_cuda, settings=settings), axes)
    on_platform = on_backend(backend, kernel, functools.partial(on_xla, settings=settings))
    tokens_q, tokens_kv = settings.q.tokens(operands), settings.k.tokens(operands)
    by_position = settings.rule.is_local or settings.rule.after == 0
    if may_be_sharded(operands) and by_position and not operands.keys() & {"cu_q", "q_positions"}:
        operands = operands | {"q_index": jnp.arange(tokens_kv - tokens_q, tokens_kv, dtype=jnp.int32)}

    def on_shard(operands: Operands) -> tuple[jax.Array, ...]:
        operands = dict(operands)
        index = operands.pop("q_index", None)
        # Positions cost the kernels a little time, so only a part of the queries is told where it lies.
        if index is not None and len(index) < tokens_q:
            operands["q_positions"] = jnp.broadcast_to(index, operands["q"].shape[:2])
        return on_platform(operands)

    message = "jax_mla's prefill has only first derivatives, in reverse mode."
    return refuse_derivatives(distribute(on_shard, axes, (settings, backend)), message)(operands)


def _axes(operands: Operands, settings: PrefillSettings, results_like: Sequence[str]) -> Axes:
    """Each result has the axes of one of the operands."""
    # Boundaries count tokens from the start of the whole array.
    queries = "_" if "cu_q" in operands else "queries"

    def of_keys(operand: str) -> str:
        is_shared = operand in operands and operands[operand].shape[2] == 1
        return "batch _ _ _" if is_shared else "batch _ heads _"

    axes = {
        **dict.fromkeys(("q", "qkv", "q_rope"), f"batch {queries} heads _"),
        **dict.fromkeys(("k", "kv"), of_keys(settings.k.operand)),
        "k_rope": of_keys("k_rope"),
        "v": of_keys(settings.k.operand),
        "d_out": f"batch {queries} heads _",
        **dict.fromkeys(("lse", "delta"), f"batch {queries} heads"),
        **dict.fromkeys(("q_segments", "q_positions"), "batch queries"),
        **dict.fromkeys(("cu_q", "cu_kv", "kv_segments", "kv_positions"), "batch _"),
        "q_index": "queries",
        "sink": "heads",
    }
    return Axes(axes, tuple(axes[name] for name in results_like), summed=frozenset({"queries", "heads"}))


def _is_empty(operands: Operands, settings: PrefillSettings) -> bool:
    no_sequences = "cu_q" in operands and operands["cu_q"].shape[1] == 1
    return no_sequences or operands[settings.q.operand].size == 0 or operands[settings.k.operand].size == 0


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _attend(operands: Operands, settings: PrefillSettings, backend: Backend) -> tuple[jax.Array, ...]:
    statistics = 1 + settings.wants_max_logits
    if _is_empty(operands, settings):
        q = operands[settings.q.operand]
        out = jnp.zeros_like(q, shape=(*q.shape[:3], settings.v.width))
        return out, *[jnp.full_like(q[..., 0], -jnp.inf, jnp.float32)] * statistics
    axes = _axes(operands, settings, ["q", *["lse"] * statistics])
    return _run(cuda.forward, xla.forward, axes, operands, settings, backend)


def _attend_forward(operands: Operands, settings: PrefillSettings, backend: Backend) -> tuple[Any, Any]:
    results = tuple(
        checkpoint_name(result, CHECKPOINT_NAME) for result in _attend(operands, settings, backend)
    )
    return results, (operands, *results[:2])


def _attend_backward(
    settings: PrefillSettings, backend: Backend, residuals: Any, cotangents: Any
) -> tuple[Any]:
    operands, out, lse = residuals
    d_out, d_lse = cotangents[:2]
    gradients: dict[str, Any] = dict.fromkeys(operands)
    if _is_empty(operands, settings):
        return (gradients,)

    # With dP = d_out . v, a logit's gradient is P * (dP - delta). A sink scales d_out, and the share of
    # attention that it takes depends on lse. So the back ends need to know of neither.
    has_keys = lse != -jnp.inf
    delta = jnp.where(has_keys, (d_out.astype(lse.dtype) * out.astype(lse.dtype)).sum(axis=-1), 0)
    if "sink" in operands:
        kept = sink_factor(lse, operands["sink"])
        gradients["sink"] = (delta * (kept - 1)).sum(axis=(0, 1))
        d_out, delta = (d_out * kept[..., None]).astype(d_out.dtype), delta * kept
    rows = {"d_out": d_out, "lse": lse, "delta": jnp.where(has_keys, delta - d_lse, 0)}

    names = [name for name in ("q", "q_rope", "k", "k_rope", "v") if name in operands or "rope" not in name]
    inputs = {name: array for name, array in operands.items() if name != "sink"} | rows
    axes = _axes(operands, settings, [name.removesuffix("_rope") for name in names])
    parts = dict(zip(names, _run(cuda.backward, xla.backward, axes, inputs, settings, backend), strict=True))

    views = {"q": settings.q, "k": settings.k, "v": settings.v}
    for operand in sorted({view.operand for view in views.values()}):
        gradients[operand] = jnp.concatenate(
            [parts.pop(n) for n, view in views.items() if view.operand == operand], -1
        )
    for name, part in parts.items():
        is_shared = operands[name].shape[2] < part.shape[2]
        gradients[name] = part.sum(axis=2, keepdims=True) if is_shared else part
    for name, gradient in gradients.items():
        if gradient is not None and (sharding := explicit_sharding(operands[name])):
            gradients[name] = jax.sharding.reshard(gradient, sharding)
    return (gradients,)


_attend.defvjp(_attend_forward, _attend_backward)
