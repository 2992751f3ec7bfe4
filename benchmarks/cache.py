"""Writing, quantising and gathering cache rows."""

import contextlib
import dataclasses
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import torch

import jax_mla
from benchmarks import timing
from benchmarks.case import OURS, XLA, Chain, Contenders, Subject, Workload

_PAGES, _PAGE_SIZE = 4096, 64


def _without_kernels(library: Any) -> contextlib.AbstractContextManager[None]:
    """The cache functions take no `implementation`. They are portable where the extension is missing."""
    return timing.traced_afresh(
        mock.patch.object(library._core.extension, "why_unavailable", lambda: "hidden")
    )


@dataclasses.dataclass(frozen=True)
class CacheOperation:
    operation: str
    kv_format: str
    tokens: int
    sm80: bool = False
    """Runs as on other GPUs, beside the portable path."""

    def prepare(self) -> Workload:
        dim = 576 if self.kv_format in ("bf16", "fp8", "v32") else 512
        row_bytes = jax_mla.init_kv_cache(1, 1, kv_format=self.kv_format).nbytes

        def ours(subject: Subject) -> Chain:
            torch.manual_seed(0)
            portable = subject.implementation == "xla"
            with _without_kernels(subject.library) if portable else timing.sm80_kernels(self.sm80):
                return getattr(self, self.operation)(subject, dim)

        contenders: Contenders = {OURS: ours}
        if self.sm80:
            contenders[XLA] = lambda subject: ours(Subject(subject.library, "xla", calls=32))
        return Workload(self.tokens * (2 * dim + row_bytes), 0, contenders)

    def _values(self, subject: Subject, dim: int) -> list[Any]:
        return timing.to_jax(
            [
                (timing.normal(self.tokens // _PAGE_SIZE, _PAGE_SIZE, 1, dim),)
                for _ in range(subject.calls or 6)
            ],
        )

    def quantize(self, subject: Subject, dim: int) -> Chain:
        return timing.jax_chain(
            lambda x: (subject.library.quantize_k_cache(x, self.kv_format).view(jnp.uint8),),
            self._values(subject, dim),
        )

    def gather(self, subject: Subject, dim: int) -> Chain:
        table = timing.to_jax(torch.randperm(self.tokens // _PAGE_SIZE, device="cuda").int().reshape(32, -1))
        caches = [(jax_mla.quantize_k_cache(x, self.kv_format),) for (x,) in self._values(subject, dim)]

        def call(cache: Any, table: Any, boundaries: Any) -> Any:
            return (
                subject.library.gather_cache(cache, table, boundaries, self.tokens, kv_format=self.kv_format),
            )

        return timing.jax_chain(call, caches, table, jnp.arange(33) * (self.tokens // 32))

    def write(self, subject: Subject, dim: int) -> Chain:
        # With an argument for each call, passing them would take longer than the writes.
        writes = timing.to_jax(
            [
                (
                    timing.normal(self.tokens, dim - 64),
                    timing.normal(self.tokens, 64),
                    torch.randperm(_PAGES * _PAGE_SIZE, device="cuda")[: self.tokens].int(),
                )
                for _ in range(4)
            ],
        )
        calls = subject.calls or 128

        def chain(cache: Any, writes: Any, calls: int = calls) -> Any:
            for call in range(calls):
                # As between layers, no work can be shared or done ahead.
                cache, (latent, rope, slots) = jax.lax.optimization_barrier(
                    (cache, writes[call % len(writes)])
                )
                cache = subject.library.concat_and_cache_mla(
                    latent, rope, cache, slots, kv_format=self.kv_format
                )
            return cache

        state = [jax_mla.init_kv_cache(_PAGES, _PAGE_SIZE, kv_format=self.kv_format)]
        first = jax.jit(lambda cache, writes: chain(cache, writes, 1).view(jnp.uint8))(state[0], writes)
        compiled = jax.jit(chain, donate_argnums=0).lower(state[0], writes).compile()

        def launch() -> Any:
            state[0] = compiled(state[0], writes)
            return state[0]

        return Chain(launch, jax.block_until_ready, calls, [timing.to_torch(first)])


def cases(*formats: str) -> list[CacheOperation]:
    sizes = {"write": 128, "quantize": _PAGES * _PAGE_SIZE, "gather": _PAGES * _PAGE_SIZE}
    return [
        CacheOperation(operation, kv_format, tokens)
        for operation, tokens in sizes.items()
        for kv_format in formats
        if (operation, kv_format) != ("quantize", "bf16")
    ]


MAIN = cases("bf16", "v32")
SM80 = [CacheOperation("write", "v32", 128, sm80=True)]
