"""One timing method for JAX and torch.

A Python dispatch costs more than a small kernel, so calls are chained inside one `jit` or one CUDA graph, and
chains are queued back to back. The time of a burst of one chain is subtracted, which removes the latency of
starting and of waiting. Contenders take turns, since the GPU's clock follows its load.
"""

import contextlib
import functools
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import torch

from benchmarks.case import Chain

_BURST_SECONDS = 0.01
_REST_SECONDS = 0.02
_SAMPLES = 7
_STEADY_SECONDS = 1.0
_GRAPH_CALLS = 6  # XLA records a CUDA graph only for chains this long.
_RETURNED_CALLS = 16  # Past this, returning the arrays takes longer than filling them.
_ROTATED_BYTES = 400e6  # Eight times an H100's L2.


def chain_length(bytes_per_call: int, fewest: int | None = None) -> int:
    """How many sets of buffers it takes for every call to find the L2 cold."""
    return min(max(round(_ROTATED_BYTES / bytes_per_call), fewest or _GRAPH_CALLS), 64)


def to_jax(tensors: Any) -> Any:
    torch.cuda.synchronize()
    return jax.tree.map(jax.dlpack.from_dlpack, tensors)


def to_torch(array: jax.Array) -> torch.Tensor:
    return torch.from_dlpack(jax.block_until_ready(array))


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, dtype=torch.bfloat16, device="cuda")


@contextlib.contextmanager
def traced_afresh(setting: contextlib.AbstractContextManager[Any]) -> Iterator[None]:
    """For a setting that is read while tracing: no trace may be reused from before or after."""
    jax.clear_caches()
    try:
        with setting:
            yield
    finally:
        jax.clear_caches()


def sm80_kernels(forced: bool) -> contextlib.AbstractContextManager[None]:
    return (
        traced_afresh(mock.patch.dict(os.environ, JAX_MLA_KERNELS="sm80"))
        if forced
        else contextlib.nullcontext()
    )


def jit(function: Callable[..., Any], implementation: str) -> Any:
    """Tuning the portable path's products would take far longer than timing them."""
    return jax.jit(
        function, compiler_options={"xla_gpu_autotune_level": 0} if implementation == "xla" else None
    )


def jax_chain(
    function: Callable[..., Any], own: Sequence[Any], *shared: Any, implementation: str = "cuda"
) -> Chain:
    """Chains `function(*buffers, *shared)` over the `buffers` in `own`."""
    traced_once = jax.jit(function, inline=True)

    def chain(own: Sequence[Any], *shared: Any) -> Any:
        results = [traced_once(*buffers, *shared) for buffers in own]
        if len(own) <= _RETURNED_CALLS:
            return results
        # One element of each keeps every result computed, and in memory of its own.
        first, *rest = jax.lax.optimization_barrier(results)
        return first, jnp.stack([array.ravel()[0].astype(jnp.float32) for array in jax.tree.leaves(rest)])

    compiled = jit(chain, implementation).lower(own, *shared).compile()
    first = jax.block_until_ready(compiled(own, *shared))[0]
    results = [to_torch(array).clone() for array in first]
    torch.cuda.synchronize()
    return Chain(lambda: compiled(own, *shared)[0][0], jax.block_until_ready, len(own), results)


@functools.cache
def torch_stream() -> Any:
    return torch.cuda.Stream()


def torch_chain(function: Callable[..., Any], own: Sequence[Any], *shared: Any) -> Chain:
    torch.cuda.synchronize()
    results = function(*own[0], *shared)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch_stream()):
        outputs = [function(*buffers, *shared) for buffers in own]
    kept_alive = (function, own, shared, outputs)  # A graph does not own the tensors that it uses.
    return Chain(lambda: (graph.replay(), kept_alive), lambda _: torch.cuda.synchronize(), len(own), results)


def _burst(chain: Chain, launches: int) -> float:
    start = time.perf_counter()
    for _ in range(launches - 1):
        chain.launch()
    chain.wait(chain.launch())
    return time.perf_counter() - start


def _seconds_per_launch(chain: Chain, launches: int) -> float:
    time.sleep(_REST_SECONDS)
    _burst(chain, 1)  # Wakes the GPU.
    short = _burst(chain, 1)
    return (_burst(chain, 1 + launches) - short) / launches


def microseconds_per_call(chains: dict[str, Chain]) -> dict[str, float]:
    launches = {
        name: math.ceil(_BURST_SECONDS / min(_burst(chain, 2) / 2 for _ in range(2)))
        for name, chain in chains.items()
    }
    samples: dict[str, list[float]] = {name: [] for name in chains}
    for _ in range(_SAMPLES):
        for name, chain in chains.items():
            samples[name].append(_seconds_per_launch(chain, launches[name]) / chain.calls * 1e6)
    return {name: statistics.median(times) for name, times in samples.items()}


def steady_microseconds_per_call(chains: dict[str, Chain]) -> dict[str, float]:
    """Each chain runs for a second, while the clock settles, and is timed over the next."""
    times = {}
    for name, chain in chains.items():
        launches = math.ceil(_STEADY_SECONDS / min(_burst(chain, 2) / 2 for _ in range(2)))
        _burst(chain, launches)
        times[name] = _burst(chain, launches) / launches / chain.calls * 1e6
    return times
