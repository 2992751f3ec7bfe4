"""Decode with windows, chunks, starts, trees and ragged queries."""

import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P
from support import oracle
from support.decode_cases import (
    JUNK_PAGE,
    assert_close,
    assert_same_bits,
    check_ragged,
    make_case,
    pack,
    run_ragged,
    spoil_unseen,
)
from support.mask_cases import DIMS, MASKS, STARTS, TREE, small_case
from support.meshes import MESH_KINDS, make_mesh, place, run_and_list_collectives

import jax_mla
from jax_mla._decode import xla

# Each core, alone and in pairs, with gathered rows and with runs of them.
KERNEL_SHAPES = {
    "narrow": {"heads": 3, "kv_heads": 1, "dims": (576, 512), "page_size": 16},
    "wide": {"heads": 12, "kv_heads": 1, "dims": (576, 512), "page_size": 8},
    "pairs": {"heads": 100, "kv_heads": 2, "dims": (576, 512), "page_size": 64},
}
each_mask = pytest.mark.parametrize("masks", MASKS.values(), ids=MASKS)


@each_mask
def test_masks_hide_nan_and_junk_pages(implementation, masks):
    out, _ = spoil_unseen(small_case(), **masks).check(implementation, **masks)
    assert np.isfinite(oracle.f64(out)).all()


@each_mask
def test_ragged_queries_with_masks(implementation, masks):
    check_ragged(implementation, small_case(), np.array([2, 3, 5, 10, 14]), **masks)


@pytest.mark.memcheck
@pytest.mark.parametrize("name", ["causal window", "chunk", "tree", "all"])
@pytest.mark.parametrize("shape", KERNEL_SHAPES)
def test_cuda_cores_with_masks(gpu, shape, name):
    spoil_unseen(small_case(**KERNEL_SHAPES[shape]), **MASKS[name]).check("cuda", **MASKS[name])
    check_ragged("cuda", small_case(**KERNEL_SHAPES[shape]), np.array([2, 3, 5, 10, 14]), **MASKS[name])


@pytest.mark.parametrize("masks", [{"causal": True}, {"window": 40}, {"chunk": 64, "causal": True}], ids=str)
def test_prefill_chunks_among_decodes(implementation, masks):
    case = small_case([700, 150, 333, 120, 9], q_len=150, heads=16, kv_heads=1, page_size=16)
    case.check(implementation, **masks)
    check_ragged(implementation, case, np.cumsum([0, 1, 150, 2, 77, 0]), tokens=240, **masks)


def test_cuda_cores_share_the_device_in_any_proportion(gpu):
    case = small_case([6000, 5000, 9000, 40, 1], q_len=40, heads=16, kv_heads=1, page_size=16)
    for counts in (1, 2, 1, 1, 1), (40, 3, 9, 40, 0), (1, 40, 2, 0, 1), (40, 40, 40, 0, 1), (2, 1, 1, 3, 0):
        check_ragged("cuda", case, np.cumsum([0, *counts]), tokens=121, causal=True)


def test_tree_wider_than_a_tile(implementation):
    tree = np.random.default_rng(0).random((2, 70, 70)) < 0.1
    spoil_unseen(small_case([200, 60], q_len=70), tree_mask=tree).check(implementation, tree_mask=tree)


def test_more_requests_than_one_scan_holds(implementation):
    counts = np.arange(600) % 3
    case = small_case(np.arange(600) % 11, q_len=2, heads=20, kv_heads=1)
    check_ragged(implementation, case, np.cumsum([0, *counts]), tokens=610, causal=True)


def test_wrong_page_spoils_queries_that_do_not_see_it(implementation):
    case = small_case([300, 300], q_len=150, heads=16, kv_heads=1)
    case.table[1, 60] = -1
    out, _ = case.check(implementation, causal=True, window=20)
    assert np.isnan(oracle.f64(out[1])).all()


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 90)), min_size=4, max_size=4))
def test_any_mix_of_requests(implementation, requests):
    counts, lengths = zip(*requests, strict=True)
    sink = np.linspace(-3, 9, 20)
    check_ragged(
        implementation,
        small_case(lengths, max_len=90, heads=20),
        np.cumsum([0, *counts]),
        causal=True,
        attn_sink=sink,
    )


def test_ragged_queries_over_a_contiguous_cache(implementation):
    case = small_case([4, 2, 3, 1])
    contiguous = dataclasses.replace(case, cache=case.cache[case.table[:, 0]], table=None)
    boundaries = np.array([0, 2, 2, 5, 6])
    assert_same_bits(*(run_ragged(implementation, x, boundaries) for x in (contiguous, case)))


@pytest.mark.parametrize(("batch", "tokens"), [(0, 3), (2, 0)])
def test_no_requests_or_no_tokens(implementation, batch, tokens):
    case = small_case([9, 9])
    case = dataclasses.replace(
        case, q=case.q[0, :tokens], table=case.table[:batch], lengths=case.lengths[:batch]
    )
    out, lse = case.run(implementation, cu_seqlens_q=np.zeros(batch + 1, int))
    np.testing.assert_array_equal(oracle.f64(out), np.zeros((tokens, 4, DIMS[1])))
    np.testing.assert_array_equal(lse, np.full((tokens, 4), np.inf))


@pytest.mark.parametrize("fault", ["length", "page", "boundary", "tree"])
def test_a_wrong_value_spoils_only_its_request(implementation, fault):
    case, boundaries = small_case([30, 41]), np.array([0, 2, 7])
    case.q = pack(case.q, boundaries, 7, np.nan)
    options = {"causal": True, "cu_seqlens_q": boundaries, "tree_mask": np.ones((7, 5), bool)}
    right, right_lse = case.run(implementation, **options)
    if fault == "length":
        case.lengths[1] = -1
    elif fault == "page":
        case.table[1, 10] = JUNK_PAGE  # Only the last query sees it.
    elif fault == "boundary":
        boundaries[2] = 2**31 - 1
    else:
        options["tree_mask"] = np.ones((7, 4), bool)
    out, lse = case.run(implementation, **options)
    assert_close([out[:2], lse[:2]], [right[:2], right_lse[:2]])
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
    return jax_mla.flash_mla_with_kvcache(q, cache, table, lengths, DIMS[1], **options, implementation="xla")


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
        ({"shared_prefix_len": STARTS}, "expected a scalar"),
        ({"shared_prefix_len": 1.5}, "expected integers"),
    ],
)
def test_wrong_arguments(options, message):
    case = small_case(kv_heads=1)
    with pytest.raises((ValueError, TypeError), match=message):
        case.run(**{"implementation": "xla"} | options)


@pytest.mark.parametrize("fault", [False, True])
def test_portable_path_in_blocks_of_queries(monkeypatch, fault):
    """A wrong page spoils its whole request, though only the last block of queries sees it."""
    monkeypatch.setattr(xla, "BLOCK_ELEMENTS", 3 * 3 * (128 + 8))
    case = make_case([33, 5, 21], q_len=7, heads=3, dims=(16, 8), page_size=4)
    if fault:
        case.table[0, 8] = -1
    tree = np.random.default_rng(0).random((3, 7, 7)) < 0.7
    tree[0, 6, 6] = True
    case.check("xla", causal=True, window=20, tree_mask=tree, attn_sink=np.arange(3.0))
