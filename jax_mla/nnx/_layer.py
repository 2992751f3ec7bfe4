"""The attention layer of DeepSeek V2, V3 and V3.2, and of the models that follow them."""

import functools
import operator
import os
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

from jax_mla.nnx import _serving, _training
from jax_mla.nnx._arguments import checked, integers, labels
from jax_mla.nnx._cache import LayerCache, make_cache
from jax_mla.nnx._checkpoint import Checkpoint, find_layer
from jax_mla.nnx._config import MLAConfig
from jax_mla.nnx._projections import Projections
from jax_mla.nnx._requests import Requests
from jax_mla.nnx._weights import MARKER, build_and_load


class MultiHeadLatentAttention(Projections):
    """Causal multi-head latent attention, sparse if the config has an indexer.

    Args:
      config: The sizes.
      dtype: Of the activations.
      param_dtype: Of the weights. For inference, make it `dtype`, or every call converts them.
      implementation: `"cuda"`, `"xla"`, or None for the kernels where they can run.
      mesh_axes: Annotates the weights, and shards them on the current mesh.
      rngs: For the initial weights.
    """

    @classmethod
    def from_pretrained(
        cls, folder: str | os.PathLike[str], layer: int | str, *, config: Any = None, **options: Any
    ) -> Self:
        """Builds and loads one layer of a Hugging Face checkpoint, reading only its tensors.

        Args:
          folder: With `config.json` and safetensors files.
          layer: Its number, or its name, such as `"model.layers.0.self_attn"`.
          config: Replaces the folder's: an `MLAConfig`, or what `MLAConfig.from_hugging_face` takes.
          **options: For the constructor. `param_dtype` defaults to `dtype`, which suits inference.
        """
        checkpoint = Checkpoint(folder)
        number, prefix = find_layer(checkpoint, layer, MARKER)
        if not isinstance(config, MLAConfig):
            config = MLAConfig.from_hugging_face(checkpoint.folder if config is None else config, number)
        return build_and_load(cls, config, options, checkpoint, prefix)

    def __call__(
        self,
        x: ArrayLike,
        *,
        positions: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        permuted: bool = False,
        indices: ArrayLike | None = None,
        return_indexer_loss: bool = False,
        return_indices: bool = False,
        return_max_logits: bool = False,
        dense_warm_up: bool = False,
        deterministic: bool = False,
    ) -> Any:
        """Attention over whole sequences, without a cache. Differentiable.

        Args:
          x: `[batch, len, hidden_size]`.
          positions: `[batch, len]`, for RoPE alone unless `permuted`. By default 0, 1, 2 and so on.
          segment_ids: `[batch, len]`. Each run of equal ids is a document of its own.
          permuted: The tokens come in any order, such as a load-balanced one. A document is then all tokens
            with one id, and `positions` orders them.
          indices: `[batch, len, topk]`, from an earlier layer. They replace the indexer's choice.
          return_indexer_loss: Also return `[batch, len]`, the KL divergence that trains the indexer.
          return_indices: Also return each query's keys, as indices along `len`, padded with -1.
          return_max_logits: Also return f32 `[batch, len, heads]`, the largest scaled logits.
          dense_warm_up: The first stage of training an indexer. The layer attends to all earlier tokens,
            whatever is chosen, and the indexer's loss runs over them all.
          deterministic: Make all gradients bitwise repeatable.

        Returns:
          `[batch, len, hidden_size]`, and then any further results in the order above.
        """
        x, axes = self._checked(x, "batch len"), "batch len"
        if permuted and positions is None:
            raise ValueError("permuted is True, but there are no positions to give the order; pass them.")
        if return_indexer_loss and not self.indexer:
            raise ValueError("return_indexer_loss is True, but the layer has no indexer.")
        if segment_ids is not None:
            segment_ids = labels("segment_ids", segment_ids, axes, batch=x.shape[0], len=x.shape[1])
        positions, indices = self._for_tokens(
            x, axes, positions, indices, return_indices, needs_indices=return_indices or not dense_warm_up
        )
        batch = _training.Batch(x, positions, segment_ids, indices)
        flags = _training.Flags(
            permuted, return_indexer_loss, return_indices, return_max_logits, dense_warm_up, deterministic
        )
        out, *others = (part for part in _training.attend(self, batch, flags) if part is not None)
        return (out, *others) if others else out

    def init_cache(self, pages: int, page_size: int, *, kv_format: str | None = None) -> LayerCache:
        """`kv_format` is that of the latent rows; by default they have the layer's dtype."""
        make = functools.partial(make_cache, self.config, self.dtype, pages, page_size, kv_format)
        return jax.jit(make, out_shardings=P(self.mesh_axes.pages))() if self.mesh_axes.pages else make()

    def decode(
        self,
        x: ArrayLike,
        cache: LayerCache,
        block_table: ArrayLike,
        cache_seqlens: ArrayLike,
        *,
        cu_seqlens_q: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        tree_mask: ArrayLike | None = None,
        shared_prefix_len: ArrayLike | None = None,
        enable_batch_invariant: bool = False,
        kv_scale: ArrayLike | None = None,
        indices: ArrayLike | None = None,
        return_indices: bool = False,
    ) -> Any:
        """Writes new tokens into the cache, and attends to its latent rows directly.

        Args:
          x: `[batch, q_len, hidden_size]`, or `[tokens, hidden_size]` with `cu_seqlens_q`.
          cache: From `init_cache`. Donate it, and it is written in place.
          block_table: `[batch, max_pages]`.
          cache_seqlens: `[batch]` lengths, including the new tokens.
          cu_seqlens_q: `[batch + 1]` boundaries of ragged requests.
          positions: One for each token, for RoPE alone. By default a token's place in its request.
          tree_mask: bool `[batch, q_len, q_len]`, or `[tokens, max_q_len]`: which new tokens each one sees.
            Parents come before their children. A token's position then follows from its depth.
          shared_prefix_len, enable_batch_invariant: As in `flash_mla_with_kvcache`.
          kv_scale: The one scale of an `"fp8"` cache, the same in every call; 1 by default.
          indices: `[..., topk]` for each token, from an earlier layer. They replace the indexer's choice.
          return_indices: Also return each token's keys, as positions in its request, padded with -1.

        Returns:
          The output, in `x`'s shape, and the updated cache. A request gets NaN if its length is negative or
          beyond its table, if its boundaries are wrong, or if a live page is outside the cache.
        """
        step = self._step(
            x, cache, block_table, cache_seqlens, cu_seqlens_q, positions, indices, return_indices
        )
        if tree_mask is not None:
            if self.config.indexer or self.config.window:
                raise ValueError(
                    "tree_mask is given, but an indexer or a window would count the keys of other branches. "
                    "Pass the drafts as one chain, without it."
                )
            axes = ("batch q_len q_len" if cu_seqlens_q is None else "tokens max_q_len").split()
            sizes = dict(zip(axes, step.tokens, strict=False))
            tree_mask = checked("tree_mask", tree_mask, jnp.bool_, " ".join(axes), **sizes)
        step = step._replace(kv_scale=kv_scale, tree_mask=tree_mask, shared_prefix_len=shared_prefix_len)
        results = _serving.decode(self, cache, step, enable_batch_invariant)
        return results if return_indices else results[:2]

    def prefill(
        self,
        x: ArrayLike,
        cache: LayerCache,
        block_table: ArrayLike,
        cache_seqlens: ArrayLike,
        cu_seqlens_q: ArrayLike,
        *,
        max_keys: int,
        positions: ArrayLike | None = None,
        kv_scale: ArrayLike | None = None,
        indices: ArrayLike | None = None,
        return_indices: bool = False,
    ) -> Any:
        """`decode` on ragged requests, by a way that is faster for chunks of some hundred tokens and more.

        It expands the cached rows to keys and values for each head. `max_keys` is static: room for the
        lengths of all requests that have new tokens. One that does not fit gets NaN.
        """
        if cu_seqlens_q is None:
            raise TypeError("cu_seqlens_q is None; expected the [batch + 1] boundaries of x's requests.")
        if isinstance(max_keys, jax.core.Tracer):
            raise TypeError("max_keys is traced; expected a Python int, which is static under jit.")
        step = self._step(
            x, cache, block_table, cache_seqlens, cu_seqlens_q, positions, indices, return_indices
        )
        step = step._replace(kv_scale=kv_scale)
        results = _serving.prefill(self, cache, step, operator.index(max_keys))
        return results if return_indices else results[:2]

    def _checked(self, x: ArrayLike, axes: str) -> jax.Array:
        return checked("x", x, jnp.floating, f"{axes} hidden_size", hidden_size=self.config.hidden_size)

    def _for_tokens(
        self,
        x: jax.Array,
        axes: str,
        positions: Any,
        indices: Any,
        return_indices: bool,
        needs_indices: bool = True,
    ) -> tuple[Any, Any]:
        """Checks the positions and indices of the tokens along `axes`."""
        sizes, indexer = dict(zip(axes.split(), x.shape, strict=False)), self.config.indexer
        if not indexer and (indices is not None or return_indices):
            raise ValueError("indices and return_indices are for sparse layers; the config has no indexer.")
        if indexer and indexer.shared and indices is None and needs_indices:
            raise ValueError(
                "This layer shares an earlier one's indexer. Call that one with return_indices=True, "
                "and pass the result as indices."
            )
        return (
            None if positions is None else integers("positions", positions, axes, **sizes),
            None if indices is None else integers("indices", indices, f"{axes} topk", **sizes),
        )

    def _step(
        self, x: ArrayLike, cache: LayerCache, table: Any, lengths: Any, boundaries: Any, *for_tokens: Any
    ) -> _serving.Step:
        if not isinstance(cache, LayerCache) or (cache.index_keys is None) != (self.indexer is None):
            raise TypeError("cache does not belong to such a layer; expected the result of its init_cache.")
        axes = "batch q_len" if boundaries is None else "tokens"
        x = self._checked(x, axes)
        requests = Requests.checked(x, table, lengths, boundaries)
        return _serving.Step(x, requests, *self._for_tokens(x, axes, *for_tokens), kv_scale=None)
