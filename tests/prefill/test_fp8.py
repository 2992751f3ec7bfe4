"""Dense prefill with FP8 inputs, against f64 on the same values and an emulation with e4m3 probabilities."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from support import oracle
from support.decode_cases import assert_same_bits
from support.format_oracle import BF16, E4M3
from support.meshes import MESH_KINDS, make_mesh, place
from support.prefill_cases import batched_case, varlen_case

import jax_mla

DIMS = [(192, 128), (128, 128), (256, 256)]
DESCALES = {"descale_q": 0.3, "descale_k": 3.5, "descale_v": 0.07}
SEGMENTS = np.repeat([0, 1, 2, 1], [150, 3, 200, 37])[None]


def run(case, implementation, descales=DESCALES, **inputs):
    attend = functools.partial(case.function, **case.options, implementation=implementation)
    inputs = {"q": case.q, "k": case.k, "v": case.v} | inputs
    return jax.block_until_ready(jax.jit(attend)(**inputs, **case.indices, attn_sink=case.sink, **descales))


def expected(case, descales):
    """The exact and the emulated `out`, the statistics, and the largest sum of a logit's terms' sizes."""
    q, k, v = (np.nan_to_num(oracle.f64(getattr(case, x))) * descales.get(f"descale_{x}", 1) for x in "qkv")
    k, v = (x.repeat(q.shape[-2] // k.shape[-2], axis=-2) for x in (k, v))
    outs, statistics, size = np.zeros((2, *case.d_out.shape)), np.full((2, *q.shape[:-1]), -np.inf), 0
    for queries, keys, visible in case.sequences:
        own_q, own_k = q[queries].swapaxes(0, 1) * q.shape[-1] ** -0.5, k[keys].transpose(1, 2, 0)
        logits = np.where(visible, own_q @ own_k, -np.inf)
        size = (np.abs(own_q) @ np.abs(own_k)).max(initial=size)
        largest = logits.max(axis=-1, initial=-np.inf)
        weights = np.exp(logits - np.nan_to_num(largest)[..., None])
        total = weights.sum(axis=-1).clip(1)
        statistics[:, queries] = largest.T, (largest + np.log(total)).T
        if case.sink is not None:
            total += np.exp((case.sink[:, None] - np.nan_to_num(largest)).clip(max=99))
        both = np.stack([weights, oracle.f64((256 * weights).astype(E4M3)) / 256])
        outs[:, queries] = (both @ v[keys].swapaxes(0, 1) / total[..., None]).swapaxes(1, 2)
    return outs[0], oracle.f64(outs[1].astype(BF16)), statistics, size


def check(case, implementation, descales=DESCALES, **inputs):
    """Returns the relative error."""
    out, *statistics = run(case, implementation, descales, **inputs)
    exact, emulated, exact_statistics, size = expected(case, descales)
    assert out.dtype == BF16
    error, emulated_error = (np.linalg.norm(x - exact, axis=-1) for x in (oracle.f64(out), emulated))
    assert np.linalg.norm(error) <= 1.5 * np.linalg.norm(emulated_error)
    assert error.max() <= 2 * emulated_error.max()
    assert not oracle.f64(out)[exact_statistics[0] == -np.inf].any()
    # The tensor cores cut each product to about 14 bits of the largest.
    np.testing.assert_allclose(statistics, exact_statistics[-len(statistics) :], atol=2**-10 * size)
    return np.linalg.norm(error) / np.linalg.norm(exact)


@pytest.mark.memcheck
@pytest.mark.parametrize("dims", [*DIMS, (96, 64), (144, 208)], ids=str)
def test_dims(implementation, dims):
    sink = np.array([1, -np.inf, 8, 0], np.float32)
    lengths = [300, 5, 70, 0, 600], [90, 300, 0, 33, 600]
    case = varlen_case(*lengths, heads=4, kv_heads=2, dims=dims, dtype=E4M3, causal=True, sink=sink)
    check(case, implementation)


@pytest.mark.parametrize(
    "masks", [{}, {"window": 150}, {"chunk": 256, "window": 70, "causal": True}], ids=str
)
def test_masks_by_position(implementation, masks):
    check(varlen_case([600, 400, 130], [600, 150, 700], dtype=E4M3, spread=10, **masks), implementation, {})


@pytest.mark.memcheck
@pytest.mark.parametrize("dims", [DIMS[0], DIMS[2]], ids=str)
@pytest.mark.parametrize("form", ["segments", "mask"])
def test_masks_by_token(implementation, form, dims):
    random = np.random.default_rng(0)
    masks = {
        "segments": {"segment_ids": SEGMENTS, "positions": random.permutation(390)[None]},
        "mask": {"mask": (random.random((1, 390, 390)) < 0.2) & (np.arange(390) % 7 > 0)},
    }
    check(batched_case(1, 390, dims=dims, dtype=E4M3, causal=True, **masks[form]), implementation)


def test_more_items_than_blocks(gpu):
    for dims in DIMS:
        check(batched_case(70, 130, dims=dims, dtype=E4M3, causal=True), "cuda")


@pytest.mark.parametrize("spoiled", ["k", "v"])
def test_a_nan_shows_only_in_its_own_segment(implementation, spoiled):
    case = batched_case(1, 390, dtype=E4M3, segment_ids=SEGMENTS)
    before = oracle.f64(run(case, implementation)[0])
    getattr(case, spoiled)[0, 151, :, 77] = np.nan
    before[SEGMENTS == 1] = np.nan
    np.testing.assert_array_equal(oracle.f64(run(case, implementation)[0]), before)


@pytest.mark.parametrize("kind", ["flat", "offset values", "dominant key", "outlier columns", "rising"])
def test_error_does_not_grow_with_128k_keys(gpu, kind):
    case = batched_case(1, 16, 2**17, heads=1, dims=(64, 32), dtype=np.float32, spread=1)
    if kind == "outlier columns":
        case.q[..., :3] *= 8
        case.v[..., :3] *= 60
    elif kind != "flat":
        case.v += 3
    if kind in ("dominant key", "rising"):
        case.q[..., 0] = 9
        case.k[0, :, 0, 0] = np.linspace(0, 18, 2**17) if kind == "rising" else 11 * (np.arange(2**17) == 5)
    case.q, case.k, case.v = (x.astype(E4M3) for x in (case.q, case.k, case.v))
    assert check(case, "cuda", {}) < 0.03


@pytest.mark.parametrize("descale", [1e4, 1e9, 1e30])
def test_huge_logits_pick_the_largest(implementation, descale):
    random = np.random.default_rng(0)
    q, v = np.ones((1, 2, 1, 128), E4M3), random.standard_normal((1, 300, 1, 128)).astype(E4M3)
    k = random.integers(-3, 3, v.shape).astype(E4M3)
    k[0, 200] = 3
    out = jax_mla.mla_attention(q, k, v, descale_k=descale, implementation=implementation)
    np.testing.assert_array_equal(oracle.f64(out[0]), oracle.f64(v[0, [200, 200]]))


def test_split_and_packed_inputs(implementation):
    case = varlen_case([300, 129], tokens=440, dtype=E4M3, causal=True)
    case.k[:, 1, 128:] = case.k[:, 0, 128:]
    whole = run(case, implementation)
    q, k = (case.q[..., :128], case.q[..., 128:]), (case.k[..., :128], case.k[:, :1, 128:])
    assert_same_bits(run(case, implementation, q=q, k=k), whole)
    qkv, boundaries = np.concatenate([case.q, case.k, case.v], axis=-1), case.indices["cu_seqlens_qo"]
    options = {"causal": True, "implementation": implementation, **DESCALES}
    assert_same_bits(jax_mla.flash_attn_varlen_qkvpacked_func(qkv, boundaries, None, 192, **options), whole)


def test_vmap_over_a_descale():
    case = batched_case(2, 40, heads=4, dtype=E4M3)
    attend = lambda q, k, v, descale: jax_mla.mla_attention(q, k, v, descale_k=descale)
    arrays, descales = (case.q, case.k, case.v), jnp.array([0.5, 2.0])
    each = [attend(*arrays, descale) for descale in descales]
    assert_same_bits(list(jax.vmap(attend, (None, None, None, 0))(*arrays, descales)), each)


@pytest.mark.parametrize("kind", MESH_KINDS)
def test_sharded_heads(kind):
    case = batched_case(2, 40, heads=4, dtype=E4M3)
    q, k, v = place(make_mesh(kind), (case.q, case.k, case.v), [P("data", None, "model")] * 3)
    check(case, None, q=q, k=k, v=v)


def test_no_keys_give_bf16_zeros():
    q = np.ones((1, 3, 1, 128), E4M3)
    out = jax_mla.mla_attention(q, q[:, :0], q[:, :0])
    assert out.dtype == BF16
    assert not out.any()


def test_wrong_arguments():
    codes, wide = (jnp.ones((1, 3, 1, 24), dtype) for dtype in (E4M3, BF16))
    with pytest.raises(TypeError, match="float8_e4m3fn for all or none"):
        jax_mla.mla_attention(codes, codes, wide)
    with pytest.raises(ValueError, match="descale_v is given, but only float8_e4m3fn inputs have one"):
        jax_mla.mla_attention(wide, wide, wide, descale_v=2.0)
    with pytest.raises(ValueError, match=r"descale_k has shape \(2,\)"):
        jax_mla.mla_attention(codes, codes, codes, descale_k=np.ones(2))
    with pytest.raises(ValueError, match="multiples of 16"):
        jax_mla.mla_attention(codes, codes, codes, implementation="cuda")
    with pytest.raises(NotImplementedError, match="no gradients with FP8 inputs"):
        jax.grad(lambda q: jax_mla.mla_attention(q, codes, codes, implementation="xla").sum())(codes)
