"""The NNX layer against `transformers`, whose results are stored by make_layer_fixtures.py."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P
from safetensors import safe_open
from safetensors.numpy import save_file
from support import oracle
from support.format_oracle import E4M3, FIXTURES
from support.meshes import make_mesh, place

from jax_mla.nnx import MLAConfig, MultiHeadLatentAttention, hugging_face_weights, load_hugging_face_weights

PREFIX = "model.layers.0.self_attn"
TABLE = np.array([[5, 0, 3], [1, 6, 2]])
each_layer = pytest.mark.parametrize("name", ["v3", "v3_direct", "v32"])


def load(name, implementation="xla"):
    """The portable path runs in f32, and the kernels in bf16."""
    path = FIXTURES / f"layer_{name}.safetensors"
    with safe_open(path, "flax") as file:
        config = MLAConfig.from_hugging_face(json.loads(file.metadata()["config"]))
        stored = {key: np.asarray(file.get_tensor(key)) for key in file.offset_keys()}
    dtype = jnp.float32 if implementation == "xla" else jnp.bfloat16
    layer = nnx.eval_shape(
        lambda: MultiHeadLatentAttention(config, dtype=dtype, implementation=implementation, rngs=nnx.Rngs(0))
    )
    load_hugging_face_weights(layer, path, PREFIX)
    return layer, stored


@pytest.fixture(autouse=True)
def true_f32_products():
    with jax.default_matmul_precision("float32"):
        yield


def assert_close(layer, actual, expected, limit=None):
    """Each row's error, relative to the mean row."""
    limit = limit or (1e-4 if layer.dtype == jnp.float32 else 0.05)
    errors = np.linalg.norm(np.atleast_2d(oracle.f64(actual) - expected), axis=-1)
    # With rounded scores an indexer picks another key for a few queries, which moves those rows a lot.
    share = 0.75 if layer.indexer and limit > 1e-4 else 1
    assert np.quantile(errors, share) <= limit * np.linalg.norm(np.atleast_2d(expected), axis=-1).mean()


@each_layer
def test_whole_sequences_and_gradients(implementation, name):
    layer, stored = load(name, implementation)
    graph, weights = nnx.split(layer)

    @jax.jit
    def step(weights, x, d_out):
        out, pull_back = jax.vjp(lambda weights, x: nnx.merge(graph, weights)(x), weights, x)
        return out, *pull_back(d_out.astype(out.dtype))

    out, gradients, dx = step(weights, stored["x"], stored["d_out"])
    assert_close(layer, out, stored["out"])
    if layer.indexer and implementation == "cuda":
        return  # Every gradient sums over the rows that picked other keys.
    assert_close(layer, dx, stored["dx"])
    for key, gradient in hugging_face_weights(nnx.merge(graph, gradients)).items():
        combined = gradient @ np.sin(np.arange(gradient.shape[1])) if gradient.ndim == 2 else gradient
        assert_close(layer, combined, stored[f"gradient.{key}"])


@each_layer
def test_step_by_step_decode(implementation, name):
    layer, stored = load(name, implementation)
    cache, step = layer.init_cache(7, 16), jax.jit(MultiHeadLatentAttention.decode, donate_argnums=2)
    outs = []
    for token in range(40):
        out, cache = step(layer, stored["x"][:, token : token + 1], cache, TABLE, np.full(2, token + 1))
        outs.append(out)
    assert_close(layer, np.concatenate(outs, axis=1), stored["out"])


def in_chunks(layer, stored, cache, method):
    out, lengths = np.zeros_like(stored["out"]), np.zeros(2, int)
    for counts in ([17, 0], [1, 20], [22, 1], [0, 19]):
        rows = (
            np.repeat([0, 1], counts),
            np.concatenate([n + np.arange(c) for n, c in zip(lengths, counts, strict=True)]),
        )
        lengths = lengths + counts
        x = np.pad(stored["x"][rows], [(0, 24 - sum(counts)), (0, 0)], constant_values=np.nan)
        result, cache = method(layer, x, cache, TABLE, lengths, np.cumsum([0, *counts]))
        out[rows] = result[: sum(counts)]
    return out


PREFILL = jax.jit(lambda layer, *x: layer.prefill(*x, max_keys=64))
DECODE = jax.jit(lambda layer, *x: layer.decode(*x[:-1], cu_seqlens_q=x[-1]))


@each_layer
@pytest.mark.parametrize("method", [PREFILL, DECODE], ids=["prefill", "decode"])
def test_ragged_chunks_over_a_cached_context(implementation, name, method):
    layer, stored = load(name, implementation)
    assert_close(layer, in_chunks(layer, stored, layer.init_cache(7, 16), method), stored["out"])


@pytest.mark.parametrize("name", ["v3", "v32"])
def test_fp8_cache(implementation, name):
    layer, stored = load(name, implementation)
    cache = layer.init_cache(7, 16, kv_format="fp8")
    assert all(array.dtype.itemsize == 1 for array in jax.tree.leaves(cache))
    assert_close(layer, in_chunks(layer, stored, cache, PREFILL), stored["out"], limit=0.2)


@pytest.mark.parametrize("name", ["v3", "v32"])
def test_packed_documents(implementation, name):
    layer, stored = load(name, implementation)
    x = np.concatenate([stored["x"][0], stored["x"][1, :7], stored["x"][1]])[None]
    out = jax.jit(lambda layer, ids: layer(x, segment_ids=ids))(
        layer, np.repeat([[4, 0, 4]], [40, 7, 40], axis=1)
    )
    assert_close(layer, np.stack([out[0, :40], out[0, 47:]]), stored["out"])


def test_indexer_learns_from_its_loss_alone(implementation):
    layer, stored = load("v32", implementation)
    step = jax.jit(jax.value_and_grad(lambda layer: layer(stored["x"], return_indexer_loss=True)[1].mean()))
    first_loss, gradients = step(layer)
    for key, gradient in hugging_face_weights(gradients).items():
        assert bool(gradient.any()) == key.startswith("indexer")
    for _ in range(10):
        loss, gradients = step(layer)
        layer = jax.tree.map(lambda weight, gradient: weight - 0.3 * gradient, layer, gradients)
    assert 0 < loss < 0.8 * first_loss


@pytest.mark.parametrize("name", ["v3", "v32"])
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_sharded_batch(kind, name):
    layer, stored = load(name)
    mesh = make_mesh(kind)
    with jax.set_mesh(mesh):
        layer = jax.tree.map(lambda weight: place(mesh, [weight], [P()])[0], layer)
        x, table, lengths = place(mesh, [stored["x"], TABLE, np.full(2, 40)], [P("data")] * 3)
        assert_close(layer, jax.jit(MultiHeadLatentAttention.__call__)(layer, x), stored["out"])
        out, _ = jax.jit(MultiHeadLatentAttention.decode)(layer, x, layer.init_cache(7, 16), table, lengths)
        assert_close(layer, out, stored["out"])


def test_folder_of_files_with_fp8_weights(tmp_path):
    layer, stored = load("v3")
    weights = {key: value for key, value in stored.items() if key.startswith(PREFIX)}
    key = f"{PREFIX}.kv_a_proj_with_mqa.weight"
    scales = np.array([[0.5], [0.25], [2]], np.float32)
    codes = (weights.pop(key) / scales.repeat(128, axis=0)[:288]).astype(E4M3)
    save_file(weights, tmp_path / "first.safetensors")
    save_file({key: codes, f"{key}_scale_inv": scales}, tmp_path / "second.safetensors")
    load_hugging_face_weights(layer, tmp_path, PREFIX)
    loaded = hugging_face_weights(layer, PREFIX)
    np.testing.assert_array_equal(
        loaded.pop(key), codes.astype(np.float32) * scales.repeat(128, axis=0)[:288]
    )
    for name, value in loaded.items():
        np.testing.assert_array_equal(value, weights[name].astype(np.float32))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("o_proj.weight", None, "self_attn.o_proj.weight is missing"),
        (
            "kv_b_proj.weight",
            np.zeros((256, 48)),
            r"kv_b_proj.weight has shape \(256, 48\), expected \(48, 256\)",
        ),
        ("o_proj.bias", np.zeros(24), "o_proj.bias has no place"),
        ("o_proj.weight", np.zeros((24, 16), E4M3), "o_proj.weight_scale_inv is missing"),
    ],
)
def test_wrong_weights_are_named_and_change_nothing(name, value, message):
    layer, stored = load("v3")
    weights = {key: 0 * x for key, x in stored.items()} | {f"{PREFIX}.{name}": value}
    with pytest.raises(ValueError, match=message):
        load_hugging_face_weights(layer, {key: x for key, x in weights.items() if x is not None}, PREFIX)
    assert all(weight.any() for weight in hugging_face_weights(layer).values())


def test_config_in_the_older_layout():
    sizes = {"hidden_size": 7168, "num_attention_heads": 128, "q_lora_rank": 1536, "kv_lora_rank": 512}
    sizes |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "rope_theta": 10000}
    yarn = {
        "type": "yarn",
        "factor": 40,
        "original_max_position_embeddings": 4096,
        "mscale": 1,
        "mscale_all_dim": 1,
    }
    config = MLAConfig.from_hugging_face(sizes | {"rope_scaling": yarn})
    assert dataclasses.replace(config, yarn=None) == MLAConfig()
    assert config.softmax_scale == pytest.approx(0.135234, rel=1e-5)
    with pytest.raises(ValueError, match="rope type is 'longrope'"):
        MLAConfig.from_hugging_face(sizes | {"rope_scaling": {"type": "longrope"}})
    with pytest.raises(ValueError, match="no num_attention_heads"):
        MLAConfig.from_hugging_face({"hidden_size": 8})
