"""Times DeepSeek-V3-sized attention layers, in decode and in training, with the kernels and without."""

import argparse
import collections
import functools
import tempfile
import timeit
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from tqdm import tqdm

from jax_mla.nnx import IndexerConfig, MLAConfig, MultiHeadLatentAttention

PAGE_SIZE = 64
Layers = list[MultiHeadLatentAttention]


def normal(*shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(0), shape, jnp.bfloat16)


def decode_step(layers: Layers, batch: int, length: int) -> Callable[[], Any]:
    table = jax.random.permutation(jax.random.key(0), batch * length // PAGE_SIZE).reshape(batch, -1)
    caches = [layer.init_cache(table.size, PAGE_SIZE) for layer in layers]
    state = [normal(batch, 1, layers[0].config.hidden_size), jax.tree.map(lambda x: normal(*x.shape), caches)]

    def step(
        layers: Layers, x: jax.Array, caches: list[Any], table: jax.Array, lengths: jax.Array
    ) -> list[Any]:
        for index, layer in enumerate(layers):
            x, caches[index] = layer.decode(x, caches[index], table, lengths)
        return [x, caches]

    # Flattening the layers once keeps Python out of the time.
    weights, structure = jax.tree.flatten(layers)
    compiled = jax.jit(lambda weights, *x: step(jax.tree.unflatten(structure, weights), *x), donate_argnums=2)
    lengths = jnp.full(batch, length)

    def run() -> Any:
        out, state[1] = compiled(weights, *state, table, lengths)
        return out

    return run


def training_step(layers: Layers, batch: int, length: int) -> Callable[[], Any]:
    def loss(layers: Layers, x: jax.Array) -> jax.Array:
        for layer in layers:
            x = layer(x)
        return jnp.square(x.astype(jnp.float32)).mean()

    return functools.partial(
        jax.jit(jax.grad(loss, (0, 1))), layers, normal(batch, length, layers[0].config.hidden_size)
    )


def print_profile(run: Callable[[], Any], layers: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            jax.block_until_ready(run())
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    events = [
        e for plane in profile.planes if "GPU" in plane.name for line in plane.lines for e in line.events
    ]
    times: dict[str, float] = collections.defaultdict(float)
    for event in events:
        times[event.name.rstrip("_0123456789")[:70]] += event.duration_ns / 1e3 / layers
    for name, time in sorted(times.items(), key=lambda pair: -pair[1]):
        tqdm.write(f"  {time:10.1f} µs  {name}")
    in_graphs = sum(bool(dict(event.stats).get("cuda_graph_id")) for event in events)
    tqdm.write(f"  {in_graphs} of {len(events)} GPU operations ran in a CUDA graph")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="sizes that a CPU can run")
    parser.add_argument("--sparse", action="store_true", help="with DeepSeek V3.2's indexer")
    parser.add_argument("--profile", action="store_true", help="list the GPU's operations")
    parser.add_argument("--without-xla", action="store_true")
    arguments = parser.parse_args(argv)

    sizes: Any = {"hidden_size": 64, "heads": 2, "q_rank": 32} if arguments.small else {}
    config = MLAConfig(**sizes, indexer=IndexerConfig() if arguments.sparse else None)
    cases = [(decode_step, 4, 1, 8192), (decode_step, 4, 128, 4096), (training_step, 1, 2, 4096)]
    if arguments.small:
        cases = [(decode_step, 2, 2, 128), (training_step, 1, 1, 64)]
    choices: list[Any] = ["cuda"] * (jax.default_backend() == "gpu") + ["xla"] * (not arguments.without_xla)

    for (prepare, count, batch, length), choice in tqdm(
        [(case, choice) for case in cases for choice in choices]
    ):
        options: Any = {"param_dtype": jnp.bfloat16, "implementation": choice, "rngs": nnx.Rngs(0)}
        run = prepare([MultiHeadLatentAttention(config, **options) for _ in range(count)], batch, length)

        def burst(calls: int, run: Callable[[], Any] = run) -> None:
            for _ in range(calls - 1):
                run()
            jax.block_until_ready(run())

        burst(2)
        calls = 20 if prepare is decode_step else 2
        seconds = min(timeit.repeat(functools.partial(burst, calls), number=1, repeat=3)) / calls / count
        tqdm.write(
            f"{prepare.__name__} batch={batch} length={length} {choice}: {seconds * 1e6:.0f} µs a layer"
        )
        if arguments.profile and choice == "cuda":
            print_profile(run, count)


if __name__ == "__main__":
    main()
