"""Masks by position: causal, window and chunk."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_mla._core import checks

MAX_TOKENS = 2**29 - 1
"""In a row of dense prefill. It leaves room in int32 to add any distance of a mask to a token's index."""
UNBOUNDED = 2**30 - 1


class MaskRule(NamedTuple):
    """Causal, window and chunk masks together: how far a position sees each way, within its chunk."""

    before: int
    after: int
    chunk: int
    """Zero for none."""

    @classmethod
    def from_arguments(cls, causal: Any, window: Any, chunk: Any) -> "MaskRule":
        distance = UNBOUNDED if window is None else min(checks.static_int("window", window, 1) - 1, UNBOUNDED)
        chunk = 0 if chunk is None else min(checks.static_int("chunk", chunk, 1), MAX_TOKENS + 1)
        return cls(distance, 0 if checks.static_flag("causal", causal) else distance, chunk)

    @property
    def is_local(self) -> bool:
        """Whether there is a window or a chunk."""
        return self.before < UNBOUNDED or self.chunk > 0

    def attributes(self) -> dict[str, int]:
        """As the kernels' handlers take it."""
        return {f"mask_{name}": value for name, value in self._asdict().items()}

    def transposed(self) -> "MaskRule":
        """The rule by which keys see queries."""
        return MaskRule(self.after, self.before, self.chunk)

    def first_and_last(self, position: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The first and the last position that `position` sees. Both rise with it, over all of int32."""
        before: Any = self.before
        after: Any = self.after
        if self.chunk:
            offset = position % self.chunk
            before, after = jnp.minimum(before, offset), jnp.minimum(after, self.chunk - 1 - offset)
        first = jnp.maximum(position, checks.INT32_MIN + before) - before
        last = jnp.minimum(position, checks.INT32_MAX - after) + after
        return (
            jnp.where(before == UNBOUNDED, checks.INT32_MIN, first),
            jnp.where(after == UNBOUNDED, checks.INT32_MAX, last),
        )

    def visible(self, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The half-open interval that a token sees, where positions are indices into a sequence."""
        first, last = self.first_and_last(index)
        return jnp.maximum(first, -UNBOUNDED), jnp.minimum(last, UNBOUNDED) + 1


NO_MASK = MaskRule(UNBOUNDED, UNBOUNDED, 0)
