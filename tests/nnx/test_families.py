"""Each model family against `transformers`, whose results are stored by make_fixtures.py."""

import dataclasses
import json
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support.layer_cases import FIXTURES, assert_close, in_chunks, read_fixture

from jax_mla.nnx import MLAConfig, MultiHeadLatentAttention, hugging_face_weights
from jax_mla.nnx._families import FAMILIES

TABLE = np.array([[5, 0, 3], [1, 6, 2]])
# An f32 angle near 131,072 is rounded to 1/128 radian, and a frequency's last bit decides which way.
FAR_LIMIT = 1e-2
WITH_KERNEL_SIZES = ["deepseek_v3", "deepseek_v3_direct", "deepseek_v32"]
each_fixture = pytest.mark.parametrize("name", [*FAMILIES, "deepseek_v3_direct"])


def load(name, implementation="xla", dtype=jnp.float32):
    """The fixture's layer, after any whose indices it needs."""
    config, stored = read_fixture(name)
    options = {"config": config, "dtype": dtype, "implementation": implementation}
    layers = [
        MultiHeadLatentAttention.from_pretrained(FIXTURES / f"{name}.safetensors", number, **options)
        for number in ([0, 1] if name == "glm_moe_dsa" else [1])
    ]
    return layers, stored


@jax.jit
def with_gradients(layers, x, positions, d_out):
    def attend(last, x):
        indices = layers[0](x, positions=positions, return_indices=True)[1] if layers[1:] else None
        return last(x, positions=positions, indices=indices)

    out, pull_back = jax.vjp(attend, layers[-1], x.astype(jnp.float32))
    gradients, dx = pull_back(d_out.astype(out.dtype))
    return out, hugging_face_weights(gradients), dx


def assert_gradients(gradients, dx, stored, limit):
    assert_close(dx, stored["dx"], limit)
    for key, gradient in gradients.items():
        gradient = np.asarray(gradient).astype(np.float64)
        combined = gradient @ np.sin(np.arange(gradient.shape[1])) if gradient.ndim == 2 else gradient
        assert_close(combined, stored[f"gradient.{key}"], limit)


@each_fixture
def test_whole_sequences_and_gradients(name):
    layers, stored = load(name)
    near = np.indices(stored["x"].shape[:2], np.int32)[1]
    out, gradients, dx = with_gradients(layers, stored["x"], near, stored["d_out"])
    assert_close(out, stored["out"])
    assert_gradients(gradients, dx, stored, 1e-4)

    # A far sequence must not change how the one beside it rotates.
    mixed = np.concatenate([stored["far.positions"], near[1:]])
    out, _, dx = jax.device_get(with_gradients(layers, stored["x"], mixed, stored["d_out"]))
    assert_close(out[:1], stored["far.out"], FAR_LIMIT)
    assert_close(dx[:1], stored["far.dx"], FAR_LIMIT)
    assert_close(out[1], stored["out"][1])


def step_by_step(layers, x, positions=None):
    caches, outs = [layer.init_cache(7, 16) for layer in layers], []
    for token in range(x.shape[1]):
        options = {} if positions is None else {"positions": positions[:, [token]]}
        step = TABLE, np.full(2, token + 1)
        if layers[1:]:
            _, caches[0], indices = layers[0].decode(
                x[:, [token]], caches[0], *step, return_indices=True, **options
            )
            options["indices"] = indices
        out, caches[-1] = layers[-1].decode(x[:, [token]], caches[-1], *step, **options)
        outs.append(out)
    return np.concatenate(outs, axis=1)


@each_fixture
def test_step_by_step_decode(name):
    layers, stored = load(name)
    positions = np.concatenate([stored["far.positions"], np.arange(stored["x"].shape[1])[None]])
    out = step_by_step(layers, stored["x"], positions)
    assert_close(out[:1], stored["far.decoded"], FAR_LIMIT)
    assert_close(out[1], stored["out"][1])


@pytest.mark.parametrize("name", ["glm_moe_dsa", "kimi_linear", "longcat_flash", "minicpm3", "mistral4"])
def test_prefill_of_a_far_and_a_near_request(name):
    layers, stored = load(name)
    x, length = np.concatenate(stored["x"]), stored["x"].shape[1]
    step = TABLE, np.full(2, length), np.arange(3) * length
    options = {"max_keys": len(x), "positions": np.append(stored["far.positions"], np.arange(length))}
    if layers[1:]:
        options["indices"] = layers[0].prefill(
            x, layers[0].init_cache(7, 16), *step, return_indices=True, **options
        )[2]
    out = np.asarray(layers[-1].prefill(x, layers[-1].init_cache(7, 16), *step, **options)[0])
    assert_close(out[:length], stored["far.out"][0], FAR_LIMIT)
    assert_close(out[length:], stored["out"][1])


def share_of_rows(layer):
    """With rounded scores an indexer picks another key for a few queries, which moves those rows a lot."""
    return 0.75 if layer.indexer else 1


@pytest.mark.parametrize("name", WITH_KERNEL_SIZES)
def test_training_and_decode_in_bf16(implementation, name):
    (layer,), stored = load(name, implementation, jnp.bfloat16)
    out, gradients, dx = with_gradients([layer], stored["x"], None, stored["d_out"])
    assert_close(out, stored["out"], 0.05, share_of_rows(layer))
    if not layer.indexer:  # There, every gradient sums over the rows that picked other keys.
        assert_gradients(gradients, dx, stored, 0.05)
    assert_close(step_by_step([layer], stored["x"]), stored["out"], 0.05, share_of_rows(layer))


@pytest.mark.parametrize(
    ("name", "method", "kv_format", "limit"),
    [
        ("deepseek_v3", "prefill", None, 0.05),
        ("deepseek_v3", "decode", None, 0.05),
        ("deepseek_v32", "decode", None, 0.05),
        ("deepseek_v3", "prefill", "fp8", 0.2),
        ("deepseek_v32", "prefill", "fp8", 0.2),
    ],
)
def test_ragged_chunks_in_bf16(implementation, name, method, kv_format, limit):
    (layer,), stored = load(name, implementation, jnp.bfloat16)
    cache, chunks = layer.init_cache(7, 16, kv_format=kv_format), ([17, 0], [1, 20], [22, 1], [0, 19])
    assert all(array.itemsize == (1 if kv_format else 2) for array in jax.tree.leaves(cache))
    out, _ = in_chunks(method, layer, stored["x"], cache, TABLE, chunks, max_keys=64)
    assert_close(out, stored["out"], limit, share_of_rows(layer))


@pytest.mark.parametrize("model_type", FAMILIES)
def test_defaults_are_those_of_transformers(model_type):
    filled = json.loads((FIXTURES / "defaults.json").read_text())[model_type] | {"model_type": model_type}
    assert MLAConfig.from_hugging_face({"model_type": model_type}) == MLAConfig.from_hugging_face(filled)
    stretched = {"model_type": model_type, "rope_scaling": {"type": "yarn", "factor": 2}}
    assert MLAConfig.from_hugging_face(stretched) == MLAConfig.from_hugging_face(filled | stretched)


V3 = {"hidden_size": 7168, "num_attention_heads": 128, "q_lora_rank": 1536, "kv_lora_rank": 512}
V3 |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "rope_theta": 10000}
YARN = {"factor": 40, "original_max_position_embeddings": 4096, "mscale": 1, "mscale_all_dim": 1}


def test_every_form_of_a_config(tmp_path):
    old = V3 | {"rope_scaling": YARN | {"type": "yarn"}}
    config = MLAConfig.from_hugging_face(old)
    assert dataclasses.replace(config, yarn=None) == MLAConfig()
    assert config.softmax_scale == pytest.approx(0.135234, rel=1e-5)

    typed = {"model_type": "kimi_k2", "rope_scaling": None, "rope_parameters": YARN | {"rope_type": "yarn"}}
    implied = {"type": "deepseek_yarn", "mscale": 1, "mscale_all_dim": 1, "factor": None}
    (tmp_path / "config.json").write_text(json.dumps(typed), encoding="utf-8-sig")
    for form in (
        typed,
        {"model_type": "kimi_k25", "hidden_size": 8, "text_config": typed},
        types.SimpleNamespace(to_dict=lambda: typed),
        tmp_path,
        str(tmp_path / "config.json"),
        V3
        | {
            "rope_scaling": implied,
            "max_position_embeddings": 163840,
            "original_max_position_embeddings": 4096,
        },
    ):
        assert MLAConfig.from_hugging_face(form) == config


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (V3 | {"model_type": "mistral_large4"}, "model_type is 'mistral_large4'.*axk1"),
        ({"model_type": "hy_v4_vl", "text_config": V3}, "model_type is 'hy_v4_vl'"),
        (V3 | {"rope_scaling": {"type": "dynamic"}}, "rope type is 'dynamic'"),
        (V3 | {"rope_scaling": {"type": "longrope"}}, "no short_factor, long_factor"),
        ({"hidden_size": 8}, "no num_attention_heads"),
        ({"model_type": "glm_moe_dsa", "index_topk_freq": 4}, "pass a layer's number"),
    ],
)
def test_unverified_configs_are_refused(config, message):
    with pytest.raises(ValueError, match=message):
        MLAConfig.from_hugging_face(config)


@pytest.mark.parametrize(
    "keys",
    [
        {"index_topk_freq": 3},
        {"index_topk_pattern": "FFSSFS"},
        {"indexer_types": ["full", "full", "shared", "shared", "full", "shared"], "index_topk_freq": 2},
    ],
)
def test_layers_that_share_an_indexer(keys):
    configs = [
        MLAConfig.from_hugging_face({"model_type": "glm_moe_dsa", **keys}, layer) for layer in range(6)
    ]
    assert [layer for layer, config in enumerate(configs) if config.indexer.shared] == [2, 3, 5]
    assert nnx.eval_shape(lambda: MultiHeadLatentAttention(configs[2], rngs=nnx.Rngs(0))).indexer is None
