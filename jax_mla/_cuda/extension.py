"""Loads the compiled extension and registers its handlers, on first use."""

import functools
import importlib
import re
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib

KERNEL_DTYPES = (jnp.bfloat16, jnp.float16)
SLAB_COLUMNS = 64  # The kernels read a split input in place if it is split at a multiple of this.


@functools.cache
def kernels() -> Any:
    return importlib.import_module("jax_mla._cuda._kernels")


def nvidia_devices() -> list[Any]:
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


@functools.cache
def why_unavailable() -> str | None:
    """None once the kernels are ready. Without a GPU they count as ready, to allow lowering for one."""
    # This also starts JAX's back ends. A handler refused after that fails here, and not JAX's start-up.
    devices = nvidia_devices()
    try:
        module = kernels()
    except ImportError as error:
        return (
            f"the CUDA extension did not load ({error}); "
            "install jax_mla on Linux without JAX_MLA_CUDA=0, and import that copy, not the source folder"
        )
    if _release(module.jaxlib_version) > _release(jaxlib.__version__):
        return (
            f"the CUDA extension was built for jaxlib {module.jaxlib_version} or later, "
            f"and this is {jaxlib.__version__}; upgrade JAX"
        )
    for device in devices:
        if device.compute_capability != "9.0":
            return (
                f"the kernels need a Hopper GPU (compute capability 9.0), "
                f"and {device.device_kind} has {device.compute_capability}"
            )
    if devices and module.driver_is_too_old():
        return "the kernels need an NVIDIA driver for CUDA 13 (580 or later)"
    try:
        for name, handler in module.handlers.items():
            jax.ffi.register_ffi_target(name, handler, platform="CUDA")
    except RuntimeError as error:
        return f"jaxlib {jaxlib.__version__} refused the CUDA extension ({error}); upgrade jax_mla"
    return None


def absent(dtype: Any) -> jax.Array:
    """Stands in for an optional operand."""
    return jnp.zeros(0, dtype)
