"""Checks that a request's bits do not depend on the rest of its batch."""

import dataclasses

import jax
import numpy as np

from support.decode_cases import JUNK_PAGE, assert_same_bits, check_ragged, make_case, run_ragged

INVARIANT = {"enable_batch_invariant": True, "causal": True}


def members(case, requests, spare_pages=0):
    table = np.pad(case.table[requests], [(0, 0), (0, spare_pages)], constant_values=JUNK_PAGE)
    return dataclasses.replace(case, q=case.q[requests], table=table, lengths=case.lengths[requests])


def check_invariance(implementation, case, **options):
    whole = jax.device_get(case.check(implementation, **INVARIANT, **options))
    for requests, spare_pages in ([0], 0), ([2], 0), ([3, 0, 1, 2] * 5, 40):
        part = members(case, requests, spare_pages)
        results = part.run(implementation, *part.plan(), **INVARIANT, **options)
        assert_same_bits(results, [x[requests] for x in whole])


def check_ragged_invariance(implementation):
    # Sharp logits move the softmax's reference at different tiles for different rows.
    case = make_case([1500, 900, 700, 800], q_len=9, heads=5, dims=(288, 256), q_spread=12)
    boundaries = np.cumsum([0, 1, 9, 3, 7])
    check_ragged(implementation, case, boundaries, **INVARIANT)
    whole = run_ragged(implementation, case, boundaries, **INVARIANT)
    for request, count in enumerate(np.diff(boundaries)):
        alone = run_ragged(implementation, members(case, [request]), np.array([0, count]), **INVARIANT)
        assert_same_bits([x[:count] for x in alone], [x[boundaries[request] :][:count] for x in whole])
