"""Turns code that is written for one element into code for a vector of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import reduce

from treadle.errors import ScheduleError
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Symbol
from treadle.ir.nodes import Expr, Stmt, Type, Var
from treadle.ir.operations import identity

#: A tile of up to this many vectors is straight-line code.
MOST_UNROLLED_VECTORS = 16


class Lanes:
    """The vector of `count` consecutive positions from `first` on, of which `active` exist."""

    def __init__(self, b: Builder, count: int, first: Index = 0, active: Index | None = None):
        self.b, self.count, self.first = b, count, first
        self.active = count if active is None else active
        self._last = self.active - 1
        self.mask = None if active is None else ir.ActiveLanes(Type(DType.bool_, count), active)

    def run(self, body: Callable[..., object], *vectors: Expr) -> None:
        """Builds `body(position, *elements)` once, for all lanes. Each has its own element."""
        self._build(body, vectors)

    def map(self, body: Callable[..., Expr], *vectors: Expr) -> Expr:
        """Like `run`, and gives the vector of the body's results."""
        widener, result = self._build(body, vectors)
        assert isinstance(result, Expr)
        return self.b.let(ex.splat(widener.expression(result, self.mask), self.count))

    def accumulate(self, total: Var, operation: str, vector: Expr) -> None:
        """Combines the active lanes of `vector` into those of `total`."""
        term = ex.select(self.mask, vector, identity(operation, total.type.dtype))
        self.b.assign(total, ex.apply(operation, total, term))

    def _build(
        self, body: Callable[..., object], vectors: Iterable[Expr]
    ) -> tuple[_Widener, object]:
        lane = Symbol("lane", 0, self._last if isinstance(self._last, int) else self.count - 1)
        elements = {Var(Type(each.type.dtype), "element"): self.b.let(each) for each in vectors}
        with self.b.capture() as statements:
            result = body(self.first + lane, *elements)
        widener = _Widener(lane, self.count, dict(elements.items()), self.b.source)
        self.b.add(*widener.block(statements, self.mask))
        return widener, result


def vector_loop(b: Builder, extent: Index, count: int, body: Callable[[Lanes], object]) -> None:
    """Builds `body` for the whole vectors of `range(extent)`, and again for a masked tail."""
    whole, rest = extent // count, extent % count
    if whole != 0:
        with b.loop("vector", whole) as vector:
            body(Lanes(b, count, vector * count))
    if rest != 0:
        with b.if_(ex.less(0, rest)):
            body(Lanes(b, count, whole * count, rest))


def vector_for(b: Builder, extent: Index, count: int, body: Callable[[Index], object]) -> None:
    """Runs `body` at each position of `range(extent)`, in vectors."""
    vector_loop(b, extent, count, lambda lanes: lanes.run(body))


def vector_tile(b: Builder, extent: Index, count: int, body: Callable[[Index], object]) -> None:
    """Like `vector_for`, but a short fixed extent needs no loop, and its last vector no mask."""
    if not isinstance(extent, int) or extent > count * MOST_UNROLLED_VECTORS:
        vector_for(b, extent, count, body)
        return
    for first in range(0, extent, count):
        if first == extent - 1:
            body(first)
        else:
            Lanes(b, min(count, extent - first), first).run(body)


def vector_reduce(
    b: Builder, extent: Index, count: int, total: Var, operation: str, term: Callable[[Index], Expr]
) -> None:
    """Combines the term at each position of `range(extent)` into some lane of `total`."""
    vector_loop(b, extent, count, lambda lanes: lanes.accumulate(total, operation, lanes.map(term)))


def accumulator(b: Builder, operation: str, dtype: DType, count: int = 1) -> Var:
    return b.variable(ir.Const(Type(dtype, count), identity(operation, dtype)), "total")


class _Widener:
    """Rewrites what depends on the lane as vectors, and leaves the rest scalar."""

    def __init__(
        self, lane: Symbol, count: int, wide: dict[Var | Symbol, Expr], source: str
    ) -> None:
        self.lane, self.count, self.wide, self._source = lane, count, wide, source
        #: Inside a branch that only some lanes take, and perhaps none.
        self._has_diverged = False
        self._done: dict[Expr, Expr] = {}

    def block(self, statements: Iterable[Stmt], mask: Expr | None) -> ir.Block:
        widened: list[Stmt] = []
        for statement in statements:
            self._done.clear()
            if isinstance(statement, ir.If):
                widened += self._branch(statement, mask)
            else:
                widened.append(self._statement(statement, mask))
        self._done.clear()
        return tuple(widened)

    def _branch(self, branch: ir.If, mask: Expr | None) -> ir.Block:
        condition = self.expression(branch.condition, mask)
        if condition.type.lanes == 1:
            then, otherwise = self.block(branch.then, mask), self.block(branch.otherwise, mask)
            return (ir.If(condition, then, otherwise, source=branch.source),)
        taken = Var(condition.type, "taken")
        outer, self._has_diverged = self._has_diverged, True
        then = self.block(branch.then, ex.both(taken, mask))
        otherwise = self.block(branch.otherwise, ex.both(ex.apply("not", taken), mask))
        self._has_diverged = outer
        return ir.Let(taken, condition, source=branch.source), *then, *otherwise

    def _statement(self, statement: Stmt, mask: Expr | None) -> Stmt:
        match statement:
            case ir.Let(variable, value):
                value = self.expression(value, mask)
                mutable = isinstance(variable, Var) and variable.mutable
                if mutable or value.type.lanes > 1:
                    value = ex.splat(value, self.count)
                    self.wide[variable] = wide = Var(value.type, variable.name, mutable)
                    variable = wide
                return ir.Let(variable, value, source=statement.source)
            case ir.Assign(variable, value) if isinstance(target := self.wide.get(variable), Var):
                value = ex.splat(self.expression(value, mask), self.count)
                value = ex.select(mask if self._has_diverged else None, value, target)
                return ir.Assign(target, value, source=statement.source)
            case ir.Store(_, offset, value, guard) if not isinstance(offset, Expr):
                value = ex.splat(self.expression(value, mask), self.count)
                guard = ex.both(guard and self.expression(guard, mask), mask)
                return replace(statement, offset=self._offset(offset), value=value, mask=guard)
            case ir.For(_, start, stop, body) if not (self._varies(start) or self._varies(stop)):
                return replace(statement, body=self.block(body, mask))
        raise _unsuitable(
            f"a {type(statement).__name__} statement", statement.source or self._source
        )

    def expression(self, expression: Expr, mask: Expr | None) -> Expr:
        if expression not in self._done:
            self._done[expression] = self._expression(expression, mask)
        return self._done[expression]

    def _expression(self, expression: Expr, mask: Expr | None) -> Expr:
        match expression:
            case ir.Const():
                return expression
            case Var():
                return self.wide.get(expression, expression)
            case ir.FromIndex(_, index):
                return self._index(index)
            case ir.Apply(_, operation, operands):
                return ex.apply(operation, *[self.expression(each, mask) for each in operands])
            case ir.Convert(to, value):
                return ex.convert(self.expression(value, mask), to.dtype)
            case ir.Reinterpret(to, value) if not to.scope:
                value = self.expression(value, mask)
                return ex.reinterpret(value, Type(to.dtype, value.type.lanes))
            case ir.Load(element, pointer, offset, guard) if not isinstance(offset, Expr):
                own = guard and self.expression(guard, mask)
                is_uniform = not self._varies(offset) and (own is None or own.type.lanes == 1)
                if is_uniform and not self._has_diverged:
                    return ir.Load(element, pointer, offset, own)
                vector = Type(element.dtype, self.count)
                return ir.Load(vector, pointer, self._offset(offset), ex.both(own, mask))
        raise _unsuitable(f"a {type(expression).__name__} expression", self._source)

    def _varies(self, index: Index) -> bool:
        return any(each is self.lane or each in self.wide for each in ix.symbols_of(index))

    def _stride(self, index: Index) -> Index | None:
        gathered = any(symbol in self.wide for symbol in ix.symbols_of(index))
        return None if gathered else ix.stride_of(index, self.lane)

    def _offset(self, index: Index) -> Index | Expr:
        if self._stride(index) == 1:
            return index - self.lane
        return ex.splat(self._index(index), self.count)

    def _index(self, index: Index) -> Expr:
        stride = self._stride(index)
        if stride == 0:
            return ex.as_expr(index)
        if stride is not None:
            return ir.FromIndex(Type(DType.i64, self.count), index - stride * self.lane, stride)
        if isinstance(index, Symbol):
            return self.wide[index]
        if isinstance(index, ix.Derived):
            return ex.apply(index.kind, self._index(index.left), self._index(index.right))
        terms = [
            reduce(ex.mul, map(self._index, atoms), ex.as_expr(factor))
            for atoms, factor in ix.terms_of(index)
        ]
        return reduce(ex.add, terms)


def _unsuitable(what: str, source: str) -> ScheduleError:
    cause = f"Its body has {what}, which the lanes of a vector cannot run together."
    remedy = "Vectorize a loop inside it, or none."
    return ScheduleError(f"cannot vectorize a loop ({source})", cause, remedy)
