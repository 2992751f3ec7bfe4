"""The kernels for the indexer's scores and the exact top-k."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_mla._core.checks import E4M3
from jax_mla._core.extension import KERNEL_DTYPES, takes_hopper
from jax_mla._core.ffi import call_kernel
from jax_mla._core.operands import Results
from jax_mla._indexer.call import IndexerSettings, ScoreOperands, TopKOperands

MAX_ROW_SCORES, MAX_ROW_SCORES_SM80 = 2**22, 2**18
DIM, MAX_HEADS, TILE_KEYS = 128, 64, 64


def why_no_top_k(dtype: np.dtype, width: int) -> str | None:
    if dtype.itemsize > 4:
        return f"the top-k kernel takes at most float32, not {dtype}"
    if width > MAX_ROW_SCORES:
        return f"the top-k kernel takes rows of up to {MAX_ROW_SCORES:,} scores, not {width:,}"
    if width > MAX_ROW_SCORES_SM80 and not takes_hopper():
        return (
            f"the top-k kernel needs a Hopper GPU for rows of {width:,} scores, over {MAX_ROW_SCORES_SM80:,}"
        )
    return None


def why_no_indexer(q: jax.Array, keys: jax.Array, width: int) -> str | None:
    sixteen_bit = {x.dtype for x in (q, keys) if x.dtype.itemsize > 1}
    if len(sixteen_bit) > 1 or not sixteen_bit <= set(map(jnp.dtype, KERNEL_DTYPES)):
        return f"the kernels take bfloat16, float16 or float8_e4m3fn, and q is {q.dtype} with k {keys.dtype}"
    if q.shape[-1] != DIM or q.shape[-2] > MAX_HEADS:
        heads, dim = q.shape[-2:]
        return f"the indexer's kernel takes up to {MAX_HEADS} heads of {DIM}, not {heads} of {dim}"
    if keys.dtype.itemsize > 1 and keys.shape[-1] % 8:
        return f"the kernels need a cache's rows to be a multiple of 8 wide, not {keys.shape[-1]}"
    return why_no_top_k(np.dtype(np.float32), width)


def top_k(operands: TopKOperands, k: int) -> jax.Array:
    arrays = operands.replace(scores=operands.scores.astype(jnp.float32)).arrays()
    indices = jax.ShapeDtypeStruct((len(operands.scores), k), jnp.int32)
    return call_kernel("jax_mla_top_k", arrays, {"indices": indices}, {"hopper": takes_hopper()})["indices"]


def choose(operands: ScoreOperands, settings: IndexerSettings, width: int) -> Results:
    indices, floats = (
        jax.ShapeDtypeStruct((len(operands.q), settings.topk), t) for t in (jnp.int32, jnp.float32)
    )
    wanted = dict(settings.asked_for(("indices", indices), ("slots", indices), ("chosen_scores", floats)))
    results = _call_indexer(operands, settings, width, wanted)
    return tuple(results[name] for name in wanted)


def scores(operands: ScoreOperands, settings: IndexerSettings, width: int) -> jax.Array:
    return _call_indexer(operands, settings, width, {})["scores"]


def _call_indexer(
    operands: ScoreOperands, settings: IndexerSettings, width: int, wanted: dict[str, jax.ShapeDtypeStruct]
) -> dict[str, jax.Array]:
    if operands.q.dtype == E4M3 and not settings.kv_format.is_quantised:
        operands = operands.replace(q=operands.q.astype(operands.keys.dtype))
    elif operands.q.dtype == E4M3 and not takes_hopper():
        operands = operands.replace(q=operands.q.astype(jnp.bfloat16))
    all_scores = jax.ShapeDtypeStruct((len(operands.q), width + -width % TILE_KEYS), jnp.float32)
    return call_kernel(
        "jax_mla_index_scores",
        operands.arrays(),
        wanted | {"scores": all_scores},
        {"format": settings.kv_format.name, "shares_keys": settings.shares_keys, "hopper": takes_hopper()},
    )
