"""The kernels for the indexer's scores and the exact top-k."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_mla._cuda.extension import KERNEL_DTYPES, absent
from jax_mla._formats import E4M3
from jax_mla._settings import IndexerSettings
from jax_mla._transforms import Operands

_MAX_ROW_SCORES = 2**22
_DIM, _MAX_HEADS, _TILE_KEYS = 128, 64, 64


def why_no_top_k(dtype: np.dtype, width: int) -> str | None:
    if dtype.itemsize > 4:
        return f"the top-k kernel takes at most float32, not {dtype}"
    if width > _MAX_ROW_SCORES:
        return f"the top-k kernel takes rows of up to {_MAX_ROW_SCORES:,} scores, not {width:,}"
    return None


def why_no_indexer(q: jax.Array, keys: jax.Array, width: int) -> str | None:
    sixteen_bit = {x.dtype for x in (q, keys) if x.dtype.itemsize > 1}
    if len(sixteen_bit) > 1 or not sixteen_bit <= set(map(jnp.dtype, KERNEL_DTYPES)):
        return f"the kernels take bfloat16, float16 or float8_e4m3fn, and q is {q.dtype} with k {keys.dtype}"
    if q.shape[-1] != _DIM or q.shape[-2] > _MAX_HEADS:
        heads, dim = q.shape[-2:]
        return f"the indexer's kernel takes up to {_MAX_HEADS} heads of {_DIM}, not {heads} of {dim}"
    if keys.dtype.itemsize > 1 and keys.shape[-1] % 8:
        return f"the kernels need a cache's rows to be a multiple of 8 wide, not {keys.shape[-1]}"
    return why_no_top_k(np.dtype(np.float32), width)


def top_k(operands: Operands, k: int) -> tuple[jax.Array]:
    scores = operands["scores"].astype(jnp.float32)
    limits = (operands.get(name, absent(jnp.int32)) for name in ("starts", "ends"))
    return (
        jax.ffi.ffi_call("jax_mla_top_k", jax.ShapeDtypeStruct((len(scores), k), jnp.int32))(scores, *limits),
    )


def scores(operands: Operands, settings: IndexerSettings, width: int) -> jax.Array:
    q, keys = operands["q"], operands["keys"]
    if "table" not in operands:
        keys = keys[:, None, None]
    result = jax.ShapeDtypeStruct((len(q), width + -width % _TILE_KEYS), jnp.float32)
    return jax.ffi.ffi_call("jax_mla_index_scores", result)(
        q.astype(keys.dtype) if q.dtype == E4M3 and not settings.kv_format.is_quantised else q,
        *(operands[name] for name in ("weights", "sources", "ends")),
        keys,
        operands.get("scales", absent(jnp.float32)),
        operands.get("table", absent(jnp.int32)),
        format=np.int32(settings.kv_format.kernel_id),
        shares_keys=settings.shares_keys,
    )
