"""LLVM's optimizer and back end, for a device kernel."""

from __future__ import annotations

from functools import cache

import llvmlite.binding as llvm

from treadle.codegen.objects import CompiledObject
from treadle.targets.target import Target

#: The oldest PTX that has every chip of the table. It needs the driver of CUDA 11.8.
_PTX = "+ptx78"
#: LLVM would join two multiply-adds of f16 into v_dot2_f32_f16, which flushes subnormal numbers.
_NO_HALF_DOT = "-dot10-insts"


def compile_kernel(name: str, text: str, target: Target, want_text: bool) -> CompiledObject:
    """The code is PTX, or an AMD object that is still to be linked."""
    machine = _machine(target)

    def optimized() -> llvm.ModuleRef:
        module = llvm.parse_assembly(text, llvm.create_context())
        module.data_layout = str(machine.target_data)
        module.verify()
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
        # Unrolling costs registers. It pays where it turns a private array into registers.
        options.loop_unrolling = " = alloca " in text
        passes = llvm.create_pass_builder(machine, options)
        passes.getModulePassManager().run(module, passes)
        return module

    is_ptx, assembly = target.triple.startswith("nvptx"), ""
    if is_ptx or want_text:
        with optimized() as module:
            assembly = machine.emit_assembly(module)
    if is_ptx:
        return CompiledObject(name, assembly.encode(), text, assembly)
    with optimized() as module:
        return CompiledObject(name, machine.emit_object(module), text, assembly)


@cache
def _machine(target: Target) -> llvm.TargetMachine:
    assert target.gpu
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = [_PTX]
    if target.gpu.vendor == "amd":
        settings = [setting[-1] + setting[:-1] for setting in sorted(target.features)]
        features = [f"+wavefrontsize{target.gpu.wave_size}", _NO_HALF_DOT, *settings]
    machine = llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=",".join(features), opt=2, reloc="pic", codemodel="default"
    )
    machine.set_asm_verbosity(True)
    return machine
