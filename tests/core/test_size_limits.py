"""Sizes that the kernels cannot index are refused however they come about, and memory stays bounded."""

import re

import jax
import jax.numpy as jnp
import pytest

import jax_mla


def bf16(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def int32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def decode(q, cache, table, lengths, **options):
    return jax_mla.flash_mla_with_kvcache(q, cache, table, lengths, 512, **options)


def index(q, k, weights, **options):
    return jax_mla.lightning_indexer(q, k, weights, 8, **options)


MAPPED = {
    "queries": (decode, bf16(2**24, 1, 64, 576), bf16(1, 64, 1, 576), int32(2**24, 1), int32(2**24)),
    "slots": (decode, bf16(1, 1, 1, 576), bf16(2**24, 64, 1, 576), int32(1, 1), int32(1)),
    "prefill": (jax_mla.mla_attention, *[bf16(1, 2**24, 64, 128)] * 3),
    "sparse": (jax_mla.indexer_scores, bf16(2**24, 64, 128), bf16(9, 128), bf16(2**24, 64), int32(2**24, 1)),
    "top-k": (lambda scores: jax_mla.top_k_indices(scores, 1), bf16(2**27, 2)),
    "indexer": (index, bf16(1, 2**24, 64, 128), bf16(9, 128), bf16(1, 2**24, 64)),
}


@pytest.mark.parametrize("name", MAPPED)
def test_a_mapped_axis_counts(built_extension, name):
    function, *arrays = MAPPED[name]
    jax.eval_shape(function, *arrays)
    with pytest.raises(ValueError, match="the limit is"):
        jax.eval_shape(jax.vmap(function), *(jax.ShapeDtypeStruct((2, *x.shape), x.dtype) for x in arrays))


def test_a_prefix_never_doubles_the_queries_past_the_limit(built_extension):
    arrays = bf16(2**26, 1, 16, 576), bf16(1, 64, 1, 576), int32(2**26, 1), int32(2**26)
    traced = jax.jit(lambda *x: decode(*x, shared_prefix_len=3)).trace(*arrays)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert set(re.findall(r'mode = "(\w+)"', text)) == {"dense"}


@pytest.mark.parametrize(
    ("table", "tokens", "message"), [(int32(1, 1), 2**31, "num_tokens"), (int32(1, 2**25), 1, "max_pages")]
)
def test_gather_cache(table, tokens, message):
    with pytest.raises(ValueError, match=f"{message}.*the limit is"):
        jax.eval_shape(lambda *x: jax_mla.gather_cache(*x, tokens), bf16(1, 64, 1, 576), table, int32(2))


@pytest.mark.parametrize("leading", [(1, 20480), (20480, 1), (160, 128)], ids=str)
def test_portable_decode_holds_only_a_block_of_its_queries(leading):
    """In f32, since XLA widens whole 16-bit arrays on a CPU. The result alone is 5 GiB."""
    q, cache = (
        jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((*leading, 128, 576), (512, 64, 1, 576))
    )
    step = jax.jit(lambda *x: decode(*x, causal=True, implementation="xla"))
    compiled = step.lower(q, cache, int32(leading[0], 512), int32(leading[0])).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**30
