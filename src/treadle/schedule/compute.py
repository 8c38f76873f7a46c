"""What each element of a result is, apart from the order of the loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from treadle.frozen import frozen
from treadle.ir import expr as ex
from treadle.ir.dtypes import DType
from treadle.ir.index import Shape
from treadle.ir.nodes import Expr, Type
from treadle.ir.operations import identity

#: One element of each result. Most computations have one result, and an argmax has two.
Values: TypeAlias = Sequence[Expr]


@frozen
class Reduction:
    """Combines terms by one operation. Only such a reduction can run across a vector's lanes."""

    operation: str
    dtype: DType
    shape: Shape

    @property
    def types(self) -> Sequence[Type]:
        return [Type(self.dtype)]

    def initial(self, i: Shape) -> Values:
        return [ex.as_expr(identity(self.operation, self.dtype), self.dtype)]

    def combine(self, totals: Values, terms: Values) -> Values:
        return [ex.apply(self.operation, *totals, *terms)]

    def where(self, i: Shape, r: Shape) -> Expr | None:
        return None


@frozen
class Fold:
    """A reduction of any number of results, by any commutative and associative function."""

    types: Sequence[Type]
    shape: Shape
    initial: Callable[[Shape], Values]
    combine: Callable[[Values, Values], Values]
    #: Whether the term at a position counts. None means that it does.
    where: Callable[[Shape, Shape], Expr | None]


@frozen
class Compute:
    """For each `i` in `shape`, `store(i, *term(i, ()))`.

    With a reduction, what is stored is `term(i, r)` combined over each `r` in the reduction's
    shape. The functions build scalar loop IR, with the builder that the lowering is given.
    """

    shape: Shape
    term: Callable[[Shape, Shape], Expr | Values]
    store: Callable[..., None]
    reduction: Reduction | Fold | None = None
    #: Reads back what was stored. Without it, partial results cannot wait in memory.
    load: Callable[[Shape], Values] | None = None

    def terms(self, i: Shape, r: Shape) -> Values:
        found = self.term(i, r)
        return [found] if isinstance(found, Expr) else found
