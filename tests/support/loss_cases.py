"""Inputs of the indexer's loss, and its value and gradients in float64 NumPy."""

import collections
import dataclasses
import functools
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_mla
from support import oracle

SCALE = 0.3


@dataclasses.dataclass
class Case:
    index_q: Any
    index_k: Any
    weights: Any
    q: Any
    k: Any
    d_losses: Any
    keys: dict[str, Any]
    """`indices`, `starts` and `ends`, as far as they are given."""
    causal: bool = True

    @classmethod
    def random(
        cls,
        batch=2,
        q_len=151,
        kv_len=230,
        heads=4,
        kv_heads=4,
        dims=(64, 32),
        index_heads=5,
        dtype=jnp.bfloat16,
        topk=None,
    ):
        random = np.random.default_rng(0)

        def normal(*shape):
            return random.standard_normal((batch, *shape)).astype(dtype)

        return cls(
            normal(q_len, index_heads, 128),
            normal(kv_len, 128),
            normal(q_len, index_heads).astype(np.float32) / np.float32(8 * index_heads**0.5),
            tuple(normal(q_len, heads, dim) for dim in dims),
            tuple(normal(kv_len, n, dim) for n, dim in zip((kv_heads, 1), dims, strict=False)),
            normal(q_len).astype(np.float32),
            {}
            if topk is None
            else {"indices": random.integers(-9, kv_len + 9, (batch, q_len, topk), np.int32)},
        )

    def counts(self):
        """`[batch, q_len, kv_len]`: how often each query has each key."""
        (batch, q_len), kv_len = self.d_losses.shape, self.index_k.shape[1]
        key = np.arange(kv_len)
        counts = np.ones((batch, q_len, kv_len))
        if "indices" in self.keys:
            counts = np.array(
                [
                    [np.bincount(own[(own >= 0) & (own < kv_len)], minlength=kv_len) for own in row]
                    for row in self.keys["indices"]
                ],
                float,
            )
        counts *= oracle.visible_pairs(np.arange(kv_len - q_len, kv_len), key, self.causal)
        starts, ends = (np.asarray(self.keys.get(*x))[..., None] for x in (("starts", 0), ("ends", kv_len)))
        return counts * (starts <= key) * (key < ends)

    def attention(self):
        """The probabilities summed over heads, and `lse`."""
        heads = self.q[0].shape[2]
        q, k = (
            np.concatenate([oracle.f64(x).repeat(heads // x.shape[2], axis=2) for x in parts], axis=-1)
            for parts in (self.q, self.k)
        )
        weights = (
            np.exp(np.einsum("bqhd,bkhd->bqhk", q, k, optimize=True) * SCALE) * self.counts()[:, :, None]
        )
        totals = weights.sum(axis=-1)
        with np.errstate(divide="ignore"):
            return _normalised(weights).sum(axis=2), np.log(totals).astype(np.float32)

    def expected(self, round_to=None):
        """The losses, and the gradients of the indexer's three inputs."""
        rounded = (lambda x: x) if round_to is None else (lambda x: oracle.f64(x.astype(round_to)))
        q, k, weights = map(oracle.f64, (self.index_q, self.index_k, self.weights))
        products = np.einsum("bqhd,bkd->bqhk", q, k, optimize=True)
        scores = np.einsum("bqh,bqhk->bqk", weights, products.clip(0))
        target, predicted = _normalised(self.attention()[0]), _normalised(np.exp(scores) * self.counts())
        losses = (target * np.log(np.where(target > 0, target, 1) / np.where(target > 0, predicted, 1))).sum(
            -1
        )
        passed = rounded(predicted - target)[:, :, None] * (products > 0) * self.d_losses[..., None, None]
        return (
            losses,
            rounded(np.einsum("bqhk,bkd->bqhd", passed, k, optimize=True) * weights[..., None]),
            rounded(np.einsum("bqhk,bqhd->bkd", passed, rounded(q * weights[..., None]), optimize=True)),
            rounded((passed * products).sum(axis=-1)),
        )

    def arguments(self):
        """For `losses_and_gradients`."""
        q, k = (parts if len(parts) == 2 else parts[0] for parts in (self.q, self.k))
        return (
            (self.index_q, self.index_k, self.weights),
            (q, k, self.attention()[1]),
            self.d_losses,
            self.keys,
        )

    def run(self, implementation, **options):
        return losses_and_gradients(*self.arguments(), implementation, self.causal, **options)

    def assert_matches(self, results):
        losses, *gradients = jax.device_get(results)
        exact, plain = self.expected(), self.expected(self.index_q.dtype)
        assert losses.dtype == np.float32
        np.testing.assert_allclose(losses, exact[0], rtol=2e-4, atol=2e-5)
        for actual, wanted, rough in zip(gradients, exact[1:], plain[1:], strict=True):
            oracle.assert_gradient_close(actual, wanted, rough)


def count_kernels(function, *arguments):
    """How often each kernel's handler is called, once dead code is gone."""
    lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))
    bodies = dict(re.findall(r"func\.func \w+ @([\w.]+)(.*?)\n  }\n", lowered.as_text(), re.DOTALL))

    def calls_in(name):
        own = collections.Counter(re.findall(r"custom_call @(jax_mla_\w+)", bodies[name]))
        return sum(map(calls_in, re.findall(r"\bcall @([\w.]+)", bodies[name])), own)

    return calls_in("main")


def _normalised(weights):
    totals = weights.sum(axis=-1, keepdims=True)
    return weights / np.where(totals == 0, 1, totals)


@functools.partial(jax.jit, static_argnames=("implementation", "causal", "deterministic", "axis_name"))
def losses_and_gradients(learned, attention, d_losses, keys, implementation="xla", causal=True, **options):
    options |= {"softmax_scale": SCALE, "causal": causal, "implementation": implementation}
    losses, pull_back = jax.vjp(lambda *x: jax_mla.indexer_loss(*x, *attention, **keys, **options), *learned)
    return losses, *pull_back(d_losses)
