"""A layer's paged cache."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

import jax_mla
from jax_mla.nnx._config import MLAConfig

_INDEX_FP8_DIM = 128


class LayerCache(NamedTuple):
    rows: jax.Array
    index_keys: jax.Array | None

    @property
    def kv_format(self) -> str | None:
        """The format of `rows`, where their shape alone would leave a doubt."""
        return "fp8" if self.rows.dtype == jnp.float8_e4m3fn else None

    def copy_rows(self, source_slots: ArrayLike, target_slots: ArrayLike) -> "LayerCache":
        """`copy_cache_rows` on every array, as after accepting a branch of drafts. In place if donated."""
        rows = jax_mla.copy_cache_rows(self.rows, source_slots, target_slots, kv_format=self.kv_format)
        if self.index_keys is None:
            return self._replace(rows=rows)
        return type(self)(rows, jax_mla.copy_cache_rows(self.index_keys, source_slots, target_slots))


# These two formats have rows of the same width. The type tells them apart, and passes through `jit`.
class _V41Cache(LayerCache):
    kv_format = "v41"


class _V32NoRopeCache(LayerCache):
    kv_format = "v32_no_rope"


def make_cache(
    config: MLAConfig, dtype: Any, pages: int, page_size: int, kv_format: str | None
) -> LayerCache:
    def plain(dim: int) -> jax.Array:
        return jax_mla.init_kv_cache(pages, page_size, dim=dim).astype(dtype)

    dim = config.kv_rank + config.rope_dim
    rows = (
        plain(dim)
        if kv_format is None
        else jax_mla.init_kv_cache(pages, page_size, kv_format=kv_format, dim=dim)
    )
    if rows.itemsize == jnp.dtype(dtype).itemsize == 2 and rows.dtype != dtype:
        raise ValueError(
            f"kv_format is {kv_format!r}, which cannot hold the layer's {jnp.dtype(dtype)}. Leave it as None."
        )
    index_keys = None
    if config.indexer and not config.indexer.shared:
        if rows.itemsize == 1 and config.indexer.dim == _INDEX_FP8_DIM:
            index_keys = jax_mla.init_kv_cache(pages, page_size, kv_format="index_fp8")
        else:
            index_keys = plain(config.indexer.dim)
    types = {kind.kv_format: kind for kind in (_V41Cache, _V32NoRopeCache)}
    return types.get((kv_format or "").lower(), LayerCache)(rows, index_keys)
