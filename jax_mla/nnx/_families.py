"""What differs between the model families whose attention is checked against `transformers`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

SIZE_KEYS = {
    "hidden_size": "hidden_size",
    "heads": "num_attention_heads",
    "q_rank": "q_lora_rank",
    "kv_rank": "kv_lora_rank",
    "nope_dim": "qk_nope_head_dim",
    "rope_dim": "qk_rope_head_dim",
    "value_dim": "v_head_dim",
}
"""The fields of `MLAConfig` that are sizes, and their keys in `config.json`."""


class Family(NamedTuple):
    sizes: tuple[int | None, ...]
    """The defaults for `SIZE_KEYS`. A `value_dim` of None is `hidden_size // heads`."""
    context: int
    """The default `max_position_embeddings`."""
    defaults: Mapping[str, Any] = {}
    """For other keys."""
    fixed: Mapping[str, Any] = {}
    """Keys that the family's code does not read, with the values that describe what it does."""
    rotates: bool = True
    scaled_latents: bool = False
    shares_indices: bool = False

    def complete(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """`config` with what `transformers` fills in."""
        defaults = dict(
            zip(SIZE_KEYS.values(), self.sizes, strict=True), max_position_embeddings=self.context
        )
        return {**defaults, **self.defaults, **config, **self.fixed}


_V3_SIZES = (7168, 128, 1536, 512, 128, 64, 128)
_INDEXER = {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}
_INTERLEAVED = {"rope_interleave": True}
_MISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 10000,
    "factor": 128,
    "original_max_position_embeddings": 8192,
    "mscale": 1,
    "mscale_all_dim": 1,
    "llama_4_scaling_beta": 0.1,
}

FAMILIES = {
    "axk1": Family((7168, 64, 1536, 512, 128, 64, 128), 32768),
    "deepseek_v2": Family((4096, 32, 1536, 512, 128, 64, 128), 2048, fixed=_INTERLEAVED),
    "deepseek_v3": Family(_V3_SIZES, 4096),
    "deepseek_v32": Family(_V3_SIZES, 163840, _INDEXER, _INTERLEAVED | {"indexer_rope_interleave": False}),
    "glm4_moe_lite": Family((2048, 20, 768, 512, 192, 64, 256), 202752),
    "glm_moe_dsa": Family(
        (6144, 64, 2048, 512, 192, 64, 256),
        202752,
        _INDEXER | {"index_n_heads": 32},
        _INTERLEAVED | {"indexer_rope_interleave": True},
        shares_indices=True,
    ),
    "kimi_k2": Family(_V3_SIZES, 4096),
    "kimi_linear": Family((2304, 32, None, 512, 128, 64, 128), 1048576, rotates=False),
    "longcat_flash": Family(
        (6144, 64, 1536, 512, 128, 64, 128), 131072, {"rope_theta": 1e7}, _INTERLEAVED, scaled_latents=True
    ),
    "minicpm3": Family((2560, 40, 768, 256, 64, 32, None), 32768, fixed={"rope_interleave": False}),
    "mistral4": Family((4096, 32, 1024, 256, 64, 64, 128), 1048576, {"rope_parameters": _MISTRAL_ROPE}),
    "sarvam_mla": Family((4096, 64, None, 512, 128, 64, 128), 4096),
    "youtu": Family((2048, 16, 1536, 512, 128, 64, 128), 131072),
}


def family_of(config: Mapping[str, Any]) -> Family:
    """A config without a `model_type` is read as DeepSeek's, but must give every size."""
    if not (name := config.get("model_type")):
        if missing := [key for key in SIZE_KEYS.values() if key not in config]:
            raise ValueError(f"The config has no {', '.join(missing)}; expected that of a model with MLA.")
        return FAMILIES["deepseek_v3"]
    if name not in FAMILIES:
        raise ValueError(
            f"The config's model_type is {name!r}, whose attention may differ from this layer's; "
            f"expected one of {', '.join(FAMILIES)}."
        )
    return FAMILIES[name]


def reuses_indices(config: Mapping[str, Any], layer: int | None) -> bool:
    """Whether a layer attends to the keys that an earlier one chose. GLM's configs say so in three ways."""
    pattern = config.get("indexer_types") or config.get("index_topk_pattern") or ()
    is_shared = [kind in ("shared", "S") for kind in pattern]
    period = 1 if pattern else config.get("index_topk_freq") or 1
    if period <= 1 and not any(is_shared):
        return False
    if layer is None or layer < 0 or (pattern and layer >= len(pattern)):
        raise ValueError(
            f"layer is {layer}, but only some of this model's layers have an indexer; pass a layer's number"
            + f", below {len(pattern)}" * bool(pattern)
            + "."
        )
    if pattern:
        return is_shared[layer]
    return max(layer + 1 - config.get("index_skip_topk_offset", 2), 0) % period != 0
