"""From an MLIR file to a whole program in loop IR."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from treadle.frontends.mlir.bounds import check_bounds
from treadle.frontends.mlir.checks import on_host
from treadle.frontends.mlir.dialects import gpu
from treadle.frontends.mlir.dialects.func import results_of, run_function
from treadle.frontends.mlir.families import LOWERINGS
from treadle.frontends.mlir.hoisting import hoist
from treadle.frontends.mlir.lifetimes import track_heap
from treadle.frontends.mlir.memrefs import Memref, Root, layout_of, reach
from treadle.frontends.mlir.parallel import distribute
from treadle.frontends.mlir.syntax import CALLS, FUNCTIONS, MemrefType, Operation, Value, VectorType
from treadle.frontends.mlir.translator import Item, Translator, Vector
from treadle.frontends.mlir.unit import CONTEXT, WEIGHTS, Unit
from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir import traverse
from treadle.ir.dtypes import DType
from treadle.ir.entry import export
from treadle.ir.index import MOST_ELEMENTS, Index, Symbol
from treadle.ir.nodes import Function, Var
from treadle.ir.program import FunctionInfo, Parameter, Program
from treadle.targets.target import MathMode, Target

#: Of loops and branches. The later passes recurse too.
_DEEPEST = 200


def translate(module: Operation, target: Target, math: MathMode, checks_bounds: bool) -> Program:
    program = _program(module, Unit(target, math, checks_bounds))
    if any(_depth(each.body) > _DEEPEST for each in program.functions):
        raise RecursionError
    return program


def _depth(block: ir.Block) -> int:
    return max((1 + _depth(inner) for x in block for inner in traverse.blocks(x)), default=0)


def _program(module: Operation, unit: Unit) -> Program:
    exported: dict[str, tuple[Function, FunctionInfo[Index]]] = {}
    for function in _entries(module):
        if (name := function["sym_name"]) in exported:
            raise function.location.error(f"another module has a @{name} too", "Rename one.")
        exported[name] = _export(unit, function)
    for each in module.walk():
        if "gpu.kernel" in each.attributes and each.regions[0] and each not in unit.launched:
            _check_kernel(Unit(unit.target, unit.math, unit.checks_bounds), each)
    if not exported:
        cause = "there is no function to call"
        remedy = "Add a public func.func, or of several on tensors, name one main."
        raise module.location.error(cause, remedy)
    for host in unit.hosts:
        check_bounds(unit, host.body, {})
    bodies = [track_heap(unit, host.body) for host in unit.hosts]
    bodies = [hoist(unit, each) for each in bodies]
    lowering = LOWERINGS[unit.target.family]
    bodies = [on_host(unit, distribute(unit, lowering.spread_nest, each)) for each in bodies]
    bodies = [lowering.finish_host(unit, each) for each in bodies]
    bodies += [lowering.finish_kernel(unit, kernel.body) for kernel in unit.kernels.values()]
    originals = *unit.hosts, *unit.kernels.values()
    functions = [replace(each, body=body) for each, body in zip(originals, bodies, strict=True)]
    return Program(
        functions=(*functions, *unit.helpers.values(), *(entry for entry, _ in exported.values())),
        inputs=(),
        outputs=(),
        weights=tuple(unit.weights),
        weight_bytes=unit.weight_bytes,
        checks=tuple(unit.checks),
        sites=tuple(unit.sites),
        exports=tuple(info for _, info in exported.values()),
    )


def _entries(module: Operation) -> Iterator[Operation]:
    """The host's public functions, but for helpers that make sense only where they are used."""
    called = {each.lookup("callee") for each in module.walk() if each.name in CALLS}
    for each in module.walk():
        is_defined = each.name in FUNCTIONS and each.regions[0]
        is_public = each.attributes.get("sym_visibility", "public") == "public"
        if is_defined and is_public and each.parent and each.parent.name != "gpu.module":
            types = [x.type for x in each.body.arguments]
            is_plain = not any(x == "unranked" or isinstance(x, VectorType) for x in types)
            is_callable = is_plain and all(map(_is_scalar, results_of(each)))
            if each not in called or (is_callable and not _needs_device(each, set())):
                yield each


def _is_scalar(value: Value) -> bool:
    return isinstance(value.type, DType) or value.type == "index"


def _needs_device(op: Operation, seen: set[Operation]) -> bool:
    if op in seen or op.name == "gpu.launch":
        return False
    seen.add(op)
    inner = [each for region in op.regions for block in region for each in block.operations]
    inner += [op.lookup("callee")] if op.name in CALLS else []
    return op.name in gpu.DEVICE_ONLY or any(_needs_device(each, seen) for each in inner)


def _export(unit: Unit, function: Operation) -> tuple[Function, FunctionInfo[Index]]:
    t, name = Translator(unit, function), unit.symbol(function["sym_name"])
    if not all(map(_is_scalar, results_of(function))):
        cause = f"@{function['sym_name']} returns a memref or a vector, which a caller cannot take"
        raise t.error(cause, "Pass the memref in, to be written in place, or make it private.")
    values = function.body.arguments
    arguments = [_argument(t, each) for each in values]
    returned = run_function(t, function, arguments)
    results = [ex.as_expr(each) for each in returned if not isinstance(each, Memref | Vector)]
    pointers = [Var(ir.pointer_to(each.type.dtype), "result") for each in results]
    for pointer, result in zip(pointers, results, strict=True):
        t.b.store(pointer, 0, result)

    written = {leaf for root in unit.written for leaf in root.leaves()}
    variables: list[Var | Symbol] = []
    parameters: list[Parameter[Index]] = []
    sizes: dict[Symbol, None] = {}
    for value, each in zip(values, arguments, strict=True):
        if isinstance(each, Memref):
            variables.append(each.pointer)
            layout = each.shape, each.strides, each.root in written
            parameters.append(Parameter(value.name, each.dtype, *layout))
            sizes |= {x: None for x in (*each.shape, *each.strides) if isinstance(x, Symbol)}
        else:
            assert isinstance(each, Var | Symbol)
            variables.append(each)
            parameters.append(Parameter(value.name, ex.as_expr(each).type.dtype))
    signature = CONTEXT, *variables, *pointers, *sizes, WEIGHTS
    unit.hosts.append(body := Function(name, signature, t.finish(), ir.I64))
    dimensions = [x for each in parameters for x in each.shape or () if isinstance(x, Symbol)]
    limits = [(MOST_ELEMENTS - x, f"{x} is over {MOST_ELEMENTS}.") for x in dimensions]
    entry, info = export(body, parameters, limits, [each.type.dtype for each in results])
    return entry, replace(info, name=function["sym_name"])


def _argument(t: Translator, value: Value) -> Item:
    type_, name = value.type, value.name
    if isinstance(type_, DType):
        return Var(ir.Type(type_), name)
    if type_ == "index":
        return Symbol(name, low=None)
    if not isinstance(type_, MemrefType):
        raise t.error(f"a caller cannot give %{name}", "Make it a number or a ranked memref.")
    if any(each is not None and each < 0 for each in type_.strides or ()):
        raise t.error(f"%{name} has a negative stride", "Reverse the indices in its place.")
    axes = [("shape", type_.shape), ("strides", type_.strides or ())]
    open_ = [
        Symbol(f"{name}.{x}[{n}]") for x, all_ in axes for n, k in enumerate(all_) if k is None
    ]
    offset, shape, strides = layout_of(replace(type_, offset=type_.offset or 0), iter(open_))
    for size in shape:
        t.unit.ranges.note(size, 0, MOST_ELEMENTS)
    pointer = Var(ir.pointer_to(type_.dtype), name)
    whole = Memref.dense(pointer, Root(), (reach(shape, strides),))
    t.unit.extents[pointer] = whole.capacity * type_.dtype.size
    # A caller's array that is written has no two elements in one place.
    return replace(whole, base=-offset).laid_out(offset, shape, strides, is_distinct=True)


def _check_kernel(unit: Unit, kernel: Operation) -> None:
    """One that nothing launches gets no code, but its faults are still reported."""
    t = Translator(unit, kernel)
    arguments = [_argument(t, each) for each in kernel.body.arguments[: kernel["arguments"]]]
    gpu.run_kernel(t, kernel, (1, 1, 1), (1, 1, 1), arguments)
