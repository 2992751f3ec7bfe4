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


@functools.partial(jax.jit, static_argnums=0)
def gradients(implementation, q, kv, indices, lengths, d_out, d_lse, sink):
    def attend(q, kv, sink):
        out, _, lse = jax_mla.flash_mla_sparse_fwd(
            q,
            kv,
            indices,
            kv.shape[-1] ** -0.5,
            d_out.shape[-1],
            sink,
            lengths,
            implementation=implementation,
        )
        return out, lse

    return jax.vjp(attend, q, kv, sink)[1]((d_out, d_lse))
