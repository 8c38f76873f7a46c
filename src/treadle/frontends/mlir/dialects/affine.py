"""The affine dialect."""

from __future__ import annotations

from typing import Any

from treadle.frontends.mlir.dialects.scf import branch, loop_nest
from treadle.frontends.mlir.indices import apply_map, extreme
from treadle.frontends.mlir.memrefs import Memref
from treadle.frontends.mlir.scalars import BINARY, TRUE
from treadle.frontends.mlir.syntax import Operation, split
from treadle.frontends.mlir.translator import Item, Translator, translates
from treadle.ir import expr as ex
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.ir.nodes import Expr

#: The cases of arith's `AtomicRMWKind`, in order, as operations of arith.
_REDUCTIONS = """
    addf addi andi assign maximumf maxnumf maxsi maxui minimumf minnumf minsi minui mulf muli
    ori xori
"""


@translates("affine.apply", "affine.min", "affine.max")
def _apply(t: Translator, op: Operation, *operands: Index) -> Index:
    name = "minsi" if op.name == "affine.min" else "maxsi"
    return extreme(t, name, apply_map(t, op["map"], operands))


@translates("affine.load")
def _load(t: Translator, op: Operation, memref: Memref, *operands: Index) -> Expr:
    return t.load(memref, apply_map(t, op["map"], operands))


@translates("affine.store")
def _store(t: Translator, op: Operation, value: Expr, memref: Memref, *operands: Index) -> None:
    t.store(memref, apply_map(t, op["map"], operands), value)


@translates("affine.for")
def _for(t: Translator, op: Operation, *operands: Item) -> list[Item]:
    lower, upper, initial = op.segments(operands)
    start = extreme(t, "maxsi", apply_map(t, op["lowerBoundMap"], lower))
    stop = extreme(t, "minsi", apply_map(t, op["upperBoundMap"], upper))
    return loop_nest(t, op, ([start], [stop], [op["step"]]), initial)


@translates("affine.parallel")
def _parallel(t: Translator, op: Operation, *operands: Index) -> list[Item]:
    lower, upper = op["lowerBoundsMap"], op["upperBoundsMap"]
    lows = split(apply_map(t, lower, operands[: lower.inputs]), op["lowerBoundsGroups"])
    highs = split(apply_map(t, upper, operands[lower.inputs :]), op["upperBoundsGroups"])
    starts = [extreme(t, "maxsi", each) for each in lows]
    stops = [extreme(t, "minsi", each) for each in highs]
    names = [_REDUCTIONS.split()[kind] for kind in op["reductions"]]
    if "assign" in names:
        raise t.error("`assign` is no reduction", "Store the value in the loop's body.")

    def combine(so_far: list[Any], yielded: list[Any]) -> list[Item]:
        terms = zip(names, so_far, yielded, strict=True)
        return [BINARY[name](ex.as_expr(a), ex.as_expr(b)) for name, a, b in terms]

    initial = [_identity(name, x.dtype) for name, x in zip(names, op.results, strict=True)]
    return loop_nest(t, op, (starts, stops, op["steps"]), initial, combine)


def _identity(name: str, dtype: DType) -> Expr:
    numbers = {
        **dict.fromkeys(("mulf", "muli"), 1),
        **dict.fromkeys(("andi", "minui"), -1),
        **dict.fromkeys(("maximumf", "maxsi"), dtype.lowest),
        **dict.fromkeys(("minimumf", "minsi"), dtype.highest),
        **dict.fromkeys(("maxnumf", "minnumf"), float("nan")),
    }
    if dtype is DType.bool_:
        numbers |= {"maxsi": 1, "minsi": 0}
    return ex.as_expr(numbers.get(name, 0), dtype)


@translates("affine.if")
def _if(t: Translator, op: Operation, *operands: Index) -> list[Item]:
    rows = zip(apply_map(t, op["condition"], operands), op["condition"].equalities, strict=True)
    tests = [
        ex.apply("eq", row, 0) if is_equality else ex.less(-1, t.exact(row))
        for row, is_equality in rows
    ]
    return branch(t, op, ex.both(*tests) or TRUE)
