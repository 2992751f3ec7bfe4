"""The cache formats: Python's one description of their layouts, and the conversion of rows."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp

E4M3 = jnp.float8_e4m3fn
_BYTE_DTYPES = (jnp.uint8, jnp.int8, E4M3)
_E2M1_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


@dataclasses.dataclass(frozen=True)
class Format:
    """A format that stores one array element for each value."""

    name: str
    dtype: Any
    kernel_id: int
    trailer_bytes: int = dataclasses.field(default=0, kw_only=True)
    """If not zero, the scales end the row, and a page stores them after all its other bytes."""

    @property
    def is_quantised(self) -> bool:
        return self.kernel_id > 0

    def encode(self, rows: jax.Array, scale: jax.Array | None) -> jax.Array:
        """Turns `[..., dim]` values into the elements of their rows."""
        return _saturate(rows if scale is None else rows.astype(jnp.float32) * (1 / scale), self.dtype)

    def decode(self, rows: jax.Array, scale: jax.Array | None) -> jax.Array:
        if not self.is_quantised:
            return rows
        values = rows.view(E4M3).astype(jnp.float32)
        return (values if scale is None else values * scale).astype(jnp.bfloat16)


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
            _saturate(rows[..., self.coded :], jnp.bfloat16).view(jnp.uint8),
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


FP8 = Format("fp8", E4M3, 1)
FORMATS = {
    kv_format.name: kv_format
    for kv_format in (
        Format("bf16", jnp.bfloat16, 0),
        Format("fp16", jnp.float16, 0),
        FP8,
        PackedFormat("v32", jnp.uint8, 2, dim=576, row_bytes=656, coded=512, group=128, scale_type="f32"),
        PackedFormat(
            "v32_no_rope", jnp.uint8, 3, dim=512, row_bytes=528, coded=512, group=128, scale_type="f32"
        ),
        PackedFormat(
            "v4",
            jnp.uint8,
            4,
            dim=512,
            row_bytes=584,
            coded=448,
            group=64,
            scale_type="e8m0",
            trailer_bytes=8,
        ),
        PackedFormat("v41", jnp.uint8, 5, dim=512, row_bytes=528, coded=512, group=32, scale_type="e8m0"),
        PackedFormat("v41_fp4", jnp.uint8, 6, dim=512, row_bytes=288, coded=512, group=16, scale_type="e4m3"),
        PackedFormat(
            "index_fp8",
            jnp.uint8,
            7,
            dim=128,
            row_bytes=132,
            coded=128,
            group=128,
            scale_type="f32",
            trailer_bytes=4,
        ),
    )
}


def _saturate(values: jax.Array, dtype: Any) -> jax.Array:
    """Infinities stay if the dtype has them."""
    largest = float(jnp.finfo(dtype).max)
    if float(jnp.finfo(values.dtype).max) > largest:
        values = values.astype(jnp.promote_types(values.dtype, jnp.float32))
        values = jnp.where(jnp.isinf(values) & (dtype != E4M3), values, values.clip(-largest, largest))
    return values.astype(dtype)


def _to_e4m3(groups: jax.Array, largest: jax.Array, scale_type: str) -> tuple[jax.Array, jax.Array]:
    # The smallest power of two, from 2 ** -13 up, that brings the group within 448 = 1.75 * 2 ** 8. Integer
    # arithmetic keeps this exact on every platform.
    exponent = jnp.maximum((largest.view(jnp.int32) + 0x1FFFFF >> 23) - 8, 127 - 13)
    codes = _saturate(groups * (254 - exponent << 23).view(jnp.float32)[..., None], E4M3).view(jnp.uint8)
    return codes, exponent.astype(jnp.uint8) if scale_type == "e8m0" else (exponent << 23).view(jnp.uint8)


def _to_e2m1(groups: jax.Array, largest: jax.Array) -> tuple[jax.Array, jax.Array]:
    nearest = jnp.maximum(_saturate(largest / 6, E4M3).view(jnp.uint8), 1)
    too_small = 6 * nearest.view(E4M3).astype(jnp.float32) < largest
    scales = jnp.minimum(nearest + too_small.astype(jnp.uint8), 0x7E)
    size, scale = jnp.abs(groups), scales.view(E4M3).astype(jnp.float32)[..., None]
    codes = 8 * jnp.signbit(groups).astype(jnp.uint8)
    for code in range(1, 8):
        halfway = (_E2M1_VALUES[code - 1] + _E2M1_VALUES[code]) / 2 * scale
        codes += (size > halfway if code % 2 else size >= halfway).astype(
            jnp.uint8
        )  # Ties go to the even code.
    # e2m1 has no code for NaN.
    return codes[..., ::2] | codes[..., 1::2] << 4, jnp.where(
        jnp.isnan(groups).any(axis=-1), jnp.uint8(0x7F), scales
    )


def _from_e2m1(pairs: jax.Array) -> jax.Array:
    codes = jax.lax.collapse(jnp.stack([pairs & 15, pairs >> 4], axis=-1), -2).astype(jnp.float32)
    size = codes % 8
    return jnp.where(codes < 8, 1, -1) * jnp.select([size <= 4, size < 7], [size / 2, size - 2], 6)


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

    unquantised = [Format(cache.dtype.name, dtype, 0) for dtype in (jnp.float32, jnp.float64)]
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
