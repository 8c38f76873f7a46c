"""Compiles a function in this process. LLVM aborts on an error, so prefer `workers`."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from functools import cache

import llvmlite.binding as llvm

from treadle.codegen.families import Machine, rules_of
from treadle.codegen.lower import lower_to_llvm
from treadle.codegen.objects import CompiledObject, ForeignCode, LlvmText
from treadle.ir import abi, traverse
from treadle.ir import nodes as ir
from treadle.ir.pass_runner import Passes
from treadle.targets.target import MathMode, Target

#: LLVM's optimizations take quadratic time in an entry with more launches and checks than this,
#: and they only save nanoseconds between two kernels.
_MOST_OPTIMIZED_STEPS = 300


def compile_function(
    function: ir.Function, target: Target, math: MathMode = "default", *, want_text: bool = False
) -> CompiledObject:
    seconds: list[tuple[str, float]] = []
    passes = Passes(watch=lambda name, _, taken: seconds.append((name, taken)))
    text = lower_to_llvm(function, target, math, passes)
    compiled = passes.run("llvm", _compile, function, text, target, want_text)
    return replace(compiled, seconds=tuple(seconds))


def _compile(function: ir.Function, text: str, target: Target, want_text: bool) -> CompiledObject:
    kinds = Counter(map(type, traverse.statements(function.body)))
    steps = kinds[ir.Launch] + kinds[ir.Return]
    level = 0 if function.name == abi.ENTRY and steps > _MOST_OPTIMIZED_STEPS else 2
    return compile_module(function.name, text, target, want_text, level, ir.Allocate in kinds)


def compile_text(unit: LlvmText, target: Target, want_text: bool) -> CompiledObject:
    if isinstance(unit, ForeignCode):
        return _compile_foreign(unit, target, want_text)
    # The simulator's text has inline assembly, and for it a short compile is worth the most.
    llvm.initialize_native_asmparser()
    return compile_module(unit.name, unit.text, target, want_text, level=1)


def compile_module(
    name: str,
    text: str,
    target: Target,
    want_text: bool = False,
    level: int = 2,
    has_arrays: bool = True,
) -> CompiledObject:
    """LLVM's part of the work on text that Treadle emitted."""
    rules = rules_of(target)
    machine = _machine(target.triple, rules.machine(target), level)

    def prepared() -> llvm.ModuleRef:
        """Emitting changes a module, so each output needs its own."""
        module = llvm.parse_assembly(text, llvm.create_context())
        module.data_layout = str(machine.target_data)
        module.verify()
        if rules.optimizes:
            # Unrolling costs registers. It pays where it turns a private array into registers.
            _optimize(module, machine, unrolls=" = alloca " in text)
        elif has_arrays:
            _promote_arrays(module, machine)
        return module

    # A simulator runs LLVM IR.
    llvm_ir, assembly = text if want_text or target.family.has_simulator else "", ""
    if want_text or rules.code_is_assembly:
        with prepared() as module:
            assembly = machine.emit_assembly(module)
    if rules.code_is_assembly:
        return CompiledObject(name, assembly.encode(), llvm_ir, assembly)
    with prepared() as module:
        return CompiledObject(name, machine.emit_object(module), llvm_ir, assembly)


def _compile_foreign(code: ForeignCode, target: Target, want_text: bool) -> CompiledObject:
    """Unlike generated code, a user's may count on LLVM's optimizer."""
    machine = _machine(target.triple, rules_of(target).machine(target), 2)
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
