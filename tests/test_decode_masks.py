"""Decode with windows, chunks, starts, trees and ragged queries. Only the portable path takes these."""

import dataclasses

import jax
import numpy as np
import oracle
import pytest
from decode_cases import JUNK_PAGE, assert_same_bits, make_case
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P
from meshes import MESH_KINDS, make_mesh, place, run_and_list_collectives

import jax_mla

DIMS = (24, 16)
LENGTHS = [70, 0, 2300, 3]
STARTS = np.array([33, 5, 1100, -4])
TREE = np.random.default_rng(0).random((4, 5, 5)) < 0.5
MASKS = {
    "window": {"window": 20},
    "causal window": {"window": 20, "causal": True},
    "window of one": {"window": 1},
    "chunk": {"chunk": 17},
    "starts": {"cache_starts": STARTS},
    "starts past the end": {"cache_starts": np.full(4, 2**31 - 1)},
    "tree": {"tree_mask": TREE},
    "all": {"causal": True, "window": 1500, "chunk": 2000, "cache_starts": STARTS, "tree_mask": TREE},
}
each_mask = pytest.mark.parametrize("masks", MASKS.values(), ids=MASKS)


def small_case(lengths=LENGTHS, q_len=5, **options):
    return make_case(lengths, q_len=q_len, dims=DIMS, page_size=4, **{"heads": 4, "kv_heads": 2} | options)


def spoil_unseen(case, causal=False, **masks):
    for request, length in enumerate(case.lengths):
        seen = oracle.visible_keys(request, case.q.shape[1], length, causal, **masks).any(axis=0)
        unseen = np.flatnonzero(~seen)
        case.cache[case.table[request, unseen // 4], unseen % 4] = np.nan
        case.table[request, np.setdiff1d(unseen // 4, np.flatnonzero(seen) // 4)] = JUNK_PAGE
    return case


@each_mask
def test_masks_hide_nan_and_junk_pages(masks):
    out, _ = spoil_unseen(small_case(), **masks).check("xla", **masks)
    assert np.isfinite(oracle.f64(out)).all()


def pack(array, boundaries, tokens, padding):
    """Takes each request's leading queries, and lays them end to end."""
    packed = np.full((tokens, *array.shape[2:]), padding, array.dtype)
    for rows, begin, end in zip(array, boundaries, boundaries[1:], strict=False):
        packed[begin:end] = rows[: end - begin]
    return packed


def run_ragged(case, boundaries, tokens=24, **options):
    if "tree_mask" in options:
        options["tree_mask"] = pack(options["tree_mask"], boundaries, tokens, True)
    packed = dataclasses.replace(case, q=pack(case.q, boundaries, tokens, np.nan))
    return tuple(map(np.asarray, packed.run("xla", cu_seqlens_q=boundaries, **options)))


def check_ragged(case, boundaries, **options):
    out, lse = run_ragged(case, boundaries, **options)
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


@each_mask
def test_ragged_queries_with_masks(masks):
    check_ragged(small_case(), np.array([2, 3, 5, 10, 14]), **masks)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 90)), min_size=4, max_size=4))
def test_any_mix_of_requests(requests):
    counts, lengths = zip(*requests, strict=True)
    sink = np.linspace(-3, 9, 4)
    check_ragged(small_case(lengths, max_len=90), np.cumsum([0, *counts]), causal=True, attn_sink=sink)


def test_ragged_queries_over_a_contiguous_cache():
    case = small_case([4, 2, 3, 1])
    contiguous = dataclasses.replace(case, cache=case.cache[case.table[:, 0]], table=None)
    boundaries = np.array([0, 2, 2, 5, 6])
    assert_same_bits(run_ragged(contiguous, boundaries), run_ragged(case, boundaries))


@pytest.mark.parametrize(("batch", "tokens"), [(0, 3), (2, 0)])
def test_no_requests_or_no_tokens(batch, tokens):
    case = small_case([9, 9])
    case = dataclasses.replace(
        case, q=case.q[0, :tokens], table=case.table[:batch], lengths=case.lengths[:batch]
    )
    out, lse = case.run("xla", cu_seqlens_q=np.zeros(batch + 1, int))
    np.testing.assert_array_equal(oracle.f64(out), np.zeros((tokens, 4, 16)))
    np.testing.assert_array_equal(lse, np.full((tokens, 4), np.inf))


@pytest.mark.parametrize("fault", ["length", "page", "boundary", "tree"])
def test_a_wrong_value_spoils_only_its_request(fault):
    case, boundaries = small_case([30, 41]), np.array([0, 2, 7])
    case.q = pack(case.q, boundaries, 7, np.nan)
    options = {"causal": True, "cu_seqlens_q": boundaries, "tree_mask": np.ones((7, 5), bool)}
    right, _ = case.run("xla", **options)
    if fault == "length":
        case.lengths[1] = -1
    elif fault == "page":
        case.table[1, 10] = JUNK_PAGE  # Only the last query sees it.
    elif fault == "boundary":
        boundaries[2] = 2**31 - 1
    else:
        options["tree_mask"] = np.ones((7, 4), bool)
    out, lse = case.run("xla", **options)
    assert_same_bits([out[:2]], [right[:2]])
    assert np.isnan(oracle.f64(out[2:])).all()
    assert np.isnan(lse[2:]).all()


def test_ragged_sparse_queries(implementation):
    case = make_case([64] * 4)
    slots = np.random.default_rng(0).integers(0, 64, (4, 40)) + 64 * case.table
    lengths = np.array([40, 7, 25, 40])

    def run(q, slots, **options):
        return dataclasses.replace(case, q=q).run(
            implementation, indices=slots, topk_length=lengths, **options
        )

    batched, batched_lse = run(case.q, slots[:, None])
    case.q[3] = np.nan
    out, lse = run(case.q[:, 0], slots, cu_seqlens_q=np.array([0, 2, 2, 3]))
    oracle.assert_rows_close(out[:3], *[oracle.f64(batched[:3, 0])] * 2)
    oracle.assert_lse_close(lse[:3], oracle.f64(batched_lse[:3, :, 0]))
    assert (out[3] == 0).all()
    assert (lse[3] == np.inf).all()


def masked(q, cache, table, lengths, starts, tree, boundaries=None):
    options = {"cache_starts": starts, "tree_mask": tree, "cu_seqlens_q": boundaries, "window": 50}
    return jax_mla.flash_mla_with_kvcache(q, cache, table, lengths, 16, **options, implementation="xla")


@pytest.mark.parametrize("kind", MESH_KINDS)
def test_masks_shard_over_batch_and_heads(kind):
    case = small_case(kv_heads=1)
    arrays = (case.q, case.cache, case.table, case.lengths, STARTS, TREE)
    specs = (P("data", None, "model"), P(), *[P("data")] * 4)
    results, collectives = run_and_list_collectives(masked, *place(make_mesh(kind), arrays, specs))
    case.assert_matches(results, cache_starts=STARTS, tree_mask=TREE, window=50)
    assert not collectives


def ragged_arrays():
    case, boundaries = small_case(kv_heads=1), np.array([0, 1, 3, 8, 12])
    q, tree = pack(case.q, boundaries, 16, np.nan), pack(TREE, boundaries, 16, True)
    return q, case.cache, case.table, case.lengths, STARTS, tree, boundaries


def assert_close(results, expected):
    oracle.assert_rows_close(results[0], *[oracle.f64(expected[0])] * 2)
    oracle.assert_lse_close(results[1], oracle.f64(expected[1]))


@pytest.mark.parametrize("kind", MESH_KINDS)
def test_ragged_queries_shard_over_heads(kind):
    arrays = place(make_mesh(kind), ragged_arrays(), (P(None, "model"), *[P()] * 6))
    results, collectives = run_and_list_collectives(masked, *arrays)
    assert_close(results, masked(*ragged_arrays()))
    assert not collectives


def test_ragged_queries_inside_shard_map():
    mesh, specs = make_mesh("auto"), (P(None, "model"), *[P()] * 6)
    on_shards = jax.shard_map(masked, mesh=mesh, in_specs=specs, out_specs=specs[0])
    assert_close(jax.jit(on_shards)(*place(mesh, ragged_arrays(), specs)), masked(*ragged_arrays()))


def test_vmap_over_boundaries():
    *arrays, boundaries = ragged_arrays()
    members = np.stack([boundaries, boundaries // 2])
    results = jax.vmap(lambda x: masked(*arrays, x))(members)
    for i, member in enumerate(members):
        assert_close([result[i] for result in results], masked(*arrays, member))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 0}, "window is 0"),
        ({"cache_starts": STARTS[:3]}, r"cache_starts has shape \(3,\); expected \[batch=4\]"),
        ({"tree_mask": TREE[..., :4]}, r"expected \[batch=4, q_len=5, q_len=5\]"),
        ({"tree_mask": TREE.astype(int)}, "expected bool"),
        ({"cu_seqlens_q": np.arange(5)}, r"expected \[tokens, heads, dim\]"),
        ({"indices": np.zeros((4, 5, 8), int), "chunk": 4}, "chunk is given, but indices"),
        ({"window": 9, "implementation": "cuda"}, "kernels take no window"),
    ],
)
def test_wrong_arguments(options, message):
    case = small_case(kv_heads=1)
    with pytest.raises((ValueError, TypeError), match=message):
        case.run(**{"implementation": "xla"} | options)
