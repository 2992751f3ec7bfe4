"""Indexer inputs of small integers, whose scores are exact in every dtype, and often tied."""

import dataclasses
from typing import Any

import numpy as np

import jax_mla
from support import oracle
from support.decode_cases import make_case, pack
from support.format_oracle import BF16, E4M3, quantise

TOPK = 48


@dataclasses.dataclass
class Case:
    q: Any
    weights: Any
    keys: list
    """For each request."""

    def scores(self, request):
        products = oracle.f64(self.q[request]) @ self.keys[request].T
        return (self.weights[request, ..., None] * products.clip(0)).sum(axis=1)

    def scores_at(self, positions):
        padded = (
            np.pad(self.scores(i), [(0, 0), (0, 1)], constant_values=-np.inf) for i in range(len(self.keys))
        )
        return [np.take_along_axis(x, np.asarray(own), 1) for x, own in zip(padded, positions, strict=True)]

    def expected(self, causal=True, counts=None, ends=None):
        result = np.full((*self.q.shape[:2], TOPK), -1)
        for request, keys in enumerate(self.keys):
            count = self.q.shape[1] if counts is None else counts[request]
            scores = self.scores(request)[:count]
            own_ends = len(keys) - causal * np.arange(count)[::-1]
            own_ends = own_ends if ends is None else np.minimum(own_ends, ends[request].clip(0))
            result[request, :count] = oracle.top_k(scores, TOPK, ends=own_ends)
        return result

    def paged(self, kv_format, page_size=16, max_len=None):
        lengths = [len(keys) for keys in self.keys]
        pages = make_case(lengths, heads=1, dims=(128, 128), page_size=page_size, max_len=max_len)
        for table, keys in zip(pages.table, self.keys, strict=True):
            position = np.arange(len(keys))
            pages.cache[table[position // page_size], position % page_size, 0] = keys
        cache = np.pad(
            pages.cache, [(0, -len(pages.cache) % 8), (0, 0), (0, 0), (0, 0)], constant_values=np.nan
        )
        cache = quantise(cache, kv_format)[0] if kv_format == "index_fp8" else cache.astype(kv_format)
        return {"k": cache, "block_table": pages.table, "cache_seqlens": pages.lengths}

    def packed(self, dtype):
        keys = np.concatenate([*self.keys, np.full((3, 128), np.nan)])
        arguments = {"cu_seqlens_kv": np.cumsum([0, *map(len, self.keys)], dtype=np.int32)}
        if dtype is E4M3:
            arguments["k_scale"] = 2.0 ** (np.arange(len(keys), dtype=np.float32) % 3)
            keys = keys / arguments["k_scale"][:, None]
        return arguments | {"k": keys.astype(dtype)}

    def run(self, implementation, keys, **options):
        return index(implementation, self.q, self.weights, keys, **options)

    def check_ragged(self, implementation, keys, counts, tokens):
        boundaries = np.cumsum([1, *counts])
        q, weights = (pack(x, boundaries, tokens, np.nan) for x in (self.q, self.weights))
        result = index(implementation, q, weights, keys, cu_seqlens_q=boundaries)
        np.testing.assert_array_equal(result, pack(self.expected(counts=counts), boundaries, tokens, -1))


def index(implementation, q, weights, keys, **options):
    return jax_mla.lightning_indexer(
        q, weights=weights, topk=TOPK, **keys, **options, implementation=implementation
    )


def integer_case(lengths=(700, 0, 30, 2100), q_len=1, heads=64, dtype=BF16, seed=0):
    random = np.random.default_rng(seed)
    return Case(
        random.integers(-2, 3, (len(lengths), q_len, heads, 128)).astype(dtype),
        random.integers(-2, 5, (len(lengths), q_len, heads)).astype(np.float32),
        [random.integers(-2, 3, (length, 128)).astype(float) for length in lengths],
    )
