"""Sparse decode and sparse prefill, beside FlashMLA, which reads the bytes that jax_mla wrote."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import torch

import jax_mla
from benchmarks import timing
from benchmarks.case import OURS, PLAIN, XLA, Chain, Contenders, Subject, Workload
from benchmarks.indices import Indices, pick_keys

_PAGE_SIZE = 64
_DISTINCT_PAGES = 2048
_FEWEST_PEER_HEADS = 64  # FlashMLA takes 64 or 128, so it runs fewer heads padded.


def prefill_inputs(case: Any) -> tuple[Any, ...]:
    """The `q`, `kv`, `indices` and `topk_length` of one sparse prefill."""
    q, kv = timing.normal(case.q_len, case.heads, case.dim), timing.normal(case.kv_len, 1, case.dim)
    indices, topk_length = pick_keys(case.indices, case.q_len, case.kv_len, case.topk, case.documents)
    return q, kv, indices[:, None], topk_length


def picked_pairs(inputs: tuple[Any, ...]) -> int:
    return int((inputs[2] >= 0).sum())


def _random_cache(pages: int, dim: int, kv_format: str) -> torch.Tensor:
    """Its values repeat. That changes no time, and saves gigabytes of unquantised ones."""
    values = timing.normal(min(pages, _DISTINCT_PAGES), _PAGE_SIZE, 1, dim)
    distinct = timing.to_torch(jax_mla.quantize_k_cache(timing.to_jax(values), kv_format))
    cache = distinct.repeat(-(-pages // len(distinct)), 1, 1, 1)[:pages]
    torch.cuda.synchronize()  # JAX may reuse the memory of `distinct` as soon as it is dropped.
    return cache


def _padded(q: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(q, (0, 0, 0, max(_FEWEST_PEER_HEADS - q.shape[-2], 0)))


def _plain_attention(q: jax.Array, rows: jax.Array) -> Any:
    """What one would write in JAX without this library, on each query's gathered rows."""
    logits = (
        jnp.einsum("...hd,...kd->...hk", q, rows, preferred_element_type=jnp.float32) * q.shape[-1] ** -0.5
    )
    return (jnp.einsum("...hk,...kd->...hd", jax.nn.softmax(logits).astype(q.dtype), rows[..., :512]),)


def _plain_decode(q: jax.Array, indices: jax.Array, cache: jax.Array) -> Any:
    codes, scales, rope = jnp.split(cache.reshape(-1, 656)[indices], [512, 528], axis=-1)
    latent = codes.view(jnp.float8_e4m3fn).astype(jnp.float32) * scales.view(jnp.float32).repeat(128, axis=-1)
    return _plain_attention(q, jnp.concatenate([latent.astype(q.dtype), rope.view(q.dtype)], axis=-1))


@dataclasses.dataclass(frozen=True)
class SparseDecode:
    batch: int
    q_len: int
    heads: int
    kv_len: int
    topk: int
    kv_format: str = "v32"
    option: Literal["", "invariant", "sm80"] = ""
    indices: Indices = "uniform"

    def positions(self) -> torch.Tensor:
        """`[batch, q_len, topk]`. Each request has memory of its own, so they may all pick alike."""
        if self.indices == "uniform":
            picks = pick_keys(self.indices, self.batch * self.q_len, self.kv_len, self.topk)[0]
            return picks.reshape(self.batch, self.q_len, -1)
        requests = [pick_keys(self.indices, self.q_len, self.kv_len, self.topk)[0] for _ in range(8)]
        return torch.stack(requests)[torch.arange(self.batch) % len(requests)]

    def prepare(self) -> Workload:
        torch.manual_seed(0)
        tokens, dim = self.batch * self.q_len, 576 if self.kv_format == "v32" else 512
        row_bytes = jax_mla.init_kv_cache(0, 1, kv_format=self.kv_format).shape[-1]
        moved = tokens * (self.topk * row_bytes + 2 * self.heads * (dim + 512))
        calls = timing.chain_length(moved)
        # Small batches rotate through more requests than they hold, so that the L2 is cold.
        requests = max(self.batch, 64)
        cache = _random_cache(requests * self.kv_len // _PAGE_SIZE, dim, self.kv_format)
        layers = []
        for call in range(calls):
            first_slots = (
                (call * self.batch + torch.arange(self.batch, device="cuda")) % requests * self.kv_len
            )
            layers.append(
                (
                    timing.normal(self.batch, self.q_len, self.heads, dim),
                    self.positions() + first_slots.int()[:, None, None],
                )
            )

        def ours(subject: Subject, option: str = self.option) -> Chain:
            options = {
                "enable_batch_invariant": option == "invariant",
                "implementation": subject.implementation,
            }

            def call(q: Any, indices: Any, cache: Any) -> Any:
                return subject.library.flash_mla_with_kvcache(
                    q, cache, None, None, 512, indices=indices, **options
                )

            with timing.sm80_kernels(option == "sm80"):
                arrays = timing.to_jax((layers[: subject.calls], cache))
                return timing.jax_chain(call, *arrays, implementation=subject.implementation)

        def peer(_: Subject) -> Chain:
            import flash_mla  # Only this contender needs it.

            plan = flash_mla.get_mla_metadata()[0]

            def call(q: Any, indices: Any, cache: Any) -> Any:
                out, lse = flash_mla.flash_mla_with_kvcache(
                    q, cache, None, None, 512, plan, is_fp8_kvcache=True, indices=indices, use_legacy=True
                )
                return out[:, :, : self.heads], lse[:, : self.heads]

            return timing.torch_chain(call, [(_padded(q), indices) for q, indices in layers], cache)

        def plain(_: Subject) -> Chain:
            return timing.jax_chain(_plain_decode, *timing.to_jax((layers[:6], cache)))

        contenders: Contenders = {OURS: ours}
        if self.option:
            contenders[PLAIN] = lambda subject: ours(subject, "")
        if self.option != "sm80":
            contenders["FlashMLA"] = peer
        extras: Contenders = {XLA: plain} if self.kv_format == "v32" else {}
        return Workload(moved, 2 * tokens * self.heads * self.topk * (dim + 512), contenders, extras)


@dataclasses.dataclass(frozen=True)
class SparsePrefill:
    q_len: int
    heads: int
    kv_len: int
    topk: int
    dim: int = 576
    option: Literal["", "sm80"] = ""
    indices: Indices = "uniform"
    documents: int = 1

    def prepare(self) -> Workload:
        torch.manual_seed(0)
        moved = (
            2 * (self.q_len * self.heads * (self.dim + 512) + self.kv_len * self.dim)
            + 4 * self.q_len * self.topk
        )
        layers = [prefill_inputs(self) for _ in range(timing.chain_length(moved, fewest=2))]
        scale = self.dim**-0.5

        def ours(subject: Subject, option: str = self.option) -> Chain:
            def call(*arrays: Any) -> Any:
                return subject.library.flash_mla_sparse_fwd(
                    *arrays[:3], scale, topk_length=arrays[3], implementation=subject.implementation
                )

            with timing.sm80_kernels(option == "sm80"):
                own = timing.to_jax(layers[: subject.calls])
                return timing.jax_chain(call, own, implementation=subject.implementation)

        def peer(_: Subject) -> Chain:
            import flash_mla

            def call(*arrays: Any) -> Any:
                return [
                    x[:, : self.heads]
                    for x in flash_mla.flash_mla_sparse_fwd(
                        *arrays[:3], scale, topk_length=arrays[3], use_legacy=True
                    )
                ]

            return timing.torch_chain(call, [(_padded(q), *rest) for q, *rest in layers])

        def plain(_: Subject) -> Chain:
            return timing.jax_chain(
                lambda q, kv, indices, _: _plain_attention(q, kv[indices[:, 0], 0]), timing.to_jax(layers[:1])
            )

        baseline: Contenders = (
            {PLAIN: lambda subject: ours(subject, "")} if self.option else {"FlashMLA": peer}
        )
        flops = 2 * picked_pairs(layers[0]) * self.heads * (self.dim + 512)
        return Workload(moved, flops, {OURS: ours, **baseline}, {XLA: plain})


DECODE = [
    SparseDecode(128, 2, 128, 32768, 2048),
    SparseDecode(64, 1, 128, 32768, 2048),
    SparseDecode(128, 1, 64, 32768, 2048),
    SparseDecode(128, 1, 16, 32768, 2048),
    SparseDecode(8, 1, 64, 32768, 2048),
    SparseDecode(1, 1, 128, 32768, 2048),
    SparseDecode(1, 1, 64, 32768, 2048),
    SparseDecode(128, 2, 64, 16384, 640, "v4"),
    SparseDecode(128, 2, 128, 16384, 1152, "v4"),
]

INVARIANT = [dataclasses.replace(DECODE[i], option="invariant") for i in (0, 6)]

PREFILL = [
    SparsePrefill(4096, 128, 8192, 2048),
    SparsePrefill(4096, 128, 65536, 2048),
    SparsePrefill(4096, 64, 32768, 2048),
    SparsePrefill(4096, 16, 32768, 2048),
    SparsePrefill(4096, 64, 32768, 512, dim=512),
    SparsePrefill(4096, 128, 32768, 1024, dim=512),
]

SHARED: list[SparseDecode | SparsePrefill] = [
    SparseDecode(64, 4, 16, 32768, 2048, indices="shared"),
    SparsePrefill(4096, 16, 32768, 2048, indices="shared"),
    SparsePrefill(8192, 16, 8192, 2048, indices="shared"),
]

SM80: list[SparseDecode | SparsePrefill] = [
    dataclasses.replace(DECODE[0], option="sm80"),
    dataclasses.replace(DECODE[3], option="sm80"),
    dataclasses.replace(PREFILL[2], option="sm80"),
]
