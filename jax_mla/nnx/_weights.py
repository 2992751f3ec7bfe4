"""A layer's weights under their Hugging Face names."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import safe_open

from jax_mla.nnx._layer import MultiHeadLatentAttention

_SCALE_BLOCK = 128
_DTYPES: dict[str, Any] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": jnp.bfloat16,
    "F8_E4M3": jnp.float8_e4m3fn,
}


class _Stored(NamedTuple):
    """One stored array: these parameters side by side, as a vector or as a matrix `[outputs, inputs]`."""

    parameters: list[Any]
    input_axes: int = 1

    @property
    def joined_shape(self) -> tuple[int, ...]:
        return *self.parameters[0].shape[:-1], sum(parameter.shape[-1] for parameter in self.parameters)

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.joined_shape
        return (
            shape
            if len(shape) == 1
            else (math.prod(shape[self.input_axes :]), math.prod(shape[: self.input_axes]))
        )


def _stored_arrays(layer: MultiHeadLatentAttention) -> dict[str, _Stored]:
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
    return {
        f"{name}.{suffix}": _Stored([getattr(part, attribute) for part in parts], 1 + (name == "o_proj"))
        for name, parts in modules.items()
        for attribute, suffix in (("kernel", "weight"), ("scale", "weight"), ("bias", "bias"))
        if getattr(parts[0], attribute, None) is not None
    }


def _under(prefix: str) -> str:
    return prefix.removesuffix(".") + "." if prefix else ""


def hugging_face_weights(layer: MultiHeadLatentAttention, prefix: str = "") -> dict[str, jax.Array]:
    """The layer's weights as `transformers` names and shapes them."""
    return {
        _under(prefix) + name: jnp.concatenate([x[...] for x in stored.parameters], axis=-1)
        .reshape(stored.shape[::-1])
        .T
        for name, stored in _stored_arrays(layer).items()
    }


def _read(path: Path, prefix: str) -> Iterator[tuple[str, np.ndarray]]:
    for file in sorted(path.glob("*.safetensors")) if path.is_dir() else [path]:
        # safetensors checks the file, but can give FP8 arrays only to torch.
        with safe_open(file, framework="numpy"), file.open("rb") as stream:
            header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
            start = stream.tell()
            header.pop("__metadata__", None)
            for name, entry in header.items():
                if name.startswith(prefix) and entry["dtype"] in _DTYPES:
                    stream.seek(start + entry["data_offsets"][0])
                    values = np.fromfile(stream, _DTYPES[entry["dtype"]], math.prod(entry["shape"]))
                    yield name, values.reshape(entry["shape"])


def load_hugging_face_weights(
    layer: MultiHeadLatentAttention, source: str | os.PathLike[str] | Mapping[str, Any], prefix: str = ""
) -> None:
    """Sets the layer's weights, or raises and leaves them all as they were.

    Args:
      layer: Its weights keep their dtype and sharding.
      source: A safetensors file, a folder of them, or arrays by name. FP8 weights come with a
        `weight_scale_inv` for each block of 128 by 128, as DeepSeek's do.
      prefix: The layer's name, such as `"model.layers.0.self_attn"`.
    """
    prefix = _under(prefix)
    arrays = source if isinstance(source, Mapping) else dict(_read(Path(source), prefix))
    wanted = {prefix + name: stored for name, stored in _stored_arrays(layer).items()}
    faults = [f"{name} is missing" for name in wanted if name not in arrays]
    # Leaving out a bias or an indexer would give wrong results without a sign.
    faults += [
        f"{name} has no place in a layer with this config"
        for name in arrays
        if not faults
        and name.startswith(prefix)
        and name.endswith((".weight", ".bias"))
        and name not in wanted
    ]
    shapes = {name: stored.shape for name, stored in wanted.items() if name in arrays}
    for name, shape in list(shapes.items()):
        if arrays[name].dtype.itemsize == 1:
            shapes[f"{name}_scale_inv"] = tuple(-(-size // _SCALE_BLOCK) for size in shape)
    for name, shape in shapes.items():
        if name not in arrays:
            faults.append(f"{name} is missing")
        elif tuple(arrays[name].shape) != shape:
            faults.append(f"{name} has shape {tuple(arrays[name].shape)}, expected {shape}")
    if faults:
        raise ValueError(f"Cannot load the layer's weights: {'; '.join(faults)}.")

    for name, stored in wanted.items():
        values = jnp.asarray(arrays[name])
        if values.dtype.itemsize == 1:
            blocks = jnp.ix_(*(jnp.arange(size) // _SCALE_BLOCK for size in values.shape))
            values = values.astype(jnp.float32) * jnp.asarray(arrays[f"{name}_scale_inv"])[blocks]
        parts = jnp.split(values.T.reshape(stored.joined_shape), [stored.parameters[0].shape[-1]], axis=-1)
        for parameter, part in zip(stored.parameters, parts, strict=False):
            old = parameter.get_value()
            # A layer from nnx.eval_shape has only shapes.
            is_placed = isinstance(old, jax.Array) and old.committed
            parameter.set_value(jax.device_put(part.astype(old.dtype), old.sharding if is_placed else None))
