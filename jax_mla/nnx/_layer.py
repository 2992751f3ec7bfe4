"""The attention layer of DeepSeek V2, V3 and V3.2."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

import jax_mla
from jax_mla import _checks as checks
from jax_mla._backend import Implementation
from jax_mla._masks import Owners
from jax_mla._transforms import sharded_like
from jax_mla.nnx._config import MLAConfig
from jax_mla.nnx._indexer import Indexer, divergence


class LayerCache(NamedTuple):
    rows: jax.Array
    index_keys: jax.Array | None


class _Projected(NamedTuple):
    q_nope: jax.Array
    q_rope: jax.Array
    latent: jax.Array
    k_rope: jax.Array
    for_indexer: tuple[jax.Array, jax.Array, jax.Array] | None


class MultiHeadLatentAttention(nnx.Module):
    """Causal multi-head latent attention, sparse if the config has an indexer.

    Args:
      config: The sizes.
      dtype: Of the activations.
      param_dtype: Of the weights. For inference, make it `dtype`, or every call converts them.
      implementation: `"cuda"`, `"xla"`, or None for the kernels where they can run.
      rngs: For the initial weights.
    """

    def __init__(
        self,
        config: MLAConfig,
        *,
        dtype: Any = jnp.bfloat16,
        param_dtype: Any = jnp.float32,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
    ):
        self.config, self.dtype, self.implementation = config, dtype, implementation
        options: Any = {"dtype": dtype, "param_dtype": param_dtype, "rngs": rngs}

        def down(rank: int) -> nnx.Linear:
            return nnx.Linear(config.hidden_size, rank, use_bias=config.bias, **options)

        # Each operand of the kernels has a matrix of its own, so that none is cut out of another.
        def up(rank: int, dim: int) -> nnx.LinearGeneral:
            return nnx.LinearGeneral(rank, (config.heads, dim), use_bias=False, **options)

        def norm(dim: int) -> nnx.RMSNorm:
            return nnx.RMSNorm(dim, epsilon=config.norm_epsilon, **options)

        self.q_down: Any = nnx.data(down(config.q_rank) if config.q_rank else None)
        self.q_norm: Any = nnx.data(norm(config.q_rank) if config.q_rank else None)
        self.q_nope = up(config.q_rank or config.hidden_size, config.nope_dim)
        self.q_rope = up(config.q_rank or config.hidden_size, config.rope_dim)
        self.kv_down = down(config.kv_rank + config.rope_dim)
        self.kv_norm = norm(config.kv_rank)
        self.k_up = up(config.kv_rank, config.nope_dim)
        self.v_up = up(config.kv_rank, config.value_dim)
        self.output = nnx.LinearGeneral(
            (config.heads, config.value_dim),
            config.hidden_size,
            axis=(-2, -1),
            use_bias=config.bias,
            **options,
        )
        self.indexer = nnx.data(config.indexer and Indexer(config, **options))

    def __call__(
        self,
        x: ArrayLike,
        *,
        positions: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        return_indexer_loss: bool = False,
    ) -> Any:
        """Attention over whole sequences, without a cache. Differentiable.

        Args:
          x: `[batch, len, hidden_size]`.
          positions: `[batch, len]`, for RoPE alone. By default 0, 1, 2 and so on.
          segment_ids: `[batch, len]`. Each run of equal ids is a document of its own.
          return_indexer_loss: Also return `[batch, len]`, the KL divergence that trains the indexer.

        Returns:
          `[batch, len, hidden_size]`.
        """
        x = self._checked(x, "batch len hidden_size")
        sizes = {"batch": x.shape[0], "len": x.shape[1]}
        index = jnp.broadcast_to(jnp.arange(x.shape[1]), x.shape[:2])
        projected = self._project(
            x,
            index if positions is None else checks.index_array("positions", positions, "batch len", **sizes),
        )
        starts_document = index == 0
        if segment_ids is not None:
            ids = checks.index_array("segment_ids", segment_ids, "batch len", **sizes)
            starts_document |= ids != jnp.roll(ids, 1, axis=1)

        if self.indexer:
            attend = functools.partial(
                self._attend_sparsely,
                documents=1 if segment_ids is None else x.shape[1],
                with_loss=return_indexer_loss,
            )
            latent_out, loss = jax.vmap(attend)(projected, sharded_like(starts_document, x[..., 0]))
            out = self._from_latent(latent_out)
            return (out, loss) if return_indexer_loss else out
        if return_indexer_loss:
            raise ValueError("return_indexer_loss is True, but the config has no indexer.")
        out = jax_mla.mla_attention(
            (projected.q_nope, projected.q_rope),
            *self._keys_and_values(projected.latent, projected.k_rope),
            softmax_scale=self.config.softmax_scale,
            causal=True,
            segment_ids=None if segment_ids is None else starts_document.cumsum(axis=1),
            implementation=self.implementation,
        )
        return self.output(out)

    def init_cache(self, pages: int, page_size: int, *, kv_format: str | None = None) -> LayerCache:
        """`kv_format` is that of the latent rows; by default they have the layer's dtype."""
        dim, indexer = self.config.kv_rank + self.config.rope_dim, self.config.indexer

        def plain(dim: int) -> jax.Array:
            return jax_mla.init_kv_cache(pages, page_size, dim=dim).astype(self.dtype)

        rows = (
            plain(dim)
            if kv_format is None
            else jax_mla.init_kv_cache(pages, page_size, kv_format=kv_format, dim=dim)
        )
        if indexer and rows.dtype.itemsize == 1 and indexer.dim == 128:
            return LayerCache(rows, jax_mla.init_kv_cache(pages, page_size, kv_format="index_fp8"))
        return LayerCache(rows, plain(indexer.dim) if indexer else None)

    def decode(
        self,
        x: ArrayLike,
        cache: LayerCache,
        block_table: ArrayLike,
        cache_seqlens: ArrayLike,
        *,
        cu_seqlens_q: ArrayLike | None = None,
    ) -> tuple[jax.Array, LayerCache]:
        """Writes new tokens into the cache, and attends to its latent rows directly.

        Args:
          x: `[batch, q_len, hidden_size]`, or `[tokens, hidden_size]` with `cu_seqlens_q`.
          cache: From `init_cache`. Donate it, and it is written in place.
          block_table: `[batch, max_pages]`.
          cache_seqlens: `[batch]` lengths, including the new tokens.
          cu_seqlens_q: `[batch + 1]` boundaries of ragged requests.

        Returns:
          The output, in `x`'s shape, and the updated cache.
        """
        projected, cache = self._append(x, cache, block_table, cache_seqlens, cu_seqlens_q)
        options: Any = {"cu_seqlens_q": cu_seqlens_q, "implementation": self.implementation}
        slots = None
        if projected.for_indexer:
            assert self.config.indexer and cache.index_keys is not None
            q, _, weights = projected.for_indexer
            chosen = jax_mla.lightning_indexer(
                q,
                cache.index_keys,
                weights,
                self.config.indexer.topk,
                block_table=block_table,
                cache_seqlens=cache_seqlens,
                **options,
            )
            slots = jax_mla.logical_to_slots(
                chosen, block_table, cache.rows.shape[1], cu_seqlens_q=cu_seqlens_q
            )
        out, _ = jax_mla.flash_mla_with_kvcache(
            self._absorbed_queries(projected),
            cache.rows,
            block_table,
            cache_seqlens,
            self.config.kv_rank,
            softmax_scale=self.config.softmax_scale,
            causal=slots is None,
            indices=slots,
            **options,
        )
        return self._from_latent(out), cache

    def prefill(
        self,
        x: ArrayLike,
        cache: LayerCache,
        block_table: ArrayLike,
        cache_seqlens: ArrayLike,
        cu_seqlens_q: ArrayLike,
        *,
        max_keys: int,
    ) -> tuple[jax.Array, LayerCache]:
        """`decode` on ragged requests, by a way that is faster for chunks of some hundred tokens and more.

        It expands the cached rows to keys and values for each head. `max_keys` is static: room for the
        lengths of all requests that have new tokens. One that does not fit gets NaN.
        """
        if self.indexer:
            return self.decode(x, cache, block_table, cache_seqlens, cu_seqlens_q=cu_seqlens_q)
        projected, cache = self._append(x, cache, block_table, cache_seqlens, cu_seqlens_q)
        lengths = jnp.where(jnp.diff(jnp.asarray(cu_seqlens_q)) > 0, jnp.asarray(cache_seqlens), 0)
        boundaries = jnp.pad(lengths.cumsum(), (1, 0))
        rows = jax_mla.gather_cache(
            cache.rows, block_table, boundaries, max_keys, kv_format=_fp8_or_none(cache.rows)
        )
        out, _ = jax_mla.flash_attn_varlen_func(
            (projected.q_nope, projected.q_rope),
            *self._keys_and_values(*jnp.split(rows.astype(self.dtype), [self.config.kv_rank], axis=-1)),
            cu_seqlens_q,
            boundaries,
            softmax_scale=self.config.softmax_scale,
            causal=True,
            implementation=self.implementation,
        )
        return self.output(out), cache

    def _checked(self, x: ArrayLike, axes: str) -> jax.Array:
        return checks.float_array("x", x, axes, hidden_size=self.config.hidden_size)

    def _project(self, x: jax.Array, positions: jax.Array) -> _Projected:
        rotate = functools.partial(
            self.config.rotate, positions=positions, interleaved=self.config.rope_interleaved
        )
        q_latent = self.q_norm(self.q_down(x)) if self.q_down else x
        latent, k_rope = jnp.split(self.kv_down(x), [self.config.kv_rank], axis=-1)
        index = self.indexer(x, q_latent, positions) if self.indexer else None
        return _Projected(
            self.q_nope(q_latent), rotate(self.q_rope(q_latent)), self.kv_norm(latent), rotate(k_rope), index
        )

    def _keys_and_values(
        self, latent: jax.Array, k_rope: jax.Array
    ) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
        return (self.k_up(latent), k_rope[..., None, :]), self.v_up(latent)

    def _absorbed_queries(self, projected: _Projected) -> tuple[jax.Array, jax.Array]:
        """Queries against latent rows: the keys' expansion moves to them, and the values' to the output."""
        return jnp.einsum(
            "...hn,rhn->...hr", projected.q_nope, self.k_up.kernel[...].astype(self.dtype)
        ), projected.q_rope

    def _from_latent(self, out: jax.Array) -> jax.Array:
        return self.output(jnp.einsum("...hr,rhv->...hv", out, self.v_up.kernel[...].astype(self.dtype)))

    def _append(
        self,
        x: ArrayLike,
        cache: LayerCache,
        table: ArrayLike,
        cache_seqlens: ArrayLike,
        boundaries: ArrayLike | None,
    ) -> tuple[_Projected, LayerCache]:
        if boundaries is None:
            x = self._checked(x, "batch q_len hidden_size")
            lengths = checks.index_array("cache_seqlens", cache_seqlens, "batch", batch=len(x))
            positions = lengths[:, None] + jnp.arange(-x.shape[1], 0)
        else:
            x, boundaries = (
                self._checked(x, "tokens hidden_size"),
                checks.boundaries("cu_seqlens_q", boundaries),
            )
            lengths = checks.index_array("cache_seqlens", cache_seqlens, "batch", batch=len(boundaries) - 1)
            owners = Owners.from_boundaries(boundaries, len(x))
            positions = jnp.pad(lengths, (0, 1))[owners.request] - owners.queries + owners.place
        projected = self._project(x, positions)
        slots = jax_mla.logical_to_slots(
            positions, table, cache.rows.shape[1], cu_seqlens_q=boundaries
        ).ravel()

        def write(pages: Any, values: jax.Array, rope: jax.Array | None) -> jax.Array:
            rows, rope = jax.tree.map(lambda part: jax.lax.collapse(part, 0, -1), (values, rope))
            return jax_mla.concat_and_cache_mla(rows, rope, pages, slots)

        rows = write(cache.rows, projected.latent, projected.k_rope)
        return projected, LayerCache(
            rows, write(cache.index_keys, projected.for_indexer[1], None) if projected.for_indexer else None
        )

    def _attend_sparsely(
        self, projected: _Projected, starts_document: jax.Array, documents: int, with_loss: bool
    ) -> tuple[jax.Array, jax.Array | None]:
        """For one row of a batch, which has at most that many `documents`."""
        assert self.config.indexer and projected.for_indexer
        tokens = len(starts_document)
        options: Any = {"implementation": self.implementation}
        (boundaries,) = jnp.nonzero(starts_document, size=documents + 1, fill_value=tokens)
        chosen = jax_mla.lightning_indexer(
            *projected.for_indexer,
            min(self.config.indexer.topk, tokens),
            cu_seqlens_q=boundaries,
            cu_seqlens_kv=boundaries,
            **options,
        )
        first_key = jax.lax.cummax(jnp.where(starts_document, jnp.arange(tokens), 0))
        indices = jnp.where(chosen < 0, -1, chosen + first_key[:, None])
        inputs = (
            self._absorbed_queries(projected),
            jnp.concatenate([projected.latent, projected.k_rope], axis=-1),
            indices,
        )
        scale, counts = self.config.softmax_scale, (chosen >= 0).sum(axis=-1)
        out, _, lse = jax_mla.flash_mla_sparse_fwd(
            *inputs, scale, self.config.kv_rank, topk_length=counts, **options
        )
        if not with_loss:
            return out, None
        probabilities = jax_mla.sparse_attention_probs(*inputs, lse, scale, **options)
        scores = jax_mla.indexer_scores(*projected.for_indexer, indices, **options)
        return out, divergence(probabilities, scores)


def _fp8_or_none(cache: jax.Array) -> str | None:
    """FP8 rows of 288 have the width of a packed format too."""
    return "fp8" if cache.dtype == jnp.float8_e4m3fn else None
