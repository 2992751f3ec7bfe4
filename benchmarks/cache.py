"""Writing, quantising and gathering cache rows."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import torch

import jax_mla
from benchmarks import timing
from benchmarks.case import OURS, Chain, Workload

_PAGES, _PAGE_SIZE = 4096, 64


@dataclasses.dataclass(frozen=True)
class CacheOperation:
    operation: str
    kv_format: str
    tokens: int

    def prepare(self) -> Workload:
        dim = 576 if self.kv_format in ("bf16", "fp8", "v32") else 512
        row_bytes = jax_mla.init_kv_cache(1, 1, kv_format=self.kv_format).nbytes
        return Workload(
            self.tokens * (2 * dim + row_bytes),
            0,
            {OURS: functools.partial(getattr(self, self.operation), dim)},
        )

    def _values(self, dim: int) -> list[Any]:
        return timing.to_jax(
            [(timing.normal(self.tokens // _PAGE_SIZE, _PAGE_SIZE, 1, dim),) for _ in range(6)]
        )

    def quantize(self, dim: int) -> Chain:
        return timing.jax_chain(
            lambda x: (jax_mla.quantize_k_cache(x, self.kv_format).view(jnp.uint8),), self._values(dim)
        )

    def gather(self, dim: int) -> Chain:
        caches = [(jax_mla.quantize_k_cache(x, self.kv_format),) for (x,) in self._values(dim)]
        table = timing.to_jax(torch.randperm(self.tokens // _PAGE_SIZE, device="cuda").int().reshape(32, -1))

        def call(cache: Any, table: Any, boundaries: Any) -> Any:
            return (jax_mla.gather_cache(cache, table, boundaries, self.tokens, kv_format=self.kv_format),)

        return timing.jax_chain(call, caches, table, jnp.arange(33) * (self.tokens // 32))

    def write(self, dim: int) -> Chain:
        writes = timing.to_jax(
            [
                (
                    timing.normal(self.tokens, dim - 64),
                    timing.normal(self.tokens, 64),
                    torch.randperm(_PAGES * _PAGE_SIZE, device="cuda")[: self.tokens].int(),
                )
                for _ in range(64)
            ]
        )

        def chain(cache: Any, writes: Any) -> Any:
            for latent, rope, slots in writes:
                cache = jax_mla.concat_and_cache_mla(latent, rope, cache, slots, kv_format=self.kv_format)
            return cache

        state = [jax_mla.init_kv_cache(_PAGES, _PAGE_SIZE, kv_format=self.kv_format)]
        compiled = jax.jit(chain, donate_argnums=0).lower(state[0], writes).compile()

        def launch() -> Any:
            state[0] = compiled(state[0], writes)
            return state[0]

        return Chain(launch, jax.block_until_ready, len(writes), [])


MAIN = [
    CacheOperation(operation, kv_format, tokens)
    for operation, tokens in (
        ("write", 128),
        ("quantize", _PAGES * _PAGE_SIZE),
        ("gather", _PAGES * _PAGE_SIZE),
    )
    for kv_format in ("bf16", "fp8", "v32", "v4", "v41_fp4")
    if (operation, kv_format) != ("quantize", "bf16")
]
