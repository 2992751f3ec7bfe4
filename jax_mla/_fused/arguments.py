"""What a caller says about a projection. Arrays may be traced; all other fields are static."""

import dataclasses
from typing import Literal

import jax
from jax.typing import ArrayLike, DTypeLike

Pairing = Literal["halves", "interleaved", "deinterleaved"]


_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Columns:
    """Some columns of a wider product. They are read in place, whereas a slice would be a copy."""

    product: ArrayLike
    """`[tokens, width]`. Or `[terms, tokens, width]`: the partial sums of a product that was split over its
    inner axis, which are added up."""
    start: int = dataclasses.field(metadata=_STATIC)
    shape: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    """Of a token's columns: `(dim,)` or `(heads, dim)`."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pooled:
    """DeepSeek V4's compressed entries `[tokens, dim]`: for each column, a softmax-weighted mean."""

    state: ArrayLike
    """`[rows, series, 2 * dim]`: values, and then the gates that are their logits."""
    members: ArrayLike
    """`[tokens, series * ratio]` rows of `state`. The first `ratio` give their first series, and so on.
    A row outside it is absent. An entry without members is 0."""
    bias: ArrayLike
    """`[ratio, series, dim]`, added to the gates."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Norm:
    """`gain * (weight * x / sqrt(mean(x ** 2) + epsilon) + bias)`, over the last axis."""

    weight: ArrayLike | None = None
    bias: ArrayLike | None = None
    epsilon: float = dataclasses.field(default=1e-6, metadata=_STATIC)
    centred: bool = dataclasses.field(default=False, metadata=_STATIC)
    """Subtracts the mean first, which makes an RMS norm a layer norm."""
    gain: float = dataclasses.field(default=1.0, metadata=_STATIC)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rotation:
    """RoPE on a row's last `2 * pairs` columns. One step's tables serve all layers."""

    cos: ArrayLike
    """`[tokens, pairs]`."""
    sin: ArrayLike
    pairing: Pairing = dataclasses.field(default="interleaved", metadata=_STATIC)
    """`"interleaved"` pairs neighbours, and `"halves"` column `i` with `i + pairs`. `"deinterleaved"` pairs
    neighbours and stores the result as halves, as `transformers` does for DeepSeek V3."""
    leading: bool = dataclasses.field(default=False, metadata=_STATIC)
    """Rotates the first columns instead, as DeepSeek V3.2's indexer does."""


Values = ArrayLike | Columns


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Projection:
    """The result of a product, and the steps that follow it, in the order of these fields."""

    values: Values | tuple[Values, Values] | Pooled
    """`[tokens, dim]` or `[tokens, heads, dim]`. A pair `(nope, rope)` is joined."""
    norm: Norm | None = None
    """Of a pair, it covers the first part."""
    rotation: Rotation | None = None
    k_up: ArrayLike | None = None
    """`[rank, heads, dim]`. The keys' expansion, to absorb. Queries become `[tokens, heads, rank]`."""
    k_cache: ArrayLike | None = None
    """Takes the rows, and is then the result. The next three are as in `concat_and_cache_mla`."""
    slot_mapping: ArrayLike | None = None
    kv_format: str | None = dataclasses.field(default=None, metadata=_STATIC)
    scale: ArrayLike | None = None
    dtype: DTypeLike | None = dataclasses.field(default=None, metadata=_STATIC)
    """What the rows are rounded to, once, after the rotation. By default that of `values`."""
