"""Compiles a function in this process. LLVM aborts on an error, so prefer `workers`."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from functools import cache

import llvmlite.binding as llvm

from treadle.codegen.gpu_backend import compile_kernel
from treadle.codegen.lower import lower_to_llvm
from treadle.codegen.objects import CompiledObject, ForeignCode
from treadle.ir import abi, traverse
from treadle.ir import nodes as ir
from treadle.ir.pass_runner import Passes
from treadle.targets.processors import Toolchain, architecture_of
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
    if target.gpu:
        return compile_kernel(function.name, text, target, want_text)
    kinds = Counter(map(type, traverse.statements(function.body)))
    allocates = ir.Allocate in kinds
    steps = kinds[ir.Launch] + kinds[ir.Return]
    is_long_entry = function.name == abi.ENTRY and steps > _MOST_OPTIMIZED_STEPS
    toolchain = architecture_of(target).toolchain
    machine = _machine(target.triple, target.features, toolchain, 0 if is_long_entry else 2)

    def prepared() -> llvm.ModuleRef:
        """Emitting changes a module, so each output needs its own."""
        module = llvm.parse_assembly(text, llvm.create_context())
        module.data_layout = str(machine.target_data)
        module.verify()
        if allocates:
            _promote_arrays(module, machine)
        return module

    with prepared() as module:
        code = machine.emit_object(module)
    if not want_text:
        # The simulator runs the Vector Engine's LLVM IR.
        return CompiledObject(function.name, code, text if target.is_vector_engine else "")
    with prepared() as module:
        return CompiledObject(function.name, code, text, machine.emit_assembly(module))


def compile_foreign(code: ForeignCode, target: Target, *, want_text: bool) -> CompiledObject:
    """Unlike generated code, a user's may count on LLVM's optimizer."""
    machine = _machine(target.triple, target.features, architecture_of(target).toolchain)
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


def _promote_arrays(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    """Moves into registers the private arrays that are only indexed by constants."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))


@cache
def _machine(
    triple: str, features: frozenset[str], toolchain: Toolchain, level: int = 2
) -> llvm.TargetMachine:
    """Names no processor, as that would bring in features which the target does not list."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # To shorten chains of integer sums, it would keep a tile's products waiting, and spill them.
    llvm.set_option("", "-x86-machine-combiner=false")
    machine = llvm.Target.from_triple(triple).create_target_machine(
        cpu=toolchain.llvm_cpu,
        features=",".join(f"+{feature}" for feature in sorted(features)),
        opt=level,
        reloc="pic",
        codemodel="small",
        abiname=toolchain.abi,
    )
    machine.set_asm_verbosity(True)
    return machine
