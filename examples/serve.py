"""Serves requests that arrive and finish at different times, with one compiled step and donated caches.

With several devices, the heads and the cache's pages are divided among them. The model's weights are random.
"""

import argparse
import dataclasses
from collections import deque
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from language_model import PAGE_SIZE, VOCABULARY, LanguageModel, shortfall
from tqdm import tqdm

SLOTS, MAX_PAGES, STEP_TOKENS, HEADS = 8, 8, 32, 8


@dataclasses.dataclass
class Request:
    arrival: int
    tokens: list[int]
    prompt_length: int
    final_length: int
    cached: int = 0
    pages: list[int] = dataclasses.field(default_factory=list)


def pack(active: list[Request]) -> tuple[np.ndarray, ...]:
    """Gives the step's tokens to the requests in order. A long prompt takes several steps."""
    tokens: list[int] = []
    table, lengths, counts = (
        np.zeros((SLOTS, MAX_PAGES), np.int32),
        np.zeros(SLOTS, np.int32),
        np.zeros(SLOTS + 1, np.int32),
    )
    for slot, request in enumerate(active):
        new = request.tokens[request.cached :][: STEP_TOKENS - len(tokens)]
        tokens += new
        request.cached += len(new)
        table[slot, : len(request.pages)], lengths[slot], counts[slot + 1] = (
            request.pages,
            request.cached,
            len(new),
        )
    return (
        np.pad(np.array(tokens, np.int32), (0, STEP_TOKENS - len(tokens))),
        table,
        lengths,
        counts.cumsum(dtype=np.int32),
    )


def serve(model: LanguageModel, requests: list[Request], devices: int) -> int:
    """Completes the requests, and returns the number of steps."""
    mesh = jax.make_mesh((devices,), ("model",), (AxisType.Auto,))

    def by_head(weight: Any) -> Any:
        spec = P() if weight.ndim < 3 else P(None, "model") if weight.shape[1] == HEADS else P("model")
        return jax.device_put(weight, NamedSharding(mesh, spec))

    free_pages, by_page = list(range(SLOTS * MAX_PAGES // 2)), NamedSharding(mesh, P("model"))
    model, caches = jax.tree.map(by_head, model), jax.device_put(model.init_caches(len(free_pages)), by_page)
    extend = jax.jit(
        LanguageModel.extend, donate_argnums=1, out_shardings=(NamedSharding(mesh, P()), by_page)
    )
    step = extend.lower(model, caches, *pack([])).compile()

    waiting, active, steps = deque(requests), list[Request](), 0
    with tqdm(total=len(requests), desc="serving", unit="request") as progress:
        while waiting or active:
            while waiting and waiting[0].arrival <= steps and len(active) < SLOTS:
                if (pages := -(-waiting[0].final_length // PAGE_SIZE)) > len(free_pages):
                    break
                waiting[0].pages = [free_pages.pop() for _ in range(pages)]
                active.append(waiting.popleft())
            chosen, caches = step(model, caches, *pack(active))
            for request, token in zip(list(active), chosen.tolist(), strict=False):
                if request.cached == len(request.tokens):
                    request.tokens.append(token)
                if len(request.tokens) == request.final_length:
                    active.remove(request)
                    free_pages += request.pages
                    progress.update()
            steps += 1
    return steps


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=40)
    parser.add_argument(
        "--devices", type=int, default=1, choices=[n for n in (1, 2, 4, 8) if n <= jax.device_count()]
    )
    arguments = parser.parse_args(argv)

    random, requests = np.random.default_rng(0), []
    for arrival in random.integers(0, 6, max(arguments.requests, 1)).cumsum():
        prompt = random.integers(0, VOCABULARY, random.integers(1, 90)).tolist()
        requests.append(Request(int(arrival), prompt, len(prompt), len(prompt) + int(random.integers(1, 30))))
    model = LanguageModel(layers=2, width=64, heads=HEADS)
    steps = serve(model, requests, arguments.devices)

    padded = np.array([np.pad(x.tokens, (0, MAX_PAGES * PAGE_SIZE - x.final_length)) for x in requests])
    rows = zip(np.asarray(shortfall(model, padded)), requests, strict=True)
    gaps = np.concatenate([row[x.prompt_length - 1 : x.final_length - 1] for row, x in rows])
    print(f"{len(requests)} requests in {steps} steps")
    print(
        f"without the cache: {(gaps > 0).sum()} of {len(gaps)} tokens differ, by a logit of {gaps.max():.3f}"
    )


if __name__ == "__main__":
    main()
