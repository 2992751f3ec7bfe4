"""Dense prefill and its gradients against the oracle, over its shapes and options."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import oracle
from support.decode_cases import assert_same_bits
from support.prefill_cases import batched_case, varlen_case

import jax_mla
from jax_mla._core.masks import MaskRule
from jax_mla._prefill import cuda, visibility

DIMS = [(192, 128), (128, 128), (256, 256)]
LENGTHS = [300, 0, 1, 129, 64]


@pytest.fixture(autouse=True)
def atomics_at_any_length(monkeypatch):
    """Short sequences would otherwise always take the repeatable passes."""
    monkeypatch.setattr(cuda, "_ATOMICS_PAY_FROM", 0)


def check_both_backward_designs(case, implementation):
    case.check(implementation)
    if implementation == "cuda":
        case.check(implementation, deterministic=True)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("dims", [*DIMS, (96, 64), (136, 200)], ids=str)
def test_dims_and_dtypes(implementation, dims, dtype):
    check_both_backward_designs(varlen_case(LENGTHS, dims=dims, dtype=dtype, causal=True), implementation)


@pytest.mark.memcheck
@pytest.mark.parametrize("dims", DIMS, ids=str)
def test_grouped_heads_and_unequal_lengths(implementation, dims):
    case = varlen_case(
        [200, 5, 70, 0, 140], [90, 300, 0, 33, 140], heads=6, kv_heads=2, dims=dims, causal=True
    )
    check_both_backward_designs(case, implementation)


MASKS = [{}, {"window": 1}, {"window": 150}, {"window": 70, "causal": True}, {"chunk": 100}]
MASKS += [{"chunk": 256, "window": 200, "causal": True}]


@pytest.mark.parametrize("masks", MASKS, ids=str)
def test_masks(implementation, masks):
    check_both_backward_designs(varlen_case([600, 400, 130], [600, 150, 700], **masks), implementation)


@pytest.mark.parametrize(("q_len", "kv_len"), [(384, 384), (100, 333), (333, 100)])
def test_batches_and_statistics(implementation, q_len, kv_len):
    batched_case(3, q_len, kv_len, causal=True, softmax_scale=0.1, kv_heads=1).check(implementation)


@pytest.mark.memcheck
@pytest.mark.parametrize("dims", DIMS, ids=str)
def test_segment_ids(implementation, dims):
    documents = np.repeat([7, 0, -3, 2**31 - 1, 7], [300, 20, 200, 1, 79])
    scattered = np.random.default_rng(0).integers(0, 3, 600)
    case = batched_case(2, 600, segment_ids=[documents, scattered], causal=True, dims=dims)
    check_both_backward_designs(case, implementation)


@pytest.mark.parametrize("masks", [{"causal": True}, {"window": 90, "chunk": 170}], ids=str)
def test_positions_in_any_order(implementation, masks):
    zigzag = np.r_[0:256, 768:1024]
    shuffled = np.random.default_rng(0).permutation(512) - 200
    batched_case(2, 512, positions=[zigzag, shuffled], **masks).check(implementation)


def test_keys_with_their_own_tags(implementation):
    case = batched_case(
        1,
        260,
        400,
        segment_ids=[np.repeat([1, 5, 2], [100, 30, 130])],
        kv_segment_ids=[np.repeat([2, -1, 1], [150, 50, 200])],
        positions=[np.arange(260) + 100],
        kv_positions=[np.arange(400)[::-1]],
        causal=True,
    )
    assert np.isnan(case.q).any() and np.isnan(case.k).any()
    check_both_backward_designs(case, implementation)


def test_sink(implementation):
    sink = np.array([-np.inf, np.inf, 3, 12], np.float32)
    results = varlen_case(LENGTHS, heads=4, sink=sink, causal=True).check(implementation)
    assert not np.asarray(results["out"])[:, 1].any()
    assert np.asarray(results["d_sink"] != 0).tolist() == [False, False, True, True]


def test_loss_on_lse_alone(implementation):
    case = varlen_case(LENGTHS, causal=True)
    case.d_out[:], case.d_lse[:] = 0, 1
    assert np.asarray(case.check(implementation)["dq"]).any()


@pytest.mark.parametrize("rope_heads", [1, 2])
@pytest.mark.parametrize(
    ("dims", "nope"), [((192, 128), 128), ((96, 64), 64), ((256, 256), 192), ((128, 128), 72)], ids=str
)
def test_split_inputs(implementation, dims, nope, rope_heads):
    case = varlen_case(LENGTHS, heads=4, kv_heads=2, dims=dims, causal=True)
    k_rope = case.k[:, :rope_heads, nope:].copy()
    case.k[..., nope:] = k_rope
    results = case.run(
        implementation, q=(case.q[..., :nope], case.q[..., nope:]), k=(case.k[..., :nope], k_rope)
    )
    dk_nope, dk_rope = results.pop("dk")
    case.assert_matches(results | {"dq": jnp.concatenate(results["dq"], axis=-1)})
    exact, plain = case.expected()["dk"], case.expected(case.q.dtype)["dk"]
    oracle.assert_gradient_close(dk_nope, exact[..., :nope], plain[..., :nope])
    summed = (
        x[..., nope:].reshape(len(x), rope_heads, -1, dims[0] - nope).sum(axis=2) for x in (exact, plain)
    )
    oracle.assert_gradient_close(dk_rope, *summed)


def qkv_packed(q, k, v, cu_seqlens_qo, cu_seqlens_kv, **options):
    return jax_mla.flash_attn_varlen_qkvpacked_func(
        jnp.concatenate([q, k, v], -1), cu_seqlens_qo, 1, q.shape[-1], **options
    )


def kv_packed(q, k, v, cu_seqlens_qo, cu_seqlens_kv, **options):
    kv = jnp.concatenate([k, v], -1)
    return jax_mla.flash_attn_varlen_kvpacked_func(
        q, kv, cu_seqlens_qo, cu_seqlens_kv, 1, 1, q.shape[-1], **options
    )


@pytest.mark.parametrize("dims", [(192, 128), (96, 64)], ids=str)
@pytest.mark.parametrize("function", [qkv_packed, kv_packed])
def test_packed_forms(implementation, function, dims):
    case = varlen_case(LENGTHS, tokens=500, dims=dims, causal=True, window=100)
    case.function = function
    case.check(implementation)


@pytest.mark.parametrize("dims", DIMS, ids=str)
def test_flashmla_limits(implementation, dims):
    case = varlen_case([700, 300], dims=dims, spread=1, size=0.1, causal=True)
    results, exact = case.run(implementation), case.expected()
    for name in ("out", "dq", "dk", "dv"):
        oracle.assert_within_limits(results[name], exact[name], 1e-3, 8.01 / 128, 7e-6)
    oracle.assert_within_limits(results["lse"][:1000], exact["lse"][:1000], 1e-6, 2.01 / 65536, 1e-7)


@settings(max_examples=12)
@given(
    lengths=st.lists(
        st.tuples(*[st.integers(0, 200) | st.sampled_from([63, 64, 65, 128, 129])] * 2),
        min_size=3,
        max_size=3,
    ),
    spread=st.sampled_from([0.1, 4.0, 20.0]),
)
@pytest.mark.parametrize("masks", [{"causal": True}, {"window": 40}], ids=str)
def test_any_lengths(implementation, masks, lengths, spread):
    varlen_case(*zip(*lengths, strict=True), tokens=600, spread=spread, **masks).check(implementation)


@pytest.mark.parametrize("dims", DIMS, ids=str)
def test_more_items_than_blocks_and_repeatable_bits(implementation, dims):
    case = varlen_case(
        [257, 30, 380, 128] * 2, heads=24 if implementation == "cuda" else 2, dims=dims, causal=True
    )
    first = case.check(implementation, deterministic=True)
    atomic = case.check(implementation)
    for _ in range(10 if implementation == "cuda" else 1):
        again, atomic_again = case.run(implementation, deterministic=True), case.run(implementation)
        assert_same_bits(jax.tree.leaves(again), jax.tree.leaves(first))
        assert_same_bits(
            *([results[name] for name in ("out", "lse", "dk", "dv")] for results in (atomic, atomic_again))
        )


def test_f32_and_odd_dims_on_the_portable_path():
    varlen_case([700, 3], heads=3, dims=(20, 7), dtype=np.float32, softmax_scale=-0.2, causal=True).check(
        "xla"
    )


def test_hidden_tiles_are_skipped():
    ids = jnp.repeat(jnp.array([5, 1, 9, 3]), 256)[None]
    tags = visibility.Tags(ids, jnp.arange(1024)[None])
    classes = visibility.classify_tiles(tags, tags, MaskRule.from_arguments(True, None, None), 128, 128)
    np.testing.assert_array_equal(
        classes[0], np.kron(np.eye(4), [[visibility.MASKED, 0], [visibility.UNMASKED, visibility.MASKED]])
    )


def test_memory_is_linear_in_the_tokens(implementation):
    def temporary_bytes(tokens):
        def loss(q, k, v):
            return jax_mla.mla_attention(q, k, v, causal=True, implementation=implementation).sum()

        arrays = [jax.ShapeDtypeStruct((1, tokens, 4, dim), jnp.bfloat16) for dim in (192, 192, 128)]
        return (
            jax.jit(jax.grad(loss, (0, 1, 2))).lower(*arrays).compile().memory_analysis().temp_size_in_bytes
        )

    assert temporary_bytes(65536) <= 8.5 * temporary_bytes(8192)
