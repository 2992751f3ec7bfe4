"""Pooling groups of tokens into compressed entries, and the indexer that chooses among those."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

import jax_mla
from jax_mla.nnx._products import norm_of
from jax_mla.nnx._v4.config import DeepseekV4Config
from jax_mla.nnx._v4.key_lists import window_of


class Groups(NamedTuple):
    """The groups that some of a call's tokens complete, padded to a static number."""

    tokens: jax.Array
    """`[groups, span]`. Where each member is in the call. Those from earlier calls point at other tokens."""
    places: jax.Array
    """`[groups, span]`. Each member's place in its sequence. Negative for none."""

    @staticmethod
    def end_at(places: jax.Array, config: DeepseekV4Config) -> jax.Array:
        return (places >= 0) & ((places + 1) % config.compress_ratio == 0)

    @classmethod
    def completed_by(cls, places: jax.Array, most: int, config: DeepseekV4Config) -> "Groups":
        """`places [tokens]` count from 0 in each sequence, and are -1 for padding."""
        (last,) = jnp.nonzero(cls.end_at(places, config), size=most, fill_value=len(places))
        last_places = jnp.pad(places, (0, 1), constant_values=-1)[last]
        return cls(window_of(last, config.span), window_of(last_places, config.span))


class Compressor(nnx.Module):
    """Each column of an entry is a softmax-weighted mean over the group's members.

    Where groups overlap, a token has two series of values and gates: the first for the next group's entry,
    and the second for its own group's.
    """

    def __init__(self, config: DeepseekV4Config, dim: int, **options: Any):
        self.config, self.dim, self.series = config, dim, config.span // config.compress_ratio
        self.values, self.gates = (
            nnx.LinearGeneral(
                config.hidden_size,
                (self.series, dim),
                use_bias=False,
                preferred_element_type=jnp.float32,
                **options,
            )
            for _ in range(2)
        )
        self.position_bias = nnx.Param(jnp.zeros((config.compress_ratio, self.series * dim), jnp.float32))
        self.norm = nnx.RMSNorm(dim, epsilon=config.norm_epsilon, **options | {"dtype": jnp.float32})

    def project(self, x: jax.Array) -> jax.Array:
        """The tokens' values and gates side by side, f32 `[tokens, series, 2 * dim]`."""
        return jnp.concatenate([self.values(x), self.gates(x)], axis=-1)

    def entries(self, projected: jax.Array, members: jax.Array, positions: jax.Array) -> jax_mla.Projection:
        """Pools the rows `members [groups, span]`, and rotates each entry to its group's first position."""
        bias = self.position_bias[...].reshape(-1, self.series, self.dim)
        return jax_mla.Projection(
            jax_mla.Pooled(projected, members, bias),
            norm_of(self.norm),
            jax_mla.Rotation(*self.config.rope.cos_sin(positions)),
            dtype=self.values.dtype,
        )


class Indexer(nnx.Module):
    """Its keys come from a narrow compressor of its own."""

    def __init__(self, config: DeepseekV4Config, **options: Any):
        assert config.indexer
        self.config, self.sizes = config, config.indexer
        self.query = nnx.LinearGeneral(
            config.q_rank, (self.sizes.heads, self.sizes.dim), use_bias=False, **options
        )
        self.head_weights = nnx.Linear(config.hidden_size, self.sizes.heads, use_bias=False, **options)
        self.compressor = Compressor(config, self.sizes.dim, **options)

    def __call__(
        self, x: jax.Array, q_latent: jax.Array, positions: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The queries, and their heads' weights."""
        weights = self.head_weights(x).astype(jnp.float32) * (self.sizes.heads * self.sizes.dim) ** -0.5
        return self.config.rotate(self.query(q_latent), positions), weights
