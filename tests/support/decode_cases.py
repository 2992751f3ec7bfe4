"""Random decode inputs in which everything unused is hostile, and their comparison with the oracle."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_mla
from support import oracle

JUNK_PAGE = 2147480000
SPEED_OPTIONS = ("shared_prefix_len", "enable_batch_invariant")


def normal(random, shape, dtype, spread=1.0):
    return (random.standard_normal(shape, np.float32) * spread).astype(dtype)


@dataclasses.dataclass
class DecodeCase:
    q: Any
    cache: Any
    table: Any
    lengths: Any
    dim_v: int

    def run(self, implementation, *plan, **options):
        results = jax_mla.flash_mla_with_kvcache(
            self.q,
            self.cache,
            self.table,
            self.lengths,
            self.dim_v,
            *plan,
            implementation=implementation,
            **options,
        )
        return jax.block_until_ready(results)  # A CPU may read the arrays in place, and tests change them.

    def expected(self, softmax_scale=None, causal=False, attn_sink=None, round_to=None, **masks):
        masks = {name: value for name, value in masks.items() if name not in SPEED_OPTIONS}
        arrays = (self.q, self.cache, self.table, self.lengths)
        return oracle.decode(*arrays, self.dim_v, softmax_scale, causal, attn_sink, round_to, **masks)

    def assert_matches(self, results, **options):
        out, lse = results
        assert out.dtype == self.q.dtype
        exact, exact_lse = self.expected(**options)
        plain, _ = self.expected(**options, round_to=out.dtype)
        oracle.assert_rows_close(out, exact, plain)
        oracle.assert_lse_close(lse, exact_lse)

    def check(self, implementation, *plan, **options):
        results = self.run(implementation, *plan, **options)
        self.assert_matches(results, **options)
        return results

    def plan(self, lengths=None):
        _, q_len, heads, _ = self.q.shape
        kv_heads = self.cache.shape[2]
        return jax_mla.get_mla_metadata(
            self.lengths if lengths is None else lengths, q_len * heads // kv_heads, kv_heads
        )


def make_case(
    lengths,
    *,
    q_len=1,
    heads=16,
    kv_heads=1,
    dims=(576, 512),
    page_size=64,
    max_len=None,
    row=None,
    dtype=jnp.bfloat16,
    q_spread=4.0,
    cache_spread=1.0,
    seed=0,
):
    """Logits have a deviation of `q_spread`. With `max_len` given, shapes do not depend on the lengths."""
    random = np.random.default_rng(seed)
    lengths = np.asarray(lengths, np.int32)
    dim, dim_v = dims
    counts = -(-lengths // page_size)
    max_pages = -(-max_len // page_size) if max_len else counts.max(initial=0)
    pages = (len(lengths) * max_pages if max_len else counts.sum()) + 1
    table = np.full((len(lengths), max_pages), JUNK_PAGE, np.int32)
    table[np.arange(max_pages) < counts[:, None]] = random.permutation(pages)[: counts.sum()]
    cache = np.full((pages, page_size, kv_heads, row or dim), np.nan, dtype)
    request, key = np.nonzero(np.arange(max_pages * page_size) < lengths[:, None])
    live = normal(random, (len(key), kv_heads, dim), dtype, cache_spread)
    cache[table[request, key // page_size], key % page_size, :, :dim] = live
    return DecodeCase(
        normal(random, (len(lengths), q_len, heads, dim), dtype, q_spread), cache, table, lengths, dim_v
    )


def assert_same_bits(results, others):
    for result, other in zip(results, others, strict=True):
        assert np.asarray(result).tobytes() == np.asarray(other).tobytes()


def spoil_unseen(case, causal=False, **masks):
    for request, length in enumerate(case.lengths):
        seen = oracle.visible_keys(request, case.q.shape[1], length, causal, **masks).any(axis=0)
        unseen, size = np.flatnonzero(~seen), case.cache.shape[1]
        case.cache[case.table[request, unseen // size], unseen % size] = np.nan
        case.table[request, np.setdiff1d(unseen // size, np.flatnonzero(seen) // size)] = JUNK_PAGE
    return case


def pack(array, boundaries, tokens, padding):
    """Takes each request's leading queries, and lays them end to end."""
    packed = np.full((tokens, *array.shape[2:]), padding, array.dtype)
    for rows, begin, end in zip(array, boundaries, boundaries[1:], strict=False):
        packed[begin:end] = rows[: end - begin]
    return packed


def run_ragged(implementation, case, boundaries, tokens=24, **options):
    if "tree_mask" in options:
        options["tree_mask"] = pack(options["tree_mask"], boundaries, tokens, True)
    packed = dataclasses.replace(case, q=pack(case.q, boundaries, tokens, np.nan))
    return tuple(map(np.asarray, packed.run(implementation, cu_seqlens_q=boundaries, **options)))


def check_ragged(implementation, case, boundaries, tokens=24, **options):
    out, lse = run_ragged(implementation, case, boundaries, tokens, **options)
    for request, count in enumerate(np.diff(boundaries)):
        own, rows = slice(request, request + 1), slice(*boundaries[request : request + 2])
        alone = dataclasses.replace(
            case, q=case.q[own, :count], table=case.table[own], lengths=case.lengths[own]
        )
        masks = dict(options)
        if "tree_mask" in masks:
            masks["tree_mask"] = masks["tree_mask"][own, :count, :count]
        if "cache_starts" in masks:
            masks["cache_starts"] = masks["cache_starts"][own]
        alone.assert_matches((out[None, rows], lse[rows].T[None]), **masks)
    padding = np.r_[: boundaries[0], boundaries[-1] : len(out)]
    assert (out[padding] == 0).all()
    assert (lse[padding] == np.inf).all()


def assert_close(results, expected):
    oracle.assert_rows_close(results[0], *[oracle.f64(expected[0])] * 2)
    oracle.assert_lse_close(results[1], oracle.f64(expected[1]))
