"""How each family of targets runs the parallel parts of an MLIR file."""

from __future__ import annotations

from collections.abc import Callable

from treadle.frontends.mlir import parallel, workgroups
from treadle.frontends.mlir.host_access import map_memory
from treadle.frontends.mlir.translator import Translator
from treadle.frontends.mlir.unit import Unit
from treadle.frozen import frozen
from treadle.ir.index import Shape
from treadle.ir.nodes import Block
from treadle.targets.families import AMD, CPU, NVIDIA, VECTOR_ENGINE


@frozen
class Lowering:
    run_workgroups: Callable[[Translator, str, Shape, Shape, workgroups.Body], None]
    spread_nest: parallel.Spread
    #: The last passes.
    finish_host: Callable[[Unit, Block], Block]
    finish_kernel: Callable[[Unit, Block], Block]


_CORES = Lowering(
    workgroups.run_on_cpu, parallel.to_threads, parallel.vectorize, parallel.vectorize
)
_GRID = Lowering(workgroups.run_on_gpu, parallel.to_grid, map_memory, lambda _, body: body)

LOWERINGS = {CPU: _CORES, VECTOR_ENGINE: _CORES, AMD: _GRID, NVIDIA: _GRID}
