"""The top-k and the indexer, beside XLA."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import torch

import jax_mla
from benchmarks import timing
from benchmarks.case import OURS, XLA, Chain, Contenders, Subject, Workload
from benchmarks.decode import shuffled_table

_PAGE_SIZE, _INDEX_DIM = 64, 128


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
    """Decode from an `index_fp8` cache, or with one request, prefill over packed keys."""

    batch: int
    q_len: int
    heads: int
    kv_len: int
    topk: int
    fp8_q: bool = True
    fp8_k: bool = True
    """Only prefill can do without."""
    sm80: bool = False

    def prepare(self) -> Workload:
        torch.manual_seed(0)
        queries = self.batch * self.q_len
        query_bytes = self.heads * _INDEX_DIM * (1 if self.fp8_q else 2) + 4 * self.topk
        moved = self.batch * self.kv_len * (132 if self.fp8_k else 256) + queries * query_bytes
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
            if is_prefill:
                keys = keys.reshape(-1, _INDEX_DIM).astype(jnp.float8_e4m3fn if self.fp8_k else keys.dtype)
            else:
                keys = jax_mla.quantize_k_cache(keys, "index_fp8")
            return q.astype(jnp.float8_e4m3fn) if self.fp8_q else q, keys, weights

        layers = [layer() for _ in range(timing.chain_length(moved, fewest=2) if not is_prefill else 2)]
        where = timing.to_jax(
            {"k_scale": torch.rand(self.kv_len, device="cuda") + 1 if self.fp8_k else None}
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
            return _in_order(timing.jax_chain(self.plain_indexer, layers[:2], where))

        # A query that takes all its keys needs no scores.
        pairs = self.batch * sum(range(max(self.kv_len - self.q_len, self.topk) + 1, self.kv_len + 1))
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


TOP_K = [
    TopK(64, 131072, 2048),
    TopK(4096, 32768, 2048),
    TopK(64, 131072, 2048, crowded=True),
]

INDEXER = [
    Indexer(1, 1, 64, 32768, 2048, fp8_q=False),
    Indexer(32, 1, 64, 32768, 2048, fp8_q=False),
    Indexer(32, 2, 64, 32768, 2048, fp8_q=False),
    Indexer(1, 1, 64, 131072, 2048),
    Indexer(64, 1, 64, 32768, 2048),
    Indexer(1, 4096, 64, 32768, 2048),
    Indexer(1, 8192, 64, 8192, 2048, fp8_q=False, fp8_k=False),
]

SM80: list[TopK | Indexer] = [
    TopK(64, 131072, 2048, sm80=True),
    TopK(4096, 32768, 2048, sm80=True),
    Indexer(64, 1, 64, 32768, 2048, sm80=True),
    Indexer(1, 1, 64, 131072, 2048, sm80=True),
]
