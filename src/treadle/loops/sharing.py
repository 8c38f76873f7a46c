"""Makes one kernel of several that differ only in numbers, which then become its arguments.

Only the numbers that do differ are replaced, so a kernel that has no like stays as it is. Some cost
time when they are not known, and kernels that differ in one of those stay apart: the distance
between two vectors, whatever is given to each lane, and in a loop the divisor of a large number.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from functools import cache
from operator import floordiv
from typing import Any, NamedTuple, TypeAlias

from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import intervals, traverse
from treadle.ir import nodes as ir
from treadle.ir.index import Atom, Derived, Index, Symbol
from treadle.ir.intervals import INT64, Range
from treadle.ir.nodes import Expr, Function, Stmt, Var

#: What may differ: a number that is not negative, or the name of a function.
_Given: TypeAlias = int | str

#: For numbers of so many bits, a product by a reciprocal of twice as many gives the exact quotient.
_SMALL_BITS = 20
_SMALL: Range = 0, (1 << _SMALL_BITS) - 1
_ONE = 1 << 2 * _SMALL_BITS
_OPERATIONS: dict[str, Callable[[Index, Index], Index]] = {
    "floordiv": floordiv,
    "min": ix.minimum,
    "max": ix.maximum,
}


_UNBOUNDED = {INT64: (None, None), (0, ix.MOST_SIZE): (0, None)}


class Shared(NamedTuple):
    """The code that stands for a kernel, and the arguments that follow the kernel's own."""

    function: Function
    arguments: tuple[Expr, ...]


def find_shared(kernels: Sequence[Function], callees: Collection[str]) -> dict[str, Shared]:
    """By the name of each kernel that has a like. They may call different ones of `callees`."""
    alike: dict[Hashable, list[tuple[Function, _Survey]]] = {}
    for kernel in kernels if len(kernels) > 1 else ():
        survey = _Survey(callees)
        alike.setdefault(survey.function(kernel), []).append((kernel, survey))
    shared = {}
    for members in (each for each in alike.values() if len(each) > 1):
        general = _Generalizer(callees, [survey for _, survey in members])
        function = general.function(members[0][0])
        for n, (kernel, _) in enumerate(members):
            arguments = tuple(_as_expr(given[n]) for given in general.parameters)
            shared[kernel.name] = Shared(function, arguments)
    return shared


def with_shared(functions: Sequence[Function], shared: Mapping[str, Shared]) -> list[Function]:
    """A program's functions, whose launches are of the shared code."""

    def relaunch(statement: Stmt) -> Stmt:
        if isinstance(statement, ir.Launch) and (found := shared.get(statement.kernel)):
            arguments = *statement.arguments, *found.arguments
            return replace(statement, kernel=found.function.name, arguments=arguments)
        return statement

    def changed(function: Function) -> Function:
        if function.name in shared:
            return shared[function.name].function
        if function.is_kernel or not shared.keys() & map(traverse.callee, _all(function)):
            return function
        return replace(function, body=traverse.map_statements(function.body, relaunch))

    return list(dict.fromkeys(map(changed, functions)))


def _all(function: Function) -> Iterator[Stmt]:
    return traverse.statements(function.body)


def _as_expr(given: _Given | Symbol) -> Expr:
    return ir.FunctionAddress(ir.I64, given) if isinstance(given, str) else ex.as_expr(given)


@cache
def _fields_of(kind: Any) -> list[tuple[str, bool]]:
    """Each with whether it may be an index."""
    return [(x.name, "Index" in str(x.type)) for x in fields(kind) if x.name != "source"]


class _Fold(ABC):
    """Visits a kernel's numbers, in an order that is the same for kernels that are alike."""

    def __init__(self, callees: Collection[str]) -> None:
        self._callees, self._loops = callees, 0
        #: The variables, symbols and expressions that have been met, and what they became.
        self._seen: dict[object, Any] = {}
        self._accessed: set[Expr] = set()

    @abstractmethod
    def _given(self, given: _Given) -> Any: ...
    @abstractmethod
    def _variable(self, variable: Var | Symbol) -> Any: ...
    @abstractmethod
    def _operation(self, kind: str, left: Any, right: Any) -> Any: ...
    @abstractmethod
    def _small_quotient(self, dividend: Any, divisor: int) -> Any: ...
    @abstractmethod
    def _sum(self, terms: list[tuple[Any, ...]]) -> Any: ...
    @abstractmethod
    def _node(self, node: Expr | Stmt, parts: dict[str, Any]) -> Any: ...
    @abstractmethod
    def _scalar(self, given: Any) -> Any: ...

    def _again(self, node: Expr) -> Any:
        return self._seen[node]

    def _any(self, part: Any) -> Any:
        if isinstance(part, tuple):
            return tuple([self._any(each) for each in part])
        if isinstance(part, Var | Symbol):
            if part not in self._seen:
                self._seen[part] = self._variable(part)
            return self._seen[part]
        if isinstance(part, Expr):
            if part in self._seen:
                return self._again(part)
            self._seen[part] = result = self._expression(part)
            return result
        return self._compound(part) if isinstance(part, Stmt) else part

    def _expression(self, node: Expr) -> Any:
        if isinstance(node, ir.Const) and node.type == ir.I64 and 0 <= node.value < 1 << 62:
            return self._scalar(self._given(int(node.value)))
        if isinstance(node, ir.FunctionAddress) and node.name in self._callees:
            return self._scalar(self._given(node.name))
        return self._compound(node)

    def _compound(self, node: Expr | Stmt) -> Any:
        value = node.value if isinstance(node, ir.Store) else node
        is_vector = isinstance(value, Expr) and value.type.lanes > 1
        kind: Any = type(node)
        parts = {}
        for name, may_be_index in _fields_of(kind):
            part = getattr(node, name)
            if may_be_index and not isinstance(part, Expr | tuple):
                is_free = not is_vector or name == "offset"
                parts[name] = self._index(part, is_free, is_vector and self._is_revisit(node))
            elif name == "callee" and part in self._callees:
                parts[name] = self._given(part)
            else:
                self._loops += name == "body"
                parts[name] = self._any(part)
                self._loops -= name == "body"
        return self._node(node, parts)

    def _is_revisit(self, node: Expr | Stmt) -> bool:
        """Whether a vector access follows another by its pointer, and may share its register."""
        if not isinstance(node, ir.Load | ir.Store):
            return False
        is_new = node.pointer not in self._accessed
        self._accessed.add(node.pointer)
        return not is_new

    def _index(self, index: Index, is_free: bool, has_displacement: bool = False) -> Any:
        terms = []
        for atoms, factor in ix.terms_of(index):
            factors = [self._atom(atom, is_free) for atom in atoms]
            if is_free and (atoms or not has_displacement) and abs(factor) < 1 << 62:
                terms.append((-1 if factor < 0 else 1, self._given(abs(factor)), *factors))
            else:
                terms.append((factor, *factors))
        return self._sum(terms)

    def _atom(self, atom: Atom, is_free: bool) -> Any:
        if not isinstance(atom, Derived):
            return self._any(atom)
        left, right = self._index(atom.left, is_free), atom.right
        if atom.kind == "floordiv" and is_free and isinstance(right, int) and _is_small(atom):
            return self._small_quotient(left, right)
        is_costly = atom.kind == "floordiv" and self._loops > 0
        return self._operation(atom.kind, left, self._index(right, is_free and not is_costly))


def _is_small(quotient: Derived) -> bool:
    return all(intervals.holds(_SMALL, ix.range_of(x)) for x in (quotient.left, quotient.right))


class _Survey(_Fold):
    """Gives what is left of a kernel without its free numbers, and lists those."""

    def __init__(self, callees: Collection[str]) -> None:
        super().__init__(callees)
        self.given: list[_Given] = []
        #: Of each symbol.
        self.ranges: list[Range] = []
        self._numbers: dict[Expr, int] = {}

    def function(self, kernel: Function) -> Hashable:
        rest = (getattr(kernel, each.name) for each in fields(kernel) if each.name != "name")
        return tuple(map(self._any, rest))

    def _given(self, given: _Given) -> Hashable:
        self.given.append(given)
        return "function" if isinstance(given, str) else "number"

    def _variable(self, variable: Var | Symbol) -> Hashable:
        if isinstance(variable, Var):
            return Var, len(self._seen), variable.type, variable.mutable
        self.ranges.append(variable.range)
        return Symbol, len(self._seen)

    def _operation(self, kind: str, left: Hashable, right: Hashable) -> Hashable:
        return kind, left, right

    def _small_quotient(self, dividend: Hashable, divisor: int) -> Hashable:
        return "small quotient", dividend, self._given(divisor)

    def _sum(self, terms: list[tuple[Any, ...]]) -> Hashable:
        return tuple(terms)

    def _node(self, node: Expr | Stmt, parts: dict[str, Any]) -> Hashable:
        if isinstance(node, ir.Const):  # 0.0 equals -0.0, and a NaN nothing
            return node.type, repr(node.value)
        return type(node).__name__, *parts.values()

    def _scalar(self, given: Hashable) -> Hashable:
        return given

    def _expression(self, node: Expr) -> Hashable:
        self._numbers[node] = len(self._numbers)
        return super()._expression(node)  # type: ignore[no-any-return]

    def _again(self, node: Expr) -> Hashable:
        return Expr, self._numbers[node]


class _Generalizer(_Fold):
    """Builds the first of some kernels again. Each symbol's bounds then cover them all."""

    def __init__(self, callees: Collection[str], surveys: Sequence[_Survey]) -> None:
        super().__init__(callees)
        self._columns = zip(*[each.given for each in surveys], strict=True)
        self._ranges = zip(*[each.ranges for each in surveys], strict=True)
        #: By what each kernel gives for it.
        self.parameters: dict[tuple[Any, ...], Symbol] = {}

    def function(self, kernel: Function) -> Function:
        own, body = self._any(kernel.parameters), self._any(kernel.body)
        return replace(kernel, parameters=(*own, *self.parameters.values()), body=body)

    def _given(self, given: _Given) -> _Given | Symbol:
        column = next(self._columns)
        return given if len(set(column)) == 1 else self._parameter(column)

    def _small_quotient(self, dividend: Index, divisor: int) -> Index:
        """As cheap as LLVM makes a division by a constant."""
        column = next(self._columns)
        if len(set(column)) == 1:
            return dividend // divisor
        return dividend * self._parameter(tuple(-(-_ONE // each) for each in column)) // _ONE

    def _parameter(self, column: tuple[Any, ...]) -> Symbol:
        if column not in self.parameters:
            is_size = isinstance(column[0], int)
            self.parameters[column] = (
                Symbol("size", min(column), max(column)) if is_size else Symbol("callee", None)
            )
        return self.parameters[column]

    def _variable(self, variable: Var | Symbol) -> Var | Symbol:
        if isinstance(variable, Var):
            return variable
        lows, highs = zip(*next(self._ranges), strict=True)
        low, high = min(lows), max(highs)
        return Symbol(variable.name, *_UNBOUNDED.get((low, high), (low, high)))

    def _operation(self, kind: str, left: Index, right: Index) -> Index:
        return _OPERATIONS[kind](left, right)

    def _sum(self, terms: list[tuple[Any, ...]]) -> Index:
        return ix.total(map(ix.product, terms))

    def _node(self, node: Expr | Stmt, parts: dict[str, Any]) -> Expr | Stmt:
        if isinstance(parts.get("callee"), Symbol):
            parts["callee"] = ex.as_expr(parts["callee"])
        return replace(node, **parts)

    def _scalar(self, given: _Given | Symbol) -> Expr:
        return _as_expr(given)
