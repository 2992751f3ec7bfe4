"""The operands and static settings of decode. The class of the operands says which mode a call has."""

import dataclasses
import enum
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from jax_mla._cache.call import CACHE_AXES, expect_few_enough_slots
from jax_mla._cache.formats import Format
from jax_mla._core import checks
from jax_mla._core.extension import takes_hopper
from jax_mla._core.masks import MaskRule
from jax_mla._core.operands import Operands, operand

OUT_AXES = "batch q_len heads dim_v"
STATISTIC_AXES = "batch heads q_len"


class Mode(enum.Enum):
    DENSE = "dense"
    RAGGED = "ragged"
    SPARSE = "sparse"
    SPARSE_PREFILL = "sparse_prefill"

    @property
    def statistics(self) -> tuple[str, ...]:
        """The results that follow `out`."""
        return ("lse", "max_logits") if self is Mode.SPARSE_PREFILL else ("lse",)


@dataclasses.dataclass(frozen=True)
class DecodeSettings:
    dim: int
    dim_v: int
    scale: float
    rule: MaskRule
    formats: tuple[Format, ...]
    """Of the cache, and of the extra one if there is any."""
    contiguous: bool = False
    """Request `i` has page `i`, and no page is spare. The cache is then sharded with the batch."""
    batch_invariant: bool = False
    hopper: bool = dataclasses.field(default_factory=takes_hopper)


class PlanOperands(Operands):
    lengths: jax.Array = operand(jnp.int32, "batch")
    """How many keys each request has."""


class DecodeOperands(Operands):
    mode: ClassVar[Mode]

    q: jax.Array = operand(jnp.floating, "batch q_len heads dim")
    """The whole query, or its nope part."""
    q_rope: jax.Array | None = operand(jnp.floating, "batch q_len heads rope_dim", default=None)
    cache: jax.Array = operand(jnp.number, CACHE_AXES)
    sink: jax.Array | None = operand(jnp.float32, "heads", default=None)
    descale_q: jax.Array | None = operand(jnp.float32, "one", default=None)
    descale_k: jax.Array | None = operand(jnp.float32, "one", default=None)

    def q_parts(self) -> list[jax.Array]:
        return [self.q] if self.q_rope is None else [self.q, self.q_rope]

    def caches(self) -> list[jax.Array]:
        return [self.cache]

    def check_sizes(self) -> None:
        checks.expect_few_enough_queries(self.q)
        for cache in self.caches():
            expect_few_enough_slots(cache)


class DenseOperands(DecodeOperands):
    """Each request attends to the keys on its pages."""

    mode = Mode.DENSE

    table: jax.Array = operand(jnp.int32, "batch max_pages")
    lengths: jax.Array = operand(jnp.int32, "batch")
    """How many keys each request has."""
    starts: jax.Array | None = operand(jnp.int32, "batch", default=None)
    """Keys before this position are skipped."""
    bounds: jax.Array | None = operand(jnp.int32, "batch q_len pair", default=None)
    """Each query's half-open interval of keys, in place of the mask rule."""
    tree: jax.Array | None = operand(jnp.bool_, "batch q_len new_keys", default=None)
    """Which of its request's last keys each query sees."""
    prefix: jax.Array | None = operand(jnp.int32, "one", default=None)
    """A hint: the number of leading keys that all requests have on the same pages."""
    cuts: jax.Array | None = operand(jnp.int32, "cuts pair", default=None)
    """A hint: where a plan splits the work."""
    stamp: jax.Array | None = operand(jnp.int32, "pair", default=None)
    """The sizes that the plan was made for."""

    @property
    def capacity(self) -> int:
        """The length of the longest valid request."""
        (batch, max_pages), (pages, page_size, _, _) = self.table.shape, self.cache.shape
        return max_pages * page_size if batch and pages else 0


class RaggedOperands(DenseOperands):
    """Operands with a `q_len` axis have one row for each token, and a `q_len` of 1."""

    mode = Mode.RAGGED

    cu_seqlens_q: jax.Array = operand(jnp.int32, "boundaries")


class KeyList(NamedTuple):
    cache: jax.Array
    indices: jax.Array
    topk_length: jax.Array | None


class SparseOperands(DecodeOperands):
    """Each query attends to the slots that are listed for it, in one cache or two."""

    mode = Mode.SPARSE

    indices: jax.Array = operand(jnp.int32, "batch q_len topk")
    topk_length: jax.Array | None = operand(jnp.int32, "batch", default=None)
    """How many leading indices count."""
    extra_cache: jax.Array | None = operand(jnp.number, "extra_pages page_size one row", default=None)
    extra_indices: jax.Array | None = operand(jnp.int32, "batch q_len extra_topk", default=None)
    extra_topk_length: jax.Array | None = operand(jnp.int32, "batch", default=None)

    def key_lists(self) -> list[KeyList]:
        first = KeyList(self.cache, self.indices, self.topk_length)
        if self.extra_cache is None or self.extra_indices is None:
            return [first]
        return [first, KeyList(self.extra_cache, self.extra_indices, self.extra_topk_length)]

    def caches(self) -> list[jax.Array]:
        return [keys.cache for keys in self.key_lists()]


class SparsePrefillOperands(SparseOperands):
    """Each query is a request with one token, and each key a page."""

    mode = Mode.SPARSE_PREFILL
