"""Batch invariance and shared prefixes."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P
from support.decode_cases import JUNK_PAGE, assert_same_bits, check_ragged, make_case
from support.invariance import INVARIANT, check_invariance, check_ragged_invariance, members
from support.meshes import MESH_KINDS, make_mesh, place, run_and_list_collectives

import jax_mla
from jax_mla._core.masks import NO_MASK
from jax_mla._decode import prefix
from jax_mla._decode.call import DenseOperands
from jax_mla._decode.visibility import Visibility


def test_same_bits_in_any_batch(implementation):
    check_invariance(implementation, make_case([2500, 0, 700, 31], q_len=2, heads=4, dims=(288, 256)))


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({"heads": 16}, {}),
        ({"heads": 32, "kv_heads": 2, "q_len": 2}, {"window": 5000, "attn_sink": np.linspace(0, 20, 32)}),
        ({"heads": 64, "q_len": 3}, {}),
        ({"heads": 128}, {}),
    ],
    ids=str,
)
def test_cuda_cores_give_the_same_bits_in_any_batch(gpu, shape, options):
    check_invariance("cuda", make_case([12000, 0, 700, 31], **shape), **options)


def test_same_bits_in_any_ragged_batch(implementation):
    check_ragged_invariance(implementation)


@pytest.mark.parametrize("heads", [16, 128])
def test_sparse_gives_the_same_bits_in_any_batch(implementation, heads):
    case = make_case([64] * 12, heads=heads)
    cache = jax_mla.quantize_k_cache(np.nan_to_num(case.cache), "v32")
    slots = np.random.default_rng(0).integers(-5, 13 * 64, (12, 1, 1100))
    lengths = np.arange(12)[::-1] * 100

    def run(requests):
        return jax_mla.flash_mla_with_kvcache(
            *(case.q[requests], cache, None, None, 512),
            indices=slots[requests],
            topk_length=lengths[requests],
            enable_batch_invariant=True,
            implementation=implementation,
        )

    whole = jax.device_get(run(np.arange(12)))
    default = jax_mla.flash_mla_with_kvcache(
        case.q, cache, None, None, 512, indices=slots, topk_length=lengths
    )
    np.testing.assert_allclose(whole[0].astype(float), default[0].astype(np.float32), atol=0.04)
    for request in (0, 5):
        assert_same_bits(run([request]), [x[[request]] for x in whole])


@pytest.mark.parametrize(("heads", "dtype"), [(16, "float16"), (20, "bfloat16"), (128, "float16")])
def test_cuda_bits_do_not_depend_on_where_the_work_is_cut(gpu, heads, dtype):
    case = make_case([9000, 2900], heads=heads, dtype=dtype, q_spread=6)
    alone = jax.device_get(case.check("cuda", **INVARIANT))
    random = np.random.default_rng(0)
    crowd = members(case, random.integers(2, size=150))
    for live in (3, 7, 20, 45, 90, 150):
        whole = (np.arange(150) < live) & (random.random(150) < 0.7)
        others = random.integers(crowd.lengths) * (np.arange(150) < live)
        varied = dataclasses.replace(crowd, lengths=np.where(whole, crowd.lengths, others).astype(np.int32))
        results = jax.device_get(varied.run("cuda", *varied.plan(), **INVARIANT))
        which = (crowd.lengths[whole] == 2900).astype(int)
        assert_same_bits([x[whole] for x in results], [x[which] for x in alone])


def prefix_case(lengths, shared_pages=10, **shape):
    case = make_case(lengths, **{"q_len": 3, "heads": 8, "dims": (288, 256), "page_size": 16} | shape)
    case.table[case.lengths > 0, :shared_pages] = case.table[case.lengths.argmax(), :shared_pages]
    return case


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "attn_sink": np.linspace(-5, 20, 8)},
        {"tree_mask": np.random.default_rng(0).random((4, 3, 3)) < 0.5},
        {"window": 100},
    ],
    ids=lambda options: " ".join(options),
)
def test_shared_prefix_gives_the_same_result(implementation, options):
    case = prefix_case([0, 400, 161, 230])
    for length in (160, 77, 0, -3):
        case.check(implementation, shared_prefix_len=length, **options)


@settings(max_examples=10)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 160)), min_size=3, max_size=3))
def test_ragged_requests_that_end_within_the_prefix(implementation, requests):
    counts, lengths = zip((1, 200), *requests, strict=True)
    case = prefix_case(lengths, max_len=200)
    check_ragged(implementation, case, np.cumsum([0, *counts]), causal=True, shared_prefix_len=160)


@pytest.mark.parametrize(
    "shape", [{"heads": 16, "q_len": 1, "dims": (576, 512)}, {"heads": 40, "kv_heads": 2}], ids=str
)
def test_cuda_long_shared_prefix(gpu, shape):
    case = prefix_case(4000 + 97 * np.arange(12), shared_pages=240, **shape)
    case.check("cuda", shared_prefix_len=3835, causal=True)


def test_vmap_with_a_shared_prefix(implementation):
    case = prefix_case([0, 400, 161, 230])
    queries = np.stack([case.q, -case.q])
    results = jax.vmap(
        lambda q: jax_mla.flash_mla_with_kvcache(
            q, case.cache, case.table, case.lengths, 256, shared_prefix_len=160, implementation=implementation
        )
    )(queries)
    for i, q in enumerate(queries):
        dataclasses.replace(case, q=q).assert_matches([result[i] for result in results])


@pytest.mark.parametrize(
    ("pages", "lengths", "expected"),
    [(10, [300, 400, 161], 160), (10, [0, 400, 100], 100), (3, [300, 0, 161], 48), (0, [300, 400, 161], 0)],
)
def test_a_prefix_goes_as_far_as_it_is_shared(pages, lengths, expected):
    case = prefix_case(lengths, pages)
    operands = DenseOperands(q=case.q, cache=case.cache, table=case.table, lengths=case.lengths)
    find = jax.jit(lambda x: prefix._true_prefix(x, np.array([160], np.int32), Visibility.of(x, NO_MASK)))
    assert find(operands)[1].tolist() == [expected]


def test_a_false_prefix_changes_nothing(implementation):
    case = prefix_case([300, 400, 161], shared_pages=4)
    case.check(implementation, shared_prefix_len=160)
    check_ragged(implementation, case, np.array([0, 1, 4, 6]), causal=True, shared_prefix_len=160)
    case.table[0, :4] = case.table[0, 4:8]
    case.check(implementation, shared_prefix_len=160)
    case.table[0, 0] = JUNK_PAGE
    case.check(implementation, shared_prefix_len=160)


@pytest.mark.parametrize("kind", MESH_KINDS)
@pytest.mark.parametrize("specs", [(P("data"), P()), (P(), P("model"))], ids=["batch", "pages"])
def test_a_false_prefix_changes_nothing_on_a_mesh(kind, specs):
    case = prefix_case([300, 400, 161, 280], shared_pages=4)
    case.table[2, :4] = case.table[2, 4:8]
    case.cache = np.concatenate([case.cache, case.cache[: -len(case.cache) % 4]])
    arrays = place(
        make_mesh(kind), (case.q, case.cache, case.table, case.lengths), (*specs, specs[0], specs[0])
    )
    case.assert_matches(
        jax.jit(lambda *x: jax_mla.flash_mla_with_kvcache(*x, 256, shared_prefix_len=160))(*arrays)
    )


def test_shared_prefix_and_merging_inside_shard_map():
    case = prefix_case([0, 400, 161, 230])

    def step(*arrays):
        results = jax_mla.flash_mla_with_kvcache(*arrays, 256, shared_prefix_len=160)
        out, lse = jax_mla.merge_attn_states(*zip(results, strict=True), lse_heads_first=True)
        return out, jnp.where(lse == -np.inf, np.inf, lse)

    specs = (P("data"), P(), P("data"), P("data"))
    on_shards = jax.shard_map(step, mesh=make_mesh("auto"), in_specs=specs, out_specs=P("data"))
    case.assert_matches(jax.jit(on_shards)(case.q, case.cache, case.table, case.lengths))


def test_wrong_length_beside_a_shared_prefix(implementation):
    case = prefix_case([300, 400, 200])
    case.lengths[0] = -1
    case.check(implementation, shared_prefix_len=160)


@pytest.mark.parametrize("kind", MESH_KINDS)
def test_shared_prefix_needs_no_collective(kind):
    case = prefix_case([0, 400, 161, 230])
    arrays = (case.q, case.cache, case.table, case.lengths)
    results, collectives = run_and_list_collectives(
        lambda *x: jax_mla.flash_mla_with_kvcache(*x, 256, shared_prefix_len=160),
        *place(make_mesh(kind), arrays, (P("data", None, "model"), P(), P("data"), P("data"))),
    )
    case.assert_matches(results)
    assert not collectives
