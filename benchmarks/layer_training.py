"""A layer's training step: its output, and the gradient in its weights and input."""

import dataclasses
import importlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from benchmarks.case import OURS, PLAIN, Chain, Contenders, Subject, Workload

_TOPK = 2048


@dataclasses.dataclass(frozen=True)
class LayerTraining:
    """A sparse layer includes its indexer's loss. The weights are random, so neighbours share few keys."""

    model: str
    heads: int
    """Fewer than 128 stand for a tensor-parallel shard. The indexer keeps all of its own."""
    batch: int
    length: int
    dense_warm_up: bool = False
    deterministic: bool = False
    documents: int = 1
    beside_dense: bool = False
    """Also times the layer without an indexer."""

    def _layer(self, subject: Subject) -> Any:
        layers = importlib.import_module(f"{subject.library.__name__}.nnx")
        indexer = layers.IndexerConfig(topk=_TOPK) if self.model == "V3.2" else None
        return layers.MultiHeadLatentAttention(
            layers.MLAConfig(heads=self.heads, indexer=indexer),
            param_dtype=jnp.bfloat16,
            implementation=subject.implementation,
            rngs=nnx.Rngs(0),
        )

    def _total(self, layer: Any, x: jax.Array, d_out: jax.Array, segment_ids: Any) -> Any:
        options = {"segment_ids": segment_ids, "deterministic": self.deterministic}
        if layer.indexer:
            out, loss = layer(x, return_indexer_loss=True, dense_warm_up=self.dense_warm_up, **options)
        else:
            out, loss = layer(x, **options), jnp.zeros(())
        return (out * d_out).sum(dtype=jnp.float32) + loss.mean(), (out, loss)

    def chain(self, subject: Subject) -> Chain:
        layer = nnx.eval_shape(lambda: self._layer(subject))
        weights, structure = jax.tree.flatten(layer)
        x = jax.ShapeDtypeStruct((self.batch, self.length, layer.config.hidden_size), jnp.bfloat16)
        ids = np.tile(np.arange(self.length) * self.documents // self.length, (self.batch, 1))
        arguments = *_random_like(weights, x), jnp.asarray(ids) if self.documents > 1 else None
        gradient = jax.grad(
            lambda own, *others: self._total(jax.tree.unflatten(structure, own), *others),
            (0, 1),
            has_aux=True,
        )
        compiled = jax.jit(gradient).lower(*arguments).compile()
        # A sparse layer's choice turns rounding into other keys, so there is no result to compare.
        return Chain(lambda: compiled(*arguments), jax.block_until_ready, 1, [])

    def prepare(self) -> Workload:
        contenders: Contenders = {OURS: self.chain}
        if self.beside_dense:
            contenders[PLAIN] = dataclasses.replace(self, model="V3").chain
        return Workload(0, 0, contenders)


def _random_like(weights: Any, x: Any) -> Any:
    """The weights, the input and the output's cotangent. All repeat one draw, which is quick to compile."""
    noise = np.random.default_rng(0).standard_normal(2**24 + 43, np.float32)

    def normal(like: Any, spread: float, shift: int) -> jax.Array:
        return jnp.asarray(np.resize((np.roll(noise, shift) * spread).astype(like.dtype), like.shape))

    def weight(index: int, like: Any) -> jax.Array:
        if like.ndim == 1:
            return jnp.asarray(np.ones(like.shape, like.dtype))
        return normal(like, like.shape[0] ** -0.5, 1001 * index)

    return [weight(*each) for each in enumerate(weights)], normal(x, 1, -1), normal(x, 1, -1002)


MAIN = [
    LayerTraining("V3.2", 128, 1, 8192),
    LayerTraining("V3.2", 16, 1, 8192),
    LayerTraining("V3.2", 16, 1, 32768),
    LayerTraining("V3", 128, 2, 4096),
]
# Where sparse layers overtake dense ones, and the other options.
SWEEP = [
    *(LayerTraining("V3.2", 128, 1, length, beside_dense=True) for length in (16384, 24576)),
    *(LayerTraining("V3.2", 16, 1, length, beside_dense=True) for length in (32768, 131072)),
    LayerTraining("V3.2", 16, 1, 8192, dense_warm_up=True),
    LayerTraining("V3.2", 16, 1, 8192, deterministic=True),
    LayerTraining("V3.2", 16, 1, 32768, documents=16),
]
