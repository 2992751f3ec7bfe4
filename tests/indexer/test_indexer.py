"""The lightning indexer. Inputs are small integers, so scores are exact in every dtype, and often tied."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P
from support import oracle
from support.decode_cases import JUNK_PAGE, make_case
from support.format_oracle import BF16, E4M3
from support.indexer_cases import TOPK, Case, index, integer_case
from support.meshes import MESH_KINDS, largest_transfer, make_mesh, place, run_and_list_collectives

import jax_mla


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("q_len", "heads", "dtype", "kv_format", "page_size"),
    [
        (1, 64, E4M3, "index_fp8", 64),
        (3, 32, E4M3, "index_fp8", 7),
        (1, 5, BF16, "index_fp8", 16),
        (5, 64, np.float16, "index_fp8", 16),
        (2, 40, BF16, BF16, 1),
        (1, 64, np.float16, np.float16, 64),
        (9, 2, E4M3, BF16, 16),
        (3, 64, BF16, "index_fp8", 64),
    ],
    ids=str,
)
def test_paged(implementation, q_len, heads, dtype, kv_format, page_size):
    case = integer_case(q_len=q_len, heads=heads, dtype=dtype)
    np.testing.assert_array_equal(case.run(implementation, case.paged(kv_format, page_size)), case.expected())


@pytest.mark.parametrize(
    ("dtype", "kv_format"),
    [(E4M3, "index_fp8"), (BF16, "index_fp8"), (BF16, BF16), (np.float16, np.float16)],
    ids=str,
)
def test_every_shape_of_block(gpu, dtype, kv_format):
    for heads, q_len in [(64, 1), (64, 2), (64, 3), (64, 4), (32, 2), (32, 3), (32, 6), (32, 7)]:
        case = integer_case([700, 30, 200], q_len=q_len, heads=heads, dtype=dtype)
        np.testing.assert_array_equal(case.run("cuda", case.paged(kv_format)), case.expected())


@pytest.mark.memcheck
@pytest.mark.parametrize(("q_dtype", "k_dtype"), [(E4M3, E4M3), (BF16, E4M3), (BF16, BF16)], ids=str)
def test_packed(implementation, q_dtype, k_dtype):
    case = integer_case([300, 0, 90, 1000], q_len=130, dtype=q_dtype)
    case.check_ragged(implementation, case.packed(k_dtype), [130, 2, 101, 1], tokens=240)


def test_hundreds_of_uneven_requests(gpu):
    case = integer_case(np.random.default_rng(0).integers(0, 30, 300) ** 2, heads=4)
    np.testing.assert_array_equal(case.run("cuda", case.paged("index_fp8")), case.expected())


def slots_in(keys, positions):
    """For `[batch, q_len, topk]` positions."""
    if "block_table" in keys:
        return jax_mla.logical_to_slots(positions, keys["block_table"], keys["k"].shape[1])
    return np.where(positions < 0, -1, positions + keys["cu_seqlens_kv"][:-1, None, None])


@pytest.mark.memcheck
@pytest.mark.parametrize("form", ["paged", "packed"])
def test_slots(implementation, form):
    case = integer_case(q_len=3, heads=32)
    keys = case.packed(BF16) if form == "packed" else case.paged("index_fp8", 7)
    expected = np.stack([case.expected(), slots_in(keys, case.expected())])
    np.testing.assert_array_equal(case.run(implementation, keys, return_slots=True), expected)
    q, weights = map(np.concatenate, (case.q, case.weights))
    ragged = index(implementation, q, weights, keys, cu_seqlens_q=3 * np.arange(5), return_slots=True)
    np.testing.assert_array_equal(ragged, expected.reshape(2, -1, TOPK))


@pytest.mark.parametrize("lengths", [[700, 0, 30], [0, 0]], ids=str)
def test_chosen_scores(implementation, lengths):
    case = integer_case(lengths, q_len=3, heads=32)
    positions, scores = case.run(implementation, case.paged("index_fp8"), return_scores=True)
    np.testing.assert_array_equal(positions, case.expected())
    np.testing.assert_array_equal(scores, case.scores_at(positions))


def test_queries_of_any_size_on_fp8_keys(implementation):
    """The kernel multiplies in fp16, whose range is far smaller than bf16's."""
    case = integer_case()
    sizes = 2.0 ** np.linspace(-90, 90, 64, dtype=int)[None, None]
    scaled = Case(
        (case.q * sizes[..., None]).astype(BF16), (case.weights / sizes).astype(np.float32), case.keys
    )
    np.testing.assert_array_equal(scaled.run(implementation, case.paged("index_fp8")), case.expected())


def test_without_a_causal_mask(implementation):
    case = integer_case([60, 7], q_len=20, heads=4)
    np.testing.assert_array_equal(
        case.run(implementation, case.packed(BF16), causal=False), case.expected(False)
    )


@settings(max_examples=10)
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 200)), min_size=4, max_size=4))
def test_any_mix_of_requests(implementation, requests):
    counts, lengths = zip(*requests, strict=True)
    case = integer_case(lengths, q_len=5, heads=4)
    case.check_ragged(implementation, case.paged("index_fp8", max_len=200), counts, tokens=22)


@pytest.mark.parametrize("dtype", [BF16, E4M3])
def test_real_scores_are_within_rounding_of_the_best(implementation, dtype):
    random = np.random.default_rng(0)
    q, k = (random.standard_normal(shape).astype(dtype) for shape in [(1, 4, 64, 128), (3000, 128)])
    weights = random.standard_normal((1, 4, 64), np.float32)
    chosen = index(implementation, q, weights, {"k": k}, causal=False)[0]
    scores = (weights[0, ..., None] * (oracle.f64(q[0]) @ oracle.f64(k).T).clip(0)).sum(axis=1)
    shortfall = np.sort(scores)[:, -TOPK] - np.take_along_axis(scores, np.asarray(chosen), 1).min(axis=1)
    assert (shortfall < 1e-3 * scores.std()).all()
    assert (np.diff(chosen) > 0).all()


@pytest.mark.memcheck
@pytest.mark.parametrize("fault", ["negative length", "long length", "page", "boundary"])
def test_a_wrong_value_spoils_only_its_request(implementation, fault):
    case = integer_case([100, 90], heads=4)
    keys = case.packed(BF16) if fault == "boundary" else case.paged(BF16)
    name, place, value = {
        "negative length": ("cache_seqlens", 1, -(2**31)),
        "long length": ("cache_seqlens", 1, 2**31 - 1),
        "page": ("block_table", (1, 2), JUNK_PAGE),
        "boundary": ("cu_seqlens_kv", 2, 2**31 - 1),
    }[fault]
    keys[name][place] = value
    np.testing.assert_array_equal(
        case.run(implementation, keys), [case.expected()[0], np.full((1, TOPK), -1)]
    )


@pytest.mark.parametrize("lengths", [[], [0, 0]], ids=str)
def test_no_keys(implementation, lengths):
    case = integer_case(lengths, heads=4)
    for keys in (case.paged("index_fp8"), case.packed(BF16)):
        np.testing.assert_array_equal(case.run(implementation, keys), case.expected())


@pytest.mark.parametrize("form", ["paged", "packed", "only q"])
def test_vmap(implementation, form):
    cases = [integer_case([100, 70], q_len=2, heads=4, seed=seed) for seed in range(2)]
    if form == "only q":
        cases[1].keys = cases[0].keys
    members = [(x.q, x.weights, x.packed(E4M3) if form == "packed" else x.paged("index_fp8")) for x in cases]
    q, weights, keys = jax.tree.map(lambda *x: np.stack(x), *members)
    in_axes = (0, 0, None if form == "only q" else 0)
    positions, slots = jax.vmap(functools.partial(index, implementation, return_slots=True), in_axes)(
        q, weights, members[0][2] if form == "only q" else keys
    )
    np.testing.assert_array_equal(positions, [case.expected() for case in cases])
    np.testing.assert_array_equal(
        slots, [slots_in(x[2], own) for x, own in zip(members, positions, strict=True)]
    )


@pytest.mark.parametrize("kind", MESH_KINDS)
@pytest.mark.parametrize("form", ["paged", "ragged"])
def test_sharded_queries_need_no_collective(kind, form):
    case, mesh = integer_case([100, 70], q_len=4, heads=4), make_mesh(kind)
    if form == "paged":
        keys, arrays = case.paged("index_fp8"), place(mesh, (case.q, case.weights), [P("data", "model")] * 2)
    else:
        keys = case.packed(E4M3) | {"cu_seqlens_q": np.array([0, 4, 8])}
        arrays = place(
            mesh, (np.concatenate(case.q), np.concatenate(case.weights)), [P(("data", "model"))] * 2
        )
    result, collectives = run_and_list_collectives(
        lambda *x: index(None, *x, keys, return_slots=True), *arrays
    )
    expected = [case.expected(), slots_in(keys, case.expected())]
    np.testing.assert_array_equal(np.asarray(result).reshape(2, 2, 4, -1), expected)
    assert not collectives


@pytest.mark.parametrize("causal", [False, True])
def test_ends_narrow_each_querys_keys(implementation, causal):
    case = integer_case([100, 70], q_len=4, heads=4)
    ends = np.array([[0, 20, 98, 2**40], [-5, 60, 1, 69]])
    expected = case.expected(causal, ends=ends)
    np.testing.assert_array_equal(
        case.run(implementation, case.paged("index_fp8"), causal=causal, ends=ends), expected
    )
    q, weights, ends = map(np.concatenate, (case.q, case.weights, ends))
    ragged = index(
        implementation, q, weights, case.packed(E4M3), causal=causal, ends=ends, cu_seqlens_q=[0, 4, 8]
    )
    np.testing.assert_array_equal(ragged, np.concatenate(expected))
    with pytest.raises(ValueError, match=r"ends has shape \(8,\); expected \[batch=2, q_len=4\]"):
        case.run(implementation, case.paged("index_fp8"), ends=ends)


@pytest.mark.parametrize("kind", MESH_KINDS)
def test_sharded_ends(kind):
    case, ends = integer_case([100, 70], q_len=4, heads=4), np.array([[0, 20, 98, 999], [-5, 60, 1, 69]])
    keys = case.paged("index_fp8")
    arrays = place(make_mesh(kind), (case.q, case.weights, ends), [P("data", "model")] * 3)
    result, collectives = run_and_list_collectives(
        lambda q, w, ends: index(None, q, w, keys, ends=ends), *arrays
    )
    np.testing.assert_array_equal(result, case.expected(ends=ends))
    assert not collectives


@pytest.mark.parametrize("kind", MESH_KINDS)
def test_cache_sharded_over_its_pages_is_not_gathered(kind):
    case, mesh = integer_case(q_len=2, heads=1), make_mesh(kind)
    keys = case.paged("index_fp8")
    arrays = place(mesh, (case.q, keys["k"]), (P("data"), P("model")))
    step = jax.jit(
        lambda q, k: index(None, q, case.weights, keys | {"k": k}, return_slots=True, return_scores=True)
    )
    compiled = step.lower(*arrays).compile()
    expected = case.expected()
    np.testing.assert_array_equal(
        compiled(*arrays), [expected, slots_in(keys, expected), case.scores_at(expected)]
    )
    assert largest_transfer(compiled) <= 4 * expected.size


def long_prefill(implementation, tokens):
    shapes = [((1, tokens, 64, 128), E4M3), ((1, tokens, 64), np.float32), ((tokens, 128), E4M3)]
    step = jax.jit(lambda q, weights, k: index(implementation, q, weights, {"k": k}))
    return step.lower(*(jax.ShapeDtypeStruct(*x) for x in shapes)).compile()


def test_scratch_at_128k_by_128k(hopper):
    assert long_prefill("cuda", 2**17).memory_analysis().temp_size_in_bytes < 2**30


@pytest.mark.xdist_group("gigabytes")
def test_more_scores_than_one_chunk_holds(hopper):
    case = integer_case([70000], q_len=2100, heads=1)
    result = case.run("cuda", case.packed(E4M3))
    last = dataclasses.replace(case, q=case.q[:, -3:], weights=case.weights[:, -3:])
    first = Case(case.q[:, :3], case.weights[:, :3], [case.keys[0][:-2097]])
    np.testing.assert_array_equal(
        result[:, [0, 1, 2, -3, -2, -1]], np.hstack([first.expected(), last.expected()])
    )


@pytest.mark.xdist_group("gigabytes")
def test_page_five_gibibytes_into_the_cache(hopper):
    case = integer_case([200])
    keys, offset = case.paged("index_fp8"), 5 * 2**30 // (16 * 132)
    cache = jax.jit(lambda pages: jnp.pad(pages, [(offset, 0), (0, 0), (0, 0), (0, 0)]))(keys["k"])
    far = keys | {"k": cache, "block_table": keys["block_table"] + offset}
    np.testing.assert_array_equal(case.run("cuda", far), case.expected())


def test_indexer_slots_and_sparse_decode_give_the_dense_result(implementation):
    dense, case = make_case([TOPK, 0, 17], q_len=2, page_size=16), integer_case([TOPK, 0, 17], q_len=2)
    keys = case.paged("index_fp8")
    slots = jax_mla.logical_to_slots(case.run(implementation, keys), dense.table, 16)
    dense.assert_matches(dense.run(implementation, indices=slots), causal=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cu_seqlens_kv": None}, "cu_seqlens_kv is None with a batch of 2"),
        ({"cache_seqlens": [1, 1]}, "cu_seqlens_kv is for packed keys"),
        ({"block_table": [[0], [1]]}, "block_table is given without cache_seqlens"),
        ({"k_scale": np.ones(11)}, "only float8_e4m3fn keys have one"),
        ({"k": np.zeros((11, 64), BF16)}, r"expected \[tokens_kv, dim=128\]"),
        (
            {"k": np.zeros((2, 4, 1, 128), E4M3), "cache_seqlens": [1, 1], "cu_seqlens_kv": None},
            "in 'index_fp8'",
        ),
    ],
)
def test_wrong_arguments(change, message):
    case = integer_case([5, 3], heads=4)
    with pytest.raises(ValueError, match=message):
        case.run(None, case.packed(BF16) | change)
