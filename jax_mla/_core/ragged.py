"""Sequences that are laid end to end. Every function reads their boundaries here."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_mla._core.mesh import replicated


class Ranges(NamedTuple):
    """The tokens of each sequence, `[..., sequences]`."""

    start: jax.Array
    length: jax.Array
    invalid: jax.Array

    @classmethod
    def from_boundaries(cls, boundaries: jax.Array, tokens: Any) -> "Ranges":
        """Ranges ascend and lie within the tokens. A sequence that had to be moved for that is invalid."""
        ascending = _ascending(boundaries, tokens)
        moved = ascending != boundaries
        return cls(ascending[..., :-1], jnp.diff(ascending), moved[..., :-1] | moved[..., 1:])


def _ascending(boundaries: jax.Array, tokens: Any) -> jax.Array:
    return jax.lax.cummax(boundaries.clip(0, tokens), axis=boundaries.ndim - 1)


class RaggedTokens(NamedTuple):
    """For each token, `[tokens]`, its request and its place there."""

    request: jax.Array
    """One past the last for padding."""
    request_size: jax.Array
    """How many tokens the request has. Zero for padding."""
    place: jax.Array
    invalid: jax.Array

    @classmethod
    def from_boundaries(cls, boundaries: jax.Array, tokens: int) -> "RaggedTokens":
        boundaries, token = replicated(boundaries), jnp.arange(tokens, dtype=jnp.int32)
        method = "compare_all" if len(boundaries) <= 256 else "scan_unrolled"
        passed = jnp.searchsorted(_ascending(boundaries, tokens), token, side="right", method=method)
        request = (passed - 1) % len(boundaries)
        start, size, invalid = (of_requests(x, request) for x in Ranges.from_boundaries(boundaries, tokens))
        return cls(request, size, token - start, invalid)


def of_requests(values: jax.Array, request: jax.Array) -> jax.Array:
    """Each token's entry of `values [batch]`. Padding gets zero."""
    return jnp.pad(replicated(values), (0, 1))[request]
