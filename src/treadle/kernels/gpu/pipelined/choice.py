"""Chooses the shape of a product's pipeline from its sizes, without running anything."""

from __future__ import annotations

from dataclasses import dataclass

from treadle.kernels.gpu.pipelined.tiles import ROW
from treadle.targets import Target, ptx

#: Code for one chip also runs on later ones, and this is the most that all of them have.
PORTABLE_SHARED = 99 << 10
MOST_STAGES = 8


@dataclass(frozen=True)
class Pipeline:
    rows: int
    columns: int
    #: The pairs of tiles in shared memory.
    stages: int
    #: The products that may be under way while the next one starts.
    overlap: int = 0

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.columns) * ROW * 2

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}x{self.stages}+{self.overlap}"


def pipelines(target: Target, batch: int, rows: int, columns: int, depth: int) -> list[Pipeline]:
    """Those that the chip can run, from the one that should be fastest on."""
    assert target.gpu
    has_groups = ptx.has(target, "multiply")
    room = target.gpu.shared_bytes if has_groups else PORTABLE_SHARED
    steps, units = -(-depth // ROW), target.gpu.compute_units
    options = {
        Pipeline(high, wide, min(stages, steps), overlap * (steps > 1))
        for high in (64, 128)
        for wide in ((32, 64, 128, 192, 256) if has_groups else (32, 64, 128))
        for stages in (2, 3, 4, 6, MOST_STAGES)
        for overlap in range(1 + (has_groups and stages > 2))
        if stages * Pipeline(high, wide, 1).stage_bytes < room and wide < max(2 * columns, 64)
    }

    def cycles(option: Pipeline) -> tuple[float, str]:
        tiles = batch * -(-rows // option.rows) * -(-columns // option.columns)
        each = -(-tiles // units)
        size = option.stages * option.stage_bytes + 1024
        resident = max(min(each, room // size, 2 if option.columns > 64 else 4), 1)
        resident = 1 if option.rows * option.columns > 128 * 128 else resident
        arithmetic = option.rows * option.columns / 32
        work = max(arithmetic, option.stage_bytes / 48)
        ahead = max(option.stages - 1 - option.overlap, 1)
        alone = max(work + (0 if option.overlap else 150), 700 / ahead)
        ends = 1500 + arithmetic * 3
        total = max(each * (steps * work + arithmetic), each / resident * (steps * alone + ends))
        return total + option.stages, str(option)

    return sorted(options, key=cycles)
