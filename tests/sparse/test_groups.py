"""Neighbouring queries share the union of their keys, which must not show in any result."""

import numpy as np
import pytest
from support.training_cases import expected_probabilities, gradients, make_case, overlapping, probabilities

TOKENS, TOPK, ROWS = 19, 150, 3000


@pytest.mark.memcheck
@pytest.mark.parametrize("heads", [3, 16, 20, 64, 100])
def test_any_overlap(implementation, heads):
    for pool in (TOPK, 300, ROWS):
        case = overlapping(make_case(TOKENS, heads, TOPK, rows=ROWS), pool)
        case.assert_matches(gradients(implementation, *case.arrays()))
        result = probabilities(implementation, *case.arrays()[:4])
        np.testing.assert_allclose(result, expected_probabilities(case), rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("keys", [1, 7, 200])
def test_repeats_count(implementation, keys):
    case = overlapping(make_case(TOKENS, 16, TOPK, rows=ROWS), TOPK)
    case.indices = np.random.default_rng(0).integers(0, keys, case.indices.shape, np.int32)
    case.assert_matches(gradients(implementation, *case.arrays()))
    result = probabilities(implementation, *case.arrays()[:4])
    np.testing.assert_allclose(result, expected_probabilities(case), rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("heads", [16, 100])
@pytest.mark.parametrize("spoiled", ["kv", "q", "d_out", "d_lse"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_neighbours_nan_stays_out(implementation, heads, spoiled, value):
    case, token = overlapping(make_case(TOKENS, heads, TOPK, rows=ROWS), 300), 7
    case.indices[case.indices == 0] = -1
    case.indices[token, 0, 5] = 0
    clean = [np.asarray(x, np.float32) for x in gradients(implementation, *case.arrays())[:2]]
    getattr(case, spoiled)[0 if spoiled == "kv" else token].reshape(-1)[-1] = value
    results = [np.asarray(x, np.float32) for x in gradients(implementation, *case.arrays())[:2]]
    for result, expected, own in zip(
        results, clean, (token, case.indices[token, 0, case.picks(token)]), strict=True
    ):
        assert not np.isfinite(result[own]).all()
        np.testing.assert_allclose(
            np.delete(result, own, 0), np.delete(expected, own, 0), rtol=2**-7, atol=1e-4
        )


@pytest.mark.parametrize("topk", [2048, 2049, 8193])
def test_longer_lists_make_smaller_groups(hopper, topk):
    case = overlapping(make_case(9, 2, topk, dims=(288, 256), rows=20000), 2 * topk)
    case.assert_matches(gradients("cuda", *case.arrays()))
    result = probabilities("cuda", *case.arrays()[:4])
    np.testing.assert_allclose(result, expected_probabilities(case), rtol=1e-4, atol=1e-7)
