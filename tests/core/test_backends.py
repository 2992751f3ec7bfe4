"""Choosing a back end, lowering for CUDA on any machine, and living without the extension."""

import re
import types
import warnings
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.decode_cases import make_case

import jax_mla
from jax_mla._core import backend, extension


def lower_decode(platform, implementation=None, batch=4, heads=16, wrap=lambda f: f, leading=(), **options):
    def step(q_nope, q_rope, cache, table, lengths):
        plan = jax_mla.get_mla_metadata(lengths, heads)
        q = (q_nope, q_rope)
        return jax_mla.flash_mla_with_kvcache(
            q, cache, table, lengths, 512, *plan, implementation=implementation, **options
        )

    shapes = [(*leading, batch, 1, heads, 512), (*leading, batch, 1, heads, 64), (99, 64, 1, 576)]
    arrays = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    arrays += [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in [(batch, 8), (batch,)]]
    return jax.jit(wrap(step)).trace(*arrays).lower(lowering_platforms=(platform,))


@pytest.mark.parametrize("choice", [None, "cuda"])
def test_lowering_for_cuda_calls_the_kernels(built_extension, choice):
    text = lower_decode("cuda", choice).as_text()
    assert text.count("custom_call @jax_mla_decode") == text.count("custom_call @jax_mla_plan") == 1
    assert "concatenate" not in text
    assert "stablehlo.while" not in text


def test_vmap_is_one_launch_on_the_same_cache(built_extension):
    text = lower_decode("cuda", wrap=lambda f: jax.vmap(f, (0, 0, None, None, None)), leading=(3,)).as_text()
    (call,) = re.findall(r"custom_call @jax_mla_decode.*", text)
    assert "tensor<12x1x16x512xbf16>" in call
    assert "tensor<99x64x1x576xbf16>" in call


def test_vmap_with_a_shared_prefix_leaves_the_cache_alone(built_extension):
    wrap = lambda step: jax.vmap(step, (0, 0, None, None, None))
    text = lower_decode("cuda", wrap=wrap, leading=(3,), shared_prefix_len=160).as_text()
    (call,) = re.findall("@jax_mla_decode.*", text)
    assert "tensor<99x64x1x576xbf16>" in call


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize("batch", [1, 70000])
def test_scratch_is_bounded(built_extension, batch, invariant):
    text = lower_decode("cuda", batch=batch, heads=128, enable_batch_invariant=invariant).as_text()
    assert int(re.search(r"custom_call @jax_mla_decode.*tensor<(\d+)xui8>", text)[1]) < (
        150e6 if invariant else 64 * 2**20
    )


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_other_platforms_take_the_portable_path(platform):
    assert "@jax_mla_" not in lower_decode(platform).as_text()


def test_demanding_kernels_on_a_cpu_raises(built_extension):
    with pytest.raises(ValueError, match="runs on cpu, not on an NVIDIA GPU"):
        lower_decode("cpu", "cuda")


def test_cache_is_not_copied(gpu):
    assert not re.search(r"= bf16\[99,64,1,576\]\S* (?!parameter)", lower_decode("cuda").compile().as_text())


@pytest.mark.parametrize(
    ("shape", "options", "reason"),
    [
        ({"dtype": np.float32}, {}, "q is float32"),
        ({"dims": (192, 128)}, {}, "not 192/128"),
        ({"row": 580}, {}, "multiple of 8"),
        ({}, {"softmax_scale": -0.05}, "positive softmax_scale"),
    ],
)
def test_unsupported_calls_raise_or_warn_once(monkeypatch, shape, options, reason):
    case = make_case([10], **shape)
    with pytest.raises(ValueError, match=reason):
        case.run("cuda", **options)
    monkeypatch.setattr(extension, "nvidia_devices", lambda: [SimpleNamespace(compute_capability="9.0")])
    backend._warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        case.check(None, **options)
        case.check(None, **options)
    assert [reason in str(warning.message) for warning in caught] == [True]
    assert caught[0].filename.endswith("decode_cases.py")


def missing():
    raise ImportError("no such module")


def stand_in(**changes):
    members = {"jaxlib_version": "0.10.2", "driver_is_too_old": lambda: False, "handlers": {}}
    return lambda: types.SimpleNamespace(**members | changes)


@pytest.mark.filterwarnings("ignore:jax_mla")
@pytest.mark.parametrize(
    ("kernels", "capability", "reason"),
    [
        (missing, "9.0", "did not load"),
        (stand_in(jaxlib_version="99.0.0"), "9.0", "upgrade JAX"),
        (stand_in(), "7.5", "need compute capability 8.0"),
        (stand_in(driver_is_too_old=lambda: True), "9.0", "driver for CUDA 13"),
    ],
)
def test_unusable_extension_leaves_the_portable_path(monkeypatch, kernels, capability, reason):
    device = types.SimpleNamespace(compute_capability=capability, device_kind="Some GPU")
    monkeypatch.setattr(extension, "kernels", kernels)
    monkeypatch.setattr(extension, "nvidia_devices", lambda: [device])
    monkeypatch.setattr(extension, "why_unavailable", extension.why_unavailable.__wrapped__)
    case = make_case([10])
    with pytest.raises(ValueError, match=reason):
        case.run("cuda")
    case.check(None, *case.plan())
