"""Calls, branches and loops in a model."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.errors import ModelError
from treadle.frontends.mlir.syntax import Block, Operation
from treadle.frontends.mlir.tensors.importer import Item, Scope, body_of, imports
from treadle.graph import ops
from treadle.graph.nodes import Value
from treadle.ir import index as ix
from treadle.ir.dtypes import DType


@imports("func.call")
def _call(scope: Scope, op: Operation, *arguments: Item) -> list[Item]:
    return Scope(scope, scope.loops, scope.counts).run(body_of(op.lookup("callee")), arguments)


def _run(scope: Scope, op: Operation, block: Block, arguments: Sequence[Item]) -> list[Value]:
    if scope.counts:
        raise ModelError(f"{op.name} is in the body of a linalg operation", "Move it outside.")
    return scope.tensors(Scope(scope).run(block, arguments), block.operations[-1].operands)


def _for_elements(scope: Scope, op: Operation, block: Block, taken: Value) -> list[Value]:
    inner = Scope(scope, scope.loops, scope.counts)
    inner.taken = scope.where_taken(taken, 0)
    return scope.tensors(inner.run(block, []), op.results)


@imports("scf.if")
def _if(scope: Scope, op: Operation, condition: Item) -> list[Value]:
    then, otherwise = op.regions
    holds = scope.tensor(condition, DType.bool_)
    if scope.counts or not op.results:
        first = _for_elements(scope, op, then[0], holds)
        second = _for_elements(scope, op, otherwise[0], ops.invert(holds)) if otherwise else []
        return [ops.where(holds, *pair) for pair in zip(first, second, strict=True)]
    return list(
        ops.branch(
            holds,
            lambda: _run(scope, op, then[0], []),
            lambda: _run(scope, op, otherwise[0], []),
        )
    )


@imports("scf.while")
def _while(scope: Scope, op: Operation, *operands: Item) -> list[Value]:
    """The state is what `scf.condition` is given."""
    (before,), (after,) = op.regions

    def advance(state: Sequence[Value]) -> list[Value]:
        return _run(scope, op, before, _run(scope, op, after, state[1:]))

    return list(ops.loop(_run(scope, op, before, operands), advance)[1:])


@imports("scf.for")
def _for(scope: Scope, op: Operation, *operands: Item) -> list[Value]:
    start, stop, step = map(scope.size, operands[:3])
    ops.require(1, "le", step, "the loop's step is ", step, ", and must be positive")
    if "unsignedCmp" in op.attributes:
        ops.require(0, "le", ix.minimum(start, stop), "an unsigned limit of the loop is too large")
    trips = ix.ceildiv(ix.maximum(stop - start, 0), ix.maximum(step, 1))

    def advance(number: Value, state: Sequence[Value]) -> list[Value]:
        variable = ops.cast(ops.add(ops.mul(number, step), start), op.body.arguments[0].dtype)
        return _run(scope, op, op.body, [variable, *state])

    return list(ops.repeat(trips, scope.tensors(operands[3:], op.results), advance))
