"""Layers for the tests: those of the fixtures, and tiny random ones with a reference in NumPy."""

import dataclasses
import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from safetensors import safe_open

from jax_mla.nnx import IndexerConfig, MLAConfig, MultiHeadLatentAttention, hugging_face_weights
from support import oracle

FIXTURES = Path(__file__).parents[1] / "nnx" / "fixtures"

DENSE = MLAConfig(16, heads=4, q_rank=12, kv_rank=8, nope_dim=4, rope_dim=4, value_dim=6, bias=True)
SPARSE = dataclasses.replace(DENSE, indexer=IndexerConfig(heads=16, dim=8, topk=5))
GATHERED = dataclasses.replace(SPARSE, nope_dim=256)
"""Its heads are so wide that even short sequences gather their keys, where `SPARSE` takes a mask."""
LOCAL = dataclasses.replace(DENSE, window=5, sinks=True)
CONFIGS = {"dense": DENSE, "sparse": SPARSE, "local": LOCAL}
LAYERS = CONFIGS | {"gathered": GATHERED}
PAGE_SIZE, PAGES = 4, 16


def read_fixture(name):
    """Its config and its arrays, as written by tests/nnx/make_fixtures.py."""
    with safe_open(FIXTURES / f"{name}.safetensors", "numpy") as file:
        arrays = {key: file.get_tensor(key) for key in file.offset_keys()}
        return json.loads((file.metadata() or {}).get("config", "{}")), arrays


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@functools.cache
def _random_layer(config, dtype):
    shapes = nnx.eval_shape(
        lambda: MultiHeadLatentAttention(config, dtype=dtype, implementation="xla", rngs=nnx.Rngs(0))
    )
    random = np.random.default_rng(0)
    return jax.tree.map(lambda weight: jnp.asarray(random.normal(0, 0.4, weight.shape), jnp.float32), shapes)


def random_layer(config, dtype=jnp.float32):
    return nnx.clone(_random_layer(config, dtype))


def assert_close(actual, expected, limit=1e-4, share=1):
    """Each row's error, relative to the mean row. Only that `share` of the rows counts."""
    actual, expected = (np.atleast_2d(oracle.f64(array)) for array in (actual, expected))
    assert actual.shape == expected.shape
    errors = np.linalg.norm(actual - expected, axis=-1)
    assert np.quantile(errors, share) <= limit * np.linalg.norm(expected, axis=-1).mean()


def reference(layer, x, positions=None, visible=None):
    """The output and largest logits of a random layer for `x [len, hidden_size]`, causal by default."""
    config, x, index = layer.config, oracle.f64(x), np.arange(len(x))
    weights = {name: oracle.f64(value) for name, value in hugging_face_weights(layer).items()}
    if visible is None:
        distance = index[:, None] - index
        visible = (distance >= 0) & (distance < (config.window or len(x)))

    def linear(name, inputs):
        return inputs @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(name, inputs):
        return weights[f"{name}.weight"] * inputs / np.sqrt((inputs**2).mean(-1, keepdims=True) + 1e-6)

    def rotated(pairs):
        frequencies = config.rope_theta ** (-np.arange(0, config.rope_dim, 2) / config.rope_dim)
        angles = np.outer(index if positions is None else positions, frequencies)[:, None]
        return (pairs[..., ::2] + 1j * pairs[..., 1::2]) * np.exp(1j * angles)

    def by_head(rows):
        return np.split(rows.reshape(len(x), config.heads, -1), [config.nope_dim], axis=-1)

    q_nope, q_rope = by_head(linear("q_b_proj", norm("q_a_layernorm", linear("q_a_proj", x))))
    latent, k_rope = np.split(linear("kv_a_proj_with_mqa", x), [config.kv_rank], axis=-1)
    k_nope, v = by_head(linear("kv_b_proj", norm("kv_a_layernorm", latent)))
    logits = np.einsum("qhd,khd->qhk", q_nope, k_nope)
    logits += np.einsum("qhd,kd->qhk", rotated(q_rope), rotated(k_rope[:, None])[:, 0].conj()).real
    logits = np.where(visible[:, None], logits / np.sqrt(config.nope_dim + config.rope_dim), -np.inf)
    total = np.exp(logits).sum(-1) + np.exp(weights.get("sinks", -np.inf))
    out = np.einsum("qhk,khd->qhd", np.exp(logits) / total[..., None], v)
    return linear("o_proj", out.reshape(len(x), -1)), logits.max(-1)


def serve(method, layer, x, cache, table, lengths, boundaries, max_keys=24, **options):
    """One ragged step, by `"prefill"` or by `"decode"`."""
    if method == "prefill":
        return layer.prefill(x, cache, table, lengths, boundaries, max_keys=max_keys, **options)
    return layer.decode(x, cache, table, lengths, cu_seqlens_q=boundaries, **options)


def in_chunks(method, layer, x, cache, table, chunks, **options):
    """Serves `x [batch, len, hidden_size]`. `chunks` has each step's count of new tokens by request."""
    out, lengths, room = np.zeros(x.shape), np.zeros(len(x), int), max(map(sum, chunks)) + 1
    for counts in chunks:
        rows = (
            np.repeat(np.arange(len(x)), counts),
            np.concatenate([n + np.arange(c) for n, c in zip(lengths, counts, strict=True)]),
        )
        lengths = lengths + counts
        new = np.pad(x[rows], [(0, room - sum(counts)), (0, 0)], constant_values=np.nan)
        result, cache = serve(method, layer, new, cache, table, lengths, np.cumsum([0, *counts]), **options)
        out[rows] = oracle.f64(result)[: sum(counts)]
    return out, cache


def zigzag(length, shards):
    """The load-balanced order: each shard has one early and one late part of the sequence."""
    parts = np.arange(length).reshape(2 * shards, -1)
    return np.stack([parts[:shards], parts[::-1][:shards]], axis=1).ravel()
