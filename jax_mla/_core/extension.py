"""Loads the compiled extension and registers its handlers, on first use."""

import functools
import importlib
import os
import re
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib

KERNEL_DTYPES = (jnp.bfloat16, jnp.float16)
SLAB_COLUMNS = 64  # The kernels read a split input in place if it is split at a multiple of this.


@functools.cache
def kernels() -> Any:
    return importlib.import_module("jax_mla._core._kernels")


def nvidia_devices() -> list[Any]:
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def why_not_hopper() -> str | None:
    """None if all kernels can run, and otherwise why only those for other GPUs can."""
    if (forced := os.environ.get("JAX_MLA_KERNELS", "")) not in ("", "sm80"):
        raise ValueError(f"JAX_MLA_KERNELS is {forced!r}; expected 'sm80', or nothing.")
    others = [
        f"{d.device_kind} has {d.compute_capability}"
        for d in nvidia_devices()
        if d.compute_capability != "9.0"
    ]
    if not (forced or others):
        return None
    cause = others[0] if others else "JAX_MLA_KERNELS is sm80"
    return f"this kernel needs a Hopper GPU (compute capability 9.0), and {cause}"


def takes_hopper() -> bool:
    """Whether calls that are traced now get Hopper's kernels, and not the sm_80 ones."""
    return why_not_hopper() is None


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
        if _release(device.compute_capability) < (8,):
            return (
                f"the kernels need compute capability 8.0 or later, "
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


def register_kernels() -> None:
    """Makes the CUDA kernels known to XLA, as a process must before it runs an exported program with them.

    Calls to jax_mla's other functions do this by themselves. It may be called any number of times.

    Raises:
      RuntimeError: If the kernels cannot run here, with the reason.
    """
    if reason := why_unavailable():
        raise RuntimeError(f"jax_mla cannot register its kernels: {reason}.")
