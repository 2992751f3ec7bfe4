"""A multi-head latent attention layer for Flax NNX. It needs the `nnx` extra."""

from jax_mla.nnx._config import IndexerConfig, MLAConfig, Yarn
from jax_mla.nnx._layer import LayerCache, MultiHeadLatentAttention
from jax_mla.nnx._weights import hugging_face_weights, load_hugging_face_weights

__all__ = [
    "IndexerConfig",
    "LayerCache",
    "MLAConfig",
    "MultiHeadLatentAttention",
    "Yarn",
    "hugging_face_weights",
    "load_hugging_face_weights",
]
