"""The layer on meshes of CPU devices."""

import dataclasses
import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P
from support.layer_cases import (
    CONFIGS,
    DENSE,
    FIXTURES,
    LAYERS,
    LOCAL,
    PAGE_SIZE,
    PAGES,
    SPARSE,
    assert_close,
    normal,
    random_layer,
    read_fixture,
    zigzag,
)
from support.meshes import largest_transfer

from jax_mla.nnx import (
    IndexerConfig,
    MeshAxes,
    MLAConfig,
    MultiHeadLatentAttention,
    hugging_face_weights,
    load_hugging_face_weights,
)

X, D_OUT = normal(2, 2, 16, 16)
POSITIONS = np.array([np.r_[:7, :9], np.r_[:16]])
IDS = (POSITIONS == 0).cumsum(axis=1)
TABLE = np.array([[5, 0, 13, 7], [1, 14, 2, 9]])
AXES = MeshAxes(heads="model", fsdp="data", pages=("data", "sequence"), sequence="sequence")
TYPES = {"auto": (AxisType.Auto,) * 3, "explicit": (AxisType.Explicit,) * 3}
TYPES["mixed"] = (AxisType.Auto, AxisType.Auto, AxisType.Explicit)


def on_mesh(types, shape=(2, 2, 2)):
    devices = np.array(jax.devices("cpu")).reshape(shape)
    return jax.set_mesh(Mesh(devices, ("data", "sequence", "model"), axis_types=TYPES[types]))


@functools.cache
def weights_of(config):
    return jax.device_get(hugging_face_weights(random_layer(config)))


def sharded_layer(config, weights, axes=AXES):
    options = {"dtype": jnp.float32, "implementation": "xla", "mesh_axes": axes}
    layer = nnx.eval_shape(lambda: MultiHeadLatentAttention(config, **options, rngs=nnx.Rngs(0)))
    load_hugging_face_weights(layer, weights)
    return layer


@functools.partial(jax.jit, static_argnums=(5, 6))
def train(layer, x, d_out, positions, ids, permuted, dense_warm_up):
    def loss(layer, x):
        options = {
            "return_indexer_loss": bool(layer.indexer),
            "return_max_logits": True,
            "permuted": permuted,
            "dense_warm_up": dense_warm_up,
        }
        out, *indexer_loss, max_logits = layer(x, positions=positions, segment_ids=ids, **options)
        return (out * d_out).sum() + sum(part.sum() for part in indexer_loss), (
            out,
            max_logits,
            *indexer_loss,
        )

    (gradients, dx), results = jax.grad(loss, (0, 1), has_aux=True)(layer, x)
    return jax.tree.leaves(gradients), (dx, *results)


@functools.cache
def trained_on_one_device(config, dense_warm_up):
    return jax.device_get(train(random_layer(config), X, D_OUT, POSITIONS, IDS, False, dense_warm_up))


TOKENS = P("data", "sequence")


@pytest.mark.parametrize(
    ("kind", "types", "shape", "spec", "axes", "permuted"),
    [
        ("local", "explicit", (2, 2, 2), TOKENS, AXES, False),
        ("local", "mixed", (2, 2, 2), TOKENS, AXES, True),
        ("local", "auto", (2, 2, 2), TOKENS, MeshAxes(heads="model"), False),
        # More shards than heads, and so few heads on each that the queries move expanded.
        ("local", "explicit", (1, 8, 1), TOKENS, None, True),
        # The same axis divides the weights' heads and the tokens.
        ("local", "explicit", (2, 1, 4), P("data", "model"), AXES, False),
        ("sparse", "explicit", (2, 2, 2), TOKENS, AXES, False),
        ("sparse", "auto", (1, 4, 2), TOKENS, AXES, True),
        ("gathered", "explicit", (2, 2, 2), TOKENS, AXES, True),
        ("warm-up", "explicit", (2, 2, 2), TOKENS, AXES, True),
        # So many shards that the loss takes latent rows.
        ("warm-up", "auto", (1, 8, 1), TOKENS, AXES, False),
        ("warm-up", "auto", (2, 1, 4), TOKENS, MeshAxes(heads="model"), False),
    ],
)
def test_training(kind, types, shape, spec, axes, permuted):
    config = LAYERS.get(kind, SPARSE)
    order, dense_warm_up = zigzag(16, 4) if permuted else np.arange(16), kind == "warm-up"
    weights, (expected_gradients, expected) = weights_of(config), trained_on_one_device(config, dense_warm_up)
    # JAX's checker finds a leak of its own in the gradient of any all-gather inside shard_map.
    with on_mesh(types, shape), jax.check_tracer_leaks(False):
        inputs = jax.device_put([array[:, order] for array in (X, D_OUT, POSITIONS, IDS)], spec)
        gradients, results = train(sharded_layer(config, weights, axes), *inputs, permuted, dense_warm_up)
    assert types != "explicit" or results[1].sharding.is_equivalent_to(inputs[0].sharding, 3)
    for actual, wanted in zip(results, expected, strict=True):
        assert_close(actual, wanted[:, order])
    for actual, wanted in zip(gradients, expected_gradients, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-4 * np.abs(wanted).max() + 1e-5)


@pytest.mark.parametrize("dense_warm_up", [False, True])
def test_shards_of_the_heads_divide_the_indexers_kernels(built_extension, dense_warm_up):
    def total(layer, x):
        return layer(x, return_indexer_loss=True, dense_warm_up=dense_warm_up)[1].sum()

    config = MLAConfig(16, heads=4, q_rank=16, indexer=IndexerConfig(heads=3, topk=8))
    with on_mesh("explicit", (2, 1, 4)), jax.check_tracer_leaks(False):
        layer = MultiHeadLatentAttention(config, mesh_axes=AXES, rngs=nnx.Rngs(0))
        traced = jax.jit(jax.grad(total)).trace(layer, jax.device_put(X, P("data")))
        lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
    calls = [line for line in lines if "@jax_mla_index_scores" in line or "@jax_mla_score_gradients" in line]
    assert len(calls) == 2 and all("4x3x128xbf16" in call for call in calls)


@pytest.mark.parametrize(
    ("kind", "types"),
    [
        ("local", "explicit"),
        ("dense", "mixed"),
        ("sparse", "explicit"),
        ("sparse", "auto"),
    ],
)
def test_serving(kind, types):
    config = CONFIGS[kind]
    weights, expected = weights_of(config), np.asarray(random_layer(config)(X))
    with on_mesh(types):
        layer = sharded_layer(config, weights)
        cache = layer.init_cache(PAGES, PAGE_SIZE)
        prompts = jax.device_put(np.concatenate([X[0, :6], X[1, :6]]), P(("data", "sequence")))
        first, cache = layer.prefill(prompts, cache, TABLE, [6, 6], [0, 6, 12], max_keys=16)
        table, lengths = jax.device_put((TABLE, np.full(2, 10)), P("data"))
        second, cache = layer.decode(jax.device_put(X[:, 6:10], TOKENS), cache, table, lengths)
        ragged = jax.device_put(np.concatenate([X[0, 10:11], X[1, 10:13]]), P("data"))
        third, cache = layer.decode(ragged, cache, table, [11, 13], cu_seqlens_q=[0, 1, 4])
    assert_close(first, np.concatenate(expected[:, :6]))
    assert_close(second, expected[:, 6:10])
    assert_close(third, np.concatenate([expected[0, 10:11], expected[1, 10:13]]))
    assert all(array.addressable_shards[0].data.shape[0] == PAGES // 4 for array in jax.tree.leaves(cache))


@pytest.mark.parametrize("types", TYPES)
def test_weights_are_annotated_and_arrive_sharded(types):
    config, stored = read_fixture("deepseek_v32")
    options = {"config": config, "mesh_axes": MeshAxes(heads="tensor", fsdp="data")}
    with on_mesh(types), nnx.logical_axis_rules([("tensor", "model")]):
        loaded = MultiHeadLatentAttention.from_pretrained(FIXTURES / "deepseek_v32.safetensors", 1, **options)
        build = lambda: MultiHeadLatentAttention(
            loaded.config, mesh_axes=options["mesh_axes"], rngs=nnx.Rngs(0)
        )
        fresh = build()
        assert nnx.get_partition_spec(nnx.state(loaded))["k_up"]["kernel"].get_value() == P(
            "data", "model", None
        )
        exported = hugging_face_weights(loaded, "model.layers.1.self_attn")
    for layer in (loaded, fresh):
        assert layer.mesh_axes.heads == "model"
        parts = [module.kernel[...].addressable_shards[0].data.shape for module in (layer.k_up, layer.output)]
        assert parts == [(128, 1, 16), (1, 8, 12)]
    for name, value in exported.items():
        np.testing.assert_array_equal(value, stored[name])


def test_a_sharded_sequence_moves_latents_and_not_keys():
    config = dataclasses.replace(DENSE, heads=16, nope_dim=32)
    weights = weights_of(config)
    with on_mesh("explicit", (1, 8, 1)):
        layer, x = sharded_layer(config, weights, None), jax.device_put(normal(1, 64, 16), TOKENS)
        compiled = jax.jit(lambda layer, x: layer(x)).lower(layer, x).compile()
    assert 0 < largest_transfer(compiled) <= 64 * max(config.q_rank, config.kv_rank + config.rope_dim)


def test_explicit_inputs_need_no_current_mesh():
    layer = random_layer(DENSE)
    mesh = jax.make_mesh((2, 4), ("data", "sequence"), devices=jax.devices("cpu"))
    x = jax.device_put(X, jax.NamedSharding(mesh, TOKENS))
    assert_close(layer.decode(x, layer.init_cache(PAGES, PAGE_SIZE), TABLE, [16, 16])[0], layer(x))


def test_inside_the_callers_shard_map():
    layer = random_layer(LOCAL)
    expected = np.asarray(layer(X))
    with on_mesh("explicit"):
        layer, x = jax.device_put((jax.device_get(layer), X), (P(), P("data")))
        assert_close(
            jax.jit(jax.shard_map(lambda layer, x: layer(x), out_specs=P("data")))(layer, x), expected
        )


MEMORY_OF_A_GRADIENT = """
import jax, jax.numpy as jnp
from flax import nnx
from jax.sharding import AxisType, PartitionSpec as P
from jax_mla.nnx import MeshAxes, MLAConfig, MultiHeadLatentAttention

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 64)
for devices, length, kind in ((8, 2**17, AxisType.Auto), (64, 2**20, AxisType.Explicit)):
    with jax.set_mesh(jax.make_mesh((devices,), ("sequence",), (kind,), devices=jax.devices()[:devices])):
        options = {"param_dtype": jnp.bfloat16, "mesh_axes": MeshAxes(sequence="sequence")}
        layer = nnx.eval_shape(lambda: MultiHeadLatentAttention(MLAConfig(), **options, rngs=nnx.Rngs(0)))
        x = jax.ShapeDtypeStruct((1, length, 7168), jnp.bfloat16, sharding=P(None, "sequence"))
        gradient = jax.grad(lambda layer, x: jnp.square(layer(x)).sum(), (0, 1))
        # Folding the portable path's tile lists would take most of the time.
        compiled = jax.jit(gradient).lower(layer, x).compile({"xla_disable_hlo_passes": "constant_folding"})
        m = compiled.memory_analysis()
        print((m.temp_size_in_bytes + m.argument_size_in_bytes + m.output_size_in_bytes) / 2**30)
"""


def test_memory_falls_as_devices_are_added():
    printed = subprocess.run([sys.executable, "-c", MEMORY_OF_A_GRADIENT], capture_output=True, text=True)
    assert printed.returncode == 0, printed.stderr
    gibibytes = list(map(float, printed.stdout.split()))
    assert len(gibibytes) == 2
    # On a CPU, jaxlib 0.10 holds these bf16 arrays in f32. Gathering all keys would take 45 GiB in bf16.
    widening = 2 if jax.__version_info__ < (0, 11) else 1
    assert max(gibibytes) < 10 * widening, gibibytes
