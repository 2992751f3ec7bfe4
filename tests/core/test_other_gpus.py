"""A sample of the kernels for other GPUs than Hopper. Under JAX_MLA_KERNELS=sm80, all tests run them."""

import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import mask_cases as masks
from support import sparse_cases as sparse
from support import top_k_cases
from support import training_cases as training
from support.decode_cases import check_ragged, make_case, spoil_unseen
from support.format_oracle import BF16, DIMS, E4M3
from support.indexer_cases import integer_case
from support.invariance import check_invariance, check_ragged_invariance
from support.prefill_cases import batched_case, varlen_case

import jax_mla
from jax_mla._core import backend, extension


@pytest.fixture
def forced(monkeypatch):
    monkeypatch.setenv("JAX_MLA_KERNELS", "sm80")
    jax.clear_caches()  # The choice is made while tracing.
    yield
    jax.clear_caches()


@pytest.fixture
def on_gpu(forced, gpu):
    pass


# The driver compiles these kernels on first use, which takes a while.
dense, sparse_group = pytest.mark.xdist_group("sm80 dense"), pytest.mark.xdist_group("sm80 sparse")
prefill = pytest.mark.xdist_group("sm80 prefill")


@dense
@pytest.mark.memcheck
@pytest.mark.parametrize(
    "shape",
    [
        {"heads": 1},
        {"heads": 128, "q_len": 2},
        {"heads": 40, "dims": (288, 256), "page_size": 1},
        {"heads": 20, "kv_heads": 2, "dims": (512, 512), "dtype": np.float16, "q_len": 3},
    ],
    ids=str,
)
def test_cuda_dense_decode(on_gpu, shape):
    case = make_case([3000, 0, 70, 1], **shape)
    case.check("cuda", *case.plan(), causal=True, attn_sink=np.linspace(-5, 20, shape["heads"]))
    split = (case.q[..., : case.dim_v - 64], case.q[..., case.dim_v - 64 :])
    results = jax_mla.flash_mla_with_kvcache(
        split, case.cache, case.table, case.lengths, case.dim_v, implementation="cuda"
    )
    case.assert_matches(results)


@dense
def test_cuda_masks_ragged_queries_and_invariance(on_gpu):
    options = masks.MASKS["all"]
    spoil_unseen(masks.small_case(heads=40), **options).check("cuda", **options)
    check_ragged("cuda", masks.small_case(heads=40), np.array([2, 3, 5, 10, 14]), **options)
    check_invariance("cuda", make_case([5000, 0, 700, 31], heads=64))
    check_ragged_invariance("cuda")


@sparse_group
@pytest.mark.memcheck
@pytest.mark.parametrize("kv_format", ["bf16", *DIMS])
def test_cuda_sparse_decode(on_gpu, kv_format):
    keys = sparse.make_keys((3, 2, 333), kv_format, page_size=53)
    q = sparse.make_q(keys, 40)
    sparse.assert_matches(sparse.decode("cuda", q, keys), q, keys)


@sparse_group
def test_cuda_second_cache_and_sparse_prefill(on_gpu):
    sparse.check_second_cache_lengths_and_sink("cuda", ("v4", "v41_fp4"), 128)
    sparse.check_prefill("cuda", "bf16", 576, 128)
    sparse.check_prefill("cuda", "fp16", 512, 3)


@sparse_group
def test_cuda_every_fp8_code_and_an_fp8_query(on_gpu):
    cache = np.zeros((256, 1, 1, 288), np.uint8)
    cache[:, 0, 0, :2] = np.arange(256)[:, None]
    codes = cache.view(jnp.float8_e4m3fn)
    q = jnp.zeros((256, 1, 1, 288), jnp.float8_e4m3fn)
    out, _ = jax_mla.flash_mla_with_kvcache(
        q, codes, None, None, 256, indices=np.arange(256)[:, None, None], implementation="cuda"
    )
    np.testing.assert_array_equal(out[..., :2].astype(np.float32), codes[..., :2].astype(np.float32))


@sparse_group
@pytest.mark.filterwarnings("ignore:jax_mla is using its slower")
def test_sparse_gradients_take_the_portable_path(on_gpu):
    case = training.make_case()
    case.assert_matches(training.gradients(None, *case.arrays()))


@prefill
@pytest.mark.memcheck
@pytest.mark.parametrize("dims", [(192, 128), (96, 64), (256, 256)], ids=str)
def test_cuda_dense_prefill(on_gpu, dims):
    one_long = batched_case(1, 300, 1600, dims=dims, heads=4, kv_heads=2, causal=True)
    one_long.check("cuda")  # Long enough for the fused backward pass.
    varlen_case([300, 0, 1, 129], dims=dims, dtype=np.float16, window=70).check("cuda")
    batched_case(1, 300, dims=dims, segment_ids=[np.arange(300) // 70]).check("cuda")


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("q_len", "heads", "dtype", "kv_format"), [(1, 64, E4M3, "index_fp8"), (5, 32, BF16, "bfloat16")]
)
def test_cuda_indexer_and_top_k(on_gpu, q_len, heads, dtype, kv_format):
    case = integer_case(q_len=q_len, heads=heads, dtype=dtype)
    np.testing.assert_array_equal(case.run("cuda", case.paged(kv_format)), case.expected())
    top_k_cases.check("cuda", top_k_cases.hard_rows(70001), 2048)


def test_hopper_kernels_are_refused_or_replaced(built_extension, forced, monkeypatch):
    q, weights, indices = np.ones((1, 2, 32), BF16), np.ones((1, 2), np.float32), [[0]]
    with pytest.raises(ValueError, match=r"needs a Hopper GPU .* JAX_MLA_KERNELS is sm80"):
        jax_mla.indexer_scores(q, q[0], weights, indices, implementation="cuda")
    scores = jax.ShapeDtypeStruct((1, 2**18 + 1), np.float32)
    with pytest.raises(ValueError, match="needs a Hopper GPU for rows of 262,145 scores"):
        jax.eval_shape(lambda x: jax_mla.top_k_indices(x, 2, implementation="cuda"), scores)
    backend._warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert jax_mla.indexer_scores(q, q[0], weights, indices).tolist() == [[64]]
    assert len(caught) == bool(extension.nvidia_devices())
    monkeypatch.setenv("JAX_MLA_KERNELS", "ampere")
    with pytest.raises(ValueError, match="JAX_MLA_KERNELS is 'ampere'"):
        jax_mla.indexer_scores(q, q[0], weights, indices)


def test_lowering_leaves_out_the_planner(built_extension, forced):
    def step(q, cache, table, lengths):
        cache = jax_mla.concat_and_cache_mla(q[:, 0, 0], None, cache, lengths)
        return jax_mla.flash_mla_with_kvcache(
            q, cache, table, lengths, 512, *jax_mla.get_mla_metadata(lengths, 16)
        )

    case = make_case([10])
    traced = jax.jit(step).trace(
        case.q, jax_mla.quantize_k_cache(case.cache, "v32"), case.table, case.lengths
    )
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert re.findall(r"custom_call @jax_mla_(\w+)", text).count("decode") == 1
    assert set(re.findall(r"custom_call @jax_mla_(\w+)", text)) <= {"decode", "write_rows"}
