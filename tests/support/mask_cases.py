"""Decode's masks, and a small case that each of them cuts into."""

import numpy as np

from support.decode_cases import (
    make_case,
)

DIMS = (288, 256)
LENGTHS = [70, 0, 2300, 3]
STARTS = np.array([33, 5, 1100, -4])
TREE = np.random.default_rng(0).random((4, 5, 5)) < 0.5
TREE[2, :, 3] = False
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


def small_case(lengths=LENGTHS, q_len=5, **options):
    return make_case(
        lengths, q_len=q_len, **{"heads": 4, "kv_heads": 2, "dims": DIMS, "page_size": 4} | options
    )
