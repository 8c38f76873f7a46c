"""Reads Tensile's `ProblemType`."""

from __future__ import annotations

from treadle.gemm.elements import SHORT_TYPES, TYPES, find_types
from treadle.gemm.formats.document import Node
from treadle.gemm.formats.source import Source
from treadle.gemm.problem import Mode, ProblemType

#: Each type's letter and name, in the order of Tensile's numbers for them.
_DATA_TYPES = {
    "S": "single",
    "D": "double",
    "C": "complexSingle",
    "Z": "complexDouble",
    "H": "half",
    "4xi8": "int8x4",
    "I": "int32",
    "B": "bfloat16",
    "I8": "int8",
    "X": "xfloat32",
    "F8": "float8",
    "B8": "bfloat8",
    "F8B8": "float8Bfloat8",
    "B8F8": "bfloat8Float8",
}
_READ = """
    OperationType DataType DestDataType ComputeDataType TransposeA TransposeB Batched
    StridedBatched ComplexConjugateA ComplexConjugateB HighPrecisionAccumulate F32XdlMathOp
    Fp16AltImpl StochasticRounding
"""
#: These change what is computed, so any other value is refused.
_FIXED = {
    "Fp32toFp8SWClip": True,
    **dict.fromkeys(("UseInitialStrides", "UseInitialStridesAB", "UseInitialStridesCD"), False),
    **dict.fromkeys(("ZeroPadA", "ZeroPadB", "MirrorDimsA", "MirrorDimsB"), False),
    **dict.fromkeys(("SetConstStrideA", "SetConstStrideB", "ConvolutionConfig"), False),
}
_UNUSED = """
    AllowNoFreeDims Fp16AltImplRound Fp8NoPackUpConversion IndexAssignmentsA IndexAssignmentsB
    IndexAssignmentsLD NumIndicesC NumIndicesLD SilentHighPrecisionAccumulate TileAwareSelection
    UseBeta
"""
_USED = frozenset([*_READ.split(), *_FIXED])


def read_problem_type(node: Node, source: Source, *, is_derived: bool = False) -> ProblemType:
    """Tensile adds keys of its own to a problem type that it has `derived`."""
    fields = node.fields("the problem type", None if is_derived else {*_USED, *_UNUSED.split()})
    source.unused |= {f"ProblemType.{name}" for name in fields if name not in _USED}
    if (operation := node.get("OperationType", "GEMM")).text("OperationType").upper() != "GEMM":
        raise operation.error(f"the OperationType {operation.value!r} is not supported. Use GEMM.")
    for name, wanted in _FIXED.items():
        if bool((given := node.get(name, wanted)).value) != wanted:
            raise given.error(f"{name}: {given.describe()} is not supported. Leave it out.")
    if "DataType" not in fields:
        raise node.error("the problem type has no DataType. Add one, such as `DataType: s`.")
    types = _read_combination(node, source)
    transposes = "".join(
        _read_transpose(node, matrix, TYPES[types].scalar.is_complex) for matrix in "AB"
    )
    has_tables = not node.flag("StridedBatched", True)
    return ProblemType(types, transposes, has_tables, _read_mode(node, types))


def _read_combination(node: Node, source: Source) -> str:
    letter = _read_data_type(node.get("DataType"))
    own = {types.result.letter: key for key, types in TYPES.items() if types.inputs == letter}
    usual = TYPES[SHORT_TYPES[letter]]
    is_half = letter in ("H", "B")
    sums = [usual.scalar.letter, *[letter] * is_half]
    result = letter if letter in own else usual.result.letter
    for name, allowed in (("ComputeDataType", sums), ("DestDataType", list(own))):
        given = node.get(name)
        if given.value is not None and (other := _letter(given, name)) not in allowed:
            raise given.error(
                f"the {name} {other} ({_DATA_TYPES[other]}) is not supported with the DataType "
                f"{letter}. Use {' or '.join(allowed)}."
            )
    types = own[_letter(node.get("DestDataType", result), "DestDataType")]
    if is_half and not node.flag("HighPrecisionAccumulate"):
        source.warnings.append(f"{node.place}: sums are in f32, as with HighPrecisionAccumulate.")
        return types
    return "HHS" if types == "HHH" else types


def _read_transpose(node: Node, matrix: str, is_complex: bool) -> str:
    is_transposed = node.flag(f"Transpose{matrix}", matrix == "B")
    if not (is_complex and node.flag(name := f"ComplexConjugate{matrix}")):
        return "NT"[is_transposed]
    if not is_transposed:
        raise node.get(name).error(f"{name} needs Transpose{matrix}, as in BLAS. Set both or none.")
    return "C"


def _read_mode(node: Node, types: str) -> Mode:
    """Tensile ignores a mode that does not apply to the types."""
    if types == "S" and _letter(node.get("F32XdlMathOp", "S"), "F32XdlMathOp") == "X":
        return "XFloat32"
    if types in ("HHS", "HSS") and node.flag("Fp16AltImpl"):
        return "Fp16AltImpl"
    is_random = TYPES[types].result.is_float8 and node.flag("StochasticRounding")
    return "StochasticRounding" if is_random else ""


def read_types(node: Node) -> str:
    """A key of `TYPES`, from that or from a DataType."""
    return find_types(str(node.value)) or SHORT_TYPES[_read_data_type(node)]


def _read_data_type(node: Node) -> str:
    if (letter := _letter(node, "the data type")) not in SHORT_TYPES:
        raise node.error(
            f"the data type {letter} ({_DATA_TYPES[letter]}) is not supported. "
            f"Use one of {', '.join(reversed(SHORT_TYPES))}."
        )
    return letter


def _letter(node: Node, what: str) -> str:
    if isinstance(node.value, int):
        return list(_DATA_TYPES)[node.integer(what, 0, len(_DATA_TYPES) - 1)]
    for letter, name in _DATA_TYPES.items():
        if node.text(what).strip().lower() in (letter.lower(), name.lower()):
            return letter
    raise node.unknown("data type", node.value, SHORT_TYPES)
