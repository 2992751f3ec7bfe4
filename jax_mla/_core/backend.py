"""Chooses between the kernels and the portable path."""

import functools
import inspect
import os
import warnings
from collections.abc import Callable
from typing import Any, Literal, get_args

import jax
from jax.custom_batching import custom_vmap
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_mla._core import extension
from jax_mla._core.mesh import may_be_sharded, vary_like, vary_together
from jax_mla._core.operands import OperandsT, Operation
from jax_mla._core.vmap import mapped_names, vmap_over

Implementation = Literal["cuda", "xla"]
Backend = Literal["cuda", "xla", "by_platform"]

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def choose_backend(
    implementation: Implementation | None,
    why_unsupported: Callable[[], str | None],
    needs_hopper: bool = False,
) -> Backend:
    """`why_unsupported` gives the reason, if any, why the kernels cannot take this call's arguments."""
    if implementation not in (None, *get_args(Implementation)):
        raise ValueError(f"implementation is {implementation!r}; expected 'cuda', 'xla' or None.")
    if implementation == "xla":
        return "xla"
    reason = (
        why_unsupported()
        or extension.why_unavailable()
        or (extension.why_not_hopper() if needs_hopper else None)
    )
    if reason is None:
        return implementation or "by_platform"
    if implementation == "cuda":
        raise ValueError(f"implementation='cuda' is not possible: {reason}. Use implementation='xla'.")
    if extension.nvidia_devices():
        _warn_once(reason)
    return "xla"


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"jax_mla is using its slower portable path: {reason}. Pass implementation='xla' to silence this.",
        stacklevel=1
        + next(i for i, frame in enumerate(inspect.stack(0)) if not frame.filename.startswith(_PACKAGE)),
    )


def on_backend(
    backend: Backend, cuda: Operation[OperandsT], xla: Operation[OperandsT]
) -> Operation[OperandsT]:
    if backend == "by_platform":
        return lambda operands: jax.lax.platform_dependent(operands, cuda=cuda, default=xla)
    return cuda if backend == "cuda" else xla


def with_kernel_where_possible(
    supported: bool,
    cuda: Callable[[OperandsT], jax.Array],
    xla: Callable[[OperandsT], jax.Array],
    operands: OperandsT,
) -> jax.Array:
    """For an operation whose kernel only saves time. XLA's version knows how to be mapped and partitioned."""
    if not supported or may_be_sharded(operands) or extension.why_unavailable():
        return xla(operands)

    @custom_vmap
    def choose(operands: OperandsT) -> jax.Array:
        return jax.lax.platform_dependent(operands, cuda=lambda x: vary_like(cuda(x), x), default=xla)

    @choose.def_vmap
    def _(size: int, in_batched: list[OperandsT], operands: OperandsT) -> tuple[jax.Array, bool]:
        return vmap_over(xla, mapped_names(in_batched[0]))(operands), True

    return choose(vary_together(operands))


def require_platform(backend: Backend, array: jax.Array) -> jax.Array:
    """Returns `array`. If the kernels were demanded, compiling it for anything but CUDA raises."""
    return _only_on_cuda.bind(array) if backend == "cuda" else array


def _refuse_platform(context: Any, _: Any) -> Any:
    platforms = ", ".join(context.platforms or context.module_context.platforms)
    raise ValueError(
        f"implementation='cuda' is not possible: this call runs on {platforms}, not on an NVIDIA GPU. "
        "Use implementation=None or 'xla'."
    )


def _run_eagerly(array: jax.Array) -> jax.Array:
    with jax.disable_jit(False):
        return jax.jit(_only_on_cuda.bind)(array)


# The platform is known only at lowering, where XLA would merely report a missing handler.
_only_on_cuda = Primitive("jax_mla_only_on_cuda")
_only_on_cuda.def_impl(_run_eagerly)
_only_on_cuda.def_abstract_eval(lambda array: array)
mlir.register_lowering(_only_on_cuda, _refuse_platform)
mlir.register_lowering(_only_on_cuda, lambda _, array: [array], platform="cuda")
batching.defvectorized(_only_on_cuda)
ad.deflinear2(_only_on_cuda, lambda cotangent, _: [cotangent])
