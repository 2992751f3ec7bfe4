"""A cache that is sharded over its pages is never gathered."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import oracle
from support.decode_cases import JUNK_PAGE, assert_same_bits, make_case, normal, pack, spoil_unseen
from support.meshes import MESH_KINDS, largest_transfer, make_mesh, place, run_and_list_collectives

import jax_mla
from jax_mla._cache.formats import FORMATS
from jax_mla._cache.shards import PageShard
from jax_mla._core.masks import MaskRule
from jax_mla._decode.call import DecodeSettings, DenseOperands
from jax_mla._decode.op import decode_on_shard
from jax_mla._decode.shards import own_keys

TREE = np.random.default_rng(0).random((4, 5, 5)) < 0.5
MASKS = {
    "causal": {"causal": True, "attn_sink": np.linspace(-5, 20, 4)},
    "window and starts": {"window": 30, "cache_starts": np.array([50, 5, 0, -4])},
    "tree": {"tree_mask": TREE, "chunk": 100},
}
PAGES, ALL_PAGES = P("model"), P(("data", "model"))


def paged_case(lengths=(70, 0, 900, 3), q_len=5, **options):
    case = make_case(lengths, q_len=q_len, **{"heads": 4, "dims": (288, 256), "page_size": 4} | options)
    case.cache = np.pad(
        case.cache, [(0, -len(case.cache) % 8), (0, 0), (0, 0), (0, 0)], constant_values=np.nan
    )
    return case


def run_sharded(case, mesh, q_spec, cache_spec, **options):
    """Returns the results, and checks that nothing larger than the queries travelled."""
    arrays = place(mesh, (case.q, case.cache, case.table, case.lengths), (q_spec, cache_spec, P(), P()))
    compiled = jax.jit(lambda *x: jax_mla.flash_mla_with_kvcache(*x, 256, **options)).lower(*arrays).compile()
    assert 0 < largest_transfer(compiled) <= case.q.size
    return compiled(*arrays)


@pytest.mark.parametrize("kind", MESH_KINDS)
@pytest.mark.parametrize("masks", MASKS.values(), ids=MASKS)
def test_dense(kind, masks):
    case = spoil_unseen(paged_case(), **{name: x for name, x in masks.items() if name != "attn_sink"})
    case.assert_matches(run_sharded(case, make_mesh(kind), P("data"), PAGES, **masks), **masks)


@pytest.mark.parametrize("kind", MESH_KINDS)
def test_queries_on_the_same_mesh_axes_get_their_results_back(kind):
    case, mesh, spec = paged_case(), make_mesh(kind), P("data", None, "model")
    results = run_sharded(case, mesh, spec, ALL_PAGES)
    case.assert_matches(results)
    assert results[0].sharding.is_equivalent_to(NamedSharding(mesh, spec), 4)


@pytest.mark.parametrize("fault", ["page past the end", "negative page", "length"])
def test_wrong_values_spoil_only_their_request(fault):
    case = paged_case()
    if fault == "length":
        case.lengths[0] = 10**6
    else:
        case.table[0, 3] = len(case.cache) if fault == "page past the end" else -1
    results = run_sharded(case, make_mesh("explicit"), P(), ALL_PAGES)
    case.assert_matches(results)
    assert np.isnan(results[1][0]).all()


def test_ragged_queries_with_a_tree_and_a_prefix():
    case, boundaries = paged_case([70, 50, 900, 44]), np.array([0, 1, 3, 8, 12])
    case.table[:, :10] = case.table[2, :10]
    case.q = pack(case.q, boundaries, 16, np.nan)
    options = {"cu_seqlens_q": boundaries, "tree_mask": pack(TREE, boundaries, 16, True), "causal": True}
    results = run_sharded(case, make_mesh("explicit"), P(), PAGES, shared_prefix_len=39, **options)
    for result, expected in zip(results, case.run("xla", **options), strict=True):
        np.testing.assert_allclose(oracle.f64(result), oracle.f64(expected), atol=0.04)


def test_vmap():
    case = paged_case()
    queries = np.stack([case.q, -case.q])
    arrays = place(make_mesh("auto"), (queries, case.cache), (P(), PAGES))
    attend = lambda q, cache: jax_mla.flash_mla_with_kvcache(q, cache, case.table, case.lengths, 256)
    compiled = jax.jit(jax.vmap(attend, (0, None))).lower(*arrays).compile()
    assert largest_transfer(compiled) <= queries.size
    for q, *member in zip(queries, *map(np.asarray, compiled(*arrays)), strict=True):
        dataclasses.replace(case, q=q).assert_matches(member)


@pytest.mark.parametrize("kind", MESH_KINDS)
@pytest.mark.parametrize("specs", [(PAGES, PAGES), (ALL_PAGES, P()), (P("data"), PAGES)], ids=str)
def test_sparse_with_two_caches(kind, specs):
    random = np.random.default_rng(0)
    q = normal(random, (2, 2, 4, 512), jnp.bfloat16, 4)
    caches = [
        jax_mla.quantize_k_cache(normal(random, (40, size, 1, 512), jnp.bfloat16), "v4") for size in (7, 16)
    ]
    slots = random.integers(-20, 40 * 16 + 20, (2, 2, 2, 90))

    def attend(q, cache, extra):
        return jax_mla.flash_mla_with_kvcache(
            *(q, cache, None, None, 512),
            indices=slots[0],
            topk_length=np.array([90, 33]),
            extra_k_cache=extra,
            extra_indices_in_kvcache=slots[1],
            attn_sink=np.linspace(0, 12, 4),
        )

    arrays = place(make_mesh(kind), (q, *caches), (P(), *specs))
    compiled = jax.jit(attend).lower(*arrays).compile()
    assert largest_transfer(compiled) <= q.size
    for result, expected in zip(compiled(*arrays), attend(q, *caches), strict=True):
        np.testing.assert_allclose(oracle.f64(result), oracle.f64(expected), atol=0.04)


@pytest.mark.parametrize("kind", MESH_KINDS)
@pytest.mark.parametrize("kv_format", ["bf16", "fp8", "v32", "v4"])
def test_write_and_gather(kind, kv_format):
    random = np.random.default_rng(0)
    empty = jax_mla.init_kv_cache(64, 6, kv_format=kv_format)
    rows = normal(random, (8, 512 if kv_format == "v4" else 576), jnp.bfloat16)
    slots = np.array([0, 383, 384, -1, 47, 48, 200, 2**31 - 1])
    table = np.array([[0, 63, JUNK_PAGE], [7, 8, 33]])

    def step(cache, rows, slots):
        cache = jax_mla.concat_and_cache_mla(rows, None, cache, slots)
        return cache, jax_mla.gather_cache(cache, table, np.array([0, 13, 30]), 32)

    mesh = make_mesh(kind)
    arrays = place(mesh, (empty, rows, slots), (ALL_PAGES, P("data"), P("data")))
    compiled = jax.jit(step).lower(*arrays).compile()
    assert largest_transfer(compiled) <= 32 * empty.shape[-1]
    (cache, gathered), (expected_cache, expected) = compiled(*arrays), step(empty, rows, slots)
    assert_same_bits([cache], [expected_cache])
    np.testing.assert_array_equal(oracle.f64(gathered), oracle.f64(expected))
    assert cache.sharding.is_equivalent_to(NamedSharding(mesh, ALL_PAGES), 4)


@pytest.mark.parametrize("kind", MESH_KINDS)
def test_conversion_needs_no_collective(kind):
    values = normal(np.random.default_rng(0), (8, 5, 1, 512), jnp.bfloat16)
    round_trip = lambda x: jax_mla.dequantize_k_cache(jax_mla.quantize_k_cache(x, "v4"))
    result, collectives = run_and_list_collectives(round_trip, *place(make_mesh(kind), [values], [ALL_PAGES]))
    assert_same_bits([result], [round_trip(values)])
    assert not collectives


def step_on_own_pool(q, cache, table, lengths, rows):
    slots = jax_mla.logical_to_slots(lengths - 1, table, 4)
    cache = jax_mla.concat_and_cache_mla(rows, None, cache, slots)
    return jax_mla.flash_mla_with_kvcache(q, cache, table, lengths, 256)


@pytest.mark.parametrize("manual", [{"data", "model"}, {"data"}], ids=["all axes", "one axis"])
def test_a_pool_on_each_device_needs_no_collective(manual):
    pools = [paged_case(lengths, q_len=1, max_len=40, seed=lengths[0]) for lengths in ([40, 7], [1, 22])]
    rows = [x.cache[x.table[[0, 1], (x.lengths - 1) // 4], (x.lengths - 1) % 4] for x in pools]
    arrays = [
        np.concatenate([getattr(x, name) for x in pools]) for name in ("q", "cache", "table", "lengths")
    ]
    mesh, heads = make_mesh("explicit"), "model" if "model" in manual else None
    on_shards = jax.shard_map(
        step_on_own_pool,
        mesh=mesh,
        in_specs=(P("data", None, heads), *[P("data")] * 4),
        out_specs=(P("data", None, heads), P("data", heads)),
        axis_names=manual,
    )
    placed = place(mesh, [*arrays, np.concatenate(rows)], [P("data", None, "model"), *[P("data")] * 4])
    results, collectives = run_and_list_collectives(on_shards, *placed)
    for i, pool in enumerate(pools):
        pool.assert_matches([np.asarray(x)[2 * i : 2 * i + 2] for x in results])
    if "model" not in manual and jax.__version_info__ < (0, 11):
        pytest.xfail("This shard_map gathers the Explicit axes that it leaves out, whatever its body.")
    assert not collectives


@pytest.mark.parametrize("heads", [4, 40])
def test_each_shard_of_the_pages_in_turn(implementation, heads):
    """What the devices run, with every mask at once."""
    starts = np.array([50, 5, 0, -4])
    masks = {"causal": True, "window": 600, "cache_starts": starts, "tree_mask": TREE}
    case = spoil_unseen(paged_case(heads=heads), **masks)
    rule = MaskRule.from_arguments(True, 600, None)
    settings = DecodeSettings(288, 256, 288**-0.5, rule, (FORMATS["bf16"],))
    whole = {"q": case.q, "table": case.table, "lengths": case.lengths, "starts": starts, "tree": TREE}

    @jax.jit
    def on_shard(operands, index):
        return decode_on_shard(own_keys(operands, PageShard(index, 4), rule), settings, implementation)

    parts = [
        on_shard(DenseOperands(**whole, cache=cache), i) for i, cache in enumerate(np.split(case.cache, 4))
    ]
    out, lse = jax_mla.merge_attn_states(*zip(*parts, strict=True), lse_heads_first=True)
    case.assert_matches((out, jnp.where(lse == -np.inf, np.inf, lse)), **masks)
