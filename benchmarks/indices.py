"""The keys that queries pick, from uniformly random ones to those of a trained indexer.

Neighbouring queries of a real model pick mostly the same keys. With `shared`, four of them pick 1.4 times
`topk` different keys out of 8K, and 2 times out of 128K, which is within what is reported for DeepSeek V3.2.
"""

import math
from typing import Literal

import torch

Indices = Literal["uniform", "independent", "loose", "shared", "same"]
"""In order of overlap. All but `uniform` are causal and ascending."""

# The weights in a key's score of: the key itself, a topic that drifts, noise, and being recent.
_MIXTURES = {
    "independent": (0, 0, 1, 0),
    "loose": (0.7, 0.7, 1, 4),
    "shared": (0.7, 0.7, 0.35, 4),
    "same": (1, 0, 0, 0),
}
_TOPIC_QUERIES = 64
_RECENT_KEYS = 256
_SCORES_AT_ONCE = 1 << 25


def pick_keys(
    kind: Indices, q_len: int, kv_len: int, topk: int, documents: int = 1, device: str = "cuda"
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """`indices [q_len, topk]`, padded with -1, and `topk_length` unless they are uniform.

    The queries are the last of the `kv_len` tokens, which form `documents` of equal length.
    """
    if kind == "uniform":
        return torch.rand(q_len, kv_len, device=device).topk(topk, sorted=False).indices.int(), None

    own, drifting, noise, recent = _MIXTURES[kind]
    keys = torch.arange(kv_len, device=device)
    lasting = own * torch.randn(kv_len, device=device)
    topics = drifting * torch.randn(q_len // _TOPIC_QUERIES + 2, kv_len, device=device)
    document_length = -(-kv_len // documents)
    picks = []
    for queries in torch.arange(q_len, device=device).split(max(_SCORES_AT_ONCE // kv_len, 1)):
        topic, angle = queries // _TOPIC_QUERIES, (queries[:, None] / _TOPIC_QUERIES).frac() * math.pi / 2
        positions = queries[:, None] + (kv_len - q_len)
        scores = lasting + angle.cos() * topics[topic] + angle.sin() * topics[topic + 1]
        scores += noise * torch.randn_like(scores) + recent * ((keys - positions) / _RECENT_KEYS).exp()
        hidden = (keys > positions) | (keys < positions - positions % document_length)
        best = scores.masked_fill_(hidden, -math.inf).topk(topk, sorted=False)
        picks.append(best.indices.masked_fill_(best.values == -math.inf, kv_len).sort().values)
    indices = torch.cat(picks).int()
    return indices.masked_fill(indices == kv_len, -1), (indices < kv_len).sum(dim=1, dtype=torch.int32)
