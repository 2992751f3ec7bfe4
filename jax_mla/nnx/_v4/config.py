"""The sizes of one layer, and its rotary embedding."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jax_mla.nnx._config import IndexerConfig
from jax_mla.nnx._config_file import read_config, rope_parameters
from jax_mla.nnx._rope import Rope, Yarn

_SLIDING, _SPARSE, _HEAVY = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
_KIND_OF_RATIO = {0: _SLIDING, 4: _SPARSE, 128: _HEAVY}
_SIZES = {
    "hidden_size": "hidden_size",
    "heads": "num_attention_heads",
    "head_dim": "head_dim",
    "q_rank": "q_lora_rank",
    "output_groups": "o_groups",
    "output_rank": "o_lora_rank",
    "window": "sliding_window",
    "norm_epsilon": "rms_norm_eps",
}


@dataclasses.dataclass(frozen=True)
class DeepseekV4Config:
    """One layer. The defaults are a sliding-window layer of DeepSeek V4 Flash."""

    hidden_size: int = 4096
    heads: int = 64
    head_dim: int = 512
    rope_dim: int = 64
    """The last columns of `head_dim`."""
    q_rank: int = 1024
    output_groups: int = 8
    output_rank: int = 1024
    """Of each group of heads."""
    window: int = 128
    compress_ratio: int = 0
    """The tokens for each compressed entry. 0 leaves only the window."""
    indexer: IndexerConfig | None = None
    """Chooses among the entries, and makes their groups overlap. Without one, a query attends to all."""
    norm_epsilon: float = 1e-6
    rope_theta: float = 10000
    yarn: Yarn | None = None

    def __post_init__(self) -> None:
        if self.window < 1 or self.compress_ratio < bool(self.indexer):
            raise ValueError(
                f"window is {self.window} and compress_ratio {self.compress_ratio}; expected a positive "
                "window, and a positive ratio, or 0 without an indexer."
            )
        if self.output_groups < 1 or self.heads % self.output_groups:
            raise ValueError(
                f"output_groups is {self.output_groups}; expected it to divide {self.heads} heads."
            )
        if self.rope.dim > min(self.head_dim, self.indexer.dim if self.indexer else self.head_dim):
            raise ValueError(f"rope_dim is {self.rope_dim}; expected at most head_dim and the indexer's dim.")

    @classmethod
    def from_hugging_face(cls, config: Any, layer: int) -> "DeepseekV4Config":
        """That layer's, from `config.json`, its folder, a mapping or a `transformers` config."""
        config = {key: value for key, value in read_config(config).items() if value is not None}
        if config.get("model_type", "deepseek_v4") != "deepseek_v4":
            raise ValueError(
                f"The config's model_type is {config['model_type']!r}; expected 'deepseek_v4'. "
                "MultiHeadLatentAttention runs the other models."
            )
        kind, head_dim = _kind_of_layer(config, layer), config.get("head_dim", cls.head_dim)
        rope = _rope_of(config, kind, head_dim)
        if not isinstance(rope.scaling, Yarn | None):
            raise ValueError("The config's rope type is 'longrope'; expected 'default' or 'yarn'.")
        rates = {kind: ratio for ratio, kind in _KIND_OF_RATIO.items()} | config.get("compress_rates", {})
        older_name = {_SPARSE: "compress_rate_csa", _HEAVY: "compress_rate_hca"}.get(kind, "")
        indexer = IndexerConfig(
            config.get("index_n_heads", 64), config.get("index_head_dim", 128), config.get("index_topk", 512)
        )
        return cls(
            **{field: config[name] for field, name in _SIZES.items() if name in config},
            rope_dim=rope.dim,
            compress_ratio=config.get(older_name, rates[kind]),
            indexer=indexer if kind == _SPARSE else None,
            rope_theta=rope.theta,
            yarn=rope.scaling,
        )

    @property
    def span(self) -> int:
        """The tokens that go into one entry."""
        return self.compress_ratio * (2 if self.indexer else 1)

    @property
    def lookback(self) -> int:
        """How many of a request's last tokens a new one needs, itself included."""
        return max(self.window, self.span)

    @property
    def softmax_scale(self) -> float:
        return self.head_dim**-0.5

    @property
    def rope(self) -> Rope:
        return Rope(self.rope_dim, self.rope_theta, scaling=self.yarn)

    def rotate(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        """Rotates the last columns of `x [tokens, ..., dim]`. They keep their order, as keys are values."""
        cos, sin = (jnp.expand_dims(part, range(1, x.ndim - 1)) for part in self.rope.cos_sin(positions))
        plain, rope = jnp.split(x, [x.shape[-1] - self.rope_dim], axis=-1)
        even, odd = jnp.unstack(rope.astype(cos.dtype).reshape(*x.shape[:-1], self.rope_dim // 2, 2), axis=-1)
        rotated = jnp.stack([even * cos - odd * sin, odd * cos + even * sin], axis=-1)
        return jnp.concatenate([plain, rotated.reshape(rope.shape).astype(x.dtype)], axis=-1)


def _kind_of_layer(config: Mapping[str, Any], layer: int) -> str:
    count = config.get("num_hidden_layers", 43)
    by_default = [_SPARSE if index > 1 and index % 2 else _HEAVY for index in range(count)]
    by_ratio = [_KIND_OF_RATIO.get(ratio, ratio) for ratio in config.get("compress_ratios", ())]
    kinds = config.get("layer_types") or by_ratio or by_default
    if not 0 <= layer < len(kinds):
        raise ValueError(f"layer is {layer}; expected one of the config's, from 0 to {len(kinds) - 1}.")
    if kinds[layer] not in _KIND_OF_RATIO.values():
        raise ValueError(f"Layer {layer} is of kind {kinds[layer]!r}; expected one of {_KIND_OF_RATIO}.")
    return kinds[layer]


def _rope_of(config: Mapping[str, Any], kind: str, head_dim: int) -> Rope:
    """Layers with a compressor have a base of their own. Only they are stretched, and without a gain."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    share = config["qk_rope_head_dim"] / head_dim if "qk_rope_head_dim" in config else 1 / 8
    if {"main", "compress"} <= given.keys():
        own = given["main" if kind == _SLIDING else "compress"]
    elif kind == _SLIDING:
        own = {}
    else:
        own = {"attention_factor": 1.0, **given, "rope_theta": config.get("compress_rope_theta", 160000)}
    share = own.get("partial_rotary_factor", config.get("partial_rotary_factor", share))
    parameters = rope_parameters({**config, "rope_scaling": own, "rope_parameters": None})
    return Rope.from_hugging_face(int(head_dim * share), parameters)
