"""The fused steps under JAX's transforms, and on meshes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from support.fused_cases import normal, rotation
from support.meshes import MESH_KINDS, make_mesh, place, run_and_list_collectives
from support.oracle import f64

import jax_mla

TURN, SLOTS = rotation(4, 32, "deinterleaved"), np.array([9, 2, -1, 14], np.int32)
NOPE, ROPE, K_UP, WEIGHT = normal(4, 8, 32), normal(4, 8, 64), normal(512, 8, 32), normal(512)
LATENT, K_PE = normal(4, 512), normal(4, 64)


def step(nope, rope, k_up, latent, cache, implementation=None):
    (nope, rope), cache = jax_mla.concat_and_cache_mla_rope_fused(
        (nope, rope),
        latent,
        K_PE,
        cache,
        SLOTS,
        TURN,
        kv_norm=jax_mla.Norm(WEIGHT),
        k_up=k_up,
        implementation=implementation,
    )
    return jax_mla.expand_values(nope, k_up, prefetch=k_up, implementation=implementation), rope, cache


def arguments(kv_format="bf16"):
    return NOPE, ROPE, K_UP, LATENT, np.asarray(jax_mla.init_kv_cache(4, 4, kv_format=kv_format))


def assert_alike(actual, expected):
    for found, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        if found.dtype == np.uint8:
            found, wanted = (jax_mla.dequantize_k_cache(np.asarray(cache)) for cache in (found, wanted))
        assert np.linalg.norm(f64(found) - f64(wanted)) <= 4e-3 * np.linalg.norm(f64(wanted))


@pytest.fixture(params=[None, "xla"])
def run(request):
    return functools.partial(step, implementation=request.param)


def test_mapping_some_arguments(run):
    *queries, _, cache = arguments("v32")
    latents = normal(2, 4, 512)
    mapped = jax.jit(jax.vmap(run, (None, None, None, 0, None)))(*queries, latents, cache)
    for i, latent in enumerate(latents):
        assert_alike([x[i] for x in mapped], jax.jit(run)(*queries, latent, cache))


def test_scanning_over_layers(run):
    stacked = [np.stack([x, x]) for x in arguments()]
    _, results = jax.lax.scan(lambda _, layer: (None, run(*layer)), None, stacked)
    assert_alike([x[1] for x in results], jax.jit(run)(*arguments()))


@pytest.mark.parametrize("kv_format", ["bf16", "v32"])
def test_derivatives_are_those_of_the_portable_path(kv_format):
    *values, cache = arguments(kv_format)

    def loss(values, implementation):
        results = jax.checkpoint(functools.partial(step, implementation=implementation))(*values, cache)
        return sum(jnp.square(x.astype(jnp.float32)).sum() for x in results)

    found, wanted = (jax.jit(jax.grad(loss), static_argnums=1)(values, way) for way in (None, "xla"))
    assert_alike(found, wanted)
    # A rotation keeps lengths, and quantised rows pass nothing back.
    assert_alike(found[1], 2 * f64(ROPE))
    assert f64(found[3]).any() == (kv_format == "bf16")


HEADS = P(None, "model")
SPECS = {
    "heads": (HEADS, HEADS, HEADS, P(), P()),
    "pages": (HEADS, HEADS, HEADS, P(), P("data")),
    "tokens": (P("data", "model"), P("data", "model"), HEADS, P("data"), P()),
}


@pytest.mark.parametrize("kind", MESH_KINDS)
@pytest.mark.parametrize("divided", SPECS)
def test_meshes(run, kind, divided):
    mesh = make_mesh(kind)
    placed = place(mesh, arguments("v32"), SPECS[divided])
    with jax.set_mesh(mesh):
        results, collectives = run_and_list_collectives(run, *placed)
    assert_alike(results, jax.jit(run)(*arguments("v32")))
    assert collectives <= ({"all-gather"} if divided == "tokens" else set())
    for result, argument in zip(results, (placed[0], placed[1], placed[4]), strict=True):
        assert result.sharding.is_equivalent_to(argument.sharding, result.ndim)


@pytest.mark.parametrize("kind", MESH_KINDS)
def test_projections_without_heads_share_a_launch_on_a_mesh(built_extension, kind):
    members, bias = np.arange(32).reshape(4, 8) - 3, normal(4, 2, 128)

    def steps(latent, state, rows, keys):
        write = functools.partial(jax_mla.Projection, slot_mapping=SLOTS, dtype=latent.dtype)
        return jax_mla.finish_projections(
            jax_mla.Projection(latent, jax_mla.Norm(WEIGHT)),
            write((latent, K_PE), rotation=TURN, k_cache=rows),
            write(jax_mla.Pooled(state, members, bias), k_cache=keys),
        )

    keys = np.asarray(jax_mla.init_kv_cache(4, 4, kv_format="index_fp8"))
    arrays, mesh = (LATENT, normal(32, 2, 256, dtype=np.float32), arguments("v32")[-1], keys), make_mesh(kind)
    placed = place(mesh, arrays, (P("data"), P("data"), P("model"), P()))
    with jax.set_mesh(mesh):
        results = jax.jit(steps)(*placed)
        assert str(jax.make_jaxpr(steps)(*placed)).count("custom_jvp_call") == 1
    assert_alike(results, jax.jit(steps)(*arrays))
    assert results[1].sharding.is_equivalent_to(placed[2].sharding, 4)


def test_a_cache_keeps_its_type_on_a_mesh_of_one_device():
    def write_thrice(*arrays):
        cache = step(*arrays)[2]
        copied = jax_mla.copy_cache_rows(arrays[-1], SLOTS, SLOTS)
        return cache, copied, jax_mla.concat_and_cache_mla(LATENT, K_PE, arrays[-1], SLOTS)

    with jax.set_mesh(jax.make_mesh((1,), ("model",))):
        *values, cache = arguments("v32")
        traced = jax.make_jaxpr(write_thrice)(*values, jax.device_put(cache, P("model")))
    assert traced.out_avals == [traced.in_avals[-1]] * 3


def test_inside_shard_map_the_cache_does_not_vary_with_the_queries(run):
    mesh = make_mesh("auto")
    on_shards = jax.shard_map(run, mesh=mesh, in_specs=SPECS["heads"], out_specs=(HEADS, HEADS, P()))
    assert_alike(jax.jit(on_shards)(*place(mesh, arguments(), SPECS["heads"])), jax.jit(run)(*arguments()))


def test_a_gpu_gets_one_kernel_for_queries_and_rows(built_extension):
    arrays = arguments("v32")
    with jax.sharding.use_abstract_mesh(
        jax.sharding.AbstractMesh((1,), ("device",), (jax.sharding.AxisType.Auto,))
    ):
        text = jax.jit(step).trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()
    assert [text.count(f"@jax_mla_{name}") for name in ("finish_projections", "expand_values")] == [1, 1]
    assert "scatter" not in text
    assert "dot_general" not in text


def test_a_donated_cache_is_written_in_place(gpu):
    *values, cache = map(jnp.asarray, arguments("v32"))
    address = cache.unsafe_buffer_pointer()
    assert jax.jit(step, donate_argnums=4)(*values, cache)[2].unsafe_buffer_pointer() == address
