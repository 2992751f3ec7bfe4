"""Dense prefill, forward and backward, beside cuDNN and FlashAttention-2 through torch."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, get_args

import jax
import jax.numpy as jnp
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import flash_attention_3, timing
from benchmarks.case import OURS, PLAIN, Chain, Contenders, Subject, Workload
from benchmarks.logits import Logits, shape_logits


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
    logits: Logits = "normal"
    choice: str = "none"
    """Gives jax_mla a random quarter of the keys for each query, as a `mask` or as `indices`."""
    fp8: bool = False
    """Gives jax_mla and FlashAttention-3 FP8 inputs. Plain is jax_mla on the same values in bf16."""
    sm80: bool = False
    """Runs the kernels for other GPUs, beside FlashAttention-2, which is written for the same ones."""

    def attend(self, subject: Subject, q: Any, k: Any, v: Any, layout: jax.Array) -> jax.Array:
        options: Any = {"causal": self.causal, "deterministic": self.deterministic}
        options["implementation"] = subject.implementation
        if self.choice != "none":
            options[self.choice] = layout
        if self.form == "batch":
            return subject.library.mla_attention(q, k, v, **options)
        q, k, v = (jax.lax.collapse(x, 0, 2) for x in (q, k, v))
        if self.form == "varlen":
            out, _ = subject.library.flash_attn_varlen_func(q, k, v, layout, layout, **options)
        else:
            out = subject.library.mla_attention(q[None], k[None], v[None], segment_ids=layout, **options)
        return out.reshape(self.batch, self.length, self.heads, self.dim_v)

    def attend_padded(self, q: Any, k: Any, v: Any, _: jax.Array) -> jax.Array:
        """`jax.nn` wants values as wide as keys."""
        v = jnp.pad(v, [(0, 0), (0, 0), (0, 0), (0, self.dim - self.dim_v)])
        return jax.nn.dot_product_attention(q, k, v, is_causal=self.causal, implementation="cudnn")[
            ..., : self.dim_v
        ]

    def _layer(self) -> list[torch.Tensor]:
        """`q`, `k`, `v` and the output's cotangent."""
        dims = (self.dim, self.dim, self.dim_v, self.dim_v)
        q, k, *rest = (timing.normal(self.batch, self.length, self.heads, dim) for dim in dims)
        shape_logits(self.logits, q, k, torch.linspace(0, 1, self.length, device="cuda")[:, None])
        return [x.to(torch.float8_e4m3fn) if self.fp8 else x for x in (q, k, *rest)]

    def _chosen_keys(self) -> jax.Array:
        scores = torch.rand(self.batch, self.length, self.length, device="cuda").tril()
        indices = scores.topk(self.length // 4).indices.sort().values
        mask = torch.zeros_like(scores, dtype=torch.bool).scatter(2, indices, True)
        return timing.to_jax(mask if self.choice == "mask" else indices.int())

    def in_jax(
        self, attend: Callable[..., jax.Array], layers: Any, layout: jax.Array, implementation: str = "cuda"
    ) -> Chain:
        chain = functools.partial(timing.jax_chain, implementation=implementation)
        buffers = timing.to_jax(layers)
        if not self.backward:
            return chain(lambda q, k, v, _, layout: (attend(q, k, v, layout),), buffers, layout)
        forward = timing.jit(
            lambda q, k, v, layout: jax.vjp(lambda *x: attend(*x, layout), q, k, v)[1], implementation
        )
        saved = [(forward(q, k, v, layout), d_out) for q, k, v, d_out in buffers]
        return chain(lambda pull_back, d_out: pull_back(d_out), saved)

    def in_torch(self, backend: SDPBackend, layers: Any) -> Chain:
        """The values in `layers` may be padded."""

        def forward(*inputs: Any) -> Any:
            with sdpa_kernel(backend):
                heads_first = (x.transpose(1, 2) for x in inputs)
                out = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=self.causal)
            return out.transpose(1, 2)

        def backward(out: Any, inputs: Any, d_out: Any) -> Any:
            dq, dk, dv = torch.autograd.grad(out, inputs, d_out, retain_graph=True)
            return dq, dk, dv[..., : self.dim_v]

        if not self.backward:
            return timing.torch_chain(lambda q, k, v, _: (forward(q, k, v)[..., : self.dim_v],), layers)
        torch.cuda.synchronize()
        # A backward pass runs on the stream of its forward pass, which must be the one that is captured.
        with torch.cuda.stream(timing.torch_stream()):
            leaves = [[x.detach().requires_grad_() for x in layer[:3]] for layer in layers]
            saved = [(forward(*x), x, layer[3]) for x, layer in zip(leaves, layers, strict=True)]
        return timing.torch_chain(backward, saved)

    def prepare(self) -> Workload:
        torch.manual_seed(0)
        rows = self.batch * self.length * self.heads
        moved = 4 * rows * (self.dim + self.dim_v) * (2 if self.backward else 1)
        columns = 3 * self.dim + 2 * self.dim_v if self.backward else self.dim + self.dim_v
        calls = timing.chain_length(moved, fewest=2 if moved > 5e8 or self.length > 4096 else None)
        layers = [self._layer() for _ in range(calls)]
        layout = jnp.arange(self.batch + 1) * self.length
        if self.form == "segments":
            layout = jnp.arange(self.batch * self.length)[None] // self.length
        if self.choice != "none":
            layout = self._chosen_keys()

        def ours(subject: Subject) -> Chain:
            with timing.sm80_kernels(self.sm80):
                attend = functools.partial(self.attend, subject)
                return self.in_jax(attend, layers[: subject.calls], layout, subject.implementation)

        def unmasked(chain: Chain) -> Chain:
            """The peers take no choice of keys, so with one, their results are not for comparing."""
            return chain if self.choice == "none" else dataclasses.replace(chain, first_results=[])

        def flash_attention(_: Subject) -> Chain:
            """It wants values as wide as keys. They are padded outside the timed calls."""
            padded = [
                [q, k, *(torch.nn.functional.pad(x, (0, self.dim - self.dim_v)) for x in narrow)]
                for q, k, *narrow in layers
            ]
            return self.in_torch(SDPBackend.FLASH_ATTENTION, padded)

        contenders: Contenders = {OURS: ours}
        if self.sm80:
            contenders["FlashAttention-2"] = flash_attention
        elif self.fp8:
            contenders[flash_attention_3.NAME] = lambda _: flash_attention_3.forward(layers, self.causal)
            contenders[PLAIN] = lambda subject: self.in_jax(
                functools.partial(self.attend, subject),
                [[x.bfloat16() for x in own] for own in layers],
                layout,
            )
        else:
            contenders["cuDNN"] = lambda _: unmasked(self.in_torch(SDPBackend.CUDNN_ATTENTION, layers))
            if not self.backward and self.dim_v >= 128:  # Its wheel has no gradients, nor narrower values.
                contenders[flash_attention_3.NAME] = lambda _: unmasked(
                    flash_attention_3.forward(layers, self.causal)
                )
        extras: Contenders = {"jax.nn": lambda _: self.in_jax(self.attend_padded, layers, layout)}
        flops = rows * self.length * columns * (1 if self.causal else 2)
        if self.fp8:
            return Workload(rows * (2 * self.dim + 3 * self.dim_v), flops, contenders, fp8=True)
        return Workload(moved, flops, contenders, extras)


FORWARD = [
    Prefill(2, 4096, 128),
    Prefill(1, 16384, 16),
    Prefill(16, 1024, 16),
    Prefill(2, 8192, 16, causal=False),
    Prefill(2, 8192, 16, dim=128),
    Prefill(2, 8192, 20, dim=256, dim_v=256),
]
BACKWARD = [dataclasses.replace(case, backward=True) for case in FORWARD]

FORWARD_FP8 = [dataclasses.replace(case, fp8=True) for case in (Prefill(2, 4096, 60), *FORWARD[-2:])]

FORWARD_SM80 = [Prefill(2, 4096, 32, sm80=True), Prefill(2, 8192, 16, dim=128, sm80=True)]
BACKWARD_SM80 = [dataclasses.replace(case, backward=True) for case in FORWARD_SM80]

LOGITS = [Prefill(2, 4096, 64, logits=logits) for logits in get_args(Logits)]

OPTIONS = [
    *(
        dataclasses.replace(case, backward=backward)
        for backward in (False, True)
        for case in (
            Prefill(16, 1024, 16, form="varlen"),
            Prefill(16, 1024, 16, form="segments"),
            Prefill(2, 8192, 16, dim=128, form="segments"),
        )
    ),
    *(dataclasses.replace(BACKWARD[i], deterministic=True) for i in (0, 1, 3, 4)),
]

MASKED = [
    Prefill(1, 8192, heads, backward=backward, choice=choice)
    for backward in (False, True)
    for heads in (16, 128)
    for choice in ("none", "mask", "indices")
]
