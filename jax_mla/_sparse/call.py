"""The operands of sparse prefill, and of the products of each query's heads with the rows that it picks."""

from typing import ClassVar

import jax
import jax.numpy as jnp

from jax_mla._core import checks
from jax_mla._core.operands import Operands, operand

_PER_HEAD = "tokens heads"
_PER_KEY = "tokens topk"


class GatheredOperands(Operands):
    q: jax.Array = operand(jnp.floating, "tokens heads dim")
    """The whole query, or its nope part."""
    q_rope: jax.Array | None = operand(jnp.floating, "tokens heads rope_dim", default=None)
    rows: jax.Array = operand(jnp.floating, "kv_len dim")
    indices: jax.Array = operand(jnp.int32, _PER_KEY)
    """One outside the rows is skipped."""
    topk_length: jax.Array | None = operand(jnp.int32, "tokens", default=None)
    """How many leading indices count."""

    def check_sizes(self) -> None:
        checks.expect_few_enough_queries(self.q)
        checks.expect_at_most("topk", self.indices.shape[1], checks.MAX_TOPK)
        checks.expect_at_most("kv_len", len(self.rows), checks.INT32_MAX)


class AttentionOperands(GatheredOperands):
    sink: jax.Array | None = operand(jnp.float32, "heads", default=None)


class Product(GatheredOperands):
    """A subclass says what to make of the products. Its name is also that of the kernel's variant."""

    name: ClassVar[str]
    is_backward: ClassVar[bool]
    """Then it gives the gradients of `q`, any `q_rope` and `rows`. Otherwise one f32 `[tokens, topk]`."""


class Probabilities(Product):
    name, is_backward = "probabilities", False

    lse: jax.Array = operand(jnp.float32, _PER_HEAD)


class AttentionGradients(Product):
    name, is_backward = "attention_gradients", True

    d_out: jax.Array = operand(jnp.floating, "tokens heads dim_v")
    lse: jax.Array = operand(jnp.float32, _PER_HEAD)
    delta: jax.Array = operand(jnp.float32, _PER_HEAD)
    """What the gradient of each weight is measured against; see `Cotangents`."""


class IndexScores(Product):
    name, is_backward = "index_scores", False

    weights: jax.Array = operand(jnp.float32, _PER_HEAD)


class IndexGradients(Product):
    """The gradient of `q` leaves out the heads' weights."""

    name, is_backward = "index_gradients", True

    weighted_q: jax.Array = operand(jnp.floating, "tokens heads dim")
    d_scores: jax.Array = operand(jnp.float32, _PER_KEY)
