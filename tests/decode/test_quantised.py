"""Dense decode on quantised caches, with 16-bit and FP8 queries."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import oracle
from support.decode_cases import assert_same_bits, make_case
from support.format_oracle import DIMS, E4M3, quantise

LENGTHS = [1, 500, 0, 33, 257]


def quantised(case, kv_format, **how):
    """Returns the case on the quantised cache, and on the values that it holds."""
    cache, held = quantise(case.cache, kv_format, **how)
    return dataclasses.replace(case, cache=cache), dataclasses.replace(case, cache=held)


@pytest.mark.parametrize("heads", [8, 16, 32, 64])
@pytest.mark.parametrize("kv_format", DIMS)
def test_formats(implementation, kv_format, heads):
    case = make_case(LENGTHS, q_len=2, heads=heads, dims=(DIMS[kv_format], 512), page_size=53)
    stored, held = quantised(case, kv_format)
    held.assert_matches(stored.run(implementation, kv_format=kv_format, causal=True), causal=True)


@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize(("kv_format", "how"), [("v32", {"power_of_two": False}), ("v4", {})])
def test_fp16_queries_and_any_scale(implementation, kv_format, how, heads):
    case = make_case(LENGTHS, heads=heads, dims=(DIMS[kv_format], 512), dtype=jnp.float16)
    stored, held = quantised(case, kv_format, **how)
    held.assert_matches(stored.run(implementation, is_fp8_kvcache=True))


@pytest.mark.parametrize("heads", [16, 256])
@pytest.mark.parametrize("dims", [(320, 256), (288, 256)])
def test_fp8_cache_with_a_scale_and_kv_heads(implementation, dims, heads):
    stored, held = quantised(make_case(LENGTHS, heads=heads, kv_heads=2, dims=dims), "fp8", scale=0.013)
    held.assert_matches(stored.run(implementation, descale_k=0.013))


@pytest.mark.memcheck
@pytest.mark.parametrize("heads", [16, 128])
def test_wrong_pages_and_live_nan(implementation, heads):
    case = make_case([130] * 4, heads=heads)
    case.table[1, 2] = -1
    case.cache[case.table[2, 0], 9, 0, 0] = np.nan
    stored, _ = quantised(case, "fp8")
    for q in (case.q, case.q.astype(E4M3)):
        out, _ = dataclasses.replace(stored, q=q).run(implementation)
        assert np.isnan(oracle.f64(out)).all(axis=(1, 2, 3)).tolist() == [False, True, True, False]


def fp8_case(lengths, **shape):
    case = make_case(lengths, **shape)
    scales = {"descale_q": np.float32(0.05), "descale_k": np.array([0.013], np.float32)}
    q = (oracle.f64(case.q) / scales["descale_q"]).clip(-448, 448).astype(E4M3)
    stored = dataclasses.replace(case, q=q, cache=quantise(case.cache, "fp8", scale=0.013)[0])
    held = dataclasses.replace(
        case, q=oracle.f64(q) * scales["descale_q"], cache=oracle.f64(stored.cache) * scales["descale_k"]
    )
    return stored, held, scales


def assert_close_to_fp8_emulation(results, held, **options):
    """Within 1.5 times the error of e4m3 probabilities, and in fact far closer."""
    out, lse = results
    assert out.dtype == jnp.bfloat16
    (exact, exact_lse), (emulated, _) = held.expected(**options), held.expected(**options, round_to=E4M3)
    error = np.linalg.norm(oracle.f64(out) - exact)
    assert error < 1.5 * np.linalg.norm(emulated - exact)
    assert error < 0.015 * np.linalg.norm(exact)
    np.testing.assert_allclose(lse, exact_lse, atol=0.05)


@pytest.mark.parametrize(("heads", "page_size"), [(8, 64), (64, 64), (64, 3)])
@pytest.mark.parametrize("dims", [(576, 512), (512, 512), (320, 256), (288, 256)])
def test_fp8_queries(implementation, dims, heads, page_size):
    stored, held, scales = fp8_case(LENGTHS, q_len=2, heads=heads, dims=dims, page_size=page_size)
    options = {"causal": True, "attn_sink": np.linspace(0, 9, heads)}
    assert_close_to_fp8_emulation(
        stored.run(implementation, *stored.plan(), **scales, **options), held, **options
    )


def test_fp8_queries_over_many_requests_and_split(implementation):
    stored, held, scales = fp8_case(np.arange(300) % 150 + 1, heads=16)
    results = stored.run(implementation, **scales)
    assert_close_to_fp8_emulation(results, held)
    split = dataclasses.replace(stored, q=(stored.q[..., :512], stored.q[..., 512:]))
    assert_same_bits(jax.jit(lambda scales: split.run(implementation, **scales))(scales), results)


def test_fp8_queries_on_a_packed_cache(implementation):
    case = make_case(LENGTHS)
    stored, held = quantised(dataclasses.replace(case, q=case.q.astype(E4M3)), "v32")
    held.q = held.q.astype(jnp.bfloat16)
    held.assert_matches(stored.run(implementation, descale_q=0.5), softmax_scale=0.5 / 24)
