"""Dense prefill as one differentiable operation, on arrays `[batch, tokens, heads, columns]`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_mla._backend import Backend, on_backend, require_platform
from jax_mla._backward import fold_cotangents, forward_rule
from jax_mla._cuda import prefill as cuda
from jax_mla._settings import PrefillSettings
from jax_mla._transforms import (
    Axes,
    MeshAxes,
    Operands,
    Operation,
    distribute,
    fold_vmap,
    may_be_sharded,
    present,
    refuse_derivatives,
    sharded_like,
    vary_together,
)
from jax_mla._xla import prefill as xla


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
    if settings.q.operand == "qkv" and may_be_sharded(operands):
        # The queries may stay divided, and the keys may not.
        operands = operands | {"kv": operands["qkv"]}
        k, v = (view._replace(operand="kv") for view in (settings.k, settings.v))
        settings = dataclasses.replace(settings, k=k, v=v)
    kernel: Operation = fold_vmap(functools.partial(on_cuda, settings=settings), axes)
    on_platform = on_backend(backend, kernel, functools.partial(on_xla, settings=settings))
    tokens = settings.q.tokens(operands)

    def on_shard(operands: Operands, mesh_axes: MeshAxes) -> tuple[jax.Array, ...]:
        if (own := settings.q.tokens(operands)) < tokens:
            first = jax.lax.axis_index(mesh_axes["queries"]) * own
            operands = operands | {"q_shard": jnp.array([first, tokens], jnp.int32)}
        return on_platform(operands)

    message = "jax_mla's prefill has only first derivatives, in reverse mode."
    return refuse_derivatives(distribute(on_shard, axes, (settings, backend)), message)(operands)


def _axes(operands: Operands, settings: PrefillSettings, results_like: Sequence[str]) -> Axes:
    """Each result has the axes of one of the operands."""

    def of_keys(operand: str) -> str:
        is_shared = operand in operands and operands[operand].shape[2] == 1
        return "batch _ _ _" if is_shared else "batch _ heads _"

    axes = {
        **dict.fromkeys(("q", "qkv", "q_rope"), "batch queries heads _"),
        **dict.fromkeys(("k", "kv"), of_keys(settings.k.operand)),
        "k_rope": of_keys("k_rope"),
        "v": of_keys(settings.k.operand),
        "d_out": "batch queries heads _",
        **dict.fromkeys(("lse", "delta"), "batch queries heads"),
        **dict.fromkeys(("q_segments", "q_positions"), "batch queries"),
        **dict.fromkeys(("cu_q", "cu_kv", "kv_segments", "kv_positions"), "batch _"),
        "q_shard": "_",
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


def _attend_backward(
    settings: PrefillSettings, backend: Backend, residuals: Any, cotangents: Any
) -> tuple[Any]:
    operands, out, lse = residuals
    d_out, d_lse = cotangents[:2]
    gradients: dict[str, Any] = dict.fromkeys(operands)
    if _is_empty(operands, settings):
        return (gradients,)

    rows, d_sink = fold_cotangents(out, lse, d_out, d_lse, operands.get("sink"))
    gradients |= present(sink=d_sink)
    names = [name for name in ("q", "q_rope", "k", "k_rope", "v") if name in operands or "rope" not in name]
    inputs = {name: array for name, array in operands.items() if name != "sink"} | rows
    axes = _axes(operands, settings, [name.removesuffix("_rope") for name in names])
    parts = dict(zip(names, _run(cuda.backward, xla.backward, axes, inputs, settings, backend), strict=True))

    views = {"q": settings.q, "k": settings.k, "v": settings.v}
    for operand in sorted({view.operand for view in views.values()}):
        own = [
            sharded_like(parts.pop(n), operands[operand])
            for n, view in views.items()
            if view.operand == operand
        ]
        gradients[operand] = jnp.concatenate(own, -1)
    for name, part in parts.items():
        is_shared = operands[name].shape[2] < part.shape[2]
        gradients[name] = part.sum(axis=2, keepdims=True) if is_shared else part
    return ({name: x if x is None else sharded_like(x, operands[name]) for name, x in gradients.items()},)


_attend.defvjp(forward_rule(_attend), _attend_backward)
