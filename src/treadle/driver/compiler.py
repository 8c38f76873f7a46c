"""The whole pipeline, from a model's source to a loaded artifact."""

from __future__ import annotations

import logging
import textwrap
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import BinaryIO, TypeAlias, cast

from treadle import artifact
from treadle.artifact import Artifact, cache
from treadle.artifact.files import StrPath
from treadle.codegen.workers import CompiledObject, Workers
from treadle.driver.options import Options, checked, target_of, with_records
from treadle.driver.specialization import specialize
from treadle.errors import CompileFailure, InputError, InternalError
from treadle.frontends.binding import Binding
from treadle.frontends.mlir.text import MlirFile
from treadle.frontends.source import ModelLike, Source, open_source
from treadle.ir.pass_runner import Passes, Watch
from treadle.ir.program import Program
from treadle.module import Module, resolve_threads
from treadle.runtime import check_device
from treadle.targets import MathMode, Target, host_target, parse_target

__all__ = ["compile"]

#: Is told the stage that is starting, and the fraction of the whole compile that is done.
Progress: TypeAlias = Callable[[str, float], None]

_log = logging.getLogger(__name__)

DUMPS = ("graph", "ir", "ll", "asm")


@dataclass(frozen=True)
class Build:
    artifact: Artifact
    dumps: dict[str, str] = field(default_factory=dict)


def compile(
    model: ModelLike,
    target: str = "cpu",
    device: str | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    threads: int | None = None,
    precision: str = "f32",
    math: str = "default",
    *,
    example_inputs: object = None,
    vectorize: bool = True,
    debug: bool = False,
    tuning_records: StrPath | None = None,
    bounds_checks: bool = True,
) -> Module:
    """Compiles a model to native code, or takes the result from the compile cache.

    `model` is the path of an ONNX or .mlir file, a `ModelProto` or its bytes, "zoo:NAME" or
    "hf://ORG/REPO/FILE". `input_shapes` fixes dimensions that the model leaves open; the others may
    differ from run to run. `math` is "strict", "default" or "fast". For a GPU's target or "ve",
    `device="sim"` runs the model in the simulator. On a GPU, "sim:check" adds costly checks, and
    `precision="f16"` rounds the operands of f32 products to f16, while sums stay in f32.
    For a CPU, "bf16" does the same, the code is scalar without `vectorize`, and with `debug`
    kernels check their accesses, say when they start, and have symbols. `tuning_records` is a
    file from `treadle.tune`. Without `bounds_checks`, MLIR's accesses are taken to be in bounds.

    `model` may also be PyTorch's `ExportedProgram`, or an `nn.Module` with a tuple or a dict of
    `example_inputs`. The result has a copy of the weights as they are now.
    """
    check_device(device, parse_target(target))
    resolve_threads(threads, parse_target(target))
    options = Options(
        target, input_shapes, precision, math, bool(vectorize), bool(debug), bool(bounds_checks)
    )
    options, source = with_records(options, tuning_records), open_source(model, example_inputs)

    def module_for(binding: Binding) -> Module:
        return Module(build(source, replace(options, binding=binding)).artifact, threads, device)

    return specialize(module_for, source.initialized_inputs(), parse_target(target), threads)


def build(
    source: Source,
    options: Options,
    *,
    progress: Progress | None = None,
    dump: Collection[str] = (),
    watch: Watch | None = None,
) -> Build:
    """`dump` names the stages whose text is wanted. That, or a `watch`, means compiling afresh."""
    target, math = target_of(options), cast(MathMode, options.math)
    options = checked(options, target)
    if isinstance(source, MlirFile):
        _check_for_mlir(source, options, dump)
    elif not options.bounds_checks:
        raise InputError(
            f"only MLIR's bounds checks can be turned off, and {source.name} is a model."
        )
    passes = Passes(options.disabled_passes, watch)
    dumps: dict[str, str] = {}
    start, stages = time.perf_counter(), []

    def report(stage: str, done: float) -> None:
        if stage not in stages:
            stages.append(stage)
            _log.debug("%r at %.2f s: %s", source.name, time.perf_counter() - start, stage)
        if progress:
            progress(stage, done)

    def planned() -> Program:
        if isinstance(source, MlirFile):
            return passes.run("kernels", source.translate, target, math, options.bounds_checks)
        # Imported here, while the workers start, because a cache hit needs none of them.
        from treadle.graph import text
        from treadle.graph.passes import optimize
        from treadle.kernels.choices import Tuning
        from treadle.plan.program import plan

        model = passes.run("import", source.load, options.input_shapes, options.binding)
        report("Optimizing the graph", 0.2)
        model = optimize(model, math, passes)
        if "graph" in dump:
            dumps["graph"] = text.show(model)
        report("Building kernels", 0.3)
        tuning, probed = Tuning(options.picks), options.probed
        return plan(model, target, math, options.precision, passes, tuning=tuning, probed=probed)

    def compile_into(file: BinaryIO) -> None:
        with Workers() as workers, _naming_the_pass(passes, source.name, target):
            report("Reading the model", 0.0)
            program = planned()
            arguments = file, program, target, math, workers, report, bool(dump)
            objects = passes.run("llvm", _emit, *arguments)
            if dump:
                dumps.update(_texts(program, objects))

    settings = {**vars(options), "target": None, "binding": options.binding.fingerprint()}
    key = cache.key(source.fingerprint(), settings, target)
    built = (
        cache.build_uncached(compile_into)
        if watch
        else cache.get_or_build(key, compile_into, rebuild=bool(dump))
    )
    outcome = "Compiled %r for %s in %.2f s" if stages else "Found %r for %s in the cache in %.2f s"
    _log.info(outcome, source.name, target.name, time.perf_counter() - start)
    return Build(built, {stage: dumps[stage] for stage in dump})


def build_program(
    program: Program,
    options: Options,
    workers: Workers,
    *,
    dump: Collection[str] = (),
    watch: Watch | None = None,
) -> Build:
    """The second half of `build`, for what is loop IR already. It is not cached."""
    target, math, passes = target_of(options), cast(MathMode, options.math), Passes(watch=watch)
    dumps: dict[str, str] = {}

    def compile_into(file: BinaryIO) -> None:
        arguments = file, program, target, math, workers, lambda *_: None, bool(dump)
        objects = passes.run("llvm", _emit, *arguments)
        dumps.update(_texts(program, objects) if dump else {})

    return Build(cache.build_uncached(compile_into), {stage: dumps[stage] for stage in dump})


def peak_module(name: str, threads: int, steps: int | None = None) -> Module:
    """A module whose one kernel runs at the peak rate of multiply-adds."""
    target = parse_target(name)

    def compile_into(file: BinaryIO) -> None:
        from treadle.kernels.cpu.peak import peak_program

        with Workers() as workers:
            _emit(file, peak_program(target, steps), target, "default", workers, lambda *_: None)

    return Module(
        cache.get_or_build(cache.key("peak", {"steps": steps}, target), compile_into), threads
    )


def _emit(
    file: BinaryIO,
    program: Program,
    target: Target,
    math: MathMode,
    workers: Workers,
    report: Progress,
    want_text: bool = False,
) -> list[CompiledObject]:
    """Writes the artifact. The workers compile while this process packs the weights."""
    from treadle.codegen.device import PendingKernels
    from treadle.codegen.polls import with_polls
    from treadle.codegen.reproducer import verify_calls
    from treadle.codegen.support import support_functions

    verify_calls(program.functions, target, math, is_whole=program.is_whole)
    host = host_target() if target.gpu else target
    on_host = [each for each in with_polls(program, target) if each.workgroup is None]
    on_device = [each for each in program.functions if each.workgroup is not None]
    kernels = PendingKernels(workers, on_device, target, math, want_text)
    code = workers.submit(on_host, host, math, want_text=want_text)
    needs_support = program.is_whole and not target.gpu
    support = workers.submit(support_functions(target) if needs_support else (), host, "default")

    def compiled(done: int, total: int) -> None:
        report("Generating code", 0.6 + 0.4 * done / total)

    report("Packing weights", 0.45)
    artifact.write(
        file,
        program,
        target,
        math,
        lambda: [(each.name, each.code) for each in code.result(None if on_device else compiled)],
        lambda: [(each.name, each.code) for each in support.result()],
        lambda: kernels.result(compiled),
        lambda: [(each.name, each.llvm_ir) for each in code.result()],
    )
    return code.result() + kernels.objects()


@contextmanager
def _naming_the_pass(passes: Passes, model: str, target: Target) -> Iterator[None]:
    """For a fault that comes before there is any loop IR to save."""
    try:
        yield
    except CompileFailure:
        raise
    except InternalError as error:
        cause = "\n".join([str(error).strip(), *getattr(error, "__notes__", ())])
        heading = f"cannot compile {model} for {target.name}, in the pass {passes.current}"
        remedy = "Please report it, with the model that `treadle reduce` makes of yours."
        details = textwrap.indent(f"{cause}\nThis is a fault in Treadle. {remedy}", "  ")
        raise CompileFailure(f"{heading}\n{details}", cause) from error


def _texts(program: Program, objects: Sequence[CompiledObject]) -> dict[str, str]:
    from treadle.ir.text import show

    return {
        "ir": show(program.functions),
        "ll": "\n".join(each.llvm_ir for each in objects),
        "asm": "\n".join(each.assembly for each in objects),
    }


def _check_for_mlir(source: MlirFile, options: Options, dump: Collection[str]) -> None:
    for is_asked, what, remedy in (
        (options.input_shapes, "input shapes", "Write the sizes in its memref types."),
        (options.precision != "f32", "a precision", "Write the types that it should use."),
        (options.debug, "a debug build", "Its accesses are checked without one."),
        ("graph" in dump, "the dump of a graph", "Dump ir, ll or asm."),
    ):
        if is_asked:
            raise InputError(f"{source.name} is MLIR, which cannot have {what}. {remedy}")
