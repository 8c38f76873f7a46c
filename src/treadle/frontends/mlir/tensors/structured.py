"""`linalg.generic`, and so every named operation, as the graph's operators.

A reduction is recognised by its maps and its body, and not by a name. One that is no product,
window or plain sum runs step by step in a loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.errors import ModelError
from treadle.frontends.mlir import syntax
from treadle.frontends.mlir.syntax import AffineMap, Operation
from treadle.frontends.mlir.tensors import contractions
from treadle.frontends.mlir.tensors.importer import Item, Loop, Scope, dtype_of, imports
from treadle.frontends.mlir.tensors.scalars import affine_value
from treadle.frontends.mlir.tensors.views import element
from treadle.graph import match, ops
from treadle.graph.nodes import Reducer, Value
from treadle.ir import index as ix
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape
from treadle.ir.operations import identity

REDUCERS: dict[str, Reducer] = {
    "arith.addf": "add",
    "arith.addi": "add",
    "arith.mulf": "mul",
    "arith.muli": "mul",
    "arith.maximumf": "max",
    "arith.maxsi": "max",
    "arith.minimumf": "min",
    "arith.minsi": "min",
}
_OF_BITS: dict[str, Reducer] = {"arith.ori": "max", "arith.andi": "min"}
#: These may not be given an element that the loops skip.
_MAY_FAIL = "tensor.extract", "func.call", "scf.if"


@imports("linalg.index")
def _index(scope: Scope, op: Operation) -> Item:
    return scope.loops[int(op["dim"])]


@imports("linalg.generic")
def _generic(scope: Scope, op: Operation, *operands: Item) -> list[Value]:
    return _Generic(scope, op, scope.tensors(operands, op.operands)).results()


class _Generic:
    def __init__(self, outer: Scope, op: Operation, operands: Sequence[Value]) -> None:
        self._outer, self._op, maps = outer, op, op["indexing_maps"]
        self._counts = _counts(maps, operands)
        self._given: dict[syntax.Value, tuple[Value, AffineMap]] = dict(
            zip(op.body.arguments, zip(operands, maps, strict=True), strict=True)
        )
        self._totals = op.segments(op.body.arguments)[1]
        *self._steps, end = op.body.operations
        self._checks = list(filter(_asserts, self._steps))
        self._yielded = end.operands
        self._makers = {value: each for each in self._steps for value in each.results}
        self._scope = Scope(outer, [Loop(n) for n in range(len(self._counts))], self._counts)
        kept = {frozenset(self._kept(each)) for each in self._totals}
        if len(kept) != 1:
            raise ModelError("its outputs do not share their loops", "Give each its own operation.")
        self._reduced = [n for n in range(len(self._counts)) if n not in next(iter(kept))]
        self._shape = tuple(1 if n in self._reduced else x for n, x in enumerate(self._counts))

    def results(self) -> list[Value]:
        pairs = list(zip(self._totals, self._yielded, strict=True))
        if all(self._counts[loop] == 1 for loop in self._reduced):
            found = [self._value(self._scope, each) for _, each in pairs]
        else:
            found = [self._in_one_step(*pair) for pair in pairs]
        for each in self._checks:
            if self._inputs_of(*_used_by(each)).isdisjoint(self._carried()):
                self._add(self._scope, [*self._needed(*_used_by(each)), each])
        if None in found:
            found = [x or y for x, y in zip(found, self._step_by_step(), strict=True)]
        return [self._as_output(*pair) for pair in zip(self._totals, found, strict=True)]

    def _carried(self) -> list[syntax.Value]:
        return self._totals if any(self._counts[loop] != 1 for loop in self._reduced) else []

    def _kept(self, total: syntax.Value) -> list[int]:
        x, map_ = self._given[total]
        axes = zip(map_.positions, map_.results, x.shape, strict=True)
        loops = [loop for loop, result, size in axes if not (result == 0 and size == 1)]
        if None in loops or len(set(loops)) < len(loops):
            raise ModelError("an output's map is not a list of loops", "Use tensor.insert_slice.")
        return [each for each in loops if each is not None]

    def _as_output(self, total: syntax.Value, found: Any) -> Value:
        kept, whole = self._kept(total), ops.broadcast_to(found, self._shape)
        ordered = ops.transpose(
            ops.squeeze(whole, self._reduced), [sorted(kept).index(n) for n in kept]
        )
        loops = self._given[total][1].positions
        return ops.reshape(ordered, [1 if n is None else self._counts[n] for n in loops])

    def _read(self, argument: syntax.Value) -> Value:
        scope, (x, map_) = self._scope, self._given[argument]
        return element(scope, x, [affine_value(scope, each, scope.loops) for each in map_.results])

    def _value(self, scope: Scope, value: syntax.Value) -> Any:
        """Only what it needs is added to the graph."""
        self._add(scope, self._needed(value))
        return scope.tensor(scope.values[value], dtype_of(value))

    def _add(self, scope: Scope, needed: Sequence[syntax.Value | Operation]) -> None:
        for each in needed:
            if isinstance(each, Operation):
                if not each.results or each.results[0] not in scope.values.maps[0]:
                    scope.add(each)
            elif each not in scope.values.maps[0]:
                scope.values[each] = self._read(each)

    def _needed(self, *values: syntax.Value) -> list[syntax.Value | Operation]:
        """The arguments, and then the steps in order."""
        wanted, steps = set(values), list[Operation]()
        for each in reversed(self._steps):
            if not wanted.isdisjoint(each.results):
                wanted.update(_used_by(each))
                steps.append(each)
        return [*(each for each in self._given if each in wanted), *reversed(steps)]

    def _inputs_of(self, *values: syntax.Value) -> set[syntax.Value | Operation]:
        """The arguments and the positions that they follow from, but for plain numbers."""
        return {
            each
            for each in self._needed(*values)
            if (
                any(inner.name == "linalg.index" for inner in each.walk())
                if isinstance(each, Operation)
                else self._given[each][0].shape or each in self._totals
            )
        }

    def _in_one_step(self, total: syntax.Value, yielded: syntax.Value) -> Value | None:
        step, dtype = self._makers.get(yielded), dtype_of(total)
        reducer = step and (_OF_BITS if dtype is DType.bool_ else REDUCERS).get(step.name)
        terms = [each for each in step.operands if each is not total] if step else []
        asserts = [x for each in self._checks for x in _used_by(each)]
        is_plain = len(terms) == 1 and self._inputs_of(*terms, *asserts).isdisjoint(self._totals)
        if not (reducer and is_plain):
            return None
        found, initial = self._reduction(reducer, terms[0], total), self._given[total][0]
        if match.uniform(initial) == identity(reducer, dtype):
            return found
        return ops.elementwise(reducer, self._read(total), found)

    def _reduction(self, reducer: Reducer, term: syntax.Value, total: syntax.Value) -> Value:
        product = self._makers.get(term)
        is_product = reducer == "add" and product and product.name in ("arith.mulf", "arith.muli")
        factors = product.operands if product and is_product else [term]
        windowed = [self._whole(each) for each in factors]
        if None not in windowed:
            operands: Any = windowed
            if found := contractions.windowed(reducer, operands, self._counts, self._kept(total)):
                return found
        if is_product:
            left, right = (self._value(self._scope, each) for each in factors)
            if found := contractions.product(left, right, self._counts, self._reduced):
                return found
        terms = ops.broadcast_to(self._value(self._scope, term), self._counts)
        return ops.reduce(terms, reducer, self._reduced)

    def _whole(self, factor: syntax.Value) -> tuple[Value, AffineMap] | None:
        """A function of one operand's element, applied to all of that operand, and its map."""
        inputs = list(self._inputs_of(factor))
        if len(inputs) != 1 or isinstance(argument := inputs[0], Operation):
            return None
        if any(isinstance(x, Operation) and x.name in _MAY_FAIL for x in self._needed(factor)):
            return None
        scope, (x, map_) = Scope(self._outer), self._given[argument]
        scope.values[argument] = x
        return ops.broadcast_to(self._value(scope, factor), x.shape), map_

    def _step_by_step(self) -> Sequence[Value]:
        counts, reduced = self._counts, self._reduced
        sizes = [counts[loop] for loop in reduced]
        used = [x for x in self._given if x not in self._totals and self._is_used(x)]
        inputs = {each: self._read(each) for each in used}

        def advance(number: Value, state: Sequence[Value]) -> list[Value]:
            loops, at = (
                list(self._scope.loops),
                ops.define_size(number, "step", 0, ix.product(sizes) - 1),
            )
            for loop, position in zip(reduced, ix.unravel(at, sizes), strict=True):
                loops[loop] = position
            body = Scope(self._outer, loops, self._shape)
            given: dict[syntax.Value, Item] = dict(zip(self._totals, state, strict=True))
            for argument, x in inputs.items():
                for loop in (n for n in reduced if x.shape and x.shape[n] != 1):
                    x = ops.slice_axis(x, loop, body.size(loops[loop]), 1)
                given[argument] = x
            found = body.run(self._op.body, [given.get(each, 0) for each in self._given])
            return [ops.broadcast_to(x, self._shape) for x in body.tensors(found, self._totals)]

        initial = [ops.broadcast_to(self._read(each), self._shape) for each in self._totals]
        return ops.repeat(ix.product(sizes), initial, advance)

    def _is_used(self, value: syntax.Value) -> bool:
        return value in _used_by(self._op)


def _used_by(op: Operation) -> list[syntax.Value]:
    return [x for each in op.walk() for x in each.operands]


def _asserts(op: Operation) -> bool:
    return any(
        each.name == "cf.assert" or (each.name == "func.call" and _asserts(each.lookup("callee")))
        for each in op.walk()
    )


def _counts(maps: Sequence[AffineMap], operands: Sequence[Value]) -> Shape:
    """The extent of each loop, once the operands are known to agree on it."""
    sizes: dict[int, list[Index]] = {}
    for map_, x in zip(maps, operands, strict=True):
        for loop, size in zip(map_.positions, x.shape, strict=True):
            if loop is not None:
                first = sizes.setdefault(loop, [size])[0]
                ops.require(size, "eq", first, f"loop {loop} has the sizes ", first, " and ", size)
                sizes[loop].append(size)
    return tuple(ops.plainest(*sizes[loop]) for loop in range(maps[0].inputs))
