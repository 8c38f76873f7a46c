"""The back half of every compile: from a `Program`, wherever it came from, to an artifact."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from treadle.artifact.writer import Code, Output, Writer
from treadle.codegen.device import device_kernels
from treadle.codegen.families import host_of, rules_of
from treadle.codegen.objects import CompiledObject
from treadle.codegen.polls import kernel_with_polls, with_polls
from treadle.codegen.reproducer import verify_program
from treadle.codegen.support import support_functions
from treadle.codegen.workers import Compiler, Workers
from treadle.driver import foreign
from treadle.ir.nodes import Function
from treadle.ir.program import Program
from treadle.system.collector import collect_now
from treadle.targets import MathMode, Target


def emit(
    file: Output,
    program: Program,
    target: Target,
    math: MathMode,
    compiler: Compiler,
    report: Callable[[str, float], None] = lambda stage, done: None,
    want_text: bool = False,
) -> list[CompiledObject]:
    """Writes the artifact, and gives the program's objects."""
    rules, host = rules_of(target), host_of(target)
    verify_program(program, target, math)
    on_host, on_device = host_and_device_functions(program, target)
    linker = rules.find_linker() if on_device else None
    needs_support = program.is_whole and host is target

    kernels = compiler.submit(on_device, target, math, want_text=want_text)
    own = compiler.submit(on_host, host, math, want_text=want_text)
    imports = [compiler.submit([each], host, math) for each in foreign.modules(program)]
    support = compiler.submit(support_functions(host) if needs_support else (), host, "default")
    longest = kernels if on_device else own

    collect_now()  # The graph goes, and with it the weights that were folded into others.
    writer = Writer(file, program)
    report("Packing weights", 0.45)
    # While the workers compile.
    writer.write_weights(lambda done: report("Packing weights", 0.45 + 0.35 * done))
    foreign.blame_intrinsics(program, longest)
    longest.result(lambda done, total: report("Generating code", 0.8 + 0.2 * done / total))
    objects = foreign.with_imports(program, host, own.result(), imports)
    code = Code(
        _by_name(objects),
        _by_name(support.result()),
        {each.name: each.llvm_ir for each in own.result() if host.family.has_simulator},
        device_kernels(on_device, kernels.result(), linker),
        rules.kernel_suffix,
        None if host is target else host.triple,
    )
    writer.write_code(code, target, math)
    return objects + kernels.result()


def start_support(workers: Workers, target: Target) -> None:
    """Starts on the native runtime, which does not depend on the program."""
    if host_of(target) is target:
        workers.start_early(support_functions(target), target, "default")


def start_early(workers: Workers, target: Target, math: MathMode, function: Function) -> None:
    """Starts on a kernel, or on what one calls, as `emit` will want it compiled."""
    if function.workgroup is not None:
        workers.start_early([function], target, math)
    else:
        polled = kernel_with_polls(function) if rules_of(target).polls else function
        workers.start_early([polled], host_of(target), math)


def host_and_device_functions(
    program: Program, target: Target
) -> tuple[list[Function], list[Function]]:
    """As they are compiled, which is with polls. Any other change belongs in a family's `legalize`,
    or what `start_early` compiled would go unused.
    """
    polls = program.is_whole and rules_of(target).polls
    functions = with_polls(program) if polls else program.functions
    on_host = [each for each in functions if each.workgroup is None]
    return on_host, [each for each in functions if each.workgroup is not None]


def _by_name(objects: Iterable[CompiledObject]) -> dict[str, bytes]:
    return {each.name: each.code for each in objects}
