"""The cache formats in NumPy, written from their documentation. It shares no code with the package.

Running this file writes the fixtures that are missing. They stand for stored caches, so they never change.
"""

from pathlib import Path

import ml_dtypes
import numpy as np

BF16, E4M3, E2M1 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
DIMS = {"fp8": 576, "v32": 576, "v32_no_rope": 512, "v4": 512, "v41": 512, "v41_fp4": 512}
ALL_DIMS = DIMS | {"index_fp8": 128}
FIXTURES = Path(__file__).parents[1] / "fixtures"


def as_bytes(array):
    return np.ascontiguousarray(array).view(np.uint8)


def quantise(values, kv_format, scale=1.0, power_of_two=True):
    """`values [pages, page_size, 1, dim]` give the cache, and the bf16 values that it holds."""
    values = values.astype(np.float64)
    codable = np.where(np.isinf(values), np.nan, values)
    if kv_format == "fp8":
        codes = (codable / scale).clip(-448, 448).astype(E4M3)
        return codes, (codes.astype(np.float32) * np.float32(scale)).astype(BF16)

    coded, group = {"v4": (448, 64), "v41": (512, 32), "v41_fp4": (512, 16), "index_fp8": (128, 128)}.get(
        kv_format, (512, 128)
    )
    groups, tail = (
        codable[..., :coded].reshape(*values.shape[:3], -1, group),
        values[..., coded:].astype(BF16),
    )
    largest = np.nan_to_num(np.abs(groups)).max(axis=-1, keepdims=True)
    if kv_format == "v41_fp4":
        scales = (largest / 6).clip(2.0**-9, 448).astype(E4M3).astype(np.float64)
        codes = np.nan_to_num(groups / scales).clip(-6, 6).astype(E2M1)
        scales = np.where(np.isnan(groups).any(axis=-1, keepdims=True), np.nan, scales)
    else:
        scales = np.maximum(largest / 448, 1e-4)
        scales = 2 ** np.ceil(np.log2(scales)) if power_of_two else scales.astype(np.float32)
        codes = (groups / scales).clip(-448, 448).astype(E4M3)
    held = (
        (codes.astype(np.float32) * scales.astype(np.float32)).astype(BF16).reshape(*values.shape[:3], coded)
    )

    codes, scales = as_bytes(codes).reshape(held.shape), scales[..., 0]
    if kv_format == "v41_fp4":
        parts = [codes[..., ::2] | codes[..., 1::2] << 4, as_bytes(scales.astype(E4M3))]
    elif kv_format == "v41":
        parts = [codes, (np.log2(scales) + 127).astype(np.uint8)]
    elif kv_format == "v4":
        trailers = np.pad((np.log2(scales) + 127).astype(np.uint8), [(0, 0), (0, 0), (0, 0), (0, 1)])
        parts = [
            part.reshape(len(values), -1) for part in (np.concatenate([codes, as_bytes(tail)], -1), trailers)
        ]
    elif kv_format == "index_fp8":
        parts = [part.reshape(len(values), -1) for part in (codes, as_bytes(scales.astype("<f4")))]
    else:
        parts = [codes, as_bytes(scales.astype("<f4")), as_bytes(tail)]
    return np.concatenate(parts, -1).reshape(*values.shape[:3], -1), np.concatenate([held, tail], -1)


def sample_values(shape, seed=0):
    """Rows whose groups differ widely in size, with zeros, ties and values right at a scale's limit."""
    random = np.random.default_rng(seed)
    sizes = 2.0 ** random.integers(-16, 9, (*shape[:-1], shape[-1] // 32)).repeat(32, axis=-1)
    values = random.standard_normal(shape) * sizes
    special = values.reshape(-1, 128) if shape[-1] == 128 else values[0, 0, 0, :384].reshape(3, 128)
    special[0] = 0
    special[1] = np.resize([448, 17, 19, -0.5], 128)
    special[2] = np.resize([6, 0.25, 0.75, 1.25, -1.75, 2.5, 3.5, -5], 128)
    return values.astype(BF16)


if __name__ == "__main__":
    for name, dim in ALL_DIMS.items():
        if (FIXTURES / f"{name}.npz").exists():
            continue
        values = sample_values((2, 3, 1, dim))
        cache, held = quantise(values, name)
        np.savez_compressed(
            FIXTURES / f"{name}.npz", values=as_bytes(values), cache=as_bytes(cache), held=as_bytes(held)
        )
