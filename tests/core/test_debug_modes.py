"""Eager calls under JAX's checking modes. The whole suite runs under the others; see conftest.py."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import oracle
from support.decode_cases import normal

import jax_mla

MODES = {
    "debug_nans": functools.partial(jax.debug_nans, True),
    "transfer_guard": functools.partial(jax.transfer_guard, "disallow"),
    "disable_jit": jax.disable_jit,
}


def floats(*shape, dtype=jnp.bfloat16):
    return jnp.asarray(normal(np.random.default_rng(0), shape, dtype, 0.25))


def integers(values, dtype=np.int32):
    return jnp.asarray(np.array(values, dtype))


@jax.jit
def ones_like(arrays):
    return jax.tree.map(jnp.ones_like, arrays)


def with_gradients(function, *inputs):
    results, pull_back = jax.vjp(function, *inputs)
    return results, pull_back(ones_like(results))


@functools.cache
def calls(implementation):
    """All inputs are on the device and finite. Each call has a query without keys, or padding."""
    options = {"implementation": implementation}
    q, tokens, cache, rows = floats(2, 2, 2, 288), floats(4, 2, 288), floats(4, 4, 1, 288), floats(16, 288)
    heads, prompt, weights, keys = floats(4, 2, 128), floats(1, 4, 2, 128), floats(4, 2), floats(4, 128)
    table, lengths, cu = integers([[0, 1], [0, 2]]), integers([7, 0], np.uint32), integers([0, 1, 3])
    indices, slots = integers([[0, 5], [-1, -1], [1, 2], [4, 99]]), integers([0, -1, 5, 99])
    ids, unsigned = integers([[0, 0, 1, 2]]), integers([[0, 1, 1, 1]], np.uint32)
    sink, lse, prefix = floats(2, dtype=np.float32), floats(4, 2, dtype=np.float32), integers(4)
    empty = jnp.full_like(lse, -np.inf)
    paged = {"block_table": table, "cache_seqlens": lengths}

    def decode():
        plan = jax_mla.get_mla_metadata(lengths, 4)
        decode = functools.partial(jax_mla.flash_mla_with_kvcache, **options)
        return (
            decode(q, cache, table, lengths, 256, *plan, attn_sink=sink, shared_prefix_len=prefix),
            decode(tokens, cache, None, None, 256, indices=indices, cu_seqlens_q=cu),
            jax_mla.get_mla_metadata(lengths, 4, topk=2),
        )

    def prefill():
        tags = {"segment_ids": ids, "kv_segment_ids": unsigned, "positions": unsigned}
        return (
            with_gradients(
                lambda x, s: jax_mla.mla_attention(x, x, x, attn_sink=s, **tags, **options), prompt, sink
            ),
            with_gradients(lambda x: jax_mla.flash_attn_varlen_func(x, x, x, cu, cu, **options), heads),
            with_gradients(lambda x, lse: jax_mla.merge_attn_states([x, x], [lse, empty]), heads, lse),
        )

    def loss(*indexer, **choice):
        return jax_mla.indexer_loss(*indexer, heads, keys, lse, **choice, **options)

    def sparse():
        return (
            with_gradients(
                lambda *x: jax_mla.flash_mla_sparse_fwd(*x, indices, 0.1, 256, **options), tokens, rows
            ),
            with_gradients(lambda *x: jax_mla.indexer_scores(*x, indices, **options), heads, keys, weights),
            jax_mla.sparse_attention_probs(tokens, rows, indices, lse, 0.1, **options),
            with_gradients(functools.partial(loss, causal=True), heads, keys, weights),
            with_gradients(functools.partial(loss, indices=indices), heads, keys, weights),
        )

    def cache_and_indexer():
        written = jax_mla.concat_and_cache_mla(
            keys, None, jax_mla.init_kv_cache(4, 4, kv_format="index_fp8"), slots
        )
        return (
            jax_mla.gather_cache(jax_mla.copy_cache_rows(written, slots, slots), table, cu, 4),
            jax_mla.dequantize_k_cache(jax_mla.quantize_k_cache(cache, "fp8"), "fp8"),
            jax_mla.logical_to_slots(slots, table, 4, cu_seqlens_q=cu),
            jax_mla.lightning_indexer(heads, written, weights, 3, cu_seqlens_q=cu, **paged, **options),
        )

    rotation, k_up = jax_mla.Rotation(floats(4, 16), floats(4, 16)), floats(32, 2, 128)

    def fused():
        queries, written = jax_mla.concat_and_cache_mla_rope_fused(
            (heads, heads), keys, None, cache, slots, rotation, kv_norm=jax_mla.Norm(), k_up=k_up, **options
        )
        return queries, written, jax_mla.expand_values(queries[0], k_up, **options)

    return {call.__name__: call for call in (decode, prefill, sparse, fused, cache_and_indexer)}


@pytest.mark.parametrize("name", ["decode", "prefill", "sparse", "fused", "cache_and_indexer"])
@pytest.mark.parametrize("mode", MODES)
def test_results_are_the_same(implementation, mode, name):
    call = calls(implementation)[name]
    with MODES[mode]():
        results = jax.block_until_ready(call())
    for result, expected in zip(*map(jax.tree.leaves, (results, call())), strict=True):
        np.testing.assert_allclose(oracle.f64(result), oracle.f64(expected), rtol=2**-6, atol=2**-8)
