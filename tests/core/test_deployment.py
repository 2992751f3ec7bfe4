"""Several processes, the persistent compilation cache, and `jax.export`."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from support.decode_cases import make_case
from support.meshes import make_mesh, place

import jax_mla

PROGRAM = [sys.executable, "-m", "support.deployed_program"]
TESTS = Path(__file__).parents[1]
CPU_ONLY = os.environ | {"JAX_PLATFORMS": "cpu"}


def test_two_processes_share_one_cache():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    commands = [[*PROGRAM, "join", address, str(rank)] for rank in range(2)]
    processes = [subprocess.Popen(command, cwd=TESTS, env=CPU_ONLY) for command in commands]
    try:
        assert [process.wait(timeout=240) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


def test_persistent_cache_is_hit_and_tells_settings_apart(tmp_path):
    def cache_hits(*windows):
        command = [*PROGRAM, "compile", tmp_path, *map(str, windows)]
        return subprocess.run(
            command, cwd=TESTS, env=CPU_ONLY, stdout=subprocess.PIPE, text=True, check=True
        ).stdout.split()

    # For each window, one program on Explicit axes and one on Auto axes. Each checks its result.
    assert cache_hits(9) == ["False", "False"]
    assert cache_hits(9, 20) == ["True", "True", "False", "False"]


@pytest.mark.parametrize("sharded", [False, True])
def test_export(sharded):
    case = make_case([70, 0, 90, 3], heads=4, dims=(288, 256), page_size=16, max_len=96)
    case.cache = np.concatenate([case.cache, case.cache[:3]])
    mesh = make_mesh("explicit")
    if not sharded:
        mesh = jax.sharding.Mesh(mesh.devices[:1, :1], mesh.axis_names, axis_types=mesh.axis_types)
    arrays = place(mesh, (case.q, case.cache, case.table, case.lengths), (P("data"), P("model"), P(), P()))
    for window in (9, 20):
        attend = jax.jit(lambda *x, window=window: jax_mla.flash_mla_with_kvcache(*x, 256, window=window))
        restored = jax.export.deserialize(jax.export.export(attend, platforms=["cpu"])(*arrays).serialize())
        with jax.set_mesh(mesh):
            case.assert_matches(jax.device_get(jax.jit(restored.call)(*arrays)), window=window)


def test_exported_kernels_run_in_a_fresh_process(gpu, tmp_path):
    case = make_case([70, 0, 90, 3])
    arrays = (case.q, case.cache, case.table, case.lengths)
    attend = jax.jit(lambda *x: jax_mla.flash_mla_with_kvcache(*x, 512, window=9, implementation="cuda"))
    allowed = [jax.export.DisabledSafetyCheck.custom_call("jax_mla_decode")]
    (tmp_path / "program").write_bytes(
        jax.export.export(attend, disabled_checks=allowed)(*arrays).serialize()
    )
    subprocess.run([*PROGRAM, "load", tmp_path / "program"], cwd=TESTS, check=True)
