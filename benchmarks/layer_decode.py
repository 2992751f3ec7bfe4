"""A decode step of whole layers: projections, norms, RoPE, cache writes and attention. Times are for one."""

import dataclasses
import functools
import importlib
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from benchmarks.case import OURS, XLA, Chain, Subject, Workload

_PAGE_SIZE = 64
_V4_PAGE_SIZE, _V4_RING_PAGES = 256, 2
_V4_RATIOS = {"V4": 4, "V4-heavy": 128, "V4-window": 0}
_ALL_HEADS_V4, _GROUPS_V4 = 64, 8


@dataclasses.dataclass(frozen=True)
class LayerDecode:
    model: str
    heads: int
    """Fewer than the model has stand for a tensor-parallel shard. The indexer keeps all of its own."""
    batch: int
    kv_len: int
    kv_format: str | None = None
    q_len: int = 1
    ragged: bool = False
    """Requests have from 1 to `2 * q_len - 1` new tokens, and from half to one and a half times `kv_len`."""

    @property
    def _is_v4(self) -> bool:
        return self.model in _V4_RATIOS

    def _layer(self, subject: Subject) -> Any:
        layers = importlib.import_module(f"{subject.library.__name__}.nnx")
        options = {"param_dtype": jnp.bfloat16, "implementation": subject.implementation, "rngs": nnx.Rngs(0)}
        if not self._is_v4:
            indexer = layers.IndexerConfig() if self.model == "V3.2" else None
            return layers.MultiHeadLatentAttention(
                layers.MLAConfig(heads=self.heads, indexer=indexer), **options
            )
        config = layers.DeepseekV4Config(
            heads=self.heads,
            output_groups=self.heads * _GROUPS_V4 // _ALL_HEADS_V4,
            compress_ratio=_V4_RATIOS[self.model],
            indexer=layers.IndexerConfig(topk=512) if self.model == "V4" else None,
        )
        return layers.DeepseekV4Attention(config, **options)

    @functools.cached_property
    def _requests(self) -> dict[str, Any]:
        """The arguments of `decode` that describe them."""
        random, page_size = np.random.default_rng(0), _V4_PAGE_SIZE if self._is_v4 else _PAGE_SIZE
        spread = np.linspace(-1, 1, self.batch) * (self.ragged and self.batch > 1)
        lengths = random.permutation(self.kv_len * (1 + spread / 2)).astype(np.int32)
        is_live = np.arange(0, lengths.max(), page_size)[None] < lengths[:, None]
        table = np.zeros(is_live.shape, np.int32)
        table[is_live] = random.permutation(is_live.sum())
        requests = {"block_table": table, "cache_seqlens": lengths}
        if self._is_v4:
            requests["window_table"] = np.arange(self.batch * _V4_RING_PAGES, dtype=np.int32).reshape(
                self.batch, -1
            )
        if self.ragged:
            counts = np.rint(self.q_len + spread * (self.q_len - 1))
            requests["cu_seqlens_q"] = np.cumsum([0, *random.permutation(counts)]).astype(np.int32)
        return requests

    def _shapes(self, subject: Subject) -> tuple[Any, Any]:
        """Of a layer and its cache."""
        pages = int(self._requests["block_table"].max()) + 1
        sizes = (_V4_PAGE_SIZE, self.batch * _V4_RING_PAGES) if self._is_v4 else (_PAGE_SIZE,)
        layer = nnx.eval_shape(lambda: self._layer(subject))
        return layer, jax.eval_shape(lambda: layer.init_cache(pages, *sizes, kv_format=self.kv_format))

    def least_bytes(self, subject: Subject) -> int:
        """The weights, and each cached row that a request needs, once."""
        layer, cache = self._shapes(subject)
        config, lengths = layer.config, self._requests["cache_seqlens"].astype(np.int64)
        rows, window = (cache.window, config.window) if self._is_v4 else (cache.rows, 0)
        if self._is_v4:
            lengths = lengths // config.compress_ratio if config.compress_ratio else 0 * lengths
        attended = window + lengths.clip(max=config.indexer.topk if config.indexer else None)
        read = [(weight, math.prod(weight.shape[:-1])) for weight in jax.tree.leaves(layer)]
        read += [(rows, attended.sum())] + ([(cache.index_keys, lengths.sum())] if config.indexer else [])
        return int(sum(count * array.shape[-1] * array.dtype.itemsize for array, count in read))

    def step(self, subject: Subject, count: int) -> Callable[[], jax.Array]:
        """Runs `count` layers, each with weights and a cache of its own."""
        shapes = self._shapes(subject)
        make = jax.jit(lambda seed: _random_like(*shapes, subject.library, seed))
        layers, caches = map(list, zip(*map(make, range(count)), strict=True))
        tokens = self._requests["cu_seqlens_q"][-1:] if self.ragged else (self.batch, self.q_len)
        x = np.random.default_rng(1).standard_normal((*tokens, shapes[0].config.hidden_size))
        x, requests = jax.device_put((x.astype(jnp.bfloat16), self._requests))
        weights, structure = jax.tree.flatten(layers)  # Flattening once keeps Python out of the time.

        def all_layers(weights: Any, caches: Any, x: jax.Array, requests: Any) -> Any:
            for index, layer in enumerate(jax.tree.unflatten(structure, weights)):
                x, caches[index] = layer.decode(x, caches[index], **requests)
            return x, caches

        compiled = jax.jit(all_layers, donate_argnums=1).lower(weights, caches, x, requests).compile()

        def launch() -> jax.Array:
            out, caches[:] = compiled(weights, caches, x, requests)
            return out

        return launch

    def prepare(self) -> Workload:
        least = self.least_bytes(Subject(importlib.import_module("jax_mla")))

        def ours(subject: Subject) -> Chain:
            count = subject.calls or (8 if least < 200e6 else 4)
            # A sparse layer's choice turns rounding into other keys, so there is no result to compare.
            return Chain(self.step(subject, count), jax.block_until_ready, count, [])

        return Workload(least, 0, {OURS: ours}, {XLA: lambda subject: ours(Subject(subject.library, "xla"))})


def _random_like(layer: Any, cache: Any, library: Any, seed: Any) -> tuple[Any, Any]:
    def values_of(array: Any) -> tuple[int, ...]:
        return jax.eval_shape(library.dequantize_k_cache, array).shape

    sizes = [x.size for x in jax.tree.leaves(layer)] + [
        math.prod(values_of(x)) for x in jax.tree.leaves(cache)
    ]
    noise = jax.random.normal(jax.random.key(seed), (max(sizes),), jnp.bfloat16)

    def normal(shape: tuple[int, ...]) -> jax.Array:
        return noise[: math.prod(shape)].reshape(shape)

    def weight(like: Any) -> jax.Array:
        scaled = normal(like.shape) * like.shape[0] ** -0.5 if like.ndim > 1 else jnp.ones(like.shape)
        return scaled.astype(like.dtype)

    def rows(like: Any) -> jax.Array:
        values = normal(values_of(like))
        if like.dtype.itemsize > 1:
            return values.astype(like.dtype)
        return library.quantize_k_cache(values, _FORMAT_OF_ROW[like.shape[-1]])

    return jax.tree.map(weight, layer), jax.tree.map(rows, cache)


_FORMAT_OF_ROW = {576: "fp8", 656: "v32", 584: "v4", 132: "index_fp8"}

MAIN = [
    LayerDecode("V3", 16, 1, 8192),
    LayerDecode("V3", 16, 32, 4096),
    LayerDecode("V3", 128, 32, 4096),
    LayerDecode("V3.2", 16, 1, 32768, "v32"),
    LayerDecode("V3.2", 16, 32, 32768, "v32"),
    LayerDecode("V4", 8, 1, 32768, "v4"),
    LayerDecode("V4", 8, 32, 32768, "v4"),
]
SWEEP = [
    LayerDecode(model, heads, batch, kv_len, kv_format, q_len, ragged)
    for model, heads, kv_len, kv_format in (
        ("V3", 16, 4096, None),
        ("V3.2", 16, 8192, "v32"),
        ("V4", 8, 8192, "v4"),
    )
    for batch in (1, 8, 64, 256)
    for q_len, ragged in ((1, False), (4, False), (2, True))
]
