"""Buffers: memory seen as a strided tensor."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.frozen import frozen
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Expr


def dense_strides(shape: Sequence[Index], minor: int = -1) -> Shape:
    """Without gaps: row-major, except that axis `minor` is the contiguous one."""
    order = list(range(len(shape)))
    if order:
        order.append(order.pop(minor))
    strides: list[Index] = [0] * len(shape)
    stride: Index = 1
    for axis in reversed(order):
        strides[axis], stride = stride, stride * shape[axis]
    return tuple(strides)


@frozen(eq=False)
class Buffer:
    """A tensor in memory. Its pointer's type gives the dtype and the scope, which views keep."""

    pointer: Expr
    shape: Shape
    strides: Shape
    offset: Index = 0

    @staticmethod
    def dense(pointer: Expr, shape: Sequence[Index], minor: int = -1) -> Buffer:
        return Buffer(pointer, tuple(shape), dense_strides(shape, minor))

    def position(self, indices: Sequence[Index]) -> Index:
        """The offset from `pointer`, in elements."""
        steps = [index * stride for index, stride in zip(indices, self.strides, strict=True)]
        return ix.total([self.offset, *steps])

    def address(self, *indices: Index) -> Expr:
        return ex.address(self.pointer, self.position(indices))

    def load(self, *indices: Index, lanes: int = 1, mask: Expr | None = None) -> Expr:
        """One element, or a vector along the contiguous axis."""
        return ex.load(self.pointer, self.position(indices), lanes, mask)

    def __getitem__(self, index: Index) -> Buffer:
        """The view at one position of the first axis."""
        offset = self.offset + index * self.strides[0]
        return Buffer(self.pointer, self.shape[1:], self.strides[1:], offset)
