"""The tuned matrix product, for callers that have strided buffers and no graph."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from treadle.graph import nodes as g
from treadle.graph.builder import building, sourced
from treadle.graph.nodes import Value
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.buffer import Buffer
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.ir.nodes import Expr
from treadle.kernels.frame import Frame, Machine
from treadle.kernels.group import Group, Kernel
from treadle.plan.families import planning_for
from treadle.targets.target import Target


class _ViewFrame(Frame):
    def __init__(self, group: Group, machine: Machine, views: Mapping[Value, Buffer]) -> None:
        super().__init__(group, machine)
        self._views = views

    def buffer(self, value: Value) -> Buffer:
        return replace(self._views[value], pointer=super().buffer(value).pointer)


def has_matmul(target: Target, dtype: DType) -> bool:
    return dtype in planning_for(target).matmul_dtypes


def add_product(
    b: Builder, machine: Machine, left: Buffer, right: Buffer, total: Buffer
) -> tuple[Kernel, list[Expr]]:
    """The kernel for `total += left @ right`, and its arguments after any scratch memory.

    No size is 0, and `total` overlaps neither factor. `b` gets the definitions of the symbols.
    """
    symbols: dict[tuple[Index, int | None], Index] = {}

    def named(index: Index, low: int | None = None) -> Index:
        """A kernel knows nothing of its caller's indices, but it gains from their alignment."""
        if isinstance(index, int):
            return index
        if (index, low) not in symbols:
            unit = 4 if index % 4 == 0 else 1
            symbols[index, low] = unit * b.symbol(index // unit, "size", low)
        return symbols[index, low]

    buffers = [
        Buffer(
            each.pointer,
            tuple(named(size, 1) for size in each.shape),
            tuple(map(named, each.strides)),
            named(each.offset),
        )
        for each in (left, right, total)
    ]
    dtype = total.pointer.type.dtype
    inputs, result = tuple(Value(dtype, each.shape) for each in buffers), (dtype, buffers[2].shape)
    with building() as graph, sourced(b.source):
        (product,) = graph.append(g.MatMul(), inputs[:2], [result])
        (output,) = graph.append(g.Elementwise("add"), (product, inputs[2]), [result])
    views = dict(zip((*inputs, output), (*buffers, buffers[2]), strict=True))
    minor = {x: int(view.strides[0] != 1 or view.strides[1] == 1) for x, view in views.items()}
    minor[product] = minor[output]
    group = Group(graph.nodes[0], (graph.nodes[1],), (), inputs, (output,), minor)
    frame = _ViewFrame(group, machine, views)
    planning_for(machine.target).matmul(frame)
    kernel = frame.finish("matmul")
    layouts = sorted(ix.symbols_of(*symbols.values()) - {*kernel.sizes}, key=lambda x: x.key)
    function = replace(kernel.function, parameters=(*kernel.function.parameters, *layouts))
    pointers = [views[group.tensors[each.tensor]].pointer for each in kernel.operands]
    arguments = [*pointers, *map(ex.as_expr, (*kernel.sizes, *layouts))]
    return replace(kernel, function=function), arguments
