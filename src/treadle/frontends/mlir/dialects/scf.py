"""The scf dialect, and the loops and branches that affine shares with it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from treadle.frontends.mlir.dialects.cf import run_region
from treadle.frontends.mlir.indices import compute, count_passes
from treadle.frontends.mlir.memrefs import clock
from treadle.frontends.mlir.scalars import TRUE, unsigned
from treadle.frontends.mlir.slots import Slots
from treadle.frontends.mlir.syntax import Operation, mixed
from treadle.frontends.mlir.translator import Item, Translator, translates
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.index import Index, Symbol
from treadle.ir.nodes import Expr


class _Limits(NamedTuple):
    start: Index
    stop: Index
    step: Index
    passes: Index
    is_signed: bool


def _limits(t: Translator, op: Operation, *given: Index) -> _Limits:
    start, stop, step = map(t.exact, given)
    if ix.at_most(step, 0):
        raise t.error("a loop's step must be positive", "Count upward, and subtract in the body.")
    if not t.unit.ranges.is_nonnegative(step - 1):
        is_sound = ex.apply("or", ex.apply("lt", 0, step), ex.apply("le", stop, start))
        t.require(is_sound, "the loop's step is ", step, ". Make it positive.", rooms=[step - 1])
    is_signed = "unsignedCmp" not in op.attributes
    is_signed |= all(map(t.unit.ranges.is_nonnegative, (start, stop)))
    step = ix.maximum(step, 1)
    return _Limits(start, stop, step, count_passes(t, start, stop, step, is_signed), is_signed)


def _variable(t: Translator, number: Index, limits: _Limits) -> Index:
    """The loop's own variable, in the pass with this number."""
    (start, stop, step, _, is_signed), ranges = limits, t.unit.ranges
    variable = compute(t, "addi", start, compute(t, "muli", number, step))
    if is_signed and isinstance(number, Symbol) and variable == start + number * step:
        ranges.note(variable, ranges.low(start), ranges.high(stop) - 1)
        ranges.note(stop - variable, 1, ranges.high(stop) - ranges.low(start))
        t.unit.loop_facts[number] = stop - 1 - variable, stop - 1 - start
    return variable


def loop_nest(
    t: Translator,
    op: Operation,
    bounds: tuple[Sequence[Index], Sequence[Index], Sequence[Index]],
    initial: Sequence[Item],
    combine: Callable[[list[Any], list[Any]], Sequence[Item]] | None = None,
) -> list[Item]:
    """`bounds` has the starts, the stops and the steps.

    With `combine`, the loops are declared parallel, and it adds what the body yields to the
    results so far. Without it, the body takes those and yields the next.
    """
    limits = [_limits(t, op, *each) for each in zip(*bounds, strict=True)]
    carried, since = Slots(t, op.results), next(clock)
    carried.set(initial)
    with t.loops([each.passes for each in limits], is_parallel=combine is not None) as passes:
        variables = [_variable(t, *each) for each in zip(passes, limits, strict=True)]
        so_far = carried.get()
        yielded = t.run(op.body, variables if combine else [*variables, *so_far])
        t.refuse_escapes(yielded, since, op.body.operations[-1])
        carried.set(combine(so_far, yielded) if combine else yielded)
    return carried.get()


@translates("scf.if")
def branch(t: Translator, op: Operation, condition: Expr) -> list[Item]:
    results = Slots(t, op.results)
    with t.b.if_(condition):
        results.set(t.run(op.body, []))
    if op.regions[1]:
        with t.b.else_():
            results.set(t.run(op.regions[1][0], []))
    return results.get()


@translates("scf.for")
def _for(t: Translator, op: Operation, *operands: Any) -> list[Item]:
    is_unsigned = "unsignedCmp" in op.attributes
    start, stop, step = (
        [t.index(unsigned(x) if is_unsigned and isinstance(x, Expr) else x)] for x in operands[:3]
    )
    return loop_nest(t, op, (start, stop, step), operands[3:])


@translates("scf.parallel")
def _parallel(t: Translator, op: Operation, *operands: Item) -> list[Item]:
    starts, stops, steps, initial = op.segments(operands)

    def combine(so_far: list[Any], yielded: list[Any]) -> list[Item]:
        reductions = zip(op.body.operations[-1].regions, so_far, yielded, strict=True)
        return [t.run(region[0], pair)[0] for region, *pair in reductions]

    return loop_nest(t, op, (starts, stops, steps), initial, combine)


@translates("scf.forall")
def _forall(t: Translator, op: Operation, *operands: Item) -> list[Item]:
    names = "staticLowerBound", "staticUpperBound", "staticStep"
    starts, stops, steps = map(mixed, [op[name] for name in names], op.segments(operands))
    return loop_nest(t, op, (starts, stops, steps), [], lambda *_: [])


@translates("scf.index_switch")
def _index_switch(t: Translator, op: Operation, chosen: Index) -> list[Item]:
    results, (default, *cases) = Slots(t, op.results), op.regions
    for number, region in zip(op["cases"], cases, strict=True):
        with t.b.if_(ex.apply("eq", chosen, number)):
            results.set(t.run(region[0], []))
    with t.b.if_(ex.both(*(ex.apply("ne", chosen, number) for number in op["cases"]))):
        results.set(t.run(default[0], []))
    return results.get()


@translates("scf.while")
def _while(t: Translator, op: Operation, *initial: Item) -> list[Item]:
    (before,), (after,) = op.regions
    carried, results, since = Slots(t, before.arguments), Slots(t, op.results), next(clock)
    carried.set(initial)
    goes_on = t.b.variable(TRUE, "goes_on")
    with t.b.while_(goes_on):
        condition, *passed = t.run(before, carried.get())
        t.b.assign(goes_on, condition)
        results.set(passed)
        with t.b.if_(condition):
            yielded = t.run(after, passed)
            t.refuse_escapes(yielded, since, after.operations[-1])
            carried.set(yielded)
    return results.get()


@translates("scf.execute_region")
def _execute_region(t: Translator, op: Operation) -> list[Item]:
    return run_region(t, op.regions[0], [], op.results)
