"""Sparse attention's gradients, its probabilities and the indexer's scores. Unused inputs hold NaN."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from support import oracle
from support.meshes import MESH_KINDS, make_mesh, place, run_and_list_collectives
from support.training_cases import (
    assert_index_results,
    expected_probabilities,
    gradients,
    index_case,
    make_case,
    probabilities,
    scores_and_gradients,
)

import jax_mla


@pytest.mark.memcheck
@pytest.mark.parametrize(
    "shape",
    [
        {"heads": 5},
        {"heads": 128},
        {"heads": 64, "dims": (512, 512), "dtype": np.float16},
        {"heads": 130, "dims": (288, 256), "topk": 700},
    ],
    ids=str,
)
def test_gradients(implementation, shape):
    case = make_case(**shape)
    case.sink = np.resize(np.array([-np.inf, np.inf, 3, 12], np.float32), shape["heads"])
    case.assert_matches(gradients(implementation, *case.arrays()))


def test_more_queries_than_blocks_or_one_chunk(implementation):
    case = make_case(tokens=301, heads=2, topk=400, dims=(288, 256))
    case.assert_matches(gradients(implementation, *case.arrays()))


@pytest.mark.xdist_group("gigabytes")
def test_more_weights_than_the_scratch_holds(hopper):
    case, repeats = make_case(heads=65, topk=4096, dims=(288, 256)), 128
    many = [x if x is None or x is case.kv else np.concatenate([x] * repeats) for x in case.arrays()]
    dq, dkv, _ = gradients("cuda", *many)
    case.assert_matches((dq[-6:], dkv / repeats))
    assert gradients.lower("cuda", *many).compile().memory_analysis().temp_size_in_bytes < 1.2 * 2**30


@pytest.mark.parametrize("first_part", [512, 100])
def test_split_queries(implementation, first_part):
    case = make_case()
    dq, *others = gradients(implementation, tuple(np.split(case.q, [first_part], -1)), *case.arrays()[1:])
    case.assert_matches((jnp.concatenate(dq, -1), *others))


def test_flashmla_limits(implementation):
    case = make_case(heads=64, topk=1024, rows=2000, size=0.1)
    for result, exact in zip(gradients(implementation, *case.arrays())[:2], case.expected(), strict=False):
        oracle.assert_within_limits(result, exact, 1e-3, 8.01 / 128, 7e-6)


def test_gradient_of_lse_alone(implementation):
    case = make_case()
    case.d_out[...] = 0
    case.assert_matches(gradients(implementation, *case.arrays()))


@pytest.mark.parametrize("shape", [{"tokens": 0}, {"topk": 0}], ids=str)
def test_nothing_to_attend(implementation, shape):
    case = make_case(**shape)
    case.assert_matches(gradients(implementation, *case.arrays()))


@pytest.mark.parametrize("own_rows", [False, True])
def test_vmap_of_gradients(implementation, own_rows):
    cases = [make_case(seed=seed * own_rows) for seed in range(2)]
    cases[1].d_out = -cases[1].d_out
    in_axes = (0, 0, 0, 0, 0, 0, None) if own_rows else (None, None, None, None, 0, None, None)
    members = zip(in_axes, *(case.arrays() for case in cases), strict=True)
    arrays = [first if axis is None else np.stack([first, second]) for axis, first, second in members]
    results = jax.vmap(functools.partial(gradients, implementation), in_axes)(*arrays)
    for i, case in enumerate(cases):
        case.assert_matches([x[i] for x in results[:2]])


def test_remat_policy_saves_the_forward_kernel(built_extension):
    case = make_case()

    def loss(q):
        return (jax_mla.flash_mla_sparse_fwd(q, case.kv, case.indices, 1.0)[0] ** 2).sum()

    policy = jax.checkpoint_policies.save_only_these_names("jax_mla")
    step = jax.jit(jax.value_and_grad(jax.checkpoint(loss, policy=policy)))
    text = step.trace(case.q).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @jax_mla_decode") == text.count("custom_call @jax_mla_gathered") == 1


@pytest.mark.parametrize("kind", [*MESH_KINDS, "manual"])
def test_sharded_gradients_need_only_a_sum(kind):
    case, both = make_case(heads=8), P("data", "model")
    case.sink = np.linspace(0, 9, 8, dtype=np.float32)
    specs = (both, P(), P("data"), P("data"), both, both, P("model"))
    mesh, step = make_mesh("explicit" if kind == "manual" else kind), functools.partial(gradients, None)
    if kind == "manual":
        step = jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=(both, P(), P("model")))
    results, collectives = run_and_list_collectives(step, *place(mesh, case.arrays(), specs))
    case.assert_matches(jax.device_get(results))
    assert collectives == {"all-reduce"}


def test_portable_backward_holds_few_gathered_rows():
    shapes = [(4096, 16, 576), (8192, 1, 576), (4096, 1, 2048), (4096,), (4096, 16, 512), (4096, 16)]
    dtypes = ["bfloat16", "bfloat16", "int32", "int32", "bfloat16", "float32"]
    compiled = gradients.lower("xla", *map(jax.ShapeDtypeStruct, shapes, dtypes), None).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**30  # All of them would take 9 GiB.


@pytest.mark.memcheck
@pytest.mark.parametrize("heads", [5, 130])
def test_probabilities(implementation, heads):
    case = make_case(heads=heads)
    result = probabilities(implementation, *case.arrays()[:4])
    np.testing.assert_allclose(result, expected_probabilities(case), rtol=1e-4, atol=1e-7)


def test_probabilities_carry_no_gradient():
    case = make_case()
    assert not jax.grad(lambda q: probabilities(None, q, *case.arrays()[1:4])[1, 3])(case.q).any()


@pytest.mark.memcheck
@pytest.mark.parametrize("shape", [(64, 128), (32, 128), (3, 64, np.float16), (130, 128)], ids=str)
def test_indexer_scores(implementation, shape):
    case, arrays = index_case(*shape)
    assert_index_results(scores_and_gradients(implementation, *arrays), case, arrays[-1])


def test_vmap_of_indexer_scores(implementation):
    case, (*arrays, d_scores) = index_case(4)
    results = jax.vmap(functools.partial(scores_and_gradients, implementation, *arrays))(
        np.stack([d_scores, -d_scores])
    )
    assert_index_results([x[1] for x in results], case, -d_scores)


@pytest.mark.parametrize("kind", MESH_KINDS)
def test_sharded_losses(kind):
    mesh, both = make_mesh(kind), P("data", "model")
    case, arrays = index_case(8)
    results, collectives = run_and_list_collectives(
        functools.partial(scores_and_gradients, None),
        *place(mesh, arrays, (both, P(), both, P("data"), P("data"))),
    )
    assert_index_results(jax.device_get(results), case, arrays[-1])
    assert collectives == {"all-reduce"}
    case = make_case(heads=8)
    placed = place(mesh, case.arrays()[:4], (both, P(), P("data"), P("data")))
    result, collectives = run_and_list_collectives(functools.partial(probabilities, None), *placed)
    np.testing.assert_allclose(result, expected_probabilities(case), rtol=1e-4, atol=1e-7)
    assert collectives == {"all-reduce"}


def test_wrong_arguments():
    case = make_case()
    with pytest.raises(ValueError, match=r"lse has shape \(4, 6\); expected \[q_len=6, heads=4\]"):
        jax_mla.sparse_attention_probs(case.q, case.kv, case.indices, case.d_lse.T, 1.0)
    with pytest.raises(ValueError, match=r"k has shape \(400, 9\); expected \[kv_len, dim=576\]"):
        jax_mla.indexer_scores(case.q, case.kv[:, 0, :9], case.d_lse, case.indices)
    with pytest.raises((TypeError, NotImplementedError), match=r"forward-mode|first derivatives"):
        jax.jvp(lambda q: jax_mla.flash_mla_sparse_fwd(q, case.kv, case.indices, 1.0)[0], [case.q], [case.q])
