"""Sparse decode and sparse prefill, beside FlashMLA, which reads the bytes that jax_mla wrote."""

import dataclasses
from typing import Any

import flash_mla
import jax
import jax.numpy as jnp
import torch

import jax_mla
from benchmarks import timing
from benchmarks.case import OURS, PLAIN, XLA, Chain, Workload

_PAGE_SIZE = 64
_FEWEST_PEER_HEADS = 64  # FlashMLA takes 64 or 128, so it runs fewer heads padded.


def distinct_indices(lists: int, kv_len: int, topk: int) -> torch.Tensor:
    return torch.rand(lists, kv_len, device="cuda").topk(topk, sorted=False).indices.int()


def prefill_inputs(q_len: int, heads: int, kv_len: int, topk: int, dim: int) -> tuple[torch.Tensor, ...]:
    """The `q`, `kv` and `indices` of one sparse prefill."""
    q, kv = timing.normal(q_len, heads, dim), timing.normal(kv_len, 1, dim)
    return q, kv, distinct_indices(q_len, kv_len, topk)[:, None]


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
    invariant: bool = False

    def prepare(self) -> Workload:
        torch.manual_seed(0)
        tokens, dim = self.batch * self.q_len, 576 if self.kv_format == "v32" else 512
        row_bytes = jax_mla.init_kv_cache(0, 1, kv_format=self.kv_format).shape[-1]
        moved = tokens * (self.topk * row_bytes + 2 * self.heads * (dim + 512))
        calls = timing.chain_length(moved)
        # Small batches rotate through more requests than they hold, so that the L2 is cold.
        requests = max(self.batch, 64)
        cache = jax_mla.quantize_k_cache(
            timing.to_jax(timing.normal(requests * self.kv_len // _PAGE_SIZE, _PAGE_SIZE, 1, dim)),
            self.kv_format,
        )
        layers = []
        for call in range(calls):
            first_slots = (
                (call * self.batch + torch.arange(self.batch, device="cuda")) % requests * self.kv_len
            )
            positions = distinct_indices(tokens, self.kv_len, self.topk).reshape(self.batch, self.q_len, -1)
            layers.append(
                (
                    timing.normal(self.batch, self.q_len, self.heads, dim),
                    positions + first_slots.int()[:, None, None],
                )
            )

        def ours(invariant: bool = self.invariant) -> Chain:
            def call(q: Any, indices: Any, cache: Any) -> Any:
                return jax_mla.flash_mla_with_kvcache(
                    q,
                    cache,
                    None,
                    None,
                    512,
                    indices=indices,
                    enable_batch_invariant=invariant,
                    implementation="cuda",
                )

            return timing.jax_chain(call, timing.to_jax(layers), cache)

        def peer() -> Chain:
            plan, _ = flash_mla.get_mla_metadata()

            def call(q: Any, indices: Any, cache: Any) -> Any:
                out, lse = flash_mla.flash_mla_with_kvcache(
                    q, cache, None, None, 512, plan, is_fp8_kvcache=True, indices=indices, use_legacy=True
                )
                return out[:, :, : self.heads], lse[:, : self.heads]

            return timing.torch_chain(
                call, [(_padded(q), indices) for q, indices in layers], timing.to_torch(cache)
            )

        def plain() -> Chain:
            return timing.jax_chain(_plain_decode, timing.to_jax(layers[:6]), cache)

        contenders = {
            OURS: ours,
            **({PLAIN: lambda: ours(False)} if self.invariant else {}),
            "FlashMLA": peer,
            **({XLA: plain} if self.kv_format == "v32" and not self.invariant else {}),
        }
        return Workload(moved, 2 * tokens * self.heads * self.topk * (dim + 512), contenders)


@dataclasses.dataclass(frozen=True)
class SparsePrefill:
    q_len: int
    heads: int
    kv_len: int
    topk: int
    dim: int = 576

    def prepare(self) -> Workload:
        torch.manual_seed(0)
        moved = (
            2 * (self.q_len * self.heads * (self.dim + 512) + self.kv_len * self.dim)
            + 4 * self.q_len * self.topk
        )
        layers = [
            prefill_inputs(self.q_len, self.heads, self.kv_len, self.topk, self.dim)
            for _ in range(timing.chain_length(moved, fewest=2))
        ]
        scale = self.dim**-0.5

        def ours() -> Chain:
            return timing.jax_chain(
                lambda q, kv, indices: jax_mla.flash_mla_sparse_fwd(
                    q, kv, indices, scale, implementation="cuda"
                ),
                timing.to_jax(layers),
            )

        def peer() -> Chain:
            def call(*arrays: Any) -> Any:
                return [
                    x[:, : self.heads]
                    for x in flash_mla.flash_mla_sparse_fwd(*arrays, scale, use_legacy=True)
                ]

            return timing.torch_chain(call, [(_padded(q), *rest) for q, *rest in layers])

        def plain() -> Chain:
            return timing.jax_chain(
                lambda q, kv, indices: _plain_attention(q, kv[indices[:, 0], 0]), timing.to_jax(layers[:1])
            )

        contenders = {OURS: ours, "FlashMLA": peer, XLA: plain}
        return Workload(moved, 2 * self.q_len * self.heads * self.topk * (self.dim + 512), contenders)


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

INVARIANT = [dataclasses.replace(DECODE[i], invariant=True) for i in (0, 2, 5, 6)]

PREFILL = [
    SparsePrefill(4096, 128, 8192, 2048),
    SparsePrefill(4096, 128, 65536, 2048),
    SparsePrefill(4096, 64, 32768, 2048),
    SparsePrefill(4096, 16, 32768, 2048),
    SparsePrefill(4096, 64, 32768, 512, dim=512),
    SparsePrefill(4096, 128, 32768, 1024, dim=512),
]

MODELS: list[SparseDecode | SparsePrefill] = [
    SparseDecode(20, 3, 32, 8192, 2048),
    SparseDecode(500, 1, 64, 2048, 128, "v4"),
    SparseDecode(33, 1, 128, 16384, 512, "v4"),
    SparsePrefill(37, 128, 5000, 2048),
    SparsePrefill(9000, 64, 9000, 128, dim=512),
]
