"""Dense prefill under JAX's transforms, and sharded on 8 CPU devices."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import oracle
from support.meshes import MESH_KINDS, make_mesh, place, run_and_list_collectives
from support.prefill_cases import batched_case, varlen_case

import jax_mla
from jax_mla._core.masks import MaskRule
from jax_mla._prefill.call import Columns, PrefillOperands, PrefillSettings
from jax_mla._prefill.op import prefill

NAMES = ("out", "lse", "dq", "dk", "dv")


def with_gradients(attend, q, k, v, d_out, d_lse):
    results, pull_back = jax.vjp(attend, q, k, v)
    return dict(zip(NAMES, (*results, *pull_back((d_out, d_lse))), strict=True))


def attend(q, k, v, **options):
    out, _, lse = jax_mla.mla_attention(q, k, v, causal=True, return_stats=True, **options)
    return out, lse


def arrays_of(case):
    return case.q, case.k, case.v, case.d_out, case.d_lse


@pytest.mark.parametrize("transform", ["vmap of grad", "grad of vmap", "scan"])
def test_members_with_their_own_boundaries(implementation, transform):
    cases = [
        varlen_case(lengths, tokens=200, causal=True, seed=i)
        for i, lengths in enumerate([[150, 20], [3, 190]])
    ]
    cu_seqlens = np.stack([case.indices["cu_seqlens_qo"] for case in cases])
    arrays = [np.stack(parts) for parts in zip(*map(arrays_of, cases), strict=True)]

    def varlen(cu, q, k, v):
        return jax_mla.flash_attn_varlen_func(q, k, v, cu, cu, causal=True, implementation=implementation)

    if transform == "vmap of grad":
        results = jax.vmap(lambda cu, *x: with_gradients(functools.partial(varlen, cu), *x))(
            cu_seqlens, *arrays
        )
    elif transform == "grad of vmap":
        results = with_gradients(functools.partial(jax.vmap(varlen), cu_seqlens), *arrays)
    else:
        results = with_gradients(
            lambda *x: jax.lax.map(lambda member: varlen(*member), (cu_seqlens, *x)), *arrays
        )
    for i, case in enumerate(cases):
        case.assert_matches({name: result[i] for name, result in results.items()})


@pytest.mark.parametrize("mapped", ["q", "sink"])
def test_partial_vmap(implementation, mapped):
    cases = [batched_case(1, 70, causal=True, sink=np.array([1, 9], np.float32)) for _ in range(2)]
    setattr(cases[1], mapped, -getattr(cases[1], mapped))

    def run(q, sink):
        function = functools.partial(attend, attn_sink=sink, implementation=implementation)
        return with_gradients(function, q, *arrays_of(cases[0])[1:])

    inputs = {
        "q": cases[0].q,
        "sink": cases[0].sink,
        mapped: np.stack([getattr(case, mapped) for case in cases]),
    }
    results = jax.vmap(run, (0, None) if mapped == "q" else (None, 0))(*inputs.values())
    for i, case in enumerate(cases):
        case.assert_matches({name: result[i] for name, result in results.items()})


def test_jacrev(implementation):
    case = batched_case(1, 5, heads=1, dims=(8, 8), causal=True)
    jacobian = jax.jacrev(lambda q: attend(q, case.k, case.v, implementation=implementation)[1])(case.q)
    case.d_out[:] = 0
    for token in range(5):
        case.d_lse[0, :, 0] = np.arange(5) == token
        case.assert_matches({"dq": jacobian[0, token, 0]})


def test_other_derivatives_are_refused(implementation):
    case = batched_case(1, 5)

    def loss(q):
        return attend(q, case.k, case.v, implementation=implementation)[1].sum()

    q = jnp.asarray(case.q)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(loss, (q,), (q,))
    # While it checks for leaks, JAX replaces this error with one of its own.
    with jax.check_tracer_leaks(False), pytest.raises(NotImplementedError, match="only first derivatives"):
        jax.grad(lambda q: jax.grad(loss)(q).sum())(q)


def lower_for_cuda(function, *shapes):
    arrays = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    return jax.jit(function).trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(("names", "forward_calls"), [((), 2), (("jax_mla",), 1)])
def test_remat_policy_keeps_the_forward_kernel_from_running_again(built_extension, names, forward_calls):
    @functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names(*names))
    def layer(x):
        return jax_mla.mla_attention(2 * x, x, x, causal=True)

    def count(jaxpr):
        own = sum(e.params.get("target_name") == "jax_mla_prefill_forward" for e in jaxpr.eqns)
        return own + sum(map(count, jax.extend.core.subjaxprs(jaxpr)))

    traced = jax.make_jaxpr(jax.value_and_grad(lambda x: layer(x).sum()))(
        jnp.zeros((1, 64, 2, 128), jnp.bfloat16)
    )
    assert count(traced.jaxpr) == forward_calls


def test_split_and_packed_inputs_are_read_in_place(built_extension):
    def split(q, q_rope, k, k_rope):
        return jax_mla.mla_attention((q, q_rope), (k, k_rope), k)

    def packed(qkv):
        return jax_mla.flash_attn_varlen_qkvpacked_func(qkv, np.array([0, 64]), 64, 192)

    texts = [lower_for_cuda(split, (1, 64, 2, 128), (1, 64, 2, 64), (1, 64, 2, 128), (1, 64, 1, 64))]
    for text in [*texts, lower_for_cuda(packed, (64, 2, 512))]:
        assert "custom_call @jax_mla_prefill_forward" in text
        assert not re.search(r"stablehlo\.(concatenate|slice).*xbf16>", text)


SPEC = P("data", None, "model")


@pytest.mark.parametrize("kind", MESH_KINDS)
def test_sharded_over_batch_and_heads(kind):
    ids = np.random.default_rng(0).integers(0, 2, (2, 40))
    case = batched_case(2, 40, heads=8, kv_heads=4, causal=True, segment_ids=ids)
    arrays = place(make_mesh(kind), (ids, *arrays_of(case)), [P("data"), *[SPEC] * 5])
    results, collectives = run_and_list_collectives(
        lambda ids, *x: with_gradients(functools.partial(attend, segment_ids=ids), *x), *arrays
    )
    case.assert_matches(jax.device_get(results))
    assert not collectives


@pytest.mark.parametrize("kind", [*MESH_KINDS, "manual"])
def test_shared_operands_need_only_a_sum(kind):
    case = batched_case(2, 40, heads=8, causal=True, sink=np.linspace(0, 9, 8, dtype=np.float32))
    case.k[..., 128:] = case.k[:, :, :1, 128:]
    specs = (SPEC, SPEC, P("data"), SPEC, P("model"))
    mesh = make_mesh("explicit" if kind == "manual" else kind)

    def layer(q, k, k_rope, v, sink):
        return attend(q, (k, k_rope), v, attn_sink=sink)

    def step(d_out, d_lse, *inputs):
        function = (
            jax.shard_map(layer, mesh=mesh, in_specs=specs, out_specs=SPEC) if kind == "manual" else layer
        )
        return jax.vjp(function, *inputs)[1]((d_out, d_lse))

    arrays = (case.d_out, case.d_lse, case.q, case.k[..., :128], case.k[:, :, :1, 128:], case.v, case.sink)
    gradients, collectives = run_and_list_collectives(step, *place(mesh, arrays, (SPEC, SPEC, *specs)))
    dq, _, dk_rope, dv, d_sink = jax.device_get(gradients)
    assert collectives == {"all-reduce"}
    case.assert_matches({"dq": dq, "dv": dv, "d_sink": d_sink})
    exact = case.expected()["dk"][..., 128:].sum(axis=2, keepdims=True)
    assert np.linalg.norm(dk_rope - exact) < 0.02 * np.linalg.norm(exact)


def check_sharded(case, kind, query_spec, key_spec):
    """Returns the results, and the collectives that they took."""
    mesh = make_mesh(kind)
    names = ("q", "d_out", "d_lse", "k", "v")
    arrays = place(mesh, [getattr(case, name) for name in names], [query_spec] * 3 + [key_spec] * 2)
    results, collectives = run_and_list_collectives(
        lambda *x: dataclasses.replace(case, **dict(zip(names, x, strict=True))).run(None), *arrays
    )
    case.assert_matches(jax.device_get(results))
    for name in ("out", "dq"):
        assert results[name].sharding.is_equivalent_to(NamedSharding(mesh, query_spec), case.q.ndim)
    return collectives


SEQUENCE = P("data", "model")
ZIGZAG = np.r_[0:5, 35:40, 5:10, 30:35, 10:15, 25:30, 15:25]


@pytest.mark.parametrize("kind", MESH_KINDS)
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"causal": True, "kv_len": 56, "sink": np.array([1, 9], np.float32)},
        {"window": 7, "segment_ids": [np.arange(40) // 15] * 2},
        {"causal": True, "positions": [ZIGZAG] * 2},
    ],
    ids=lambda arguments: " ".join(arguments),
)
def test_sharded_queries_mask_by_global_position(kind, arguments):
    assert check_sharded(batched_case(2, 40, **arguments), kind, SEQUENCE, P("data")) == {"all-reduce"}


@pytest.mark.parametrize("kind", MESH_KINDS)
def test_sharded_keys_are_gathered_where_heads_are_too_few(kind):
    assert "all-gather" in check_sharded(batched_case(2, 40, causal=True), kind, SEQUENCE, SEQUENCE)


def test_sharded_keys_are_gathered_where_that_moves_less():
    case = batched_case(2, 40, heads=32, kv_heads=4, dims=(16, 8), causal=True)
    mesh = make_mesh("explicit")
    arrays = place(mesh, (case.q, case.k, case.v), [SEQUENCE] * 3)
    (out, lse), collectives = run_and_list_collectives(attend, *arrays)
    case.assert_matches(jax.device_get({"out": out, "lse": lse}))
    assert collectives == {"all-gather"}


@pytest.mark.parametrize("kind", MESH_KINDS)
def test_the_sequence_is_traded_for_heads(kind):
    shape = {"heads": 8, "dims": (16, 8), "causal": True}
    assert check_sharded(batched_case(2, 40, **shape), kind, SEQUENCE, SEQUENCE) == {"all-to-all"}
    tokens = P(("data", "model"))
    assert check_sharded(varlen_case([3, 0, 20, 9], tokens=40, **shape), kind, tokens, tokens) == {
        "all-to-all"
    }


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize(
    ("heads", "spec"),
    [(8, P(None, "model", "data")), (4, P(None, ("data", "model")))],
    ids=["both", "in part"],
)
def test_trading_beside_other_mesh_axes(kind, heads, spec):
    tags = {"segment_ids": [np.arange(40) // 15], "positions": [ZIGZAG]}
    sink = np.linspace(0, 9, heads, dtype=np.float32)
    case = batched_case(1, 40, heads=heads, dims=(16, 8), causal=True, sink=sink, **tags)
    assert "all-to-all" in check_sharded(case, kind, spec, spec)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("nope", [64, 8], ids=["read in place", "joined"])
def test_trading_with_a_shared_rope_part(kind, nope):
    case = batched_case(2, 40, heads=8, dims=(nope + 8, 8), causal=True)
    case.k[..., nope:] = case.k[:, :, :1, nope:]
    arrays = (case.q, case.k[..., :nope], case.k[:, :, :1, nope:], case.v, case.d_out, case.d_lse)
    specs = [P(None, "model", "data")] * 6
    specs[2] = P(None, "model")
    step = jax.jit(lambda q, k, k_rope, *others: with_gradients(attend, q, (k, k_rope), *others))
    results = jax.device_get(step(*place(make_mesh(kind), arrays, specs)))
    (dk, dk_rope), exact = results.pop("dk"), case.expected()["dk"]
    case.assert_matches(results)
    for part, wanted in ((dk, exact[..., :nope]), (dk_rope, exact[..., nope:].sum(axis=2, keepdims=True))):
        assert np.linalg.norm(oracle.f64(part) - wanted) < 0.02 * np.linalg.norm(wanted)


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_a_gradient_at_128k_tokens_takes_under_10_gib_on_8_devices(axis_type):
    sharding = NamedSharding(
        jax.make_mesh((8,), ("x",), (axis_type,), devices=jax.devices("cpu")), P(None, "x")
    )
    arrays = [
        jax.ShapeDtypeStruct((1, 2**17, 128, dim), jnp.bfloat16, sharding=sharding) for dim in (192, 192, 128)
    ]
    loss = lambda *x: jax_mla.mla_attention(*x, causal=True).sum()
    with jax.set_mesh(sharding.mesh):
        compiled = jax.jit(jax.grad(loss, (0, 1, 2))).lower(*arrays).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10 * 2**30
    assert all(x.is_equivalent_to(sharding, 4) for x in compiled.output_shardings)


@pytest.mark.parametrize("kind", MESH_KINDS)
def test_one_kv_head_needs_only_a_sum(kind):
    case = batched_case(2, 40, heads=8, kv_heads=1, causal=True)
    assert check_sharded(case, kind, SPEC, P("data")) == {"all-reduce"}


@pytest.mark.parametrize("kind", MESH_KINDS)
def test_vmap_of_gradients_with_sharded_queries(kind):
    case = batched_case(2, 40, causal=True)
    specs = [
        P("data", None, "model"),
        P("data"),
        P("data"),
        P("data", None, "model"),
        P("data", None, "model"),
    ]
    arrays = place(make_mesh(kind), [x[:, None] for x in arrays_of(case)], specs)
    results = jax.jit(jax.vmap(functools.partial(with_gradients, attend)))(*arrays)
    case.assert_matches({name: np.asarray(result)[:, 0] for name, result in results.items()})


@pytest.mark.parametrize("kind", MESH_KINDS)
@pytest.mark.parametrize("masks", [{"causal": True}, {"window": 5}], ids=str)
def test_varlen_sharded_over_tokens(kind, masks):
    case = varlen_case([3, 0, 20, 9, 4], [9, 2, 20, 5, 0], tokens=40, **masks)
    assert check_sharded(case, kind, P(("data", "model")), P()) == {"all-reduce"}


@pytest.mark.parametrize("kind", MESH_KINDS)
@pytest.mark.parametrize("heads", [2, 4], ids=["gathered", "traded"])
def test_packed_rows_sharded_over_tokens(kind, heads):
    case = varlen_case([3, 0, 20, 9], tokens=40, heads=heads, causal=True)

    def step(qkv, d_out, d_lse):
        boundaries = case.indices["cu_seqlens_qo"]
        attend = lambda x: jax_mla.flash_attn_varlen_qkvpacked_func(x, boundaries, None, 192, causal=True)
        (out, _), pull_back = jax.vjp(attend, qkv)
        return out, *jnp.split(*pull_back((d_out, d_lse)), [192, 384], axis=-1)

    arrays = (np.concatenate([case.q, case.k, case.v], axis=-1), case.d_out, case.d_lse)
    mesh = make_mesh(kind)
    results = jax.jit(step)(*place(mesh, arrays, [P("model")] * 3))
    case.assert_matches(dict(zip(("out", "dq", "dk", "dv"), jax.device_get(results), strict=True)))
    assert results[0].sharding.is_equivalent_to(NamedSharding(mesh, P("model")), 3)


@pytest.mark.parametrize("form", ["varlen", "segments"])
def test_each_shard_of_the_queries_in_turn(implementation, form):
    """What the devices run when the sequence is sharded. Whole tiles of keys go unseen."""
    masks = {"causal": True, "window": 200}
    if form == "varlen":
        case = varlen_case([100, 0, 500, 150], [300, 7, 450, 0], tokens=768, **masks)
        whole = {
            "cu_seqlens_q": case.indices["cu_seqlens_qo"][None],
            "cu_seqlens_kv": case.indices["cu_seqlens_kv"][None],
        }
    else:
        case = batched_case(1, 768, segment_ids=[np.arange(768) // 500], **masks)
        whole = dict.fromkeys(("q_segments", "kv_segments"), case.indices["segment_ids"])
    q, k, v, d_out, d_lse = (
        jnp.asarray(x[None] if form == "varlen" else x)
        for x in (case.q, case.k, case.v, case.d_out, case.d_lse)
    )
    columns = Columns(0, 192), Columns(0, 192), Columns(0, 128)
    rule = MaskRule.from_arguments(True, 200, None)
    settings = PrefillSettings(*columns, 192, 192**-0.5, rule, False, ("lse",), form == "segments")

    def on_shard(first):
        own = slice(first, first + 256)
        operands = {name: array[:, own] if name == "q_segments" else array for name, array in whole.items()}
        operands["query_shard"] = np.array([first, 768], np.int32)
        (out, _), pull_back = jax.vjp(
            lambda x: prefill(PrefillOperands(**operands, **x), settings, implementation),
            {"q": q[:, own], "k": k, "v": v},
        )
        return {"out": out} | {
            f"d{name}": x for name, x in pull_back((d_out[:, own], d_lse[:, own]))[0].items()
        }

    # One device holds all the shards here, which must not pass for a mesh.
    with jax.set_mesh(jax.make_mesh((1,), ("shard",), (AxisType.Auto,))):
        parts = [on_shard(first) for first in (0, 256, 512)]
    results = {name: np.concatenate([part[name] for part in parts], axis=1) for name in ("out", "dq")}
    results |= {name: sum(oracle.f64(part[name]) for part in parts).astype(q.dtype) for name in ("dk", "dv")}
    case.assert_matches({name: x[0] if form == "varlen" else x for name, x in results.items()})
