"""A layer's decode state, and where a call's tokens go in it."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jax_mla
from jax_mla.nnx._requests import Requests
from jax_mla.nnx._v4.config import DeepseekV4Config


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DeepseekV4Cache:
    """Two pools of pages. An array that a layer does not need is None."""

    window: jax.Array
    """The recent tokens' rows, on the pages of `window_table`."""
    entry_state: jax.Array | None
    """What the compressor made of those tokens, for groups that are not complete yet. On the same pages."""
    index_state: jax.Array | None
    """The same for the indexer's compressor."""
    entries: jax.Array | None
    """The compressed entries, on the pages of `block_table`."""
    index_keys: jax.Array | None
    """The indexer's key for each entry, on the same pages."""
    kv_format: str | None = dataclasses.field(metadata={"static": True})
    """Of `window` and `entries`."""

    @classmethod
    def empty(
        cls,
        config: DeepseekV4Config,
        dtype: Any,
        pages: int,
        page_size: int,
        window_pages: int,
        kv_format: str | None,
    ) -> "DeepseekV4Cache":
        def rows(pages: int, page_size: int, dim: int, kv_format: str | None) -> jax.Array:
            zeros = jax_mla.init_kv_cache(pages, page_size, kv_format=kv_format or "bf16", dim=dim)
            return zeros if kv_format else zeros.astype(dtype)

        def state(dim: int) -> jax.Array:
            return jnp.zeros((window_pages, page_size, config.span // ratio, 2 * dim), jnp.float32)

        window, ratio = rows(window_pages, page_size, config.head_dim, kv_format), config.compress_ratio
        entry_state = index_state = entries = index_keys = None
        if ratio:
            if page_size % ratio:
                raise ValueError(
                    f"page_size is {page_size}; expected a multiple of the compress_ratio, {ratio}."
                )
            entry_state = state(config.head_dim)
            entries = rows(pages, page_size // ratio, config.head_dim, kv_format)
        if config.indexer:
            index_format = "index_fp8" if window.dtype.itemsize == 1 and config.indexer.dim == 128 else None
            index_state = state(config.indexer.dim)
            index_keys = rows(pages, page_size // ratio, config.indexer.dim, index_format)
        return cls(window, entry_state, index_state, entries, index_keys, kv_format)

    def check(self, config: DeepseekV4Config, ring_pages: int) -> None:
        """Layers of different kinds take turns in a model, so their caches are easily mixed up."""
        page_size = self.window.shape[1]
        ratio = 0 if self.entries is None else page_size // self.entries.shape[1]
        if (ratio, self.index_keys is None) != (config.compress_ratio, config.indexer is None):
            raise ValueError(
                f"cache is that of another kind of layer, with a compress_ratio of {ratio}; expected one "
                "from this layer's init_cache."
            )
        if min(ring_pages, len(self.window)) * page_size < config.lookback:
            raise ValueError(
                f"window_table has {ring_pages} pages for a request, of the cache's {len(self.window)}; "
                f"expected at least {-(-config.lookback // page_size)}, to hold {config.lookback} tokens."
            )


def slots_of(table: jax.Array, page_size: int, request: jax.Array, rows: jax.Array) -> jax.Array:
    """The slots of `rows [n, k]` of the requests `[n]`, or -1 for a negative row. The table is a ring."""
    if table.size == 0:
        return jnp.full_like(rows, -1)
    page = table[request[:, None], rows // page_size % table.shape[1]]
    return jnp.where(rows >= 0, page * page_size + rows % page_size, -1)


def _has_wrong_page(table: jax.Array, first: jax.Array, count: jax.Array, pages: int) -> jax.Array:
    """Whether any of a request's `count` pages from `first` on, around the ring, is outside the pool."""
    is_live = (jnp.arange(table.shape[1])[None] - first[:, None]) % table.shape[1] < count[:, None]
    return (is_live & ((table < 0) | (table >= pages))).any(axis=1)


class Step(NamedTuple):
    """The new tokens of one call. A wrong request's count as padding, so they read and write nothing."""

    request: jax.Array
    """`[tokens]`."""
    positions: jax.Array
    """`[tokens]`. -1 for padding."""
    invalid: jax.Array
    """`[tokens]`."""
    past: jax.Array
    """`[batch]`. How many tokens each request had before."""
    lengths: jax.Array
    """`[batch]`."""
    block_table: jax.Array
    window_table: jax.Array
    page_size: int

    @classmethod
    def of(
        cls,
        config: DeepseekV4Config,
        cache: DeepseekV4Cache,
        requests: Requests,
        window_table: jax.Array,
        tokens: int,
    ) -> "Step":
        (block_table, lengths, boundaries), page_size = requests, cache.window.shape[1]
        assert boundaries is not None
        past = lengths - requests.counts((tokens,))
        first_page = (past - config.lookback + 1).clip(0) // page_size
        wrong = (lengths < 0) | (past < 0)
        wrong |= _has_wrong_page(
            window_table, first_page, (lengths - 1) // page_size + 1 - first_page, len(cache.window)
        )
        if cache.entries is not None:
            live_pages = -(-(lengths // config.compress_ratio) // cache.entries.shape[1])
            wrong |= (lengths - 1) // page_size >= block_table.shape[1]
            wrong |= _has_wrong_page(block_table, jnp.zeros_like(lengths), live_pages, len(cache.entries))
        request, index = requests.owners((tokens,)), jnp.arange(tokens, dtype=jnp.int32)
        is_valid = (request >= 0) & ~wrong[request]
        invalid = ~is_valid & (boundaries[0] <= index) & (index < boundaries.max())
        positions = jnp.where(is_valid, past[request] + requests.offsets((tokens,)), -1)
        return cls(request, positions, invalid, past, lengths, block_table, window_table, page_size)

    @property
    def ring_rows(self) -> int:
        return self.window_table.shape[1] * self.page_size

    def ring_slots(self, request: jax.Array, positions: jax.Array) -> jax.Array:
        return slots_of(self.window_table, self.page_size, request, positions)

    def new_slots(self) -> jax.Array:
        """Where the tokens are kept. Of a chunk that is longer than the ring, only the end is."""
        kept = jnp.where(self.lengths[self.request] - self.positions <= self.ring_rows, self.positions, -1)
        return self.ring_slots(self.request, kept[:, None])[:, 0]
