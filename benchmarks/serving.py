"""Ragged batches, beside their parts called separately."""

import dataclasses
from typing import Any

import torch

from benchmarks import timing
from benchmarks.case import OURS, PLAIN, Chain, Subject, Workload
from benchmarks.decode import shuffled_table

_PAGE_SIZE, _DRAFT_TOKENS, _IDLE_SLOTS = 64, 4, 8


@dataclasses.dataclass(frozen=True)
class Mixed:
    heads: int
    kv_len: int
    decodes: int
    drafts: int = 0
    chunk: int = 0
    """The tokens of one prefill chunk."""

    def prepare(self) -> Workload:
        torch.manual_seed(0)
        kinds = (self.decodes, 1), (self.drafts, _DRAFT_TOKENS), (1, self.chunk)
        parts = [(batch, q_len) for batch, q_len in kinds if batch * q_len]
        counts = torch.tensor([q_len for batch, q_len in parts for _ in range(batch)] + [0] * _IDLE_SLOTS)
        lengths = ((counts > 0) * self.kv_len).int()
        table, pages = shuffled_table(lengths, _PAGE_SIZE)
        tokens, lengths = int(counts.sum()), lengths.cuda()
        moved = 1152 * int(lengths.sum()) + 2176 * tokens * self.heads
        layers = [
            (timing.normal(tokens, self.heads, 576), timing.normal(pages, _PAGE_SIZE, 1, 576))
            for _ in range(timing.chain_length(moved))
        ]

        def attend(subject: Subject, *arrays: Any, **options: Any) -> Any:
            return subject.library.flash_mla_with_kvcache(
                *arrays, 512, causal=True, implementation=subject.implementation, **options
            )[0]

        def together(subject: Subject) -> Chain:
            boundaries = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int().cuda()
            return timing.jax_chain(
                lambda *x: (attend(subject, *x[:4], cu_seqlens_q=x[4]),),
                *timing.to_jax((layers[: subject.calls], table, lengths, boundaries)),
                implementation=subject.implementation,
            )

        def apart(subject: Subject) -> Chain:
            def split(q: Any) -> list[Any]:
                pieces = q.split([batch * q_len for batch, q_len in parts])
                return [
                    x.reshape(*part, self.heads, 576).clone() for x, part in zip(pieces, parts, strict=True)
                ]

            batches = [batch for batch, _ in parts] + [_IDLE_SLOTS]
            requests = [[x.clone() for x in array.split(batches)] for array in (table, lengths)]
            chain = timing.jax_chain(
                lambda qs, cache, *x: [
                    attend(subject, q, cache, *own) for q, *own in zip(qs, *x, strict=False)
                ],
                *timing.to_jax(([(split(q), cache) for q, cache in layers], *requests)),
            )
            chain.first_results = [torch.cat([x.flatten(0, 1) for x in chain.first_results])]
            return chain

        return Workload(moved, 2176 * tokens * self.heads * self.kv_len, {OURS: together, PLAIN: apart})


MIXED = [
    Mixed(128, 4096, decodes=64, drafts=8, chunk=256),
    Mixed(16, 4096, decodes=96, drafts=16, chunk=512),
    Mixed(16, 4096, decodes=8),
]
