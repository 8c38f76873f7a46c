"""AMD's loads that go straight to shared memory, as LLVM's AMDGPU guide describes them."""

from __future__ import annotations

from treadle.targets.target import Target

#: (global, shared, bytes, offset, cache policy). The shared pointer is the same for a whole wave,
#: and each lane's bytes follow those of the lane before it.
LOAD = "llvm.amdgcn.global.load.lds"
LANES = 64

#: (counts). With `ALL_LOADS`, `vmcnt` is 0 and the other counts have their largest values.
WAIT = "llvm.amdgcn.s.waitcnt"
ALL_LOADS = 0x0F70


def has(target: Target) -> bool:
    """Whether a lane can load 16 bytes. Earlier chips load 4, at four times the instructions."""
    return target.cpu == "gfx950"
