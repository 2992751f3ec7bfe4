"""Sparse decode and sparse prefill against the oracle. Every row that no query picks holds NaN."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P
from support import oracle
from support.decode_cases import assert_same_bits
from support.format_oracle import DIMS
from support.meshes import MESH_KINDS, make_mesh, place, run_and_list_collectives
from support.sparse_cases import (
    Keys,
    assert_matches,
    check_prefill,
    check_second_cache_lengths_and_sink,
    decode,
    expected,
    make_keys,
    make_q,
    prefill,
    small_and_large,
)

import jax_mla


@pytest.mark.parametrize("heads", [5, 32, 64, 128])
@pytest.mark.parametrize("kv_format", ["bf16", *DIMS])
def test_formats(implementation, kv_format, heads):
    keys = make_keys((3, 2, 333), kv_format)
    q = make_q(keys, heads)
    for sized in small_and_large(implementation, keys):
        assert_matches(decode(implementation, q, sized), q, keys)


@pytest.mark.memcheck
@pytest.mark.parametrize("page_size", [2, 53, 61, 69, 576])
def test_page_sizes(implementation, page_size):
    keys = make_keys((3, 1, 130), "v4", page_size=page_size)
    q = make_q(keys, 128 if page_size == 61 else 16)
    for sized in small_and_large(implementation, keys):
        assert_matches(decode(implementation, q, sized), q, keys)


@pytest.mark.memcheck
@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("formats", [("v4", "v41_fp4"), ("bf16", "v41"), ("v32_no_rope", "bf16")], ids=str)
def test_second_cache_lengths_and_sink(implementation, formats, heads):
    check_second_cache_lengths_and_sink(implementation, formats, heads)


@pytest.mark.parametrize("heads", [16, 64, 128])
def test_many_queries_per_worker_repeat_their_bits(implementation, heads):
    lengths = np.arange(300 if implementation == "cuda" else 20) * 7 % 150
    keys = make_keys((len(lengths), 1, 150), "v32", lengths=lengths)
    q = make_q(keys, heads)
    first = decode(implementation, q, keys)
    assert_matches(first, q, keys)
    for _ in range(20 if implementation == "cuda" else 1):
        assert_same_bits(decode(implementation, q, keys), first)


@settings(max_examples=10)
@given(lengths=st.lists(st.integers(0, 220), min_size=6, max_size=6), skipped=st.sampled_from([0, 0.5, 0.99]))
def test_any_lengths(implementation, lengths, skipped):
    keys = make_keys((3, 1, 200), "v4", lengths=lengths[:3], skipped=skipped)
    extra = make_keys((3, 1, 200), "v4", lengths=lengths[3:], skipped=skipped, seed=1)
    q = make_q(keys, 40, spread=20)
    for sized in small_and_large(implementation, keys):
        assert_matches(decode(implementation, q, sized, extra), q, keys, extra)


def test_negative_length_gives_nan_to_its_request_alone(implementation):
    keys = make_keys((3, 2, 60), lengths=[60, 60, 60])
    q = make_q(keys, 16)
    clean, spoiled = (
        decode(implementation, q, keys),
        decode(implementation, q, dataclasses.replace(keys, lengths=[60, -1, 60])),
    )
    for result, reference in zip(spoiled, clean, strict=True):
        assert np.isnan(oracle.f64(result[1])).all()
        assert_same_bits([result[::2]], [reference[::2]])


@pytest.mark.parametrize("shape", [(2, 1, 0), (0, 1, 8), (2, 0, 8)], ids=str)
def test_nothing_to_attend(implementation, shape):
    keys = make_keys(shape, "v32")
    q = make_q(keys, 16)
    assert_matches(decode(implementation, q, keys), q, keys)


@pytest.mark.parametrize("heads", [3, 24, 64, 128])
@pytest.mark.parametrize(("kv_format", "dim"), [("bf16", 576), ("fp16", 512), ("bf16", 288)])
def test_prefill(implementation, kv_format, dim, heads):
    check_prefill(implementation, kv_format, dim, heads)


def test_flashmla_limits(implementation):
    keys = make_keys((4, 1, 2048), "v32", size=0.1)
    q = make_q(keys, 128, spread=1).clip(-1, 1).astype(jnp.bfloat16)
    oracle.assert_within_limits(
        decode(implementation, q, keys)[0], expected(q, [keys])[0], 1e-3, 2.01 / 128, 5e-6
    )
    keys = make_keys((4, 1, 2048), size=0.1)
    q = make_q(keys, 128, spread=0.1)
    (out, *statistics), (exact, *exact_statistics) = prefill(implementation, q, keys), expected(q, [keys])
    oracle.assert_within_limits(out, exact, 8e-4, 3.01 / 128, 7e-6)
    for result, reference in zip(statistics, exact_statistics, strict=True):
        oracle.assert_within_limits(result[1:], reference[1:], 1e-6, 2.01 / 65536, 1e-7)


def test_70000_queries(implementation):
    keys = make_keys((5, 1, 9), dim=288)
    q = make_q(keys, 1)
    many = dataclasses.replace(keys, indices=np.tile(keys.indices, (14000, 1, 1)))
    assert_matches([x[-5:] for x in prefill(implementation, np.tile(q, (14000, 1, 1, 1)), many)], q, keys)


@pytest.mark.xdist_group("gigabytes")
def test_slot_five_gibibytes_into_the_cache(gpu):
    keys = make_keys((2, 1, 130), "v4", skipped=0)
    q, pages = make_q(keys, 64), 5 * 2**30 // (64 * 584)
    cache = jax.jit(lambda cache: jnp.pad(cache, [(pages, 0), (0, 0), (0, 0), (0, 0)]))(keys.cache)
    far = dataclasses.replace(
        keys, cache=cache, indices=np.where(keys.indices < 0, -1, keys.indices + 64 * pages)
    )
    assert_matches(decode("cuda", q, far), q, keys)
    step = jax.jit(lambda cache: decode("cuda", q, dataclasses.replace(far, cache=cache)))
    assert step.lower(cache).compile().memory_analysis().temp_size_in_bytes < 2**27


def prefill_of_arrays(implementation):
    return lambda q, cache, indices: prefill(implementation, q, Keys("bf16", cache, None, indices, None))


@pytest.mark.parametrize("in_axes", [(0, None, None), (0, 0, 0)], ids=str)
def test_vmap(implementation, in_axes):
    members = [make_keys((4, 1, 120), seed=seed if in_axes[1] == 0 else 0) for seed in range(2)]
    queries = np.stack([make_q(members[0], 4), -make_q(members[0], 4)])
    arrays = [np.stack([getattr(keys, name) for keys in members]) for name in ("cache", "indices")]
    results = jax.vmap(prefill_of_arrays(implementation), in_axes)(
        queries, *(x if in_axes[1] == 0 else x[0] for x in arrays)
    )
    for i, keys in enumerate(members):
        assert_matches([result[i] for result in results], queries[i], keys)


def test_vmap_is_one_launch(built_extension):
    keys = make_keys((4, 1, 120))
    arrays = [np.stack([x, x]) for x in (make_q(keys, 4), keys.cache, keys.indices)]
    text = (
        jax.jit(jax.vmap(prefill_of_arrays(None)))
        .trace(*arrays)
        .lower(lowering_platforms=("cuda",))
        .as_text()
    )
    assert text.count("custom_call @jax_mla_decode") == 1
    assert "stablehlo.while" not in text


@pytest.mark.parametrize("kind", MESH_KINDS)
def test_sharded_over_queries_and_heads(kind):
    keys = make_keys((4, 1, 120))
    q = make_q(keys, 8)
    arrays = place(make_mesh(kind), (q, keys.cache, keys.indices), (P("data", None, "model"), P(), P("data")))
    results, collectives = run_and_list_collectives(prefill_of_arrays(None), *arrays)
    assert_matches(results, q, keys)
    assert not collectives


@pytest.mark.parametrize("kind", MESH_KINDS)
def test_sharded_decode(kind):
    keys = make_keys((4, 2, 120), "v4", lengths=[5, 120, 60, 0])
    q = make_q(keys, 8)
    specs = (P("data", None, "model"), P(), P("data"), P("data"))
    arrays = place(make_mesh(kind), (q, keys.cache, keys.indices, keys.lengths), specs)
    results, collectives = run_and_list_collectives(
        lambda q, cache, *x: decode(None, q, Keys("v4", cache, None, *x)), *arrays
    )
    assert_matches(results, q, keys)
    assert not collectives


def test_portable_memory_is_bounded():
    def temporary_bytes(topk):
        shapes = [
            ((4096, 1, 16, 576), jnp.bfloat16),
            ((8192, 1, 1, 576), jnp.bfloat16),
            ((4096, 1, topk), jnp.int32),
        ]
        compiled = (
            jax.jit(prefill_of_arrays("xla")).lower(*(jax.ShapeDtypeStruct(*x) for x in shapes)).compile()
        )
        return compiled.memory_analysis().temp_size_in_bytes

    # The gathered rows of all queries would take 9 GiB.
    assert temporary_bytes(2048) < 2**30


KEYS = make_keys((2, 1, 8))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"causal": True}, "causal is True"),
        (
            {"indices": np.zeros((2, 8), int)},
            r"indices has shape \(2, 8\); expected \[batch=2, q_len=1, topk\]",
        ),
        ({"indices": None, "topk_length": [1, 1]}, "topk_length is given without indices"),
        ({"extra_indices_in_kvcache": KEYS.indices}, "without extra_k_cache"),
        ({"k_cache": np.zeros((2, 8, 2, 576), jnp.bfloat16)}, "kv_heads of 1 with indices"),
        ({"k_cache": np.zeros((2, 8, 1, 584), np.uint8)}, "does not fit any format with a dim of 576"),
        ({"descale_k": 2.0}, "only an 'fp8' cache has one"),
    ],
)
def test_wrong_arguments(change, message):
    good = {"q": make_q(KEYS, 4), "k_cache": KEYS.cache, "indices": KEYS.indices}
    with pytest.raises(ValueError, match=message):
        jax_mla.flash_mla_with_kvcache(block_table=None, cache_seqlens=None, head_dim_v=512, **good | change)
