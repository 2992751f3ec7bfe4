"""Dense paged decode, beside FlashMLA and plain XLA."""

import dataclasses
from typing import Any, Literal

import flash_mla
import jax
import jax.numpy as jnp
import torch

import jax_mla
from benchmarks import timing
from benchmarks.case import OURS, PLAIN, XLA, Chain, Workload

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
    skewed: bool = False
    """One request has `kv_len`, and the others 1/256 of that."""
    option: Literal["", "window", "tree", "invariant", "prefix"] = ""
    """None changes the result: the window picks `kv_len` keys out of 128K, and the tree is causal."""
    prefix: int = 0

    def lengths(self) -> torch.Tensor:
        if self.skewed:
            return torch.tensor([self.kv_len] + [self.kv_len // 256] * (self.batch - 1)).int()
        if self.option in ("window", "prefix"):
            return torch.full([self.batch], self.kv_len).int()
        # Evenly spread from 0.5 to 1.5 times kv_len, so that the total does not depend on a seed.
        spread = 0.5 + (torch.randperm(self.batch) + 0.5) / self.batch
        return (spread * self.kv_len).int()

    def prepare(self) -> Workload:
        torch.manual_seed(0)
        lengths = self.lengths()
        keys, rows = int(lengths.sum()), self.q_len * self.heads
        dtype = torch.float8_e4m3fn if self.fp8 else torch.bfloat16
        distinct_keys = keys - (self.batch - 1) * self.prefix
        moved = (
            distinct_keys + self.batch * rows
        ) * self.dim * dtype.itemsize + 2 * self.batch * rows * self.dim_v
        table, pages = shuffled_table(lengths, self.page_size, self.prefix)
        layers = [
            (
                timing.normal(self.batch, self.q_len, self.heads, self.dim).to(dtype),
                timing.normal(pages, self.page_size, 1, self.dim).to(dtype),
            )
            for _ in range(timing.chain_length(moved))
        ]
        lengths = lengths.cuda()
        causal = self.q_len > 1

        def ours(option: str = self.option) -> Chain:
            own_table, own_lengths = timing.to_jax((table, lengths))
            static: dict[str, Any] = {"causal": causal, "enable_batch_invariant": option == "invariant"}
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
            plan = jax_mla.get_mla_metadata(own_lengths if self.planned else None, rows)

            def call(q: Any, cache: Any, table: Any, lengths: Any, plan: Any, traced: Any) -> Any:
                return jax_mla.flash_mla_with_kvcache(
                    q,
                    cache,
                    table,
                    lengths,
                    self.dim_v,
                    plan[0],
                    plan[1],
                    **static,
                    **traced,
                    implementation="cuda",
                )

            return timing.jax_chain(call, timing.to_jax(layers), own_table, own_lengths, plan, traced)

        def peer() -> Chain:
            plan, _ = flash_mla.get_mla_metadata()  # The first call fills it in, outside the timed graph.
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

        def plain() -> Chain:
            return timing.jax_chain(self.plain_decode, *timing.to_jax((layers[:4], table, lengths)))

        has_peer = self.page_size == _PEER_PAGE_SIZE and self.dim == 576
        contenders = {
            OURS: ours,
            **({PLAIN: lambda: ours("")} if self.option else {}),
            **({"FlashMLA": peer} if has_peer else {}),
            **({} if self.fp8 or self.option else {XLA: plain}),
        }
        return Workload(moved, 2 * keys * rows * (self.dim + self.dim_v), contenders)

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

OPTIONS = [
    dataclasses.replace(case, **change)
    for case in (Decode(128, 1, 128, 4096), Decode(128, 1, 16, 4096), Decode(1, 1, 16, 8192))
    for change in list[dict[str, Any]]([{}, {"page_size": 16}, {"page_size": 1}, {"planned": False}])
]

SERVING = [
    *(Decode(batch, 1, heads, 4096, option="window") for batch, heads in ((128, 128), (128, 16), (1, 16))),
    *(Decode(*shape, option="tree") for shape in ((32, 4, 16, 8192), (32, 16, 16, 2048), (1, 8, 128, 8192))),
    Decode(64, 1, 16, 17408, option="prefix", prefix=16384),
    Decode(32, 2, 128, 9216, option="prefix", prefix=8192),
]

INVARIANT = [dataclasses.replace(MAIN[i], option="invariant") for i in (0, 2, 3, 4, 16, 8, 9, 10, 11, 12)]

MODELS = [
    Decode(3, 1, 2, 300),
    Decode(48, 1, 5, 3000),
    Decode(24, 3, 8, 20000),
    Decode(96, 1, 32, 2500),
    Decode(40, 3, 64, 6000),
    Decode(4, 32, 128, 10000),
    Decode(4096, 1, 16, 100),
    Decode(128, 1, 128, 131072, skewed=True),
    Decode(96, 1, 64, 5000, dim=512),
    Decode(96, 1, 32, 5000, dim=320, dim_v=256),
    Decode(96, 1, 40, 5000, dim=288, dim_v=256),
]
