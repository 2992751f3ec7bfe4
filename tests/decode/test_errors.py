"""Wrong shapes and dtypes raise while tracing, and name the argument."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_mla


def bf16(*shape):
    return np.zeros(shape, jnp.bfloat16)


GOOD = {
    "q": bf16(2, 1, 4, 576),
    "k_cache": bf16(3, 8, 1, 576),
    "block_table": np.zeros((2, 1), int),
    "cache_seqlens": np.ones(2, int),
    "head_dim_v": 512,
}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"q": bf16(2, 4, 576)},
            ValueError,
            r"q has shape \(2, 4, 576\); expected \[batch, q_len, heads, dim\]",
        ),
        ({"q": np.zeros((2, 1, 4, 576), int)}, TypeError, "q has dtype int64"),
        ({"q": np.zeros((2, 1, 4, 576), np.float16)}, TypeError, "q is float16, k_cache is bfloat16"),
        ({"q": (bf16(2, 1, 4, 512), bf16(2, 1, 1, 64))}, ValueError, "rope part has shape.*heads=4"),
        ({"q": (bf16(2, 1, 4, 512), np.zeros((2, 1, 4, 64), np.float32))}, TypeError, "parts have dtypes"),
        ({"q": (bf16(2, 1, 4, 192),) * 3}, ValueError, "q has 3 parts"),
        ({"k_cache": bf16(3, 8, 576)}, ValueError, "k_cache has shape"),
        ({"k_cache": bf16(3, 8, 3, 576)}, ValueError, "dividing q's 4 heads"),
        ({"k_cache": bf16(3, 8, 1, 512)}, ValueError, "with a dim of 576"),
        ({"k_cache": bf16(3, 0, 1, 576)}, ValueError, "page_size, kv_heads and row of at least 1"),
        ({"block_table": np.zeros((3, 1), int)}, ValueError, "block_table has shape.*batch=2"),
        ({"block_table": np.zeros((2, 1))}, TypeError, "block_table has dtype float64"),
        ({"block_table": None, "k_cache": bf16(1, 8, 1, 576)}, ValueError, "one per request"),
        ({"cache_seqlens": None}, TypeError, "cache_seqlens is None"),
        ({"cache_seqlens": 5}, ValueError, "cache_seqlens has shape"),
        ({"head_dim_v": 640}, ValueError, "head_dim_v is 640"),
        ({"head_dim_v": 512.0}, TypeError, "head_dim_v is 512.0"),
        ({"attn_sink": np.zeros(3)}, ValueError, "attn_sink has shape.*heads=4"),
        ({"softmax_scale": np.nan}, ValueError, "softmax_scale is nan"),
        ({"is_fp8_kvcache": True}, ValueError, "is_fp8_kvcache is True"),
        ({"implementation": "triton"}, ValueError, "implementation is 'triton'"),
    ],
)
def test_wrong_arguments(change, error, message):
    with pytest.raises(error, match=message):
        jax_mla.flash_mla_with_kvcache(**GOOD | change)


@pytest.mark.parametrize(("name", "value"), [("softmax_scale", 0.1), ("causal", True), ("head_dim_v", 512)])
def test_static_arguments_cannot_be_traced(name, value):
    with pytest.raises(TypeError, match=f"(?s){name} is .* static under jit"):
        jax.jit(lambda traced: jax_mla.flash_mla_with_kvcache(**GOOD | {name: traced}))(value)


def test_size_limits_are_refused():
    table = jax.ShapeDtypeStruct((2, 2**27 + 1), jnp.int32)
    with pytest.raises(ValueError, match=r"max_pages \* page_size is .* the limit is 1,073,741,824"):
        jax.eval_shape(lambda table: jax_mla.flash_mla_with_kvcache(**GOOD | {"block_table": table}), table)


def test_plan_needs_the_row_count():
    with pytest.raises(TypeError, match="num_q_tokens_per_head_k is None"):
        jax_mla.get_mla_metadata(np.ones(2, int))
