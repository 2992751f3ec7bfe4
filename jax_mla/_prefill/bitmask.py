"""A choice of keys for each query, packed into bits.

The bits are uint32 `[batch, q_len, words]`. Key `j` is bit `j % 32` of word `j // 32`. Rows are padded with
zeros to a multiple of 16 bytes.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jax_mla._core.axes import Axes
from jax_mla._core.backend import Backend, on_backend
from jax_mla._core.ffi import call_kernel
from jax_mla._core.operands import Operands, Results, operand
from jax_mla._core.sharding import distribute
from jax_mla._core.vmap import fold_vmap

WORD_BITS = 32
_ROW_ALIGNMENT = 128


class _Choice(Operands):
    """Holds one of the first two."""

    bools: jax.Array | None = operand(jnp.bool_, "batch q_len kv_len", default=None)
    indices: jax.Array | None = operand(jnp.int32, "batch q_len topk", default=None)
    ends: jax.Array | None = operand(jnp.int32, "q_len", default=None)
    """Another mask hides the keys from here on, so their bits may be anything."""

    @property
    def rows(self) -> jax.Array:
        return next(x for x in (self.bools, self.indices) if x is not None)


def pack_bools(mask: jax.Array, backend: Backend, causal: bool = False) -> jax.Array:
    """`causal` spares reading the keys that a causal mask on the default positions hides."""
    _, q_len, kv_len = mask.shape
    ends = jnp.asarray(np.arange(kv_len - q_len, kv_len) + 1, jnp.int32) if causal else None
    return _pack(_Choice(bools=mask, ends=ends), kv_len, backend)


def pack_indices(indices: jax.Array, kv_len: int, backend: Backend) -> jax.Array:
    """Skips indices outside `[0, kv_len)`."""
    return _pack(_Choice(indices=indices), kv_len, backend)


def unpack(bits: jax.Array, keys: jax.Array) -> jax.Array:
    """bool `[batch, q_len, len(keys)]`: whether each query chose these keys."""
    words = jnp.take(bits, keys // WORD_BITS, axis=2, fill_value=0)
    return words >> (keys % WORD_BITS).astype(jnp.uint32)[None, None] & 1 != 0


@functools.partial(jax.jit, static_argnums=(1, 2))
def _pack(choice: _Choice, kv_len: int, backend: Backend) -> jax.Array:
    axes = Axes.of(choice, ["batch q_len words"], "batch q_len")
    on_cuda, on_xla = (functools.partial(pack, kv_len=kv_len) for pack in (_pack_with_kernel, _pack_with_xla))
    on_platform = on_backend(backend, fold_vmap(on_cuda, axes), on_xla)
    return distribute(lambda shard, _: on_platform(shard), axes, (kv_len, backend))(choice)[0]


def _words(kv_len: int) -> int:
    return (kv_len + -kv_len % _ROW_ALIGNMENT) // WORD_BITS


def _pack_with_kernel(choice: _Choice, kv_len: int) -> Results:
    rows = choice.rows
    bits = jax.ShapeDtypeStruct((*rows.shape[:2], _words(kv_len)), jnp.uint32)
    if rows.size == 0 or kv_len == 0:
        return (jnp.zeros(bits.shape, bits.dtype),)
    return tuple(
        call_kernel(
            "jax_mla_pack_mask", {"choice": rows, "ends": choice.ends}, {"bits": bits}, {"kv_len": kv_len}
        ).values()
    )


def _pack_with_xla(choice: _Choice, kv_len: int) -> Results:
    def from_bools(row: jax.Array) -> jax.Array:
        flags = jnp.pad(row, (0, -kv_len % _ROW_ALIGNMENT)).reshape(_words(kv_len), WORD_BITS)
        return (flags.astype(jnp.uint32) << jnp.arange(WORD_BITS, dtype=jnp.uint32)[None]).sum(
            axis=1, dtype=jnp.uint32
        )

    def from_indices(row: jax.Array) -> jax.Array:
        # XLA scatters with sums, in which a repeat would carry into the next bit.
        keys = jnp.sort(row)
        counts = (keys != jnp.pad(keys, (1, 0), constant_values=-1)[:-1]) & (keys >= 0) & (keys < kv_len)
        bits = counts.astype(jnp.uint32) << (keys % WORD_BITS).astype(jnp.uint32)
        return jax.ops.segment_sum(bits, keys // WORD_BITS, _words(kv_len))

    rows = choice.rows
    return (jax.vmap(jax.vmap(from_bools if choice.indices is None else from_indices))(rows),)
