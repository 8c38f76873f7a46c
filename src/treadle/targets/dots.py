"""The GPUs' instructions that add four products of signed bytes to an i32, in each lane."""

from __future__ import annotations

from treadle.frozen import frozen
from treadle.ir import expr as ex
from treadle.ir.nodes import Expr, Intrinsic
from treadle.targets.target import Target

__all__ = ["DOTS", "ByteDot", "byte_dot_of"]


@frozen
class ByteDot:
    intrinsic: str
    #: What follows the three operands.
    modifiers: tuple[Expr, ...] = ()

    def __call__(self, left: Expr, right: Expr, total: Expr) -> Expr:
        """All three are i32, and the first two hold four bytes each."""
        return Intrinsic(total.type, self.intrinsic, (left, right, total, *self.modifiers))


#: By their names in assembly. AMD's could saturate.
DOTS = {
    "dp4a": ByteDot("llvm.nvvm.idp4a.s.s"),
    "v_dot4": ByteDot("llvm.amdgcn.sdot4", (ex.FALSE,)),
}
_WITHOUT = "gfx803", "gfx900", "gfx1010"


def byte_dot_of(target: Target) -> str | None:
    """A key of `DOTS`."""
    return None if target.cpu in _WITHOUT else target.family.byte_dot
