"""Dense prefill as one differentiable operation."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jax_mla._core.axes import Axes, Trade
from jax_mla._core.backend import Backend, on_backend, require_platform
from jax_mla._core.backward import fold_cotangents, forward_rule, gradients_of, refuse_derivatives
from jax_mla._core.layout import MeshAxes
from jax_mla._core.mesh import vary_together
from jax_mla._core.operands import Results
from jax_mla._core.sharding import distribute
from jax_mla._core.vmap import fold_vmap
from jax_mla._prefill import cuda, xla
from jax_mla._prefill.call import (
    KEY_AXES,
    QUERY_AXES,
    STATISTIC_AXES,
    BackwardOperands,
    PrefillOperands,
    PrefillSettings,
)

_Operands = TypeVar("_Operands", bound=PrefillOperands)


@functools.partial(jax.jit, static_argnums=(1, 2))
def prefill(operands: PrefillOperands, settings: PrefillSettings, backend: Backend) -> Results:
    """Returns `out`, and then the statistics that the settings name."""
    return _attend(
        vary_together(operands.replace(q=require_platform(backend, operands.q))), settings, backend
    )


def _axes(operands: PrefillOperands, results: Mapping[str, tuple[str, int]]) -> Axes:
    """`results` gives each result's axes, and its bytes for each token and head.

    A device with part of the queries needs all keys. Where that moves more bytes, it trades its part of the
    sequence for a part of the heads instead, and then holds no more than its share of anything.
    """
    heads_of = {"kv_heads": operands.k, "rope_heads": operands.k_rope}
    renamed = {axis: "heads" for axis, x in heads_of.items() if x is not None and x.shape[2] > 1}
    if operands.mask is not None and len(operands.mask) == len(operands.q):
        renamed["mask_batch"] = "batch"
    result_bytes = tuple(
        math.prod((operands.k if axes == KEY_AXES else operands.q).shape[:3]) * size
        for axes, size in results.values()
    )
    return Axes.of(
        operands,
        [axes for axes, _ in results.values()],
        "batch q_len kv_len heads",
        renamed,
        summed=frozenset({"q_len", "heads"}),
        gathered=frozenset({"kv_len"}),
        trade=Trade("q_len", "heads", result_bytes),
    )


def _run(
    kernel: Callable[..., Results],
    portable: Callable[..., Results],
    results: Mapping[str, tuple[str, int]],
    operands: _Operands,
    settings: PrefillSettings,
    backend: Backend,
) -> dict[str, jax.Array]:
    axes, q_len = _axes(operands, results), operands.q_len
    on_cuda, on_xla = (functools.partial(run, settings=settings) for run in (kernel, portable))
    on_platform = on_backend(backend, fold_vmap(on_cuda, axes), on_xla)

    def on_shard(operands: _Operands, mesh_axes: MeshAxes) -> Results:
        if operands.q_len < q_len:
            first = jax.lax.axis_index(mesh_axes["q_len"]) * operands.q_len
            operands = operands.replace(query_shard=jnp.array([first, q_len], jnp.int32))
        return on_platform(operands)

    message = "jax_mla's prefill has only first derivatives, in reverse mode."
    operation = refuse_derivatives(distribute(on_shard, axes, (settings, backend)), message)
    return dict(zip(results, operation(operands), strict=True))


def _is_empty(operands: PrefillOperands) -> bool:
    return 0 in (operands.sequences_in_a_row, *operands.q.shape[:3], operands.kv_len)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _attend(operands: PrefillOperands, settings: PrefillSettings, backend: Backend) -> Results:
    q = operands.q
    if _is_empty(operands):
        out = jnp.zeros_like(q, operands.out_dtype, shape=(*q.shape[:3], settings.v.width))
        return out, *(jnp.full_like(q[..., 0], -jnp.inf, jnp.float32) for _ in settings.statistics)
    results = {"out": (QUERY_AXES, settings.v.width * operands.out_dtype.itemsize)}
    results |= dict.fromkeys(settings.statistics, (STATISTIC_AXES, 4))
    return tuple(_run(cuda.forward, xla.forward, results, operands, settings, backend).values())


def _attend_backward(settings: PrefillSettings, backend: Backend, residuals: Any, cotangents: Any) -> Any:
    operands, out, lse = residuals
    if operands.is_fp8:
        raise NotImplementedError("jax_mla's prefill has no gradients with FP8 inputs. Train in bfloat16.")
    if _is_empty(operands):
        return gradients_of(operands)
    d_out, delta, d_sink = fold_cotangents(out, lse, cotangents[0], cotangents[1], operands.sink)
    inputs = BackwardOperands(**operands.replace(sink=None).arrays(), d_out=d_out, lse=lse, delta=delta)

    widths = {
        "q": settings.q.width,
        "q_rope": settings.dim - settings.q.width,
        "k": settings.k.width,
        "k_rope": settings.dim - settings.k.width,
        "v": settings.v.width,
    }
    results = {
        name: (QUERY_AXES if name.startswith("q") else KEY_AXES, width * out.dtype.itemsize)
        for name, width in widths.items()
        if width
    }
    gradients = _run(cuda.backward, xla.backward, results, inputs, settings, backend)
    for name, (first, width) in {"q": settings.q, "k": settings.k, "v": settings.v}.items():
        # A packed array is several operands. XLA fuses the sum of their padded gradients into one pass.
        after = getattr(operands, name).shape[-1] - first - width
        if first or after:
            gradients[name] = jnp.pad(gradients[name], [(0, 0)] * 3 + [(first, after)])
    if operands.k_rope is not None and operands.k_rope.shape[2] < operands.k.shape[2]:
        gradients["k_rope"] = gradients["k_rope"].sum(axis=2, keepdims=True)
    return gradients_of(operands, **gradients, sink=d_sink)


_attend.defvjp(forward_rule(_attend), _attend_backward)
