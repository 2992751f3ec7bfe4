"""One decode step: write the new tokens into a paged cache, then attend to it."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np

import jax_mla

BATCH, HEADS, PAGE_SIZE, MAX_PAGES = 8, 16, 64, 32
LATENT, ROPE = 512, 64


@functools.partial(jax.jit, donate_argnums=0)
def step(
    cache: jax.Array, table: jax.Array, lengths: jax.Array, q: jax.Array, new_rows: jax.Array
) -> tuple[jax.Array, jax.Array]:
    slots = jax_mla.logical_to_slots(lengths - 1, table, PAGE_SIZE)
    cache = jax_mla.concat_and_cache_mla(new_rows[:, :LATENT], new_rows[:, LATENT:], cache, slots)
    plan = jax_mla.get_mla_metadata(lengths, HEADS)  # A model would reuse it in every layer.
    out, _ = jax_mla.flash_mla_with_kvcache(q, cache, table, lengths, LATENT, *plan)
    return cache, out


def reference(cache: np.ndarray, pages: np.ndarray, length: int, q: np.ndarray) -> np.ndarray:
    rows = cache[pages].reshape(-1, LATENT + ROPE)[:length]
    weights = np.exp(q @ rows.T / np.sqrt(LATENT + ROPE))
    return weights @ rows[:, :LATENT] / weights.sum(axis=-1, keepdims=True)


def main() -> None:
    random = np.random.default_rng(0)

    def normal(*shape: int) -> jax.Array:
        return jnp.asarray(random.standard_normal(shape, np.float32), jnp.bfloat16)

    cache = normal(BATCH * MAX_PAGES, PAGE_SIZE, 1, LATENT + ROPE)
    table = random.permutation(BATCH * MAX_PAGES).reshape(BATCH, MAX_PAGES)
    lengths = random.integers(1, MAX_PAGES * PAGE_SIZE, BATCH)
    q = normal(BATCH, 1, HEADS, LATENT + ROPE)
    inputs = (jnp.asarray(table), jnp.asarray(lengths), q, normal(BATCH, LATENT + ROPE))

    lowered = step.lower(cache, *inputs)
    compiled = lowered.compile()
    seconds = []
    for _ in range(20):
        start = time.perf_counter()
        cache, out = jax.block_until_ready(compiled(cache, *inputs))
        seconds.append(time.perf_counter() - start)

    rows, queries, result = (np.asarray(array).astype(np.float64) for array in (cache, q, out))
    expected = np.stack([reference(rows, table[i], int(lengths[i]), queries[i]) for i in range(BATCH)])
    print(f"device:   {jax.devices()[0].device_kind}")
    print(f"back end: {'CUDA kernels' if '@jax_mla_decode' in lowered.as_text() else 'portable (XLA)'}")
    print(f"error:    {np.linalg.norm(result - expected) / np.linalg.norm(expected):.1e} relative to float64")
    print(f"time:     {np.median(seconds) * 1e3:.3f} ms a step, Python's dispatch included")


if __name__ == "__main__":
    main()
