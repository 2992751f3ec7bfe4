"""The projections of the indexer, which chooses each query's keys."""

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

        q, k = self.query(q_latent), self.key_norm(self.key(x))
        weights = self.head_weights(x).astype(jnp.float32) * (self.sizes.heads * self.sizes.dim) ** -0.5
        q, k = (self.rotate(vectors, positions, last) for vectors in (q, k.astype(q.dtype)))
        return IndexerInputs(q, k, weights)

    def rotate(self, vectors: jax.Array, positions: jax.Array, last: jax.Array | None) -> jax.Array:
        if not (rope := self.config.rope(self.sizes.rope_interleaved)):
            return vectors
        leading, rest = jnp.split(vectors, [rope.dim], axis=-1)
        return jnp.concatenate([rope.rotate(leading, positions, last), rest], axis=-1)
