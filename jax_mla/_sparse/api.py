"""Checks the arguments of sparse prefill, and of what trains its indexer."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_mla._cache.formats import format_of
from jax_mla._core import checks
from jax_mla._core.backend import Implementation, choose_backend
from jax_mla._core.checks import E4M3
from jax_mla._core.masks import NO_MASK
from jax_mla._decode import cuda as decode_cuda
from jax_mla._decode.call import DecodeSettings
from jax_mla._sparse import cuda
from jax_mla._sparse.call import AttentionOperands, IndexScores, Probabilities
from jax_mla._sparse.op import as_decode, index_scores, probabilities, sparse_prefill


def flash_mla_sparse_fwd(
    q: checks.Split,
    kv: ArrayLike,
    indices: ArrayLike,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: ArrayLike | None = None,
    topk_length: ArrayLike | None = None,
    *,
    deterministic: bool = False,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Sparse prefill: each query attends to its own choice of latent rows.

    Differentiable in `q`, `kv` and `attn_sink`, through `out` and `lse`.

    Args:
      q: `[q_len, heads, dim]`, or a pair `(nope, rope)`.
      kv: `[kv_len, 1, dim]`. The value is a row's first `d_v` columns.
      indices: `[q_len, 1, topk]` rows of `kv`. One outside it is skipped; a repeated one counts each time.
      sm_scale: The softmax scale; static.
      d_v: Width of the values.
      attn_sink: `[heads]`. Scales the output by `1 / (1 + exp(sink - lse))`.
      topk_length: `[q_len]`. Only that many leading indices count.
      deterministic: Make the gradient of `kv` bitwise repeatable. The others always are.
      implementation: `"cuda"`, `"xla"`, or None for the kernels where they can run.

    Returns:
      `out [q_len, heads, d_v]`, and f32 `max_logits` and `lse`, `[q_len, heads]`, in natural units.
      A query without keys has zeros, `-inf` and `+inf`. `max_logits` carries no gradient.
    """
    operands = _attention_operands(q, kv, indices, topk_length)
    operands = operands.replace(sink=checks.sink_array(attn_sink, operands.q.shape[1]))
    dim, shapes = operands.rows.shape[1], jax.eval_shape(as_decode, operands)
    settings = DecodeSettings(
        dim,
        checks.value_dim("d_v", d_v, dim),
        checks.static_scale("sm_scale", sm_scale, dim),
        NO_MASK,
        (format_of("kv", shapes.cache, dim, None),),
    )
    backend = choose_backend(implementation, lambda: decode_cuda.why_unsupported(shapes, settings))
    out, lse, max_logits = sparse_prefill(
        operands, settings, backend, checks.static_flag("deterministic", deterministic)
    )
    return out, jax.lax.stop_gradient(max_logits), lse


def sparse_attention_probs(
    q: checks.Split,
    kv: ArrayLike,
    indices: ArrayLike,
    lse: ArrayLike,
    sm_scale: float,
    *,
    topk_length: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """The attention probabilities of `flash_mla_sparse_fwd`, summed over heads. Carries no gradient.

    `lse [q_len, heads]` is that call's result, and the other arguments are its own.

    Returns:
      f32 `[q_len, topk]`, with zeros at skipped indices. A row with any keys adds up to `heads`.
    """
    operands = _attention_operands(q, kv, indices, topk_length)
    q_len, heads, _ = operands.q.shape
    checked_lse = checks.float_array("lse", lse, "q_len heads", q_len=q_len, heads=heads)
    product = Probabilities(**operands.arrays(), lse=checked_lse.astype(jnp.float32))
    scale = checks.static_scale("sm_scale", sm_scale, operands.rows.shape[1])
    return probabilities(
        product,
        scale,
        choose_backend(implementation, lambda: cuda.why_unsupported(product), needs_hopper=True),
    )


def indexer_scores(
    q: ArrayLike,
    k: ArrayLike,
    weights: ArrayLike,
    indices: ArrayLike,
    *,
    deterministic: bool = False,
    implementation: Implementation | None = None,
) -> jax.Array:
    """The indexer's scores of chosen keys: `sum_h weights[h] * relu(q[h] . k)`.

    Differentiable in `q`, `k` and `weights`.

    Args:
      q: `[q_len, heads, dim]`.
      k: `[kv_len, dim]` or `[kv_len, 1, dim]`.
      weights: `[q_len, heads]`.
      indices: `[q_len, 1, topk]` or `[q_len, topk]` rows of `k`. One outside it is skipped.
      deterministic: Make the gradient of `k` bitwise repeatable. The others always are.
      implementation: `"cuda"`, `"xla"`, or None for the kernels where they can run.

    Returns:
      f32 `[q_len, topk]`, with `-inf` at skipped indices.
    """
    queries = checks.float_array("q", q, "q_len heads dim", True)
    q_len, heads, dim = queries.shape
    rows = checks.without_head_axis("k", checks.float_array("k", k, None, True), "kv_len dim", dim=dim)
    wide = next((x.dtype for x in (queries, rows) if x.dtype != E4M3), jnp.bfloat16)
    queries, rows = (x.astype(wide) if x.dtype == E4M3 else x for x in (queries, rows))
    checks.expect_compatible_dtypes(q=queries, k=rows)
    product = IndexScores(
        q=queries,
        rows=rows,
        indices=_indices(indices, q_len),
        weights=checks.float_array("weights", weights, "q_len heads", q_len=q_len, heads=heads).astype(
            jnp.float32
        ),
    )
    product.check_sizes()
    backend = choose_backend(implementation, lambda: cuda.why_unsupported(product), needs_hopper=True)
    return index_scores(product, backend, checks.static_flag("deterministic", deterministic))


def _indices(indices: ArrayLike, q_len: int) -> jax.Array:
    return checks.without_head_axis(
        "indices", checks.index_array("indices", indices), "q_len topk", q_len=q_len
    )


def _attention_operands(
    q: checks.Split, kv: ArrayLike, indices: ArrayLike, topk_length: ArrayLike | None
) -> AttentionOperands:
    nope, rope = checks.split_array("q", q, "q_len heads dim")
    rows = checks.without_head_axis(
        "kv", checks.float_array("kv", kv), "kv_len dim", dim=checks.joint_dim(nope, rope)
    )
    checks.expect_compatible_dtypes(q=nope, kv=rows)
    operands = AttentionOperands(
        q=nope,
        q_rope=rope,
        rows=rows,
        indices=_indices(indices, len(nope)),
        topk_length=checks.optional_index_array("topk_length", topk_length, "q_len", q_len=len(nope)),
    )
    operands.check_sizes()
    return operands
