"""The operands and static settings of the top-k and the indexer."""

import math
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jax_mla._cache.call import CACHE_AXES, expect_few_enough_slots
from jax_mla._cache.formats import Format
from jax_mla._core import checks
from jax_mla._core.operands import Operands, operand

Part = TypeVar("Part")


class TopKOperands(Operands):
    scores: jax.Array = operand(jnp.floating, "batch width")
    starts: jax.Array | None = operand(jnp.int32, "batch", default=None)
    """With `ends`, the half-open interval that each row chooses from."""
    ends: jax.Array | None = operand(jnp.int32, "batch", default=None)

    def check_sizes(self) -> None:
        *leading, width = self.scores.shape
        checks.expect_at_most("The number of scores in a row", width, checks.MAX_KEYS)
        checks.expect_at_most("The number of rows", math.prod(leading), checks.MAX_TOPK - 1)


class IndexerSettings(NamedTuple):
    topk: int
    kv_format: Format
    shares_keys: bool
    """Whether there are more queries than requests."""
    returns_slots: bool = False
    returns_scores: bool = False

    def asked_for(self, positions: Part, slots: Part, scores: Part) -> tuple[Part, ...]:
        """Those of the three that are results, in their order."""
        return positions, *[slots] * self.returns_slots, *[scores] * self.returns_scores


class IndexerOperands(Operands):
    """A row is a request, or with ragged queries, a token. Packed keys are a cache with one on each page."""

    q: jax.Array = operand(jnp.floating, "batch q_len heads dim")
    weights: jax.Array = operand(jnp.float32, "batch q_len heads")
    ends: jax.Array = operand(jnp.int32, "batch q_len")
    """How many of its request's leading keys each query chooses from."""
    sources: jax.Array | None = operand(jnp.int32, "batch", default=None)
    """Where each row's keys are: its row of the table, or its first packed key. By default, its own row."""
    table: jax.Array | None = operand(jnp.int32, "requests max_pages", default=None)
    """None for packed keys."""
    keys: jax.Array = operand(jnp.number, CACHE_AXES)
    scales: jax.Array | None = operand(jnp.float32, "pages", default=None)
    """Of packed FP8 keys."""

    @property
    def capacity(self) -> int:
        """The most keys that a query can have."""
        return len(self.keys) if self.table is None else self.table.shape[1] * self.keys.shape[1]

    def check_sizes(self) -> None:
        checks.expect_few_enough_queries(self.q)
        expect_few_enough_slots(self.keys)
        if self.table is None:
            checks.expect_at_most("tokens_kv", len(self.keys), checks.MAX_KEYS)


class ScoreOperands(IndexerOperands):
    """The same for a flat list of tokens, as the back ends take them."""

    q: jax.Array = operand(jnp.floating, "batch heads dim")
    weights: jax.Array = operand(jnp.float32, "batch heads")
    ends: jax.Array = operand(jnp.int32, "batch")
    sources: jax.Array = operand(jnp.int32, "batch")
