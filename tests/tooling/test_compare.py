"""Pairing and judging the kernels of two builds."""

import pytest

pytest.importorskip("elftools", reason="needs the tools extra")

from tools.compare import Verdict, how_different, judge, match
from tools.machine_code import Kernel

LOAD = ["LDC R1, c[0x0][0x28]", "LDC R2, c[0x0][R3+0x210]", "LDG.E R4, [R2.64+0x10]", "@P0 BRA label", "EXIT"]
ADD = ["FADD R1, R2, R3"] * 4 + ["EXIT"]


def kernel(name, instructions, architecture="sm_90a", code=None):
    made = Kernel(architecture, name, name, 32, 0, code or "".join(instructions).encode(), None)
    vars(made)["instructions"] = instructions
    return made


def names(old, new):
    return {(before.name, after.name) for before, after in match(old, new)}


def test_equal_code_outranks_an_equal_name():
    old, new = [kernel("a", LOAD), kernel("b", ADD)], [kernel("a", ADD), kernel("b", LOAD)]
    assert names(old, new) == {("a", "b"), ("b", "a")}


def test_renamed_and_changed_kernels_find_their_nearest():
    old = [kernel("a", LOAD), kernel("b", ADD), kernel("gone", ["MUFU.EX2 R1, R1"])]
    new = [kernel("x", ["BAR 0x1", *ADD]), kernel("y", ["BAR 0x1", *LOAD]), kernel("fresh", ["BAR 0x2"])]
    assert names(old, new) == {("a", "y"), ("b", "x")}


def test_architectures_are_kept_apart():
    assert not names([kernel("a", LOAD)], [kernel("a", LOAD, "sm_80")])


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        ("", "", Verdict.SAME),
        ("0x28", "0x30", Verdict.OFFSETS),
        ("R3+0x210", "R3+0x218", Verdict.OFFSETS),
        ("R3+0x210", "R5+0x210", Verdict.DIFFERENT),
        ("64+0x10", "64+0x20", Verdict.DIFFERENT),
    ],
)
def test_verdicts(before, after, verdict):
    assert judge(kernel("a", LOAD), kernel("a", [line.replace(before, after) for line in LOAD])) is verdict


def test_a_change_that_the_text_does_not_show_is_a_difference():
    assert judge(kernel("a", LOAD), kernel("a", LOAD, code=b"other")) is Verdict.DIFFERENT


def test_size_of_a_difference():
    changed = kernel("a", ["BAR 0x1", "FADD R7, R2, R3", *ADD[1:]])
    assert "5 -> 6, 2 edited (1 ignoring register names)" in how_different(kernel("a", ADD), changed)
