"""Serves requests that arrive and finish at different times, with one compiled step and donated caches.

With several devices, the heads and the cache's pages are divided among them. With `--speculate`, each step
also checks a tree of guessed tokens, and keeps the branch that the model agrees with. The weights are random.
"""

import argparse
import dataclasses
import itertools
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from language_model import PAGE_SIZE, VOCABULARY, LanguageModel, shortfall
from tqdm import tqdm

from jax_mla.nnx import LayerCache, MeshAxes

SLOTS, MAX_PAGES, STEP_TOKENS, HEADS = 8, 8, 32, 8
DRAFT_TREE = ((0, 0), (0, 1), (1, 0), (2, 0))
"""For each draft: its parent, where 0 is the last real token, and which guess after that parent it is."""


@dataclasses.dataclass
class Request:
    arrival: int
    tokens: list[int]
    prompt_length: int
    final_length: int
    cached: int = 0
    pages: list[int] = dataclasses.field(default_factory=list)

    def slot(self, position: int) -> int:
        return self.pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE


class Node(NamedTuple):
    """A token of a step, and the index of the one before it among its request's. The first has -1."""

    token: int
    parent: int


class Drafter:
    """Guesses that a token is followed by what the model last put after it."""

    def __init__(self) -> None:
        self.guesses = [[0, 1] for _ in range(VOCABULARY)]

    def learn(self, token: int, successor: int) -> None:
        if successor != (latest := self.guesses[token][0]):
            self.guesses[token] = [successor, latest]

    def tree(self, root: int) -> list[Node]:
        nodes = [Node(root, -1)]
        for parent, guess in DRAFT_TREE:
            nodes.append(Node(self.guesses[nodes[parent].token][guess], parent))
        return nodes


def schedule(active: list[Request], drafter: Drafter | None) -> list[list[Node]]:
    """Gives the step's tokens to the requests in order. A long prompt takes several steps."""
    room, scheduled = STEP_TOKENS, []
    for request in active:
        nodes = [Node(token, index - 1) for index, token in enumerate(request.tokens[request.cached :])]
        if drafter and len(nodes) == 1:
            nodes = drafter.tree(nodes[0].token)
        scheduled.append(nodes[: min(room, request.final_length - 1 - request.cached)])
        room -= len(scheduled[-1])
    return scheduled


def pack(active: list[Request], scheduled: list[list[Node]]) -> tuple[np.ndarray, ...]:
    """The arguments of `LanguageModel.extend`."""
    tokens, table = np.zeros(STEP_TOKENS, np.int32), np.zeros((SLOTS, MAX_PAGES), np.int32)
    lengths, boundaries = np.zeros(SLOTS, np.int32), np.zeros(SLOTS + 1, np.int32)
    tree_mask = np.zeros((STEP_TOKENS, STEP_TOKENS), bool)
    for slot, (request, nodes) in enumerate(zip(active, scheduled, strict=True)):
        first = boundaries[slot]
        table[slot, : len(request.pages)], lengths[slot] = request.pages, request.cached + len(nodes)
        boundaries[slot + 1 :] = first + len(nodes)
        for index, (token, parent) in enumerate(nodes):
            if parent >= 0:
                tree_mask[first + index] = tree_mask[first + parent]
            tokens[first + index], tree_mask[first + index, index] = token, True
    return tokens, table, lengths, boundaries, tree_mask


def accept(request: Request, nodes: list[Node], chosen: list[int]) -> list[tuple[int, int]]:
    """Follows the prompt, and then the model's choices, through the nodes. Returns the rows to move."""
    first, index, moves = request.cached, 0, []
    while index < len(nodes):
        if first + index != request.cached:  # A rejected draft lies between this one and its parent.
            moves.append((request.slot(first + index), request.slot(request.cached)))
        request.cached += 1
        if request.cached == len(request.tokens):
            request.tokens.append(chosen[index])
        child = Node(request.tokens[request.cached], index)
        index = nodes.index(child) if child in nodes else len(nodes)
    return moves


def serve(model: LanguageModel, requests: list[Request], drafter: Drafter | None) -> tuple[int, int]:
    """Completes the requests. Returns the number of steps, and of cached rows that were moved."""

    @jax.jit(donate_argnums=1)
    def step(
        model: LanguageModel, caches: list[LayerCache], moves: jax.Array, *arrays: jax.Array
    ) -> tuple[jax.Array, list[LayerCache]]:
        if not drafter:
            return model.extend(caches, *arrays[:-1])
        return model.extend([cache.copy_rows(*moves.T) for cache in caches], *arrays)

    free_pages = list(range(SLOTS * MAX_PAGES // 2))
    caches, moves = model.init_caches(len(free_pages)), list[tuple[int, int]]()
    waiting, active, steps, moved = deque(requests), list[Request](), 0, 0
    with tqdm(total=len(requests), desc="serving", unit="request") as progress:
        while waiting or active:
            while waiting and waiting[0].arrival <= steps and len(active) < SLOTS:
                if (pages := -(-waiting[0].final_length // PAGE_SIZE)) > len(free_pages):
                    break
                waiting[0].pages = [free_pages.pop() for _ in range(pages)]
                active.append(waiting.popleft())
            scheduled = schedule(active, drafter)
            padded_moves = np.array(moves + [(-1, -1)] * (STEP_TOKENS - len(moves)), np.int32)
            result, caches = step(model, caches, padded_moves, *pack(active, scheduled))
            choices, moves = iter(result.tolist()), []
            for request, nodes in zip(list(active), scheduled, strict=True):
                chosen = list(itertools.islice(choices, len(nodes)))
                moves += accept(request, nodes, chosen)
                if drafter:
                    for node, successor in zip(nodes, chosen, strict=True):
                        drafter.learn(node.token, successor)
                if len(request.tokens) == request.final_length:
                    active.remove(request)
                    free_pages += request.pages
                    progress.update()
            steps, moved = steps + 1, moved + len(moves)
    return steps, moved


def main(argv: Sequence[str] | None = None) -> list[list[int]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=40)
    parser.add_argument(
        "--devices", type=int, default=1, choices=[n for n in (1, 2, 4, 8) if n <= jax.device_count()]
    )
    parser.add_argument("--speculate", action="store_true", help="check a tree of drafts in each step")
    arguments = parser.parse_args(argv)

    random, requests = np.random.default_rng(0), []
    for arrival in random.integers(0, 6, max(arguments.requests, 1)).cumsum():
        prompt = random.integers(0, VOCABULARY, random.integers(1, 90)).tolist()
        requests.append(Request(int(arrival), prompt, len(prompt), len(prompt) + int(random.integers(1, 30))))
    with jax.set_mesh(jax.make_mesh((arguments.devices,), ("model",))):
        axes = MeshAxes(heads="model", pages="model")
        model = LanguageModel(layers=2, width=64, heads=HEADS, mesh_axes=axes)
        steps, moved = serve(model, requests, Drafter() if arguments.speculate else None)
        padded = np.array([np.pad(x.tokens, (0, MAX_PAGES * PAGE_SIZE - x.final_length)) for x in requests])
        rows = zip(np.asarray(shortfall(model, padded)), requests, strict=True)

    gaps = np.concatenate([row[x.prompt_length - 1 : x.final_length - 1] for row, x in rows])
    print(f"{len(requests)} requests in {steps} steps; {moved} accepted drafts moved in the cache")
    print(
        f"without the cache: {(gaps > 0).sum()} of {len(gaps)} tokens differ, by a logit of {gaps.max():.3f}"
    )
    return [request.tokens for request in requests]


if __name__ == "__main__":
    main()
