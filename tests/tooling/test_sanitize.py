"""Summarising a sanitizer's log."""

from tools.sanitize import Shard

LOG = """========= COMPUTE-SANITIZER
=========== test session starts ===========
a.py::test_one PASSED
a.py::test_two ========= Invalid __global__ write of size 4 bytes
=========     at kernel+0x70
========= Invalid __global__ write of size 4 bytes
=========
========= ERROR SUMMARY: 2 errors
"""


def test_summary(tmp_path):
    shard = Shard("memcheck", ["a.py::test_one", "a.py::test_two"], tmp_path / "0.log")
    shard.log.write_text(LOG)
    assert shard.summary(9).splitlines() == [
        "0.log: failed with status 9; 1 of 2 tests passed; 2 reports",
        "    Invalid __global__ write of size 4 bytes",
    ]
    assert "out of time" in shard.summary(None)
