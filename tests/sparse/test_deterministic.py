"""With `deterministic=True`, the gradients of the rows are as accurate, and bitwise repeatable."""

import jax
import numpy as np
import pytest
from support import oracle
from support.training_cases import (
    assert_index_results,
    gradients,
    index_case,
    make_case,
    overlapping,
    scores_and_gradients,
)


def repeatable(implementation, case):
    return gradients(implementation, *case.arrays(), deterministic=True)


@pytest.mark.memcheck
@pytest.mark.parametrize(
    "shape", [{"heads": 16}, {"heads": 130, "dims": (288, 256), "dtype": np.float16}], ids=str
)
def test_gradients(implementation, shape):
    case = make_case(**shape)
    case.assert_matches(repeatable(implementation, case))
    case = overlapping(case, 200)
    case.assert_matches(repeatable(implementation, case))


@pytest.mark.parametrize("size", [0, 2.0**-70, 2.0**-20, 2.0**70])
def test_each_document_keeps_its_own_precision(implementation, size):
    case = overlapping(make_case(heads=16), 400)
    case.lengths[:] = 150
    case.indices = np.random.default_rng(0).integers(0, 200, case.indices.shape, np.int32)
    case.indices[3:] += 200
    even = oracle.f64(repeatable(implementation, case)[1])
    case.d_out[3:] *= case.d_out.dtype.type(size)
    case.d_lse[3:] *= size
    uneven = oracle.f64(repeatable(implementation, case)[1])
    np.testing.assert_array_equal(uneven[:200], even[:200])
    np.testing.assert_allclose(uneven[200:], even[200:] * size, rtol=2**-7, atol=1e-6 * size)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_what_is_not_finite_shows_in_its_own_rows(implementation, value):
    case = overlapping(make_case(heads=16), 400)
    case.d_out[2, 0, 0] = value
    spoiled = ~np.isfinite(oracle.f64(repeatable(implementation, case)[1])).all(axis=(1, 2))
    assert set(np.flatnonzero(spoiled)) == set(case.indices[2, 0, case.picks(2)])


def test_many_terms_that_cancel(hopper):
    """Exact sums would be zero, so all that is left shows the order of the additions, or their precision."""
    case = overlapping(make_case(heads=65, topk=1024, dims=(288, 256), rows=1100), 1100)
    # The forward pass splits only some copies of a query, so they may round `out` differently.
    case.d_out[...] = 0
    signs = np.random.default_rng(0).permutation(np.resize([1, -1], 700))
    once = oracle.f64(repeatable("cuda", case)[1])
    q, _, indices, lengths = (np.concatenate([x] * len(signs)) for x in case.arrays()[:4])
    cotangents = (np.concatenate([x if sign > 0 else -x for sign in signs]) for x in case.arrays()[4:6])
    arrays = jax.device_put((q, case.kv, indices, lengths, *cotangents, None))
    first, *others = (oracle.f64(gradients("cuda", *arrays, deterministic=True)[1]) for _ in range(4))
    for other in others:
        np.testing.assert_array_equal(other, first)
    assert np.linalg.norm(first) < 2**-12 * np.linalg.norm(once) * len(signs) ** 0.5


def test_indexer_scores(implementation):
    case, arrays = index_case(64)
    first, second = (scores_and_gradients(implementation, *arrays, deterministic=True) for _ in range(2))
    assert_index_results(first, case, arrays[-1])
    np.testing.assert_array_equal(oracle.f64(first[2]), oracle.f64(second[2]))
