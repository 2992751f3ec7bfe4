"""Multi-head latent attention for JAX."""

from jax_mla._cache import (
    concat_and_cache_mla,
    dequantize_k_cache,
    gather_cache,
    init_kv_cache,
    quantize_k_cache,
)
from jax_mla._decode import flash_mla_with_kvcache
from jax_mla._indexer import lightning_indexer, top_k_indices
from jax_mla._merge import merge_attn_states
from jax_mla._plan import get_mla_decoding_metadata, get_mla_metadata
from jax_mla._prefill import (
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    mla_attention,
)
from jax_mla._slots import logical_to_slots
from jax_mla._sparse import flash_mla_sparse_fwd, indexer_scores, sparse_attention_probs
from jax_mla._version import __version__

__all__ = [
    "__version__",
    "concat_and_cache_mla",
    "dequantize_k_cache",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "gather_cache",
    "get_mla_decoding_metadata",
    "get_mla_metadata",
    "indexer_scores",
    "init_kv_cache",
    "lightning_indexer",
    "logical_to_slots",
    "merge_attn_states",
    "mla_attention",
    "quantize_k_cache",
    "sparse_attention_probs",
    "top_k_indices",
]
