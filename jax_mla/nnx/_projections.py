"""A layer's weights, and the steps that training and serving share."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jax_mla.nnx._config import MLAConfig
from jax_mla.nnx._indexer import Indexer, IndexerInputs
from jax_mla.nnx._sharding import Layout, MeshAxes, WeightAxes, annotate

UP_PROJECTIONS = ("q_nope", "q_rope", "k_up", "v_up")
WEIGHT_AXES: WeightAxes = {
    **{f"{name}.kernel": ("fsdp", "heads", None) for name in UP_PROJECTIONS},
    **{
        f"{name}.kernel": ("fsdp", None)
        for name in ("q_down", "kv_down", "indexer.key", "indexer.head_weights")
    },
    "indexer.query.kernel": ("fsdp", None, None),
    "output.kernel": ("heads", None, "fsdp"),
    "sinks": ("heads",),
}


class Places(NamedTuple):
    """Where tokens stand, for RoPE."""

    positions: jax.Array
    last: jax.Array | None
    """The last position of each token's sequence. Only LongRoPE needs it."""


class Latents(NamedTuple):
    """What tokens are before they have heads."""

    q: jax.Array
    kv: jax.Array
    k_rope: jax.Array


class Projections(nnx.Module):
    """The attributes' names and shapes are those of a saved `nnx.state`."""

    def __init__(
        self,
        config: MLAConfig,
        *,
        dtype: Any = jnp.bfloat16,
        param_dtype: Any = jnp.float32,
        implementation: Literal["cuda", "xla"] | None = None,
        mesh_axes: MeshAxes | None = None,
        rngs: nnx.Rngs,
    ):
        self.config, self.dtype, self.implementation = config, dtype, implementation
        options: Any = {"dtype": dtype, "param_dtype": param_dtype, "rngs": rngs}

        def down(rank: int) -> nnx.Linear:
            return nnx.Linear(config.hidden_size, rank, use_bias=config.bias, **options)

        # Each operand of the kernels has a matrix of its own, so that none is cut out of another.
        def up(rank: int, dim: int) -> nnx.LinearGeneral:
            return nnx.LinearGeneral(rank, (config.heads, dim), use_bias=False, **options)

        # In 16 bits, Flax's norms mix dtypes, which strict promotion refuses.
        def norm(dim: int) -> nnx.RMSNorm:
            return nnx.RMSNorm(dim, epsilon=config.norm_epsilon, **options | {"dtype": jnp.float32})

        self.q_down: Any = nnx.data(down(config.q_rank) if config.q_rank else None)
        self.q_norm: Any = nnx.data(norm(config.q_rank) if config.q_rank else None)
        self.q_nope = up(config.q_rank or config.hidden_size, config.nope_dim)
        self.q_rope = up(config.q_rank or config.hidden_size, config.rope_dim)
        self.kv_down = down(config.kv_rank + config.rope_dim)
        self.kv_norm = norm(config.kv_rank)
        self.k_up = up(config.kv_rank, config.nope_dim)
        self.v_up = up(config.kv_rank, config.value_dim)
        self.output = nnx.LinearGeneral(
            (config.heads, config.value_dim),
            config.hidden_size,
            axis=(-2, -1),
            use_bias=config.bias,
            **options,
        )
        has_indexer = config.indexer and not config.indexer.shared
        self.indexer = nnx.data(Indexer(config, **options) if has_indexer else None)
        self.sinks = nnx.data(nnx.Param(jnp.zeros(config.heads, jnp.float32)) if config.sinks else None)
        self.mesh_axes = mesh_axes.resolved() if mesh_axes else MeshAxes()
        if mesh_axes:
            annotate(self, WEIGHT_AXES, mesh_axes)

    @property
    def attn_sink(self) -> jax.Array | None:
        return None if self.sinks is None else self.sinks[...]

    def _rotate(self, x: jax.Array, places: Places) -> jax.Array:
        rope = self.config.rope(self.config.rope_interleaved)
        return rope.rotate(x, *places) if rope else x

    def compress(self, x: jax.Array, places: Places) -> tuple[Latents, IndexerInputs | None]:
        q = (self.q_norm(self.q_down(x)) if self.q_down else x).astype(self.dtype)
        kv, k_rope = jnp.split(self.kv_down(x), [self.config.kv_rank], axis=-1)
        kv = (self.kv_norm(kv) * self.config.latent_gain(self.config.kv_rank)).astype(self.dtype)
        for_indexer = self.indexer(x, q, *places) if self.indexer else None
        return Latents(q, kv, self._rotate(k_rope, places)), for_indexer

    def scaled(self, q_latent: jax.Array, places: Places) -> jax.Array:
        if not (scaling := self.config.query_scaling):
            return q_latent
        gain = scaling.at(places.positions)[..., None]
        return (q_latent.astype(gain.dtype) * gain).astype(self.dtype)

    def queries(self, q_latent: jax.Array, places: Places) -> tuple[jax.Array, jax.Array]:
        q_latent = self.scaled(q_latent, places)
        return self.q_nope(q_latent), self._rotate(self.q_rope(q_latent), places)

    def keys_and_values(
        self, kv_latent: jax.Array, k_rope: jax.Array
    ) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
        return (self.k_up(kv_latent), k_rope[..., None, :]), self.v_up(kv_latent)

    def absorbed_queries(self, q_latent: jax.Array, places: Places) -> tuple[jax.Array, jax.Array]:
        """Queries against latent rows: the keys' expansion moves to them, and the values' to the output."""
        nope, rope = self.queries(q_latent, places)
        return jnp.einsum("...hn,rhn->...hr", nope, self.k_up.kernel[...].astype(self.dtype)), rope

    def values_of(self, attended_latents: jax.Array) -> jax.Array:
        return jnp.einsum("...hr,rhv->...hv", attended_latents, self.v_up.kernel[...].astype(self.dtype))

    def joined(self, by_head: jax.Array, x: jax.Array, layout: Layout) -> jax.Array:
        """The layer's output, sharded as its input `x` is."""
        return self.output(by_head, out_sharding=layout.typed(jax.typeof(x).sharding.spec))
