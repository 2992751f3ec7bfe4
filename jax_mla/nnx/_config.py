"""A layer's sizes and its rotary embedding."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Yarn:
    """YaRN (Peng et al., 2023): stretches the slow rotations by `factor`. Fields are as in `config.json`."""

    factor: float
    original_max_position_embeddings: int
    beta_fast: float = 32
    beta_slow: float = 1
    mscale: float = 0
    mscale_all_dim: float = 0
    attention_factor: float | None = None
    truncate: bool = True

    def _gain(self, weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(self.factor, 1))

    @property
    def logit_gain(self) -> float:
        return self._gain(self.mscale_all_dim) ** 2

    @property
    def rotation_gain(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self._gain(self.mscale) / self._gain(self.mscale_all_dim)
        return self._gain(1)

    def stretch(self, pairs: int, theta: float) -> np.ndarray:
        """The factor on each pair's frequency."""
        # Where in the pairs the original context holds that many turns.
        fast, slow = (
            pairs * math.log(self.original_max_position_embeddings / (2 * math.pi * turns), theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            fast, slow = math.floor(fast), math.ceil(slow)
        fast, slow = max(fast, 0), min(slow, 2 * pairs - 1)
        return np.interp(np.arange(pairs), [fast, max(slow, fast + 1e-3)], [1, 1 / self.factor])


@dataclasses.dataclass(frozen=True)
class IndexerConfig:
    heads: int = 64
    dim: int = 128
    topk: int = 2048
    rope_interleaved: bool = False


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
    rope_theta: float = 10000
    rope_interleaved: bool = True
    """Whether neighbouring columns rotate together, or the two halves."""
    yarn: Yarn | None = None
    indexer: IndexerConfig | None = None

    def __post_init__(self) -> None:
        if self.rope_dim % 2:
            raise ValueError(f"rope_dim is {self.rope_dim}; expected an even number.")
        if self.indexer and (self.q_rank is None or self.indexer.dim < self.rope_dim):
            raise ValueError("An indexer needs a q_rank, and a dim of at least rope_dim.")

    @classmethod
    def from_hugging_face(cls, config: Mapping[str, Any]) -> "MLAConfig":
        """From the contents of a model's `config.json`."""
        names = {
            "hidden_size": "hidden_size",
            "heads": "num_attention_heads",
            "q_rank": "q_lora_rank",
            "kv_rank": "kv_lora_rank",
            "nope_dim": "qk_nope_head_dim",
            "rope_dim": "qk_rope_head_dim",
            "value_dim": "v_head_dim",
        }
        if missing := [name for name in names.values() if name not in config]:
            raise ValueError(f"The config has no {', '.join(missing)}; expected that of a model with MLA.")
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        kind = rope.get("rope_type", rope.get("type", "default"))
        if kind not in ("default", "yarn"):
            raise ValueError(f"The config's rope type is {kind!r}; expected 'default' or 'yarn'.")
        yarn = {f.name: rope[f.name] for f in dataclasses.fields(Yarn) if rope.get(f.name) is not None}
        indexer = None
        if config.get("index_topk"):
            sizes = config["index_n_heads"], config["index_head_dim"], config["index_topk"]
            indexer = IndexerConfig(*sizes, config.get("indexer_rope_interleave", False))
        return cls(
            **{field: config[name] for field, name in names.items()},
            bias=config.get("attention_bias", False),
            rope_theta=rope.get("rope_theta", config.get("rope_theta", 10000)),
            rope_interleaved=config.get("rope_interleave", True),
            yarn=Yarn(**yarn) if kind == "yarn" else None,
            indexer=indexer,
        )

    @property
    def softmax_scale(self) -> float:
        return (self.nope_dim + self.rope_dim) ** -0.5 * (self.yarn.logit_gain if self.yarn else 1)

    def rotate(self, x: jax.Array, positions: jax.Array, interleaved: bool) -> jax.Array:
        """Applies RoPE to `x [*positions, ..., rope_dim]`. The result has the pairs' first members first."""
        pairs = self.rope_dim // 2
        frequencies = float(self.rope_theta) ** (-np.arange(pairs) / pairs)
        if self.yarn:
            frequencies *= self.yarn.stretch(pairs, self.rope_theta)
        angles = jnp.expand_dims(positions, range(positions.ndim, x.ndim)) * frequencies.astype(np.float32)
        gain = self.yarn.rotation_gain if self.yarn else 1
        cos, sin = gain * jnp.cos(angles), gain * jnp.sin(angles)
        first, second = (x[..., 0::2], x[..., 1::2]) if interleaved else (x[..., :pairs], x[..., pairs:])
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(
            x.dtype
        )
