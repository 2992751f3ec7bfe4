"""Random inputs for sparse attention's gradients, with NaN in what is unused, and the oracle's results."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_mla
from support import oracle
from support.decode_cases import normal

SKIPPED = [-1, -(2**31), 2**31 - 1]


@dataclasses.dataclass
class Case:
    q: Any
    kv: Any
    indices: Any
    lengths: Any
    d_out: Any
    d_lse: Any
    sink: Any = None

    @property
    def scale(self):
        return self.q.shape[-1] ** -0.5

    def picks(self, token):
        """Which of a token's indices count."""
        indices = self.indices[token, 0]
        return (indices >= 0) & (indices < len(self.kv)) & (np.arange(len(indices)) < self.lengths[token])

    def arrays(self):
        return self.q, self.kv, self.indices, self.lengths, self.d_out, self.d_lse, self.sink

    def expected(self, round_to=None):
        dq, dkv, d_sink = np.zeros(self.q.shape), np.zeros(self.kv.shape), np.zeros(self.q.shape[1])
        dim_v = self.d_out.shape[-1]
        for token in range(len(self.q)):
            own, rows = slice(token, token + 1), self.indices[token, 0, self.picks(token)]
            parts = oracle.prefill(
                *(self.q[own], self.kv[rows], self.kv[rows, :, :dim_v], np.ones((1, len(rows)), bool)),
                *(self.scale, self.sink, self.d_out[own], self.d_lse[own], round_to),
            )
            dq[own] = parts["dq"]
            np.add.at(dkv, rows, parts["dk"])
            np.add.at(dkv[..., :dim_v], rows, parts["dv"])
            d_sink += parts["d_sink"][0]
        return dq, dkv if round_to is None else oracle.f64(dkv.astype(round_to)), d_sink

    def assert_matches(self, gradients):
        exact, plain = self.expected(), self.expected(self.q.dtype)
        for i, of in enumerate((self.q, self.kv)):
            assert gradients[i].dtype == of.dtype
            oracle.assert_gradient_close(gradients[i], exact[i], plain[i])
            assert not np.asarray(gradients[i])[np.isnan(of)].any()
        if self.sink is not None:
            np.testing.assert_allclose(gradients[2], exact[2], atol=0.02 * np.abs(exact[2]).max())


def make_case(tokens=6, heads=4, topk=150, dims=(576, 512), rows=400, dtype=jnp.bfloat16, size=1.0, seed=0):
    """Indices repeat and are skipped, and the first query has none."""
    random = np.random.default_rng(seed)
    indices = random.integers(0, rows, (tokens, 1, topk))
    indices = np.where(
        random.random(indices.shape) < 0.1, random.choice([*SKIPPED, rows], indices.shape), indices
    )
    indices[:1] = -1
    case = Case(
        normal(random, (tokens, heads, dims[0]), dtype, 4 * size**2),
        normal(random, (rows, 1, dims[0]), dtype, size),
        indices.astype(np.int32),
        np.resize(np.array([topk, topk + 9, 70, 0, 1, 128], np.int32), tokens),
        normal(random, (tokens, heads, dims[1]), dtype, size),
        normal(random, (tokens, heads), np.float32, size**2),
    )
    picked = [indices[token, 0, case.picks(token)] for token in range(tokens)]
    case.kv[~np.isin(np.arange(rows), np.concatenate([[], *picked]))] = np.nan
    idle = np.array([len(own) == 0 for own in picked], bool)
    case.q[idle] = case.d_out[idle] = case.d_lse[idle] = np.nan
    return case


def overlapping(case, pool):
    """Each query takes different keys out of `pool`, and all inputs are finite."""
    random = np.random.default_rng(pool)
    keys = random.permutation(len(case.kv))[:pool]
    distinct = np.stack([random.permutation(keys)[: case.indices.shape[2]] for _ in case.q])[:, None]
    case.indices[...] = np.where((case.indices >= 0) & (case.indices < len(case.kv)), distinct, case.indices)
    for array in (case.q, case.kv, case.d_out, case.d_lse):
        array[np.isnan(array)] = random.standard_normal(np.isnan(array).sum())
    return case


@functools.partial(jax.jit, static_argnums=0, static_argnames="deterministic")
def gradients(implementation, q, kv, indices, lengths, d_out, d_lse, sink, deterministic=False):
    def attend(q, kv, sink):
        out, _, lse = jax_mla.flash_mla_sparse_fwd(
            q,
            kv,
            indices,
            kv.shape[-1] ** -0.5,
            d_out.shape[-1],
            sink,
            lengths,
            deterministic=deterministic,
            implementation=implementation,
        )
        return out, lse

    return jax.vjp(attend, q, kv, sink)[1]((d_out, d_lse))


def expected_probabilities(case):
    result = np.zeros(case.indices[:, 0].shape)
    for token, q in enumerate(oracle.f64(case.q)):
        logits = q @ oracle.f64(case.kv[case.indices[token, 0, case.picks(token)], 0]).T * case.scale
        weights = np.exp(logits - logits.max(axis=1, keepdims=True, initial=-np.inf))
        result[token, case.picks(token)] = (weights / weights.sum(axis=1, keepdims=True)).sum(axis=0)
    return result


def probabilities(implementation, q, kv, indices, lengths):
    options = {"sm_scale": q.shape[-1] ** -0.5, "topk_length": lengths, "implementation": implementation}
    lse = jax_mla.flash_mla_sparse_fwd(q, kv, indices, d_v=q.shape[-1] // 256 * 256, **options)[2]
    return jax_mla.sparse_attention_probs(q, kv, indices, lse, **options)


def index_case(heads, dim=128, dtype=jnp.bfloat16):
    case = make_case(heads=heads, dims=(dim, dim), dtype=dtype)
    case.indices = np.where(np.arange(150) < case.lengths[:, None, None], case.indices, -1)
    d_scores = normal(np.random.default_rng(1), (6, 150), np.float32)
    d_scores[~np.array([case.picks(token) for token in range(6)])] = np.nan
    return case, (case.q, case.kv[:, 0], case.d_lse, case.indices, d_scores)


@functools.partial(jax.jit, static_argnums=0, static_argnames="deterministic")
def scores_and_gradients(implementation, q, k, weights, indices, d_scores, deterministic=False):
    scores, pull_back = jax.vjp(
        lambda *x: jax_mla.indexer_scores(
            *x, indices, deterministic=deterministic, implementation=implementation
        ),
        q,
        k,
        weights,
    )
    return scores, *pull_back(d_scores)


def assert_index_results(results, case, d_scores):
    q, k, weights = map(oracle.f64, (case.q, case.kv[:, 0], case.d_lse))
    scores, (dq, dk, d_weights) = np.full(d_scores.shape, -np.inf), map(np.zeros_like, (q, k, weights))
    for token in range(len(q)):
        if (picks := case.picks(token)).any():
            rows = case.indices[token, 0, picks]
            products = q[token] @ k[rows].T
            scores[token, picks] = weights[token] @ products.clip(0)
            d_products = weights[token][:, None] * (products > 0) * d_scores[token, picks]
            dq[token], d_weights[token] = d_products @ k[rows], products.clip(0) @ d_scores[token, picks]
            np.add.at(dk, rows, d_products.T @ q[token])
    np.testing.assert_allclose(results[0], scores, rtol=1e-5, atol=2e-3)
    for result, exact in zip(results[1:], (dq, dk, d_weights), strict=True):
        # Three roundings: of the scores' gradient, of an intermediate, and of the result.
        assert np.linalg.norm(oracle.f64(result) - exact) < 0.6 * float(
            jnp.finfo(case.q.dtype).eps
        ) * np.linalg.norm(exact)
