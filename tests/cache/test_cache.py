"""Creating, addressing and writing caches."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.decode_cases import assert_same_bits, normal

import jax_mla


def test_init():
    cache = jax_mla.init_kv_cache(3, 16)
    assert (cache.shape, cache.dtype, bool(cache.any())) == ((3, 16, 1, 576), jnp.bfloat16, False)
    cache = jax_mla.init_kv_cache(2, 1, kv_format="FP16", dim=320)
    assert (cache.shape, cache.dtype) == ((2, 1, 1, 320), jnp.float16)


@given(
    slots=st.lists(
        st.integers(-30, 40) | st.sampled_from([2**32 + 3, -(2**32)]), min_size=6, max_size=6, unique=True
    )
)
def test_write_keeps_all_else_and_drops_slots_outside(slots):
    random = np.random.default_rng(0)
    cache, rows = normal(random, (4, 5, 1, 16), jnp.bfloat16), normal(random, (6, 12), jnp.bfloat16)
    expected = cache.copy()
    for slot, row in zip(slots, rows, strict=True):
        if 0 <= slot < 20:
            expected[slot // 5, slot % 5, 0, :12] = row
        else:
            row[:] = np.nan
    assert_same_bits(
        [jax_mla.concat_and_cache_mla(rows[:, :8], rows[:, 8:], cache, np.array(slots))], [expected]
    )


def test_forms_of_a_row_agree():
    rows, cache = normal(np.random.default_rng(0), (2, 12), np.float32), jax_mla.init_kv_cache(2, 2, dim=12)
    latent, rope = rows[:, :8], rows[:, 8:]
    for form in [(rows, None), (latent, rope), ((latent, rope), None), (latent[:, None], rope[:, None])]:
        written = jax_mla.concat_and_cache_mla(*form, cache, [2, 3], kv_format="bf16")
        assert_same_bits([written[1, :, 0]], [rows.astype(jnp.bfloat16)])


def test_kv_heads_can_share_the_rope_part():
    latent, rope = np.arange(6.0).reshape(1, 2, 3), np.array([[9.0]])
    written = jax_mla.concat_and_cache_mla(latent, rope, np.zeros((1, 1, 2, 4), np.float32), [0])
    assert written[0, 0].tolist() == [[0, 1, 2, 9], [3, 4, 5, 9]]


def test_write_saturates():
    cache = jax_mla.init_kv_cache(1, 1, kv_format="fp16", dim=3)
    written = jax_mla.concat_and_cache_mla(np.array([[1e6, -1e30, 1]], jnp.bfloat16), None, cache, [0])
    assert written.ravel().tolist() == [65504, -65504, 1]


def test_empty_writes():
    cache = jnp.ones((2, 2, 1, 4))
    assert (jax_mla.concat_and_cache_mla(np.zeros((0, 4)), None, cache, np.zeros(0, int)) == 1).all()
    assert jax_mla.concat_and_cache_mla(np.zeros((1, 4)), None, cache[:0], [0]).shape == (0, 2, 1, 4)


@pytest.mark.parametrize("kv_format", ["bf16", "fp16"])
def test_donated_write_is_in_place(kv_format):
    if kv_format == "bf16" and jax.default_backend() == "cpu" and jax.__version_info__ < (0, 11):
        pytest.xfail("this XLA scatters bf16 through f32 on a CPU")
    cache = jax_mla.init_kv_cache(256, 64, kv_format=kv_format)
    arguments = (jnp.ones((8, 512), cache.dtype), jnp.ones((8, 64), cache.dtype), cache, jnp.arange(8))
    write = jax.jit(jax_mla.concat_and_cache_mla, donate_argnums=2).lower(*arguments).compile()
    assert write.memory_analysis().temp_size_in_bytes < cache.nbytes // 100
    address = cache.unsafe_buffer_pointer()
    assert write(*arguments).unsafe_buffer_pointer() == address


@pytest.mark.xdist_group("gigabytes")
def test_write_five_gibibytes_into_the_cache(gpu):
    pages = 5 * 2**30 // (64 * 576 * 2)
    write = jax.jit(jax_mla.concat_and_cache_mla, donate_argnums=2)
    cache = write(jnp.ones((1, 576)), None, jax_mla.init_kv_cache(pages, 64), np.array([pages * 64 - 1]))
    assert (cache[-1, -1] == 1).all()
    assert jax.jit(lambda cache: cache.sum(dtype=jnp.float32))(cache) == 576


def test_slots():
    table = np.array([[3, 1], [0, -1]])
    slots = jax_mla.logical_to_slots(np.array([[0, 5, 8, -1], [3, 4, 2**40, -8]]), table, 4)
    assert slots.dtype == jnp.int32
    assert slots.tolist() == [[12, 5, -1, -1], [3, -1, -1, -1]]
    assert jax_mla.logical_to_slots([1, 1], table[:, :0], 4).tolist() == [-1, -1]


def test_junk_page_does_not_wrap_to_a_real_slot():
    assert jax_mla.logical_to_slots([1], [[2**26]], 64).tolist() == [-1]


def test_ragged_slots():
    table, positions = np.array([[3], [7], [1]]), np.array([[0, 1], [2, 3], [0, 3], [1, 1]])
    slots = jax_mla.logical_to_slots(positions, table, 4, cu_seqlens_q=[0, 2, 2, 3])
    assert slots.tolist() == [[12, 13], [14, 15], [4, 7], [-1, -1]]


CACHE = np.zeros((2, 2, 1, 8), jnp.bfloat16)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jax_mla.init_kv_cache(1, 0), "page_size is 0"),
        (lambda: jax_mla.init_kv_cache(1, 1, kv_format="int4"), "kv_format is 'int4'"),
        (
            lambda: jax_mla.concat_and_cache_mla(np.zeros((1, 8)), np.zeros((1, 2)), CACHE, [0]),
            "with a dim of 10",
        ),
        (
            lambda: jax_mla.concat_and_cache_mla(np.zeros((2, 8)), None, CACHE, [0]),
            "kv_c has shape.*tokens=1",
        ),
        (
            lambda: jax_mla.concat_and_cache_mla(np.zeros((1, 8)), None, CACHE, [0], kv_format="fp16"),
            "bfloat16",
        ),
        (
            lambda: jax_mla.concat_and_cache_mla(np.zeros((1, 8)), None, CACHE, [0], scale=2.0),
            "scale is given",
        ),
        (lambda: jax_mla.logical_to_slots([0, 1], [[0]], 4), "positions has shape.*batch=1"),
        (lambda: jax_mla.logical_to_slots([0], [[0]], 4, cu_seqlens_q=[0]), "cu_seqlens_q has shape"),
    ],
)
def test_wrong_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
