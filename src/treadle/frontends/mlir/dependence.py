"""Decides whether a loop's iterations are independent, with isl's exact integer relations.

Each access is a relation from the loop's variable to the elements that it may touch. Whatever is
not affine may have any value, and branches are taken to go both ways, so doubt means dependence.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce

import islpy as isl

from treadle.frontends.mlir.checks import is_failure
from treadle.frontends.mlir.memrefs import Access
from treadle.frontends.mlir.unit import Unit
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir import traverse
from treadle.ir.index import Derived, Index, Monomial, Shape, Symbol
from treadle.ir.nodes import Expr, Stmt, Var

#: Steps of isl's own count, after which a loop stays serial.
_PATIENCE = 2_000_000


def is_parallel(unit: Unit, loop: ir.For) -> bool:
    statements = list(traverse.statements(loop.body))
    inner = {x.variable for x in statements if isinstance(x, ir.Let | ir.For | ir.Allocate)}
    for each in statements:
        carries = isinstance(each, ir.Assign) and each.variable not in inner
        needs_host = isinstance(each, ir.Call | ir.Launch | ir.Return) and not is_failure(each)
        if carries or needs_host or unit.chooses_pointer(each):
            return False
    if loop.variable in unit.parallel:
        return True
    reads: dict[Expr, list[Access]] = defaultdict(list)
    writes: dict[Expr, list[Access]] = defaultdict(list)
    for each in statements:
        node: Expr | Stmt = each.value if isinstance(each, ir.Let) else each
        # What the body allocates is each iteration's own.
        if isinstance(node, ir.Load | ir.Store) and node.pointer not in inner:
            if node not in unit.accesses:
                return False
            side = reads if isinstance(node, ir.Load) else writes
            side[node.pointer].append(unit.accesses[node])
    roots = {pointer: each[0].memref.root for pointer, each in (reads | writes).items()}
    if any(
        a is not b and roots[a].may_alias(roots[b]) for a, b in itertools.product(writes, roots)
    ):
        return False
    varying = {loop.variable, *inner}
    return bool(writes) and all(
        _are_apart(loop.variable, varying, writes[x], reads[x]) for x in writes
    )


def _are_apart(
    variable: Symbol, varying: set[Var | Symbol], writes: list[Access], reads: list[Access]
) -> bool:
    """Whether no element that one iteration writes is touched by another."""
    whole, *others = {each.memref.whole for each in (*writes, *reads)}
    by_subscript = whole is not None and not others and varying.isdisjoint(ix.symbols_of(*whole))

    def elements(accesses: Sequence[Access]) -> list[Shape]:
        found = [x.in_whole(at) if by_subscript else (x.position(at),) for x, at, _ in accesses]
        return list(dict.fromkeys(found))

    context, names = isl.Context(), dict[Monomial, str]()
    context.set_max_operations(_PATIENCE)

    def relation(accesses: Sequence[Access]) -> isl.Map:
        texts = [_Relation(variable, varying, names).text(each) for each in elements(accesses)]
        return reduce(isl.Map.union, [isl.Map.read_from_str(context, each) for each in texts])

    try:
        conflicts = relation(writes).apply_range(relation([*writes, *reads]).reverse())
        others_ = isl.Map.read_from_str(context, "{ [i] -> [j] : i != j }")
        return bool(conflicts.intersect(others_).is_empty())
    except isl.Error:
        return False


class _Relation:
    """Every term is a variable: a parameter if the loop does not change it, or else hidden."""

    def __init__(
        self, variable: Symbol, varying: set[Var | Symbol], names: dict[Monomial, str]
    ) -> None:
        self._variable, self._varying, self._names = variable, varying, names
        self._seen: dict[Monomial, str] = {}
        self._facts: list[str] = []

    def text(self, element: Shape) -> str:
        own = self._term((self._variable,))
        axes = [f"e{axis}" for axis in range(len(element))]
        equations = [f"{e} = {self._sum(index)}" for e, index in zip(axes, element, strict=True)]
        facts = " and ".join([f"i = {own}", *equations, *self._facts])
        hidden = [name for x, name in self._seen.items() if self._varying & ix.symbols_of(*x)]
        parameters = ", ".join(name for name in self._seen.values() if name not in hidden)
        relation = f"[i] -> [{', '.join(axes)}] : exists ({', '.join(hidden)} : {facts})"
        return f"[{parameters}] -> {{ {relation} }}"

    def _sum(self, index: Index) -> str:
        terms = [f"{n}*{self._term(atoms)}" if atoms else str(n) for atoms, n in ix.terms_of(index)]
        return " + ".join(terms).replace("+ -", "- ") or "0"

    def _term(self, atoms: Monomial) -> str:
        if atoms in self._seen:
            return self._seen[atoms]
        self._seen[atoms] = name = self._names.setdefault(atoms, f"t{len(self._names)}")
        match atoms:
            case (Symbol(low=low, high=high),):
                bounds = [(sign, x) for sign, x in ((">=", low), ("<=", high)) if x is not None]
                facts = [f"{name} {sign} {self._sum(bound)}" for sign, bound in bounds]
            case (Derived(kind="floordiv", left=left, right=int(divisor)),):
                facts = [f"0 <= {self._sum(left)} - {divisor}*{name} < {divisor}"]
            case (Derived(kind="min" | "max" as kind, left=left, right=right),):
                facts = [f"{name} = {kind}({self._sum(left)}, {self._sum(right)})"]
            case _:
                facts = []
        self._facts += facts
        return name
