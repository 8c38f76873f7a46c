"""Reducers: `sum`, `max`, `min`, and those that `comm_reducer` makes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from treadle.frozen import frozen
from treadle.ir.nodes import Type
from treadle.schedule.axis import Axis
from treadle.schedule.language import functions
from treadle.schedule.language.conditions import conjuncts
from treadle.schedule.refusals import refusal
from treadle.schedule.terms import Named, Term, as_term, binary, cast


@frozen(eq=False)
class Combiner:
    """`results` are expressions of `totals` and `terms`. It is commutative and associative."""

    totals: tuple[Term, ...]
    terms: tuple[Term, ...]
    results: tuple[Term, ...]
    identity: tuple[Term, ...]


@frozen(eq=False)
class Reduced:
    """One use of a reducer."""

    combiner: Combiner
    axes: tuple[Axis, ...]
    terms: tuple[Term, ...]
    conditions: tuple[Term, ...]
    #: Where the totals start, if not at the identity.
    initial: tuple[Term, ...]


class Reduce(Term):
    """One result of a reduction. It is good only as the whole body of a `compute`."""

    whole: Reduced
    value_index: int

    def __repr__(self) -> str:
        return f"reduce({self.whole.terms[self.value_index]}, axis={list(self.whole.axes)})"


def as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def comm_reducer(
    fcombine: Callable[[Any, Any], Any], fidentity: Callable[..., Any], name: str = "reduce"
) -> Callable[..., Any]:
    """`fidentity` takes a dtype for each result. With several results, `fcombine` takes tuples."""
    action = f"apply the reducer {name}"

    def typed(values: object, types: Sequence[Type], what: str) -> tuple[Term, ...]:
        found = as_tuple(values)
        if len(found) != len(types):
            cause = f"{what} gives {len(found)} values for {len(types)} results."
            raise refusal(action, cause, "Give one for each result.")
        return tuple(cast(as_term(each), type_) for each, type_ in zip(found, types, strict=True))

    def reducer(
        expr: Any, axis: Any = None, where: Any = None, init: Any = None, *more: Any
    ) -> Any:
        if axis is None:
            raise refusal(action, "It has no axis.", "Give axis=k, with k from te.reduce_axis.")
        if not isinstance(axis, list | tuple) and not (
            isinstance(axis, Axis) and axis.is_reduction
        ):
            operands = (expr, axis, where, init, *more)
            return reduce(fcombine, [as_term(each) for each in operands if each is not None])
        axes = as_tuple(axis)
        are_reduced = all(isinstance(each, Axis) and each.is_reduction for each in axes)
        if not are_reduced or len(set(axes)) != len(axes):
            remedy = "Name each axis once, and make it with te.reduce_axis."
            raise refusal(action, f"It cannot run over {list(axes)}.", remedy)
        is_tuple, terms = isinstance(expr, list | tuple), tuple(map(as_term, as_tuple(expr)))
        types = [term.type for term in terms]
        x, y = (tuple(Named(each, (), side) for each in types) for side in "xy")
        results = typed(fcombine(x, y) if is_tuple else fcombine(x[0], y[0]), types, "fcombine")
        identity = typed(fidentity(*(term.dtype for term in terms)), types, "fidentity")
        conditions = [each for axis in axes for each in axis.conditions]
        conditions += [] if where is None else [functions.as_condition(where)]
        initial = () if init is None else typed(init, types, "init")
        combiner = Combiner(x, y, results, identity)
        whole = Reduced(combiner, axes, terms, tuple(conjuncts(conditions)), initial)
        reduced = tuple(Reduce(type_, (), whole, n) for n, type_ in enumerate(types))
        return reduced if is_tuple else reduced[0]

    reducer.__doc__ = f"The {name} of `expr` over `axis`, from `init`, of the terms `where` allows."
    return reducer


sum = comm_reducer(operator.add, partial(functions.const, 0), "sum")
min = comm_reducer(partial(binary, "min"), functions.max_value, "min")
max = comm_reducer(partial(binary, "max"), functions.min_value, "max")
