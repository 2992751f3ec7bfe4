"""DeepSeek V4's layers against `transformers`, whose results make_deepseek_v4_fixtures.py stores."""

import dataclasses
import functools
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P
from safetensors.numpy import save_file
from support.meshes import largest_transfer, make_mesh, place

from jax_mla.nnx import (
    DeepseekV4Attention,
    DeepseekV4Config,
    IndexerConfig,
    MeshAxes,
    Yarn,
    hugging_face_weights,
)
from jax_mla.nnx._checkpoint import Checkpoint
from jax_mla.nnx._v4 import key_lists

FOLDER = Path(__file__).parent / "fixtures" / "deepseek_v4"
STORED = dict(np.load(FOLDER / "results.npz"))
X, FAR = STORED["x"], 100_000
SLIDING, SPARSE, HEAVY = range(3)
each_kind = pytest.mark.parametrize("kind", range(3), ids=["sliding", "sparse", "heavy"])
TABLE, RINGS = np.array([[5, 0, 3], [1, 6, 2]]), np.array([[3, 0], [1, 2]])

DECODE = jax.jit(DeepseekV4Attention.decode, donate_argnums=2)
PREFILL = jax.jit(DeepseekV4Attention.prefill)


@pytest.fixture(autouse=True)
def true_f32_products():
    with jax.default_matmul_precision("float32"):
        yield


@pytest.fixture(autouse=True, scope="module")
def quick_compiles():
    """These programs are long and their arrays tiny. On a GPU they compile as a user's would."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", before or jax.default_backend() == "cpu")
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@functools.cache
def load(kind):
    return DeepseekV4Attention.from_pretrained(FOLDER, kind, dtype=jnp.float32, implementation="xla")


def assert_close(actual, expected, limit=2e-5):
    """Each row's error, relative to that row or to the mean one, whichever is longer."""
    actual, expected = (np.atleast_2d(np.asarray(x).astype(np.float64)) for x in (actual, expected))
    errors, sizes = (np.linalg.norm(x, axis=-1) for x in (actual - expected, expected))
    assert (errors / np.maximum(sizes, max(sizes.mean(), 1e-30))).max() <= limit


def stale_cache(layer):
    return jax.tree.map(lambda x: np.full(x.shape, np.nan, x.dtype), layer.init_cache(8, 16, 4))


def with_gradients(layer, x, d_out, **options):
    out, pull_back = jax.vjp(lambda layer, x: layer(x, **options), layer, x)
    return out, *pull_back(d_out.astype(out.dtype))


def assert_stored_gradients(results, name, limit=2e-5):
    out, gradients, dx = jax.device_get(results)
    assert_close(out, STORED[f"{name}.out"], limit)
    assert_close(dx, STORED[f"{name}.dx"], limit)
    for key, gradient in hugging_face_weights(gradients).items():
        assert_close(gradient, 0 if "indexer" in key else STORED[f"{name}.gradient.{key}"], limit)


@each_kind
@pytest.mark.parametrize("first", [0, FAR])
def test_whole_sequences_and_gradients(kind, first):
    positions = first + np.tile(np.arange(41), (2, 1))
    results = jax.jit(with_gradients)(load(kind), X, STORED["d_out"], positions=positions)
    assert_stored_gradients(results, f"{kind}.from_{first}", 2e-3 if first else 2e-5)


@each_kind
def test_step_by_step_decode_with_rejected_drafts(kind):
    layer = load(kind)
    cache, outs = stale_cache(layer), []
    for token in range(41):
        if token % 3 == 1:
            for draft in range(min(5, 41 - token)):
                _, cache = DECODE(
                    layer, X[:, :1] * np.nan, cache, TABLE, RINGS, np.full(2, token + 1 + draft)
                )
        out, cache = DECODE(layer, X[:, [token]], cache, TABLE, RINGS, np.full(2, token + 1))
        outs.append(out)
    assert_close(np.concatenate(outs, axis=1), STORED[f"{kind}.from_0.out"])


def in_chunks(layer, x, cache, table, rings, chunks, tokens=44):
    out, lengths = np.zeros_like(x), np.zeros(len(x), int)
    for counts in chunks:
        request = np.repeat(np.arange(len(x)), counts)
        rows = request, np.concatenate([n + np.arange(c) for n, c in zip(lengths, counts, strict=True)])
        lengths = lengths + counts
        new = np.pad(x[rows], [(0, tokens - sum(counts)), (0, 0)], constant_values=np.nan)
        result, cache = PREFILL(layer, new, cache, table, rings, lengths, np.cumsum([0, *counts]))
        out[rows], padding = np.split(np.asarray(result).astype(out.dtype), [sum(counts)])
        assert not padding.any()
    return out, cache


@each_kind
def test_chunks_start_and_end_anywhere(kind):
    layer, random = load(kind), np.random.default_rng(0)
    plans = [[[41, 0], [0, 38], [0, 3]], [[3, 1], [36, 1], [2, 39]]]  # Longer than the ring of 32.
    for _ in range(20):
        cuts = np.sort(random.integers(0, 42, (7, 2)), axis=0)
        plan = np.diff(cuts, axis=0, prepend=0, append=41)
        plans += [plan] * int(plan.sum(axis=1).max() <= 44)
    for plan in plans:
        out, _ = in_chunks(layer, X, stale_cache(layer), TABLE, RINGS, plan)
        assert_close(out, STORED[f"{kind}.from_0.out"])


def test_window_table_may_be_a_block_table_whose_old_pages_are_freed():
    layer = load(SPARSE)
    _, cache = in_chunks(layer, X, layer.init_cache(8, 16, 8), TABLE, TABLE, [[39, 0], [0, 39]])
    x, freed = np.pad(X[:, 39:].reshape(4, 16), [(0, 40), (0, 0)]), np.where([True, True, False], -1, TABLE)
    out, _ = PREFILL(layer, x, cache, TABLE, freed, np.full(2, 41), np.array([0, 2, 4]))
    assert_close(np.asarray(out)[:4].reshape(2, 2, 16), STORED[f"{SPARSE}.from_0.out"][:, 39:])


@each_kind
def test_decode_after_a_prompt_of_100000_tokens(kind):
    layer, prompt = load(kind), np.random.RandomState(0).randn(1, FAR + 3, 16).astype(np.float32)
    tables = np.arange(392)[None, ::-1], np.array([[0]])
    # Without the prompt's outputs, XLA drops its attention.
    write = jax.jit(lambda layer, x: layer.decode(x, layer.init_cache(392, 256, 1), *tables, [FAR + 3])[1])
    cache, outs = write(layer, prompt), []
    for token in range(41):
        out, cache = DECODE(layer, X[:1, [token]], cache, *tables, np.array([FAR + 4 + token]))
        outs.append(out)
    assert_close(np.concatenate(outs, axis=1), STORED[f"{kind}.after_prompt"], 2e-3)


@pytest.mark.parametrize("kind", [SPARSE, HEAVY])
def test_packed_documents_stay_apart(kind):
    def pack(rows, filler):
        return np.concatenate([np.full((3, 16), filler), rows[0], np.full((18, 16), filler), rows[1]])[None]

    ids = np.repeat([[0, 4, 0, 4]], [3, 41, 18, 41], axis=1)
    x, d_out = pack(X, np.nan).astype(np.float32), pack(STORED["d_out"], 1).astype(np.float32)
    out, _, dx = jax.device_get(jax.jit(with_gradients)(load(kind), x, d_out, segment_ids=ids))
    assert_close(out[ids == 4].reshape(X.shape), STORED[f"{kind}.from_0.out"])
    assert_close(dx[ids == 4].reshape(X.shape), STORED[f"{kind}.from_0.dx"])


WRONG_REQUESTS = {
    "negative length": {"length": -5},
    "least length": {"length": -(2**31)},
    "fewer tokens than new ones": {"length": 3},
    "beyond the table": {"length": 49},
    "length past 32 bits": {"length": 2**32 + 24},
    "missing page": {"table": [-1, 0, 3]},
    "page past the pool": {"table": [8, 0, 3]},
    "missing ring page": {"ring": [3, -1]},
    "ring page past the pool": {"ring": [4, 0]},
    "boundary before the start": {"start": -2},
}


@pytest.mark.parametrize("kind", [SPARSE, HEAVY])
def test_a_wrong_request_gets_nan_and_writes_nothing(kind):
    layer = load(kind)
    _, cache = in_chunks(layer, X, stale_cache(layer), TABLE, RINGS, [[20, 20]])
    x = np.concatenate([X[0, 20:24], X[1, 20:], np.zeros((19, 16), np.float32)])
    _, alone = layer.prefill(x, cache, TABLE, RINGS, np.array([20, 41]), np.array([4, 4, 25]))
    for name, wrong in WRONG_REQUESTS.items():
        own = {"length": 24, "table": TABLE[0], "ring": RINGS[0], "start": 0} | wrong
        out, after = jax.device_get(
            layer.prefill(
                x,
                cache,
                np.array([own["table"], TABLE[1]]),
                np.array([own["ring"], RINGS[1]]),
                np.array([own["length"], 41]),
                np.array([own["start"], 4, 25]),
            )
        )
        assert np.isnan(out[:4]).all(), name
        assert_close(out[4:25], STORED[f"{kind}.from_0.out"][1, 20:])
        jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5, err_msg=name), after, alone)


def test_nothing_to_attend():
    layer = load(SPARSE)
    cache, none = stale_cache(layer), np.zeros(3, int)
    out, _ = layer.prefill(X[0], cache, TABLE[:, :0], RINGS, none[:2], none)
    np.testing.assert_array_equal(out, np.zeros_like(X[0]))
    assert layer.decode(X[:0], cache, TABLE[:0], RINGS[:0], none[:0])[0].shape == (0, 41, 16)
    assert layer(X[:, :0]).shape == (2, 0, 16)
    assert_close(layer(X[:, :3]), STORED[f"{SPARSE}.from_0.out"][:, :3])


def test_indexer_learns_from_its_loss_alone():
    layer = load(SPARSE)
    step = jax.jit(jax.value_and_grad(lambda layer: layer(X, return_indexer_loss=True)[1].mean()))
    first_loss, gradients = step(layer)
    for key, gradient in hugging_face_weights(gradients).items():
        assert np.any(gradient) == ("indexer" in key)
    for _ in range(20):
        loss, gradients = jax.device_get(step(layer))
        layer = jax.tree.map(lambda weight, gradient: np.asarray(weight) - gradient / 2, layer, gradients)
    assert 0 < loss < 0.6 * first_loss


def test_warm_up_is_like_choosing_every_entry(implementation):
    """Both stages see the same entries if `topk` has room for all, and neither depends on it otherwise."""
    x = np.random.default_rng(0).normal(size=(1, 70, 32)).astype(np.float32)

    def results(topk, **options):
        indexer = IndexerConfig(heads=2, dim=128, topk=topk)
        config = DeepseekV4Config(
            32, heads=4, q_rank=16, output_groups=2, output_rank=16, compress_ratio=4, indexer=indexer
        )

        def total(layer):
            ids = (np.arange(70) > 20)[None].astype(int)
            out, loss = layer(x, segment_ids=ids, return_indexer_loss=True, deterministic=True, **options)
            return out.astype(jnp.float32).var() + loss.mean(), (out, loss)

        step = jax.jit(jax.grad(total, has_aux=True))
        first, second = (step(random_layer(config, jnp.bfloat16, implementation)) for _ in range(2))
        jax.tree.map(np.testing.assert_array_equal, first, second)
        return jax.tree.leaves(jax.device_get(first))

    for actual, wanted in zip(results(3, dense_warm_up=True), results(32), strict=True):
        assert_close(actual.ravel(), wanted.ravel(), 0.02)


@pytest.mark.filterwarnings("ignore:jax_mla is using its slower")
def test_long_lists_are_made_in_blocks(monkeypatch):
    monkeypatch.setattr(key_lists, "MOST_LISTED", 30)
    layer = nnx.clone(load(HEAVY))
    layer.implementation = None  # Another static value, so that no earlier trace is reused.
    with jax.default_device(jax.devices("cpu")[0]):
        layer = jax.device_get(layer)
        assert_stored_gradients(jax.jit(with_gradients)(layer, X, STORED["d_out"]), f"{HEAVY}.from_0")
        out, _ = layer.decode(X, stale_cache(layer), TABLE, RINGS, [41, 41])
    assert_close(out, STORED[f"{HEAVY}.from_0.out"])


def test_memory_is_linear_in_length():
    tokens = 2**20
    x = jax.ShapeDtypeStruct((1, tokens, 16), jnp.float32)
    compiled = jax.jit(with_gradients).lower(load(HEAVY), x, x).compile()
    # One list of all entries would take 256 KiB for each token.
    assert compiled.memory_analysis().temp_size_in_bytes < 8192 * tokens


ON_MESHES = {
    "auto": (HEAVY, MeshAxes(pages="model", sequence="model"), P("data", "model")),
    "explicit": (SPARSE, MeshAxes(heads="data", fsdp="model", pages="model"), P(None, "model")),
}


@pytest.mark.parametrize("mesh_kind", ON_MESHES)
def test_batch_heads_sequence_and_pages_sharded(mesh_kind):
    mesh, (kind, axes, tokens) = make_mesh(mesh_kind), ON_MESHES[mesh_kind]
    # A document of 3 comes first. Groups then straddle the shards of 11, and heavy ones span three.
    padded = [np.pad(x, [(0, 0), (3, 0), (0, 0)]) for x in (X, STORED["d_out"])]
    ids = np.tile(np.arange(44) < 3, (2, 1)).astype(int)
    # JAX's checker finds a leak of its own in the gradient of any all-gather inside shard_map.
    with jax.set_mesh(mesh), jax.check_tracer_leaks(False):
        layer = DeepseekV4Attention.from_pretrained(
            FOLDER, kind, dtype=jnp.float32, implementation="xla", mesh_axes=axes
        )
        share = layer.q_up.kernel[...].addressable_shards[0].data.shape
        assert share == ((2, 2, 16) if axes.heads else (8, 4, 16))
        x, d_out, ids = place(mesh, [*padded, ids], [tokens] * 3)
        out, gradients, dx = jax.jit(with_gradients)(layer, x, d_out, segment_ids=ids)
        assert jax.typeof(out).sharding == jax.typeof(x).sharding
        if layer.indexer:
            _, loss = layer(x, segment_ids=ids, return_indexer_loss=True)

        x, *requests = place(mesh, [X, TABLE, RINGS, np.full(2, 41)], [P("data")] * 4)
        cache = layer.init_cache(4096, 16, 1024)
        compiled = DECODE.lower(layer, x, cache, *requests).compile()
        served, cache = compiled(layer, x, cache, *requests)
    assert largest_transfer(compiled) < cache.entries.size // 4
    assert all(len(array.addressable_shards[0].data) == len(array) // 4 for array in jax.tree.leaves(cache))
    assert_close(served, STORED[f"{kind}.from_0.out"])
    assert_stored_gradients((np.asarray(out)[:, 3:], gradients, np.asarray(dx)[:, 3:]), f"{kind}.from_0")
    if layer.indexer:
        np.testing.assert_allclose(
            np.asarray(loss)[:, 3:], load(kind)(X, return_indexer_loss=True)[1], atol=1e-5
        )


def random_layer(config, dtype, implementation):
    random = np.random.default_rng(1)

    def draw(weight):
        if weight.ndim == 1:
            return (1 + random.normal(size=weight.shape) / 4).astype(np.float32)
        return (random.normal(size=weight.shape) * len(weight) ** -0.5).astype(np.float32)

    make = functools.partial(DeepseekV4Attention, config, dtype=dtype, implementation=implementation)
    return jax.tree.map(draw, nnx.eval_shape(lambda: make(rngs=nnx.Rngs(0))))


@pytest.mark.parametrize("ratio", [4, 128])
def test_real_dims_in_bf16_and_a_v4_cache(implementation, ratio):
    """Against the portable path in f32. The indexer keeps every entry, so rounding cannot sway it."""
    if implementation == "xla" and ratio == 128:
        pytest.skip("the sparse layer covers the portable path's dtypes and formats")
    indexer = IndexerConfig(heads=2, dim=128, topk=512) if ratio == 4 else None
    config = DeepseekV4Config(
        32, heads=4, q_rank=16, output_groups=2, output_rank=16, compress_ratio=ratio, indexer=indexer
    )
    layer, exact = (
        random_layer(config, jnp.bfloat16, implementation),
        random_layer(config, jnp.float32, "xla"),
    )
    x, d_out = np.random.default_rng(0).normal(size=(2, 2, 140, 32)).astype(np.float32)
    results, expected = (jax.jit(with_gradients)(own, x, d_out) for own in (layer, exact))
    for actual, wanted in zip(*map(jax.tree.leaves, jax.device_get((results, expected))), strict=True):
        assert_close(actual.ravel(), wanted.ravel(), 0.03)

    tables = np.array([[2, 0], [1, 3]]), np.array([[1, 2], [3, 0]])
    cache = layer.init_cache(4, 128, 4, kv_format="v4")
    out, cache = in_chunks(layer, x, cache, *tables, [[127, 5], [12, 120], [0, 14]], tokens=136)
    out[:, 139:], _ = DECODE(layer, x[:, 139:], cache, *tables, np.full(2, 140))
    assert_close(out, expected[0], 0.1)


def test_transformers_own_names_and_fp8_weights_under_deepseeks(tmp_path):
    expected = jax.device_get(hugging_face_weights(load(SPARSE)))
    shutil.copy(FOLDER / "config.json", tmp_path)

    def assert_loads(tensors):
        save_file(
            {name: np.ascontiguousarray(x) for name, x in tensors.items()}, tmp_path / "model.safetensors"
        )
        loaded = DeepseekV4Attention.from_pretrained(tmp_path, SPARSE, dtype=jnp.float32)
        jax.tree.map(np.testing.assert_array_equal, hugging_face_weights(loaded), expected)

    assert_loads({f"model.layers.1.self_attn.{name}": x for name, x in expected.items()})

    original = {name.removeprefix("model."): x for name, x in Checkpoint(FOLDER).items()}
    original["layers.1.attn.kv_norm.weight"] = original.pop("layers.1.attn.norm.weight")
    codes = (4 * expected["o_a_proj.weight"]).astype(jnp.float8_e4m3fn)
    expected["o_a_proj.weight"] = codes.astype(np.float32) / 4
    quarter = np.array([[125]], np.uint8)
    assert_loads(original | {"layers.1.attn.wo_a.weight": codes, "layers.1.attn.wo_a.scale": quarter})


def test_config_in_deepseeks_layout():
    yarn = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536}
    given = {"compress_ratios": [0, 4, 128], "qk_rope_head_dim": 64, "rope_scaling": yarn, "index_topk": 1024}
    sliding, sparse, heavy = (DeepseekV4Config.from_hugging_face(given, layer) for layer in range(3))
    assert sliding == DeepseekV4Config()
    assert heavy == DeepseekV4Config(
        compress_ratio=128, rope_theta=160000, yarn=Yarn(16, 65536, attention_factor=1)
    )
    assert sparse == dataclasses.replace(heavy, compress_ratio=4, indexer=IndexerConfig(topk=1024))
    ratios = [DeepseekV4Config.from_hugging_face({}, layer).compress_ratio for layer in range(5)]
    assert ratios == [128, 128, 128, 4, 128]


def test_mistakes_are_named():
    layer, config = load(HEAVY), json.loads((FOLDER / "config.json").read_text())
    cache = layer.init_cache(8, 16, 4)
    mistakes = {
        "no layer 3": lambda: DeepseekV4Attention.from_pretrained(FOLDER, 3),
        "from 0 to 2": lambda: DeepseekV4Config.from_hugging_face(config, -1),
        "is 'deepseek_v3'": lambda: DeepseekV4Config.from_hugging_face({"model_type": "deepseek_v3"}, 0),
        "to divide 4 heads": lambda: DeepseekV4Config(heads=4),
        "multiple of the compress_ratio, 16": lambda: layer.init_cache(8, 24, 4),
        "at least 1, to hold 16 tokens": lambda: layer.decode(X, cache, TABLE, RINGS[:, :0], [41, 41]),
        "another kind of layer": lambda: load(SPARSE).decode(X, cache, TABLE, RINGS, [41, 41]),
        "has no indexer": lambda: layer(X, return_indexer_loss=True),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(ValueError, match=message):
            mistake()
