"""The operands and static settings of the indexer's loss."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_mla._core import checks
from jax_mla._core.backend import Backend, Implementation
from jax_mla._core.masks import MAX_TOKENS
from jax_mla._core.operands import Operands, operand

PER_QUERY = "batch q_len"
PER_CHOICE = "batch q_len topk"
LEARNED = ("index_q", "index_k", "weights")
"""The operands that have gradients."""


class LossSettings(NamedTuple):
    scale: float
    head_axes: tuple[str, ...]
    """The axes of the caller's `shard_map` that divide the attention's heads."""
    deterministic: bool
    backend: Backend
    implementation: Implementation | None
    """For the gathered products, whose kernels have limits of their own."""


class Keys(Operands):
    """Which keys each query has."""

    starts: jax.Array = operand(jnp.int32, PER_QUERY)
    ends: jax.Array = operand(jnp.int32, PER_QUERY)
    """`0 <= start <= end <= kv_len`."""
    indices: jax.Array | None = operand(jnp.int32, PER_CHOICE, default=None)
    """Each lies in that interval, or is -1. Without them, a query has the whole interval."""


class Attention(Keys):
    q: jax.Array = operand(jnp.floating, "batch q_len heads dim")
    q_rope: jax.Array | None = operand(jnp.floating, "batch q_len heads dim", default=None)
    k: jax.Array = operand(jnp.floating, "batch kv_len kv_heads dim")
    k_rope: jax.Array | None = operand(jnp.floating, "batch kv_len rope_heads dim", default=None)
    lse: jax.Array = operand(jnp.float32, "batch q_len heads")

    def check_sizes(self) -> None:
        checks.expect_few_enough_queries(self.q)
        checks.expect_at_most("batch * kv_len", len(self.k) * self.k.shape[1], MAX_TOKENS)


class ScoredAttention(Attention):
    scores: jax.Array = operand(jnp.float32, PER_CHOICE)


class Indexer(Keys):
    index_q: jax.Array = operand(jnp.floating, "batch q_len index_heads dim")
    index_k: jax.Array = operand(jnp.floating, "batch kv_len dim")
    weights: jax.Array = operand(jnp.float32, "batch q_len index_heads")
    d_losses: jax.Array | None = operand(jnp.float32, PER_QUERY, default=None)
    """Given in the backward pass."""
    d_scores: jax.Array | None = operand(jnp.float32, PER_CHOICE, default=None)
    """The gradient of each query's own loss."""

    def check_sizes(self) -> None:
        checks.expect_few_enough_queries(self.index_q)


class AttentionAndIndexer(Indexer, Attention):
    def check_sizes(self) -> None:
        Attention.check_sizes(self)
        Indexer.check_sizes(self)
