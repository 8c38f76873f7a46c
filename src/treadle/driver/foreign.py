"""Finds the user's mistake where a program names intrinsics, calls out, or imports LLVM IR."""

from __future__ import annotations

import re
from collections.abc import Sequence

from treadle.codegen.llvm.syntax import type_of
from treadle.codegen.objects import CompiledObject, ForeignCode
from treadle.codegen.workers import Pending
from treadle.errors import InternalError
from treadle.ir import nodes as ir
from treadle.ir import packed, traverse
from treadle.ir.program import Program
from treadle.objects.linker import link
from treadle.schedule.refusals import refusal
from treadle.system.calls import c_function
from treadle.targets import Target, host_target

_IMPORT = "import LLVM IR"


def modules(program: Program) -> list[ForeignCode]:
    texts = enumerate(program.imports)
    return [ForeignCode(f"{program.functions[0].name}.import{n}", text) for n, text in texts]


def blame_intrinsics(program: Program, pending: Pending) -> None:
    """If LLVM fails where there are intrinsics that the user named, those are the likely cause."""
    intrinsics = [name for name in program.externs if name.startswith("llvm.")]
    if intrinsics and (cause := pending.failure()):
        remedy = "Check the name, the types of the arguments, and that the target has it."
        source = program.externs[intrinsics[0]]
        raise refusal(f"call {', '.join(intrinsics)}", _gist(cause), remedy, source)


def with_imports(
    program: Program, target: Target, own: list[CompiledObject], imports: Sequence[Pending]
) -> list[CompiledObject]:
    """Adds the objects of `modules`. Where two define a function, the linker takes the later."""
    if not program.externs and not imports:
        return own
    # Another machine's own linker must find what is wrong.
    objects, is_loadable = list(own), target.triple == host_target().triple
    for pending, source in zip(imports, program.imports.values(), strict=True):
        if cause := pending.failure():
            raise refusal(_IMPORT, _gist(cause), "Give a whole module, for this target.", source)
        objects += pending.result()
        if is_loadable:
            _check_import(objects[-1], own, source)
    if is_loadable:
        _check_symbols(program, objects)
    _check_calls(program, objects)
    return objects


def _check_import(imported: CompiledObject, own: Sequence[CompiledObject], source: str) -> None:
    try:
        exports = link([imported.code]).exports
    except InternalError as error:
        remedy = "Use no global variables, other than constants."
        raise refusal(_IMPORT, f"It cannot be loaded: {error}.", remedy, source) from None
    if twice := [each.name for each in own if each.name in exports]:
        cause = f"{min(twice)} is also the name of the kernel."
        raise refusal(_IMPORT, cause, "Rename one.", source)


def _check_symbols(program: Program, objects: Sequence[CompiledObject]) -> None:
    for name in link([each.code for each in objects]).imports:
        if not c_function(name) and not name.startswith(packed.PREFIX):
            raise refusal(
                f"call {name}",
                "The symbol is undefined: it is not in the C library, or in any imported LLVM IR.",
                'Attach its definition with s[T].pragma(axis, "import_llvm", text). '
                'It must not be static, and in C++ it needs extern "C".',
                program.externs.get(name, ""),
            )


def _check_calls(program: Program, objects: Sequence[CompiledObject]) -> None:
    """Compares calls with the imported functions that they reach, which a linker does not."""
    signatures = {name: types for each in objects for name, types in each.signatures}
    for call in (x for each in program.functions for x in traverse.statements(each.body)):
        if isinstance(call, ir.Call) and isinstance(name := call.callee, str):
            given = [type_of(each.type) for each in call.arguments]
            wanted = signatures.get(name, given)
            if len(given) != len(wanted) or not all(map(_arrives, given, wanted)):
                cause = f"It takes ({', '.join(wanted)}), but is given ({', '.join(given)})."
                remedy = "Pass one argument of each type. Sizes and strides are int32 until astype."
                raise refusal(f"call {name}", cause, remedy, program.externs.get(name, ""))


def _arrives(given: str, wanted: str) -> bool:
    """A C compiler may spell a vector parameter in many ways, so only scalars are judged."""
    if given.startswith("<") or wanted.startswith("<"):
        return True
    have, need = _integer_bits(given), _integer_bits(wanted)
    return have >= need if have and need else given == wanted


def _integer_bits(type_: str) -> int | None:
    return 64 if type_ == "ptr" else int(type_[1:]) if re.fullmatch(r"i\d+", type_) else None


def _gist(cause: str) -> str:
    """LLVM's message, without the traceback that may lead up to it."""
    lines = cause.rpartition("RuntimeError: ")[2].strip().splitlines()
    return "LLVM says: " + "\n  ".join(lines[:4])
