"""In a large forward call, neighbouring queries share the union of their keys. No result may show it."""

import dataclasses

import numpy as np
import pytest
from support.sparse_cases import assert_matches, decode, make_keys, make_q, prefill


def with_room(keys, room):
    """Room for indices makes a call large enough for groups, and costs the oracle nothing."""
    padding = [(0, 0), (0, 0), (0, room - keys.indices.shape[2])]
    return dataclasses.replace(keys, indices=np.pad(keys.indices, padding, constant_values=-1))


def prefill_keys(pool=None):
    """259 queries leave the last group short. With a `pool`, they all pick from that many rows.

    Lengths that take in the room make any union look short, so the kernels keep to their groups.
    """
    lengths = np.random.default_rng(2).choice(
        [0, 1, 48, 149, 2048, 5000], 259, p=[0.03, 0.03, 0.1, 0.1, 0.64, 0.1]
    )
    keys = make_keys((259, 1, 150), page_size=1, lengths=lengths)
    if pool is not None:
        random = np.random.default_rng(3)
        keys.indices = np.stack([random.permutation(pool)[:150] for _ in lengths])[:, None]
    return with_room(keys, 2048)


@pytest.mark.memcheck
@pytest.mark.parametrize("heads", [3, 16, 20, 32])
def test_prefill_at_any_overlap(hopper, heads):
    for pool in None, 150, 300, 700:
        keys = prefill_keys(pool)
        q, sink = make_q(keys, heads), np.linspace(-5, 15, heads)
        assert_matches(prefill("cuda", q, keys, sink), q, keys, sink=sink)


def test_some_groups_have_nothing_in_common(hopper):
    keys = prefill_keys(150)
    keys.indices[100:120, 0, :150] = np.arange(20)[:, None] % 4 * 150 + np.arange(150)
    q = make_q(keys, 16)
    assert_matches(prefill("cuda", q, keys), q, keys)


@pytest.mark.parametrize("spoiled", ["nan", "inf", "q", "length"])
def test_a_neighbours_fault_stays_out(hopper, spoiled):
    keys, token = prefill_keys(150), 101
    keys.indices[token, 0, 0], keys.lengths[token] = 699, 150
    q = make_q(keys, 16)
    clean = np.asarray(prefill("cuda", q, keys)[0], np.float32)
    if spoiled == "q":
        q[token] = np.nan
    elif spoiled == "length":
        keys.lengths[token] = -1
    else:
        keys.cache[699, 0, 0, 3] = float(spoiled)
    out = np.asarray(prefill("cuda", q, keys)[0], np.float32)
    assert not np.isfinite(out[token]).all()
    np.testing.assert_allclose(np.delete(out, token, 0), np.delete(clean, token, 0), rtol=2**-6, atol=2**-6)


@pytest.mark.parametrize("tokens", [2, 5])
def test_draft_tokens_with_two_caches(hopper, tokens):
    """Five tokens make groups of three, some of which span two requests."""
    batch = 260 // tokens + 1
    lengths = np.random.default_rng(2).choice([0, 97, 5000], (2, batch), p=[0.1, 0.1, 0.8])
    keys = make_keys((batch, tokens, 300), "v4", dim=512, lengths=lengths[0])
    extra = make_keys((batch, tokens, 300), "bf16", dim=512, page_size=7, lengths=lengths[1], seed=1)
    for source in keys, extra:
        source.indices[:, 1:] = source.indices[:, -1:]
        source.indices[:, 1, ::3] = -1
    q, sink = make_q(keys, 16), np.resize([-np.inf, np.inf, 3.0, 12.0], 16)
    results = decode("cuda", q, with_room(keys, 1748), extra, sink)
    assert_matches(results, q, keys, extra, sink=sink)
    np.testing.assert_array_equal(decode("cuda", q, with_room(keys, 1748), extra, sink)[0], results[0])
