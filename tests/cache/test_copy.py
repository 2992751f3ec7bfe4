"""Copying rows within a cache."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from support.decode_cases import assert_same_bits
from support.format_oracle import ALL_DIMS, BF16, E4M3, quantise, sample_values
from support.meshes import MESH_KINDS, largest_transfer, make_mesh, place

import jax_mla

# A swap, a chain, a fan-out, a row onto itself, and then pairs that are dropped.
SOURCES = np.array([0, 23, 4, 5, 9, 9, 13, -1, 24, 2, 3, 2**40])
TARGETS = np.array([23, 0, 5, 6, 17, 18, 13, 1, 7, -1, 24, 8])


def copied(rows):
    flat = rows.reshape(24, *rows.shape[2:])
    result = flat.copy()
    result[TARGETS[:7]] = flat[SOURCES[:7]]
    return result.reshape(rows.shape)


def before_and_after(kv_format):
    values = sample_values((8, 3, 1, ALL_DIMS[kv_format]))
    return quantise(values, kv_format)[0], quantise(copied(values), kv_format)[0]


@pytest.mark.parametrize("kv_format", ALL_DIMS)
def test_every_format(kv_format):
    cache, expected = before_and_after(kv_format)
    result = jax_mla.copy_cache_rows(cache, SOURCES, TARGETS, kv_format=kv_format)
    assert result.dtype == cache.dtype
    assert_same_bits([result], [expected])


@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32, E4M3])
def test_any_bits_in_several_heads(dtype):
    if dtype is BF16 and jax.default_backend() == "cpu" and jax.__version_info__ < (0, 11):
        pytest.xfail("This XLA moves bf16 through f32 on a CPU, which rewrites the payload of a NaN")
    cache = np.random.default_rng(0).integers(0, 256, (8, 3, 2, 1024), np.uint8).view(dtype)
    assert_same_bits([jax_mla.copy_cache_rows(cache, SOURCES, TARGETS)], [copied(cache)])


@pytest.mark.parametrize("kv_format", ["bf16", "fp8", "v32", "v4"])
def test_in_place_when_donated(kv_format):
    cache = jax_mla.init_kv_cache(512, 64, kv_format=kv_format)
    widened = ["fp8"] if jax.__version_info__ >= (0, 11) else ["fp8", "bf16"]
    if kv_format in widened and jax.default_backend() == "cpu":
        pytest.xfail("XLA scatters this dtype through a wider one on a CPU")
    arguments = cache, jnp.arange(8), jnp.arange(8) + 4
    compiled = jax.jit(jax_mla.copy_cache_rows, donate_argnums=0).lower(*arguments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < cache.nbytes // 20
    address = cache.unsafe_buffer_pointer()
    assert compiled(*arguments).unsafe_buffer_pointer() == address


@pytest.mark.parametrize("kind", MESH_KINDS)
def test_only_the_rows_travel_between_shards_of_the_pages(kind):
    cache, expected = before_and_after("v4")
    slots = (x.clip(max=99).astype(np.int32) for x in (SOURCES, TARGETS))
    arrays = place(make_mesh(kind), (cache, *slots), (P("model"), P("data"), P()))
    compiled = jax.jit(jax_mla.copy_cache_rows).lower(*arrays).compile()
    result = compiled(*arrays)
    assert_same_bits([result], [expected])
    assert result.sharding.is_equivalent_to(arrays[0].sharding, 4)
    assert largest_transfer(compiled) == len(SOURCES) * 584


def test_vmap_and_nothing_to_copy():
    cache, expected = before_and_after("index_fp8")
    targets = np.stack([TARGETS, np.full_like(TARGETS, -1)])
    assert_same_bits(
        jax.vmap(lambda x: jax_mla.copy_cache_rows(cache, SOURCES, x))(targets), [expected, cache]
    )
    assert_same_bits([jax_mla.copy_cache_rows(cache, SOURCES[:0], TARGETS[:0])], [cache])
    assert jax_mla.copy_cache_rows(cache[:0], SOURCES, TARGETS).shape == cache[:0].shape


def test_lists_of_unequal_length_are_refused():
    with pytest.raises(ValueError, match=r"target_slots has shape \(2,\); expected \[tokens=1\]"):
        jax_mla.copy_cache_rows(jax_mla.init_kv_cache(1, 4), [0], [1, 2])
