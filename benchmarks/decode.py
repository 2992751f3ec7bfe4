"""Dense paged decode, beside FlashMLA and plain XLA."""

import dataclasses
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import torch

from benchmarks import timing
from benchmarks.case import OURS, PLAIN, XLA, Chain, Contenders, Subject, Workload
from benchmarks.logits import Logits, shape_logits

_PEER_PAGE_SIZE = 64  # The only one that FlashMLA takes.
_WINDOW_CONTEXT = 131072


@dataclasses.dataclass(frozen=True)
class Decode:
    batch: int
    q_len: int
    heads: int
    kv_len: int
    page_size: int = 64
    dim: int = 576
    dim_v: int = 512
    fp8: bool = False
    """Of both the queries and the cache."""
    planned: bool = True
    lengths: Literal["spread", "equal", "skewed"] = "spread"
    """Skewed: one request has `kv_len`, and the others 1/256 of that."""
    logits: Logits = "normal"
    option: Literal["", "window", "tree", "invariant", "prefix", "sm80"] = ""
    """None changes the result: the window picks `kv_len` keys out of 128K, and the tree is causal."""
    prefix: int = 0

    def draw_lengths(self) -> torch.Tensor:
        if self.lengths == "skewed":
            return torch.tensor([self.kv_len] + [self.kv_len // 256] * (self.batch - 1)).int()
        if self.lengths == "equal" or self.option in ("window", "prefix"):
            return torch.full([self.batch], self.kv_len).int()
        # Evenly spread from 0.5 to 1.5 times kv_len, so that the total does not depend on a seed.
        spread = 0.5 + (torch.randperm(self.batch) + 0.5) / self.batch
        return (spread * self.kv_len).int()

    def prepare(self) -> Workload:
        torch.manual_seed(0)
        lengths = self.draw_lengths()
        keys, rows = int(lengths.sum()), self.q_len * self.heads
        dtype = torch.float8_e4m3fn if self.fp8 else torch.bfloat16
        distinct_keys = keys - (self.batch - 1) * self.prefix
        moved = (
            distinct_keys + self.batch * rows
        ) * self.dim * dtype.itemsize + 2 * self.batch * rows * self.dim_v
        table, pages = shuffled_table(lengths, self.page_size, self.prefix)
        lengths = lengths.cuda()
        progress = self._progress(table, lengths, pages)

        def layer() -> tuple[torch.Tensor, torch.Tensor]:
            q = timing.normal(self.batch, self.q_len, self.heads, self.dim)
            cache = timing.normal(pages, self.page_size, 1, self.dim)
            shape_logits(self.logits, q, cache, progress)
            return q.to(dtype), cache.to(dtype)

        layers = [layer() for _ in range(timing.chain_length(moved))]
        causal = self.q_len > 1

        def ours(subject: Subject, option: str = self.option) -> Chain:
            own_table, own_lengths = timing.to_jax((table, lengths))
            static: dict[str, Any] = {"causal": causal, "enable_batch_invariant": option == "invariant"}
            static["implementation"] = subject.implementation
            traced: dict[str, Any] = {}
            if option == "window":
                skipped = _WINDOW_CONTEXT - self.kv_len
                own_table = jnp.pad(own_table, [(0, 0), (skipped // self.page_size, 0)], constant_values=-1)
                own_lengths, static["window"] = own_lengths + skipped, self.kv_len
            elif option == "tree":
                static["causal"] = False
                traced["tree_mask"] = jnp.tile(jnp.tri(self.q_len, dtype=bool), (self.batch, 1, 1))
            elif option == "prefix":
                traced["shared_prefix_len"] = jnp.int32(self.prefix)

            def call(q: Any, cache: Any, table: Any, lengths: Any, plan: Any, traced: Any) -> Any:
                return subject.library.flash_mla_with_kvcache(
                    q, cache, table, lengths, self.dim_v, *plan, **static, **traced
                )

            with timing.sm80_kernels(option == "sm80"):
                plan = subject.library.get_mla_metadata(own_lengths if self.planned else None, rows)
                own, shared = timing.to_jax(layers[: subject.calls]), (own_table, own_lengths, plan, traced)
                return timing.jax_chain(call, own, *shared, implementation=subject.implementation)

        def peer(_: Subject) -> Chain:
            import flash_mla  # Only this contender needs it.

            plan = flash_mla.get_mla_metadata()[0]  # The first call fills it in, outside the timed graph.
            options: dict[str, Any] = {"causal": causal, "use_legacy": True}
            if self.fp8:
                one = torch.ones(1, device="cuda")
                options |= {"is_fp8_kvcache": True, "descale_q": one, "descale_k": one}
                plan.tile_scheduler_metadata, plan.num_splits = flash_mla.get_mla_decoding_metadata(
                    lengths, rows, 1, is_fp8_kvcache=True, use_legacy=True
                )

            def call(q: Any, cache: Any) -> Any:
                return flash_mla.flash_mla_with_kvcache(q, cache, table, lengths, self.dim_v, plan, **options)

            return timing.torch_chain(call, layers)

        def plain(_: Subject) -> Chain:
            return timing.jax_chain(self.plain_decode, *timing.to_jax((layers[:4], table, lengths)))

        contenders: Contenders = {OURS: ours}
        if self.option:
            contenders[PLAIN] = lambda subject: ours(subject, "")
        if self.page_size == _PEER_PAGE_SIZE and self.dim == 576 and self.option != "sm80":
            contenders["FlashMLA"] = peer
        extras: Contenders = {XLA: plain} if not self.fp8 and self.option in ("", "sm80") else {}
        return Workload(moved, 2 * keys * rows * (self.dim + self.dim_v), contenders, extras, self.fp8)

    def _progress(self, table: torch.Tensor, lengths: torch.Tensor, pages: int) -> torch.Tensor:
        """How far along its request each row of the cache lies, from 0 to 1."""
        positions = torch.arange(table.shape[1] * self.page_size, device="cuda").reshape(-1, self.page_size)
        live = positions[:, 0] < lengths[:, None]
        progress = torch.zeros(pages, self.page_size, device="cuda")
        progress[table[live].long()] = (positions / lengths[:, None, None])[live]
        return progress[..., None]

    def plain_decode(self, q: jax.Array, cache: jax.Array, table: jax.Array, lengths: jax.Array) -> Any:
        """What one would write in JAX without this library."""
        rows = cache[table].reshape(self.batch, -1, self.dim)
        logits = jnp.einsum("bqhd,bkd->bqhk", q, rows, preferred_element_type=jnp.float32) * self.dim**-0.5
        ends = lengths[:, None] - jnp.arange(self.q_len)[::-1]
        logits = jnp.where(jnp.arange(rows.shape[1]) < ends[:, :, None, None], logits, -jnp.inf)
        out = jnp.einsum("bqhk,bkd->bqhd", jax.nn.softmax(logits).astype(q.dtype), rows[..., : self.dim_v])
        return out, jax.nn.logsumexp(logits, axis=-1).swapaxes(1, 2)


def shuffled_table(lengths: torch.Tensor, page_size: int, prefix: int = 0) -> tuple[torch.Tensor, int]:
    """Returns a block table on the GPU, and the number of pages that it uses."""
    counts = (lengths + page_size - 1) // page_size
    live = torch.arange(int(counts.max())) < counts[:, None]
    table = torch.zeros(live.shape, dtype=torch.int32)
    live[1:, : prefix // page_size] = False
    table[live] = torch.randperm(int(live.sum())).int()
    table[1:, : prefix // page_size] = table[0, : prefix // page_size]
    return table.cuda(), int(live.sum())


MAIN = [
    Decode(128, 1, 128, 4096),
    Decode(128, 2, 128, 4096),
    Decode(64, 1, 128, 16384),
    Decode(128, 1, 64, 4096),
    Decode(128, 1, 16, 4096),
    Decode(32, 4, 16, 8192),
    Decode(32, 5, 16, 8192),
    Decode(64, 1, 20, 8192),
    Decode(1, 1, 16, 1024),
    Decode(1, 1, 16, 8192),
    Decode(1, 1, 16, 131072),
    Decode(1, 1, 128, 8192),
    Decode(1, 1, 128, 131072),
    Decode(8, 1, 16, 4096),
    Decode(8, 1, 128, 4096),
    Decode(32, 1, 16, 1024),
    Decode(512, 1, 16, 256),
    Decode(512, 1, 128, 512),
]

FP8 = [dataclasses.replace(MAIN[i], fp8=True) for i in (0, 1, 3, 4, 9, 10, 13)]

LOGITS = [Decode(128, 1, 128, 4096, lengths="equal", logits=logits) for logits in get_args(Logits)]

OPTIONS = [
    Decode(128, 1, 128, 4096, page_size=1),
    Decode(128, 1, 16, 4096, page_size=16),
    Decode(128, 1, 16, 4096, page_size=1),
    Decode(1, 1, 16, 8192, planned=False),
]

MASKS = [
    Decode(64, 1, 16, 17408, option="prefix", prefix=16384),
    Decode(128, 1, 128, 4096, option="window"),
    Decode(1, 1, 16, 4096, option="window"),
    Decode(32, 4, 16, 8192, option="tree"),
]

INVARIANT = [dataclasses.replace(MAIN[i], option="invariant") for i in (0, 4, 9)]

SM80 = [dataclasses.replace(MAIN[i], option="sm80") for i in (0, 4, 9)]
