"""A layer's sizes, and what else decides its results."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jax_mla.nnx._config_file import read_config, rope_parameters
from jax_mla.nnx._families import SIZE_KEYS, family_of, reuses_indices
from jax_mla.nnx._rope import LongRope, Rope, Yarn


@dataclasses.dataclass(frozen=True)
class IndexerConfig:
    heads: int = 64
    dim: int = 128
    topk: int = 2048
    rope_interleaved: bool = False
    shared: bool = False
    """The layer has no indexer of its own, and is given the `indices` of an earlier layer."""


@dataclasses.dataclass(frozen=True)
class QueryScaling:
    """Multiplies a query by `1 + beta * log(1 + position // period)`, as Llama 4 and Mistral 4 do."""

    beta: float
    period: int

    def at(self, positions: jax.Array) -> jax.Array:
        return 1 + self.beta * jnp.log1p((positions.clip(0) // self.period).astype(jnp.float32))


@dataclasses.dataclass(frozen=True)
class MLAConfig:
    """The defaults are DeepSeek V3's sizes."""

    hidden_size: int = 7168
    heads: int = 128
    q_rank: int | None = 1536
    """None projects the queries directly."""
    kv_rank: int = 512
    nope_dim: int = 128
    rope_dim: int = 64
    value_dim: int = 128
    bias: bool = False
    norm_epsilon: float = 1e-6
    rope_theta: float | None = 10000
    """None leaves the `rope_dim` columns unrotated."""
    rope_interleaved: bool = True
    """Whether neighbouring columns rotate together, or the two halves."""
    yarn: Yarn | None = None
    indexer: IndexerConfig | None = None
    long_rope: LongRope | None = None
    query_scaling: QueryScaling | None = None
    scaled_latents: bool = False
    """Multiplies each normalised latent by `sqrt(hidden_size / rank)`."""
    window: int | None = None
    """A query sees this many keys, its own included."""
    sinks: bool = False
    """Each head learns a logit that takes part in the softmax and has no value."""

    def __post_init__(self) -> None:
        if self.yarn and self.long_rope:
            raise ValueError("Both yarn and long_rope are given; expected at most one.")
        self.rope()  # It checks its own sizes.
        if self.indexer and (self.q_rank is None or self.indexer.dim < self.rope_dim):
            raise ValueError("An indexer needs a q_rank, and a dim of at least rope_dim.")
        if self.window is not None and (self.window < 1 or self.indexer):
            raise ValueError(f"window is {self.window}; expected at least 1, or None with an indexer.")

    @classmethod
    def from_hugging_face(cls, config: Any, layer: int | None = None) -> "MLAConfig":
        """From `config.json`, its folder, its contents, or a `transformers` config.

        `layer`, a layer's number, is needed only for a model whose layers differ.
        """
        config = read_config(config)
        family = family_of(config)
        config = family.complete(config)
        fields = {field: config[key] for field, key in SIZE_KEYS.items()}
        fields["value_dim"] = fields["value_dim"] or fields["hidden_size"] // fields["heads"]
        if config.get("index_topk"):
            fields["indexer"] = IndexerConfig(
                config["index_n_heads"],
                config["index_head_dim"],
                config["index_topk"],
                config.get("indexer_rope_interleave", False),
                shared=family.shares_indices and reuses_indices(config, layer),
            )
        parameters = rope_parameters(config)
        if beta := parameters.get("llama_4_scaling_beta"):
            fields["query_scaling"] = QueryScaling(beta, parameters["original_max_position_embeddings"])
        rope = Rope.from_hugging_face(fields["rope_dim"], parameters)
        if rope.scaling and family.rotates:
            fields["yarn" if isinstance(rope.scaling, Yarn) else "long_rope"] = rope.scaling
        return cls(
            **fields,
            bias=bool(config.get("attention_bias")),
            rope_theta=rope.theta if family.rotates else None,
            rope_interleaved=bool(config.get("rope_interleave", True)),
            scaled_latents=family.scaled_latents,
        )

    def rope(self, interleaved: bool = True) -> Rope | None:
        if self.rope_theta is None:
            return None
        return Rope(self.rope_dim, self.rope_theta, interleaved, self.yarn or self.long_rope)

    def latent_gain(self, rank: int | None) -> float:
        return (self.hidden_size / rank) ** 0.5 if self.scaled_latents and rank else 1

    @property
    def softmax_scale(self) -> float:
        """It includes the gain on the queries' latent."""
        rope_gain = rope.logit_gain if (rope := self.rope()) else 1
        return (self.nope_dim + self.rope_dim) ** -0.5 * rope_gain * self.latent_gain(self.q_rank)
