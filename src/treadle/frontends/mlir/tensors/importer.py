"""Runs through a function on tensors, and adds each operation to the current graph."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

from treadle.errors import InputError, ModelError
from treadle.frontends.mlir import syntax
from treadle.frontends.mlir.syntax import Block, Operation, TensorType
from treadle.frozen import frozen
from treadle.graph import ops
from treadle.graph.builder import building, sourced
from treadle.graph.nodes import Model, Value
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape, Symbol


@frozen
class Loop:
    """The position along one of the loops around a body."""

    axis: int


#: An integer that follows from sizes alone is an index. Inside a body, a scalar is a tensor with
#: an axis for each loop, which has size 1 if the scalar does not change along it.
Item: TypeAlias = "Value | Index | Loop"
Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}


def imports(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


class _Located(ModelError):
    """It already points into the file."""


class Scope:
    """The values of one block, and of those around it."""

    def __init__(
        self, outer: Scope | None = None, loops: Sequence[Item] = (), counts: Shape = ()
    ) -> None:
        self.values: ChainMap[syntax.Value, Item] = (
            outer.values.new_child() if outer else ChainMap()
        )
        #: Of the body that this is, if it is one: what `linalg.index` gives, and the extents.
        self.loops, self.counts = loops, counts
        #: For a condition that says that a size is 1, the size.
        self.is_one: dict[Value, Index] = outer.is_one if outer else {}
        #: In a branch within a body, the elements that take it. The others can fail no check.
        self.taken: Value | None = outer.taken if outer else None

    def run(self, block: Block, arguments: Sequence[Item]) -> list[Item]:
        """Gives the operands of its terminator."""
        self.values.update(zip(block.arguments, arguments, strict=True))
        for each in block.operations[:-1]:
            self.add(each)
        return [self.values[each] for each in block.operations[-1].operands]

    def add(self, op: Operation) -> None:
        with _at(op):
            results = RULES[op.name](self, op, *(self.values[each] for each in op.operands))
            results = [] if results is None else results if isinstance(results, list) else [results]
            self.values.update(zip(op.results, map(_as_typed, op.results, results), strict=True))

    def tensor(self, item: Item, dtype: DType = DType.i64) -> Value:
        if isinstance(item, Loop):
            return ops.cast(ops.iota(self.counts[item.axis], item.axis, len(self.counts)), dtype)
        return item if isinstance(item, Value) else ops.scalar(item, dtype)

    def tensors(self, items: Sequence[Item], values: Sequence[syntax.Value]) -> list[Value]:
        return [self.tensor(x, dtype_of(value)) for x, value in zip(items, values, strict=True)]

    def where_taken(self, x: Value, otherwise: int) -> Value:
        return ops.where(self.taken, x, ops.scalar(otherwise, x.dtype)) if self.taken else x

    def size(self, item: Item) -> Index:
        if isinstance(item, Loop) or (isinstance(item, Value) and item.shape):
            raise ModelError("a size or an offset changes from one element to the next")
        return ops.read_size(ops.cast(item, DType.i64), "size") if isinstance(item, Value) else item


def dtype_of(value: syntax.Value) -> DType:
    return value.type.dtype if isinstance(value.type, TensorType) else value.dtype


def sizes_of(value: syntax.Value) -> tuple[int | None, ...]:
    return value.type.shape if isinstance(value.type, TensorType) else ()


def _as_typed(value: syntax.Value, item: Item) -> Item:
    """With each size that its type fixes."""
    if not isinstance(value.type, TensorType):
        return item
    assert isinstance(item, Value)
    pairs = zip(value.type.shape, item.shape, strict=True)
    return ops.with_shape(item, tuple(x if n is None else n for n, x in pairs), f"%{value.name}")


@contextmanager
def _at(op: Operation) -> Iterator[None]:
    is_in_body = op.parent is not None and op.parent.name == "linalg.generic"
    try:
        with sourced(str((op.parent if op.parent and is_in_body else op).location)):
            yield
    except _Located:
        raise
    except ModelError as error:
        cause, _, remedy = str(error).partition("\n")
        remedy = remedy.strip() or "Check the operation's operands."
        raise _Located(str(op.location.error(cause, remedy))) from None


def body_of(function: Operation) -> Block:
    if len(function.regions[0]) != 1:
        cause = f"@{function['sym_name']} has no body, or several blocks"
        raise ModelError(cause, "Define it in this file, with scf for its control flow.")
    return function.body


def import_model(module: Operation, input_shapes: Mapping[str, Sequence[int]]) -> Model:
    function = module.model
    assert function
    with building() as builder, _at(function):
        block, scope = body_of(function), Scope()
        names = tuple(each.name for each in block.arguments)
        if strangers := input_shapes.keys() - names:
            known = ", ".join(names)
            raise InputError(f"the model has no input {min(strangers)!r}. It has {known}.")
        inputs = [_input(each, input_shapes.get(each.name)) for each in block.arguments]
        outputs = scope.tensors(scope.run(block, inputs), block.operations[-1].operands)
        graph = builder.finish(inputs, outputs)
    counts = Counter(each.name for each in block.operations[:-1])
    results = tuple(f"result{n}" for n in range(len(outputs)))
    return Model(graph, names, results, tuple(counts.most_common()))


def _input(argument: syntax.Value, fixed: Sequence[int] | None) -> Value:
    name, sizes = argument.name, sizes_of(argument)
    if not isinstance(argument.type, TensorType | DType) and argument.type != "index":
        raise ModelError(f"%{name} is no tensor or number", "Use memrefs or tensors, not both.")
    if fixed is None:
        shape = [Symbol(f"{name}[{axis}]") if n is None else n for axis, n in enumerate(sizes)]
        return Value(dtype_of(argument), tuple(shape))
    if len(fixed) != len(sizes) or any(
        n not in (None, x) for n, x in zip(sizes, fixed, strict=True)
    ):
        declared = ", ".join("?" if n is None else str(n) for n in sizes)
        raise InputError(f"input {name!r} has the shape [{declared}], which {list(fixed)} is not.")
    return Value(dtype_of(argument), tuple(fixed))
