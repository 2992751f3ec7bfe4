"""Rotary position embeddings, and the ways in which models stretch them to longer contexts."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def _mscale(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


@dataclasses.dataclass(frozen=True)
class Yarn:
    """YaRN (Peng et al., 2023): stretches the slow rotations by `factor`. Fields are as in `config.json`."""

    factor: float
    original_max_position_embeddings: int
    beta_fast: float = 32
    beta_slow: float = 1
    mscale: float = 0
    mscale_all_dim: float = 0
    attention_factor: float | None = None
    truncate: bool = True

    @property
    def rotation_gain(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return _mscale(self.factor, self.mscale) / _mscale(self.factor, self.mscale_all_dim)
        return _mscale(self.factor, 1)

    def stretch(self, pairs: int, theta: float) -> np.ndarray:
        """The factor on each pair's frequency."""
        # Where in the pairs the original context holds that many turns.
        fast, slow = (
            pairs * math.log(self.original_max_position_embeddings / (2 * math.pi * turns), theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            fast, slow = math.floor(fast), math.ceil(slow)
        fast, slow = max(fast, 0), min(slow, 2 * pairs - 1)
        return np.interp(np.arange(pairs), [fast, max(slow, fast + 1e-3)], [1, 1 / self.factor])


@dataclasses.dataclass(frozen=True)
class LongRope:
    """LongRoPE (Ding et al., 2024): a divisor for each pair's frequency. Fields are as in `config.json`.

    A sequence takes `long_factor` once it outgrows the original context, and `short_factor` until then.
    """

    factor: float
    original_max_position_embeddings: int
    short_factor: tuple[float, ...]
    long_factor: tuple[float, ...]
    mscale_all_dim: float = 0
    attention_factor: float | None = None

    def __post_init__(self) -> None:
        for name in ("short_factor", "long_factor"):  # A config is static, so it cannot hold lists.
            object.__setattr__(self, name, tuple(getattr(self, name)))

    @property
    def rotation_gain(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        return math.sqrt(1 + math.log(max(self.factor, 1), self.original_max_position_embeddings))


_SCALINGS: dict[str, Any] = {"default": None, "yarn": Yarn, "deepseek_yarn": Yarn, "longrope": LongRope}


@dataclasses.dataclass(frozen=True)
class Rope:
    dim: int
    theta: float = 10000
    interleaved: bool = True
    """Whether neighbouring columns rotate together, or the two halves."""
    scaling: Yarn | LongRope | None = None

    def __post_init__(self) -> None:
        if self.dim % 2:
            raise ValueError(f"rope_dim is {self.dim}; expected an even number.")
        if isinstance(self.scaling, LongRope):
            counts = len(self.scaling.short_factor), len(self.scaling.long_factor)
            if counts != (self.dim // 2,) * 2:
                raise ValueError(f"LongRope has {counts} factors; expected {self.dim // 2} of each kind.")

    @classmethod
    def from_hugging_face(cls, dim: int, parameters: Mapping[str, Any], interleaved: bool = True) -> "Rope":
        """From what `rope_parameters` finds in a config."""
        if (name := parameters["rope_type"]) not in _SCALINGS:
            raise ValueError(f"The config's rope type is {name!r}; expected one of {', '.join(_SCALINGS)}.")
        scaling = None
        if kind := _SCALINGS[name]:
            fields = {field.name: field.default for field in dataclasses.fields(kind)}
            values = {key: parameters.get(key, default) for key, default in fields.items()}
            if missing := [key for key, value in values.items() if value is dataclasses.MISSING]:
                raise ValueError(f"The config's rope type is {name!r}, but it has no {', '.join(missing)}.")
            scaling = kind(**values)
        return cls(dim, parameters["rope_theta"], interleaved, scaling)

    @property
    def logit_gain(self) -> float:
        """What the scaling multiplies the softmax scale by."""
        return _mscale(self.scaling.factor, self.scaling.mscale_all_dim) ** 2 if self.scaling else 1

    def cos_sin(self, positions: jax.Array, last: jax.Array | None = None) -> tuple[jax.Array, jax.Array]:
        """f32 `[*positions, dim // 2]`. LongRoPE needs `last`, the last position of each token's sequence."""
        pairs, scaling = self.dim // 2, self.scaling
        base = float(self.theta) ** (-np.arange(pairs) / pairs)

        def angles_at(frequencies: np.ndarray) -> jax.Array:
            row = np.expand_dims(frequencies.astype(np.float32), tuple(range(positions.ndim)))
            return positions[..., None].astype(jnp.float32) * row

        if isinstance(scaling, LongRope):
            assert last is not None
            is_long = last[..., None] >= scaling.original_max_position_embeddings
            long, short = angles_at(base / scaling.long_factor), angles_at(base / scaling.short_factor)
            angles = jnp.where(is_long, long, short)
        else:
            angles = angles_at(base * scaling.stretch(pairs, self.theta) if scaling else base)
        gain = scaling.rotation_gain if scaling else 1
        return gain * jnp.cos(angles), gain * jnp.sin(angles)

    def rotate(self, x: jax.Array, positions: jax.Array, last: jax.Array | None = None) -> jax.Array:
        """Rotates `x [*positions, ..., dim]`. The result has the pairs' first members first."""
        cos, sin = (
            jnp.expand_dims(part, range(positions.ndim, x.ndim - 1)) for part in self.cos_sin(positions, last)
        )
        wide = jnp.float64 if x.dtype == jnp.float64 else jnp.float32
        halves = (x[..., 0::2], x[..., 1::2]) if self.interleaved else jnp.split(x, 2, axis=-1)
        first, second, cos, sin = (part.astype(wide) for part in (*halves, cos, sin))
        rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
        return rotated.astype(x.dtype)
