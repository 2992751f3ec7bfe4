"""The attention layer of DeepSeek V4."""

import functools
import os
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

from jax_mla.nnx._arguments import checked, integers, labels
from jax_mla.nnx._checkpoint import Checkpoint, find_layer
from jax_mla.nnx._requests import Requests
from jax_mla.nnx._sharding import MeshAxes, annotate
from jax_mla.nnx._v4.cache import DeepseekV4Cache
from jax_mla.nnx._v4.compressor import Compressor, Indexer
from jax_mla.nnx._v4.config import DeepseekV4Config
from jax_mla.nnx._v4.serving import attend_step
from jax_mla.nnx._v4.training import Flags, attend_sequences
from jax_mla.nnx._v4.weights import MARKERS, WEIGHT_AXES
from jax_mla.nnx._weights import build_and_load


class DeepseekV4Attention(nnx.Module):
    """Causal attention over a sliding window, and over compressed entries if the config has a ratio.

    Args:
      config: The sizes.
      dtype: Of the activations.
      param_dtype: Of the weights. Sinks and position biases are always f32.
      implementation: `"cuda"`, `"xla"`, or None for the kernels where they can run.
      mesh_axes: Those that divide the weights and the caches.
      rngs: For the initial weights.
    """

    def __init__(
        self,
        config: DeepseekV4Config,
        *,
        dtype: Any = jnp.bfloat16,
        param_dtype: Any = jnp.float32,
        implementation: Literal["cuda", "xla"] | None = None,
        mesh_axes: MeshAxes | None = None,
        rngs: nnx.Rngs,
    ):
        self.config, self.dtype, self.implementation = config, dtype, implementation
        options: Any = {"dtype": dtype, "param_dtype": param_dtype, "rngs": rngs}
        linear: Any = functools.partial(nnx.LinearGeneral, use_bias=False, **options)
        norm: Any = functools.partial(
            nnx.RMSNorm, epsilon=config.norm_epsilon, **options | {"dtype": jnp.float32}
        )
        groups = (config.output_groups, config.output_rank)

        self.q_down = linear(config.hidden_size, config.q_rank)
        self.q_norm = norm(config.q_rank)
        self.q_up = linear(config.q_rank, (config.heads, config.head_dim))
        self.head_norm = norm(config.head_dim, use_scale=False)
        self.kv_down = linear(config.hidden_size, config.head_dim)
        self.kv_norm = norm(config.head_dim)
        self.sinks = nnx.Param(jnp.zeros(config.heads, jnp.float32))
        self.output_down = linear(config.heads // config.output_groups * config.head_dim, groups)
        self.output = linear(groups, config.hidden_size, axis=(-2, -1))
        self.compressor: Any = nnx.data(
            Compressor(config, config.head_dim, **options) if config.compress_ratio else None
        )
        self.indexer: Any = nnx.data(Indexer(config, **options) if config.indexer else None)
        self.mesh_axes = (mesh_axes or MeshAxes()).resolved()
        if mesh_axes:
            annotate(self, WEIGHT_AXES, mesh_axes)

    @classmethod
    def from_pretrained(
        cls, folder: str | os.PathLike[str], layer: int | str, *, config: Any = None, **options: Any
    ) -> Self:
        """As `MultiHeadLatentAttention.from_pretrained`, with DeepSeek's tensor names or `transformers`'."""
        checkpoint = Checkpoint(folder)
        marker = next((own for name in checkpoint for own in MARKERS if name.endswith(own)), MARKERS[0])
        number, prefix = find_layer(checkpoint, layer, marker)
        if not isinstance(config, DeepseekV4Config):
            config = DeepseekV4Config.from_hugging_face(
                checkpoint.folder if config is None else config, number
            )
        return build_and_load(cls, config, options, checkpoint, prefix)

    def __call__(
        self,
        x: ArrayLike,
        *,
        positions: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        return_indexer_loss: bool = False,
        dense_warm_up: bool = False,
        deterministic: bool = False,
    ) -> Any:
        """Attention over whole sequences, without a cache. Differentiable.

        Args:
          x: `[batch, len, hidden_size]`.
          positions: `[batch, len]`, for RoPE alone. By default they count from 0 in each document.
          segment_ids: `[batch, len]`. Each run of equal ids is a document of its own.
          return_indexer_loss: Also return `[batch, len]`, the KL divergence that trains the indexer.
          dense_warm_up: The first stage of training an indexer. The layer attends to all complete entries,
            and the indexer's loss runs over them all.
          deterministic: Make all gradients bitwise repeatable.

        Returns:
          `[batch, len, hidden_size]`.
        """
        x = checked("x", x, jnp.floating, "batch len hidden_size", hidden_size=self.config.hidden_size)
        sizes = {"batch": x.shape[0], "len": x.shape[1]}
        if positions is not None:
            positions = integers("positions", positions, "batch len", **sizes)
        if segment_ids is not None:
            segment_ids = labels("segment_ids", segment_ids, "batch len", **sizes)
        if return_indexer_loss and not self.indexer:
            raise ValueError("return_indexer_loss is True, but the config has no indexer.")
        if x.size == 0:
            out, loss = jnp.zeros_like(x, self.dtype), jnp.zeros(x.shape[:2], jnp.float32)
        else:
            flags = Flags(return_indexer_loss, dense_warm_up, deterministic)
            out, loss = attend_sequences(self, x, positions, segment_ids, flags)
        return (out, loss) if return_indexer_loss else out

    def init_cache(
        self, pages: int, page_size: int, window_pages: int, *, kv_format: str | None = None
    ) -> DeepseekV4Cache:
        """Makes a cache of zeros.

        Args:
          pages: For compressed entries, which stay for a request's whole life.
          page_size: The tokens that a page of either kind stands for. A multiple of the `compress_ratio`.
          window_pages: For the requests' rings of recent tokens.
          kv_format: Of the window's rows and the entries, such as `"v4"`. By default the layer's dtype.
        """
        sizes = pages, page_size, window_pages
        make = functools.partial(DeepseekV4Cache.empty, self.config, self.dtype, *sizes, kv_format)
        return jax.jit(make, out_shardings=P(self.mesh_axes.pages))() if self.mesh_axes.pages else make()

    def decode(
        self,
        x: ArrayLike,
        cache: DeepseekV4Cache,
        block_table: ArrayLike,
        window_table: ArrayLike,
        cache_seqlens: ArrayLike,
        *,
        cu_seqlens_q: ArrayLike | None = None,
    ) -> tuple[jax.Array, DeepseekV4Cache]:
        """Writes any number of new tokens into the cache, and attends.

        Args:
          x: `[batch, q_len, hidden_size]`, or `[tokens, hidden_size]` with `cu_seqlens_q`.
          cache: From `init_cache`. Donate it, and it is written in place.
          block_table: `[batch, max_pages]`, the pages of compressed entries.
          window_table: `[batch, ring_pages]`. Position `p` is on the page in column
            `p // page_size % ring_pages`. A ring must hold at least a window.
          cache_seqlens: `[batch]` lengths in tokens, including the new ones.
          cu_seqlens_q: `[batch + 1]` boundaries of ragged requests.

        Returns:
          The output, in `x`'s shape, and the updated cache.
        """
        axes = "batch q_len hidden_size" if cu_seqlens_q is None else "tokens hidden_size"
        x = checked("x", x, jnp.floating, axes, hidden_size=self.config.hidden_size)
        requests = Requests.checked(x, block_table, cache_seqlens, cu_seqlens_q)
        batch = len(requests.lengths)
        window_table = integers("window_table", window_table, "batch ring_pages", batch=batch)
        if not isinstance(cache, DeepseekV4Cache):
            raise TypeError(f"cache is a {type(cache).__name__}; expected the result of init_cache.")
        cache.check(self.config, window_table.shape[1])
        if x.size == 0 or batch == 0:
            return jnp.zeros_like(x, self.dtype), cache
        return attend_step(self, x, cache, requests, window_table)

    def prefill(
        self,
        x: ArrayLike,
        cache: DeepseekV4Cache,
        block_table: ArrayLike,
        window_table: ArrayLike,
        cache_seqlens: ArrayLike,
        cu_seqlens_q: ArrayLike,
    ) -> tuple[jax.Array, DeepseekV4Cache]:
        """`decode` on ragged requests. A chunk may start and end anywhere, and be longer than the ring."""
        return self.decode(x, cache, block_table, window_table, cache_seqlens, cu_seqlens_q=cu_seqlens_q)

    def project(self, x: jax.Array, positions: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The queries' latent, the queries, and the rows that are both key and value."""
        q_latent = self.q_norm(self.q_down(x)).astype(self.dtype)

        def finish(norm: nnx.RMSNorm, vectors: jax.Array) -> jax.Array:
            return self.config.rotate(norm(vectors), positions).astype(self.dtype)

        # Otherwise the gradient would keep f32 copies of the layer's largest array.
        q = jax.checkpoint(finish)(self.head_norm, self.q_up(q_latent))
        return q_latent, q, finish(self.kv_norm, self.kv_down(x))

    def reduce_groups(self, out: jax.Array, positions: jax.Array) -> jax.Array:
        """From attention's `out [tokens, heads, head_dim]`, to the input of `output`."""
        # The values are rotated too. Turning back by the query's position leaves only distances.
        return self.by_group(self.config.rotate(out, -positions))

    def by_group(self, unrotated: jax.Array) -> jax.Array:
        kernel = self.output_down.kernel[...].astype(self.dtype)
        return jnp.einsum("tgi,igr->tgr", unrotated.reshape(len(unrotated), -1, len(kernel)), kernel)
