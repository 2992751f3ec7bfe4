"""Decode under JAX's transforms."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.decode_cases import DecodeCase, assert_same_bits, make_case, normal

import jax_mla


def decoder(implementation, planned=False):
    def decode(q, cache, table, lengths, sink=None):
        plan = jax_mla.get_mla_metadata(lengths if planned else None, q.shape[1] * q.shape[2])
        return jax_mla.flash_mla_with_kvcache(
            q, cache, table, lengths, 512, *plan, attn_sink=sink, implementation=implementation
        )

    return decode


def members():
    """Three members' inputs, of which any combination is valid."""
    random = np.random.default_rng(0)
    return (
        normal(random, (3, 2, 1, 4, 576), jnp.bfloat16, 4),
        normal(random, (3, 9, 16, 1, 576), jnp.bfloat16),
        random.integers(0, 9, (3, 2, 5)),
        random.integers(0, 81, (3, 2)),
        normal(random, (3, 4), np.float32, 8),
    )


MAPPINGS = [
    *(tuple(0 if i == j else None for i in range(5)) for j in range(5)),
    (0, None, 0, 0, None),
    (0,) * 5,
]


@pytest.mark.parametrize("in_axes", MAPPINGS, ids=str)
def test_vmap_is_a_loop(implementation, in_axes):
    arrays = [array if axis == 0 else array[0] for array, axis in zip(members(), in_axes, strict=True)]
    out, lse = jax.jit(jax.vmap(decoder(implementation, planned=True), in_axes))(*arrays)
    for i in range(3):
        *inputs, sink = (
            array[i] if axis == 0 else array for array, axis in zip(arrays, in_axes, strict=True)
        )
        DecodeCase(*inputs, 512).assert_matches((out[i], lse[i]), attn_sink=sink)


def test_nested_vmap_over_inner_axes(implementation):
    q, cache, table, lengths, _ = members()
    inner = jax.vmap(decoder(implementation), (1, None, None, None))
    out, lse = jax.vmap(inner, (None, 0, None, 0))(q.swapaxes(0, 1), cache, table[0], lengths)
    for i, j in itertools.product(range(3), repeat=2):
        DecodeCase(q[j], cache[i], table[0], lengths[i], 512).assert_matches((out[i, j], lse[i, j]))


def test_mapped_cache_does_not_lend_pages_to_its_neighbours(implementation):
    q, cache, table, _, _ = members()
    table[0, 0, 0], table[1, 1, 0] = 9, -1
    lengths = np.full((3, 2), 20)
    out, lse = jax.vmap(decoder(implementation))(q, cache, table, lengths)
    for i in range(3):
        DecodeCase(q[i], cache[i], table[i], lengths[i], 512).assert_matches((out[i], lse[i]))


def test_vmap_over_a_contiguous_cache(implementation):
    q, cache, _, _, _ = members()
    lengths = np.array([16, 7])
    out, lse = jax.vmap(decoder(implementation), (0, None, None, None))(q, cache[0, :2], None, lengths)
    for i in range(3):
        DecodeCase(q[i], cache[0, :2], None, lengths, 512).assert_matches((out[i], lse[i]))


def test_scan_over_layers_with_one_plan(implementation):
    q, cache, table, lengths, _ = members()

    @jax.jit
    def layers(q, cache, table, lengths):
        plan = jax_mla.get_mla_metadata(lengths, 4)

        @jax.checkpoint
        def layer(inputs):
            return jax_mla.flash_mla_with_kvcache(
                *inputs, table, lengths, 512, *plan, implementation=implementation
            )

        return jax.lax.map(layer, (q, cache))

    out, lse = layers(q, cache, table[0], lengths[0])
    for i in range(3):
        DecodeCase(q[i], cache[i], table[0], lengths[0], 512).assert_matches((out[i], lse[i]))


@pytest.mark.parametrize("heads", [16, 128])
def test_chain_of_calls_replays_with_new_values(implementation, heads):
    # Long enough for XLA to record it as a CUDA graph.
    traces = []

    @jax.jit
    def chain(queries, *arrays):
        traces.append(None)
        return [decoder(implementation, planned=True)(q, *arrays) for q in queries]

    for seed, lengths in enumerate([[500, 3], [0, 77], [640, 640]]):
        case = make_case(lengths, heads=heads, max_len=640, seed=seed)
        queries = [np.roll(case.q, shift, axis=2) for shift in range(6)]
        for q, results in zip(queries, chain(queries, case.cache, case.table, case.lengths), strict=True):
            dataclasses.replace(case, q=q).assert_matches(results)
    assert len(traces) == 1


def test_eager_equals_jit(implementation):
    case = make_case([100, 7])
    arrays = (case.q, case.cache, case.table, case.lengths)
    assert_same_bits(jax.jit(decoder(implementation))(*arrays), case.check(implementation))


def test_with_64_bit_types_enabled(implementation):
    case = make_case([100, 7])
    with jax.enable_x64():
        case.check(implementation, *case.plan(), causal=True, attn_sink=np.zeros(16))


def test_gradients_are_refused(implementation):
    case = make_case([10])

    def loss(q, factor):
        return (decoder(implementation)(q, case.cache, case.table, case.lengths)[1] * factor).sum()

    # JAX's leak check trips over the tracers that an exception holds.
    with jax.check_tracer_leaks(False), pytest.raises(NotImplementedError, match="not differentiable"):
        jax.grad(loss)(jnp.asarray(case.q), 2.0)
    # A gradient that does not pass through decode is fine.
    np.testing.assert_allclose(jax.grad(loss, 1)(case.q, 2.0), case.expected()[1].sum(), rtol=1e-4)
