"""A layer's weights under their Hugging Face names."""

from collections.abc import Callable, Container, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from jax_mla.nnx._checkpoint import Checkpoint, Source, Stored, export_weights, load_weights
from jax_mla.nnx._projections import Projections
from jax_mla.nnx._v4.weights import stored_tensors

_LayerT = TypeVar("_LayerT", bound=nnx.Module)

MARKER = "kv_a_proj_with_mqa.weight"
"""Every MLA layer has this tensor, and no other kind of layer does."""


def _tensors(layer: nnx.Module, present: Container[str] = ()) -> dict[str, Stored]:
    if not isinstance(layer, Projections):
        return stored_tensors(layer, present)
    q_up = "q_b_proj" if layer.q_down else "q_proj"
    modules: dict[str, list[Any]] = {
        "q_a_proj": [layer.q_down],
        "q_a_layernorm": [layer.q_norm],
        q_up: [layer.q_nope, layer.q_rope],
        "kv_a_proj_with_mqa": [layer.kv_down],
        "kv_a_layernorm": [layer.kv_norm],
        "kv_b_proj": [layer.k_up, layer.v_up],
        "o_proj": [layer.output],
    }
    if indexer := layer.indexer:
        own = {
            "wq_b": indexer.query,
            "wk": indexer.key,
            "k_norm": indexer.key_norm,
            "weights_proj": indexer.head_weights,
        }
        modules |= {f"indexer.{name}": [module] for name, module in own.items()}
    tensors = {
        f"{name}.{suffix}": Stored([getattr(part, attribute) for part in parts], 1 + (name == "o_proj"))
        for name, parts in modules.items()
        for attribute, suffix in (("kernel", "weight"), ("scale", "weight"), ("bias", "bias"))
        if getattr(parts[0], attribute, None) is not None
    }
    return tensors if layer.sinks is None else tensors | {"sinks": Stored([layer.sinks])}


def hugging_face_weights(layer: nnx.Module, prefix: str = "") -> dict[str, jax.Array]:
    """The layer's weights as `transformers` names and shapes them."""
    return export_weights(_tensors(layer), prefix)


def load_hugging_face_weights(layer: nnx.Module, source: Source, prefix: str = "") -> None:
    """Sets the layer's weights, or raises and leaves them all as they were.

    Args:
      layer: Its weights keep their dtype and sharding.
      source: A safetensors file, a folder of them, or arrays by name. FP8 weights come with their scales.
      prefix: The layer's name, such as `"model.layers.0.self_attn"`.
    """
    arrays = source if isinstance(source, Mapping) else Checkpoint(source)
    present = {name.removeprefix(prefix).removeprefix(".") for name in arrays if name.startswith(prefix)}
    load_weights(_tensors(layer, present), arrays, prefix)


def build_and_load(
    make: Callable[..., _LayerT], config: Any, options: dict[str, Any], checkpoint: Checkpoint, prefix: str
) -> _LayerT:
    """Builds only the shapes, so that no random weights are made and thrown away."""
    options = {"param_dtype": options.get("dtype", jnp.bfloat16)} | options
    layer = nnx.eval_shape(lambda: make(config, **options | {"rngs": nnx.Rngs(0)}))
    load_hugging_face_weights(layer, checkpoint, prefix)
    return layer
