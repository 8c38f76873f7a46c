"""What the simulator counts in a launch."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple
from typing import TypeAlias

from treadle.frozen import frozen

#: What a row stands for, the header, and the rows.
Table: TypeAlias = tuple[str, Sequence[str], Sequence[Sequence[str]]]


@frozen
class Counts:
    """`docs/devices.md` gives the model behind each number."""

    kernel: str
    workgroups: int
    #: A multiply-add is two.
    flops: int
    #: Of global memory, summed over threads.
    bytes_loaded: int
    bytes_stored: int
    #: The distinct bytes that each of a wave's accesses touches, and those of their lines.
    load_bytes_used: int
    store_bytes_used: int
    load_line_bytes: int
    store_line_bytes: int
    #: The cycles that shared memory would take without bank conflicts, and those that it takes.
    shared_phases: int
    shared_cycles: int
    #: The ways of the worst phase: 1 is no conflict, and 0 no use of shared memory.
    worst_conflict: int

    @property
    def flops_per_byte_loaded(self) -> float:
        return self.flops / self.bytes_loaded if self.bytes_loaded else math.inf

    @property
    def coalescing(self) -> float:
        """The share of the fetched lines' bytes that loads use."""
        return self.load_bytes_used / self.load_line_bytes if self.load_line_bytes else 1.0

    @property
    def store_coalescing(self) -> float:
        return self.store_bytes_used / self.store_line_bytes if self.store_line_bytes else 1.0

    @property
    def mean_conflict(self) -> float:
        return self.shared_cycles / self.shared_phases if self.shared_phases else 0.0


@frozen
class VectorCounts:
    """Of a function on the Vector Engine. `docs/devices.md` says what is counted."""

    #: The instructions that take a vector length, and the sum of their lengths.
    instructions: int = 0
    lanes: int = 0
    vector_flops: int = 0
    scalar_flops: int = 0

    def __add__(self, other: VectorCounts) -> VectorCounts:
        return VectorCounts(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    @property
    def mean_length(self) -> float:
        return self.lanes / self.instructions if self.instructions else 0.0

    @property
    def vector_share(self) -> float:
        """Of the floating-point work."""
        return self.vector_flops / (self.vector_flops + self.scalar_flops or 1)


def launch_table(counts: Iterable[Counts]) -> Table:
    header = "Kernel", "MFLOP", "MB loaded", "MB stored", "FLOP/byte", "Lines used", "Conflicts"
    rows = [
        (
            each.kernel,
            f"{each.flops / 1e6:.1f}",
            f"{each.bytes_loaded / 1e6:.2f}",
            f"{each.bytes_stored / 1e6:.2f}",
            f"{each.flops_per_byte_loaded:.1f}" if each.bytes_loaded else "-",
            f"{each.coalescing:.0%}",
            f"{each.worst_conflict}-way" if each.worst_conflict > 1 else "none",
        )
        for each in counts
    ]
    return "each launch", header, rows


def vector_table(counts: Mapping[str, VectorCounts], total: VectorCounts) -> Table:
    header = "Kernel", "MFLOP", "In vectors", "Mean vector length"
    rows = [
        (
            name,
            f"{(each.vector_flops + each.scalar_flops) / 1e6:.1f}",
            f"{each.vector_share:.2%}" if each.vector_flops + each.scalar_flops else "-",
            f"{each.mean_length:.1f}" if each.instructions else "-",
        )
        for name, each in (*counts.items(), ("total", total))
    ]
    return "each kernel, over all its launches", header, rows
