"""The vector dialect's operations on memory. An element that is masked off touches none."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from treadle.frontends.mlir.dialects.vector import shape_of
from treadle.frontends.mlir.memrefs import Memref
from treadle.frontends.mlir.syntax import Operation
from treadle.frontends.mlir.translator import Translator, Vector, translates
from treadle.ir import expr as ex
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Expr

#: For each element of a vector in turn: its indices, and whether it counts.
Places = Iterator[tuple[Shape, Expr | None]]


def _read(t: Translator, op: Operation, memref: Memref, places: Places, others: Any) -> Vector:
    lanes = []
    for (indices, counts), other in zip(places, others, strict=False):
        if counts is None:
            lanes.append(t.load(memref, indices))
            continue
        element = t.b.variable(ex.as_expr(other), "element")
        with t.b.if_(counts):
            t.b.assign(element, t.load(memref, indices))
        lanes.append(element)
    return Vector.of(lanes, shape_of(op))


def _write(t: Translator, memref: Memref, places: Places, vector: Vector) -> None:
    for (indices, counts), element in zip(places, vector.elements.flat, strict=True):
        with t.b.if_(counts):
            t.store(memref, indices, element)


def _block(start: Sequence[Index], shape: Sequence[int], mask: Vector | None = None) -> Places:
    """Along the memref's last axes."""
    for at in np.ndindex(*shape):
        steps = ((0,) * len(start) + at)[len(at) :]
        yield (
            tuple(x + n for x, n in zip(start, steps, strict=True)),
            mask.elements[at] if mask else None,
        )


@translates("vector.load")
def _load(t: Translator, op: Operation, memref: Memref, *start: Index) -> Vector:
    return _read(t, op, memref, _block(start, shape_of(op)), itertools.repeat(0))


@translates("vector.store")
def _store(t: Translator, op: Operation, vector: Vector, memref: Memref, *start: Index) -> None:
    _write(t, memref, _block(start, vector.elements.shape), vector)


def _compressed(t: Translator, start: Sequence[Index], mask: Vector) -> Places:
    last = start[-1]
    for counts in mask.elements.flat:
        yield (*start[:-1], last), counts
        last = t.index(ex.add(last, ex.convert(counts, DType.i64)))


def _scattered(t: Translator, start: Sequence[Index], offsets: Vector, mask: Vector) -> Places:
    for offset, counts in zip(offsets.elements.flat, mask.elements.flat, strict=True):
        yield (*start[:-1], start[-1] + t.index(offset)), counts


def _masked_places(t: Translator, op: Operation, operands: Sequence[Any]) -> Places:
    *start, mask = operands
    if op.name in ("vector.gather", "vector.scatter"):
        if len(start) > 2:
            raise t.error("it needs a memref with one axis", "Collapse the memref first.")
        return _scattered(t, start[:-1], start[-1], mask)
    if op.name in ("vector.expandload", "vector.compressstore"):
        return _compressed(t, start, mask)
    return _block(start, mask.elements.shape, mask)


@translates("vector.maskedload", "vector.gather", "vector.expandload")
def _masked_load(t: Translator, op: Operation, memref: Memref, *operands: Any) -> Vector:
    return _read(t, op, memref, _masked_places(t, op, operands[:-1]), operands[-1].elements.flat)


@translates("vector.maskedstore", "vector.scatter", "vector.compressstore")
def _masked_store(t: Translator, op: Operation, memref: Memref, *operands: Any) -> None:
    _write(t, memref, _masked_places(t, op, operands[:-1]), operands[-1])


def _transferred(
    op: Operation, memref: Memref, start: Shape, shape: Sequence[int], masks: Sequence[Vector]
) -> Places:
    """A mask has the memref's order of axes, without those that the vector lacks."""
    axes = op["permutation_map"].positions
    open_ = [
        x for x, known in zip(axes, op["in_bounds"], strict=True) if x is not None and not known
    ]
    for at in np.ndindex(*shape):
        steps = {axis: n for axis, n in zip(axes, at, strict=True) if axis is not None}
        indices = tuple(each + steps.get(axis, 0) for axis, each in enumerate(start))
        inside = [ex.less(indices[axis], memref.shape[axis]) for axis in open_]
        own = tuple(steps[axis] for axis in sorted(steps)) or (0,)
        yield indices, ex.both(*inside, *(each.elements[own] for each in masks))


@translates("vector.transfer_read")
def _transfer_read(t: Translator, op: Operation, *operands: Any, masks: Any = ()) -> Vector:
    (memref,), start, (padding,), own = op.segments(operands)
    places = _transferred(op, memref, tuple(map(t.exact, start)), shape_of(op), [*own, *masks])
    return _read(t, op, memref, places, itertools.repeat(padding))


@translates("vector.transfer_write")
def _transfer_write(t: Translator, op: Operation, *operands: Any, masks: Any = ()) -> None:
    (vector,), (memref,), start, own = op.segments(operands)
    first, shape = tuple(map(t.exact, start)), vector.elements.shape
    _write(t, memref, _transferred(op, memref, first, shape, [*own, *masks]), vector)


@translates("vector.mask")
def _mask(t: Translator, op: Operation, mask: Vector, *others: Vector) -> Vector | None:
    inner = op.body.operations[0]
    rules = {"vector.transfer_read": _transfer_read, "vector.transfer_write": _transfer_write}
    if others or inner.name not in rules:
        raise t.error("only a transfer can be masked", "Use arith.select, or lower-vector-mask.")
    return rules[inner.name](t, inner, *t.operands(inner), masks=[mask])
