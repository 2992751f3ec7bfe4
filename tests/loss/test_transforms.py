"""The indexer's loss under JAX's transforms, and on meshes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from support import oracle
from support.loss_cases import SCALE, Case, count_kernels, losses_and_gradients
from support.meshes import MESH_KINDS, make_mesh

import jax_mla

FORMS = {"visible": {}, "chosen": {"topk": 7}, "gathered": {"topk": 7, "kv_heads": 1}}
all_forms = pytest.mark.parametrize("form", FORMS)


def small_case(form, **sizes):
    return Case.random(**{"q_len": 12, "kv_len": 20} | FORMS[form] | sizes)


def total(learned, attention, keys, implementation="xla"):
    options = {"softmax_scale": SCALE, "causal": True, "implementation": implementation}
    return jax_mla.indexer_loss(*learned, *attention, **keys, **options).sum()


@all_forms
def test_vmap(implementation, form):
    case = small_case(form)
    case.assert_matches(
        jax.vmap(functools.partial(losses_and_gradients, implementation=implementation))(*case.arguments())
    )


@all_forms
def test_jacrev_maps_only_the_cotangent(implementation, form):
    case = small_case(form)
    (index_q, index_k, weights), attention, d_losses, keys = case.arguments()
    options = {"softmax_scale": SCALE, "causal": True, "implementation": implementation}
    losses = lambda k: jax_mla.indexer_loss(index_q, k, weights, *attention, **keys, **options)
    dk = np.tensordot(d_losses, oracle.f64(jax.jit(jax.jacrev(losses))(index_k)))
    np.testing.assert_allclose(dk, case.expected()[2], atol=0.01)


@all_forms
def test_the_attention_gets_no_gradient(form):
    learned, attention, _, keys = small_case(form).arguments()
    assert not any(np.any(x) for x in jax.tree.leaves(jax.jit(jax.grad(total, 1))(learned, attention, keys)))


@pytest.mark.parametrize("form", ["visible", "chosen"])
def test_second_derivatives_are_refused(form):
    (index_q, index_k, weights), attention, _, keys = small_case(form).arguments()
    with pytest.raises(NotImplementedError, match="only first derivatives"):
        jax.eval_shape(jax.hessian(lambda x: total((index_q, index_k, x), attention, keys)), weights)


def test_remat_keeps_what_the_gradient_needs(built_extension):
    learned, attention, _, keys = small_case("chosen").arguments()
    policy = jax.checkpoint_policies.save_only_these_names("jax_mla")
    loss = jax.checkpoint(lambda *x: total(*x, implementation=None) ** 2, policy=policy)
    calls = count_kernels(jax.value_and_grad(loss), learned, attention, keys)
    assert len(calls) >= 3 and set(calls.values()) == {1}


def test_on_a_mesh_of_one_device():
    """Where no heads can be sharded, the divergence joins the loop over blocks."""
    case = small_case("chosen")
    with jax.set_mesh(jax.sharding.Mesh(np.array(jax.devices()[:1]), "only")):
        case.assert_matches(case.run("xla"))


def specs_of(case, batch, tokens, heads):
    per_query, per_key = P(batch, tokens), P(batch, tokens)
    of_heads = lambda parts: tuple(P(batch, tokens, heads if x.shape[2] > 1 else None) for x in parts)
    attention = of_heads(case.q), of_heads(case.k), P(batch, tokens, heads)
    return (per_query, per_key, per_query), attention, per_query, dict.fromkeys(case.keys, per_query)


@all_forms
@pytest.mark.parametrize("kind", MESH_KINDS)
@pytest.mark.parametrize(
    "division", [("data", None, "model"), (None, "data", "model")], ids=["batch", "tokens"]
)
def test_meshes(form, kind, division):
    case = small_case(form)
    with jax.set_mesh(make_mesh(kind)):
        arguments = jax.device_put(case.arguments(), specs_of(case, *division))
        results = losses_and_gradients(*arguments)
    case.assert_matches(results)
    if kind == "explicit":
        for result, like in zip(results, (arguments[2], *arguments[0]), strict=True):
            assert result.sharding.is_equivalent_to(like.sharding, like.ndim)


@all_forms
@pytest.mark.parametrize("check_vma", [True, False])
def test_heads_divided_by_the_callers_shard_map(form, check_vma):
    case = small_case(form, q_len=11)
    specs = specs_of(case, "data", None, "model")

    @jax.shard_map(in_specs=(*specs[:2], specs[3]), out_specs=P("data"), check_vma=check_vma)
    def losses(learned, attention, keys):
        options = {"softmax_scale": SCALE, "causal": True, "implementation": "xla"}
        return jax_mla.indexer_loss(*learned, *attention, **keys, axis_name="model", **options)

    @jax.jit
    def run(learned, attention, d_losses, keys):
        values, pull_back = jax.vjp(lambda learned: losses(learned, attention, keys), learned)
        return values, *pull_back(d_losses)[0]

    # JAX's checker finds a leak of its own in the gradient of a psum inside shard_map.
    with jax.set_mesh(make_mesh("explicit")), jax.check_tracer_leaks(False):
        case.assert_matches(run(*jax.device_put(case.arguments(), specs)))


@pytest.mark.parametrize("topk", [None, 2048], ids=["visible", "chosen"])
def test_memory_is_linear(topk):
    def temporaries(length):
        like = lambda *shape, dtype=jnp.bfloat16: jax.ShapeDtypeStruct((1, length, *shape), dtype)
        learned, attention = (like(4, 128), like(128), like(4)), (like(2, 192), like(2, 192), like(2))
        keys = {"indices": like(topk, dtype=jnp.int32)} if topk else {}
        compiled = jax.jit(jax.value_and_grad(total)).lower(learned, attention, keys).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporaries(2**17) < min(4.2 * temporaries(2**15), 2**33)
