"""Trains a small MLA language model on a text file, then generates from it with a paged cache."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from language_model import PAGE_SIZE, LanguageModel, shortfall
from tqdm import trange


def train(
    model: LanguageModel, text: np.ndarray, steps: int, batch: int, length: int
) -> tuple[LanguageModel, list[float]]:
    optimiser = optax.adamw(optax.warmup_cosine_decay_schedule(0, 3e-3, steps // 10, steps + 1))

    def loss_of(model: LanguageModel, tokens: jax.Array) -> Any:
        return optax.softmax_cross_entropy_with_integer_labels(model(tokens[:, :-1]), tokens[:, 1:]).mean()

    @jax.jit
    def step(model: Any, state: Any, tokens: jax.Array) -> tuple[Any, Any, jax.Array]:
        loss, gradients = jax.value_and_grad(loss_of)(model, tokens)
        updates, state = optimiser.update(gradients, state, model)
        return optax.apply_updates(model, updates), state, loss

    random, state, losses = np.random.default_rng(0), optimiser.init(model), []
    for _ in (progress := trange(steps, desc="training")):
        starts = random.integers(0, len(text) - length, (batch, 1))
        model, state, loss = step(model, state, text[starts + np.arange(length + 1)])
        losses.append(float(loss))
        progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
    return model, losses


def generate(model: LanguageModel, prompt: np.ndarray, length: int) -> np.ndarray:
    pages = -(-length // PAGE_SIZE)
    caches, table = model.init_caches(pages), np.arange(pages)[None]
    extend = jax.jit(LanguageModel.extend, donate_argnums=1)
    tokens, new = list(prompt), prompt
    for _ in trange(length - len(prompt), desc="generating"):
        chosen, caches = extend(model, caches, new, table, np.array([len(tokens)]), np.array([0, len(new)]))
        new = np.asarray(chosen)[-1:]
        tokens.append(int(new[0]))
    return np.array(tokens)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, nargs="?", default=Path(__file__).parents[1] / "LICENSE")
    for name, default in {"steps": 300, "batch": 16, "length": 128, "layers": 2, "width": 128}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args(argv)
    text = np.frombuffer(arguments.text.read_bytes(), np.uint8).astype(np.int32)
    if not 4 <= arguments.length < len(text) or arguments.steps < 1:
        parser.error(
            f"expected at least one step, and a --length from 4 to below the text's {len(text)} bytes"
        )

    model = LanguageModel(arguments.layers, arguments.width)
    model, losses = train(model, text, arguments.steps, arguments.batch, arguments.length)
    prompt = text[(len(text) - arguments.length) // 2 :][: arguments.length // 4]
    tokens = generate(model, prompt, arguments.length)
    gaps = shortfall(model, tokens[None])[0, len(prompt) - 1 :]
    print(bytes(tokens.tolist()).decode(errors="replace"))
    print(f"loss: {losses[0]:.2f} at first, {losses[-1]:.2f} at last")
    print(
        f"without the cache: {(gaps > 0).sum()} of {len(gaps)} tokens differ, by a logit of {gaps.max():.3f}"
    )


if __name__ == "__main__":
    main()
