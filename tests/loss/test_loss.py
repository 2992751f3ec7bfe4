"""The indexer's loss, against an oracle."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import oracle
from support.loss_cases import SCALE, Case, losses_and_gradients

import jax_mla
from jax_mla._loss import dense

both_stages = pytest.mark.parametrize("topk", [None, 70], ids=["visible", "chosen"])


@pytest.mark.memcheck
@both_stages
@pytest.mark.parametrize(
    "sizes",
    [
        {},
        {
            "dims": (128, 64),
            "index_heads": 64,
            "batch": 1,
            "q_len": 400,
            "kv_len": 400,
            "heads": 3,
            "kv_heads": 3,
        },
        {"dims": (512, 64), "kv_heads": 1, "q_len": 20},
        {"dims": (40,), "kv_heads": 2, "dtype": jnp.float16, "q_len": 240},
    ],
    ids=["small", "v32", "latent", "grouped-fp16"],
)
def test_losses_and_gradients(implementation, sizes, topk):
    case = Case.random(**sizes, topk=topk)
    case.assert_matches(case.run(implementation))


@pytest.mark.parametrize("topk", [None, 2100], ids=["visible", "chosen"])
def test_many_keys(implementation, topk):
    case = dataclasses.replace(Case.random(1, 5, 9000, 2, 2, (16,), topk=topk), causal=False)
    case.assert_matches(case.run(implementation))


def in_documents(case):
    """Three documents, and between them tokens that take no part."""
    token = np.arange(151)
    starts = np.select([token < 41, token < 100], [0, 45], 199)
    ends = np.select([token < 41, token < 50, token < 100], [token + 1, -3, token], 2**31 - 1)
    limits = {"starts": np.stack([starts, starts - 1]), "ends": np.stack([ends, ends])}
    return dataclasses.replace(case, keys=case.keys | limits)


@pytest.mark.memcheck
@both_stages
def test_nan_in_tokens_that_take_no_part(implementation, topk):
    case = in_documents(Case.random(topk=topk))
    learned, (q, k, lse), d_losses, keys = case.arguments()

    def spoiled(arrays, is_used):
        return jax.tree.map(lambda x: np.where(is_used.T, x.T, np.array(np.nan, x.dtype)).T, arrays)

    (index_q, weights, q), (index_k, k) = (
        spoiled(arrays, case.counts().any(axis))
        for arrays, axis in (((learned[0], learned[2], q), 2), ((learned[1], k), 1))
    )
    assert np.isnan(weights).any() and np.isnan(index_k).any()
    case.assert_matches(
        losses_and_gradients((index_q, index_k, weights), (q, k, lse), d_losses, keys, implementation)
    )


@both_stages
@pytest.mark.parametrize("deterministic", [False, True])
def test_documents_stay_apart(implementation, topk, deterministic):
    case = in_documents(Case.random(topk=topk))
    learned, attention, d_losses, keys = case.arguments()
    run = functools.partial(losses_and_gradients, implementation=implementation, deterministic=deterministic)
    clean = run(learned, attention, d_losses, keys)
    learned, attention, d_losses = jax.tree.map(np.array, (learned, attention, d_losses))
    for array in jax.tree.leaves((learned, attention, d_losses)):
        array[:, 50:99:2] = np.nan
    d_losses[:, 51:99:2] *= 1e20
    spoiled = run(learned, attention, d_losses, keys)
    assert all(np.isnan(result[:, 50:100]).any() for result in spoiled[:2])
    for actual, expected in zip(map(oracle.f64, spoiled), map(oracle.f64, clean), strict=True):
        for others in (slice(41), slice(100, None)):
            np.testing.assert_allclose(actual[:, others], expected[:, others], rtol=2**-7, atol=1e-5)


@pytest.mark.memcheck
@both_stages
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_deterministic(implementation, topk, dtype):
    case = Case.random(dtype=dtype, topk=topk)
    first, *others = (case.run(implementation, deterministic=True) for _ in range(4))
    case.assert_matches(first)
    for other in others:
        jax.tree.map(np.testing.assert_array_equal, first, other)


@both_stages
def test_blocks_of_queries(implementation, topk, monkeypatch):
    monkeypatch.setattr(dense, "BLOCK_VALUES", 1)
    case = Case.random(q_len=521, kv_len=521, heads=2, kv_heads=2, topk=topk)
    case.assert_matches(case.run(implementation))


@both_stages
def test_small_cotangents_in_fp16(implementation, topk):
    """A mean over many tokens, with no loss scale: the weighted queries alone would underflow."""
    case = Case.random(dims=(40,), kv_heads=2, dtype=jnp.float16, q_len=240, topk=topk)
    small = dataclasses.replace(case, d_losses=case.d_losses / np.float32(2**20))
    np.testing.assert_allclose(small.run(implementation)[3] * 2**20, case.expected()[3], atol=0.02)


def test_the_indexers_own_scores_and_no_batch_axis(implementation):
    case = Case.random(batch=1, dims=(512, 64), kv_heads=1, q_len=20)
    learned = [array[0] for array in (case.index_q, case.index_k, case.weights)]
    indices, scores = jax_mla.lightning_indexer(
        *learned, 70, cu_seqlens_q=[0, 20], return_scores=True, implementation=implementation
    )
    case.keys["indices"] = np.asarray(indices)[None]
    q, rows = [part[0] for part in case.q], np.concatenate(case.k, axis=-1)[0]
    _, _, lse = jax_mla.flash_mla_sparse_fwd(q, rows, indices[:, None], SCALE, implementation=implementation)
    keys = {"indices": indices[:, None], "scores": scores}
    results = losses_and_gradients(learned, (q, rows, lse), case.d_losses[0], keys, implementation, False)
    case.assert_matches([result[None] for result in results])


@pytest.mark.parametrize("whole", ["q", "k"])
def test_only_one_side_split(implementation, whole):
    case = Case.random()
    parts = getattr(case, whole)
    joined = np.concatenate([parts[0], np.broadcast_to(parts[1], (*parts[0].shape[:3], 32))], axis=-1)
    case.assert_matches(dataclasses.replace(case, **{whole: (joined,)}).run(implementation))


def test_f32_is_not_rounded_down():
    case = Case.random(q_len=9, kv_len=12, dtype=np.float32)
    for actual, expected in zip(case.run("xla"), case.expected(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("sizes", [{"batch": 0}, {"q_len": 0}, {"kv_len": 0}, {"topk": 0}], ids=str)
def test_nothing_to_attend(implementation, sizes):
    case = Case.random(**{"q_len": 3, "kv_len": 4} | sizes)
    learned, lse = (case.index_q, case.index_k, case.weights), np.zeros(case.q[0].shape[:3], np.float32)
    results = losses_and_gradients(learned, (case.q, case.k, lse), case.d_losses, case.keys, implementation)
    for result, like in zip(results, (case.d_losses, *learned), strict=True):
        np.testing.assert_array_equal(result, np.zeros_like(like), strict=True)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"index_k": np.zeros((2, 4, 64))}, ValueError, r"expected \[batch=2, kv_len, index_dim=128\]"),
        ({"k": np.zeros((2, 5, 4, 96))}, ValueError, r"k has shape .* kv_len=4"),
        ({"k": np.zeros((2, 4, 3, 96))}, ValueError, "expected a divisor of q's 4"),
        ({"k": np.zeros((2, 4, 4, 64))}, ValueError, "dims 96 and 64"),
        ({"lse": np.zeros((2, 4, 3))}, ValueError, r"expected \[batch=2, q_len=3, heads=4\]"),
        ({"scores": np.zeros((2, 3, 2))}, ValueError, "scores is given without indices"),
        ({"indices": np.zeros((2, 3, 2))}, TypeError, "expected integers"),
        ({"ends": np.zeros(3, int)}, ValueError, r"ends has shape \(3,\)"),
        ({"implementation": "cuda", "index_k": np.zeros((2, 4, 128))}, ValueError, "bfloat16 or float16"),
    ],
)
def test_wrong_arguments(changes, error, message):
    learned, attention, _, _ = Case.random(q_len=3, kv_len=4).arguments()
    names = ("index_q", "index_k", "weights", "q", "k", "lse")
    with pytest.raises(error, match=message):
        jax_mla.indexer_loss(**dict(zip(names, (*learned, *attention), strict=True)) | changes)


@both_stages
def test_huge_logits_give_finite_results(implementation, topk):
    """They can lie above their `lse` by more than the exponential's range, from rounding alone."""
    learned, (q, k, lse), d_losses, keys = Case.random(topk=topk).arguments()
    q = tuple(part * np.array(2**32, part.dtype) for part in q)
    results = losses_and_gradients(learned, (q, k, lse), d_losses, keys, implementation)
    assert all(np.isfinite(oracle.f64(result)).all() for result in results)
