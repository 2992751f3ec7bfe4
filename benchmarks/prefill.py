"""Dense prefill, forward and backward, beside cuDNN through torch and `jax.nn.dot_product_attention`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import jax_mla
from benchmarks import timing
from benchmarks.case import OURS, Chain, Workload


@dataclasses.dataclass(frozen=True)
class Prefill:
    batch: int
    length: int
    heads: int
    dim: int = 192
    dim_v: int = 128
    causal: bool = True
    backward: bool = False
    deterministic: bool = False
    form: str = "batch"
    """How jax_mla is given the sequences: as a `batch`, through `varlen`, or in one row with `segments`."""

    def attend(self, q: Any, k: Any, v: Any, layout: jax.Array) -> jax.Array:
        options: Any = {"causal": self.causal, "deterministic": self.deterministic, "implementation": "cuda"}
        if self.form == "batch":
            return jax_mla.mla_attention(q, k, v, **options)
        q, k, v = (jax.lax.collapse(x, 0, 2) for x in (q, k, v))
        if self.form == "varlen":
            out, _ = jax_mla.flash_attn_varlen_func(q, k, v, layout, layout, **options)
        else:
            out = jax_mla.mla_attention(q[None], k[None], v[None], segment_ids=layout, **options)
        return out.reshape(self.batch, self.length, self.heads, self.dim_v)

    def attend_padded(self, q: Any, k: Any, v: Any, _: jax.Array) -> jax.Array:
        """`jax.nn` wants values as wide as keys."""
        v = jnp.pad(v, [(0, 0), (0, 0), (0, 0), (0, self.dim - self.dim_v)])
        return jax.nn.dot_product_attention(q, k, v, is_causal=self.causal, implementation="cudnn")[
            ..., : self.dim_v
        ]

    def prepare(self) -> Workload:
        torch.manual_seed(0)
        rows = self.batch * self.length * self.heads
        moved = 4 * rows * (self.dim + self.dim_v) * (2 if self.backward else 1)
        columns = 3 * self.dim + 2 * self.dim_v if self.backward else self.dim + self.dim_v
        layers = [
            [
                timing.normal(self.batch, self.length, self.heads, dim)
                for dim in (self.dim, self.dim, self.dim_v, self.dim_v)
            ]
            for _ in range(
                timing.chain_length(moved, fewest=2 if moved > 5e8 or self.length > 4096 else None)
            )
        ]
        layout = jnp.arange(self.batch + 1) * self.length
        if self.form == "segments":
            layout = jnp.arange(self.batch * self.length)[None] // self.length

        def in_jax(attend: Callable[..., jax.Array]) -> Chain:
            buffers = timing.to_jax(layers)
            if not self.backward:
                return timing.jax_chain(
                    lambda q, k, v, _, layout: (attend(q, k, v, layout),), buffers, layout
                )
            forward = jax.jit(lambda q, k, v, layout: jax.vjp(lambda *x: attend(*x, layout), q, k, v)[1])
            saved = [(forward(q, k, v, layout), d_out) for q, k, v, d_out in buffers]
            return timing.jax_chain(lambda pull_back, d_out: pull_back(d_out), saved)

        def cudnn_forward(q: Any, k: Any, v: Any, _: Any = None) -> Any:
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                heads_first = (x.transpose(1, 2) for x in (q, k, v))
                out = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=self.causal)
            return (out.transpose(1, 2),)

        def cudnn() -> Chain:
            if not self.backward:
                return timing.torch_chain(cudnn_forward, layers)
            # A backward pass runs on the stream of its forward pass, which must be the one that is captured.
            with torch.cuda.stream(timing.torch_stream()):
                leaves = [[x.detach().requires_grad_() for x in layer[:3]] for layer in layers]
                saved = [(cudnn_forward(*x), x, layer[3]) for x, layer in zip(leaves, layers, strict=True)]
            return timing.torch_chain(functools.partial(torch.autograd.grad, retain_graph=True), saved)

        contenders = {
            OURS: lambda: in_jax(self.attend),
            "cuDNN": cudnn,
            "jax.nn": lambda: in_jax(self.attend_padded),
        }
        return Workload(moved, rows * self.length * columns * (1 if self.causal else 2), contenders)


FORWARD = [
    Prefill(2, 4096, 128),
    Prefill(1, 16384, 16),
    Prefill(16, 1024, 16),
    Prefill(2, 8192, 16, causal=False),
    Prefill(2, 8192, 16, dim=128),
    Prefill(2, 8192, 20, dim=256, dim_v=256),
]
BACKWARD = [dataclasses.replace(case, backward=True) for case in FORWARD]

OPTIONS = [
    *(
        Prefill(8, 1024, 16, backward=b, form=f)
        for b in (False, True)
        for f in ("batch", "varlen", "segments")
    ),
    *(dataclasses.replace(BACKWARD[i], deterministic=True) for i in (0, 1, 4, 5)),
]

MODELS = [
    dataclasses.replace(case, backward=backward)
    for backward in (False, True)
    for case in (
        Prefill(1, 512, 16),
        Prefill(3, 3000, 5),
        Prefill(64, 200, 32, dim=128),
        Prefill(4, 2000, 40, dim=96, dim_v=64),
    )
]
