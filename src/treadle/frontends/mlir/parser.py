"""Runs upstream MLIR's parser, which also verifies, and copies the result into `syntax`."""

from __future__ import annotations

import math
import re
from collections.abc import Container
from typing import Any

import numpy as np
from iree.compiler import ir as mlir

from treadle.frontends.mlir.location import Location, Text
from treadle.frontends.mlir.nesting import check_nesting
from treadle.frontends.mlir.normal_form import normalize
from treadle.frontends.mlir.resources import Resources
from treadle.frontends.mlir.syntax import (
    FUNCTIONS,
    AffineExpr,
    AffineMap,
    Block,
    MemrefType,
    Operation,
    TensorType,
    Type,
    Value,
    VectorType,
)
from treadle.ir.dtypes import Array, DType
from treadle.ir.index import MOST_ELEMENTS
from treadle.ir.nodes import Scope

_DTYPES = {
    "i1": DType.bool_,
    **{name: DType[name] for name in ("f16", "bf16", "f32", "f64")},
    **{f"{sign}i{bits}": DType[f"i{bits}"] for sign in ("", "s") for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": DType[f"u{bits}"] for bits in (8, 16, 32, 64)},
}
_SPACES: dict[str, Scope | None] = {
    "None": None,
    "1": "global",
    "3": "shared",
    "5": "private",
    "#gpu.address_space<global>": "global",
    "#gpu.address_space<workgroup>": "shared",
    "#gpu.address_space<private>": "private",
}
_TYPES = "Use index, i1, i8 to i64, f16, bf16, f32, f64, and tensors, vectors and memrefs of them."
#: Each element of a vector has code of its own.
_MOST_LANES = 4096
_AFFINE = {
    "addi": mlir.AffineAddExpr,
    "muli": mlir.AffineMulExpr,
    "mod": mlir.AffineModExpr,
    "floordivsi": mlir.AffineFloorDivExpr,
    "ceildivsi": mlir.AffineCeilDivExpr,
}
_TOKENS = re.compile(r'"(?:[^"\\\n]++|\\.)*+"|//.*|(?:#[\w$.]+ *= *)?(?<![\w%@$.^#])loc\(|[()]')


def parse(file: Text, in_functions: Container[str], in_models: Container[str]) -> Operation:
    """The file's module. Refuses the first operation or type that is not supported."""
    resources = Resources(file.text)
    text, context = _without_locations(resources.code), mlir.Context()
    check_nesting(file, text)
    context.enable_multithreading(False)
    remedy = "Treadle reads the syntax of MLIR 22, in UTF-8."
    try:
        module = mlir.Module.parse(text, context)
        remedy = "MLIR could not lower this. Use the operations in docs/mlir.md."
        is_model = normalize(module.operation)
    except mlir.MLIRError as error:
        first = error.error_diagnostics[0]
        location = _location(first.location, Location(file, 1, 1))
        raise location.error(first.message.strip(), remedy) from None
    reader = _Reader(in_models if is_model else in_functions, resources)
    root = reader.operation(module.operation, None, Location(file, 1, 1))
    for operation, operands in reader.uses:
        operation.operands = [reader.values[each] for each in operands]
    return root


def _without_locations(text: str) -> str:
    """Blanks every `loc(...)`, so that positions are those of this file and not of its origin."""
    pieces, kept, depth = [], 0, 0
    for token in _TOKENS.finditer(text):
        if not depth and token[0].endswith("loc(") and not token[0].startswith("//"):
            pieces.append(text[kept : token.start()])
            kept, depth = token.start(), 1
        elif depth and token[0] in ("(", ")", "loc("):
            depth += -1 if token[0] == ")" else 1
            if not depth:
                blank = re.sub(rb"[^\n]", b" ", text[kept : token.end()].encode())
                pieces.append(blank.decode())
                kept = token.end()
    return "".join(pieces) + text[kept:]


def _location(location: Any, otherwise: Location) -> Location:
    if location.is_a_file() and location.start_line:
        return Location(otherwise.file, location.start_line, location.start_col)
    return otherwise


class _Reader:
    def __init__(self, supported: Container[str], resources: Resources) -> None:
        self._supported, self._resources = supported, resources
        self.values: dict[Any, Value] = {}
        #: A block may use a value that the text defines later.
        self.uses: list[tuple[Operation, list[Any]]] = []

    def operation(self, native: Any, parent: Operation | None, outer: Location) -> Operation:
        location = _location(native.location, outer)
        if native.name not in self._supported:
            raise location.error(
                f"the operation {native.name} is not supported",
                "Rewrite it, or lower it with mlir-opt, to the operations in docs/mlir.md.",
            )
        named = re.search(r"%([\w$.-]+)\s*=\s*$", location.around()[0])
        results = [self._value(x, named[1] if named else "v", location) for x in native.results]
        attributes = {name: self._attribute(native, name, location) for name in native.attributes}
        if native.name == "memref.global":
            attributes["type"] = _type(native.attributes["type"].value, location)
        operation = Operation(native.name, location, parent, results, attributes)
        self.uses.append((operation, list(native.operands)))
        for region in native.regions:
            operation.regions.append(self._region(list(region.blocks), operation))
        if native.name in FUNCTIONS and operation.regions[0]:
            signature = native.attributes["function_type"].value
            attributes["results"] = _results(signature, location)
            # A kernel's block also has its attributions.
            is_plain = isinstance(signature, mlir.FunctionType)
            attributes["arguments"] = len(
                signature.inputs if is_plain else operation.body.arguments
            )
        return operation

    def _attribute(self, operation: Any, name: str, location: Location) -> Any:
        try:
            native = operation.attributes[name]
        except TypeError:
            raise location.error(f"the type of its {name} is not supported", _TYPES) from None
        is_resource = mlir.DenseResourceElementsAttr.isinstance(native)
        return self._resource(native, location) if is_resource else _attribute(native)

    def _resource(self, native: Any, location: Location) -> Array:
        name = str(native).removeprefix("dense_resource<").rpartition("> : ")[0]
        shaped, data = mlir.ShapedType(native.type), self._resources.read(name)
        dtype = _element(shaped, location)
        if data is None or len(data) != math.prod(shaped.shape) * dtype.size:
            cause = f"the resource {name} is missing, or does not fit its type"
            raise location.error(cause, "Print the file whole, with its constants not elided.")
        return np.frombuffer(data, dtype.numpy).reshape(shaped.shape)

    def _region(self, natives: list[Any], owner: Operation) -> list[Block]:
        blocks = {x: Block([self._argument(a, owner) for a in x.arguments]) for x in natives}
        for native, block in blocks.items():
            for each in native.operations:
                operation = self.operation(each.operation, owner, owner.location)
                operation.successors = [blocks[x] for x in each.operation.successors]
                block.operations.append(operation)
        return list(blocks.values())

    def _argument(self, native: Any, owner: Operation) -> Value:
        location = _location(native.location, owner.location)
        named = re.match(r"%([\w$.-]+)", location.around()[1])
        return self._value(native, named[1] if named else f"arg{native.arg_number}", location)

    def _value(self, native: Any, name: str, location: Location) -> Value:
        self.values[native] = value = Value(_type(native.type, location), name)
        return value


def _results(signature: Any, location: Location) -> list[Type]:
    if isinstance(signature, mlir.FunctionType):
        return [_type(each, location) for each in signature.results]
    result = str(signature).removeprefix("!llvm.func<").partition(" (")[0]
    if result == "void":
        return []
    return [_type(mlir.Type.parse(result, signature.context), location)]


def _type(native: Any, location: Location) -> Type:
    text = str(native)
    if text in _DTYPES:
        return _DTYPES[text]
    if text in ("index", "!gpu.async.token"):
        return "index" if text == "index" else "token"
    if isinstance(native, mlir.UnrankedMemRefType):
        return "unranked"
    if isinstance(native, mlir.RankedTensorType) and native.encoding is None:
        return TensorType(_element(native, location), _shape(native, location))
    if isinstance(native, mlir.VectorType) and not native.scalable:
        if math.prod(native.shape) > _MOST_LANES:
            raise location.error(f"{text} has over {_MOST_LANES} elements", "Use a loop.")
        is_index = str(native.element_type) == "index"
        return VectorType("index" if is_index else _element(native, location), tuple(native.shape))
    if not isinstance(native, mlir.MemRefType):
        raise location.error(f"the type {text} is not supported", _TYPES)
    if str(native.element_type).startswith("memref<"):
        cause = f"the type {text} is not supported: a pointer that is stored in memory escapes"
        raise location.error(cause, "Pass the inner memref as an argument or a result.")
    dtype, space = _element(native, location), str(native.memory_space).partition(" : ")[0]
    if space not in _SPACES:
        remedy = "Leave it out, or use 1, 3, 5 or #gpu.address_space."
        raise location.error(f"the memory space of {text} is not supported", remedy)

    def known(numbers: list[int]) -> tuple[int | None, ...]:
        return tuple(None if n == native.get_dynamic_size() else n for n in numbers)

    shape = _shape(native, location)
    if native.affine_map == mlir.AffineMap.get_identity(native.rank, native.context):
        return MemrefType(dtype, shape, None, 0, _SPACES[space])
    try:
        strides, offset = native.get_strides_and_offset()
    except RuntimeError:
        remedy = "Use a strided layout, or run mlir-opt --normalize-memrefs."
        raise location.error(f"the layout of {text} is not supported", remedy) from None
    return MemrefType(dtype, shape, known(strides), known([offset])[0], _SPACES[space])


def _element(shaped: Any, location: Location) -> DType:
    element = str(shaped.element_type)
    if element not in _DTYPES and element != "index":
        raise location.error(f"the type {shaped} is not supported", _TYPES)
    return _DTYPES.get(element, DType.i64)


def _shape(shaped: Any, location: Location) -> tuple[int | None, ...]:
    shape = tuple(None if n == shaped.get_dynamic_size() else n for n in shaped.shape)
    if math.prod(size or 1 for size in shape) > MOST_ELEMENTS:
        raise location.error(f"no machine has the memory for {shaped}", "Make it smaller.")
    return shape


def _attribute(native: Any) -> Any:
    """As a Python value. An enumeration gives its case's name, and anything unknown None."""
    match type(native).__name__:
        case "UnitAttr":
            return True
        case "BoolAttr" | "FloatAttr":
            return native.value
        case "StringAttr":
            return native.value_bytes.decode(errors="replace")
        case "IntegerAttr":
            return native.value if str(native.type) in (*_DTYPES, "index") else None
        case "FlatSymbolRefAttr":
            return (native.value,)
        case "SymbolRefAttr":
            return tuple(native.value)
        case "ArrayAttr":
            return [_attribute(each) for each in native]
        case "DenseI32ArrayAttr" | "DenseI64ArrayAttr" | "DenseBoolArrayAttr":
            return list(native)
        case "DenseIntElementsAttr" | "DenseFPElementsAttr":
            return _elements(native)
        case "AffineMapAttr":
            return _map(native.value)
        case "IntegerSetAttr":
            # The bindings do not open a set, but its left sides are the results of a map.
            text, relation = str(native), r" (>=|==) 0"
            sides = re.sub(relation, "", text).replace("_set<", "_map<").replace(" : ", " -> ")
            equalities = tuple(each == "==" for each in re.findall(relation, text))
            return _map(mlir.Attribute.parse(sides, native.context).value, equalities)
    case = re.fullmatch(r"#[\w.]+<(?:\w+ )?(\w+)>", str(native))
    return case and case[1]


def _elements(native: Any) -> Array | None:
    element, shape = str(native.type.element_type), native.type.shape
    dtype = _DTYPES.get("i64" if element == "index" else element)
    if dtype is None:
        return None
    if native.is_splat:
        return np.broadcast_to(np.array(native.get_splat_value().value).astype(dtype.numpy), shape)
    if dtype is DType.bool_:
        return np.array(list(native), bool).reshape(shape)
    if dtype is not DType.bf16:
        return np.array(native).astype(dtype.numpy).reshape(shape)
    # The bindings have no way to these but their text: all the bytes, or a list of numbers.
    text = str(native).removeprefix("dense<").partition(">")[0]
    if text.startswith('"0x'):
        return np.frombuffer(bytes.fromhex(text[3:-1]), dtype.numpy).reshape(shape)
    numbers = [
        np.uint32(int(x, 16) << 16).view(np.float32) if x.startswith("0x") else float(x)
        for x in re.findall(r"[\w.+-]+", text)
    ]
    return np.array(numbers, np.float32).astype(dtype.numpy).reshape(shape)


def _map(native: Any, equalities: tuple[bool, ...] = ()) -> AffineMap:
    def read(expression: Any) -> AffineExpr:
        if mlir.AffineConstantExpr.isinstance(expression):
            return int(mlir.AffineConstantExpr(expression).value)
        if mlir.AffineDimExpr.isinstance(expression):
            return "input", mlir.AffineDimExpr(expression).position
        if mlir.AffineSymbolExpr.isinstance(expression):
            return "input", native.n_dims + mlir.AffineSymbolExpr(expression).position
        name = next(name for name, kind in _AFFINE.items() if kind.isinstance(expression))
        binary = _AFFINE[name](expression)
        return name, read(binary.lhs), read(binary.rhs)

    return AffineMap(native.n_inputs, tuple(map(read, native.results)), equalities)
