"""FlashAttention-3's forward pass as a contender, from the `fa3-fwd` wheel."""

from collections.abc import Sequence

import torch

from benchmarks import timing
from benchmarks.case import Chain

NAME = "FlashAttention-3"


def forward(layers: Sequence[Sequence[torch.Tensor]], causal: bool) -> Chain:
    """Each layer starts with `q`, `k` and `v`, which are `[batch, length, heads, dim]`, in bf16 or FP8."""
    from fa3_fwd_interface import flash_attn_func  # The other suites run without it.

    return timing.torch_chain(lambda q, k, v, *_: (flash_attn_func(q, k, v, causal=causal),), layers)
