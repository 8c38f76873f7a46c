"""The vector dialect's operations on values. Most only rearrange elements, at no cost."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from treadle.frontends.mlir.scalars import TRUE, combiner, signed
from treadle.frontends.mlir.syntax import Operation, VectorType, mixed
from treadle.frontends.mlir.translator import Item, Translator, Vector, element_of, translates
from treadle.ir import expr as ex
from treadle.ir.index import Index
from treadle.ir.nodes import Expr, Type


def shape_of(op: Operation) -> tuple[int, ...]:
    """Of its first result. A scalar has none."""
    type_ = op.results[0].type
    return type_.shape if isinstance(type_, VectorType) else ()


def _array(item: Item) -> Any:
    return item.elements if isinstance(item, Vector) else Vector.of([item], ()).elements


def _result(op: Operation, elements: Iterable[Any]) -> Any:
    vector = Vector.of(elements, shape_of(op))
    return vector if isinstance(op.results[0].type, VectorType) else vector.elements[()]


@translates("vector.broadcast")
def _broadcast(t: Translator, op: Operation, source: Item) -> Vector:
    return Vector(np.broadcast_to(_array(source), shape_of(op)))


@translates("vector.from_elements", "vector.shape_cast")
def _from_elements(t: Translator, op: Operation, *items: Item) -> Any:
    return _result(op, (each for item in items for each in _array(item).flat))


@translates("vector.to_elements")
def _to_elements(t: Translator, op: Operation, source: Vector) -> list[Item]:
    return list(source.elements.flat)


@translates("vector.step")
def _step(t: Translator, op: Operation) -> Any:
    return _result(op, itertools.count())


@translates("vector.transpose")
def _transpose(t: Translator, op: Operation, source: Vector) -> Vector:
    return Vector(source.elements.transpose(op["permutation"]))


@translates("vector.shuffle")
def _shuffle(t: Translator, op: Operation, first: Vector, second: Vector) -> Vector:
    both = np.concatenate([np.atleast_1d(each.elements) for each in (first, second)])
    return Vector(both[op["mask"]])


@translates("vector.interleave")
def _interleave(t: Translator, op: Operation, first: Vector, second: Vector) -> Any:
    return _result(op, np.stack([first.elements, second.elements], -1).flat)


@translates("vector.deinterleave")
def _deinterleave(t: Translator, op: Operation, source: Vector) -> list[Vector]:
    return [Vector(source.elements[..., first::2]) for first in (0, 1)]


@translates("vector.bitcast")
def _bitcast(t: Translator, op: Operation, source: Vector) -> Any:
    dtypes = [element_of(each).dtype for each in (*op.operands, *op.results)]
    if shape_of(op) != source.elements.shape or dtypes[0].size != dtypes[1].size:
        raise t.error("it changes the width of the elements", "Use shifts and truncations.")
    return _result(
        op, (ex.reinterpret(ex.as_expr(x), Type(dtypes[1])) for x in source.elements.flat)
    )


def _candidates(
    t: Translator, shape: Sequence[int], position: Sequence[Index]
) -> Iterable[tuple[tuple[Any, ...], Expr | None]]:
    """Each place that a position may be, with the condition that it is."""
    for index, size in zip(position, shape, strict=False):
        if isinstance(index, int) and not 0 <= index < size:
            raise t.error(f"the position {index} is outside the vector", f"Keep it below {size}.")
        t.require_below(index, size, "the position ", index, " is outside the vector. Keep it in.")
    options = [
        [x] if isinstance(x, int) else range(n) for x, n in zip(position, shape, strict=False)
    ]
    for place in itertools.product(*options):
        pairs = zip(position, place, strict=True)
        yield (*place, ...), ex.both(*(ex.apply("eq", x, n) for x, n in pairs if x != n))


def _chosen(condition: Expr | None, new: Any, old: Any) -> Any:
    pairs = zip(new.flat, old.flat, strict=True)
    lanes = (ex.select(condition, ex.as_expr(x), y) for x, y in pairs)
    return new if condition is None else Vector.of(lanes, old.shape).elements


@translates("vector.extract")
def _extract(t: Translator, op: Operation, source: Vector, *open_: Index) -> Any:
    (first, _), *others = _candidates(t, source.elements.shape, mixed(op["static_position"], open_))
    part = source.elements[first]
    for place, condition in others:
        part = _chosen(condition, source.elements[place], part)
    return _result(op, part.flat)


@translates("vector.insert")
def _insert(t: Translator, op: Operation, part: Item, whole: Vector, *open_: Index) -> Vector:
    elements = whole.elements.copy()
    for place, condition in _candidates(t, elements.shape, mixed(op["static_position"], open_)):
        elements[place] = _chosen(condition, _array(part), elements[place])
    return Vector(elements)


@translates("vector.extract_strided_slice")
def _extract_slice(t: Translator, op: Operation, source: Vector) -> Vector:
    pairs = zip(op["offsets"], op["sizes"], strict=True)
    return Vector(source.elements[tuple(slice(start, start + size) for start, size in pairs)])


@translates("vector.insert_strided_slice")
def _insert_slice(t: Translator, op: Operation, part: Vector, whole: Vector) -> Vector:
    elements, shape = whole.elements.copy(), part.elements.shape
    pairs = zip(op["offsets"], (1,) * (elements.ndim - len(shape)) + shape, strict=True)
    elements[tuple(slice(start, start + size) for start, size in pairs)] = part.elements
    return Vector(elements)


@translates("vector.create_mask", "vector.constant_mask")
def _mask(t: Translator, op: Operation, *given: Index) -> Any:
    limits = op.attributes.get("mask_dim_sizes") or [t.exact(each) for each in given]
    places = (at or (0,) for at in np.ndindex(shape_of(op)))
    return _result(op, (ex.both(*map(ex.less, at, limits)) or TRUE for at in places))


@translates("vector.fma")
def _fma(t: Translator, op: Operation, *operands: Vector) -> Any:
    return _result(op, map(ex.fma, *(each.elements.flat for each in operands)))


def _combined(t: Translator, kind: str, terms: Iterable[Any]) -> Expr:
    return reduce(lambda x, y: t.b.let(combiner(kind)(x, y)), map(ex.as_expr, terms))


@translates("vector.reduction")
def _reduction(t: Translator, op: Operation, source: Vector, *initial: Item) -> Expr:
    return _combined(t, op["kind"], [*initial, *source.elements.flat])


@translates("vector.multi_reduction")
def _multi_reduction(t: Translator, op: Operation, source: Vector, initial: Item) -> Any:
    axes, firsts = op["reduction_dims"], _array(initial).reshape(-1)
    rows = np.moveaxis(source.elements, axes, range(-len(axes), 0)).reshape(len(firsts), -1)
    pairs = zip(firsts, rows, strict=True)
    return _result(op, (_combined(t, op["kind"], [first, *row]) for first, row in pairs))


@translates("vector.scan")
def _scan(t: Translator, op: Operation, source: Vector, initial: Vector) -> list[Vector]:
    axis = op["reduction_dim"]
    terms = np.moveaxis(source.elements, axis, -1)
    if not op["inclusive"]:
        terms = np.concatenate([initial.elements[..., None], terms[..., :-1]], -1)
    totals = terms.copy()
    for at in np.ndindex(totals.shape):
        if at[-1]:
            totals[at] = _combined(t, op["kind"], [totals[*at[:-1], at[-1] - 1], terms[at]])
    return [Vector(np.moveaxis(totals, -1, axis)), Vector(totals[..., -1])]


@translates("vector.outerproduct")
def _outer_product(
    t: Translator, op: Operation, left: Vector, right: Item, *initial: Vector
) -> Any:
    pairs = itertools.product(left.elements.flat, _array(right).flat)
    products = [_combined(t, "mul", pair) for pair in pairs]
    for each in initial:
        terms = zip(products, each.elements.flat, strict=True)
        products = [_combined(t, op.attributes.get("kind", "add"), pair) for pair in terms]
    return _result(op, products)


@translates("vector.contract")
def _contract(t: Translator, op: Operation, left: Vector, right: Vector, initial: Item) -> Any:
    *maps, of_result = (each.positions for each in op["indexing_maps"])
    totals, factors = (
        _array(initial).copy(),
        list(zip((left.elements, right.elements), maps, strict=True)),
    )
    counts = {loop: n for x, loops in factors for loop, n in zip(loops, x.shape, strict=True)}
    dtype = ex.as_expr(totals.flat[0]).type.dtype
    for at in np.ndindex(*(counts[loop] for loop in sorted(counts))):
        pair = (ex.as_expr(x[tuple(at[n] for n in loops)]) for x, loops in factors)
        product = _combined(t, "mul", (ex.convert(signed(each), dtype) for each in pair))
        place = tuple(at[loop] for loop in of_result)
        totals[place] = _combined(t, op.attributes.get("kind", "add"), [totals[place], product])
    return _result(op, totals.flat)
