"""How a format is multiplied on a processor: as bytes or as floats, and in runs of what length."""

from __future__ import annotations

import math

from treadle.frozen import frozen
from treadle.ir.dtypes import DType
from treadle.kernels.cpu.blocks.activations import Rounding
from treadle.kernels.cpu.blocks.instructions import (
    Instructions,
    instructions_of,
)
from treadle.kernels.cpu.blocks.layout import (
    UNIT,
    Panel,
)
from treadle.targets.target import Target

#: A longer run has its scales applied less often, but one large activation coarsens more others.
_LONGEST_RUN = 64
#: By the width of a vector: the feature and the intrinsic that take its lanes from another's.
_PERMUTES = {
    64: ("avx512f", "llvm.x86.avx512.permvar.sf.512"),
    32: ("avx2", "llvm.x86.avx2.permps"),
}


@frozen
class Method:
    """What the tiles of all heights have in common."""

    panel: Panel
    lanes: int
    line_bytes: int
    #: None if activations stay f32.
    instructions: Instructions | None
    permute: str

    @staticmethod
    def of(panel: Panel, target: Target) -> Method:
        form = panel.format
        fits_bytes = all(level in range(-128, 128) for level in form.table)
        instructions = instructions_of(target) if form.byte_activations and fits_bytes else None
        feature, permute = _PERMUTES.get(target.vector_bytes, ("", ""))
        permute = permute if feature in target.features else ""
        return Method(panel, target.vector_bytes // 4, target.line_bytes, instructions, permute)

    @property
    def run(self) -> int:
        return math.gcd(self.panel.format.block, _LONGEST_RUN if self.instructions else UNIT)

    @property
    def pass_depth(self) -> int:
        return max(self.run, UNIT)

    @property
    def pass_lines(self) -> int:
        """The lines of the cache that a pass reads of a panel, rounded up."""
        return -(-self.panel.record_bytes * self.pass_depth // (self.panel.span * self.line_bytes))

    @property
    def largest(self) -> int:
        """Of the unsigned bytes that stand for weights. A table's levels are raised by 128."""
        return 255 if self.panel.format.table else (1 << self.panel.format.bits) - 1

    @property
    def is_signed(self) -> bool:
        return self.instructions is not None and self.instructions.takes_signed(self.largest)

    @property
    def excess(self) -> int:
        """By how much a byte that is multiplied exceeds its level, zero points aside."""
        form = self.panel.format
        return (128 if form.table else form.zero) - 128 * self.is_signed

    @property
    def rounding(self) -> Rounding:
        return Rounding(self.run, self.lanes, None if self.panel.format.is_affine else -self.excess)

    @property
    def left(self) -> DType:
        return DType.i8 if self.instructions else DType.f32
