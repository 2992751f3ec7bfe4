"""A small language model over bytes, which the other examples train and serve."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jax_mla.nnx import LayerCache, MeshAxes, MLAConfig, MultiHeadLatentAttention

VOCABULARY, PAGE_SIZE = 256, 16


class Block(nnx.Module):
    def __init__(self, width: int, heads: int, mesh_axes: MeshAxes | None, **options: Any):
        config = MLAConfig(width, heads, q_rank=None, kv_rank=256, nope_dim=64, rope_dim=32, value_dim=64)
        self.attention_norm = nnx.RMSNorm(width, **options)
        self.attention = MultiHeadLatentAttention(config, mesh_axes=mesh_axes, **options)
        self.feed_forward = nnx.Sequential(
            nnx.RMSNorm(width, **options),
            nnx.Linear(width, 4 * width, **options),
            nnx.gelu,
            nnx.Linear(4 * width, width, **options),
        )


class LanguageModel(nnx.Module):
    def __init__(self, layers: int, width: int, heads: int = 4, mesh_axes: MeshAxes | None = None):
        # A CPU is faster in f32.
        options: Any = {
            "dtype": jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16,
            "rngs": nnx.Rngs(0),
        }
        self.embedding = nnx.Embed(VOCABULARY, width, **options)
        self.blocks = nnx.List(Block(width, heads, mesh_axes, **options) for _ in range(layers))
        self.head = nnx.Sequential(nnx.RMSNorm(width, **options), nnx.Linear(width, VOCABULARY, **options))

    def _logits(self, tokens: jax.Array, attend: Callable[[int, jax.Array], jax.Array]) -> jax.Array:
        x = self.embedding(tokens)
        for index, block in enumerate(self.blocks):
            x += attend(index, block.attention_norm(x))
            x += block.feed_forward(x)
        return self.head(x).astype(jnp.float32)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """The logits that follow each of `tokens [batch, len]`."""
        return self._logits(tokens, lambda index, x: self.blocks[index].attention(x))

    def init_caches(self, pages: int) -> list[LayerCache]:
        return [block.attention.init_cache(pages, PAGE_SIZE) for block in self.blocks]

    def extend(
        self,
        caches: list[LayerCache],
        tokens: jax.Array,
        table: jax.Array,
        lengths: jax.Array,
        boundaries: jax.Array,
        tree_mask: jax.Array | None = None,
    ) -> tuple[jax.Array, list[LayerCache]]:
        """Adds ragged `tokens` to the caches, and returns the likeliest token after each."""
        caches = list(caches)

        def attend(index: int, x: jax.Array) -> jax.Array:
            out, caches[index] = self.blocks[index].attention.decode(
                x, caches[index], table, lengths, cu_seqlens_q=boundaries, tree_mask=tree_mask
            )
            return out

        return self._logits(tokens, attend).argmax(axis=-1), caches


@jax.jit
def shortfall(model: LanguageModel, tokens: jax.Array) -> jax.Array:
    """Without a cache: how far the logit of each token after the first is below the best."""
    logits = model(tokens[:, :-1])
    return logits.max(axis=-1) - jnp.take_along_axis(logits, tokens[:, 1:, None], axis=-1)[..., 0]
