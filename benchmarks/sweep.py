"""Real models, with their heads divided by 1, 2 and 8, from tiny to ten times the usual size."""

from collections.abc import Sequence

from benchmarks.case import Case
from benchmarks.decode import Decode
from benchmarks.prefill import Prefill
from benchmarks.sparse import SparseDecode, SparsePrefill
from benchmarks.training import Indexer, SparseTraining, TopK


def _shards(*heads: int) -> list[int]:
    return sorted({count // devices for count in heads for devices in (1, 2, 8)}, reverse=True)


def _decode(fp8: bool) -> list[Decode]:
    return [
        Decode(batch, q_len, heads, kv_len, fp8=fp8, skewed=kv_len == 131072)
        for heads in _shards(128, 64, 20, 16)
        for batch, q_len, kv_len in ((2, 1, 200), (24, 2, 3000), (1000, 1, 5000), (128, 1, 131072))
    ]


def _prefill(backward: bool) -> list[Prefill]:
    models = ((128, 192, 128), (16, 192, 128), (20, 256, 256), (32, 128, 128), (40, 96, 64))
    return [
        Prefill(batch, length, heads, dim, dim_v, backward=backward)
        for all_heads, dim, dim_v in models
        for heads in _shards(all_heads)
        for batch, length in ((1, 128), (5, 1500), (1, 40000 if heads <= 16 else 15000))
    ]


SUITES: dict[str, Sequence[Case]] = {
    "sweep-decode": _decode(fp8=False),
    "sweep-fp8": _decode(fp8=True),
    "sweep-sparse": [
        case
        for heads in _shards(128, 64)
        for case in (
            SparseDecode(2, 1, heads, 512, 128, "v4"),
            SparseDecode(13, 2, heads, 8192, 2048),
            SparseDecode(1280, 1, heads, 4096, 2048),
            SparsePrefill(8, heads, 1000, 128, dim=512),
            SparsePrefill(300, heads, 20000, 2048),
            SparsePrefill(40000 if heads < 128 else 16000, heads, 8192, 2048),
        )
    ],
    "sweep-forward": _prefill(backward=False),
    "sweep-backward": _prefill(backward=True),
    "sweep-training": [
        *(
            SparseTraining(operation, q_len, heads, kv_len, topk, dim)
            for operation, heads, dim in (
                ("backward", 128, 576),
                ("backward", 8, 576),
                ("probabilities", 16, 576),
                ("indexer_scores", 32, 128),
                ("indexer_backward", 8, 128),
            )
            for q_len, kv_len, topk in ((8, 256, 64), (40000 if heads < 128 else 8000, 20000, 2048))
        ),
        *(TopK(*shape) for shape in ((1, 100, 16), (640, 131072, 2048), (7, 50000, 512))),
        *(
            Indexer(batch, 1, heads, kv_len, topk)
            for heads in (64, 32, 4)
            for batch, kv_len, topk in ((2, 256, 64), (320, 65536, 2048))
        ),
    ],
}
