"""The record that describes a machine."""

from __future__ import annotations

from typing import Literal, TypeAlias

from treadle.frozen import frozen
from treadle.targets import families

#: How freely arithmetic may be rearranged and approximated.
MathMode: TypeAlias = Literal["strict", "default", "fast"]


@frozen
class Gpu:
    """What a GPU has beyond what every machine has."""

    vendor: Literal["amd", "nvidia"]
    wave_size: int
    #: The most that one workgroup may have.
    shared_bytes: int
    max_threads: int
    #: The 32-bit registers that one thread may use.
    registers: int
    #: Of a typical card with this chip. It only guides the choice of tiles.
    compute_units: int
    #: Keys of `targets.matrix.INSTRUCTIONS`.
    matrix_instructions: tuple[str, ...] = ()


@frozen
class Target:
    name: str
    triple: str
    #: The processor that LLVM tunes for, or the GPU's chip.
    cpu: str
    #: Every instruction-set feature that code may use, by LLVM's names. For an AMD GPU, the
    #: settings of its target id, such as "xnack-".
    features: frozenset[str]
    vector_bytes: int
    vector_registers: int
    has_fma: bool
    #: Data caches of one core, in bytes.
    l1_bytes: int
    l2_bytes: int
    line_bytes: int = 64
    gpu: Gpu | None = None
    #: Legalization splits a longer vector. With 1, all code is scalar.
    most_lanes: int = 64
    #: Matrix products call `cblas_sgemm` and `cblas_dgemm`.
    blas: bool = False
    #: Kernels check their accesses, say when they start, and can be seen by gdb and perf.
    debug: bool = False
    #: A smaller element takes a whole lane of this size.
    lane_bytes: int = 4
    #: The threads that a model uses by default, where that is not for the host to say.
    cores: int | None = None

    @property
    def family(self) -> families.Family:
        if self.gpu:
            return families.AMD if self.gpu.vendor == "amd" else families.NVIDIA
        return families.VECTOR_ENGINE if self.triple.startswith("ve-") else families.CPU

    @property
    def wave_size(self) -> int:
        """The threads that run in lock step."""
        return self.gpu.wave_size if self.gpu else 1
