"""Inputs that are empty, wrong or huge. `make_case` already fills every unused slot with NaN."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.decode_cases import DecodeCase, assert_same_bits, make_case, normal

import jax_mla
from jax_mla._cache.formats import FORMATS
from jax_mla._core.masks import MaskRule
from jax_mla._decode import cuda
from jax_mla._decode.call import DecodeSettings, DenseOperands


@pytest.mark.memcheck
@pytest.mark.parametrize("heads", [16, 128])
def test_nothing_to_attend(implementation, heads):
    case = make_case([0] * 16, heads=heads)
    assert case.table.shape == (16, 0)
    out, lse = case.run(implementation, *case.plan(), attn_sink=np.zeros(heads))
    assert not np.asarray(out).any()
    assert (np.asarray(lse) == np.inf).all()


@pytest.mark.parametrize(("batch", "q_len", "heads"), [(0, 1, 16), (2, 0, 16), (2, 1, 0)])
def test_no_queries(implementation, batch, q_len, heads):
    case = make_case([5] * batch, q_len=q_len, heads=heads)
    out, lse = case.run(implementation, *case.plan())
    assert (out.shape, lse.shape) == ((batch, q_len, heads, 512), (batch, heads, q_len))


def test_cache_without_pages(implementation):
    case = make_case([0, 5])
    dataclasses.replace(case, cache=case.cache[:0]).check(implementation)


@pytest.mark.parametrize("heads", [1, 16])
def test_more_queries_than_keys(implementation, heads):
    case = make_case([3, 0, 70], q_len=100, heads=heads)
    out, lse = case.check(implementation, causal=True)
    assert not np.asarray(out)[0, :97].any()
    assert (np.asarray(lse)[0, :, :97] == np.inf).all()


@pytest.mark.memcheck
@pytest.mark.parametrize("heads", [16, 24, 128])
@pytest.mark.parametrize("repeats", [1, 40], ids=["split", "whole"])
def test_wrong_values_give_nan_to_their_request_alone(implementation, heads, repeats):
    case = make_case([130] * 8 * repeats, q_len=2, heads=heads, dims=(320, 256))
    case.lengths[1::8], case.lengths[2::8] = -1, 3 * 64 + 1
    case.table[3::8, 0], case.table[5::8, 2], case.table[6::8, 1] = -1, len(case.cache), 2**31 - 1
    out, _ = case.check(implementation, causal=True)
    assert np.isnan(np.asarray(out[:8], np.float32)).all(axis=(1, 2, 3)).tolist() == [0, 1, 1, 1, 0, 1, 1, 0]


def test_wide_integers_do_not_wrap_into_range(implementation):
    case = make_case([10, 10, 10])
    case.table, case.lengths = case.table.astype(np.int64), case.lengths.astype(np.int64)
    case.table[0, 0] += 2**32
    case.lengths[1] -= 2**32
    case.check(implementation)


@pytest.mark.memcheck
@pytest.mark.parametrize("heads", [16, 128])
def test_junk_in_every_integer(implementation, heads):
    case = make_case([300] * 12, heads=heads, page_size=8)
    case.cache = np.nan_to_num(case.cache.astype(np.float32)).astype(case.q.dtype)
    random = np.random.default_rng(0)
    extremes = np.array([-(2**31), -1, 0, 1, 299, 2**30, 2**31 - 1], np.int32)
    for _ in range(4):
        table = np.where(
            random.random(case.table.shape) < 0.02, random.choice(extremes, case.table.shape), case.table
        )
        junk = dataclasses.replace(case, table=table, lengths=random.choice(extremes, 12))
        junk.check(implementation, *junk.plan())


@pytest.mark.parametrize("heads", [16, 128])
def test_plan_gives_the_same_bits_as_none(implementation, heads):
    case = make_case([900, 0, 60, 2000], heads=heads)
    assert jax_mla.get_mla_metadata() == (None, None)
    assert_same_bits(case.run(implementation, *case.plan()), case.check(implementation, None, None))


@pytest.mark.memcheck
@pytest.mark.parametrize("heads", [16, 128])
def test_stale_or_foreign_plans(implementation, heads):
    case = make_case([130, 2000, 0], heads=heads)
    for lengths in ([60, 60, 60], [9000, 1, 9000], [2**31 - 1, -5, 0], [500] * 7):
        case.check(implementation, *case.plan(np.array(lengths)))
    case.check(implementation, *jax_mla.get_mla_decoding_metadata(case.lengths, 40))


@pytest.mark.memcheck
@pytest.mark.parametrize("heads", [16, 128])
def test_tampered_plans(implementation, heads):
    case = make_case([130, 2000, 0], heads=heads)
    cuts, stamp = map(np.array, case.plan())
    repeated = cuts.copy()
    repeated[10:20] = cuts[10:11]
    junk = np.random.default_rng(0).integers(-(2**31), 2**31, cuts.shape)
    for tampered in (repeated, cuts[::-1], cuts * [1, 2**20], cuts[:5], junk):
        case.check(implementation, tampered, stamp)


def test_batch_of_70000(implementation):
    case = make_case([1, 9, 0, 4, 16], heads=1, page_size=4, dims=(288, 256))
    many = dataclasses.replace(
        case,
        q=np.tile(case.q, (14000, 1, 1, 1)),
        table=np.tile(case.table, (14000, 1)),
        lengths=np.tile(case.lengths, 14000),
    )
    out, lse = map(np.asarray, many.run(implementation, *many.plan()))
    case.assert_matches((out[-5:], lse[-5:]))
    assert_same_bits([out], [np.tile(out[-5:], (14000, 1, 1, 1))])


def test_q_len_of_70000(implementation):
    make_case([50], q_len=70000, heads=1, dims=(288, 256)).check(implementation, causal=True)


def test_request_of_two_million_tokens(implementation):
    # One page repeated: the output is that of the page alone, and the sum grows by the repeats.
    case, repeats = make_case([4096], heads=2, page_size=4096, dims=(288, 256)), 512
    long = dataclasses.replace(case, table=case.table.repeat(repeats, axis=1), lengths=case.lengths * repeats)
    out, lse = long.run(implementation)
    case.assert_matches((out, lse - np.float32(np.log(repeats))))


@pytest.mark.parametrize(("heads", "page_size"), [(16, 64), (128, 64), (16, 1)])
@pytest.mark.xdist_group("gigabytes")
def test_page_five_gibibytes_into_the_cache(gpu, implementation, heads, page_size):
    case = make_case([200], heads=heads, page_size=page_size)
    offset = 5 * 2**30 // (page_size * 576 * 2)
    cache = jax.jit(lambda pages: jnp.pad(pages, [(offset, 0), (0, 0), (0, 0), (0, 0)]))(case.cache)
    far = dataclasses.replace(case, cache=cache, table=case.table + offset)
    assert_same_bits(far.run(implementation), case.check(implementation))


@pytest.mark.xdist_group("gigabytes")
def test_queries_and_output_of_over_two_billion_elements(gpu):
    case = make_case([40, 70], heads=128)
    repeats = 2**31 // (2 * 128 * 512) + 1
    q = jnp.tile(case.q, (repeats, 1, 1, 1))
    out, lse = DecodeCase(
        q, case.cache, np.tile(case.table, (repeats, 1)), np.tile(case.lengths, repeats), 512
    ).run("cuda")
    case.assert_matches((out[-2:], lse[-2:]))


def test_failed_launch_raises(hopper):
    case = make_case([10])
    case.run("cuda")
    # Rows of 577 values cannot be described to the copy engine. The public function refuses them earlier.
    cache = normal(np.random.default_rng(0), (2, 64, 1, 577), jnp.bfloat16)
    operands = DenseOperands(q=case.q, cache=cache, table=case.table, lengths=case.lengths)
    settings = DecodeSettings(576, 512, 1.0, MaskRule.from_arguments(False, None, None), (FORMATS["bf16"],))
    with pytest.raises(jax.errors.JaxRuntimeError, match="jax_mla: cuTensorMapEncodeTiled failed"):
        jax.block_until_ready(cuda.decode(operands, settings))
    case.check("cuda")
