"""Rows of scores that are hard to select from, and their comparison with the oracle."""

import numpy as np

import jax_mla
from support import oracle

SPECIAL = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-42, -1e-42, 1, -1], np.float32)


def hard_rows(width, seed=0):
    random = np.random.default_rng(seed)
    mostly_zero = np.zeros(width)
    mostly_zero[random.integers(0, width, 100)] = 1
    rows = [
        random.standard_normal(width),
        -random.random(width),
        1 + random.integers(0, 300, width) * 2.0**-23,
        1000 + random.random(width),
        random.choice(SPECIAL, width),
        random.choice(SPECIAL[3:8], width),
        mostly_zero,
        np.full(width, -np.inf),
        np.arange(width),
        random.integers(0, 2**32, width, np.uint32).view(np.float32),
    ]
    with np.errstate(invalid="ignore"):
        return np.stack([row.astype(np.float32) for row in rows])


def check(implementation, scores, k, **limits):
    result = jax_mla.top_k_indices(scores, k, **limits, implementation=implementation)
    assert result.dtype == np.int32
    np.testing.assert_array_equal(result, oracle.top_k(scores, k, **limits))
