"""Moves a module's weights from and to the tensors of a Hugging Face checkpoint."""

import functools
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from jax_mla.nnx._config_file import not_found, read_config, read_json, some
from jax_mla.nnx._sharding import place_like

Source = str | os.PathLike[str] | Mapping[str, Any]

_INDEX = "model.safetensors.index.json"
_DEFAULT_BLOCK = (128, 128)
_WEIGHT_DTYPES: dict[str, Any] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": jnp.bfloat16,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E5M2": jnp.float8_e5m2,
}
_DTYPES = _WEIGHT_DTYPES | {"F8_E8M0": jnp.float8_e8m0fnu, "U8": np.uint8}
_SCALE_SUFFIXES = ("weight_scale_inv", "weight_scale", "scale")
# These say how an engine may round activations or caches, or repeat the config. The weights do not need them.
_IGNORED = re.compile(r"(^|\.)(activation_scale|input_scale|k_scale|v_scale|inv_freq)$")


class Checkpoint(Mapping[str, np.ndarray]):
    """The tensors of a safetensors file or a folder. One is read only when it is asked for."""

    def __init__(self, path: str | os.PathLike[str]):
        path = Path(path).expanduser()
        self.folder = path.parent if path.is_file() or path.suffix == ".safetensors" else path
        self._header = functools.cache(_read_header)
        self._files: dict[str, list[Path]] = {}
        if (index := path if path.name == _INDEX else path / _INDEX).is_file():
            places = read_json(index).get("weight_map", {})
            self._files = {name: [self.folder / file] for name, file in places.items()}
        else:
            files = sorted(path.glob("[!.]*.safetensors")) if path == self.folder else [path]
            if not files:
                raise not_found("safetensors files", path)
            for file in files:
                for name in self._header(file)[0]:
                    self._files.setdefault(name, []).append(file)

    @property
    def scale_block(self) -> tuple[int, ...]:
        """The rows and columns of an FP8 matrix that share a scale."""
        config = read_config(self.folder) if (self.folder / "config.json").is_file() else {}
        return tuple((config.get("quantization_config") or {}).get("weight_block_size") or _DEFAULT_BLOCK)

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __getitem__(self, name: str) -> np.ndarray:
        file, *others = self._files[name]
        if others:
            raise ValueError(f"{name} is in both {file} and {others[0].name}. Remove one, or add a {_INDEX}.")
        entries, start = self._header(file)
        if name not in entries:
            raise ValueError(f"{_INDEX} puts {name} in {file}, which does not have it.")
        dtype, shape, offsets = (entries[name][key] for key in ("dtype", "shape", "data_offsets"))
        if dtype not in _DTYPES:
            raise ValueError(f"{name} has dtype {dtype}; expected one of {', '.join(_DTYPES)}.")
        return np.fromfile(file, _DTYPES[dtype], math.prod(shape), offset=start + offsets[0]).reshape(shape)


def _read_header(file: Path) -> tuple[dict[str, Any], int]:
    """The tensors' entries, and where their bytes start."""
    if not file.is_file():
        raise not_found(file.name, file.parent)
    try:
        # safetensors checks the file, but can give FP8 arrays only to torch.
        with safe_open(file, framework="numpy"), file.open("rb") as stream:
            entries = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
            entries.pop("__metadata__", None)
            return entries, stream.tell()
    except SafetensorError as error:
        raise ValueError(f"{file} is not a whole safetensors file: {error}") from None


class Stored(NamedTuple):
    """One tensor: these parameters side by side along their last axis, and then as `[outputs, inputs]`."""

    parameters: list[Any]
    input_axes: int = 1
    """How many leading axes are inputs. With 0, or a vector, the tensor has the parameters' own layout."""

    @property
    def joined_shape(self) -> tuple[int, ...]:
        return *self.parameters[0].shape[:-1], sum(parameter.shape[-1] for parameter in self.parameters)

    @property
    def is_transposed(self) -> bool:
        return 0 < self.input_axes < len(self.joined_shape)

    @property
    def shape(self) -> tuple[int, ...]:
        shape, inputs = self.joined_shape, self.input_axes
        return (math.prod(shape[inputs:]), math.prod(shape[:inputs])) if self.is_transposed else shape

    def join(self) -> jax.Array:
        joined = jnp.concatenate([parameter[...] for parameter in self.parameters], axis=-1)
        return joined.reshape(self.shape[::-1]).T if self.is_transposed else joined

    def split(self, tensor: np.ndarray) -> list[np.ndarray]:
        ends = np.cumsum([parameter.shape[-1] for parameter in self.parameters])
        return np.split(
            (tensor.T if self.is_transposed else tensor).reshape(self.joined_shape), ends[:-1], -1
        )


def _under(prefix: str) -> str:
    return prefix.removesuffix(".") + "." if prefix else ""


def export_weights(tensors: Mapping[str, Stored], prefix: str) -> dict[str, jax.Array]:
    return {_under(prefix) + name: stored.join() for name, stored in tensors.items()}


def load_weights(tensors: Mapping[str, Stored], source: Source, prefix: str) -> None:
    """Sets the parameters from the tensors of these names under `prefix`, or raises and changes none."""
    arrays, prefix = source if isinstance(source, Mapping) else Checkpoint(source), _under(prefix)
    block = arrays.scale_block if isinstance(arrays, Checkpoint) else _DEFAULT_BLOCK
    missing = [name for name in tensors if prefix + name not in arrays]
    if len(missing) == len(tensors):
        holders = {name.removesuffix(own) for name in arrays for own in tensors if name.endswith(own)}
        found = some(repr(holder.removesuffix(".")) for holder in sorted(holders))
        found = f"such weights under {found}" if holders else some(arrays)
        raise ValueError(f"The layer's weights are not under {prefix.removesuffix('.')!r}; found {found}.")

    faults, loaded = [f"{prefix}{name} is missing" for name in missing], []
    unused = {name for name in arrays if name.startswith(prefix) and not _IGNORED.search(name)}
    for name, stored in tensors.items():
        if name in missing:
            continue
        try:
            values, used = _dequantised(arrays, prefix + name, stored.shape, block)
        except ValueError as fault:
            faults.append(str(fault).removesuffix("."))
            continue
        unused -= used
        for parameter, part in zip(stored.parameters, stored.split(values), strict=True):
            loaded.append((parameter, place_like(parameter, part)))
    # Leaving out a bias, a scale or an indexer would give wrong results without a sign.
    faults = faults or [f"{name} has no place in a layer with this config" for name in sorted(unused)]
    if faults:
        raise ValueError(f"Cannot load the layer's weights: {some(faults)}.")
    for parameter, value in loaded:
        parameter.set_value(value)


def _dequantised(
    arrays: Mapping[str, Any], name: str, shape: tuple[int, ...], block: tuple[int, ...]
) -> tuple[np.ndarray, set[str]]:
    """A weight's values, and the names of the tensors that went into them."""
    values = np.asarray(arrays[name])
    if values.dtype not in _WEIGHT_DTYPES.values():
        raise ValueError(f"{name} has dtype {values.dtype}, expected floats")
    if values.shape != shape:
        raise ValueError(f"{name} has shape {values.shape}, expected {shape}")
    if values.itemsize > 1:
        return values, {name}

    candidates = [name.removesuffix("weight") + suffix for suffix in _SCALE_SUFFIXES]
    if not (scale_name := next((candidate for candidate in candidates if candidate in arrays), None)):
        raise ValueError(f"{candidates[0]} is missing")
    scales = np.asarray(arrays[scale_name])
    if scales.dtype == np.uint8:  # Exponents, from a writer that had no e8m0 dtype.
        scales = scales.view(jnp.float8_e8m0fnu)
    if not jnp.issubdtype(scales.dtype, jnp.floating):
        raise ValueError(f"{scale_name} has dtype {scales.dtype}, expected floats or uint8 exponents")
    scales, blocks = scales.astype(np.float32), tuple(-(-n // b) for n, b in zip(shape, block, strict=False))
    if scales.shape == blocks:
        scales = scales[np.ix_(*(np.arange(n) // b for n, b in zip(shape, block, strict=False)))]
    elif scales.size != 1 and scales.shape != (shape[0], 1):
        raise ValueError(
            f"{scale_name} has shape {scales.shape}, expected {blocks} for blocks of {block}, "
            "or a scale for each row, or a single one"
        )
    return (values.astype(np.float32) * scales).reshape(shape), {name, scale_name}


def find_layer(names: Mapping[str, Any], layer: int | str, marker: str) -> tuple[int, str]:
    """A layer's number and prefix, from either. `marker` is a tensor that every such layer has."""
    found: dict[int, list[str]] = {}
    for name in names:
        if match := re.fullmatch(rf"((?:.*\.)?layers\.(\d+)\.\w+(?:\.([01]))?)\.{re.escape(marker)}", name):
            prefix, block, half = match.groups()
            # LongCat-Flash has two attention layers in a block.
            number = int(block) if half is None else 2 * int(block) + int(half)
            if isinstance(layer, str) and prefix == layer.removesuffix("."):
                return number, prefix
            if "mtp" not in prefix.split("."):  # Draft layers count from 0 again.
                found.setdefault(number, []).append(prefix)
    if isinstance(layer, str) or layer not in found:
        layers = some(f"{number} ({found[number][0]})" for number in sorted(found))
        raise ValueError(
            f"The checkpoint has no layer {layer!r} with a {marker}; "
            f"found {f'layers {layers}' if found else some(names)}."
        )
    if len(found[layer]) > 1:
        raise ValueError(f"Layer {layer} could be any of {some(found[layer])}; pass that name as the layer.")
    return layer, found[layer][0]
