"""What the backward passes of dense and sparse attention share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jax_mla._transforms import Operands
from jax_mla._xla.softmax import sink_factor

SPARSE_DERIVATIVES_ERROR = "jax_mla's sparse attention has only first derivatives, in reverse mode."


def forward_rule(attend: Callable[..., tuple[jax.Array, ...]]) -> Callable[..., tuple[Any, Any]]:
    """Saves `(operands, out, lse)` for the backward pass, with the results named for `remat` policies."""

    def forward(operands: Operands, *static: Any) -> tuple[Any, Any]:
        results = tuple(checkpoint_name(result, "jax_mla") for result in attend(operands, *static))
        return results, (operands, *results[:2])

    return forward


def fold_cotangents(
    out: jax.Array, lse: jax.Array, d_out: jax.Array, d_lse: jax.Array, sink: jax.Array | None
) -> tuple[Operands, jax.Array | None]:
    """Returns the operands `d_out`, `lse` and `delta`, and the sink's gradient. Heads are `lse`'s last axis.

    With dP = d_out . v, a logit's gradient is P * (dP - delta). A sink scales d_out, and the share of
    attention that it takes depends on lse. So the back ends need to know of neither.
    """
    has_keys = ~jnp.isinf(lse)
    delta = jnp.where(has_keys, (d_out.astype(lse.dtype) * out.astype(lse.dtype)).sum(axis=-1), 0)
    d_sink = None
    if sink is not None:
        kept = sink_factor(lse, sink)
        d_sink = (delta * (kept - 1)).sum(axis=range(lse.ndim - 1))
        d_out, delta = (d_out * kept[..., None]).astype(d_out.dtype), delta * kept
    return {"d_out": d_out, "lse": lse, "delta": jnp.where(has_keys, delta - d_lse, 0)}, d_sink
