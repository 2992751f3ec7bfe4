"""Multi-head latent attention for JAX."""

from jax_mla._cache.api import (
    concat_and_cache_mla,
    copy_cache_rows,
    dequantize_k_cache,
    gather_cache,
    init_kv_cache,
    logical_to_slots,
    quantize_k_cache,
)
from jax_mla._core.extension import register_kernels
from jax_mla._core.merge import merge_attn_states
from jax_mla._decode.api import flash_mla_with_kvcache
from jax_mla._decode.plan import get_mla_decoding_metadata, get_mla_metadata
from jax_mla._fused.api import concat_and_cache_mla_rope_fused, expand_values, finish_projections
from jax_mla._fused.arguments import Columns, Norm, Pooled, Projection, Rotation
from jax_mla._indexer.api import lightning_indexer, top_k_indices
from jax_mla._loss.api import indexer_loss
from jax_mla._prefill.api import (
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    mla_attention,
)
from jax_mla._sparse.api import flash_mla_sparse_fwd, indexer_scores, sparse_attention_probs
from jax_mla._version import __version__

__all__ = [
    "Columns",
    "Norm",
    "Pooled",
    "Projection",
    "Rotation",
    "__version__",
    "concat_and_cache_mla",
    "concat_and_cache_mla_rope_fused",
    "copy_cache_rows",
    "dequantize_k_cache",
    "expand_values",
    "finish_projections",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "gather_cache",
    "get_mla_decoding_metadata",
    "get_mla_metadata",
    "indexer_loss",
    "indexer_scores",
    "init_kv_cache",
    "lightning_indexer",
    "logical_to_slots",
    "merge_attn_states",
    "mla_attention",
    "quantize_k_cache",
    "register_kernels",
    "sparse_attention_probs",
    "top_k_indices",
]
