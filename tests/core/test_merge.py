"""`merge_attn_states`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads
from support import oracle
from support.decode_cases import make_case

import jax_mla


@given(cuts=st.lists(st.integers(0, 20), min_size=2, max_size=2), seed=st.integers(0, 2**16))
def test_parts_merge_to_the_whole(cuts, seed):
    random = np.random.default_rng(seed)
    q, keys, sink = (
        10 * random.normal(size=(3, 2, 8)),
        random.normal(size=(20, 8)),
        10 * random.normal(size=3),
    )
    parts = [oracle.attend(q, part, part, True, 1.0) for part in np.split(keys, sorted(cuts))]
    outs, lses = ([part[i].swapaxes(0, 1) for part in parts] for i in range(2))
    out, lse = jax_mla.merge_attn_states(outs, lses, attn_sink=sink)
    exact, exact_lse = oracle.attend(q, keys, keys, True, 1.0, sink)
    np.testing.assert_allclose(out, exact.swapaxes(0, 1), atol=1e-4)
    oracle.assert_lse_close(lse, exact_lse.T)


def test_merging_decodes():
    case = make_case([100, 20], q_len=2, heads=3, dtype=np.float32)
    first = dataclasses.replace(case, lengths=np.minimum(case.lengths, 64))
    rest = dataclasses.replace(case, table=case.table[:, 1:], lengths=case.lengths - first.lengths)
    outs, lses = zip(first.run("xla"), rest.run("xla"), strict=True)
    case.assert_matches(jax_mla.merge_attn_states(jnp.stack(outs), jnp.stack(lses), lse_heads_first=True))


def test_empty_parts_and_nan():
    outs = np.array([[[np.nan], [np.nan], [1]], [[np.nan], [2], [1]]], jnp.bfloat16)
    lses = np.array([[np.inf, -np.inf, np.nan], [-np.inf, 3, np.inf]])
    out, lse = jax_mla.merge_attn_states(outs, lses, attn_sink=np.full(3, -np.inf))
    assert out.dtype == jnp.bfloat16
    np.testing.assert_array_equal(oracle.f64(out)[:, 0], [0, 2, np.nan])
    np.testing.assert_array_equal(lse, [-np.inf, 3, np.nan])


def merge(outs, lses, sink):
    return jax_mla.merge_attn_states(outs, lses, attn_sink=sink)


def test_gradients():
    random = np.random.default_rng(0)
    arguments = [random.standard_normal(shape, np.float32) for shape in [(3, 2, 4, 5), (3, 2, 4), (4,)]]
    check_grads(merge, arguments, order=1, eps=1e-2)


def test_empty_parts_and_infinite_sinks_have_zero_gradient():
    lses = jnp.array([[jnp.inf, -jnp.inf, 1, 1], [-jnp.inf, 2, 1, 1]])
    outs = jnp.where(jnp.isinf(lses), jnp.nan, 1.0)[..., None]
    results, pull_back = jax.vjp(merge, outs, lses, jnp.array([0, 0, jnp.inf, -jnp.inf]))
    d_outs, d_lses, d_sink = map(np.asarray, pull_back(jax.tree.map(jnp.ones_like, results)))
    assert all(np.isfinite(gradient).all() for gradient in (d_outs, d_lses, d_sink))
    assert not d_outs[np.isinf(lses)].any()
    assert not d_lses[np.isinf(lses)].any()
    assert (d_sink != 0).tolist() == [False, True, False, False]


@pytest.mark.parametrize(
    ("outs", "lses", "message"),
    [
        ([], [], "at least 1"),
        ([np.zeros((2, 3))], [], "lses has 0"),
        ([np.zeros((2, 3)), np.zeros((2, 4))], [np.zeros(2)] * 2, r"outs\[1\] has shape"),
        ([np.zeros((1, 2, 3, 4))], [np.zeros((1, 3, 2))], "lse_heads_first=False"),
    ],
)
def test_wrong_arguments(outs, lses, message):
    with pytest.raises(ValueError, match=message):
        jax_mla.merge_attn_states(outs, lses)
