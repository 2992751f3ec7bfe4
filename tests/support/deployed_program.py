"""What test_deployment.py runs in processes of their own."""

import sys
from pathlib import Path

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_mla
from support.decode_cases import make_case


def check_step(axis_type, window):
    """Writes each request's newest row into a cache that is sharded over its pages, and attends."""
    case = make_case([70, 1, 90, 3], heads=4, dims=(288, 256), page_size=16, max_len=96)
    case.cache = np.concatenate([case.cache, case.cache[:3]])
    newest = case.table[np.arange(4), (case.lengths - 1) // 16], (case.lengths - 1) % 16
    rows, stale = case.cache[newest], np.nan_to_num(case.cache)
    stale[newest] = 99

    def step(q, cache, table, lengths, rows):
        cache = jax_mla.concat_and_cache_mla(
            rows, None, cache, jax_mla.logical_to_slots(lengths - 1, table, 16)
        )
        return jax_mla.flash_mla_with_kvcache(q, cache, table, lengths, 256, window=window)

    mesh = jax.make_mesh((4,), ("pages",), (axis_type,))
    arrays = [
        jax.make_array_from_callback(x.shape, NamedSharding(mesh, spec), x.__getitem__)
        for x, spec in zip(
            (case.q, stale, case.table, case.lengths, rows), (P(), P("pages"), P(), P(), P()), strict=True
        )
    ]
    hits = []
    jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
    compiled = jax.jit(step).lower(*arrays).compile()
    was_cached = any(hits)
    case.assert_matches(process_allgather(compiled(*arrays), tiled=True), window=window)
    return was_cached


def join(address, rank):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    for axis_type in (AxisType.Explicit, AxisType.Auto):
        check_step(axis_type, 50)


def compile_with_cache(folder, *windows):
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
    for window in windows:
        for axis_type in (AxisType.Explicit, AxisType.Auto):
            print(check_step(axis_type, int(window)))


def load(path):
    jax_mla.register_kernels()
    case, program = make_case([70, 0, 90, 3]), jax.export.deserialize(bytearray(Path(path).read_bytes()))
    case.assert_matches(program.call(case.q, case.cache, case.table, case.lengths), window=9)


if __name__ == "__main__":
    {"join": join, "compile": compile_with_cache, "load": load}[sys.argv[1]](*sys.argv[2:])
