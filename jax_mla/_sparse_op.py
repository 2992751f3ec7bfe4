"""Sparse prefill as one differentiable operation: decode's kernels forward, gathered products backward."""

import functools
from typing import Any

import jax

from jax_mla._backend import Backend, choose_backend
from jax_mla._backward import fold_cotangents, forward_rule
from jax_mla._gathered_op import multiply
from jax_mla._latent_op import attend
from jax_mla._settings import DecodeSettings, Product
from jax_mla._transforms import Operands, sharded_like, vary_together


def as_decode(operands: Operands) -> Operands:
    """Each query is a request with one token, and each row a page."""
    requests = {name: x if name in ("sink", "lengths") else x[:, None] for name, x in operands.items()}
    return {"cache": requests.pop("rows")[:, None], **requests}


@functools.partial(jax.jit, static_argnums=(1, 2))
def sparse_prefill(operands: Operands, settings: DecodeSettings, backend: Backend) -> tuple[jax.Array, ...]:
    """Returns `(out, lse, max_logits)`."""
    return _attend(vary_together(operands), settings, backend)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _attend(operands: Operands, settings: DecodeSettings, backend: Backend) -> tuple[jax.Array, ...]:
    out, *statistics = attend(as_decode(operands), settings, backend)
    return out[:, 0], *(x[..., 0] for x in statistics)


def _attend_backward(
    settings: DecodeSettings, backend: Backend, residuals: Any, cotangents: Any
) -> tuple[Any]:
    operands, out, lse = residuals
    # The forward kernels serve more GPUs than these.
    backend = choose_backend(None if backend == "by_platform" else backend, lambda: None)
    per_head, d_sink = fold_cotangents(out, lse, cotangents[0], cotangents[1], operands.get("sink"))
    inputs = {name: array for name, array in operands.items() if name != "sink"} | per_head
    names = [name for name in ("q", "q_rope", "rows") if name in operands]
    gradients: dict[str, Any] = dict.fromkeys(operands)
    gradients |= zip(
        names, multiply(inputs, Product.ATTENTION_GRADIENTS, settings.scale, backend), strict=True
    )
    if d_sink is not None:
        gradients["sink"] = sharded_like(d_sink, operands["sink"])
    return (gradients,)


_attend.defvjp(forward_rule(_attend), _attend_backward)
