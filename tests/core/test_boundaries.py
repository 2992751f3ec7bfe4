"""Every function reads the boundaries of ragged sequences alike."""

import jax
import numpy as np
import pytest

import jax_mla

# For six tokens of four requests: each token's request, with -1 for padding and None for an invalid one.
CASES = {
    (0, 2, 4, 0, 0): [0, 0, 1, 1, -1, -1],
    (1, 2, 2, 5, 5): [-1, 0, 2, 2, 2, -1],
    (0, 3, 2, 5, 6): [0, 0, 0, None, None, 3],
    (0, 1, 9, 3, 4): [0, None, None, None, None, None],
    (-2, 2, 3, 4, 7): [None, None, 1, 2, None, None],
}
TABLE, LENGTHS = np.arange(4)[:, None], np.full(4, 8)
CACHE = np.broadcast_to(np.arange(1, 5, dtype=np.float32)[:, None, None, None], (4, 8, 1, 2))


@jax.jit
def requests_found(boundaries):
    """Each request's values are its number plus 1. Padding gives 0."""
    q = np.zeros((6, 1, 2), np.float32)
    options = {"cu_seqlens_q": boundaries, "implementation": "xla"}
    decoded, _ = jax_mla.flash_mla_with_kvcache(q, CACHE, TABLE, LENGTHS, 2, **options)
    slots = jax_mla.logical_to_slots(np.zeros(6, np.int32), TABLE, 8, cu_seqlens_q=boundaries)
    rows = jax_mla.gather_cache(CACHE, TABLE, boundaries, 6)
    sparse, _ = jax_mla.flash_mla_with_kvcache(q, CACHE, None, None, 2, indices=slots[:, None], **options)
    prefilled, _ = jax_mla.flash_attn_varlen_func(
        q, q, rows[:, None], boundaries, boundaries, implementation="xla"
    )
    chosen = jax_mla.lightning_indexer(q, CACHE, q[..., 0], 1, cache_seqlens=LENGTHS, **options)
    return [decoded[:, 0, 0], rows[:, 0], sparse[:, 0, 0], prefilled[:, 0, 0]], slots, chosen[:, 0]


@pytest.mark.parametrize("boundaries", CASES, ids=str)
def test_all_functions_agree(boundaries):
    values, slots, chosen = requests_found(np.array(boundaries))
    requests = np.array(CASES[boundaries], float)
    for found in values:
        np.testing.assert_allclose(found, requests + 1, rtol=1e-6)
    np.testing.assert_array_equal(slots, np.where(requests >= 0, requests * 8, -1))
    np.testing.assert_array_equal(chosen, np.where(requests >= 0, 0, -1))


def test_boundaries_padded_with_zeros_leave_other_pages_alone():
    slots = jax_mla.logical_to_slots([0, 1, 0, 1], TABLE, 8, cu_seqlens_q=[0, 2, 4, 0, 0])
    assert slots.tolist() == [0, 1, 8, 9]
