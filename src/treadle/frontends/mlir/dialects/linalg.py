"""The linalg dialect, on memrefs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from treadle.frontends.mlir.indices import apply_map
from treadle.frontends.mlir.launches import launch, per_thread_scratch
from treadle.frontends.mlir.memrefs import Memref
from treadle.frontends.mlir.syntax import AffineMap, Operation
from treadle.frontends.mlir.translator import Item, Translator, translates
from treadle.frontends.mlir.unit import CONTEXT
from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir.abi import Context
from treadle.ir.buffer import Buffer
from treadle.ir.index import Index, Shape
from treadle.kernels.frame import Machine
from treadle.plan import views

#: The loops that index each operand of a product: rows are 0, columns 1, and the depth 2.
_PRODUCT_AXES = (0, 2), (2, 1), (0, 1)
#: Dialects whose operations touch no memory.
_PURE = "arith", "index", "linalg", "math"


def _identity(rank: int) -> AffineMap:
    return AffineMap(rank, tuple(("input", axis) for axis in range(rank)))


def _counts(t: Translator, maps: Sequence[AffineMap], operands: Sequence[Item]) -> Shape:
    """The extent of each loop, once the operands are known to agree on it."""
    counts: dict[int, Index] = {}
    shapes = [each.shape if isinstance(each, Memref) else () for each in operands]
    for number, (map_, shape) in enumerate(zip(maps, shapes, strict=True)):
        for axis, (loop, size) in enumerate(zip(map_.positions, shape, strict=True)):
            if loop is not None:
                t.require_equal(
                    size, counts.setdefault(loop, size), f"size {axis} of operand {number}"
                )
                counts[loop] = size if isinstance(size, int) else counts[loop]
    return tuple(counts[loop] for loop in range(maps[0].inputs))


def _agreed(operand: Item, map_: AffineMap, counts: Shape) -> Item:
    """With the sizes that it has been found to have, so that no access needs a check for them."""
    if not isinstance(operand, Memref):
        return operand
    axes = zip(map_.positions, operand.shape, strict=True)
    return replace(operand, shape=tuple(size if x is None else counts[x] for x, size in axes))


def _loop_order(
    op: Operation,
    inputs: Sequence[tuple[Item, AffineMap]],
    outputs: Sequence[tuple[Memref, AffineMap]],
) -> list[int]:
    """Reductions go innermost if that changes no result, so that the other loops form a grid."""
    (output, map_), *others = outputs
    is_free = (
        not others
        and None not in map_.positions
        and all(each.name.split(".")[0] in _PURE for each in op.walk())
        and not any(isinstance(x, Memref) and x.root.may_alias(output.root) for x, _ in inputs)
    )
    return sorted(range(map_.inputs), key=lambda loop: is_free and loop not in map_.positions)


def _loops(
    t: Translator, op: Operation, maps: Sequence[AffineMap], operands: Sequence[Item], counts: Shape
) -> None:
    inputs, outputs = op.segments(
        [(_agreed(x, map_, counts), map_) for x, map_ in zip(operands, maps, strict=True)]
    )
    order, outer = _loop_order(op, inputs, outputs), t.linalg_indices
    with t.loops([counts[loop] for loop in order]) as positions:
        t.linalg_indices = indices = tuple(positions[order.index(x)] for x in range(len(order)))
        used = {value for each in op.walk() for value in each.operands}
        elements = [
            (t.load(each, apply_map(t, map_, indices)) if argument in used else 0)
            if isinstance(each, Memref)
            else each
            for (each, map_), argument in zip((*inputs, *outputs), op.body.arguments, strict=True)
        ]
        for (output, map_), result in zip(outputs, t.run(op.body, elements), strict=True):
            t.store(output, apply_map(t, map_, indices), result)
    t.linalg_indices = outer


@translates("linalg.generic")
def _generic(t: Translator, op: Operation, *operands: Item) -> None:
    if not op.segments(operands)[1]:
        raise t.error("it has no output", "Give it one, or write loops.")
    _product_or_loops(t, op, op["indexing_maps"], operands)


@translates("linalg.fill", "linalg.copy")
def _elementwise(t: Translator, op: Operation, source: Item, destination: Memref) -> None:
    whole = _identity(len(destination.shape))
    is_spread = not isinstance(source, Memref) or not source.shape
    maps = AffineMap(whole.inputs, ()) if is_spread else whole, whole
    _loops(t, op, maps, (source, destination), _counts(t, maps, (source, destination)))


@translates("linalg.index")
def _index(t: Translator, op: Operation) -> Index:
    return t.linalg_indices[int(op["dim"])]


@translates("linalg.matmul")
def _matmul(t: Translator, op: Operation, *operands: Memref) -> None:
    usual = [AffineMap(3, tuple(("input", loop) for loop in each)) for each in _PRODUCT_AXES]
    _product_or_loops(t, op, op.attributes.get("indexing_maps", usual), operands)


def _multiplies(op: Operation) -> bool:
    """Whether its body adds the product of two inputs to one output."""
    *steps, end = op.body.operations
    if [each.name for each in steps] != ["arith.mulf", "arith.addf"] or len(end.operands) != 1:
        return False
    (*factors, total), (product, added) = op.body.arguments, steps
    is_sum = set(added.operands) == {total, *product.results} and end.operands == added.results
    return is_sum and len(factors) == 2 and set(product.operands) == set(factors)


def _product_or_loops(
    t: Translator, op: Operation, maps: Sequence[AffineMap], operands: Sequence[Any]
) -> None:
    counts, (*factors, c) = _counts(t, maps, operands), operands
    is_tuned = (
        not t.kernel
        and _multiplies(op)
        and len(counts) == 3
        and all(
            len(x.positions) == 2 and set(x.positions) == set(axes)
            for x, axes in zip(maps, _PRODUCT_AXES, strict=True)
        )
        and views.has_matmul(t.unit.target, c.dtype)
        and not any(c.root.may_alias(each.root) for each in factors)
    )
    if not is_tuned:
        _loops(t, op, maps, operands, counts)
    elif 0 not in counts:
        matrices = [
            Buffer(
                each.pointer,
                tuple(counts[loop] for loop in axes),
                tuple(each.strides[map_.positions.index(loop)] for loop in axes),
                each.position((0, 0)),
            )
            for each, map_, axes in zip(operands, maps, _PRODUCT_AXES, strict=True)
        ]
        t.write_to(c)
        with t.b.if_(ex.both(*(ex.less(0, each) for each in counts))):
            _launch_product(t, matrices)


def _launch_product(t: Translator, matrices: Sequence[Buffer]) -> None:
    unit, b = t.unit, t.b
    threads = b.symbol(ex.load(CONTEXT, Context.THREADS), "threads", 1)
    kernel, operands = views.add_product(b, Machine(unit.target, unit.math, threads), *matrices)
    unit.helpers.update({callee.name: callee for callee in kernel.callees})
    if kernel.function.workgroup:
        launch(unit, b, kernel.function, kernel.tasks, operands)
        return
    with per_thread_scratch(t, kernel.scratch_bytes) as scratch:
        arguments: list[ir.Expr] = [scratch, ex.as_expr(kernel.scratch_bytes), *operands]
        launch(unit, b, kernel.function, kernel.tasks, arguments)
