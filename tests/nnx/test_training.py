"""Calling the layer on whole sequences."""

import contextlib
import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.layer_cases import (
    CONFIGS,
    DENSE,
    FIXTURES,
    GATHERED,
    LAYERS,
    PAGE_SIZE,
    SPARSE,
    assert_close,
    normal,
    random_layer,
    read_fixture,
    reference,
    zigzag,
)
from support.loss_cases import count_kernels

from jax_mla.nnx import LongRope, MLAConfig, MultiHeadLatentAttention, _training, hugging_face_weights
from jax_mla.nnx._choice import trains_under_mask

X = normal(1, 16, 16)
POSITIONS = np.array([[0, 1, 2, 3, 4, 5, 6, 0, 1, 0, 1, 2, 3, 4, 5, 6]])
DOCUMENTS = np.repeat([[0, 1, 2]], [7, 2, 7], axis=1)
SHARED = dataclasses.replace(SPARSE, indexer=dataclasses.replace(SPARSE.indexer, shared=True))
masked_and_gathered = pytest.mark.parametrize("config", [SPARSE, GATHERED], ids=["masked", "gathered"])
dense_and_sparse = pytest.mark.parametrize("kind", ["dense", "sparse"])


def mask_of(indices):
    return (np.asarray(indices)[..., None] == np.arange(indices.shape[-2])).any(axis=-2)


@pytest.mark.parametrize("kind", ["dense", "local"])
def test_output_and_max_logits(kind):
    layer = random_layer(CONFIGS[kind])
    for actual, expected in zip(layer(X, return_max_logits=True), reference(layer, X[0]), strict=True):
        assert_close(actual[0], expected)


def test_which_way_a_layer_attends():
    assert trains_under_mask(SPARSE, 4, 16, 5) and not trains_under_mask(GATHERED, 4, 16, 5)
    for heads in (2, 16, 128):
        assert trains_under_mask(MLAConfig(), heads, 8192, 2048)
        assert not trains_under_mask(MLAConfig(), heads, 131072, 2048)


@masked_and_gathered
def test_sparse_output_indices_and_max_logits(config):
    layer = random_layer(dataclasses.replace(config, sinks=True))
    out, indices, max_logits = jax.device_get(layer(X, return_indices=True, return_max_logits=True))
    np.testing.assert_array_equal(np.tril(mask_of(indices[0])).sum(axis=1), np.arange(1, 17).clip(max=5))
    for actual, expected in zip(
        (out, max_logits), reference(layer, X[0], None, mask_of(indices[0])), strict=True
    ):
        assert_close(actual[0], expected)


@masked_and_gathered
def test_given_indices_reach_only_earlier_tokens_of_their_document(config):
    layer, indices = random_layer(config), np.tile([15, -1, 7, 0, 2**31 - 1, 9, 3], (1, 16, 1))
    visible = np.tril(mask_of(indices[0]) & (DOCUMENTS.T == DOCUMENTS))
    assert_close(
        layer(X, segment_ids=DOCUMENTS, indices=indices)[0], reference(layer, X[0], None, visible)[0]
    )


def test_sinks_learn():
    layer, step = random_layer(CONFIGS["local"]), np.array([0, 1e-2, 0, 0], np.float32)
    gradient = jax.jit(jax.grad(lambda layer: layer(X).sum()))(layer).sinks[...]
    totals = []
    for change in (step, -2 * step):
        layer.sinks[...] += change
        totals.append(reference(layer, X[0])[0].sum())
    assert float(gradient[1]) == pytest.approx((totals[0] - totals[1]) / 2e-2, rel=1e-3)


def test_without_permuted_the_mask_follows_the_array():
    layer = random_layer(DENSE)
    assert_close(layer(X, positions=POSITIONS)[0], reference(layer, X[0], POSITIONS[0])[0])


@dense_and_sparse
def test_each_run_of_ids_is_a_document(kind):
    layer = random_layer(CONFIGS[kind])
    alone = np.concatenate([layer(X[:, :7]), layer(X[:, 7:14])[:, :2], layer(X[:, 9:])], axis=1)
    for ids in (
        np.array([4, 0, 4]),
        jnp.array([0x9E3779B1, 0xDEADBEEF, 0x9E3779B1], jnp.uint32),
        np.array([2**40, 2**41, -(2**40)]),
    ):
        assert_close(layer(X, segment_ids=ids[DOCUMENTS]), alone)


def test_packed_documents_on_the_kernels(implementation):
    for name, share in (("deepseek_v3", 1), ("deepseek_v32", 0.75)):
        config, stored = read_fixture(name)
        file, x = FIXTURES / f"{name}.safetensors", stored["x"]
        layer = MultiHeadLatentAttention.from_pretrained(
            file, 1, config=config, implementation=implementation
        )
        ids = np.repeat([[4, 0, 4]], [40, 7, 40], axis=1)
        out = np.asarray(layer(np.concatenate([x[0], x[1, :7], x[1]])[None], segment_ids=ids))[0]
        assert_close(np.stack([out[:40], out[47:]]), stored["out"], 0.05, share)


def test_long_rope_goes_by_each_documents_own_length():
    layer = random_layer(dataclasses.replace(DENSE, long_rope=LongRope(2, 8, [1, 1], [3, 5])))
    ids, positions = np.repeat([[0, 1]], [6, 10], axis=1), np.r_[:6, :10][None]
    alone = np.concatenate([layer(X[:, :6]), layer(X[:, 6:])], axis=1)
    assert_close(layer(X, positions=positions, segment_ids=ids), alone)


@pytest.mark.parametrize("kind", LAYERS)
def test_permuted_tokens_give_the_permuted_output(kind):
    layer = random_layer(LAYERS[kind])
    expected = np.asarray(layer(X, segment_ids=DOCUMENTS))
    for order in (zigzag(16, 4), np.random.default_rng(0).permutation(16)):
        ids = (7 - DOCUMENTS)[:, order]
        out = layer(X[:, order], positions=POSITIONS[:, order], segment_ids=ids, permuted=True)
        assert_close(out, expected[:, order])


@functools.partial(jax.jit, static_argnames=("dense_warm_up", "deterministic"))
def results_and_gradients(layer, x, **options):
    def total(layer, x):
        out, loss = layer(x, return_indexer_loss=True, **options)
        return jnp.square(out.astype(jnp.float32)).sum() + loss.sum(), (out, loss)

    gradients, results = jax.grad(total, (0, 1), has_aux=True)(layer, x)
    return jax.tree.leaves((results, gradients))


def assert_same_arrays(actual, expected, limit=1e-4):
    for one, other in zip(actual, expected, strict=True):
        one, other = (np.asarray(array, np.float32) for array in (one, other))
        assert np.linalg.norm(one - other) <= limit * np.linalg.norm(other) + 1e-4


@masked_and_gathered
def test_warm_up_is_like_choosing_every_key(config):
    layer, every_key = random_layer(config), np.tile(np.arange(16), (1, 16, 1))
    warm_up = results_and_gradients(layer, X, segment_ids=DOCUMENTS, dense_warm_up=True)
    assert_same_arrays(warm_up, results_and_gradients(layer, X, segment_ids=DOCUMENTS, indices=every_key))
    assert_close(warm_up[0][0], reference(layer, X[0], None, np.tril(DOCUMENTS.T == DOCUMENTS))[0])


def test_in_the_warm_up_a_layer_still_chooses_and_needs_no_choice():
    layer = random_layer(SPARSE)
    out, indices = layer(X, dense_warm_up=True, return_indices=True)
    np.testing.assert_array_equal(indices, layer(X, return_indices=True)[1])
    assert_close(layer(X, dense_warm_up=True, indices=indices), out)
    shared = random_layer(SHARED)
    assert_close(shared(X, dense_warm_up=True)[0], reference(shared, X[0])[0])


@contextlib.contextmanager
def attending(way):
    """The way is chosen while tracing."""
    with mock.patch.object(_training, "trains_under_mask", lambda *_: way == "masked"):
        try:
            yield
        finally:
            _training.attend.clear_cache()
            results_and_gradients.clear_cache()


def stored_layer(implementation):
    config, stored = read_fixture("deepseek_v32")
    options = {"config": config, "param_dtype": jnp.float32, "implementation": implementation}
    return MultiHeadLatentAttention.from_pretrained(
        FIXTURES / "deepseek_v32.safetensors", 1, **options
    ), stored["x"]


def test_both_ways_agree_and_repeat(implementation):
    layer, x = stored_layer(implementation)
    found = []
    for way in ("masked", "gathered"):
        with attending(way):
            first, second = (results_and_gradients(layer, x, deterministic=True) for _ in range(2))
        jax.tree.map(np.testing.assert_array_equal, first, second)
        found.append(first)
    assert_same_arrays(*found, 0.03)


@pytest.mark.parametrize("way", ["masked", "gathered"])
def test_under_the_remat_policy_no_kernel_runs_twice(built_extension, way):
    layer, x = stored_layer(None)
    policy = jax.checkpoint_policies.save_only_these_names("jax_mla")

    def kernel_calls(wrap):
        step = jax.value_and_grad(
            wrap(lambda layer: sum(y.astype(jnp.float32).var() for y in layer(x, return_indexer_loss=True)))
        )
        return count_kernels(step, layer)

    with attending(way):
        plain, rematerialised = (
            kernel_calls(lambda f: f),
            kernel_calls(functools.partial(jax.checkpoint, policy=policy)),
        )
    assert plain["jax_mla_score_gradients"] == 1
    # A mask is packed again, which costs less than holding it.
    assert {name for name in rematerialised - plain if "pack" not in name} == set()


@pytest.mark.parametrize("dense_warm_up", [False, True])
def test_indexer_learns_from_its_loss_alone(implementation, dense_warm_up):
    layer, x = stored_layer(implementation)

    @jax.jit
    def step(layer):
        loss_of = lambda layer: layer(x, return_indexer_loss=True, dense_warm_up=dense_warm_up)[1].mean()
        loss, gradients = jax.value_and_grad(loss_of)(layer)
        updated = jax.tree.map(lambda weight, gradient: weight - 0.3 * gradient, layer, gradients)
        return loss, hugging_face_weights(gradients), updated

    first_loss, gradients, _ = step(layer)
    for key, gradient in gradients.items():
        assert np.any(np.asarray(gradient)) == key.startswith("indexer")
    for _ in range(10):
        loss, _, layer = step(layer)
    assert 0 < float(loss) < 0.8 * float(first_loss)


@dense_and_sparse
@pytest.mark.parametrize(
    "mode", [jax.debug_nans, lambda: jax.transfer_guard("disallow")], ids=["nans", "guard"]
)
def test_strict_modes(kind, mode):
    """The whole suite runs under the others. These two clash, since JAX looks for NaN on the host."""
    layer = random_layer(CONFIGS[kind], jnp.bfloat16)
    x, ids, table, lengths, boundaries = jax.device_put(
        (X.astype(jnp.bfloat16), DOCUMENTS, np.arange(4)[None], np.array([16]), np.array([0, 16]))
    )
    cache, tokens = layer.init_cache(4, PAGE_SIZE), x[0]
    with mode():
        trained = layer(x, segment_ids=ids, return_indexer_loss=kind == "sparse", return_max_logits=True)[0]
        decoded, _ = layer.decode(x, cache, table, lengths)
        prefilled, _ = layer.prefill(tokens, cache, table, lengths, boundaries, max_keys=16)
    assert_close(trained[0, :5], decoded[0, :5], 0.05)
    assert_close(prefilled, decoded[0], 0.05)


@pytest.mark.parametrize(
    ("kind", "options", "error", "message"),
    [
        (
            "dense",
            {"x": X[0]},
            ValueError,
            r"x has shape \(16, 16\); expected \[batch, len, hidden_size=16\]",
        ),
        (
            "dense",
            {"positions": np.zeros((1, 16))},
            TypeError,
            "positions has dtype float64; expected integers",
        ),
        ("dense", {"segment_ids": DOCUMENTS[:, 1:]}, ValueError, r"expected \[batch=1, len=16\]"),
        ("dense", {"permuted": True}, ValueError, "no positions"),
        ("dense", {"return_indexer_loss": True}, ValueError, "no indexer"),
        ("dense", {"return_indices": True}, ValueError, "no indexer"),
        ("shared", {}, ValueError, "return_indices=True"),
    ],
)
def test_wrong_arguments(kind, options, error, message):
    with pytest.raises(error, match=message):
        random_layer(CONFIGS.get(kind, SHARED))(**{"x": X} | options)
