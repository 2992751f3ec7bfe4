"""Sparse attention's backward pass, the top-k and the indexer, beside XLA."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import torch

import jax_mla
from benchmarks import timing
from benchmarks.case import OURS, XLA, Chain, Contenders, Subject, Workload
from benchmarks.decode import shuffled_table
from benchmarks.indices import Indices
from benchmarks.sparse import picked_pairs, prefill_inputs

_PAGE_SIZE, _INDEX_DIM = 64, 128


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

        contenders: Contenders = {
            OURS: ours,
            XLA: lambda subject: ours(
                Subject(subject.library, "xla", calls=1 if self.q_len > 1000 else None)
            ),
        }
        return Workload(moved, 2 * picked_pairs(inputs[0]) * self.heads * columns, contenders)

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
            *arrays[:3], self.dim**-0.5, topk_length=arrays[3], implementation=subject.implementation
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


def _in_order(chain: Chain) -> Chain:
    chain.first_results = [chain.first_results[0].sort().values]
    return chain


@dataclasses.dataclass(frozen=True)
class TopK:
    """XLA is `lax.top_k`."""

    rows: int
    kv_len: int
    topk: int
    crowded: bool = False
    """The scores lie between 1000 and 1001, and so share their leading bits."""
    sm80: bool = False

    def prepare(self) -> Workload:
        torch.manual_seed(0)
        moved = 4 * self.rows * (self.kv_len + self.topk)
        draw = (lambda *shape, **where: 1000 + torch.rand(*shape, **where)) if self.crowded else torch.randn
        layers = timing.to_jax(
            [
                (draw(self.rows, self.kv_len, device="cuda"),)
                for _ in range(timing.chain_length(moved, fewest=2))
            ]
        )

        def ours(subject: Subject) -> Chain:
            def call(scores: Any) -> Any:
                return (
                    subject.library.top_k_indices(scores, self.topk, implementation=subject.implementation),
                )

            with timing.sm80_kernels(self.sm80):
                return timing.jax_chain(call, layers[: subject.calls])

        def plain(_: Subject) -> Chain:
            return _in_order(timing.jax_chain(lambda x: jax.lax.top_k(x, self.topk)[1:], layers[:2]))

        return Workload(moved, 0, {OURS: ours, XLA: plain})


@dataclasses.dataclass(frozen=True)
class Indexer:
    """Decode from an `index_fp8` cache, or with one request, prefill over packed FP8 keys."""

    batch: int
    q_len: int
    heads: int
    kv_len: int
    topk: int
    fp8_q: bool = True
    sm80: bool = False

    def prepare(self) -> Workload:
        torch.manual_seed(0)
        queries = self.batch * self.q_len
        moved = self.batch * self.kv_len * 132 + queries * (self.heads * _INDEX_DIM + 4 * self.topk)
        lengths = torch.full([self.batch], self.kv_len).int()
        table, pages = shuffled_table(lengths, _PAGE_SIZE)
        is_prefill = self.batch == 1 and self.q_len > 1

        def layer() -> tuple[Any, ...]:
            q, weights, keys = timing.to_jax(
                (
                    timing.normal(self.batch, self.q_len, self.heads, _INDEX_DIM),
                    timing.normal(self.batch, self.q_len, self.heads).float(),
                    timing.normal(pages, _PAGE_SIZE, 1, _INDEX_DIM),
                )
            )
            keys = (
                keys.reshape(-1, _INDEX_DIM).astype(jnp.float8_e4m3fn)
                if is_prefill
                else jax_mla.quantize_k_cache(keys, "index_fp8")
            )
            return q.astype(jnp.float8_e4m3fn) if self.fp8_q else q, keys, weights

        layers = [layer() for _ in range(timing.chain_length(moved, fewest=2) if not is_prefill else 2)]
        where = timing.to_jax(
            {"k_scale": torch.rand(self.kv_len, device="cuda") + 1}
            if is_prefill
            else {"block_table": table, "cache_seqlens": lengths.cuda()}
        )

        def ours(subject: Subject) -> Chain:
            how = subject.implementation

            def call(q: Any, k: Any, weights: Any, where: Any) -> Any:
                return (
                    subject.library.lightning_indexer(q, k, weights, self.topk, **where, implementation=how),
                )

            with timing.sm80_kernels(self.sm80):
                return timing.jax_chain(call, layers[: subject.calls], where, implementation=how)

        def plain(_: Subject) -> Chain:
            return _in_order(timing.jax_chain(self.plain_indexer, layers[:2], where, implementation="xla"))

        pairs = queries * (self.kv_len - (self.q_len - 1) // 2)
        contenders: Contenders = {OURS: ours} if is_prefill else {OURS: ours, XLA: plain}
        return Workload(moved, 2 * pairs * self.heads * _INDEX_DIM, contenders, fp8=self.fp8_q)

    def plain_indexer(self, q: jax.Array, cache: jax.Array, weights: jax.Array, where: Any) -> Any:
        """What one would write in JAX without this library."""
        pages = cache.reshape(len(cache), -1)[where["block_table"]]
        codes, scales = jnp.split(pages, [_PAGE_SIZE * _INDEX_DIM], axis=-1)
        keys = codes.view(jnp.float8_e4m3fn).reshape(self.batch, -1, _INDEX_DIM).astype(jnp.bfloat16)
        products = jnp.einsum(
            "bqhd,bkd->bqhk", q.astype(jnp.bfloat16), keys, preferred_element_type=jnp.float32
        )
        scores = (weights[..., None] * jax.nn.relu(products)).sum(axis=2) * scales.view(jnp.float32).reshape(
            self.batch, 1, -1
        )
        ends = where["cache_seqlens"][:, None] - jnp.arange(self.q_len)[::-1]
        return jax.lax.top_k(
            jnp.where(jnp.arange(self.kv_len) < ends[..., None], scores, -jnp.inf), self.topk
        )[1:]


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
    SparseTraining("probabilities", 4096, 16, 32768, 2048, indices="shared"),
    SparseTraining("indexer_scores", 4096, 64, 32768, 2048, dim=128, indices="shared"),
    SparseTraining("indexer_backward", 4096, 64, 32768, 2048, dim=128, indices="shared"),
]

TOP_K = [
    TopK(64, 131072, 2048),
    TopK(4096, 32768, 2048),
    TopK(64, 131072, 2048, crowded=True),
]

INDEXER = [
    Indexer(64, 1, 64, 32768, 2048),
    Indexer(1, 4096, 64, 32768, 2048),
    Indexer(64, 1, 64, 32768, 2048, fp8_q=False),
    Indexer(1, 1, 64, 131072, 2048),
]

SM80: list[TopK | Indexer] = [
    TopK(64, 131072, 2048, sm80=True),
    TopK(4096, 32768, 2048, sm80=True),
    Indexer(64, 1, 64, 32768, 2048, sm80=True),
    Indexer(1, 1, 64, 131072, 2048, sm80=True),
]
