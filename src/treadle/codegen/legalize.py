"""Rewrites what LLVM cannot compile well, or without a library, into loop IR that it can."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from treadle.codegen import halves
from treadle.codegen.gathers import without_gather, without_scatters
from treadle.codegen.halves import HALVES
from treadle.codegen.math import expand, is_math_function
from treadle.codegen.split import split_vectors
from treadle.codegen.subnormals import with_flushing
from treadle.codegen.whole import without_rounding
from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir import traverse
from treadle.ir.dtypes import DType
from treadle.ir.nodes import Expr, Function, Type
from treadle.targets.processors import architecture_of
from treadle.targets.target import MathMode, Target


def legalize_for_cpu(function: Function, target: Target, math: MathMode) -> Function:
    function = with_flushing(function, target)
    function = split_vectors(function, target.most_lanes)
    function = legalize(function, target, math, load=lambda load: without_gather(load, target))
    function = replace(function, body=without_scatters(function.body, target))
    return legalize_rounding(function, target)


def legalize_rounding(function: Function, target: Target) -> Function:
    """For a processor with no instruction for it. After `legalize`, as math functions round too."""
    if architecture_of(target).rounding_feature in target.features:
        return function
    return replace(function, body=traverse.rewrite(function.body, without_rounding))


def legalize(
    function: Function,
    target: Target,
    math: MathMode,
    *,
    reduce: Callable[[str, Expr], Expr] | None = None,
    load: Callable[[ir.Load], Expr] | None = None,
) -> Function:
    """Removes math functions, reductions across lanes, and arithmetic on 16-bit floats.

    A family may have its own way to `reduce` across lanes, or to `load`.
    """

    def legal(node: Expr) -> Expr:
        match node:
            case ir.Apply(type_, operation, operands) if operation != "select":
                if operands[0].type.dtype in HALVES:
                    wide = [halves.widen(operand, target) for operand in operands]
                    return convert(legal(ex.apply(operation, *wide)), type_.dtype)
                if is_math_function(operation, type_.dtype):
                    return expand(operation, operands, target, math)
                if operation in ("min", "max") and _fills_two_registers(type_, target):
                    return _by_halves(operation, operands)
            case ir.Convert(type_, value):
                return convert(value, type_.dtype)
            case ir.ReduceLanes(type_, operation, value):
                if type_.dtype in HALVES:
                    value = halves.widen(value, target)
                return convert((reduce or _reduce)(operation, value), type_.dtype)
            case ir.Load() if load:
                return load(node)
        return node

    def convert(value: Expr, dtype: DType) -> Expr:
        if value.type.dtype is dtype:
            return value
        if value.type.dtype in HALVES:
            value = halves.widen(value, target)
        return halves.narrow(value, dtype, target) if dtype in HALVES else ex.convert(value, dtype)

    return replace(function, body=traverse.rewrite(function.body, legal))


def _fills_two_registers(type_: Type, target: Target) -> bool:
    is_x86 = target.triple.startswith("x86_64")
    return is_x86 and type_.dtype is DType.f32 and type_.lanes * 4 == 2 * target.vector_bytes


def _by_halves(operation: str, operands: tuple[Expr, ...]) -> Expr:
    """LLVM finds x86's instruction for a minimum or maximum with 0 only in a single register."""
    lanes = tuple(range(operands[0].type.lanes))

    def half(x: Expr, which: tuple[int, ...]) -> Expr:
        is_constant = isinstance(x, ir.Const)
        return (
            replace(x, type=Type(DType.f32, len(which))) if is_constant else ex.shuffle(x, x, which)
        )

    middle = len(lanes) // 2
    low, high = (
        ex.apply(operation, *(half(x, which) for x in operands))
        for which in (lanes[:middle], lanes[middle:])
    )
    return ex.shuffle(low, high, lanes)


def _reduce(operation: str, value: Expr) -> Expr:
    """Folds a vector in half until one lane is left."""
    lanes = value.type.lanes
    if lanes == 1:
        return value

    def part(start: int, stop: int) -> Expr:
        return ir.Shuffle(
            Type(value.type.dtype, stop - start), value, value, (*range(start, stop),)
        )

    if lanes.bit_count() == 1:
        return _reduce(operation, ex.apply(operation, part(0, lanes // 2), part(lanes // 2, lanes)))
    whole = 1 << lanes.bit_length() - 1
    parts = part(0, whole), part(whole, lanes)
    return ex.apply(operation, *[_reduce(operation, each) for each in parts])
