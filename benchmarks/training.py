"""Sparse attention's backward pass and the terms of the indexer's loss, beside XLA."""

import dataclasses
from typing import Any

import jax
import torch

from benchmarks import timing
from benchmarks.case import OURS, XLA, Chain, Contenders, Subject, Workload
from benchmarks.indices import Indices
from benchmarks.sparse import picked_pairs, prefill_inputs


@dataclasses.dataclass(frozen=True)
class SparseTraining:
    """XLA is the portable path."""

    operation: str
    q_len: int
    heads: int
    kv_len: int
    topk: int
    dim: int = 576
    indices: Indices = "uniform"
    documents: int = 1
    deterministic: bool = False

    def prepare(self) -> Workload:
        torch.manual_seed(0)
        moved = 2 * (self.q_len * self.heads + self.kv_len) * self.dim + 4 * self.q_len * self.topk
        inputs = [prefill_inputs(self) for _ in range(2 if self.q_len > 1000 else 32)]
        layers = timing.to_jax(inputs)
        columns = {"backward": 3 * self.dim + 1024, "indexer_backward": 3 * self.dim}.get(
            self.operation, self.dim
        )

        def ours(subject: Subject) -> Chain:
            return getattr(self, self.operation)(subject, layers[: subject.calls])

        # The portable path is not autotuned here, which would take minutes. That makes it no fair baseline.
        extras: Contenders = {
            XLA: lambda subject: ours(Subject(subject.library, "xla", calls=1 if self.q_len > 1000 else None))
        }
        return Workload(moved, 2 * picked_pairs(inputs[0]) * self.heads * columns, {OURS: ours}, extras)

    def _pull_back(self, function: Any, subject: Subject, layers: Any) -> Chain:
        forward = timing.jit(
            lambda q, kv, *picks: jax.vjp(lambda *x: function(subject, *x, *picks), q, kv),
            subject.implementation,
        )
        saved = [forward(*layer) for layer in layers]
        return timing.jax_chain(
            lambda result, pull_back: pull_back(result), saved, implementation=subject.implementation
        )

    def _attend(self, subject: Subject, *arrays: Any) -> Any:
        return subject.library.flash_mla_sparse_fwd(
            *arrays[:3],
            self.dim**-0.5,
            topk_length=arrays[3],
            deterministic=self.deterministic,
            implementation=subject.implementation,
        )

    def backward(self, subject: Subject, layers: Any) -> Chain:
        return self._pull_back(lambda *x: self._attend(*x)[0], subject, layers)

    def probabilities(self, subject: Subject, layers: Any) -> Chain:
        how = subject.implementation
        lse = timing.jit(lambda *x: self._attend(subject, *x)[2], how)
        return timing.jax_chain(
            lambda *x: (
                subject.library.sparse_attention_probs(
                    *x[:3], x[4], self.dim**-0.5, topk_length=x[3], implementation=how
                ),
            ),
            [(*layer, lse(*layer)) for layer in layers],
            implementation=how,
        )

    def _scores(self, subject: Subject, q: Any, k: Any, indices: Any, _: Any) -> Any:
        return subject.library.indexer_scores(q, k, q[..., 0], indices, implementation=subject.implementation)

    def indexer_scores(self, subject: Subject, layers: Any) -> Chain:
        return timing.jax_chain(
            lambda *x: (self._scores(subject, *x),), layers, implementation=subject.implementation
        )

    def indexer_backward(self, subject: Subject, layers: Any) -> Chain:
        return self._pull_back(self._scores, subject, layers)


SPARSE = [
    SparseTraining("backward", 4096, 128, 8192, 2048),
    SparseTraining("backward", 4096, 64, 32768, 2048),
    SparseTraining("probabilities", 4096, 128, 8192, 2048),
    SparseTraining("indexer_scores", 4096, 64, 8192, 2048, dim=128),
    SparseTraining("indexer_backward", 4096, 64, 8192, 2048, dim=128),
]

SHARED = [
    SparseTraining("backward", 4096, 16, 32768, 2048, indices="shared"),
    SparseTraining("backward", 4096, 64, 32768, 2048, indices="shared"),
    SparseTraining("backward", 8192, 128, 8192, 2048, indices="shared"),
    SparseTraining("backward", 4096, 64, 32768, 2048, indices="shared", deterministic=True),
    SparseTraining("probabilities", 4096, 16, 32768, 2048, indices="shared"),
    SparseTraining("indexer_scores", 4096, 64, 32768, 2048, dim=128, indices="shared"),
    SparseTraining("indexer_backward", 4096, 64, 32768, 2048, dim=128, indices="shared"),
]
