"""Reading what ptxas reports."""

import shutil

import pytest

from tools import spills

pytestmark = pytest.mark.skipif(not shutil.which("c++filt"), reason="needs c++filt")

LOG = """
ptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async instructions are serialized due to \
ill formed pipeline stage in the function '_ZN7jax_mla6decode4slowEv'
ptxas info    : Compiling entry function '_ZN7jax_mla6decode4slowEv' for 'sm_90a'
ptxas info    : Function properties for _ZN7jax_mla6decode4slowEv
    0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads
ptxas info    : Used 128 registers, used 16 barriers
ptxas info    : Compiling entry function '_ZN7jax_mla6decode4fullI6__halfLi512EEEvNS0_6ParamsE' for 'sm_80'
ptxas info    : Function properties for _ZN7jax_mla6decode4fullI6__halfLi512EEEvNS0_6ParamsE
    32 bytes stack frame, 76 bytes spill stores, 144 bytes spill loads
ptxas info    : Used 255 registers, used 16 barriers, 1664 bytes cmem[0]
"""
FULL, SLOW = "sm_80 decode::full<fp16, 512>", "sm_90a decode::slow"


def test_usage():
    assert spills.read_log(LOG) == [
        spills.Usage(FULL, 255, 76, 144, None),
        spills.Usage(SLOW, 128, 0, 0, "ill formed pipeline stage"),
    ]


@pytest.mark.parametrize(
    ("known", "faulty"), [({}, [SLOW, FULL]), ({FULL: 72}, [SLOW, FULL]), ({FULL: 76}, [SLOW])]
)
def test_new_spills_and_any_serialisation_are_faults(known, faulty):
    assert [fault.split(": ")[0] for fault in spills.faults(spills.read_log(LOG), known)] == faulty
