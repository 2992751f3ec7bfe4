"""The cache formats: Python's one description of their layouts, and the conversion of rows."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jax_mla._core.checks import E4M3
from jax_mla._core.softmax import accumulator_dtype

_BYTE_DTYPES = (jnp.uint8, jnp.int8, E4M3)
_E4M3_NAN = 0x7F
_E2M1_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


@dataclasses.dataclass(frozen=True)
class Format:
    """A format that stores one array element for each value."""

    name: str
    dtype: Any
    trailer_bytes: int = dataclasses.field(default=0, kw_only=True)
    """If not zero, the scales end the row, and a page stores them after all its other bytes."""

    @property
    def is_quantised(self) -> bool:
        return jnp.dtype(self.dtype).itemsize == 1

    def row_width(self, dim: int) -> int:
        """The length of a cache's last axis, for `dim` values."""
        return dim

    def dim_of(self, cache: jax.Array) -> int:
        return cache.shape[-1]

    def encode(self, rows: jax.Array, scale: jax.Array | None) -> jax.Array:
        """Turns `[..., dim]` values into the elements of their rows."""
        if not self.is_quantised:
            return saturate(rows, self.dtype)
        return _to_e4m3_codes(rows, None if scale is None else 1 / scale[0]).view(E4M3)

    def decode(self, rows: jax.Array, scale: jax.Array | None) -> jax.Array:
        if not self.is_quantised:
            return rows
        values = rows.view(E4M3).astype(jnp.float32)
        return (values if scale is None else values * scale[0]).astype(jnp.bfloat16)


@dataclasses.dataclass(frozen=True)
class PackedFormat(Format):
    """A row is codes, then scales and a tail of bf16 values."""

    dim: int
    row_bytes: int
    coded: int
    """Leading columns that are stored as codes."""
    group: int
    """Columns that share a scale."""
    scale_type: Literal["f32", "e8m0", "e4m3"]
    """With e4m3 scales the codes are e2m1, and otherwise e4m3."""

    def row_width(self, dim: int) -> int:
        return self.row_bytes

    def dim_of(self, cache: jax.Array) -> int:
        return self.dim

    def encode(self, rows: jax.Array, scale: jax.Array | None) -> jax.Array:
        groups = (
            rows[..., : self.coded]
            .astype(jnp.float32)
            .reshape(*rows.shape[:-1], self.coded // self.group, self.group)
        )
        largest = jnp.where(jnp.isfinite(groups), jnp.abs(groups), 0).max(axis=-1)
        codes, scales = (
            _to_e2m1(groups, largest)
            if self.scale_type == "e4m3"
            else _to_e4m3(groups, largest, self.scale_type)
        )
        codes, tail = (
            jax.lax.collapse(codes, -2),
            saturate(rows[..., self.coded :], jnp.bfloat16).view(jnp.uint8),
        )
        if not self.trailer_bytes:
            return jnp.concatenate([codes, scales, tail], axis=-1)
        spare = jnp.zeros_like(scales[..., : self.trailer_bytes - scales.shape[-1]])
        return jnp.concatenate([codes, tail, scales, spare], axis=-1)

    def decode(self, rows: jax.Array, scale: jax.Array | None) -> jax.Array:
        rows = rows.view(jnp.uint8)
        groups, tail_bytes = self.coded // self.group, 2 * (self.dim - self.coded)
        code_bytes = self.coded // 2 if self.scale_type == "e4m3" else self.coded
        codes, rest = rows[..., :code_bytes], rows[..., code_bytes:]
        if self.trailer_bytes:
            tail, scales = (
                rest[..., :tail_bytes],
                rest[..., tail_bytes:][..., : groups * (4 if self.scale_type == "f32" else 1)],
            )
        else:
            scales, tail = jnp.split(rest, [rest.shape[-1] - tail_bytes], axis=-1)

        if self.scale_type == "e4m3":
            values, scales = _from_e2m1(codes), scales.view(E4M3).astype(jnp.float32)
        else:
            values = codes.view(E4M3).astype(jnp.float32)
            scales = (
                scales if self.scale_type == "f32" else jnp.maximum(scales.astype(jnp.uint32) << 23, 1 << 22)
            )
            scales = scales.view(jnp.float32)
        values = values.reshape(*values.shape[:-1], groups, self.group) * scales[..., None]
        return jnp.concatenate(
            [jax.lax.collapse(values, -2).astype(jnp.bfloat16), tail.view(jnp.bfloat16)], axis=-1
        )


FP8 = Format("fp8", E4M3)
FORMATS = {
    kv_format.name: kv_format
    for kv_format in (
        Format("bf16", jnp.bfloat16),
        Format("fp16", jnp.float16),
        FP8,
        PackedFormat("v32", jnp.uint8, dim=576, row_bytes=656, coded=512, group=128, scale_type="f32"),
        PackedFormat(
            "v32_no_rope", jnp.uint8, dim=512, row_bytes=528, coded=512, group=128, scale_type="f32"
        ),
        PackedFormat(
            "v4", jnp.uint8, dim=512, row_bytes=584, coded=448, group=64, scale_type="e8m0", trailer_bytes=8
        ),
        PackedFormat("v41", jnp.uint8, dim=512, row_bytes=528, coded=512, group=32, scale_type="e8m0"),
        PackedFormat("v41_fp4", jnp.uint8, dim=512, row_bytes=288, coded=512, group=16, scale_type="e4m3"),
        PackedFormat(
            "index_fp8",
            jnp.uint8,
            dim=128,
            row_bytes=132,
            coded=128,
            group=128,
            scale_type="f32",
            trailer_bytes=4,
        ),
    )
}


def saturate(values: jax.Array, dtype: Any) -> jax.Array:
    """Converts to a dtype that has infinities. They stay, and no finite value becomes one."""
    largest = float(jnp.finfo(dtype).max)
    if float(jnp.finfo(values.dtype).max) > largest:
        values = values.astype(accumulator_dtype(values))
        values = jnp.where(jnp.isinf(values), values, values.clip(-largest, largest))
    return values.astype(dtype)


def _to_e4m3_codes(values: jax.Array, factor: jax.Array | None = None) -> jax.Array:
    """The bytes of `values * factor`. Finite values saturate. An infinity becomes NaN, so that it shows."""
    scaled = (
        values.astype(accumulator_dtype(values)) if factor is None else values.astype(jnp.float32) * factor
    )
    largest = float(jnp.finfo(E4M3).max)
    return jnp.where(
        jnp.isinf(values), _E4M3_NAN, scaled.clip(-largest, largest).astype(E4M3).view(jnp.uint8)
    )


def _to_e4m3(groups: jax.Array, largest: jax.Array, scale_type: str) -> tuple[jax.Array, jax.Array]:
    # The smallest power of two, from 2 ** -13 up, that brings the group within 448 = 1.75 * 2 ** 8. Integer
    # arithmetic keeps this exact on every platform.
    exponent = jnp.maximum((largest.view(jnp.int32) + 0x1FFFFF >> 23) - 8, 127 - 13)
    codes = _to_e4m3_codes(groups, (254 - exponent << 23).view(jnp.float32)[..., None])
    return codes, exponent.astype(jnp.uint8) if scale_type == "e8m0" else (exponent << 23).view(jnp.uint8)


def _passes_halfway(size: jax.Array, halfway: jax.Array, upper_code: Any) -> jax.Array:
    """1 where `size` rounds to the upper of two neighbouring codes, else 0. Ties go to the even one."""
    return ((size > halfway) | ((size == halfway) & (upper_code % 2 == 0))).astype(jnp.uint8)


def _to_e2m1(groups: jax.Array, largest: jax.Array) -> tuple[jax.Array, jax.Array]:
    def value(code: jax.Array) -> jax.Array:
        return code.view(E4M3).astype(jnp.float32)

    # The scale nearest to largest / 6. XLA's division is not exact, so guess low and let a comparison decide.
    lower = _to_e4m3_codes(largest * (0.98 / 6)).clip(1, _E4M3_NAN - 2)
    scales = lower + _passes_halfway(largest, 3 * (value(lower) + value(lower + 1)), lower + 1)
    size, scale = jnp.abs(groups), value(scales)[..., None]
    codes = 8 * jnp.signbit(groups).astype(jnp.uint8)
    for code in range(1, 8):
        codes += _passes_halfway(size, (_E2M1_VALUES[code - 1] + _E2M1_VALUES[code]) / 2 * scale, code)
    # e2m1 has no code for NaN, so the scale stands in.
    scales = jnp.where(jnp.isfinite(groups).all(axis=-1), scales, _E4M3_NAN)
    return codes[..., ::2] | codes[..., 1::2] << 4, scales


def _from_e2m1(pairs: jax.Array) -> jax.Array:
    codes = jax.lax.collapse(jnp.stack([pairs & 15, pairs >> 4], axis=-1), -2).astype(jnp.float32)
    size = codes % 8
    magnitude = jnp.where(size <= 4, size / 2, jnp.where(size < 7, size - 2, 6))
    return jnp.where(codes < 8, magnitude, -magnitude)


def named_format(name: str, value: Any) -> Format:
    if not isinstance(value, str) or value.lower() not in FORMATS:
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(repr, FORMATS))}.")
    return FORMATS[value.lower()]


def format_of(name: str, cache: jax.Array, dim: int | None, kv_format: str | None) -> Format:
    """The format of the cache argument `name`, whose values are `dim` wide if that is known."""
    option = "extra_kv_format" if name.startswith("extra") else "kv_format"
    _, _, kv_heads, row = cache.shape
    given = None if kv_format is None else named_format(option, kv_format)

    packed_rows = [f.row_bytes for f in FORMATS.values() if isinstance(f, PackedFormat)]

    def fits(candidate: Format) -> bool:
        if isinstance(candidate, PackedFormat):
            return (
                cache.dtype in _BYTE_DTYPES
                and (kv_heads, row) == (1, candidate.row_bytes)
                and dim in (None, candidate.dim)
            )
        if candidate is FP8:
            # Plain integers are taken for FP8 only on request, and so is a width that only packed rows have.
            is_likely = cache.dtype == E4M3 and (dim is not None or row % 32 == 0 or row not in packed_rows)
            return cache.dtype in _BYTE_DTYPES and dim in (None, row) and (is_likely or given is FP8)
        return cache.dtype == candidate.dtype and row >= (dim or 0)

    unquantised = [Format(cache.dtype.name, dtype) for dtype in (jnp.float32, jnp.float64)]
    found = [
        candidate
        for candidate in ([given] if given else [*FORMATS.values(), *unquantised])
        if fits(candidate)
    ]
    if len(found) == 1:
        return found[0]
    described = f"{name} has dtype {cache.dtype} and shape {cache.shape}"
    if found:
        raise ValueError(
            f"{described}, which fits {' and '.join(repr(f.name) for f in found)}; pass {option}."
        )
    packed = ", ".join(
        f"{f.row_bytes} for {f.name!r}"
        for f in FORMATS.values()
        if isinstance(f, PackedFormat) and dim in (None, f.dim)
    )
    subject = f"{option}={kv_format!r}" if given else "any format"
    subject += "" if dim is None else f" with a dim of {dim}"
    as_packed = f", or bytes with one kv head in rows of {packed}" if packed else ""
    raise ValueError(
        f"{described}, which does not fit {subject}. Expected floats in rows at least dim wide, "
        f"float8_e4m3fn in rows just that wide{as_packed}."
    )
