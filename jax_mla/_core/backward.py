"""What the derivatives of dense and sparse attention share."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jax_mla._core.mesh import sharded_like
from jax_mla._core.operands import Operands, OperandsT, Operation, Results
from jax_mla._core.softmax import accumulator_dtype, sink_factor

SPARSE_DERIVATIVES_ERROR = "jax_mla's sparse attention has only first derivatives, in reverse mode."


def refuse_derivatives(operation: Operation[OperandsT], message: str) -> Operation[OperandsT]:
    def refuse(*_: Any) -> NoReturn:
        raise NotImplementedError(message)

    guarded = jax.custom_jvp(operation)
    guarded.defjvp(refuse)
    return guarded


def forward_rule(attend: Callable[..., Results]) -> Callable[..., tuple[Any, Any]]:
    """Saves `(operands, out, lse)` for the backward pass, with the results named for `remat` policies."""

    def forward(operands: Operands, *static: Any) -> tuple[Any, Any]:
        results = tuple(checkpoint_name(result, "jax_mla") for result in attend(operands, *static))
        return results, (operands, *results[:2])

    return forward


def gradients_of(operands: OperandsT, **gradients: jax.Array | None) -> tuple[OperandsT]:
    """What a backward rule returns: these gradients, sharded like their operands, and none for the rest."""
    arrays = operands.arrays()
    given = {name: sharded_like(x, arrays[name]) for name, x in gradients.items() if x is not None}
    return (operands.replace(**dict.fromkeys(arrays) | given),)


class Cotangents(NamedTuple):
    """With dP = d_out . v, a logit's gradient is P * (dP - delta)."""

    d_out: jax.Array
    delta: jax.Array
    d_sink: jax.Array | None


def fold_cotangents(
    out: jax.Array, lse: jax.Array, d_out: jax.Array, d_lse: jax.Array, sink: jax.Array | None
) -> Cotangents:
    """Heads are `lse`'s last axis.

    A sink scales d_out, and the share of attention that it takes depends on lse. Both go into the result,
    like `d_lse`, so the back ends need to know of neither.
    """
    has_keys = ~jnp.isinf(lse)
    delta = jnp.where(has_keys, (d_out.astype(lse.dtype) * out.astype(lse.dtype)).sum(axis=-1), 0)
    d_sink = None
    if sink is not None:
        kept = sink_factor(lse, sink)
        d_sink = (delta * (kept - 1)).sum(axis=range(lse.ndim - 1))
        wide = accumulator_dtype(d_out)
        d_out, delta = (d_out.astype(wide) * kept.astype(wide)[..., None]).astype(d_out.dtype), delta * kept
    return Cotangents(d_out, jnp.where(has_keys, delta - d_lse, 0), d_sink)


def log2_sum_exp(lse: jax.Array) -> jax.Array:
    """`lse` in base 2, from which the kernels recompute the softmax's weights.

    Past 2**24, its rounding errors exceed 1, and a weight could overflow. There it is raised by more than
    they can add up to.
    """
    value = lse * math.log2(math.e)
    is_coarse = jnp.isfinite(value) & (jnp.abs(value) > 2**24)
    return value + jnp.where(is_coarse, jnp.abs(value) * 2**-21, 0)
