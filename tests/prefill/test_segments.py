"""Segments stay apart and positions keep their meaning, whatever their size and whatever the tokens hold."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from support import oracle
from support.meshes import MESH_KINDS, make_mesh, place
from support.prefill_cases import batched_case

import jax_mla

NAMES = ("out", "max_logits", "lse", "dq", "dk", "dv")
# Segment 0 is the foreign one. It shares tiles with both others, fills some, and pads the end.
SEGMENTS = np.repeat([1, 0, 2, 0, 2, 0], [150, 3, 140, 270, 60, 17])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("spoiled", ["q", "k", "v", "d_out", "d_lse"])
def test_no_value_leaves_its_segment(implementation, spoiled, dtype, causal):
    case = batched_case(1, len(SEGMENTS), dtype=dtype, causal=causal, segment_ids=[SEGMENTS])
    clean, foreign = jax.device_get(case.run(implementation)), SEGMENTS == 0
    original = getattr(case, spoiled)
    largest = float(jnp.finfo(original.dtype).max)
    for value in (np.nan, np.inf, -np.inf, largest, -largest):
        for tokens in (foreign, np.arange(len(SEGMENTS)) == 151):
            array = original.copy()
            array[0, tokens] = value
            results = jax.device_get(dataclasses.replace(case, **{spoiled: array}).run(implementation))
            for name in NAMES:
                np.testing.assert_array_equal(
                    oracle.f64(results[name][0, ~foreign]),
                    oracle.f64(clean[name][0, ~foreign]),
                    f"{name}, {value}",
                )


@pytest.mark.parametrize("spoiled", ["q", "k", "v", "d_out"])
def test_a_nan_shows_in_its_own_segment(implementation, spoiled):
    case, token = batched_case(1, len(SEGMENTS), causal=True, segment_ids=[SEGMENTS]), 300
    getattr(case, spoiled)[0, token] = np.nan
    results = {name: oracle.f64(x[0]) for name, x in case.run(implementation).items() if name in NAMES}
    index, foreign = np.arange(len(SEGMENTS)), SEGMENTS == 0
    queries = foreign & (index >= token) if spoiled in ("k", "v") else index == token
    assert np.isnan(results["dq"][queries]).all()
    if spoiled != "d_out":
        assert np.isnan(results["out"][queries]).all()
    assert np.isnan(results["dk"][foreign & (index <= token)]).all()


@jax.jit
def uniform_attention(**tags):
    """Row `i` of the result says which keys query `i` attends."""
    q = jnp.zeros((1, 4, 1, 8), jnp.float32)
    return jax_mla.mla_attention(q, q, jnp.eye(4)[None, :, None], **tags, implementation="xla")[0, :, 0] > 0


@pytest.mark.parametrize(
    ("of_queries", "of_keys"),
    [
        (np.array([0x9E3779B1, 0xDEADBEEF, 0x9E3779B1, 2**31 - 1], np.uint32), None),
        (np.array([2**40, 2**41, 0, 2**40]), None),
        (np.array([-(2**63), -(2**31), 2**63 - 1, -1]), None),
        (np.array([-1, 5, -2, 7], np.int8), np.array([2**32 - 1, 7, 5, 2**32 - 2], np.uint32)),
        (np.array([-1, 5, 2**32, 7]), np.array([2**64 - 1, 2**32, 0, 5], np.uint64)),
    ],
    ids=["uint32", "int64", "extremes", "mixed 32", "mixed 64"],
)
@pytest.mark.parametrize("traced", [False, True])
def test_distinct_ids_stay_distinct(of_queries, of_keys, traced):
    ids = {"segment_ids": of_queries[None], "kv_segment_ids": None if of_keys is None else of_keys[None]}
    keys = of_queries if of_keys is None else of_keys
    with jax.enable_x64(traced):
        found = (uniform_attention if traced else uniform_attention.__wrapped__)(**ids)
    assert found.tolist() == [[a == b for b in keys.tolist()] for a in of_queries.tolist()]


@pytest.mark.parametrize("dtype", [np.uint32, np.int64])
def test_hashed_ids(implementation, dtype):
    hashes = np.array([0x9E3779B1, 0xDEADBEEF, 0xFFFFFFFF], dtype) << (16 * (dtype is np.int64))
    case = batched_case(1, len(SEGMENTS), causal=True, segment_ids=[SEGMENTS])
    out = jax_mla.mla_attention(
        case.q, case.k, case.v, causal=True, segment_ids=hashes[SEGMENTS][None], implementation=implementation
    )
    case.assert_matches({"out": out})


@pytest.mark.parametrize("kind", MESH_KINDS)
def test_mixed_ids_and_unsigned_positions_on_a_mesh(kind):
    ids, positions = np.tile(np.arange(16) // 5, (2, 1)), np.tile(np.arange(16)[::-1], (2, 1))
    case = batched_case(2, 16, dims=(8, 8), causal=True, segment_ids=ids, positions=positions)
    arrays = (
        case.q,
        case.k,
        case.v,
        ids.astype(np.uint32),
        ids.astype(np.int32),
        positions.astype(np.uint32),
    )

    def attend(q, k, v, ids, kv_ids, positions):
        return jax_mla.mla_attention(
            q, k, v, causal=True, segment_ids=ids, kv_segment_ids=kv_ids, positions=positions
        )

    case.assert_matches({"out": jax.jit(attend)(*place(make_mesh(kind), arrays, [P("data", "model")] * 6))})


@pytest.mark.parametrize("masks", [{"causal": True}, {"window": 150}, {"causal": True, "chunk": 96}], ids=str)
def test_large_positions(implementation, masks):
    index = np.arange(384)
    spread = np.repeat([-(2**31), -(2**29) - 60, 2**30 - 60, 2**31 - 96], 96) + index % 96
    for positions in (2**29 + index, 2**31 - 384 + index, index - 2**31, spread):
        case = batched_case(1, 384, positions=[positions], **masks)
        case.indices["positions"] = case.indices["positions"].astype(np.int32)
        case.check(implementation)


def test_positions_beyond_int32_are_refused_or_give_nan():
    q, positions = np.ones((1, 4, 1, 8), np.float32), np.array([[0, 1, 2**31, 2**32 - 1]], np.uint32)
    attend = lambda x: jax_mla.mla_attention(q, q, q, positions=x, causal=True, implementation="xla")
    with pytest.raises(ValueError, match="positions runs from 0 to 4,294,967,295; expected values that fit"):
        attend(positions)
    np.testing.assert_array_equal(jax.jit(attend)(positions)[0, :, 0, 0], [1, 1, np.nan, np.nan])
