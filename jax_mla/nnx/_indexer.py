"""The projections of the indexer, which chooses each query's keys."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jax_mla.nnx._config import MLAConfig


class Indexer(nnx.Module):
    def __init__(self, config: MLAConfig, **options: Any):
        assert config.indexer and config.q_rank
        self.config, self.sizes = config, config.indexer
        self.query = nnx.LinearGeneral(
            config.q_rank, (self.sizes.heads, self.sizes.dim), use_bias=False, **options
        )
        self.key = nnx.Linear(config.hidden_size, self.sizes.dim, use_bias=False, **options)
        self.key_norm = nnx.LayerNorm(self.sizes.dim, epsilon=config.norm_epsilon, **options)
        self.head_weights = nnx.Linear(config.hidden_size, self.sizes.heads, use_bias=False, **options)

    def __call__(
        self, x: jax.Array, q_latent: jax.Array, positions: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns `q`, `k` and `weights`. The indexer learns from its own loss, and teaches nothing else."""
        x, q_latent = jax.lax.stop_gradient((x, q_latent))

        def rotate(vectors: jax.Array) -> jax.Array:
            rope, rest = jnp.split(vectors, [self.config.rope_dim], axis=-1)
            return jnp.concatenate(
                [self.config.rotate(rope, positions, self.sizes.rope_interleaved), rest], axis=-1
            )

        weights = self.head_weights(x).astype(jnp.float32) * (self.sizes.heads * self.sizes.dim) ** -0.5
        return rotate(self.query(q_latent)), rotate(self.key_norm(self.key(x))), weights


def divergence(probabilities: jax.Array, scores: jax.Array) -> jax.Array:
    """For each query, the KL divergence of the softmax of `scores` from `probabilities`, once normalised."""
    target = probabilities / probabilities.sum(axis=-1, keepdims=True)
    counts = scores != -jnp.inf
    predicted = jnp.where(counts, jax.nn.log_softmax(scores, where=counts), 0)
    return (jax.scipy.special.xlogy(target, target) - target * predicted).sum(axis=-1)
