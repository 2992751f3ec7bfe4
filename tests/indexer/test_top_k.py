"""The exact top-k."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P
from support import oracle
from support.meshes import MESH_KINDS, make_mesh, place, run_and_list_collectives
from support.top_k_cases import check, hard_rows

import jax_mla


@pytest.mark.memcheck
@pytest.mark.parametrize(("width", "k"), [(5, 8), (333, 1), (8320, 2048), (70001, 2048), (20000, 19999)])
def test_hard_rows(implementation, width, k):
    check(implementation, hard_rows(width), k)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_sixteen_bit_scores(implementation, dtype):
    with np.errstate(over="ignore", invalid="ignore"):
        check(implementation, hard_rows(8320).astype(dtype), 2048)


limit = st.integers(-9, 9100) | st.sampled_from([-(2**31), 2**31 - 1])


@given(st.lists(st.tuples(limit, limit), min_size=10, max_size=10))
def test_any_limits(implementation, limits):
    starts, ends = np.transpose(limits)
    check(implementation, hard_rows(9001), 100, starts=starts, ends=ends)


@pytest.mark.memcheck
def test_scores_outside_the_limits_do_not_count(implementation):
    scores = np.full((10, 9001), np.nan, np.float32)
    scores[:, 3:8995] = hard_rows(8992)
    check(implementation, scores, 100, starts=3, ends=np.array([8995]))


def test_two_million_scores(implementation):
    check(implementation, hard_rows(2**21)[[0, 2, 6]], 2048)


def test_70000_rows(implementation):
    result = jax_mla.top_k_indices(np.tile(hard_rows(40), (7000, 1, 1)), 7, implementation=implementation)
    np.testing.assert_array_equal(result, np.tile(oracle.top_k(hard_rows(40), 7), (7000, 1, 1)))


@pytest.mark.xdist_group("gigabytes")
def test_more_than_two_billion_scores(hopper):
    rows = hard_rows(2**16)
    result = jax_mla.top_k_indices(jnp.tile(rows, (3300, 1)), 9, implementation="cuda")
    np.testing.assert_array_equal(result[-10:], oracle.top_k(rows, 9))


@pytest.mark.parametrize(("shape", "k"), [((0, 5), 2), ((3, 0), 2), ((3, 5), 0), ((5,), 2)], ids=str)
def test_empty_and_single_rows(implementation, shape, k):
    check(implementation, np.ones(shape, np.float32), k)


def test_vmap_over_limits_alone(implementation):
    scores, ends = hard_rows(333), np.array([5, 200])
    results = jax.vmap(lambda end: jax_mla.top_k_indices(scores, 9, ends=end, implementation=implementation))(
        ends
    )
    np.testing.assert_array_equal(results, [oracle.top_k(scores, 9, ends=end) for end in ends])


@pytest.mark.parametrize("kind", MESH_KINDS)
def test_sharded_rows_need_no_collective(kind):
    scores, ends = hard_rows(333)[:8].reshape(2, 4, -1), np.array([5, 200, 333, 0])
    result, collectives = run_and_list_collectives(
        lambda x: jax_mla.top_k_indices(x, 9, ends=ends),
        *place(make_mesh(kind), [scores], [P("data", "model")]),
    )
    np.testing.assert_array_equal(result, oracle.top_k(scores, 9, ends=ends))
    assert not collectives


def test_gradient_flows_through_the_chosen_scores():
    gradient = jax.grad(lambda x: x[jax_mla.top_k_indices(x, 2)].sum())(jnp.array([3.0, 1, 2]))
    assert gradient.tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scores": np.zeros(3, int)}, "scores has dtype int"),
        ({"k": -1}, "k is -1"),
        ({"ends": np.zeros(3, int)}, r"ends has shape \(3,\); expected one that broadcasts to \(2,\)"),
        ({"scores": np.zeros(2**22 + 1, np.float32), "implementation": "cuda"}, "up to 4,194,304 scores"),
    ],
)
def test_wrong_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax_mla.top_k_indices(**{"scores": np.zeros((2, 3), np.float32), "k": 1} | arguments)
