"""Matrix instructions, as the intrinsics of LLVM's AMDGPU and NVPTX back ends."""

from __future__ import annotations

from treadle.codegen.llvm.code import Code
from treadle.codegen.llvm.syntax import Value, integer, mangled, type_of, vector_of
from treadle.ir.dtypes import DType
from treadle.ir.nodes import Type
from treadle.targets.matrix import INSTRUCTIONS, MatrixInstruction


def emit_matrix_multiply(code: Code, instruction: str, a: Value, b: Value, c: Value) -> Value:
    """The operands have the instruction's `operand_types`, with f16 and bf16 as their bits."""
    row = INSTRUCTIONS[instruction]
    a_type, b_type, _ = row.operand_types
    if row.is_widened:
        for left, right in zip(_widen(code, a, a_type), _widen(code, b, b_type), strict=True):
            c = _mfma(code, row, left, right, c)
        return c
    a, b = _as_registers(code, a, a_type, row), _as_registers(code, b, b_type, row)
    if instruction.startswith("mma"):
        return _mma(code, row, a, b, c)
    if instruction.startswith("mfma"):
        return _mfma(code, row, a, b, c)
    name = f"{row.intrinsic}.{mangled(c.type)}.{mangled(a.type).replace('half', 'f16')}"
    if row.dtype is DType.i8:
        signed, clamp = Value("i1", "true"), Value("i1", "false")
        return _call(code, name, c.type, signed, a, signed, b, c, clamp)
    return _call(code, name, c.type, a, b, c)


def _mfma(code: Code, row: MatrixInstruction, a: Value, b: Value, c: Value) -> Value:
    """With no broadcast between blocks, and no swizzle."""
    return _call(code, row.intrinsic, c.type, a, b, c, *[integer(0, "i32")] * 3)


def _widen(code: Code, bits: Value, type_: Type) -> list[Value]:
    """Each f16 or bf16 as an f32."""
    if type_.dtype is DType.f16:
        halves = [code.cast("bitcast", each, "half") for each in _split(code, bits)]
        return [code.cast("fpext", each, "float") for each in halves]
    words = [code.cast("zext", each, "i32") for each in _split(code, bits)]
    uppers = [code.binary("shl", each, integer(16, "i32")) for each in words]
    return [code.cast("bitcast", each, "float") for each in uppers]


def _as_registers(code: Code, value: Value, type_: Type, row: MatrixInstruction) -> Value:
    """An operand in the type that the intrinsic wants its bits to have."""
    words = type_.lanes * type_.dtype.size // 4
    if type_.dtype is DType.f16:
        return code.cast("bitcast", value, vector_of("half", type_.lanes))
    if type_.dtype is DType.i8 and row.name.startswith("mfma"):
        return code.cast("bitcast", value, f"i{32 * words}")
    if type_.dtype is DType.i8 or (type_.dtype is DType.bf16 and row.name.startswith("mma")):
        return code.cast("bitcast", value, vector_of("i32", words))
    return value


def _mma(code: Code, row: MatrixInstruction, a: Value, b: Value, c: Value) -> Value:
    """NVPTX takes each register as an argument, and gives a structure of them."""
    element, count = type_of(Type(row.accumulator)), row.c.elements
    returns = "{" + ", ".join([element] * count) + "}"
    registers = [register for operand in (a, b, c) for register in _split(code, operand)]
    fields, result = _call(code, row.intrinsic, returns, *registers), Value(c.type, "poison")
    for lane in range(count):
        field = code.here(element, f"extractvalue {fields}, {lane}")
        result = code.here(c.type, f"insertelement {result}, {field}, i32 {lane}")
    return result


def _split(code: Code, vector: Value) -> list[Value]:
    """A register holds two halves, or one of anything else."""
    lanes, by, element = vector.type.strip("<>").rpartition(" x ")
    if not by or vector.type == "<2 x half>":
        return [vector]
    if element != "half":
        extracts = (f"extractelement {vector}, i32 {lane}" for lane in range(int(lanes)))
        return [code.pure(element, extract, vector) for extract in extracts]
    words = code.cast("bitcast", vector, vector_of("i32", int(lanes) // 2))
    return [code.cast("bitcast", word, "<2 x half>") for word in _split(code, words)]


def _call(code: Code, name: str, returns: str, *operands: Value) -> Value:
    """It stays in its place, because the whole wave must reach it together."""
    callee = code.declare(name, returns, *operands)
    return code.here(returns, f"call {returns} {callee}({', '.join(map(str, operands))})")
