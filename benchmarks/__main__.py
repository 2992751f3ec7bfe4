"""Runs benchmark suites on the GPU, checks that the contenders agree, and reports their speed."""

import argparse
import dataclasses
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch needs memory too.

import jax
import torch
from tqdm import tqdm

import jax_mla
from benchmarks import cache, decode, prefill, report, serving, sparse, sweep, timing, training
from benchmarks.case import OURS, Case, Chain

SUITES: dict[str, Sequence[Case]] = {
    "decode": decode.MAIN,
    "decode-options": decode.OPTIONS,
    "decode-models": decode.MODELS,
    "decode-fp8": decode.FP8,
    "decode-mixed": serving.MIXED,
    "decode-masks": decode.SERVING,
    "decode-invariant": [*decode.INVARIANT, *sparse.INVARIANT],
    "sparse-decode": sparse.DECODE,
    "sparse-prefill": sparse.PREFILL,
    "sparse-models": sparse.MODELS,
    "sparse-training": training.SPARSE,
    "top-k": training.TOP_K,
    "indexer": training.INDEXER,
    "other-gpus": [
        *(decode.MAIN[i] for i in (0, 3, 4, 9, 13)),
        *(sparse.DECODE[i] for i in (0, 2, 3, 5)),
        *(sparse.PREFILL[i] for i in (0, 2, 3)),
    ],
    "cache": cache.MAIN,
    "prefill-forward": prefill.FORWARD,
    "prefill-backward": prefill.BACKWARD,
    "prefill-options": prefill.OPTIONS,
    "prefill-models": prefill.MODELS,
    **sweep.SUITES,
}
_AGREEMENT = 0.02  # Relative RMS difference. Rounding to bf16 accounts for about a quarter of it.
_FP8_AGREEMENT = 0.05  # FlashMLA rounds its probabilities to e4m3.


def describe(case: Any) -> str:
    values = ((field, getattr(case, field.name)) for field in dataclasses.fields(case))
    return " ".join(f"{field.name}={value}" for field, value in values if value != field.default)


def check_agreement(name: str, chains: dict[str, Chain]) -> None:
    for contender, chain in chains.items():
        for ours, theirs in zip(chains[OURS].first_results, chain.first_results, strict=False):
            difference = float((ours.float() - theirs.float()).norm() / theirs.float().norm())
            if not difference < (_FP8_AGREEMENT if "fp8" in name else _AGREEMENT):
                raise SystemExit(f"{name}: {OURS} and {contender} differ by {difference:.3g}.")


def measure(case: Case, without: Sequence[str]) -> dict[str, Any]:
    workload = case.prepare()
    chains = {name: build() for name, build in workload.contenders.items() if name not in without}
    check_agreement(describe(case), chains)
    times = timing.microseconds_per_call(chains)
    return {"case": describe(case), "bytes": workload.bytes, "flops": workload.flops, "microseconds": times}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--match", default="", help="only the cases whose description contains this")
    parser.add_argument(
        "--without", action="append", default=[], metavar="NAME", help="leave out a contender"
    )
    parser.add_argument("--output", type=Path, help="folder for each suite's JSON results and chart")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("The benchmarks need an NVIDIA GPU.")

    for suite in arguments.suites:
        cases = [case for case in SUITES[suite] if arguments.match in describe(case)]
        results = {
            "suite": suite,
            "device": jax.devices()[0].device_kind,
            "versions": {module.__name__: module.__version__ for module in (jax_mla, jax, torch)},
            "cases": [measure(case, arguments.without) for case in tqdm(cases, desc=suite, disable=None)],
        }
        print(report.table(results), end="\n\n", flush=True)
        if arguments.output and cases:
            arguments.output.mkdir(parents=True, exist_ok=True)
            (arguments.output / f"{suite}.json").write_text(json.dumps(results, indent=1) + "\n")
            report.chart(results, arguments.output / f"{suite}.png")


if __name__ == "__main__":
    main()
