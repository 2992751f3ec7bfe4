"""Calling the layer on whole sequences."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.layer_cases import (
    CONFIGS,
    DENSE,
    FIXTURES,
    PAGE_SIZE,
    SPARSE,
    assert_close,
    normal,
    random_layer,
    read_fixture,
    reference,
    zigzag,
)

from jax_mla.nnx import LongRope, MultiHeadLatentAttention, hugging_face_weights

X = normal(1, 16, 16)
POSITIONS = np.array([[0, 1, 2, 3, 4, 5, 6, 0, 1, 0, 1, 2, 3, 4, 5, 6]])
DOCUMENTS = np.repeat([[0, 1, 2]], [7, 2, 7], axis=1)
dense_and_sparse = pytest.mark.parametrize("kind", ["dense", "sparse"])


def mask_of(indices):
    return (np.asarray(indices)[..., None] == np.arange(indices.shape[-2])).any(axis=-2)


@pytest.mark.parametrize("kind", ["dense", "local"])
def test_output_and_max_logits(kind):
    layer = random_layer(CONFIGS[kind])
    for actual, expected in zip(layer(X, return_max_logits=True), reference(layer, X[0]), strict=True):
        assert_close(actual[0], expected)


def test_sparse_output_indices_and_max_logits():
    layer = random_layer(dataclasses.replace(SPARSE, sinks=True))
    out, indices, max_logits = jax.device_get(layer(X, return_indices=True, return_max_logits=True))
    np.testing.assert_array_equal(np.tril(mask_of(indices[0])).sum(axis=1), np.arange(1, 17).clip(max=5))
    for actual, expected in zip(
        (out, max_logits), reference(layer, X[0], None, mask_of(indices[0])), strict=True
    ):
        assert_close(actual[0], expected)


def test_given_indices_reach_only_earlier_tokens_of_their_document():
    layer = random_layer(SPARSE)
    indices = np.tile([15, -1, 7, 0, 2**31 - 1, 9, 3], (1, 16, 1))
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


@pytest.mark.parametrize("kind", CONFIGS)
def test_permuted_tokens_give_the_permuted_output(kind):
    layer = random_layer(CONFIGS[kind])
    expected = np.asarray(layer(X, segment_ids=DOCUMENTS))
    for order in (zigzag(16, 4), np.random.default_rng(0).permutation(16)):
        ids = (7 - DOCUMENTS)[:, order]
        out = layer(X[:, order], positions=POSITIONS[:, order], segment_ids=ids, permuted=True)
        assert_close(out, expected[:, order])


def test_indexer_learns_from_its_loss_alone(implementation):
    config, stored = read_fixture("deepseek_v32")
    options = {"config": config, "param_dtype": jnp.float32, "implementation": implementation}
    layer = MultiHeadLatentAttention.from_pretrained(FIXTURES / "deepseek_v32.safetensors", 1, **options)

    @jax.jit
    def step(layer):
        loss_of = lambda layer: layer(stored["x"], return_indexer_loss=True)[1].mean()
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
    shared = dataclasses.replace(SPARSE, indexer=dataclasses.replace(SPARSE.indexer, shared=True))
    with pytest.raises(error, match=message):
        random_layer(CONFIGS.get(kind, shared))(**{"x": X} | options)
