"""Decode over batch and heads on 8 CPU devices."""

import dataclasses

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support.decode_cases import make_case
from support.meshes import MESH_KINDS, make_mesh, place, run_and_list_collectives

import jax_mla

LENGTHS = [70, 0, 130, 9]
Q = P("data", None, "model")
SPECS = (Q, P(), P("data"), P("data"), P("model"))
SINK = np.linspace(-5, 20, 8, dtype=np.float32)


def decode(q, cache, table, lengths, sink, *plan):
    return jax_mla.flash_mla_with_kvcache(q, cache, table, lengths, 512, *plan, causal=True, attn_sink=sink)


def arrays_of(case):
    return case.q, case.cache, case.table, case.lengths, SINK


def check_without_collectives(function, case, mesh, specs):
    results, collectives = run_and_list_collectives(function, *place(mesh, arrays_of(case), specs))
    case.assert_matches(results, causal=True, attn_sink=SINK)
    assert not collectives
    return results


@pytest.mark.parametrize("kind", MESH_KINDS)
def test_batch_and_heads(kind):
    mesh = make_mesh(kind)
    out, lse = check_without_collectives(decode, make_case(LENGTHS, q_len=2, heads=8), mesh, SPECS)
    assert out.sharding.is_equivalent_to(NamedSharding(mesh, Q), 4)
    assert lse.sharding.is_equivalent_to(NamedSharding(mesh, P("data", "model")), 3)


@pytest.mark.skipif(jax.device_count() == 1, reason="the mesh must be of the default back end")
def test_in_shardings():
    mesh, case = make_mesh("auto"), make_case(LENGTHS, heads=8)
    compiled = (
        jax.jit(decode, in_shardings=[NamedSharding(mesh, s) for s in SPECS])
        .lower(*arrays_of(case))
        .compile()
    )
    case.assert_matches(compiled(*arrays_of(case)), causal=True, attn_sink=SINK)
    assert "all-" not in compiled.as_text()


@pytest.mark.parametrize("kind", MESH_KINDS)
def test_only_q_is_sharded(kind):
    check_without_collectives(decode, make_case(LENGTHS, heads=8), make_mesh(kind), (Q, P(), P(), P(), P()))


@pytest.mark.parametrize("kind", MESH_KINDS)
def test_kv_heads_are_sharded_with_the_heads(kind):
    specs = (Q, P(None, None, "model"), *SPECS[2:])
    check_without_collectives(decode, make_case(LENGTHS, heads=8, kv_heads=4), make_mesh(kind), specs)


@pytest.mark.parametrize("kind", MESH_KINDS)
def test_more_shards_than_kv_heads(kind):
    case = make_case(LENGTHS, heads=8, kv_heads=2)
    results = jax.jit(decode)(*place(make_mesh(kind), arrays_of(case), SPECS))
    case.assert_matches(results, causal=True, attn_sink=SINK)


@pytest.mark.parametrize("kind", MESH_KINDS)
def test_contiguous_cache_is_sharded_with_the_batch(kind):
    case = make_case([70, 1, 130, 9], heads=8, page_size=130)
    case = dataclasses.replace(case, cache=case.cache[case.table[:, 0]], table=None)
    check_without_collectives(decode, case, make_mesh(kind), (Q, P("data"), *SPECS[2:]))


@pytest.mark.parametrize("kind", MESH_KINDS)
def test_plan_is_replicated(kind):
    def planned(q, cache, table, lengths, sink):
        return decode(q, cache, table, lengths, sink, *jax_mla.get_mla_metadata(lengths, 8))

    check_without_collectives(
        planned, make_case(LENGTHS, heads=8), make_mesh(kind), (*SPECS[:3], P(), SPECS[4])
    )


def test_inside_shard_map():
    def planned(q, cache, table, lengths, sink):
        return decode(q, cache, table, lengths, sink, *jax_mla.get_mla_metadata(lengths, 2))

    mesh = make_mesh("explicit")
    mapped = jax.shard_map(planned, mesh=mesh, in_specs=SPECS, out_specs=(Q, P("data", "model")))
    check_without_collectives(mapped, make_case(LENGTHS, heads=8), mesh, SPECS)


@pytest.mark.parametrize("kind", MESH_KINDS)
@pytest.mark.parametrize("q_spec", [P(None, *Q), P("data", None, None, "model")], ids=["batch", "mapped"])
def test_vmap(kind, q_spec):
    case = make_case(LENGTHS, heads=8)
    queries = np.stack([case.q, -case.q])
    arrays = place(make_mesh(kind), (queries, *arrays_of(case)[1:]), (q_spec, P(), P(), P(), P()))
    results, collectives = run_and_list_collectives(jax.vmap(decode, (0, None, None, None, None)), *arrays)
    assert not collectives
    for q, *member in zip(queries, *map(np.asarray, results), strict=True):
        dataclasses.replace(case, q=q).assert_matches(member, causal=True, attn_sink=SINK)


@pytest.mark.parametrize("kind", MESH_KINDS)
def test_whole_step_with_a_cache_write(kind):
    case = make_case([70, 1, 130, 9], heads=8)
    newest = case.table[np.arange(4), (case.lengths - 1) // 64], (case.lengths - 1) % 64
    rows, stale = case.cache[newest], case.cache.copy()
    stale[newest] = np.nan

    def step(q, cache, table, lengths, sink, rows):
        slots = jax_mla.logical_to_slots(lengths - 1, table, 64)
        return decode(q, jax_mla.concat_and_cache_mla(rows, None, cache, slots), table, lengths, sink)

    arrays = place(
        make_mesh(kind), (case.q, stale, case.table, case.lengths, SINK, rows), (*SPECS, P("data"))
    )
    case.assert_matches(jax.jit(step)(*arrays), causal=True, attn_sink=SINK)
