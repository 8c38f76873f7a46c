"""PyTorch's symbolic numbers, which are SymPy expressions, as indices and scalars."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

from treadle.errors import ModelError
from treadle.graph import ops
from treadle.graph.nodes import Value
from treadle.graph.sizes import is_less
from treadle.ir import index as ix
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape, Symbol
from treadle.ir.sizes import bounded


def _floordiv(dividend: Index, divisor: Index) -> Index:
    """An index takes its divisor to be positive, and Python does not."""
    sign = 1 - 2 * is_less(divisor, 0)
    return bounded(dividend * sign) // bounded(divisor * sign)


def _mod(dividend: Index, divisor: Index) -> Index:
    return dividend - _floordiv(dividend, divisor) * divisor


#: By the name of the expression's class. Each is folded over the operands.
_WHOLE: dict[str, Callable[[Index, Index], Index]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": _floordiv,
    "CleanDiv": _floordiv,
    "Mod": _mod,
    "PythonMod": _mod,
    "Min": ix.minimum,
    "Max": ix.maximum,
}
_ROUNDINGS = {
    "TruncToInt": "trunc",
    "FloorToInt": "floor",
    "CeilToInt": "ceil",
    "RoundToInt": "round",
}
_REAL = {
    "Add": "add",
    "Mul": "mul",
    "FloatTrueDiv": "div",
    "IntTrueDiv": "div",
    "FloatPow": "pow",
    "Pow": "pow",
    "Min": "min",
    "Max": "max",
}
_RELATIONS = {
    "Equality": "eq",
    "Unequality": "ne",
    "LessThan": "le",
    "StrictLessThan": "lt",
    "GreaterThan": "le",
    "StrictGreaterThan": "lt",
}


def expression_of(number: Any) -> Any:
    """The expression of a `SymInt`, `SymFloat` or `SymBool`."""
    return number.node.expr


class Sizes:
    def __init__(self) -> None:
        self._known: dict[Any, Index] = {}
        self._unread: dict[Any, Value] = {}
        self._reals: dict[Any, Value] = {}
        self._offsets: set[Any] = set()

    def declare(self, sizes: Any) -> Shape:
        """An input's shape. Each symbolic size becomes a named dimension."""
        for size in sizes:
            if not isinstance(size, int) and not (expression := expression_of(size)).is_number:
                self._known.setdefault(expression, Symbol(str(expression)))
        return self.shape(sizes)

    def offer(self, number: Any, scalar: Value) -> None:
        """An input holds this number. It is read only if no shape gives the number too."""
        self._unread[expression_of(number)] = scalar

    def read(self, number: Any, scalar: Value) -> None:
        """`item()` takes this number from a tensor."""
        symbols = expression_of(number).free_symbols if hasattr(number, "node") else set()
        if len(symbols) == 1 and (expression_of(number).is_Symbol or scalar.dtype is DType.bool_):
            (symbol,) = symbols
            if scalar.dtype.is_float:
                self._reals.setdefault(symbol, ops.cast(scalar, DType.f64))
            else:
                self._unread.setdefault(symbol, ops.cast(scalar, DType.i64))

    def knows(self, sizes: Any) -> bool:
        return all(isinstance(n, int) or not self._is_new(expression_of(n)) for n in sizes)

    def learn(self, sizes: Any, shape: Shape) -> None:
        """A result has this shape, where PyTorch has symbols for the sizes that data decide."""
        for size, found in zip(sizes, shape, strict=False):
            if not self.knows([size]):
                self._known[expression_of(size)] = found

    def disregard(self, offset: Any) -> None:
        """Data decide where in its storage a view starts, which means nothing to a value."""
        if not self.knows([offset]):
            self._offsets.add(expression_of(offset))

    def _is_new(self, expression: Any) -> bool:
        is_met = expression in self._known or expression in self._unread
        return bool(expression.is_Symbol) and not is_met

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """What a subgraph learns holds only inside it."""
        outer = self._known, self._unread, self._reals
        self._known, self._unread, self._reals = (each.copy() for each in outer)  # type: ignore[assignment]
        yield
        self._known, self._unread, self._reals = outer

    def shape(self, sizes: Any) -> Shape:
        return tuple(n if isinstance(n, int) else self.index(expression_of(n)) for n in sizes)

    def index(self, expression: Any) -> Index:
        kind, operands = type(expression).__name__, expression.args
        if expression in self._known:
            return self._known[expression]
        if expression.is_Integer:
            return int(expression)
        if expression in self._unread:
            return ops.read_size(self._unread[expression], "argument")
        if kind in _WHOLE:
            return functools.reduce(_WHOLE[kind], map(self.index, operands))
        if kind in ("Pow", "PowByNatural") and operands[1].is_Integer and operands[1] >= 0:
            return ix.product([self.index(operands[0])] * int(operands[1]))
        if kind == "Abs":
            return ix.maximum(inner := self.index(operands[0]), -inner)
        if kind in _ROUNDINGS:
            whole = ops.elementwise(_ROUNDINGS[kind], self.real(operands[0]))
            return ops.read_size(ops.cast(whole, DType.i64), "size")
        raise _unsupported(expression)

    def real(self, expression: Any) -> Value:
        """An f64 scalar."""
        kind, operands = type(expression).__name__, expression.args
        if expression in self._reals:
            return self._reals[expression]
        if expression.is_number:
            return ops.scalar(float(expression), DType.f64)
        if expression.is_integer:
            return ops.scalar(self.index(expression), DType.f64)
        if kind in _REAL:
            combine = functools.partial(ops.elementwise, _REAL[kind])
            return functools.reduce(combine, map(self.real, operands))
        if kind == "ToFloat":
            return self.real(operands[0])
        if kind == "OpaqueUnaryFn_sqrt":
            return ops.sqrt(self.real(operands[0]))
        raise _unsupported(expression)

    def truth(self, claim: Any) -> Value:
        """A bool scalar."""
        kind = type(claim).__name__
        if kind in ("BooleanTrue", "BooleanFalse"):
            return ops.scalar(bool(claim), DType.bool_)
        if kind in ("And", "Or"):
            combine = ops.both if kind == "And" else ops.either
            return functools.reduce(combine, map(self.truth, claim.args))
        if kind not in _RELATIONS:
            raise _unsupported(claim)
        sides = claim.args[::-1] if "Greater" in kind else claim.args
        if all(side.is_integer for side in sides):
            return ops.elementwise(_RELATIONS[kind], *(ops.scalar(self.index(x)) for x in sides))
        return ops.elementwise(_RELATIONS[kind], *map(self.real, sides))

    def require(self, claim: Any) -> None:
        """Checks on every run what the export assumed of the sizes."""
        kind = type(claim).__name__
        if kind == "BooleanTrue" or claim.free_symbols & self._offsets:
            return
        message = f"the model was exported for sizes with {claim}"
        if not claim.is_Relational or not all(side.is_integer for side in claim.args):
            holds = ops.read_size(ops.cast(self.truth(claim), DType.i64), "holds", 0, 1)
            ops.require(holds, "eq", 1, message)
            return
        left, right = map(self.index, claim.args[::-1] if "Greater" in kind else claim.args)
        if kind == "Unequality":
            ops.require(1, "le", ix.maximum(left - right, right - left), message)
        else:
            relation = "eq" if kind == "Equality" else "le"
            ops.require(left + int("Strict" in kind), relation, right, message)  # type: ignore[arg-type]


def _unsupported(expression: Any) -> ModelError:
    return ModelError(f"the symbolic expression {expression} is not supported; use fixed shapes")
