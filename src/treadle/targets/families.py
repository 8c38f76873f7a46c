"""The families of machines, and the facts about each that more than one layer needs.

What a family *does* is in one table for each layer, keyed by these records: its templates in
`plan.families`, its lowering and linking in `codegen.families`, and its launcher and simulator in
`runtime.families`. They are apart because loading an artifact must not import the compiler.
"""

from __future__ import annotations

from treadle.frozen import frozen


@frozen
class Family:
    name: str
    #: Kernels have memory of their own, and the code that launches them runs on the host.
    has_own_memory: bool = False
    #: Its kernels can run in the simulator, so a launch says how large each of its buffers is.
    has_simulator: bool = False
    #: Its loads take any address, so an input that is not aligned needs no copy.
    reads_unaligned: bool = False
    #: Shared memory serves lanes 0-3 of a wide load together with lanes 20-23.
    pairs_distant_lanes: bool = False
    #: What `precision=` may round the operands of f32 products to.
    lower_precision: str = "bf16"
    #: A key of `dots.DOTS`, which most of its chips have.
    byte_dot: str | None = None


CPU = Family("cpu", reads_unaligned=True)
AMD = Family(
    "amd",
    has_own_memory=True,
    has_simulator=True,
    pairs_distant_lanes=True,
    lower_precision="f16",
    byte_dot="v_dot4",
)
NVIDIA = Family(
    "nvidia", has_own_memory=True, has_simulator=True, lower_precision="f16", byte_dot="dp4a"
)
VECTOR_ENGINE = Family("ve", has_simulator=True)
