"""Prefill inputs that are empty, wrong or huge. The cases already hold NaN in every unused token."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import oracle
from support.decode_cases import assert_same_bits
from support.prefill_cases import batched_case, varlen_case

import jax_mla


@pytest.mark.parametrize(
    ("q_lengths", "kv_lengths"), [([0, 0], [0, 0]), ([9], [0]), ([0], [9]), ([], [])], ids=str
)
def test_nothing_to_attend(implementation, q_lengths, kv_lengths):
    varlen_case(q_lengths, kv_lengths).check(implementation)


@pytest.mark.parametrize("shape", [(0, 5, 5), (2, 0, 5), (2, 5, 0)], ids=str)
def test_empty_arrays(implementation, shape):
    batched_case(*shape).check(implementation)


def test_nan_stays_within_its_sequence(implementation):
    case = varlen_case([70, 50, 100], causal=True)
    clean = case.run(implementation, deterministic=True)
    case.q[70], case.k[71], case.v[70], case.d_out[72] = [np.nan] * 4
    results = case.run(implementation, deterministic=True)
    others = np.r_[0:70, 120:220]
    for name in ("out", "lse", "dq", "dk", "dv"):
        assert_same_bits([results[name][others]], [clean[name][others]])
    assert np.isnan(oracle.f64(results["out"][70:120])).all()


@pytest.mark.memcheck
@pytest.mark.parametrize("last", [100, 10**9], ids=["descends", "past the end"])
def test_wrong_boundaries_give_nan_to_their_sequence_alone(implementation, last):
    case = varlen_case([70, 50, 100])
    clean = case.run(implementation)
    case.indices["cu_seqlens_kv"][-1] = last
    results = case.run(implementation)
    for name in ("out", "lse"):
        assert_same_bits([results[name][:120]], [clean[name][:120]])
        assert np.isnan(oracle.f64(results[name][120:220])).all()


@pytest.mark.memcheck
def test_junk_in_every_integer(implementation):
    random = np.random.default_rng(0)
    extremes = np.array([-(2**31), -1, 0, 1, 150, 2**30, 2**31 - 1], np.int32)
    varlen = varlen_case([70, 50, 100], tokens=220, causal=True, chunk=64)
    batched = batched_case(1, 220, segment_ids=[[0] * 220], positions=[range(220)], causal=True, chunk=64)
    for _ in range(4):
        for case in (varlen, batched):
            case.indices = {
                name: random.choice(extremes, array.shape) for name, array in case.indices.items()
            }
        lse = np.asarray(varlen.run(implementation)["lse"])
        assert not (lse == np.inf).any()
        assert all(np.isfinite(oracle.f64(x)).all() for x in jax.tree.leaves(batched.run(implementation)))


def test_70000_sequences(implementation):
    case, repeats = varlen_case([2, 0, 1, 3], tokens=6, heads=1, dims=(8, 8), causal=True), 17500
    cu_seqlens = np.cumsum([0, *[2, 0, 1, 3] * repeats])
    q, k, v = (np.tile(x, (repeats, 1, 1)) for x in (case.q, case.k, case.v))
    out, lse = jax_mla.flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, causal=True, implementation=implementation
    )
    case.assert_matches({"out": out[-6:], "lse": lse[-6:]})


@pytest.mark.xdist_group("gigabytes")
def test_gradients_of_over_two_billion_elements(gpu):
    case = varlen_case([100], tokens=100, heads=16, causal=True)
    padding = 2**31 // (16 * 192)

    @jax.jit
    def far_results(q, k, v, d_out, d_lse):
        q, k, v, d_out, d_lse = (
            jnp.pad(x, [(padding, 0), *[(0, 0)] * (x.ndim - 1)]) for x in (q, k, v, d_out, d_lse)
        )
        cu = jnp.array([padding, padding + 100])
        results, pull_back = jax.vjp(
            lambda *x: jax_mla.flash_attn_varlen_func(*x, cu, cu, causal=True), q, k, v
        )
        return [x[padding:] for x in (*results, *pull_back((d_out, d_lse)))]

    results = far_results(case.q, case.k, case.v, case.d_out, case.d_lse)
    case.assert_matches(dict(zip(("out", "lse", "dq", "dk", "dv"), results, strict=True)))


@pytest.mark.xdist_group("gigabytes")
def test_one_sequence_of_128k_tokens_trains(gpu):
    @jax.jit
    def gradients(key):
        q, k = jax.random.normal(key, (2, 1, 2**17, 16, 192), jnp.bfloat16)
        out, pull_back = jax.vjp(
            lambda *x: jax_mla.mla_attention(*x, causal=True), q, k, jnp.ones_like(q[..., :128])
        )
        dq, _, dv = pull_back(jnp.ones_like(out))
        return out.min(), out.max(), jnp.isfinite(dq).all(), dv.mean(dtype=jnp.float32)

    # With constant values the output is constant, and each query's weights sum to one.
    np.testing.assert_allclose(oracle.f64(gradients(jax.random.key(0))), 1, atol=0.01)


def bf16(*shape):
    return np.zeros(shape, jnp.bfloat16)


GOOD = {"q": bf16(1, 4, 2, 16), "k": bf16(1, 6, 2, 16), "v": bf16(1, 6, 2, 8)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": bf16(4, 2, 16)}, r"q has shape \(4, 2, 16\); expected \[batch, len, heads, dim\]"),
        ({"k": bf16(2, 6, 2, 16)}, "k has shape.*batch=1"),
        ({"v": bf16(1, 5, 2, 8)}, "v has shape.*kv_len=6"),
        ({"k": bf16(1, 6, 2, 8)}, "dims 16, 8 and 8"),
        ({"q": bf16(1, 4, 3, 16)}, "divisor of q's 3"),
        ({"k": (bf16(1, 6, 2, 8), bf16(1, 6, 3, 8))}, "k's rope part has shape"),
        ({"segment_ids": np.zeros((1, 4), int)}, "pass kv_segment_ids too"),
        ({"kv_segment_ids": np.zeros((1, 6), int)}, "without segment_ids"),
        ({"kv_positions": np.zeros((1, 4), int)}, "kv_positions has shape.*kv_len=6"),
        ({"window": 0}, "window is 0"),
        ({"chunk": -1}, "chunk is -1"),
        ({"implementation": "cuda", "v": bf16(1, 6, 2, 264)}, "up to 256, not 16/264"),
    ],
)
def test_wrong_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        jax_mla.mla_attention(**GOOD | change)


def test_wrong_varlen_arguments():
    q, k, v = (array[0] for array in GOOD.values())
    with pytest.raises(ValueError, match="dropout is not supported"):
        jax_mla.flash_attn_varlen_func(q, k, v, [0, 4], [0, 6], dropout_p=0.1)
    with pytest.raises(ValueError, match="cu_seqlens_kv has shape"):
        jax_mla.flash_attn_varlen_func(q, k, v, [0, 4], [0, 3, 6])
    with pytest.raises(ValueError, match="leaves no values"):
        jax_mla.flash_attn_varlen_qkvpacked_func(q, [0, 4], 4, 8)
