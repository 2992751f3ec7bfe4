"""A multi-head latent attention layer for Flax NNX. It needs the `nnx` extra."""

from jax_mla.nnx._cache import LayerCache
from jax_mla.nnx._config import IndexerConfig, MLAConfig, QueryScaling
from jax_mla.nnx._layer import MultiHeadLatentAttention
from jax_mla.nnx._rope import LongRope, Yarn
from jax_mla.nnx._sharding import MeshAxes
from jax_mla.nnx._v4.cache import DeepseekV4Cache
from jax_mla.nnx._v4.config import DeepseekV4Config
from jax_mla.nnx._v4.layer import DeepseekV4Attention
from jax_mla.nnx._weights import hugging_face_weights, load_hugging_face_weights

__all__ = [
    "DeepseekV4Attention",
    "DeepseekV4Cache",
    "DeepseekV4Config",
    "IndexerConfig",
    "LayerCache",
    "LongRope",
    "MLAConfig",
    "MeshAxes",
    "MultiHeadLatentAttention",
    "QueryScaling",
    "Yarn",
    "hugging_face_weights",
    "load_hugging_face_weights",
]
