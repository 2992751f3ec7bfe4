"""Turns arguments into arrays and static values, or says what is wrong with them."""

import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

E4M3 = jnp.float8_e4m3fn
INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1
MAX_KEYS = 2**30
MAX_TOPK = 2**28

Split = ArrayLike | tuple[ArrayLike, ArrayLike]
"""An array, or its `(nope, rope)` parts."""

_FLOATS = (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)


def expect_shape(name: str, array: jax.Array, axes: str, **sizes: int) -> None:
    """Checks that `array` has the space-separated `axes`, with the sizes given for any of them."""
    labels = axes.split()
    if array.ndim != len(labels) or any(
        sizes.get(a, n) != n for a, n in zip(labels, array.shape, strict=True)
    ):
        wanted = ", ".join(f"{a}={sizes[a]}" if a in sizes else a for a in labels)
        raise ValueError(f"{name} has shape {array.shape}; expected [{wanted}].")


def expect_scalar(name: str, array: jax.Array) -> None:
    if array.shape not in ((), (1,)):
        raise ValueError(f"{name} has shape {array.shape}; expected a scalar or [1].")


def host_or_device_array(name: str, value: Any) -> Any:
    if value is None:
        raise TypeError(f"{name} is None; expected an array.")
    if isinstance(value, list | tuple):
        return jnp.asarray(value) if any(isinstance(x, jax.Array) for x in value) else np.asarray(value)
    return value if isinstance(value, jax.Array) else np.asarray(value)


def float_dtype(name: str, dtype: Any, fp8: bool = False) -> None:
    if dtype not in _FLOATS and not (fp8 and dtype == E4M3):
        raise TypeError(f"{name} has dtype {dtype}; expected bfloat16, float16 or float32.")


def float_array(
    name: str, value: Any, axes: str | None = None, fp8: bool = False, /, **sizes: int
) -> jax.Array:
    value = host_or_device_array(name, value)
    float_dtype(name, value.dtype, fp8)
    if axes is not None:
        expect_shape(name, value, axes, **sizes)
    return jnp.asarray(value)


def integer_array(name: str, value: Any, axes: str | None = None, **sizes: int) -> Any:
    """Keeps the dtype, and leaves a NumPy array on the host, since JAX would cut 64-bit values short."""
    value = host_or_device_array(name, value)
    if not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(f"{name} has dtype {value.dtype}; expected integers.")
    if axes is not None:
        expect_shape(name, value, axes, **sizes)
    return value


def index_array(name: str, value: Any, axes: str | None = None, **sizes: int) -> jax.Array:
    """Converts to int32. Wider values saturate, so that one out of range cannot wrap into range."""
    value = integer_array(name, value, axes, **sizes)
    if value.dtype == jnp.int32:
        return jnp.asarray(value)
    return jax.jit(_to_int32)(value) if isinstance(value, jax.Array) else jnp.asarray(_to_int32(value))


def _to_int32(integers: Any) -> Any:
    return within_int32(integers).astype(jnp.int32)


def optional_index_array(name: str, value: Any, axes: str | None = None, **sizes: int) -> jax.Array | None:
    return None if value is None else index_array(name, value, axes, **sizes)


def within_int32(integers: Any) -> Any:
    """Clips to int32's range, and keeps the dtype."""
    limits, scalar = jnp.iinfo(integers.dtype), integers.dtype.type
    if limits.max <= INT32_MAX:
        return integers
    return integers.clip(scalar(max(limits.min, INT32_MIN)), scalar(INT32_MAX))


def bool_array(name: str, value: Any, axes: str, **sizes: int) -> jax.Array:
    value = host_or_device_array(name, value)
    if value.dtype != bool:
        raise TypeError(f"{name} has dtype {value.dtype}; expected bool.")
    expect_shape(name, value, axes, **sizes)
    return jnp.asarray(value)


def sink_array(value: Any, heads: int) -> jax.Array | None:
    if value is None:
        return None
    value = host_or_device_array("attn_sink", value)
    if not jnp.issubdtype(value.dtype, jnp.floating):
        raise TypeError(f"attn_sink has dtype {value.dtype}; expected a floating-point dtype.")
    expect_shape("attn_sink", value, "heads", heads=heads)
    return jnp.asarray(value).astype(jnp.float32)


def scalar_array(name: str, value: Any) -> jax.Array | None:
    if value is None:
        return None
    value = host_or_device_array(name, value)
    expect_scalar(name, value)
    return jnp.asarray(value).astype(jnp.float32).reshape(1)


def split_array(
    name: str, value: Split, axes: str, fp8: bool = False, /, **sizes: int
) -> tuple[jax.Array, jax.Array | None]:
    """Returns `(nope, rope)`, which agree in all but the last axis, or `(whole, None)`."""
    if not isinstance(value, tuple | list):
        return float_array(name, value, axes, fp8, **sizes), None
    if len(value) != 2:
        raise ValueError(f"{name} has {len(value)} parts; expected an array or a pair (nope, rope).")
    nope = float_array(f"{name}'s nope part", value[0], axes, fp8, **sizes)
    if value[1] is None:
        return nope, None
    leading = dict(zip(axes.split()[:-1], nope.shape, strict=False))
    if "kv_heads" in leading and np.shape(value[1])[-2:-1] == (1,):
        leading["kv_heads"] = 1  # The key's rope part may be shared.
    rope = float_array(f"{name}'s rope part", value[1], axes, fp8, **leading)
    if rope.dtype != nope.dtype:
        raise TypeError(f"{name}'s parts have dtypes {nope.dtype} and {rope.dtype}; expected the same.")
    return nope, rope if rope.shape[-1] else None


def without_head_axis(name: str, array: jax.Array, axes: str, **sizes: int) -> jax.Array:
    """Takes an array with the two `axes`, which may have one kv head between them."""
    first, last = axes.split()
    expect_shape(name, array, axes if array.ndim == 2 else f"{first} kv_heads {last}", kv_heads=1, **sizes)
    return array if array.ndim == 2 else array.squeeze(1)


def joint_dim(nope: jax.Array, rope: jax.Array | None) -> int:
    return nope.shape[-1] + (0 if rope is None else rope.shape[-1])


def expect_few_enough_queries(q: jax.Array) -> None:
    expect_at_most("The number of queries times heads", math.prod(q.shape[:-1]), INT32_MAX)


def value_dim(name: str, value: int, dim: int) -> int:
    if static_int(name, value, minimum=1) > dim:
        raise ValueError(f"{name} is {value}; expected at most q's dim of {dim}.")
    return int(value)


def boundaries(name: str, value: Any, batch: int | None = None) -> jax.Array:
    array = index_array(name, value, "batch+1", **({} if batch is None else {"batch+1": batch + 1}))
    if len(array) == 0:
        raise ValueError(f"{name} is empty; expected one more entry than there are sequences.")
    return array


def expect_none(missing: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} is given without {missing}; pass both, or neither.")


def expect_compatible_dtypes(**arrays: jax.Array) -> None:
    """Float32 goes with anything, but neither 16-bit type can hold the other."""
    if {jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16)} <= {array.dtype for array in arrays.values()}:
        found = ", ".join(f"{name} is {array.dtype}" for name, array in arrays.items())
        raise TypeError(f"{found}; cast them to one of the two.")


def static_int(name: str, value: Any, minimum: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; expected a Python int, which is static under jit.") from None
    if number < minimum:
        raise ValueError(f"{name} is {number}; expected at least {minimum}.")
    return number


def static_flag(name: str, value: Any) -> bool:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} is traced; expected a Python bool, which is static under jit.")
    return bool(value)


def static_scale(name: str, value: Any, dim: int) -> float:
    """The softmax scale, which defaults to `dim ** -0.5`."""
    try:
        scale = dim**-0.5 if value is None else float(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; expected a Python float, which is static under jit.") from None
    if not math.isfinite(scale):
        raise ValueError(f"{name} is {scale}; expected a finite number.")
    return scale


def expect_at_most(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise ValueError(f"{what} is {count:,}; the limit is {limit:,}.")
