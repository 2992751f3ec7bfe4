"""Sparse decode and sparse prefill against the oracle. Every row that no query picks holds NaN."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from decode_cases import assert_same_bits, normal
from format_oracle import DIMS, quantise
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P
from meshes import MESH_KINDS, make_mesh, place, run_and_list_collectives

import jax_mla

SKIPPED = np.array([-1, -(2**31), 2**31 - 1, 10**6])


@dataclasses.dataclass
class Keys:
    kv_format: str
    cache: Any
    held: Any
    indices: Any
    lengths: Any

    def chosen(self, request, token):
        indices = self.indices[request, token, : None if self.lengths is None else self.lengths[request]]
        rows = self.held.reshape(-1, self.held.shape[-1])
        return oracle.f64(rows[indices[(indices >= 0) & (indices < len(rows))]])


def make_keys(shape, kv_format="bf16", dim=None, page_size=64, lengths=None, size=1.0, skipped=0.1, seed=0):
    """`shape` is that of the indices. Some are repeated, some skipped, and the first query's all skipped."""
    random = np.random.default_rng(seed)
    pages = -(-700 // page_size)
    indices = random.integers(0, pages * page_size, shape)
    indices = np.where(
        random.random(shape) < skipped, random.choice([*SKIPPED, pages * page_size], shape), indices
    )
    indices[:1, :1] = -1
    indices[1:2, :, 10:110] = -1
    counted = np.arange(shape[2]) < np.reshape(shape[2] if lengths is None else lengths, (-1, 1, 1))
    values = normal(random, (pages * page_size, dim or DIMS.get(kv_format, 576)), jnp.bfloat16, size)
    values[~np.isin(np.arange(len(values)), indices[np.broadcast_to(counted, shape)])] = np.nan
    values = values.reshape(pages, page_size, 1, -1).astype(
        np.float16 if kv_format == "fp16" else jnp.bfloat16
    )
    cache, held = quantise(values, kv_format) if kv_format in DIMS else (values, values)
    return Keys(kv_format, cache, held, indices, None if lengths is None else np.asarray(lengths))


def small_and_large(implementation, keys):
    """The kernels choose their core by the room for indices, so they also get the keys with more of it."""
    yield keys
    if implementation == "cuda":
        batch, _, topk = keys.indices.shape
        yield dataclasses.replace(
            keys,
            indices=np.pad(keys.indices, [(0, 0), (0, 0), (0, 8192)], constant_values=-1),
            lengths=np.full(batch, topk) if keys.lengths is None else keys.lengths,
        )


def make_q(keys, heads, spread=4.0):
    dtype = np.float16 if keys.kv_format == "fp16" else jnp.bfloat16
    return normal(
        np.random.default_rng(1), (*keys.indices.shape[:2], heads, keys.held.shape[-1]), dtype, spread
    )


def dim_v_of(q):
    return 512 if q.shape[-1] >= 512 else 256


def expected(q, sources, sink=None, round_to=None):
    batch, q_len, heads, dim = q.shape
    out, (lse, largest) = np.zeros((batch, q_len, heads, dim_v_of(q))), np.zeros((2, batch, heads, q_len))
    for request, token in np.ndindex(batch, q_len):
        rows, query = (
            np.concatenate([keys.chosen(request, token) for keys in sources]),
            oracle.f64(q[request, token]),
        )
        part, part_lse = oracle.attend(
            query[:, None], rows, rows[:, : dim_v_of(q)], True, dim**-0.5, sink, round_to
        )
        out[request, token], lse[request, :, token] = part[:, 0], part_lse[:, 0]
        largest[request, :, token] = (query @ rows.T).max(axis=1, initial=-np.inf) * dim**-0.5
    return out, np.where(lse == -np.inf, np.inf, lse), largest


def assert_matches(results, q, *sources, sink=None):
    (exact, *statistics), (plain, *_) = expected(q, sources, sink), expected(q, sources, sink, q.dtype)
    oracle.assert_rows_close(results[0], exact, plain)
    for result, statistic in zip(results[1:], statistics, strict=False):
        oracle.assert_lse_close(result, statistic)


def decode(implementation, q, keys, extra=None, sink=None):
    options = {
        "indices": keys.indices,
        "topk_length": keys.lengths,
        "kv_format": keys.kv_format,
        "attn_sink": sink,
    }
    if extra is not None:
        options |= {"extra_k_cache": extra.cache, "extra_indices_in_kvcache": extra.indices}
        options |= {"extra_topk_length": extra.lengths, "extra_kv_format": extra.kv_format}
    return jax_mla.flash_mla_with_kvcache(
        q, keys.cache, None, None, dim_v_of(q), **options, implementation=implementation
    )


def prefill(implementation, q, keys, sink=None):
    """Returns the results in decode's order and shapes."""
    kv = keys.cache.reshape(-1, 1, q.shape[-1])
    out, largest, lse = jax_mla.flash_mla_sparse_fwd(
        q[:, 0],
        kv,
        keys.indices,
        q.shape[-1] ** -0.5,
        dim_v_of(q),
        sink,
        keys.lengths,
        implementation=implementation,
    )
    return out[:, None], lse[..., None], largest[..., None]


@pytest.mark.parametrize("heads", [5, 32, 64, 128])
@pytest.mark.parametrize("kv_format", ["bf16", *DIMS])
def test_formats(implementation, kv_format, heads):
    keys = make_keys((3, 2, 333), kv_format)
    q = make_q(keys, heads)
    for sized in small_and_large(implementation, keys):
        assert_matches(decode(implementation, q, sized), q, keys)


@pytest.mark.memcheck
@pytest.mark.parametrize("page_size", [2, 53, 61, 69, 576])
def test_page_sizes(implementation, page_size):
    keys = make_keys((3, 1, 130), "v4", page_size=page_size)
    q = make_q(keys, 128 if page_size == 61 else 16)
    for sized in small_and_large(implementation, keys):
        assert_matches(decode(implementation, q, sized), q, keys)


@pytest.mark.memcheck
@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("formats", [("v4", "v41_fp4"), ("bf16", "v41"), ("v32_no_rope", "bf16")], ids=str)
def test_second_cache_lengths_and_sink(implementation, formats, heads):
    keys = make_keys((5, 2, 128), formats[0], dim=512, lengths=[128, 0, 48, 999, 0])
    extra = make_keys((5, 2, 200), formats[1], dim=512, page_size=7, lengths=[1, 200, 0, 97, 0], seed=1)
    q, sink = make_q(keys, heads), np.resize([-np.inf, np.inf, 3.0, 12.0], heads)
    for sized in small_and_large(implementation, keys):
        assert_matches(decode(implementation, q, sized, extra, sink), q, keys, extra, sink=sink)


@pytest.mark.parametrize("heads", [16, 64, 128])
def test_many_queries_per_worker_repeat_their_bits(implementation, heads):
    lengths = np.arange(300 if implementation == "cuda" else 20) * 7 % 150
    keys = make_keys((len(lengths), 1, 150), "v32", lengths=lengths)
    q = make_q(keys, heads)
    first = decode(implementation, q, keys)
    assert_matches(first, q, keys)
    for _ in range(20 if implementation == "cuda" else 1):
        assert_same_bits(decode(implementation, q, keys), first)


@settings(max_examples=10)
@given(lengths=st.lists(st.integers(0, 220), min_size=6, max_size=6), skipped=st.sampled_from([0, 0.5, 0.99]))
def test_any_lengths(implementation, lengths, skipped):
    keys = make_keys((3, 1, 200), "v4", lengths=lengths[:3], skipped=skipped)
    extra = make_keys((3, 1, 200), "v4", lengths=lengths[3:], skipped=skipped, seed=1)
    q = make_q(keys, 40, spread=20)
    for sized in small_and_large(implementation, keys):
        assert_matches(decode(implementation, q, sized, extra), q, keys, extra)


def test_negative_length_gives_nan_to_its_request_alone(implementation):
    keys = make_keys((3, 2, 60), lengths=[60, 60, 60])
    q = make_q(keys, 16)
    clean, spoiled = (
        decode(implementation, q, keys),
        decode(implementation, q, dataclasses.replace(keys, lengths=[60, -1, 60])),
    )
    for result, reference in zip(spoiled, clean, strict=True):
        assert np.isnan(oracle.f64(result[1])).all()
        assert_same_bits([result[::2]], [reference[::2]])


@pytest.mark.parametrize("shape", [(2, 1, 0), (0, 1, 8), (2, 0, 8)], ids=str)
def test_nothing_to_attend(implementation, shape):
    keys = make_keys(shape, "v32")
    q = make_q(keys, 16)
    assert_matches(decode(implementation, q, keys), q, keys)


@pytest.mark.parametrize("heads", [3, 24, 64, 128])
@pytest.mark.parametrize(("kv_format", "dim"), [("bf16", 576), ("fp16", 512), ("bf16", 288)])
def test_prefill(implementation, kv_format, dim, heads):
    keys = make_keys(
        (9, 1, 257), kv_format, dim=dim, page_size=1, lengths=[257, 200, 0, 1, 48, 96, 257, 256, 31]
    )
    q, sink = make_q(keys, heads), np.linspace(-5, 15, heads)
    for sized in small_and_large(implementation, keys):
        assert_matches(prefill(implementation, q, sized, sink), q, keys, sink=sink)


def test_flashmla_limits(implementation):
    keys = make_keys((4, 1, 2048), "v32", size=0.1)
    q = make_q(keys, 128, spread=1).clip(-1, 1).astype(jnp.bfloat16)
    oracle.assert_within_limits(
        decode(implementation, q, keys)[0], expected(q, [keys])[0], 1e-3, 2.01 / 128, 5e-6
    )
    keys = make_keys((4, 1, 2048), size=0.1)
    q = make_q(keys, 128, spread=0.1)
    (out, *statistics), (exact, *exact_statistics) = prefill(implementation, q, keys), expected(q, [keys])
    oracle.assert_within_limits(out, exact, 8e-4, 3.01 / 128, 7e-6)
    for result, reference in zip(statistics, exact_statistics, strict=True):
        oracle.assert_within_limits(result[1:], reference[1:], 1e-6, 2.01 / 65536, 1e-7)


def test_70000_queries(implementation):
    keys = make_keys((5, 1, 9), dim=288)
    q = make_q(keys, 1)
    many = dataclasses.replace(keys, indices=np.tile(keys.indices, (14000, 1, 1)))
    assert_matches([x[-5:] for x in prefill(implementation, np.tile(q, (14000, 1, 1, 1)), many)], q, keys)


@pytest.mark.xdist_group("gigabytes")
def test_slot_five_gibibytes_into_the_cache(hopper):
    keys = make_keys((2, 1, 130), "v4", skipped=0)
    q, pages = make_q(keys, 64), 5 * 2**30 // (64 * 584)
    cache = jax.jit(lambda cache: jnp.pad(cache, [(pages, 0), (0, 0), (0, 0), (0, 0)]))(keys.cache)
    far = dataclasses.replace(
        keys, cache=cache, indices=np.where(keys.indices < 0, -1, keys.indices + 64 * pages)
    )
    assert_matches(decode("cuda", q, far), q, keys)
    step = jax.jit(lambda cache: decode("cuda", q, dataclasses.replace(far, cache=cache)))
    assert step.lower(cache).compile().memory_analysis().temp_size_in_bytes < 2**27


def prefill_of_arrays(implementation):
    return lambda q, cache, indices: prefill(implementation, q, Keys("bf16", cache, None, indices, None))


@pytest.mark.parametrize("in_axes", [(0, None, None), (0, 0, 0)], ids=str)
def test_vmap(implementation, in_axes):
    members = [make_keys((4, 1, 120), seed=seed if in_axes[1] == 0 else 0) for seed in range(2)]
    queries = np.stack([make_q(members[0], 4), -make_q(members[0], 4)])
    arrays = [np.stack([getattr(keys, name) for keys in members]) for name in ("cache", "indices")]
    results = jax.vmap(prefill_of_arrays(implementation), in_axes)(
        queries, *(x if in_axes[1] == 0 else x[0] for x in arrays)
    )
    for i, keys in enumerate(members):
        assert_matches([result[i] for result in results], queries[i], keys)


def test_vmap_is_one_launch(built_extension):
    keys = make_keys((4, 1, 120))
    arrays = [np.stack([x, x]) for x in (make_q(keys, 4), keys.cache, keys.indices)]
    text = (
        jax.jit(jax.vmap(prefill_of_arrays(None)))
        .trace(*arrays)
        .lower(lowering_platforms=("cuda",))
        .as_text()
    )
    assert text.count("custom_call @jax_mla_decode") == 1
    assert "stablehlo.while" not in text


@pytest.mark.parametrize("kind", MESH_KINDS)
def test_sharded_over_queries_and_heads(kind):
    keys = make_keys((4, 1, 120))
    q = make_q(keys, 8)
    arrays = place(make_mesh(kind), (q, keys.cache, keys.indices), (P("data", None, "model"), P(), P("data")))
    results, collectives = run_and_list_collectives(prefill_of_arrays(None), *arrays)
    assert_matches(results, q, keys)
    assert not collectives


@pytest.mark.parametrize("kind", MESH_KINDS)
def test_sharded_decode(kind):
    keys = make_keys((4, 2, 120), "v4", lengths=[5, 120, 60, 0])
    q = make_q(keys, 8)
    specs = (P("data", None, "model"), P(), P("data"), P("data"))
    arrays = place(make_mesh(kind), (q, keys.cache, keys.indices, keys.lengths), specs)
    results, collectives = run_and_list_collectives(
        lambda q, cache, *x: decode(None, q, Keys("v4", cache, None, *x)), *arrays
    )
    assert_matches(results, q, keys)
    assert not collectives


def test_portable_memory_is_bounded():
    def temporary_bytes(topk):
        shapes = [
            ((4096, 1, 16, 576), jnp.bfloat16),
            ((8192, 1, 1, 576), jnp.bfloat16),
            ((4096, 1, topk), jnp.int32),
        ]
        compiled = (
            jax.jit(prefill_of_arrays("xla")).lower(*(jax.ShapeDtypeStruct(*x) for x in shapes)).compile()
        )
        return compiled.memory_analysis().temp_size_in_bytes

    # The gathered rows of all queries would take 9 GiB.
    assert temporary_bytes(2048) < 2**30


KEYS = make_keys((2, 1, 8))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"causal": True}, "causal is True"),
        (
            {"indices": np.zeros((2, 8), int)},
            r"indices has shape \(2, 8\); expected \[batch=2, q_len=1, topk\]",
        ),
        ({"indices": None, "topk_length": [1, 1]}, "topk_length is given without indices"),
        ({"extra_indices_in_kvcache": KEYS.indices}, "without extra_k_cache"),
        ({"k_cache": np.zeros((2, 8, 2, 576), jnp.bfloat16)}, "kv_heads of 1 with indices"),
        ({"k_cache": np.zeros((2, 8, 1, 584), np.uint8)}, "does not fit any format with a dim of 576"),
        ({"descale_k": 2.0}, "only an 'fp8' cache has one"),
    ],
)
def test_wrong_arguments(change, message):
    good = {"q": make_q(KEYS, 4), "k_cache": KEYS.cache, "indices": KEYS.indices}
    with pytest.raises(ValueError, match=message):
        jax_mla.flash_mla_with_kvcache(block_table=None, cache_seqlens=None, head_dim_v=512, **good | change)
