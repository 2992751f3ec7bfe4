"""Quantised caches: their bytes, and the functions that write and read them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from support import format_oracle, oracle
from support.decode_cases import assert_same_bits
from support.format_oracle import ALL_DIMS, BF16, DIMS, E4M3, quantise, sample_values
from support.meshes import MESH_KINDS, make_mesh, place

import jax_mla

each_format = pytest.mark.parametrize("kv_format", ALL_DIMS)


@pytest.fixture(params=["default", "cpu"])
def any_device(request):
    """The default device uses the kernels where there are any."""
    if request.param == "cpu" and jax.default_backend() == "cpu":
        pytest.skip("the default device is a CPU")
    with jax.default_device(jax.devices("cpu" if request.param == "cpu" else None)[0]):
        yield


def assert_same_values(actual, expected):
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(oracle.f64(actual), oracle.f64(expected))


@each_format
def test_stored_caches_still_open(any_device, kv_format):
    stored = np.load(format_oracle.FIXTURES / f"{kv_format}.npz")
    assert_same_values(jax_mla.dequantize_k_cache(stored["cache"], kv_format), stored["held"].view(BF16))
    if kv_format != "v41_fp4":  # This fixture's scales are rounded up, as some writers have them.
        assert_same_bits(
            [jax_mla.quantize_k_cache(stored["values"].view(BF16), kv_format)], [stored["cache"]]
        )


@each_format
@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32])
def test_quantise(any_device, kv_format, dtype):
    values = sample_values((9, 5, 1, ALL_DIMS[kv_format]), seed=1).astype(dtype)
    cache, held = quantise(values, kv_format)
    empty = jax_mla.init_kv_cache(9, 5, kv_format=kv_format.upper())
    assert (empty.shape, empty.dtype) == (cache.shape, cache.dtype)
    assert not jax_mla.dequantize_k_cache(empty, kv_format).any()
    assert_same_bits([jax_mla.quantize_k_cache(values, kv_format)], [cache])
    for dtype in (np.uint8, np.int8, E4M3):
        assert_same_values(jax_mla.dequantize_k_cache(cache.view(dtype), kv_format), held)


def test_any_f32_scale_is_rounded_once(any_device):
    cache, held = quantise(sample_values((4, 4, 1, 576)), "v32", power_of_two=False)
    assert_same_values(jax_mla.dequantize_k_cache(cache), held)


def test_fp8_scale(any_device):
    values = sample_values((2, 4, 1, 512))
    cache, held = quantise(values, "fp8", scale=0.25)
    assert_same_bits([jax_mla.quantize_k_cache(values, "fp8", scale=0.25)], [cache])
    assert_same_values(jax.jit(lambda s: jax_mla.dequantize_k_cache(cache, scale=s))(jnp.array([0.25])), held)


@each_format
def test_writers_saturate_and_show_infinities(any_device, kv_format):
    values = np.ones((1, 4, 1, ALL_DIMS[kv_format]), BF16)
    values[0, :, 0, 0] = 1e38, np.inf, -np.inf, np.nan
    empty = jax_mla.init_kv_cache(1, 4, kv_format=kv_format)
    written = jax_mla.concat_and_cache_mla(values[0], None, empty, np.arange(4), kv_format=kv_format)
    for cache in (written, jax_mla.quantize_k_cache(values, kv_format)):
        held = oracle.f64(jax_mla.dequantize_k_cache(cache, kv_format))[0, :, 0]
        assert np.isfinite(held[0]).all() and held[0, 0] >= 448
        assert np.isnan(held[1:, 0]).all()
        np.testing.assert_allclose(held[1:, 16 if kv_format == "v41_fp4" else 1 :], 1, rtol=1 / 16)


def test_an_fp8_scale_cannot_make_a_finite_value_nan(any_device):
    cache = jax_mla.quantize_k_cache(np.full((1, 1, 1, 16), 1e38, BF16), "fp8", scale=1e-3)
    assert (oracle.f64(cache) == 448).all()


@pytest.mark.parametrize("kv_format", ["v32", "v4"])
def test_a_bf16_tail_keeps_infinities(any_device, kv_format):
    values = np.ones((1, 1, 1, ALL_DIMS[kv_format]), BF16)
    values[..., -2:] = np.inf, -np.inf
    assert_same_values(jax_mla.dequantize_k_cache(jax_mla.quantize_k_cache(values, kv_format)), values)


def test_fp4_scales_round_to_nearest(any_device):
    """The largest value of a group is each positive bf16 in turn, which includes every tie."""
    values = np.zeros((0x7F80, 16), BF16)
    values[:, 3] = np.arange(0x7F80, dtype=np.uint16).view(BF16)
    values = values.reshape(-1, 4, 1, 512)
    assert_same_bits([jax_mla.quantize_k_cache(values, "v41_fp4")], [quantise(values, "v41_fp4")[0]])


@pytest.mark.parametrize("kv_format", DIMS)
@pytest.mark.parametrize("sparse", [False, True])
def test_the_largest_fp16_values_stay_finite(implementation, kv_format, sparse):
    """Each request has one key, so its output is that row."""
    dim, scale = ALL_DIMS[kv_format], 256.0 if kv_format == "fp8" else None
    values = np.ones((4, 1, 1, dim), np.float16)
    values[:, 0, 0, 0] = values[:, 0, 0, -1] = 63488, 65504, -63488, -65504
    cache = jax_mla.quantize_k_cache(values, kv_format, scale=scale)
    out, lse = jax_mla.flash_mla_with_kvcache(
        np.zeros((4, 1, 2, dim), np.float16),
        cache,
        None,
        np.ones(4, int),
        512,
        indices=np.arange(4)[:, None, None] if sparse else None,
        descale_k=scale,
        kv_format=kv_format,
        implementation=implementation,
    )
    held = oracle.f64(quantise(values, kv_format, scale or 1)[1])[..., :512].clip(-65504, 65504)
    np.testing.assert_array_equal(oracle.f64(out), np.broadcast_to(held, out.shape))
    np.testing.assert_allclose(lse, 0, atol=1e-6)


def test_an_infinity_in_a_tail_gives_an_fp16_query_nan(implementation):
    values = np.ones((2, 1, 1, 576), BF16)
    values[0, 0, 0, -1] = -np.inf
    cache, q = quantise(values, "v32")[0], np.ones((2, 1, 2, 576), np.float16)
    out, _ = jax_mla.flash_mla_with_kvcache(q, cache, None, [1, 1], 512, implementation=implementation)
    assert np.isnan(out[0]).all() and (np.asarray(out[1]) == 1).all()


@pytest.mark.memcheck
@each_format
def test_write_changes_only_its_slots(any_device, kv_format):
    dim = ALL_DIMS[kv_format]
    old, new = (sample_values((4, 3, 1, dim), seed) for seed in (1, 2))
    slots = np.array([11, -1, 0, 12, 4, 2**31 - 1, 5, -(2**31)])
    rows, expected = new.reshape(-1, dim)[:8].copy(), old.copy()
    kept = (slots >= 0) & (slots < 12)
    rows[~kept] = np.nan
    expected.reshape(-1, dim)[slots[kept]] = rows[kept]
    cache = quantise(old, kv_format)[0]
    for parts in [(rows[:, :-64], rows[:, -64:]), (rows, None)]:
        written = jax_mla.concat_and_cache_mla(*parts, cache, slots, kv_format=kv_format)
        assert_same_bits([written], [quantise(expected, kv_format)[0]])


@each_format
def test_donated_write_is_in_place(kv_format):
    cache = jax_mla.init_kv_cache(512, 64, kv_format=kv_format)
    if kv_format == "fp8" and jax.default_backend() == "cpu":
        pytest.xfail("XLA scatters FP8 through a wider type on a CPU")
    arguments = (jnp.ones((8, ALL_DIMS[kv_format]), BF16), None, cache, jnp.arange(8))
    write = jax.jit(lambda *x: jax_mla.concat_and_cache_mla(*x, kv_format=kv_format), donate_argnums=2)
    compiled = write.lower(*arguments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < cache.nbytes // 20
    address = cache.unsafe_buffer_pointer()
    assert compiled(*arguments).unsafe_buffer_pointer() == address


@pytest.mark.memcheck
@pytest.mark.parametrize("kv_format", ["bf16", *ALL_DIMS])
def test_gather(any_device, kv_format):
    values = sample_values((6, 3, 1, ALL_DIMS.get(kv_format, 576)))
    cache, held = (values, values) if kv_format == "bf16" else quantise(values, kv_format)
    table = np.array([[4, 1, 2147480000], [9, 9, 9], [0, 5, 6]])
    rows = jax_mla.gather_cache(cache, table, [0, 4, 4, 10], 12, cache_starts=[1, 0, 2], kv_format=kv_format)
    flat = held.reshape(18, -1)
    nan, zero = np.full_like(flat[:2], np.nan), np.zeros_like(flat[:2])
    assert_same_values(rows, np.concatenate([flat[[13, 14, 3, 4, 2, 15, 16, 17]], nan, zero]))


def test_gather_of_nothing_and_of_several_heads():
    cache = np.arange(16.0).reshape(2, 2, 2, 2)
    assert jax_mla.gather_cache(cache, [[1]], [0, 1], 1).tolist() == [[[8, 9], [10, 11]]]
    assert jax_mla.gather_cache(cache, np.zeros((0, 0), int), [0], 3).sum() == 0
    assert jax_mla.gather_cache(cache[:0], [[0]], [0, 0], 0).shape == (0, 2, 2)


def test_vmap(any_device):
    values = sample_values((6, 3, 1, 512)).reshape(2, 3, 3, 1, 512)
    caches = jax.vmap(lambda x: jax_mla.quantize_k_cache(x, "v4"))(values)
    assert_same_bits(caches, [quantise(member, "v4")[0] for member in values])


@pytest.mark.parametrize("kind", MESH_KINDS)
@pytest.mark.parametrize("kv_format", ["v32", "v4"])
def test_sharded_rows_and_pages(kind, kv_format):
    values = sample_values((4, 2, 1, ALL_DIMS[kv_format]))
    cache, held = quantise(values, kv_format)
    arrays = (values, values.reshape(8, -1), np.arange(8), np.zeros_like(cache))
    pages, rows, slots, empty = place(make_mesh(kind), arrays, [P("data"), P("data"), P("data"), P()])
    quantised = jax_mla.quantize_k_cache(pages, kv_format)
    assert_same_bits([quantised, jax_mla.concat_and_cache_mla(rows, None, empty, slots)], [cache, cache])
    assert_same_values(jax_mla.dequantize_k_cache(quantised), held)


def raw(row, dtype=np.uint8):
    return np.zeros((1, 1, 1, row), dtype)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jax_mla.dequantize_k_cache(raw(528)), "fits 'v32_no_rope' and 'v41'; pass kv_format"),
        (lambda: jax_mla.dequantize_k_cache(raw(288, E4M3)), "fits 'fp8' and 'v41_fp4'"),
        (lambda: jax_mla.dequantize_k_cache(raw(600)), "does not fit any format.*656 for 'v32'"),
        (lambda: jax_mla.dequantize_k_cache(raw(656), "v4"), "does not fit kv_format='v4'"),
        (lambda: jax_mla.dequantize_k_cache(raw(656), scale=2.0), "only an 'fp8' cache has one"),
        (lambda: jax_mla.quantize_k_cache(raw(512, BF16), "v32"), "dim of 576, not 1 with 512"),
        (lambda: jax_mla.init_kv_cache(1, 1, kv_format="v4", dim=576), "dim of 512"),
        (lambda: jax_mla.quantize_k_cache(raw(16, BF16), "fp8", scale=np.ones(2)), "expected a scalar"),
    ],
)
def test_wrong_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
