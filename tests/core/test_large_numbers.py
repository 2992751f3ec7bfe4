"""Huge logits and loss scales, and the error of FP8 products."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import oracle
from support.format_oracle import BF16, E4M3

import jax_mla

KEYS = 700
each_dtype = pytest.mark.parametrize("dtype", [BF16, np.float16])


def one_winner(logit, heads, dim, dtype, sign):
    """Queries `[heads, dim]`, keys `[KEYS, dim]`, and the key that beats the others by far, for a scale of 1.

    It lies in a middle tile, so the running maximum both rises and stays.
    """
    random = np.random.default_rng(0)
    size = (logit / dim) ** 0.5
    q = (size * random.uniform(0.9, 1.1, (heads, dim))).astype(dtype)
    keys = sign * size * random.uniform(0.7, 0.9, (KEYS, dim))
    keys[333] = sign * size * random.uniform(0.9, 1.1, dim) * (1 if sign > 0 else 0.5)
    return q, keys.astype(dtype), 333


def huge_cases(heads, dim, dtype):
    largest = 1e12 if dtype is BF16 else 3e9 * dim  # About what fp16 inputs can make.
    for logit in (1e8, 1e9, 1e10, largest):
        for sign in (1, -1):
            yield one_winner(logit, heads, dim, dtype, sign)


def assert_winner_takes_all(out, lse, q, keys, winner):
    out = oracle.f64(out).reshape(len(q), -1)
    np.testing.assert_allclose(
        out, np.broadcast_to(oracle.f64(keys[winner, : out.shape[1]]), out.shape), rtol=2**-7
    )
    np.testing.assert_allclose(np.ravel(lse), oracle.f64(q) @ oracle.f64(keys[winner]), rtol=1e-4)


@each_dtype
@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("form", ["dense", "invariant", "ragged", "sparse"])
def test_huge_logits_in_decode(implementation, form, heads, dtype):
    options = {
        "invariant": {"enable_batch_invariant": True},
        "ragged": {"cu_seqlens_q": [0, 1]},
        "sparse": {"indices": np.arange(KEYS)[None, None]},
    }.get(form, {})
    for q, keys, winner in huge_cases(heads, 576, dtype):
        out, lse = jax_mla.flash_mla_with_kvcache(
            q[None] if form == "ragged" else q[None, None],
            keys.reshape(-1, 50, 1, 576),
            np.arange(KEYS // 50)[None],
            [KEYS],
            512,
            softmax_scale=1.0,
            implementation=implementation,
            **options,
        )
        assert_winner_takes_all(out, lse, q, keys, winner)


@each_dtype
@pytest.mark.parametrize("form", ["dense", "sparse"])
def test_huge_logits_in_prefill(implementation, form, dtype):
    def attend(q, keys):
        if form == "sparse":
            out, _, lse = jax_mla.flash_mla_sparse_fwd(
                q[None], keys[:, None], np.arange(KEYS)[None, None], 1.0, implementation=implementation
            )
        else:
            k, options = keys[None, :, None], {"return_stats": True, "implementation": implementation}
            out, _, lse = jax_mla.mla_attention(
                q[None, :, None], k, k[..., :128], softmax_scale=1.0, **options
            )
        return out, lse

    @jax.jit
    def with_gradients(q, keys):
        out, pull_back, lse = jax.vjp(attend, q, keys, has_aux=True)
        # Small enough that the rounding errors of dP - delta, times a key, fit fp16.
        return out, lse, pull_back(jnp.full_like(out, 2**-20))

    for q, keys, winner in huge_cases(64, 576 if form == "sparse" else 192, dtype):
        out, lse, gradients = with_gradients(q, keys)
        assert_winner_takes_all(out, lse, q, keys, winner)
        assert all(np.isfinite(oracle.f64(gradient)).all() for gradient in gradients)


def test_fp16_indexer_gradients_at_large_loss_scales(implementation):
    random = np.random.default_rng(0)
    q, k = (random.normal(0, 1 / 32, shape).astype(np.float16) for shape in ((6, 8, 128), (90, 128)))
    weights, indices = random.uniform(0, 1 / 8, (6, 8)).astype(np.float32), random.integers(0, 90, (6, 20))
    d_scores = random.uniform(-1, 1, (6, 20)).astype(np.float32)
    d_scores[0, 0] = 1

    @jax.jit
    def gradients(d_scores):
        scores = lambda *x: jax_mla.indexer_scores(*x, indices, implementation=implementation)
        return jax.vjp(scores, q, k, weights)[1](d_scores)

    unscaled = gradients(d_scores)
    for loss_scale in (2**12, 2**15):
        for scaled, expected in zip(gradients(d_scores * loss_scale), map(oracle.f64, unscaled), strict=True):
            np.testing.assert_allclose(
                oracle.f64(scaled) / loss_scale, expected, atol=2**-9 * np.abs(expected).max()
            )


@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("offset", [0, 3, 30])
def test_the_error_of_fp8_scores_is_within_its_bound(implementation, offset, heads):
    """What docs/limits.md states for such inputs. No logit errs by more, so neither does `lse`."""
    random = np.random.default_rng(0)
    q, keys = (random.normal(offset, 1, (rows, 576)).astype(E4M3) for rows in (heads, 512))
    _, lse = jax_mla.flash_mla_with_kvcache(
        q[None, None], keys[None, :, None], None, [512], 512, implementation=implementation
    )
    q, keys, scale = oracle.f64(q), oracle.f64(keys), 576**-0.5
    exact = np.logaddexp.reduce(scale * q @ keys.T, axis=1)
    bound = 2**-7 * scale * (np.abs(q) @ np.abs(keys).T).max(axis=1)
    assert (np.abs(np.ravel(lse) - exact) <= bound).all()
