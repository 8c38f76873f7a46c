"""Operations across the lanes of vectors."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.codegen.llvm.code import Code
from treadle.codegen.llvm.syntax import Value, constant, integer, integers, type_of
from treadle.ir.dtypes import DType
from treadle.ir.nodes import Type


def emit_splat(code: Code, scalar: Value, type_: Type) -> Value:
    if type_.lanes == 1:
        return scalar
    if scalar.number is not None:
        return constant(type_, scalar.number)
    single = _as_vector(code, scalar)
    lanes = f"<{type_.lanes} x i32> zeroinitializer"
    return code.pure(
        type_of(type_), f"shufflevector {single}, {single.type} poison, {lanes}", single
    )


def emit_shuffle(code: Code, first: Value, second: Value, lanes: Sequence[int], to: Type) -> Value:
    first, second = _as_vector(code, first), _as_vector(code, second)
    if len(lanes) > 1:
        return _shuffle(code, first, second, lanes, type_of(to))
    which, lane = divmod(lanes[0], int(first.type[1:].partition(" ")[0]))
    vector = (first, second)[which]
    return code.pure(type_of(to), f"extractelement {vector}, i32 {lane}", vector)


def emit_ramp(code: Code, start: Value, stride: Value, type_: Type) -> Value:
    starts = emit_splat(code, start, type_)
    if type_.lanes == 1 or stride.number == 0:
        return starts
    if isinstance(stride.number, int):
        steps = integers("i64", [lane * stride.number for lane in range(type_.lanes)])
    else:
        lanes = integers("i64", range(type_.lanes))
        steps = code.binary("mul", emit_splat(code, stride, type_), lanes)
    return code.binary("add", starts, steps)


def emit_active_lanes(code: Code, count: Value, lanes: int) -> Value:
    if lanes == 1:
        return code.compare("icmp sgt", count, integer(0))
    if count.number is not None:
        return integers("i1", [int(lane < count.number) for lane in range(lanes)])
    count = code.overloaded("smin", code.overloaded("smax", count, integer(0)), integer(lanes))
    if "avx512f" in code.target.features and lanes in (8, 16, 32):
        # Made in a scalar register, so it takes no vector register from the loop around it.
        bits = code.binary("xor", code.binary("shl", integer(-1), count), integer(-1))
        return code.cast("bitcast", code.cast("trunc", bits, f"i{lanes}"), f"<{lanes} x i1>")
    counts = emit_splat(code, code.cast("trunc", count, "i32"), Type(DType.i32, lanes))
    return code.compare("icmp sgt", counts, integers("i32", range(lanes)))


def _as_vector(code: Code, value: Value) -> Value:
    if value.type.startswith("<"):
        return value
    single = f"<1 x {value.type}>"
    return code.pure(single, f"insertelement {single} poison, {value}, i32 0", value)


def _shuffle(code: Code, first: Value, second: Value, lanes: Sequence[int], result: str) -> Value:
    instruction = f"shufflevector {first}, {second}, {integers('i32', lanes)}"
    return code.pure(result, instruction, first, second)
