"""Random sparse inputs, with NaN in every row that no query picks, and their comparison with the oracle."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

import jax_mla
from support import oracle
from support.decode_cases import normal
from support.format_oracle import DIMS, quantise

SKIPPED = np.array([-1, -(2**31), 2**31 - 1, 10**6])


@dataclasses.dataclass
class Keys:
    kv_format: str
    cache: Any
    held: Any
    indices: Any
    lengths: Any

    def chosen(self, request, token):
        indices = self.indices[request, token, : None if self.lengths is None else self.lengths[request]]
        rows = self.held.reshape(-1, self.held.shape[-1])
        return oracle.f64(rows[indices[(indices >= 0) & (indices < len(rows))]])


def make_keys(shape, kv_format="bf16", dim=None, page_size=64, lengths=None, size=1.0, skipped=0.1, seed=0):
    """`shape` is that of the indices. Some are repeated, some skipped, and the first query's all skipped."""
    random = np.random.default_rng(seed)
    pages = -(-700 // page_size)
    indices = random.integers(0, pages * page_size, shape)
    indices = np.where(
        random.random(shape) < skipped, random.choice([*SKIPPED, pages * page_size], shape), indices
    )
    indices[:1, :1] = -1
    indices[1:2, :, 10:110] = -1
    counted = np.arange(shape[2]) < np.reshape(shape[2] if lengths is None else lengths, (-1, 1, 1))
    values = normal(random, (pages * page_size, dim or DIMS.get(kv_format, 576)), jnp.bfloat16, size)
    values[~np.isin(np.arange(len(values)), indices[np.broadcast_to(counted, shape)])] = np.nan
    values = values.reshape(pages, page_size, 1, -1).astype(
        np.float16 if kv_format == "fp16" else jnp.bfloat16
    )
    cache, held = quantise(values, kv_format) if kv_format in DIMS else (values, values)
    return Keys(kv_format, cache, held, indices, None if lengths is None else np.asarray(lengths))


def small_and_large(implementation, keys):
    """The kernels choose their core by the room for indices, so they also get the keys with more of it."""
    yield keys
    if implementation == "cuda":
        batch, _, topk = keys.indices.shape
        yield dataclasses.replace(
            keys,
            indices=np.pad(keys.indices, [(0, 0), (0, 0), (0, 8192)], constant_values=-1),
            lengths=np.full(batch, topk) if keys.lengths is None else keys.lengths,
        )


def make_q(keys, heads, spread=4.0):
    dtype = np.float16 if keys.kv_format == "fp16" else jnp.bfloat16
    return normal(
        np.random.default_rng(1), (*keys.indices.shape[:2], heads, keys.held.shape[-1]), dtype, spread
    )


def dim_v_of(q):
    return 512 if q.shape[-1] >= 512 else 256


def expected(q, sources, sink=None, round_to=None):
    batch, q_len, heads, dim = q.shape
    out, (lse, largest) = np.zeros((batch, q_len, heads, dim_v_of(q))), np.zeros((2, batch, heads, q_len))
    for request, token in np.ndindex(batch, q_len):
        rows, query = (
            np.concatenate([keys.chosen(request, token) for keys in sources]),
            oracle.f64(q[request, token]),
        )
        part, part_lse = oracle.attend(
            query[:, None], rows, rows[:, : dim_v_of(q)], True, dim**-0.5, sink, round_to
        )
        out[request, token], lse[request, :, token] = part[:, 0], part_lse[:, 0]
        largest[request, :, token] = (query @ rows.T).max(axis=1, initial=-np.inf) * dim**-0.5
    return out, np.where(lse == -np.inf, np.inf, lse), largest


def assert_matches(results, q, *sources, sink=None):
    (exact, *statistics), (plain, *_) = expected(q, sources, sink), expected(q, sources, sink, q.dtype)
    oracle.assert_rows_close(results[0], exact, plain)
    for result, statistic in zip(results[1:], statistics, strict=False):
        oracle.assert_lse_close(result, statistic)


def decode(implementation, q, keys, extra=None, sink=None):
    options = {
        "indices": keys.indices,
        "topk_length": keys.lengths,
        "kv_format": keys.kv_format,
        "attn_sink": sink,
    }
    if extra is not None:
        options |= {"extra_k_cache": extra.cache, "extra_indices_in_kvcache": extra.indices}
        options |= {"extra_topk_length": extra.lengths, "extra_kv_format": extra.kv_format}
    return jax_mla.flash_mla_with_kvcache(
        q, keys.cache, None, None, dim_v_of(q), **options, implementation=implementation
    )


def prefill(implementation, q, keys, sink=None):
    """Returns the results in decode's order and shapes."""
    kv = keys.cache.reshape(-1, 1, q.shape[-1])
    out, largest, lse = jax_mla.flash_mla_sparse_fwd(
        q[:, 0],
        kv,
        keys.indices,
        q.shape[-1] ** -0.5,
        dim_v_of(q),
        sink,
        keys.lengths,
        implementation=implementation,
    )
    return out[:, None], lse[..., None], largest[..., None]


def check_second_cache_lengths_and_sink(implementation, formats, heads):
    keys = make_keys((5, 2, 128), formats[0], dim=512, lengths=[128, 0, 48, 999, 0])
    extra = make_keys((5, 2, 200), formats[1], dim=512, page_size=7, lengths=[1, 200, 0, 97, 0], seed=1)
    q, sink = make_q(keys, heads), np.resize([-np.inf, np.inf, 3.0, 12.0], heads)
    for sized in small_and_large(implementation, keys):
        assert_matches(decode(implementation, q, sized, extra, sink), q, keys, extra, sink=sink)


def check_prefill(implementation, kv_format, dim, heads):
    keys = make_keys(
        (9, 1, 257), kv_format, dim=dim, page_size=1, lengths=[257, 200, 0, 1, 48, 96, 257, 256, 31]
    )
    q, sink = make_q(keys, heads), np.linspace(-5, 15, heads)
    for sized in small_and_large(implementation, keys):
        assert_matches(prefill(implementation, q, sized, sink), q, keys, sink=sink)
