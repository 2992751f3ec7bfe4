"""The operands and static settings of dense prefill. The varlen functions have a batch of one."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_mla._core import checks
from jax_mla._core.extension import takes_hopper
from jax_mla._core.masks import MAX_TOKENS, MaskRule
from jax_mla._core.operands import Operands, operand

QUERY_AXES = "batch q_len heads columns"
KEY_AXES = "batch kv_len kv_heads columns"
STATISTIC_AXES = "batch q_len heads"


class Columns(NamedTuple):
    """Where `q`, `k` or `v` lies in the last axis of its operand, which may be packed with the others."""

    first: int
    width: int

    def of(self, array: jax.Array) -> jax.Array:
        return array[..., self.first : self.first + self.width]


@dataclasses.dataclass(frozen=True)
class PrefillSettings:
    q: Columns
    k: Columns
    v: Columns
    dim: int
    """Of queries and keys, with their rope parts."""
    scale: float
    rule: MaskRule
    deterministic: bool
    statistics: tuple[str, ...]
    """The results that follow `out`: `lse`, and perhaps `max_logits`."""
    attends_itself: bool
    """Every query is also a key with the same segment and position, so no query or key is left out."""
    hopper: bool = dataclasses.field(default_factory=takes_hopper)


class PrefillOperands(Operands):
    q: jax.Array = operand(jnp.floating, QUERY_AXES)
    q_rope: jax.Array | None = operand(jnp.floating, QUERY_AXES, default=None)
    k: jax.Array = operand(jnp.floating, KEY_AXES)
    k_rope: jax.Array | None = operand(jnp.floating, "batch kv_len rope_heads columns", default=None)
    """Has `k`'s heads, or one for all."""
    v: jax.Array = operand(jnp.floating, KEY_AXES)
    sink: jax.Array | None = operand(jnp.float32, "heads", default=None)
    descales: jax.Array | None = operand(jnp.float32, "pair", default=None)
    """With FP8 inputs: the factors on the scores, and on the values."""
    cu_seqlens_q: jax.Array | None = operand(jnp.int32, "batch boundaries", default=None)
    """Without boundaries, each row of the batch is one sequence."""
    cu_seqlens_kv: jax.Array | None = operand(jnp.int32, "batch boundaries", default=None)
    q_segments: jax.Array | None = operand(jnp.int32, "batch q_len", default=None)
    kv_segments: jax.Array | None = operand(jnp.int32, "batch kv_len", default=None)
    q_positions: jax.Array | None = operand(jnp.int32, "batch q_len", default=None)
    kv_positions: jax.Array | None = operand(jnp.int32, "batch kv_len", default=None)
    mask: jax.Array | None = operand(jnp.uint32, "mask_batch q_len words", default=None)
    """As `bitmask` packs it. Has `q`'s batch, or one row for all."""
    query_shard: jax.Array | None = operand(jnp.int32, "pair", default=None)
    """On a shard of the queries: the index of its first, and the number on all shards."""

    @property
    def q_len(self) -> int:
        return self.q.shape[1]

    @property
    def kv_len(self) -> int:
        return self.k.shape[1]

    @property
    def sequences_in_a_row(self) -> int:
        return 1 if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[1] - 1

    @property
    def has_tags(self) -> bool:
        """Whether any segments or positions are given."""
        return any(x is not None for x in (self.q_segments, self.q_positions, self.kv_positions))

    @property
    def is_fp8(self) -> bool:
        return self.q.dtype == checks.E4M3

    @property
    def out_dtype(self) -> np.dtype:
        return np.dtype(jnp.bfloat16) if self.is_fp8 else self.q.dtype

    def widened(self) -> Self:
        """With FP8 inputs as bf16, which holds them exactly."""
        return jax.tree.map(lambda x: x.astype(jnp.bfloat16) if x.dtype == checks.E4M3 else x, self)

    def check_sizes(self) -> None:
        checks.expect_at_most("The number of tokens", max(self.q_len, self.kv_len), MAX_TOKENS)
        rows = max(len(x) * x.shape[1] * x.shape[2] for x in (self.q, self.k))
        checks.expect_at_most("batch * tokens * heads", rows, 2**30)


class BackwardOperands(PrefillOperands):
    """Its results are the gradients of `q`, any `q_rope`, `k`, any `k_rope` (for each kv head) and `v`."""

    d_out: jax.Array = operand(jnp.floating, QUERY_AXES)
    lse: jax.Array = operand(jnp.float32, STATISTIC_AXES)
    delta: jax.Array = operand(jnp.float32, STATISTIC_AXES)
    """What the gradient of each weight is measured against; see `Cotangents`."""
