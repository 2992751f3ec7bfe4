"""The suites by name, and choosing cases from them."""

from collections.abc import Sequence

from benchmarks import (
    cache,
    decode,
    indexer,
    layer_decode,
    layer_training,
    prefill,
    serving,
    sparse,
    steady,
    sweep,
    training,
)
from benchmarks.case import Case, describe

# What docs/performance.md shows. The most important come first, in case a run is cut short.
DOCUMENTED: dict[str, Sequence[Case]] = {
    "decode": decode.MAIN,
    "decode-fp8": decode.FP8,
    "sparse-decode": sparse.DECODE,
    "sparse-prefill": sparse.PREFILL,
    "prefill-forward": prefill.FORWARD,
    "prefill-backward": prefill.BACKWARD,
    "prefill-fp8": prefill.FORWARD_FP8,
    "prefill-forward-sm80": prefill.FORWARD_SM80,
    "prefill-backward-sm80": prefill.BACKWARD_SM80,
    "sparse-training": training.SPARSE,
    "sparse-shared": sparse.SHARED,
    "sparse-training-shared": training.SHARED,
    "layer-decode": layer_decode.MAIN,
    "layer-training": layer_training.MAIN,
    "top-k": indexer.TOP_K,
    "indexer": indexer.INDEXER,
    "steady-load": steady.MAIN,
    "decode-masks": decode.MASKS,
    "decode-logits": decode.LOGITS,
    "prefill-logits": prefill.LOGITS,
    "prefill-options": prefill.OPTIONS,
    "prefill-masked": prefill.MASKED,
    "decode-options": decode.OPTIONS,
    "decode-mixed": serving.MIXED,
    "decode-invariant": [*decode.INVARIANT, *sparse.INVARIANT],
    "decode-sm80": [*decode.SM80, *sparse.SM80],
    "indexer-sm80": indexer.SM80,
    "cache-sm80": cache.SM80,
    "cache": cache.MAIN,
}
SUITES: dict[str, Sequence[Case]] = {
    **DOCUMENTED,
    **sweep.SUITES,
    "sweep-layer-decode": layer_decode.SWEEP,
    "sweep-layer-training": layer_training.SWEEP,
}

SELECTION_HELP = (
    "SUITE, or SUITE:FIELD=VALUE,... for its cases with those fields. The suites are " + ", ".join(SUITES)
)


def select(selections: Sequence[str]) -> list[tuple[str, Case]]:
    """Each chosen case, with its suite's name."""
    chosen = []
    for selection in selections:
        suite, _, fields = selection.partition(":")
        if suite not in SUITES:
            raise SystemExit(f"There is no suite {suite!r}. Give {SELECTION_HELP}.")
        wanted = set(fields.replace(",", " ").split())
        cases = [c for c in SUITES[suite] if wanted <= {f"{name}={value}" for name, value in vars(c).items()}]
        if not cases:
            listed = "\n".join(map(describe, SUITES[suite]))
            raise SystemExit(f"No case fits {selection!r}. The suite holds:\n{listed}")
        chosen += [(suite, case) for case in cases]
    return list(dict.fromkeys(chosen))
