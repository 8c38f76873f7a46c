"""Has MLIR's own passes spell a parsed file with fewer kinds of operation.

Each named operation of linalg becomes a `generic`. A file whose one entry is on tensors is a model,
and keeps them. In any other, tensors become memrefs.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from iree.compiler import ir as mlir
from iree.compiler.passmanager import PassManager

from treadle.frontends.mlir.syntax import MODEL, TEMPORARY

#: What the translator of functions takes as it is.
_PLAIN = {f"linalg.{x}" for x in ("generic", "index", "yield", "fill", "copy", "matmul")}
_DECOMPOSED = {
    "linalg.softmax": "iree-codegen-decompose-softmax{use-fusion=false}",
    **dict.fromkeys(("linalg.pack", "linalg.unpack"), "iree-codegen-decompose-pack-unpack-ops"),
}
_GENERIC = "convert-elementwise-to-linalg,linalg-generalize-named-ops"
_BUFFERIZE = (
    "one-shot-bufferize{bufferize-function-boundaries allow-return-allocs-from-loops "
    "function-boundary-type-conversion=identity-layout-map},cse"
)
_USERS_OWN = "treadle.own"


def normalize(module: Any) -> bool:
    """Gives whether it is a model. A failure is an `MLIRError`."""
    for each in list(_walk(module)):
        if _is_inert(each):
            each.erase()
    operations = list(_walk(module))
    names = {each.name for each in operations}
    has_tensors = any(map(_has_tensors, operations))
    if not has_tensors and all(x in _PLAIN for x in names if x.startswith("linalg.")):
        return False
    mark = mlir.UnitAttr.get(module.context)
    steps = [
        f"func.func({x})" for x in dict.fromkeys(_DECOMPOSED[x] for x in _DECOMPOSED if x in names)
    ]
    _run(module, ",".join([*steps, _GENERIC]))
    functions = [each for each in _walk(module) if each.name == "func.func"]
    if (entry := _model_in(module, functions)) is not None:
        entry.attributes[MODEL] = mark
        return True
    for each in filter(_has_tensors, functions):
        each.attributes["sym_visibility"] = mlir.StringAttr.get("private", module.context)
    for each in _walk(module):
        if each.name in ("memref.alloc", "memref.dealloc"):
            each.attributes[_USERS_OWN] = mark
    _run(module, f"{_BUFFERIZE},linalg-generalize-named-ops")
    for each in list(_walk(module)):
        if each.name == "memref.alloc" and _USERS_OWN not in each.attributes:
            each.attributes[TEMPORARY] = mark
        elif each.name == "memref.dealloc" and _USERS_OWN not in each.attributes:
            each.erase()
    return False


def _walk(operation: Any) -> Iterator[Any]:
    """Each before those inside it, and none inside what is inert."""
    pending = [operation.operation]
    while pending:
        yield (operation := pending.pop())
        if not _is_inert(operation):
            blocks = [block for region in operation.regions for block in region.blocks]
            pending += reversed([each.operation for block in blocks for each in block.operations])


def _is_inert(operation: Any) -> bool:
    """A transform script changes no result, and torch-mlir declares a seed that few models use."""
    return bool(operation.name.startswith("transform.") or operation.name == "ml_program.global")


def _has_tensors(operation: Any) -> bool:
    if operation.name == "func.func":
        signature = operation.attributes["function_type"].value
        types = [*signature.inputs, *signature.results]
    else:
        types = [each.type for each in operation.results]
    return any(isinstance(x, mlir.RankedTensorType | mlir.UnrankedTensorType) for x in types)


def _is_public(function: Any) -> bool:
    given = function.attributes
    return "sym_visibility" not in given or given["sym_visibility"].value == "public"


def _model_in(module: Any, functions: list[Any]) -> Any:
    """Of the functions that nothing calls, the only one, or `main` or `forward`, if on tensors."""
    called = {x.attributes["callee"].value for x in _walk(module) if x.name == "func.call"}
    entries = {
        name: each
        for each in functions
        if len(each.regions[0].blocks) and _is_public(each)
        if (name := each.attributes["sym_name"].value) not in called
    }
    named = [*entries] if len(entries) == 1 else [x for x in ("main", "forward") if x in entries]
    return entries[named[0]] if named and _has_tensors(entries[named[0]]) else None


def _run(module: Any, passes: str) -> None:
    """On each module that has functions, since some passes do not look inside another."""
    for each in [x for x in _walk(module) if x.name == "builtin.module"][::-1]:
        if any(x.operation.name == "func.func" for x in each.regions[0].blocks[0].operations):
            PassManager.parse(f"builtin.module({passes})", module.context).run(each)
