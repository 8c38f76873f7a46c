"""Reads Tensile's `ProblemType`."""

from __future__ import annotations

from treadle.gemm.formats.document import Node
from treadle.gemm.formats.source import Source
from treadle.gemm.problem import ProblemType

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
#: By DataType: the types that it may be summed in, and the key of `TYPES` for each DestDataType.
_SUPPORTED = {
    "S": (("S",), {"S": "S"}),
    "D": (("D",), {"D": "D"}),
    "H": (("S", "H"), {"H": "HHS", "S": "HSS"}),
    "B": (("S", "B"), {"B": "BBS", "S": "BSS"}),
    "I8": (("I",), {"I": "I8II"}),
}
_READ = "OperationType DataType DestDataType ComputeDataType TransposeA TransposeB Batched"
#: These change what is computed, so any other value is refused.
_FIXED = {
    "StridedBatched": True,
    **dict.fromkeys(("UseInitialStrides", "UseInitialStridesAB", "UseInitialStridesCD"), False),
    **dict.fromkeys(("ZeroPadA", "ZeroPadB", "MirrorDimsA", "MirrorDimsB"), False),
    **dict.fromkeys(("SetConstStrideA", "SetConstStrideB", "ConvolutionConfig"), False),
    **dict.fromkeys(("Fp16AltImpl", "Fp16AltImplRound", "StochasticRounding"), False),
}
_UNUSED = """
    AllowNoFreeDims ComplexConjugateA ComplexConjugateB F32XdlMathOp Fp32toFp8SWClip
    Fp8NoPackUpConversion HighPrecisionAccumulate IndexAssignmentsA IndexAssignmentsB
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
    letter = read_data_type(fields["DataType"])
    sums, results = _SUPPORTED[letter]
    for name, allowed in (("ComputeDataType", sums), ("DestDataType", results)):
        if name in fields and (other := _letter(fields[name], name)) not in allowed:
            raise fields[name].error(
                f"the {name} {other} ({_DATA_TYPES[other]}) is not supported with the DataType "
                f"{letter}. Use {' or '.join(allowed)}."
            )
    if letter in "HB" and not node.flag("HighPrecisionAccumulate"):
        source.warnings.append(f"{node.place}: sums are in f32, as with HighPrecisionAccumulate.")
    result = _letter(node.get("DestDataType", next(iter(results))), "DestDataType")
    flags = node.flag("TransposeA"), node.flag("TransposeB", True)
    return ProblemType(results[result], "".join("NT"[flag] for flag in flags))


def read_data_type(node: Node) -> str:
    if (letter := _letter(node, "the data type")) not in _SUPPORTED:
        raise node.error(
            f"the data type {letter} ({_DATA_TYPES[letter]}) is not supported. "
            f"Use one of {', '.join(_SUPPORTED)}."
        )
    return letter


def _letter(node: Node, what: str) -> str:
    if isinstance(node.value, int):
        return list(_DATA_TYPES)[node.integer(what, 0, len(_DATA_TYPES) - 1)]
    for letter, name in _DATA_TYPES.items():
        if node.text(what).strip().lower() in (letter.lower(), name.lower()):
            return letter
    raise node.unknown("data type", node.value, _SUPPORTED)
