"""Compiles a function in this process. LLVM aborts on an error, so prefer `workers`."""

from __future__ import annotations

import hashlib
import re
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from treadle.codegen.effort import SWITCHES, Effort, effort_for
from treadle.codegen.families import Machine, rules_of
from treadle.codegen.llvm.syntax import global_name
from treadle.codegen.lower import lower_to_llvm
from treadle.codegen.object_cache import ObjectCache
from treadle.codegen.objects import CompiledObject, ForeignCode, LlvmText
from treadle.frozen import frozen
from treadle.ir import nodes as ir
from treadle.ir import traverse
from treadle.ir.pass_runner import Passes
from treadle.targets.target import MathMode, Target

#: A host's kernel has this name in LLVM, since its own has a number that differs between models.
_NAMELESS = "treadle.kernel".ljust(64, ".")
#: Read now, because a worker may outlive an upgrade.
_SOURCE = Path(__file__).read_bytes()
_COMMENTS = re.compile(r"^  ; .*\n", re.MULTILINE)


def compile_function(
    function: ir.Function,
    target: Target,
    math: MathMode = "default",
    *,
    want_text: bool = False,
    known: ObjectCache | None = None,
) -> CompiledObject:
    seconds: list[tuple[str, float]] = []
    passes = Passes(watch=lambda name, _, taken: seconds.append((name, taken)))
    text = lower_to_llvm(function, target, math, passes)
    compiled = passes.run("llvm", _compile, function, text, target, want_text, known)
    return replace(compiled, seconds=tuple(seconds))


def _compile(
    function: ir.Function, text: str, target: Target, want_text: bool, known: ObjectCache | None
) -> CompiledObject:
    has_arrays = any(isinstance(each, ir.Allocate) for each in traverse.statements(function.body))
    module = _Module(text, target, effort_for(function, target), has_arrays)
    name, plain = function.name.encode(), replace(module, text=_COMMENTS.sub("", text))
    if function.is_kernel and function.workgroup is None and len(name) <= len(_NAMELESS):
        nameless = plain.text.replace(f" {global_name(function.name)}(", f" @{_NAMELESS}(", 1)
        code = replace(plain, text=nameless).code(known)
        # A name in ELF ends at its first zero.
        code = code.replace(_NAMELESS.encode(), name.ljust(len(_NAMELESS), b"\0"))
    else:
        code = plain.code(known)
    return module.compiled(function.name, code, want_text)


def compile_text(unit: LlvmText, target: Target, want_text: bool) -> CompiledObject:
    if isinstance(unit, ForeignCode):
        return _compile_foreign(unit, target, want_text)
    # The simulator's text has inline assembly, and for it a short compile is worth the most.
    llvm.initialize_native_asmparser()
    return compile_module(unit.name, unit.text, target, want_text, level=1)


def compile_module(
    name: str, text: str, target: Target, want_text: bool = False, level: int = 2
) -> CompiledObject:
    """LLVM's part of the work on text that Treadle emitted."""
    module = _Module(text, target, Effort(level), has_arrays=True)
    return module.compiled(name, module.code(), want_text)


@frozen
class _Module:
    text: str
    target: Target
    effort: Effort
    has_arrays: bool

    def code(self, known: ObjectCache | None = None) -> bytes:
        """What an artifact stores."""
        if known is None:
            return self._emit(rules_of(self.target).code_is_assembly)
        key = self._key()
        if (code := known.get(key)) is None:
            known.put(key, code := self.code())
        return code

    def compiled(self, name: str, code: bytes, want_text: bool) -> CompiledObject:
        # A simulator runs LLVM IR.
        llvm_ir = self.text if want_text or self.target.family.has_simulator else ""
        if rules_of(self.target).code_is_assembly:
            return CompiledObject(name, code, llvm_ir, code.decode())
        return CompiledObject(name, code, llvm_ir, self._emit(True).decode() if want_text else "")

    def _key(self) -> str:
        rules, triple = rules_of(self.target), self.target.triple
        settings = triple, rules.machine(self.target), rules.optimizes, rules.code_is_assembly
        described = f"{settings} {self.effort} {self.has_arrays}\n{self.text}"
        return hashlib.sha256(_identity() + described.encode()).hexdigest()

    def _emit(self, as_assembly: bool) -> bytes:
        rules = rules_of(self.target)
        machine = _machine(self.target.triple, rules.machine(self.target), self.effort.level)
        _switch(self.effort.switches)
        with llvm.parse_assembly(self.text, llvm.create_context()) as module:
            module.data_layout = str(machine.target_data)
            module.verify()
            if rules.optimizes:
                # Unrolling costs registers. It pays where it turns a private array into registers.
                _optimize(module, machine, unrolls=" = alloca " in self.text)
            elif self.has_arrays:
                _promote_arrays(module, machine)
            emitted: bytes = (
                machine.emit_assembly(module).encode()
                if as_assembly
                else machine.emit_object(module)
            )
            return emitted


@cache
def _identity() -> bytes:
    """Of what is done to a module's text: this file decides all of it."""
    return hashlib.sha256(llvmlite.__version__.encode() + _SOURCE).digest()


def _compile_foreign(code: ForeignCode, target: Target, want_text: bool) -> CompiledObject:
    """Unlike generated code, a user's may count on LLVM's optimizer."""
    machine = _machine(target.triple, rules_of(target).machine(target), 2)
    _switch(())
    with llvm.parse_assembly(code.text, llvm.create_context()) as module:
        if module.triple.partition("-")[0] not in ("", "unknown", target.triple.partition("-")[0]):
            raise RuntimeError(f"the module is for {module.triple}, not {target.triple}")
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
        builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2))
        builder.getModulePassManager().run(module, builder)
        text, assembly = (
            (str(module), machine.emit_assembly(module.clone())) if want_text else ("", "")
        )
        signatures = tuple(
            (each.name, tuple(str(parameter.type) for parameter in each.arguments))
            for each in module.functions
            if not each.is_declaration
            and each.linkage not in (llvm.Linkage.internal, llvm.Linkage.private)
            and not each.global_value_type.is_function_vararg
        )
        return CompiledObject(code.name, machine.emit_object(module), text, assembly, signatures)


def _optimize(module: llvm.ModuleRef, machine: llvm.TargetMachine, unrolls: bool) -> None:
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
    options.loop_unrolling = unrolls
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)


def _promote_arrays(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    """Moves into registers the private arrays that are only indexed by constants."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))


@lru_cache(1)
def _switch(on: tuple[str, ...]) -> None:
    """LLVM's options belong to the process."""
    for name in SWITCHES:
        llvm.set_option("", f"-{name}={str(name in on).lower()}")


@cache
def _machine(triple: str, described: Machine, level: int) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # To shorten chains of integer sums, it would keep a tile's products waiting, and spill them.
    llvm.set_option("", "-x86-machine-combiner=false")
    machine = llvm.Target.from_triple(triple).create_target_machine(
        cpu=described.cpu,
        features=",".join(described.features),
        opt=level,
        reloc="pic",
        codemodel=described.code_model,
        abiname=described.abi,
    )
    machine.set_asm_verbosity(True)
    return machine
