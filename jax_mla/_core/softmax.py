"""Online softmax, one block of keys at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_mla._core.mesh import vary_like


def common_dtype(*arrays_or_dtypes: Any) -> Any:
    """The dtype that holds them all, even where the caller has turned implicit promotion off."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*arrays_or_dtypes)


def accumulator_dtype(*arrays_or_dtypes: Any) -> Any:
    return common_dtype(jnp.float32, *arrays_or_dtypes)


def product(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    """An einsum that accumulates in at least f32, and does not round f32 operands down."""
    dtype = common_dtype(left, right)
    return jnp.einsum(
        subscripts,
        left.astype(dtype),
        right.astype(dtype),
        precision="highest",
        preferred_element_type=accumulator_dtype(dtype),
    )


def sink_factor(lse: jax.Array, sink: jax.Array) -> jax.Array:
    """The share of attention that is left beside a sink, which has `lse`'s last axes.

    Rows without keys have no output to scale.
    """
    sink = jax.lax.broadcast_to_rank(sink.astype(lse.dtype), lse.ndim)
    return jax.nn.sigmoid(jnp.where(jnp.isinf(lse), 0, lse) - sink)


def softmax_weights(logits: jax.Array, lse: jax.Array) -> jax.Array:
    """`exp(logits - lse)` along the last axis. Rounding can leave a huge logit above its `lse`."""
    return jnp.exp(jnp.minimum(logits - lse.astype(logits.dtype)[..., None], 0))


class OnlineSoftmax(NamedTuple):
    largest: jax.Array
    total: jax.Array
    output: jax.Array

    @classmethod
    def start(cls, rows: tuple[int, ...], dim_v: int, dtype: Any, like: jax.Array) -> "OnlineSoftmax":
        # A finite start keeps fully masked blocks from giving NaN.
        largest = jnp.full(rows, jnp.finfo(dtype).min, dtype)
        state = (largest, jnp.zeros(rows, dtype), jnp.zeros((*rows, dim_v), dtype))
        return cls(*(vary_like(array, like) for array in state))

    def add(self, logits: jax.Array, weigh_values: Callable[[jax.Array], jax.Array]) -> "OnlineSoftmax":
        """Takes in `logits [*rows, keys]`, which are `-inf` where masked."""
        largest = jnp.maximum(self.largest, logits.max(axis=-1))
        weights = jnp.exp(logits - largest[..., None])
        rescale = jnp.exp(self.largest - largest)
        total = self.total * rescale + weights.sum(axis=-1)
        return OnlineSoftmax(largest, total, self.output * rescale[..., None] + weigh_values(weights))

    def finish(self) -> tuple[jax.Array, jax.Array]:
        """Returns the output and `lse`: zeros and `-inf` for a row without keys."""
        empty = self.total[..., None] == 0
        output = jnp.where(empty, 0, self.output / jnp.where(empty, 1, self.total[..., None]))
        return output, self.largest + jnp.log(self.total)
