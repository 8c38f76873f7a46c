"""Scatters on a GPU, with the bits that applying the updates in order would give.

A few updates take one kernel. More are applied in place, a thread for each element of each, once
it is known that no two threads meet.
"""

from __future__ import annotations

from treadle.graph import nodes as g
from treadle.graph import ops
from treadle.graph.nodes import Graph, Node, Reducer, Value
from treadle.graph.rewrite import rewrite
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.dtypes import DType
from treadle.ir.index import Shape
from treadle.kernels.frame import Frame
from treadle.kernels.generic import update_element
from treadle.kernels.gpu import grid
from treadle.kernels.gpu.grid import Job

#: Reading this many indices in turn takes a thread less time than more launches would.
FEW_UPDATES = 32


def divide_scatters(graph: Graph) -> Graph:
    return rewrite(graph, _in_place)


def _in_place(node: Node) -> Value | None:
    if not isinstance(node.op, g.Scatter) or ix.at_most(node.inputs[1].shape[0], FEW_UPDATES):
        return None
    (x, rows, updates), reducer = node.inputs, node.op.reducer
    (count,), height = rows.shape, x.shape[0]
    if node.op.has_spare_row:
        return _update(x, ops.where(ops.less(rows, height - 1), rows, -1), updates)
    if reducer:
        ops.require(height, "le", 1 << 31, "a GPU scatters into at most 2^31 rows, not ", height)
        ops.require(count, "le", 1 << 32, "a GPU scatters at most 2^32 rows, not ", count)
        rows, order = ops.sort_pairs(*(ops.reshape(v, (1, count)) for v in (rows, ops.iota(count))))
        rows, order = (ops.reshape(each, (count,)) for each in (rows, order))
        return _update(x, rows, ops.take(updates, order, 0), reducer)
    # Of the updates of one row, only the last counts.
    numbers = ops.cast(ops.iota(count), DType.i32 if ix.at_most(count, 1 << 31) else DType.i64)
    last = ops.full((height, 1), 0, numbers.dtype)
    last = _update(last, rows, ops.unsqueeze(numbers, [1]), "max", is_atomic=True)
    is_last = ops.equal(ops.reshape(ops.take(last, rows, 0), (count,)), numbers)
    return _update(x, ops.where(is_last, rows, -1), updates)


def _update(
    x: Value, rows: Value, updates: Value, reducer: Reducer | None = None, is_atomic: bool = False
) -> Value:
    return ops.emit(g.Update(reducer, is_atomic), [x, rows, updates], x.dtype, x.shape)


def update(frame: Frame, op: g.Update) -> Job:
    """With a reducer, the first of a row's updates takes them all."""
    b, (_, rows, updates), output = frame.b, frame.node.inputs, frame.buffer(frame.result)

    def apply(at: Shape) -> None:
        number, column = at
        target = b.let(frame.read(rows, (number,)), "target")
        with b.if_(ex.apply("le", 0, target)):
            place = b.symbol(target, "row"), column
            if op.is_atomic:
                element, position = frame.read(updates, at), output.position(place)
                old = ir.Var(element.type, "old")
                b.add(ir.Atomic(old, "max", output.pointer, position, (element,), source=b.source))
            elif op.reducer:
                before = frame.read_or(rows, (number - 1,), ex.less(0, number), -1)
                with b.if_(ex.apply("ne", before, target)):
                    reduce_in_turn(op.reducer, at, target, place)
            else:
                b.write(output, place, frame.read(updates, at))

    def reduce_in_turn(reducer: str, at: Shape, target: ir.Expr, place: Shape) -> None:
        total, following = b.variable(output.load(*place), "total"), b.variable(ex.as_expr(at[0]))
        row = b.variable(target, "row")
        with b.while_(ex.apply("eq", row, target)):
            number = b.symbol(following, "update")
            b.assign(total, ex.apply(reducer, total, frame.read(updates, (number, at[1]))))
            b.assign(following, number + 1)
            b.assign(row, frame.read_or(rows, (number + 1,), ex.less(number + 1, *rows.shape), -1))
        b.write(output, place, total)

    return grid.one_thread_each(frame, updates.shape, 1, apply)


def by_owners(frame: Frame, op: g.Scatter) -> Job:
    """Each element has one owner, which copies it and then applies its updates in order.

    Every owner reads all the indices, so there are only as many as shorten the copying.
    """
    b, (x, rows, _), output = frame.b, frame.node.inputs, frame.buffer(frame.result)
    height, width, count = map(grid.estimate, (*x.shape, rows.shape[0]))
    owners = grid.power_of_two(min(height, max(height // count, grid.COLUMNS // width, 1)))

    def own(at: Shape) -> None:
        owner, column = at
        with b.loop("turn", ix.ceildiv(x.shape[0] - owner, owners)) as turn:
            indices = turn * owners + owner, column
            b.write(output, indices, frame.read(x, indices))
        with b.loop("update", rows.shape[0]) as update:
            target = b.symbol(frame.read(rows, (update,)), "row")
            with b.if_(ex.apply("eq", target % owners, owner)):
                update_element(frame, op, update, target, column)

    return grid.one_thread_each(frame, (owners, x.shape[1]), 1, own)
