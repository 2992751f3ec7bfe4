"""The steps after a product, against NumPy in f64."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.format_oracle import ALL_DIMS, BF16, as_bytes
from support.fused_cases import assert_rounded, expected_rows, normal, rotation
from support.oracle import f64

import jax_mla
from jax_mla import Columns, Norm, Pooled, Projection

SLOTS = np.array([5, -1, 0, 11, 12, 6, 2**31 - 1])
TOKENS = len(SLOTS)


def finish(implementation, *projections):
    return jax.jit(functools.partial(jax_mla.finish_projections, implementation=implementation))(*projections)


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", [BF16, np.float16])
def test_norms_and_pairings(implementation, dtype):
    rows = functools.partial(normal, dtype=dtype)
    projections = [
        Projection(rows(37, 1536), Norm(rows(1536))),
        Projection(
            rows(3, 2048) + dtype(3), Norm(normal(2048, dtype=np.float32), rows(2048), 0.5, True, 3.0)
        ),
        Projection(rows(37, 5, 512), Norm(), rotation(37, 32)),
        Projection(
            rows(37, 3, 128), Norm(rows(128), rows(128), centred=True), rotation(37, 32, "halves", True)
        ),
        Projection((rows(37, 256), rows(37, 32)), Norm(rows(256)), rotation(37, 16, "deinterleaved")),
        Projection(rows(1, 67, 16), rotation=rotation(1, 8, "halves")),
        Projection(rows(37, 2, 96), None, rotation(37, 24, "deinterleaved", True), dtype=np.float32),
    ]
    for projection, result in zip(projections, finish(implementation, *projections), strict=True):
        assert result.dtype == (projection.dtype or dtype)
        assert_rounded(result, expected_rows(projection))


@pytest.mark.memcheck
@pytest.mark.parametrize("terms", [(), (1,), (3,), (14,)], ids=str)
def test_columns_of_partial_sums(implementation, terms):
    product = normal(*terms, 19, 1024, dtype=np.float32 if terms else BF16)
    step = functools.partial(Projection, dtype=BF16)
    projections = [
        step(Columns(product, 8, (3, 64)), rotation=rotation(19, 32, "deinterleaved")),
        step(Columns(product, 256, (3, 128)), k_up=normal(160, 3, 128)),
        step(
            (Columns(product, 512, (512,)), Columns(product, 0, (64,))), Norm(normal(512)), rotation(19, 32)
        ),
        Projection(Columns(product, 1000, (24,)), dtype=np.float32),
    ]
    for projection, result in zip(projections, finish(implementation, *projections), strict=True):
        assert_rounded(result, expected_rows(projection))


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", [BF16, np.float16])
@pytest.mark.parametrize(
    ("tokens", "heads", "rank", "dim"),
    [(1, 16, 512, 128), (50, 5, 256, 64), (17, 1, 96, 192), (200, 40, 512, 32), (75, 140, 160, 64)],
)
def test_absorption_and_expansion(implementation, dtype, tokens, heads, rank, dim):
    q, up = normal(tokens, heads, dim, dtype=dtype), normal(rank, heads, dim, dtype=dtype)
    (absorbed,) = finish(implementation, Projection(q, k_up=up))
    assert_rounded(absorbed, np.einsum("thn,rhn->thr", f64(q), f64(up), optimize=True))
    values = jax_mla.expand_values(absorbed, up, implementation=implementation)
    assert_rounded(values, np.einsum("thr,rhv->thv", f64(absorbed), f64(up), optimize=True))


@pytest.mark.memcheck
def test_pooled_entries(implementation):
    def entries(ratio, series, dim):
        state = 12 * normal(50, series, 2 * dim, dtype=np.float32)
        members = np.random.default_rng(0).integers(1, 50, (9, series * ratio))
        state[0], members[1], members[2, :5], members[3, 1::2], members[4, -1] = np.nan, -1, -3, 50, 2**40
        pooled = Pooled(state, members, normal(ratio, series, dim, dtype=np.float32))
        return Projection(pooled, Norm(normal(dim)), rotation(9, 32), dtype=BF16)

    projections = [
        Projection(normal(9, 2, 32), k_up=normal(32, 2, 32)),
        entries(4, 2, 512),
        entries(4, 2, 128),
        entries(128, 1, 512),
        entries(5, 3, 72),
        entries(6, 1, 1280),
    ]
    results = jax_mla.finish_projections(*projections, implementation=implementation)
    for projection, result in zip(projections, results, strict=True):
        assert_rounded(result, expected_rows(projection))


@pytest.mark.memcheck
@pytest.mark.parametrize("kv_format", ["bf16", *ALL_DIMS])
def test_the_cache_gets_what_a_separate_write_would_give(implementation, kv_format):
    dim = ALL_DIMS.get(kv_format, 576)
    cache = jax_mla.quantize_k_cache(normal(3, 4, 1, dim), kv_format)
    options = {"kv_format": kv_format, "scale": 0.25 if kv_format == "fp8" else None}
    latent = normal(TOKENS, dim - 64)
    latent[1, 3] = latent[2, 5] = np.nan
    plain = Projection((latent, normal(TOKENS, 64)), Norm(normal(dim - 64)), rotation(TOKENS, 32, "halves"))
    cached = dataclasses.replace(plain, k_cache=cache, slot_mapping=SLOTS, **options)
    rows, written = finish(implementation, plain, cached)
    expected = jax_mla.concat_and_cache_mla(rows, None, cache, SLOTS, **options)
    np.testing.assert_array_equal(
        *(f64(jax_mla.dequantize_k_cache(x, **options)) for x in (written, expected))
    )
    assert (as_bytes(written) != as_bytes(cache)).any()


@pytest.mark.xdist_group("gigabytes")
def test_many_rows_five_gibibytes_into_the_cache(gpu):
    pages, tokens = 5 * 2**30 // (64 * 576 * 2), 70_000

    @jax.jit
    def sums(slots):
        rows = Projection(
            jnp.ones((tokens, 576), BF16), k_cache=jax_mla.init_kv_cache(pages, 64), slot_mapping=slots
        )
        return (
            jax_mla.finish_projections(rows, implementation="cuda")[0].sum(axis=-1, dtype=jnp.float32).ravel()
        )

    found = np.asarray(sums(np.arange(-tokens, 0) + pages * 64))
    assert (found[-tokens:] == 576).all()
    assert not found[:-tokens].any()


def test_several_kv_heads_in_wide_rows(implementation):
    cache, parts = normal(3, 4, 2, 80, dtype=np.float32), (normal(TOKENS, 2, 32), normal(TOKENS, 2, 32))
    (written,) = finish(
        implementation, Projection(parts, k_cache=cache, slot_mapping=SLOTS, dtype=np.float32)
    )
    live = (SLOTS >= 0) & (SLOTS < 12)
    cache.reshape(12, 2, 80)[SLOTS[live], :, :64] = np.concatenate(parts, axis=-1)[live]
    np.testing.assert_array_equal(written, cache)


@pytest.mark.parametrize("style", ["absorbed", "expanded", "v4"])
def test_queries_and_rows_together(implementation, style):
    turn = rotation(TOKENS, 32)
    q, rows, options = (
        (normal(TOKENS, 4, 128), normal(TOKENS, 4, 64)),
        (normal(TOKENS, 512), normal(TOKENS, 64)),
        {},
    )
    if style == "absorbed":
        options = {"k_up": normal(512, 4, 128)}
    wanted = [Projection(q[0], **options), Projection(q[1], rotation=turn)]
    if style == "v4":
        q, rows, options = normal(TOKENS, 4, 512), (rows[0], None), {"q_norm": Norm()}
        wanted = [Projection(q, Norm(), turn)]
    norm, cache = Norm(normal(512)), jax_mla.init_kv_cache(2, 4, dim=512 if style == "v4" else 576)
    queries, cache = jax_mla.concat_and_cache_mla_rope_fused(
        q, *rows, cache, np.arange(TOKENS), turn, kv_norm=norm, implementation=implementation, **options
    )
    for result, projection in zip(jax.tree.leaves(queries), wanted, strict=True):
        assert_rounded(result, expected_rows(projection))
    whole = Projection(rows[0] if style == "v4" else rows, norm, turn)
    assert_rounded(cache.reshape(8, -1)[:TOKENS], expected_rows(whole))


@pytest.mark.memcheck
def test_prefetching_changes_no_result(implementation):
    @jax.jit
    def step(q, up, *hints):
        (absorbed,) = jax_mla.finish_projections(
            Projection(q, k_up=up), prefetch=hints[0], implementation=implementation
        )
        return [jax_mla.expand_values(absorbed, up, prefetch=x, implementation=implementation) for x in hints]

    q, up = normal(3, 2, 32), normal(64, 2, 32)
    results = step(q, up, *(np.full(size, np.nan, np.float32) for size in (2**21 + 3, 2**17 + 1, 5, 0)))
    np.testing.assert_array_equal(results, step(q, up, None) * 4)


def test_a_nan_stays_in_its_row(implementation):
    q = normal(3, 4, 64)
    q[1, 2, 7] = np.nan
    for result in finish(implementation, Projection(q, Norm()), Projection(q, k_up=normal(32, 4, 64))):
        np.testing.assert_array_equal(np.isnan(f64(result)).any(axis=-1), np.isnan(f64(q)).any(axis=-1))


def test_sizes_without_a_kernel_take_the_portable_path():
    odd = Projection(normal(3, 2, 10), Norm(), rotation(3, 3))
    empty = Projection(normal(0, 64), k_cache=normal(1, 4, 1, 64), slot_mapping=SLOTS[:0])
    rows, cache, other = jax_mla.finish_projections(odd, empty, Projection(normal(3, 64)))
    assert_rounded(rows, expected_rows(odd))
    assert (cache.shape, other.shape) == ((1, 4, 1, 64), (3, 64))
    assert jax_mla.expand_values(normal(0, 2, 3, 32), normal(32, 3, 32)).shape == (0, 2, 3, 32)
    with pytest.raises(ValueError, match="multiples of 8"):
        jax_mla.finish_projections(odd, implementation="cuda")


X, CACHE = jnp.zeros((TOKENS, 2, 64), BF16), jnp.zeros((2, 4, 2, 64), BF16)


@pytest.mark.parametrize(
    ("projection", "message"),
    [
        (X, "where jax_mla.Projection belongs"),
        (Projection(X, norm=X), "where jax_mla.Norm belongs"),
        (Projection(X[None]), r"expected \[tokens, heads, dim\]"),
        (Projection((X, X[:, 0])), "expected equal tokens and heads"),
        (Projection(Columns(X[:, 0], 32, (2, 32))), "from 32 to 96, but its product has 64"),
        (Projection(Columns(X[:, 0], 0, 32)), r"expected \(dim,\) or \(heads, dim\)"),
        (Projection(X, Norm(np.ones(63))), r"weight .* expected \[dim=64\]"),
        (Projection(X, rotation=rotation(TOKENS, 40)), "expected at most 32"),
        (Projection(X, rotation=rotation(2, 8)), "tokens=7"),
        (Projection(X, rotation=rotation(TOKENS, 8, "neox")), "pairing is 'neox'"),
        (Projection(X, k_up=X[:, :1]), "heads=2"),
        (Projection(X, slot_mapping=SLOTS), "slot_mapping is given without k_cache"),
        (Projection(X, k_cache=CACHE), "slot_mapping is None"),
        (Projection(X, k_up=X, k_cache=CACHE, slot_mapping=SLOTS), "both k_up"),
        (Projection(Pooled(X, SLOTS[None], X[..., :32])), "span=14"),
        (Projection(Pooled(X, SLOTS[None], X)), "both=128"),
        (Projection(X, dtype=np.int32), "dtype int32"),
    ],
)
def test_wrong_arguments_are_named(projection, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax_mla.finish_projections(projection)
