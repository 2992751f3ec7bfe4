"""Dense decode against the oracle, over its shapes and options."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import oracle
from support.decode_cases import assert_same_bits, make_case, normal

import jax_mla

LENGTHS = [1, 700, 0, 33, 48, 257]
# Rows for the narrow core's two sizes, the wide core, and a pair of wide blocks.
CORES = [16, 24, 64, 128]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("dims", [(576, 512), (512, 512), (320, 256), (288, 256)])
@pytest.mark.parametrize("heads", CORES)
def test_dims_and_dtypes(implementation, heads, dims, dtype):
    make_case(LENGTHS, heads=heads, dims=dims, dtype=dtype).check(implementation)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("q_len", "heads", "kv_heads"),
    [
        (1, 1, 1),
        (3, 5, 1),
        (4, 16, 1),
        (5, 16, 1),
        (3, 64, 1),
        (2, 128, 1),
        (70, 9, 1),
        (1, 8, 8),
        (3, 6, 2),
        (2, 192, 3),
    ],
)
def test_query_shapes(implementation, q_len, heads, kv_heads, causal):
    make_case(LENGTHS, q_len=q_len, heads=heads, kv_heads=kv_heads).check(implementation, causal=causal)


@pytest.mark.memcheck
@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("page_size", [1, 4, 16, 53, 1000])
def test_page_sizes(implementation, page_size, heads):
    make_case(LENGTHS, heads=heads, page_size=page_size).check(implementation)


@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize(("dims", "row"), [((576, 512), 640), ((288, 256), 320)])
def test_wide_rows(implementation, dims, row, heads):
    make_case(LENGTHS, heads=heads, dims=dims, row=row).check(implementation)


@pytest.mark.parametrize("spare_pages", [0, 1])
def test_contiguous_cache(implementation, spare_pages):
    case = make_case([1, 300, 77], page_size=300)
    cache = case.cache[[*case.table[:, 0], *[0] * spare_pages]]
    dataclasses.replace(case, cache=cache, table=None).check(implementation)


@pytest.mark.parametrize("heads", [8, 64])
@pytest.mark.parametrize(
    ("dims", "nope"), [((576, 512), 512), ((512, 512), 448), ((288, 256), 256), ((576, 512), 500)]
)
def test_split_q_gives_the_same_bits(implementation, dims, nope, heads):
    case = make_case(LENGTHS, q_len=2, heads=heads, dims=dims)
    split = dataclasses.replace(case, q=(case.q[..., :nope], case.q[..., nope:]))
    assert_same_bits(split.run(implementation), case.check(implementation))


@pytest.mark.parametrize("heads", CORES)
def test_sink(implementation, heads):
    case = make_case(LENGTHS, heads=heads)
    sink = normal(np.random.default_rng(1), heads, jnp.bfloat16, spread=8)
    sink[:2] = -np.inf, np.inf
    out, lse = case.check(implementation, attn_sink=sink)
    assert not np.asarray(out)[:, :, 1].any()
    assert_same_bits([lse], case.run(implementation)[1:])


@pytest.mark.parametrize("heads", CORES)
def test_flashmla_limits(implementation, heads):
    case = make_case([4000, 140, 1500], heads=heads, q_spread=0.1, cache_spread=0.1)
    (out, lse), (exact, exact_lse) = case.run(implementation), case.expected()
    oracle.assert_within_limits(out, exact, 8e-4, 2.01 / 128, 5e-6)
    oracle.assert_within_limits(lse, exact_lse, 1e-6, 8.01 / 65536, 1e-7)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("heads", [16, 128])
def test_maximum_that_keeps_rising(implementation, heads, dtype):
    # Enough requests that a worker takes whole ones, and has to rescale as it goes.
    case = make_case([256] * 150, heads=heads, page_size=256, dtype=dtype)
    case.q[..., -1] = 16
    case.cache[:, :, 0, -1] = np.linspace(-90, 90, 256)
    case.check(implementation)


@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_values_beyond_the_range_of_fp16(implementation, size):
    make_case(LENGTHS, cache_spread=size, q_spread=4 / size).check(implementation)


@pytest.mark.parametrize("pieces", [2, 3, 5, 9, 40])
@pytest.mark.parametrize("heads", [5, 64])
def test_requests_split_over_several_workers(implementation, heads, pieces):
    lengths = np.zeros(70, int)
    lengths[: 132 // pieces] = 200 * pieces + 7 * np.arange(132 // pieces)
    make_case(lengths, heads=heads).check(implementation)


@pytest.mark.parametrize(("q_len", "heads"), [(2, 8), (3, 8), (2, 32), (3, 40)])
@given(
    lengths=st.lists(
        st.integers(0, 400) | st.sampled_from([31, 32, 33, 47, 48, 49, 96]), min_size=4, max_size=4
    ),
    spread=st.sampled_from([0.1, 4.0, 30.0]),
    seed=st.integers(0, 2**16),
)
def test_any_lengths(implementation, q_len, heads, lengths, spread, seed):
    case = make_case(lengths, q_len=q_len, heads=heads, page_size=16, max_len=400, q_spread=spread, seed=seed)
    case.check(implementation, causal=True)


@pytest.mark.parametrize("heads", CORES)
def test_repeats_have_the_same_bits(implementation, heads):
    case = make_case(np.arange(40) * 37, heads=heads)
    case = dataclasses.replace(case, q=jnp.asarray(case.q), cache=jnp.asarray(case.cache))
    first = case.check(implementation)
    for _ in range(50 if implementation == "cuda" else 2):
        assert_same_bits(case.run(implementation), first)


@pytest.mark.parametrize("scale", [0.3, 0.0, -0.1])
def test_any_scale_and_dims_on_the_portable_path(scale):
    make_case(LENGTHS, heads=3, dims=(40, 24), q_spread=1).check("xla", softmax_scale=scale)


def test_scale(implementation):
    make_case(LENGTHS).check(implementation, softmax_scale=0.11)


@pytest.mark.parametrize("cache_dtype", [np.float32, jnp.bfloat16])
def test_f32_is_not_rounded_down(cache_dtype):
    case = make_case(LENGTHS, dtype=np.float32)
    dataclasses.replace(case, cache=case.cache.astype(cache_dtype)).check("xla")


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint32, np.int64])
def test_integers_of_any_width(implementation, dtype):
    case = make_case([200, 64, 255])
    converted = dataclasses.replace(case, table=case.table.astype(dtype), lengths=case.lengths.astype(dtype))
    assert_same_bits(converted.run(implementation), case.check(implementation))


def test_portable_memory_does_not_grow_with_the_context():
    def temporary_bytes(max_pages):
        shapes = [((4, 1, 16, 576), jnp.bfloat16), ((4 * max_pages, 64, 1, 576), jnp.bfloat16)]
        shapes += [((4, max_pages), jnp.int32), ((4,), jnp.int32)]
        call = jax.jit(lambda *arrays: jax_mla.flash_mla_with_kvcache(*arrays, 512, implementation="xla"))
        compiled = call.lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(2048) <= 1.05 * temporary_bytes(64)
