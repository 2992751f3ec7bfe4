"""The kernels of the indexer's loss."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jax_mla._cache.formats import Format
from jax_mla._core.backward import log2_sum_exp
from jax_mla._core.extension import KERNEL_DTYPES
from jax_mla._core.ffi import call_kernel
from jax_mla._core.operands import Results
from jax_mla._indexer import cuda as indexer_cuda
from jax_mla._indexer.call import IndexerSettings, ScoreOperands
from jax_mla._loss.call import Attention, Indexer, LossSettings, ScoredAttention

INDEX_DIM, MAX_INDEX_HEADS = 128, 64
TILE_QUERIES, TILE_KEYS = 256, 192
_MAX_UNION_TOPK, _UNION_PADDING = 8192, 128


def why_unsupported(arrays: Mapping[str, Any]) -> str | None:
    for q, k in (("q", "k"), ("index_q", "index_k")):
        if arrays[q].dtype not in KERNEL_DTYPES or arrays[k].dtype != arrays[q].dtype:
            found = f"{q} is {arrays[q].dtype} with {k} {arrays[k].dtype}"
            return f"the kernels take bfloat16 or float16, and {found}"
    heads, dim = arrays["index_q"].shape[-2:]
    if dim != INDEX_DIM or heads > MAX_INDEX_HEADS:
        return f"the kernels take up to {MAX_INDEX_HEADS} index heads of {INDEX_DIM}, not {heads} of {dim}"
    for part in (arrays[name] for name in ("q", "q_rope", "k", "k_rope")):
        if part is not None and part.shape[-1] % 8:
            return f"the kernels take q and k in parts whose dim is a multiple of 8, not {part.shape[-1]}"
    return None


def _words(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, jax.ShapeDtypeStruct]:
    return {name: jax.ShapeDtypeStruct(shape, jnp.int32) for name, shape in shapes.items()}


def probabilities(own: Attention, scale: float) -> jax.Array:
    """`[batch, q_len, at least kv_len]`, which is undefined outside a query's interval."""
    arrays = {name: getattr(own, name) for name in ("starts", "ends", "q", "q_rope", "k", "k_rope")}
    (batch, q_len), key_tiles = own.starts.shape, -(-own.k.shape[1] // TILE_KEYS)
    sums = jax.ShapeDtypeStruct((batch, q_len, key_tiles * TILE_KEYS), jnp.float32)
    scratch = {"tiles": (batch * -(-q_len // TILE_QUERIES) * key_tiles, 3), "tile_count": (1,)}
    return call_kernel(
        "jax_mla_summed_probabilities",
        arrays | {"log2_sum_exp": log2_sum_exp(own.lse)},
        {"sums": sums} | _words(scratch),
        {"scale": scale},
    )["sums"]


def _scores(own: Indexer) -> jax.Array:
    """From each query's first key on."""
    batch, kv_len, dim = own.index_k.shape
    first_of_row = kv_len * jax.lax.broadcasted_iota(jnp.int32, own.starts.shape, 0)
    per_token = {
        "q": own.index_q,
        "weights": own.weights,
        "sources": first_of_row + own.starts,
        "ends": own.ends - own.starts,
    }
    operands = ScoreOperands(
        keys=own.index_k.reshape(batch * kv_len, 1, 1, dim),
        **{name: jax.lax.collapse(array, 0, 2) for name, array in per_token.items()},
    )
    settings = IndexerSettings(0, Format(own.index_k.dtype.name, own.index_k.dtype), shares_keys=True)
    return indexer_cuda.scores(operands, settings, kv_len).reshape(*own.starts.shape, -1)


def over_intervals(own: Indexer, targets: jax.Array) -> tuple[jax.Array, jax.Array | None]:
    """The losses, and in the backward pass the `d_scores` that `gradients` takes."""
    scores = _scores(own)
    results = call_kernel(
        "jax_mla_divergence",
        {"starts": own.starts, "ends": own.ends, "probabilities": targets, "scores": scores},
        {
            "losses": jax.ShapeDtypeStruct(own.starts.shape, jnp.float32),
            "scores": None if own.d_losses is None else jax.ShapeDtypeStruct(scores.shape, jnp.float32),
        },
        {},
    )
    return results["losses"], results.get("scores")


def over_indices(own: ScoredAttention, targets: jax.Array) -> Results:
    """The losses and `d_scores`. The targets are those of all keys."""
    arrays = {name: getattr(own, name) for name in ("starts", "ends", "indices", "scores")}
    results = {
        "losses": jax.ShapeDtypeStruct(own.starts.shape, jnp.float32),
        "d_scores": jax.ShapeDtypeStruct(own.scores.shape, jnp.float32),
    }
    return tuple(call_kernel("jax_mla_divergence", arrays | {"probabilities": targets}, results, {}).values())


def gradients(own: Indexer, settings: LossSettings) -> Results:
    """Returns `(dq, dk, d_weights)`, with an f32 `dk`. The keys must be finite."""
    assert own.d_scores is not None and own.d_losses is not None
    batch, q_len, width = own.d_scores.shape
    dk = jax.ShapeDtypeStruct(own.index_k.shape, jnp.float32)
    arrays, scratch = own.arrays(), dict[str, tuple[int, ...]]()
    if own.indices is not None and width <= _MAX_UNION_TOPK:
        pairs, capacity = -(-batch * q_len // 2), 2 * width + -2 * width % _UNION_PADDING
        scratch = {"union_keys": (pairs, capacity), "members": (pairs, capacity // 4), "counts": (pairs,)}
        scratch |= {"middles": (pairs, 2), "origins": (pairs, capacity)}
    if settings.deterministic:
        terms = jnp.abs(own.index_q.astype(jnp.float32) * (own.weights * own.d_losses[..., None])[..., None])
        arrays["query_sizes"] = jnp.where(jnp.isfinite(terms), terms, 0).sum(axis=2).max(axis=2)
        scratch |= {"bounds": (*dk.shape[:2], 4), "fixed_sums": dk.shape}
    results = call_kernel(
        "jax_mla_score_gradients",
        arrays,
        {
            "dq": jax.ShapeDtypeStruct(own.index_q.shape, own.index_q.dtype),
            "dk": dk,
            "d_weights": jax.ShapeDtypeStruct(own.weights.shape, jnp.float32),
            **_words(scratch),
        },
        {},
    )
    return results["dq"], results["dk"], results["d_weights"]
