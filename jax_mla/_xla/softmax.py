"""Online softmax, one block of keys at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_mla._transforms import vary_like


def accumulator_dtype(*arrays: jax.Array) -> Any:
    return jnp.result_type(jnp.float32, *(array.dtype for array in arrays))


def product(subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
    """An einsum that accumulates in at least f32, and does not round f32 operands down."""
    return jnp.einsum(
        subscripts, left, right, precision="highest", preferred_element_type=accumulator_dtype(left, right)
    )


def sink_factor(lse: jax.Array, sink: jax.Array) -> jax.Array:
    """The share of attention that is left beside a sink. Rows without keys have no output to scale."""
    return jax.nn.sigmoid(jnp.where(jnp.isinf(lse), 0, lse) - sink)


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
        empty = self.total == 0
        output = jnp.where(empty[..., None], 0, self.output / self.total[..., None])
        return output, self.largest + jnp.log(self.total)
