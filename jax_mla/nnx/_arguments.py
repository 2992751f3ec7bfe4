"""Checks the arrays that a layer computes with before jax_mla's functions see them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_KINDS = {jnp.floating: "floats", jnp.integer: "integers", jnp.bool_: "bool"}


def checked(name: str, value: Any, kind: Any, axes: str, **sizes: int) -> Any:
    """`value` as an array with a dtype of that `kind` and the space-separated `axes`, some of given sizes."""
    is_on_device = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
    array = jnp.asarray(value) if is_on_device else np.asarray(value)
    if not jnp.issubdtype(array.dtype, kind):
        found = "is None" if value is None else f"has dtype {array.dtype}"
        raise TypeError(f"{name} {found}; expected {_KINDS[kind]}.")
    labels = axes.split()
    if array.shape != tuple(map(sizes.get, labels, array.shape)) or array.ndim != len(labels):
        expected = ", ".join(f"{label}={sizes[label]}" if label in sizes else label for label in labels)
        raise ValueError(f"{name} has shape {array.shape}; expected [{expected}].")
    return array


def integers(name: str, value: Any, axes: str, **sizes: int) -> Any:
    """As int32. A wider value saturates, so that it stays out of range."""
    array = checked(name, value, jnp.integer, axes, **sizes)
    own, narrow = np.iinfo(array.dtype), np.iinfo(np.int32)
    if own.max > narrow.max:
        array = array.clip(*np.array([max(own.min, narrow.min), narrow.max], array.dtype))
    return array.astype(np.int32)


def labels(name: str, value: Any, axes: str, **sizes: int) -> Any:
    """Integers of which only equality matters. Distinct ones stay distinct, though JAX may lack 64 bits."""
    array = checked(name, value, jnp.integer, axes, **sizes)
    if isinstance(array, np.ndarray):
        return np.unique(array, return_inverse=True)[1].reshape(array.shape).astype(np.int32)
    return array
