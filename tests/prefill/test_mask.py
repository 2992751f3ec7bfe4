"""Attention under `mask` and `indices`. The cases hold NaN in every token that the masks leave out."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from support.decode_cases import assert_same_bits
from support.meshes import MESH_KINDS, make_mesh, place, run_and_list_collectives
from support.prefill_cases import batched_case

import jax_mla


def patchy_mask(batch, q_len, kv_len, seed=0):
    """Has tiles that are hidden, open and mixed, and queries and keys that take no part."""
    random = np.random.default_rng(seed)
    density = random.choice([0, 0.02, 0.5, 1], (batch, q_len // 128 + 1, kv_len // 128 + 1))
    mask = random.random((batch, q_len, kv_len)) < np.kron(density, np.ones((128, 128)))[:, :q_len, :kv_len]
    mask[:, 3] = mask[:, :, 5] = False
    return mask


@pytest.mark.memcheck
@pytest.mark.parametrize("dims", [(192, 128), (128, 128), (256, 256), (96, 64)], ids=str)
def test_mask(implementation, dims):
    case = batched_case(2, 400, 533, heads=4, kv_heads=2, dims=dims, mask=patchy_mask(2, 400, 533))
    assert np.isnan(case.q).any() and np.isnan(case.k).any()
    case.check(implementation)
    if implementation == "cuda":
        case.check(implementation, deterministic=True)


@pytest.mark.parametrize(
    "others",
    [
        {"causal": True},
        {"window": 150, "chunk": 200, "dtype": jnp.float16},
        {"causal": True, "segment_ids": [np.arange(400) // 170] * 2},
        {"causal": True, "positions": [np.r_[0:200, 600:400:-1]] * 2},
    ],
    ids=" ".join,
)
def test_one_mask_for_the_batch_meets_the_other_masks(implementation, others):
    batched_case(2, 400, mask=patchy_mask(1, 400, 400, seed=1), **others).check(implementation)


@pytest.mark.parametrize("keeps", [False, True])
def test_all_or_nothing(implementation, keeps):
    batched_case(2, 400, mask=np.full((1, 400, 400), keeps), causal=True).check(implementation)


@pytest.mark.memcheck
@pytest.mark.parametrize(("kv_len", "topk"), [(333, 50), (256, 64), (333, 0)])
def test_indices_are_a_mask(implementation, kv_len, topk):
    indices = np.random.default_rng(0).integers(-20, kv_len + 20, (2, 150, topk))
    indices[:, 7], indices[:, 9, :3] = -1, [2**32 + 1, -(2**31), 2**31 - 1][:topk]
    case = batched_case(2, 150, kv_len, indices=indices.clip(-(2**31), 2**31 - 1), causal=True)
    results = case.check(implementation, deterministic=True)
    mask = (indices[..., None] == np.arange(kv_len)).any(axis=2)
    of_bools = dataclasses.replace(case, indices={"mask": mask}).run(implementation, deterministic=True)
    assert_same_bits(jax.tree.leaves(results), jax.tree.leaves(of_bools))


@pytest.mark.parametrize("shape", [(0, 5, 5), (2, 0, 5), (2, 5, 0)], ids=str)
def test_empty_arrays(implementation, shape):
    batched_case(*shape, mask=np.ones(shape, bool)).check(implementation)
    batched_case(*shape, indices=np.zeros((*shape[:2], 3), int)).check(implementation)


@pytest.mark.parametrize("mask_batch", [1, 2])
def test_vmap_over_masks_alone(implementation, mask_batch):
    masks = np.random.default_rng(0).random((3, mask_batch, 70, 70)) < 0.5
    cases = [batched_case(2, 70, mask=mask) for mask in masks]
    results = jax.vmap(lambda x: dataclasses.replace(cases[0], indices={"mask": x}).run(implementation))(
        masks
    )
    for i, case in enumerate(cases):
        case.assert_matches(jax.tree.map(lambda result: result[i], results))  # noqa: B023


TOKENS, HEADS = P("data", "model"), P("data", None, "model")


@pytest.mark.parametrize("kind", MESH_KINDS)
@pytest.mark.parametrize(
    ("form", "heads", "specs", "expected"),
    [
        ("mask", 8, (HEADS, HEADS, P("data")), set()),
        ("indices", 2, (TOKENS, P("data"), TOKENS), {"all-reduce"}),
        ("indices", 8, (TOKENS, TOKENS, TOKENS), {"all-to-all", "all-gather"}),
        ("shared mask", 2, (TOKENS, P("data"), P(None, "model")), {"all-reduce"}),
    ],
    ids=["heads", "queries", "traded", "shared"],
)
def test_sharded(kind, form, heads, specs, expected):
    random, name = np.random.default_rng(0), form.split()[-1]
    choice = random.integers(-1, 40, (2, 40, 6)) if name == "indices" else random.random((2, 40, 40)) < 0.2
    choice = choice[:1] if form == "shared mask" else choice
    case = batched_case(2, 40, heads=heads, dims=(16, 8), causal=True, **{name: choice})
    names = ("q", "d_out", "d_lse", "k", "v")

    def run(choice, *arrays):
        inputs = dict(zip(names, arrays, strict=True))
        return dataclasses.replace(case, indices={name: choice}, **inputs).run(None)

    arrays = (choice, *(getattr(case, x) for x in names))
    placed = place(make_mesh(kind), arrays, [specs[2], *[specs[0]] * 3, *[specs[1]] * 2])
    results, collectives = run_and_list_collectives(run, *placed)
    case.assert_matches(jax.device_get(results))
    assert collectives == expected


def test_indices_need_no_square_array_of_bools(implementation):
    def loss(q, indices):
        return jax_mla.mla_attention(q, q, q, indices=indices, implementation=implementation).sum()

    tokens = 2**16
    shapes = ((1, tokens, 1, 8), jnp.bfloat16), ((1, tokens, 16), jnp.int32)
    compiled = jax.jit(jax.grad(loss)).lower(*(jax.ShapeDtypeStruct(*x) for x in shapes)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < tokens**2 / 2


@pytest.mark.parametrize(
    ("choice", "error", "message"),
    [
        ({"mask": np.ones((2, 4, 4))}, TypeError, "mask has dtype float64; expected bool"),
        ({"mask": np.ones((2, 1, 4, 4), bool)}, ValueError, r"expected \[batch=2, len=4, kv_len=4\]"),
        ({"indices": np.ones((3, 4, 2), int)}, ValueError, r"expected \[batch=2, len=4, topk\]"),
        ({"indices": np.ones((2, 4, 4), bool)}, TypeError, "indices has dtype bool; expected integers"),
        ({"indices": np.ones((2, 4, 4), int), "mask": np.ones((2, 4, 4), bool)}, ValueError, "only one"),
    ],
)
def test_wrong_arguments(choice, error, message):
    q = np.ones((2, 4, 1, 8), np.float32)
    with pytest.raises(error, match=message):
        jax_mla.mla_attention(q, q, q, **choice)
