"""Chooses the shape of a product's pipeline from its sizes, without running anything."""

from __future__ import annotations

from treadle.frozen import frozen
from treadle.kernels.gpu.pipelined.tiles import ROW
from treadle.targets import Target, direct_loads

#: Code for one chip also runs on later ones, and this is the most that all of them have.
PORTABLE_SHARED = 99 << 10
#: What a multiprocessor does in a cycle: multiply-adds, and bytes from the second-level cache.
_MULTIPLY_ADDS, _BYTES = 1024, 32
#: The cycles that a step's barrier costs, and those until a copy arrives.
_BARRIER, _LATENCY = 100, 1000


@frozen
class Pipeline:
    rows: int
    columns: int
    #: The pairs of tiles in shared memory.
    stages: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.columns) * ROW * 2

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}x{self.stages}"


def pipelines(target: Target, batch: int, rows: int, columns: int, depth: int) -> list[Pipeline]:
    """From the one that should be fastest on. The cycles are estimates, and not measurements."""
    assert target.gpu
    steps, units = -(-depth // ROW), target.gpu.compute_units
    # A wait for direct loads is for all of them, so only one step can be under way.
    depths = (2,) if direct_loads.has(target) else (2, 3, 4, 6, 8)
    options = {
        Pipeline(high, wide, min(stages, steps))
        for high in (64, 128)
        for wide in (32, 64, 128)
        for stages in depths
        if stages * Pipeline(high, wide, 1).stage_bytes < PORTABLE_SHARED
        and wide < max(2 * columns, 64)
    }

    def cycles(option: Pipeline) -> tuple[float, int, str]:
        tiles = batch * -(-rows // option.rows) * -(-columns // option.columns)
        arithmetic = option.rows * option.columns * ROW / _MULTIPLY_ADDS
        work = max(arithmetic, option.stage_bytes / _BYTES) + _BARRIER
        step = max(work, _LATENCY / max(option.stages - 1, 1))
        return -(-tiles // units) * (_LATENCY + steps * step), option.stages, str(option)

    return sorted(options, key=cycles)
