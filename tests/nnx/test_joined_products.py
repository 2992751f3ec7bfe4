"""Decode at sizes where a stage's matrices share one product, and its partial sums go to the next kernel."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support.layer_cases import assert_close, normal

from jax_mla.nnx import (
    DeepseekV4Attention,
    DeepseekV4Config,
    IndexerConfig,
    MLAConfig,
    MultiHeadLatentAttention,
)

DENSE = MLAConfig(1024, heads=2, q_rank=512, kv_rank=256, nope_dim=64, rope_dim=64, value_dim=64)
CONFIGS = {
    "dense": DENSE,
    "direct": dataclasses.replace(DENSE, q_rank=None),
    "sparse": dataclasses.replace(DENSE, indexer=IndexerConfig(heads=8, topk=16)),
    "v4": DeepseekV4Config(
        1024, 2, 512, output_groups=2, output_rank=64, compress_ratio=4, indexer=IndexerConfig(8, topk=4)
    ),
}


def abstract_layer(config, **options):
    kind = MultiHeadLatentAttention if isinstance(config, MLAConfig) else DeepseekV4Attention
    return nnx.eval_shape(lambda: kind(config, rngs=nnx.Rngs(0), **options))


def filled(shapes):
    random = np.random.default_rng(0)
    return jax.tree.map(
        lambda w: jnp.asarray(random.normal(w.ndim == 1, w.shape[0] ** -0.5, w.shape), w.dtype), shapes
    )


@pytest.mark.parametrize("kind", CONFIGS)
def test_tokens_one_by_one_give_the_whole_sequences_result(implementation, kind):
    layer = filled(abstract_layer(CONFIGS[kind], implementation=implementation))
    exact = filled(abstract_layer(CONFIGS[kind], dtype=jnp.float32, implementation="xla"))
    x, table = normal(1, 24, 1024), np.array([[0]])
    cache, *tables = (
        (layer.init_cache(1, 256, 1), table, table) if kind == "v4" else (layer.init_cache(1, 32), table)
    )

    def step(cache, place):
        return layer.decode(
            jax.lax.dynamic_slice_in_dim(x, place, 1, axis=1), cache, *tables, place[None] + 1
        )[::-1]

    _, outputs = jax.lax.scan(step, cache, np.arange(x.shape[1]))
    # Rounding may sway an indexer's last choice.
    assert_close(outputs.reshape(x.shape), exact(x), 0.03, share=0.9 if layer.config.indexer else 1)


@pytest.mark.parametrize(("indexer", "most"), [(None, 8), (IndexerConfig(), 12)], ids=["dense", "sparse"])
def test_a_further_layer_adds_few_operations(hopper, indexer, most):
    layer = abstract_layer(MLAConfig(heads=16, indexer=indexer), param_dtype=jnp.bfloat16)
    cache = jax.eval_shape(lambda: layer.init_cache(256, 64, kv_format=indexer and "v32"))

    def step(layers, caches, x, table, lengths):
        for index, own in enumerate(layers):
            x, caches[index] = own.decode(x, caches[index], table, lengths)
        return x, caches

    def operations(layers):
        arrays = jnp.zeros((4, 1, 7168), jnp.bfloat16), jnp.zeros((4, 64), jnp.int32), jnp.ones(4, jnp.int32)
        text = (
            jax.jit(step, donate_argnums=1)
            .lower([layer] * layers, [cache] * layers, *arrays)
            .compile()
            .as_text()
        )
        return len(re.findall(r" (?:fusion|custom-call|copy)\(", text[text.index("\nENTRY") :]))

    assert 0 < operations(2) - operations(1) <= most
