"""The whole pipeline, from a model's source to a loaded artifact."""

from __future__ import annotations

import textwrap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

from treadle.artifact.files import StrPath
from treadle.codegen.workers import Compiler
from treadle.driver.compilation import Build, Compilation, Progress
from treadle.driver.front_halves import program_of
from treadle.driver.options import Options, checked, target_of, with_records
from treadle.driver.specialization import specialize
from treadle.errors import CompileFailure, InternalError
from treadle.frontends.binding import Binding
from treadle.frontends.source import ModelLike, Source, open_source
from treadle.ir.pass_runner import Watch
from treadle.ir.program import Program
from treadle.module import Module, resolve_threads
from treadle.runtime import check_device
from treadle.targets import parse_target


def compile(
    model: ModelLike,
    target: str = "cpu",
    device: str | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    threads: int | None = None,
    precision: str = "f32",
    math: str = "default",
    *,
    weights: str | None = None,
    example_inputs: object = None,
    vectorize: bool = True,
    debug: bool = False,
    tuning_records: StrPath | None = None,
    bounds_checks: bool = True,
    state: bool = False,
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
    With `state`, an ONNX decoder keeps its past inputs in a `Module.state`, and updates them there.

    `weights` is "q8", "q4", "f16" or "bf16", and rounds a float model's matrices and embeddings to
    that format. Products by "q8" and "q4" may round their activations to 8 bits too.

    `model` may also be PyTorch's `ExportedProgram`, or an `nn.Module` with a tuple or a dict of
    `example_inputs`. The result has a copy of the weights as they are now.
    """
    check_device(device, parse_target(target))
    resolve_threads(threads, parse_target(target))
    options = Options(
        target, input_shapes, precision, math, bool(vectorize), bool(debug), bool(bounds_checks)
    )
    options = replace(options, weights=weights)
    options, source = with_records(options, tuning_records), open_source(model, example_inputs)

    def module_for(binding: Binding) -> Module:
        binding = replace(binding, keeps_state=bool(state))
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
    run = Compilation(source.name, checked(options, target_of(options)), progress, dump, watch)
    try:
        return run.build(source.fingerprint(), partial(program_of, source))
    except CompileFailure:
        raise
    except InternalError as error:  # It came before there was any loop IR to save.
        cause = "\n".join([str(error).strip(), *getattr(error, "__notes__", ())])
        what = f"cannot compile {run.name} for {run.target.name}, in the pass {run.passes.current}"
        remedy = "Please report it, with the model that `treadle reduce` makes of yours."
        details = textwrap.indent(f"{cause}\nThis is a fault in Treadle. {remedy}", "  ")
        raise CompileFailure(f"{what}\n{details}", cause) from error


def build_program(
    program: Program,
    options: Options,
    compiler: Compiler,
    *,
    dump: Collection[str] = (),
    watch: Watch | None = None,
) -> Build:
    """For what is loop IR already. It is not cached."""
    return Compilation("loop IR", options, None, dump, watch).build_uncached(program, compiler)


def peak_module(
    target: str, threads: int, steps: int | None = None, *, of_bytes: bool = False
) -> Module:
    """A module whose one kernel runs at the peak rate of multiply-adds, in f32 or `of_bytes`."""
    run = Compilation("peak", Options(target))
    built = run.build(f"peak {steps} {of_bytes}", partial(_peak_program, steps, of_bytes))
    return Module(built.artifact, threads)


def _peak_program(steps: int | None, of_bytes: bool, run: Compilation) -> Program:
    from treadle.kernels.cpu.peak import peak_program  # A cache hit has no use for it.

    return peak_program(run.target, steps, of_bytes=of_bytes)
