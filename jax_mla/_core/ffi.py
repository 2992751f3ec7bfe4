"""Calls a kernel's handler, which finds its operands, results and attributes by name."""

import hashlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

Attribute = bool | int | float | str
_WIRE_TYPES: dict[type, Any] = {bool: bool, int: np.int32, float: np.float32, str: str}


def call_kernel(
    target: str,
    operands: Mapping[str, jax.Array | None],
    results: Mapping[str, jax.ShapeDtypeStruct | None],
    attributes: Mapping[str, Attribute],
    vmap_method: str | None = None,
) -> dict[str, jax.Array]:
    """Leaves out operands and results that are None. A result with an operand's name takes its memory."""
    arrays = {name: array for name, array in operands.items() if array is not None}
    shapes = {name: shape for name, shape in results.items() if shape is not None}
    aliases = {i: list(shapes).index(name) for i, name in enumerate(arrays) if name in shapes}
    call = jax.ffi.ffi_call(
        target, list(shapes.values()), input_output_aliases=aliases, vmap_method=vmap_method
    )
    outputs = call(
        *arrays.values(),
        operands=" ".join(arrays),
        results=" ".join(shapes),
        fingerprint=_fingerprint(target, [*arrays.items(), *shapes.items()], attributes),
        **{name: _WIRE_TYPES[type(value)](value) for name, value in attributes.items()},
    )
    return dict(zip(shapes, outputs, strict=True))


def _fingerprint(target: str, arrays: list[tuple[str, Any]], attributes: Mapping[str, Attribute]) -> np.int64:
    """Calls with one fingerprint launch the same kernels, so XLA's initialise stage loads them only once."""
    described = target, [(name, x.shape, x.dtype.name) for name, x in arrays], sorted(attributes.items())
    digest = hashlib.blake2b(repr(described).encode(), digest_size=8).digest()
    return np.int64(int.from_bytes(digest, "little", signed=True))
