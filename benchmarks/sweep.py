"""Suites that look for slow spots: real models with their heads divided by 1, 2 and 8, and odd shapes."""

from collections.abc import Sequence

from benchmarks import cache
from benchmarks.case import Case
from benchmarks.decode import Decode
from benchmarks.indexer import Indexer, TopK
from benchmarks.prefill import Prefill
from benchmarks.serving import Mixed
from benchmarks.sparse import SparseDecode, SparsePrefill
from benchmarks.training import SparseTraining


def _shards(*heads: int) -> list[int]:
    return sorted({count // devices for count in heads for devices in (1, 2, 8)}, reverse=True)


def _decode(fp8: bool) -> list[Decode]:
    return [
        Decode(batch, q_len, heads, kv_len, fp8=fp8, lengths="skewed" if kv_len == 131072 else "spread")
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
    "sweep-overlap": [
        *(SparseTraining("backward", 2048, heads, 32768, 2048, indices="shared") for heads in (8, 40, 128)),
        *(SparseTraining("backward", 2048, 16, length, 2048, indices="shared") for length in (2048, 131072)),
        *(
            SparseTraining("backward", 2048, 64, 32768, 2048, indices=kind)
            for kind in ("independent", "loose", "same")
        ),
        SparseTraining("backward", 8192, 64, 8192, 2048, indices="shared", documents=8),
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
    "sweep-cache": cache.cases("fp8", "v4", "v41_fp4"),
    "odd-decode": [
        Decode(3, 1, 2, 300),
        Decode(48, 1, 5, 3000),
        Decode(24, 3, 8, 20000),
        Decode(96, 1, 32, 2500),
        Decode(40, 3, 64, 6000),
        Decode(4, 32, 128, 10000),
        Decode(4096, 1, 16, 100),
        Decode(96, 1, 64, 5000, dim=512),
        Decode(96, 1, 32, 5000, dim=320, dim_v=256),
        Decode(96, 1, 40, 5000, dim=288, dim_v=256),
        Decode(32, 16, 16, 2048, option="tree"),
        Decode(32, 2, 128, 9216, option="prefix", prefix=8192),
        Decode(1, 1, 128, 131072, option="invariant"),
        Mixed(64, 8192, decodes=96, chunk=64),
        Mixed(16, 2048, decodes=8, chunk=128),
        Mixed(16, 4096, decodes=128),
    ],
    "odd-sparse": [
        SparseDecode(20, 3, 32, 8192, 2048),
        SparseDecode(500, 1, 64, 2048, 128, "v4"),
        SparseDecode(33, 1, 128, 16384, 512, "v4"),
        SparsePrefill(37, 128, 5000, 2048),
        SparsePrefill(9000, 64, 9000, 128, dim=512),
        SparseTraining("backward", 3000, 16, 3000, 512, dim=512),
        TopK(1, 2**21, 2048),
        TopK(20000, 3000, 512),
        Indexer(24, 3, 32, 12800, 2048),
        Indexer(1, 4096, 64, 32768, 2048, fp8_q=False),
    ],
    "odd-prefill": [
        Prefill(*shape, backward=backward)
        for backward in (False, True)
        for shape in (
            (1, 512, 16, 192, 128),
            (3, 3000, 5, 192, 128),
            (64, 200, 32, 128, 128),
            (4, 2000, 40, 96, 64),
        )
    ],
}
