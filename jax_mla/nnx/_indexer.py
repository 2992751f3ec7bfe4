"""The projections of the indexer, which chooses each query's keys, and its loss."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jax_mla.nnx._config import MLAConfig


class IndexerInputs(NamedTuple):
    q: jax.Array
    k: jax.Array
    weights: jax.Array


class Indexer(nnx.Module):
    def __init__(self, config: MLAConfig, **options: Any):
        assert config.indexer and config.q_rank
        self.config, self.sizes = config, config.indexer
        self.query = nnx.LinearGeneral(
            config.q_rank, (self.sizes.heads, self.sizes.dim), use_bias=False, **options
        )
        self.key = nnx.Linear(config.hidden_size, self.sizes.dim, use_bias=False, **options)
        in_f32: Any = options | {"dtype": jnp.float32}
        self.key_norm = nnx.LayerNorm(self.sizes.dim, epsilon=config.norm_epsilon, **in_f32)
        self.head_weights = nnx.Linear(config.hidden_size, self.sizes.heads, use_bias=False, **options)

    def __call__(
        self, x: jax.Array, q_latent: jax.Array, positions: jax.Array, last: jax.Array | None
    ) -> IndexerInputs:
        """The indexer learns from its own loss, and teaches nothing else."""
        x, q_latent = jax.lax.stop_gradient((x, q_latent))

        def rotate(vectors: jax.Array) -> jax.Array:
            if not (rope := self.config.rope(self.sizes.rope_interleaved)):
                return vectors
            leading, rest = jnp.split(vectors, [rope.dim], axis=-1)
            return jnp.concatenate([rope.rotate(leading, positions, last), rest], axis=-1)

        q, k = self.query(q_latent), self.key_norm(self.key(x))
        weights = self.head_weights(x).astype(jnp.float32) * (self.sizes.heads * self.sizes.dim) ** -0.5
        return IndexerInputs(rotate(q), rotate(k.astype(q.dtype)), weights)


def divergence(probabilities: jax.Array, scores: jax.Array) -> jax.Array:
    """For each query, the KL divergence of the softmax of `scores` from `probabilities`, once normalised.

    A query without keys, whose scores are all `-inf`, has 0.
    """
    total = probabilities.sum(axis=-1, keepdims=True)
    target = probabilities / jnp.where(total == 0, 1, total)
    counts = scores != -jnp.inf
    logits = jnp.where(counts, scores, jnp.finfo(scores.dtype).min / 2)
    predicted = jnp.where(counts, jax.nn.log_softmax(logits), 0)
    return (jax.scipy.special.xlogy(target, target) - target * predicted).sum(axis=-1)
