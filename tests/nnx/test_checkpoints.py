"""Loading weights: from Hugging Face folders, and from a saved `nnx.state`."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, traverse_util
from safetensors.numpy import save_file
from support.format_oracle import E4M3
from support.layer_cases import assert_close, read_fixture

from jax_mla.nnx import (
    IndexerConfig,
    LayerCache,
    MLAConfig,
    MultiHeadLatentAttention,
    Yarn,
    hugging_face_weights,
    load_hugging_face_weights,
)

PREFIX = "model.layers.1.self_attn"
DOWN = f"{PREFIX}.kv_a_proj_with_mqa"
CONFIG, STORED = read_fixture("deepseek_v3")
WEIGHTS = {name: value for name, value in STORED.items() if name.startswith(PREFIX)}
ZEROS = {name: np.zeros_like(value) for name, value in WEIGHTS.items()}
INDEX = "model.safetensors.index.json"


def write_folder(folder, config=CONFIG, **files):
    (folder / "config.json").write_text(json.dumps(config))
    for name, arrays in files.items():
        save_file(arrays, folder / f"{name}.safetensors")
    return folder


def load(folder, layer=1):
    return MultiHeadLatentAttention.from_pretrained(folder, layer, dtype=jnp.float32)


def assert_weights(layer, expected):
    loaded = hugging_face_weights(layer, PREFIX)
    assert loaded.keys() == expected.keys()
    for name, value in loaded.items():
        np.testing.assert_array_equal(value, expected[name].astype(value.dtype))


def test_stored_state_and_cache_give_their_outputs():
    """The fixture pins the names, shapes and meaning of stored data. Do not write it again."""
    _, stored = read_fixture("stored_state")
    config = MLAConfig(8, 2, 4, 8, 4, 4, 4, bias=True, yarn=Yarn(4, 16), indexer=IndexerConfig(2, 8, 4))
    options = {"dtype": jnp.float32, "implementation": "xla"}
    graph, state = nnx.split(
        nnx.eval_shape(lambda: MultiHeadLatentAttention(config, **options, rngs=nnx.Rngs(0)))
    )
    saved = traverse_util.unflatten_dict(stored, sep=".")["state"]
    assert (
        traverse_util.flatten_dict(nnx.to_pure_dict(state)).keys() == traverse_util.flatten_dict(saved).keys()
    )
    nnx.replace_by_pure_dict(state, saved)
    layer = nnx.merge(graph, state)
    assert_close(layer(stored["x"]), stored["out"], 1e-5)
    cache = LayerCache(stored["rows"], stored["index_keys"])
    assert_close(layer.decode(stored["x"][:, 11:], cache, [[2, 0, 1]], [12])[0], stored["out"][:, 11:], 1e-5)


def test_the_index_decides_and_only_the_layers_files_are_needed(tmp_path):
    write_folder(tmp_path, a_stray=ZEROS, shard=WEIGHTS, z_stray=ZEROS)
    with pytest.raises(ValueError, match=r"in both .*a_stray.safetensors and shard"):
        load(tmp_path)
    places = dict.fromkeys(WEIGHTS, "shard.safetensors") | {"lm_head.weight": "not_downloaded.safetensors"}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": places}))
    assert_weights(load(tmp_path), WEIGHTS)

    layer = MultiHeadLatentAttention.from_pretrained(str(tmp_path), PREFIX)
    assert layer.kv_down.kernel.dtype == jnp.bfloat16
    assert_weights(layer, WEIGHTS)

    (tmp_path / "shard.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"no shard.safetensors; found a_stray"):
        load(tmp_path)


def test_layer_of_a_multimodal_model_with_draft_layers(tmp_path):
    arrays = {f"language_model.{name}": value for name, value in WEIGHTS.items()}
    arrays |= {name.replace("model.", "model.mtp."): value for name, value in ZEROS.items()}
    assert_weights(
        load(write_folder(tmp_path, {"model_type": "kimi_k25", "text_config": CONFIG}, model=arrays)), WEIGHTS
    )


BLOCKS = np.array([[0.5], [0.25], [2]], np.float32)
BY_ROW = BLOCKS.repeat(128, axis=0)[:288]


@pytest.mark.parametrize(
    ("suffix", "scales", "factors", "block"),
    [
        ("weight_scale_inv", BLOCKS, BY_ROW, None),
        ("weight_scale_inv", BLOCKS.astype(jnp.float8_e8m0fnu), BY_ROW, None),
        ("weight_scale_inv", np.array([[126], [125], [128]], np.uint8), BY_ROW, None),
        ("weight_scale_inv", BLOCKS, BLOCKS.repeat(96, axis=0), [96, 24]),
        ("weight_scale_inv", np.array(0.5, jnp.bfloat16), 0.5, None),
        ("weight_scale", np.array([0.3], np.float32), np.float32(0.3), None),
        ("weight_scale", BY_ROW, BY_ROW, None),
        ("scale", BLOCKS, BY_ROW, None),
    ],
)
def test_fp8_weights(tmp_path, suffix, scales, factors, block):
    codes = WEIGHTS[f"{DOWN}.weight"].astype(E4M3)
    second = {f"{DOWN}.weight": codes, f"{DOWN}.{suffix}": scales, f"{DOWN}.activation_scale": np.ones(1)}
    first = {name: value for name, value in WEIGHTS.items() if name not in second}
    config = CONFIG | {"quantization_config": {"weight_block_size": block}}
    layer = load(write_folder(tmp_path, config, first=first, second=second))
    assert_weights(layer, first | {f"{DOWN}.weight": codes.astype(np.float32) * factors})


CODES = {"o_proj.weight": np.zeros((24, 16), E4M3)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"o_proj.weight": None}, "self_attn.o_proj.weight is missing"),
        ({"kv_b_proj.weight": np.zeros((256, 48))}, r"has shape \(256, 48\), expected \(48, 256\)"),
        ({"o_proj.bias": np.zeros(24)}, "o_proj.bias has no place"),
        ({"sinks": np.zeros(2)}, "sinks has no place"),
        ({"o_proj.weight_scale_inv": np.ones((1, 1))}, "weight_scale_inv has no place"),
        ({"o_proj.weight": np.zeros((24, 16), np.int8)}, "has dtype int8"),
        (CODES, "o_proj.weight_scale_inv is missing"),
        (CODES | {"o_proj.weight_scale_inv": np.ones((2, 1))}, r"has shape \(2, 1\), expected \(1, 1\)"),
        (CODES | {"o_proj.weight_scale_inv": np.ones((1, 1), np.int32)}, "has dtype int32"),
        (
            CODES | dict.fromkeys(["o_proj.weight_scale_inv", "o_proj.scale"], np.ones(1)),
            "o_proj.scale has no",
        ),
    ],
)
def test_wrong_weights_are_named_and_change_nothing(tmp_path, changes, message):
    layer = load(write_folder(tmp_path, model=WEIGHTS))
    arrays = ZEROS | {f"{PREFIX}.{name}": value for name, value in changes.items()}
    with pytest.raises(ValueError, match=message):
        load_hugging_face_weights(layer, {name: x for name, x in arrays.items() if x is not None}, PREFIX)
    assert_weights(layer, WEIGHTS)


def test_wrong_folders_and_names_say_what_was_found(tmp_path):
    def refused(error, message, function, *arguments):
        with pytest.raises(error, match=message) as raised:
            function(*arguments)
        assert len(str(raised.value).replace(str(tmp_path), "")) < 200

    refused(FileNotFoundError, "There is no folder", load, tmp_path / "deepseek-ai/DeepSeek-V3")
    (tmp_path / "pytorch_model.bin").touch()
    refused(FileNotFoundError, "no safetensors files; found pytorch_model.bin", load, tmp_path)
    save_file(WEIGHTS, file := tmp_path / "model.safetensors")
    refused(FileNotFoundError, "no config.json; found model.safetensors", load, tmp_path)
    layer = load(write_folder(tmp_path))
    refused(ValueError, rf"no layer 0 .* found layers 1 \({PREFIX}\)", load, tmp_path, 0)
    refused(
        ValueError,
        f"not under 'layers.1'; .* under '{PREFIX}'",
        load_hugging_face_weights,
        layer,
        file,
        "layers.1",
    )
    refused(ValueError, f"not under ''; .* under '{PREFIX}'", load_hugging_face_weights, layer, file)
    save_file(WEIGHTS | {f"{DOWN}.weight": np.zeros(1, np.int32)}, file)
    refused(ValueError, "has dtype I32", load, tmp_path)
    file.write_bytes(file.read_bytes()[:-1])
    refused(ValueError, "model.safetensors is not a whole", load, tmp_path)
