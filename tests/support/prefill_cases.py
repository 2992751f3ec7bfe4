"""Random prefill inputs, with NaN in every token that takes no part, and their comparison with the oracle."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_mla
from support import oracle
from support.decode_cases import normal

MASK_OPTIONS = ("causal", "window", "chunk")


@functools.partial(jax.jit, static_argnums=(0, 1))
def _results_and_gradients(function, options, inputs, indices, cotangents):
    def attend(q, k, v, sink):
        results = function(q, k, v, **indices, attn_sink=sink, **dict(options))
        return (results[0], results[-1]), results

    _, pull_back, results = jax.vjp(attend, *inputs, has_aux=True)
    names = ("out", "lse") if len(results) == 2 else ("out", "max_logits", "lse")
    return dict(zip((*names, "dq", "dk", "dv", "d_sink"), (*results, *pull_back(cotangents)), strict=True))


@dataclasses.dataclass
class PrefillCase:
    function: Any
    options: dict
    indices: dict
    sequences: list
    """For each: its index into the queries, its index into the keys, and its visible pairs."""
    q: Any
    k: Any
    v: Any
    sink: Any
    d_out: Any
    d_lse: Any

    def run(self, implementation, q=None, k=None, **more):
        options = tuple((self.options | more | {"implementation": implementation}).items())
        inputs = (self.q if q is None else q, self.k if k is None else k, self.v, self.sink)
        cotangents = self.d_out, self.d_lse
        results = _results_and_gradients(self.function, options, inputs, self.indices, cotangents)
        return jax.block_until_ready(results)  # A CPU may read the arrays in place, and tests change them.

    def expected(self, round_to=None):
        like = {"out": self.d_out, "dq": self.q, "dk": self.k, "dv": self.v, "d_sink": self.d_lse}
        whole = {name: np.zeros(array.shape) for name, array in like.items()}
        whole |= {name: np.full(self.d_lse.shape, -np.inf) for name in ("lse", "max_logits")}
        scale = self.options.get("softmax_scale", self.q.shape[-1] ** -0.5)
        for queries, keys, visible in self.sequences:
            inputs, cotangents = (
                (self.q[queries], self.k[keys], self.v[keys]),
                (self.d_out[queries], self.d_lse[queries]),
            )
            for name, part in oracle.prefill(
                *inputs, visible, scale, self.sink, *cotangents, round_to
            ).items():
                whole[name][keys if name in ("dk", "dv") else queries] = part
        return whole | {"d_sink": whole["d_sink"].reshape(-1, self.q.shape[-2]).sum(axis=0)}

    def assert_matches(self, results):
        exact, plain = self.expected(), self.expected(self.q.dtype)
        for name, result in results.items():
            if name in ("lse", "max_logits"):
                oracle.assert_lse_close(result, exact[name])
            elif name == "out":
                oracle.assert_rows_close(result, exact[name], plain[name])
            elif name != "d_sink":
                assert result.dtype == self.q.dtype
                oracle.assert_gradient_close(result, exact[name], plain[name])
                assert not np.asarray(result)[np.isnan(getattr(self, name[1:]))].any()
            elif result is not None:
                # A sum over tokens, each with a rounded output.
                np.testing.assert_allclose(result, exact[name], atol=0.02 * np.abs(exact[name]).max())

    def check(self, implementation, **more):
        results = self.run(implementation, **more)
        self.assert_matches(results)
        return results


def _make_case(
    function,
    indices,
    sequences,
    q_tokens,
    kv_tokens,
    options,
    heads=2,
    kv_heads=None,
    dims=(192, 128),
    dtype=jnp.bfloat16,
    spread=4.0,
    size=1.0,
    sink=None,
    seed=0,
):
    random = np.random.default_rng(seed)
    q, d_out = (
        normal(random, (*q_tokens, heads, dim), dtype, s * size)
        for dim, s in zip(dims, (spread, 1), strict=True)
    )
    k, v = (normal(random, (*kv_tokens, kv_heads or heads, dim), dtype, size) for dim in dims)
    d_lse = normal(random, (*q_tokens, heads), np.float32, size**2)
    used_q, used_kv = np.zeros(q_tokens, bool), np.zeros(kv_tokens, bool)
    for queries, keys, visible in sequences:
        used_q[queries], used_kv[keys] = visible.any(axis=1), visible.any(axis=0)
    q[~used_q] = d_out[~used_q] = d_lse[~used_q] = k[~used_kv] = v[~used_kv] = np.nan
    return PrefillCase(function, options, indices, sequences, q, k, v, sink, d_out, d_lse)


def _split_options(arguments):
    options = {name: arguments.pop(name) for name in (*MASK_OPTIONS, "softmax_scale") if name in arguments}
    return options, {name: value for name, value in options.items() if name in MASK_OPTIONS}


def varlen_case(q_lengths, kv_lengths=None, tokens=None, **arguments):
    """`tokens` pads both sides to that many. By default there are a few padding tokens."""
    options, masks = _split_options(arguments)
    cu_q, cu_kv = (
        np.cumsum([0, *lengths], dtype=np.int32) for lengths in (q_lengths, kv_lengths or q_lengths)
    )
    sequences = []
    for i, (n, m) in enumerate(zip(np.diff(cu_q), np.diff(cu_kv), strict=True)):
        visible = oracle.visible_pairs(np.arange(m - n, m), np.arange(m), **masks)
        sequences.append((slice(*cu_q[i : i + 2]), slice(*cu_kv[i : i + 2]), visible))
    indices = {"cu_seqlens_qo": cu_q, "cu_seqlens_kv": cu_kv}
    sizes = (tokens or cu_q[-1] + 5,), (tokens or cu_kv[-1] + 3,)
    return _make_case(jax_mla.flash_attn_varlen_func, indices, sequences, *sizes, options, **arguments)


def batched_case(batch, q_len, kv_len=None, **arguments):
    options, masks = _split_options(arguments)
    kv_len = q_len if kv_len is None else kv_len
    names = ("segment_ids", "kv_segment_ids", "positions", "kv_positions", "mask", "indices")
    indices = {name: np.asarray(arguments.pop(name)) for name in names if name in arguments}
    sequences = []
    for row in range(batch):
        given = {name: array[row % len(array)] for name, array in indices.items()}
        positions = given.get("positions", np.arange(kv_len - q_len, kv_len))
        visible = oracle.visible_pairs(
            positions, given.get("kv_positions", given.get("positions", np.arange(kv_len))), **masks
        )
        if "segment_ids" in given:
            visible &= given["segment_ids"][:, None] == given.get("kv_segment_ids", given["segment_ids"])
        if "mask" in given:
            visible &= given["mask"]
        if "indices" in given:
            visible &= (given["indices"][:, :, None] == np.arange(kv_len)).any(axis=1)
        sequences.append((row, row, visible))
    options["return_stats"] = True
    return _make_case(
        jax_mla.mla_attention, indices, sequences, (batch, q_len), (batch, kv_len), options, **arguments
    )
