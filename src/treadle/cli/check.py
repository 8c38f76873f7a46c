"""`treadle check`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import inf, prod
from typing import TYPE_CHECKING, Any

from typer import Exit

from treadle.cli import options
from treadle.cli.terminal import say, say_table
from treadle.data.shapes import format_shape

if TYPE_CHECKING:
    from treadle.artifact.formula import Formula
    from treadle.debug.check import Comparison, Difference
    from treadle.debug.fragility import Fragility
    from treadle.debug.locate import Diagnosis, Step
    from treadle.driver.options import Options
    from treadle.ir.dtypes import Array
    from treadle.ir.program import FunctionInfo
    from treadle.module import Module


@options.spread
def command(
    model: options.ModelOrLoops,
    flags: options.Flags,
    running: options.Running,
    tolerance: options.Tolerance = None,
) -> None:
    """Compare a compiled model with the NumPy evaluator, and name the first kernel that differs."""
    from treadle.cli import steps
    from treadle.data.calls import example_arguments
    from treadle.data.given import read_given
    from treadle.debug.check import compare, tolerance_for, tolerance_of
    from treadle.debug.fragility import Evaluation
    from treadle.debug.locate import diagnose
    from treadle.driver.front_halves import model_of
    from treadle.driver.options import Options
    from treadle.frontends.source import is_loop_ir, open_source
    from treadle.graph.evaluator import evaluate
    from treadle.module import Module

    chosen, given = steps.options_of(flags, running.device), read_given(running.inputs)
    tolerance = tolerance_for(flags.precision, tolerance)
    device, threads = _device_for(chosen, running.device), running.threads
    if is_loop_ir(model):
        _check_loops(model, chosen, device, tolerance)
        return
    source = open_source(model)
    build, chosen = steps.compile_for_inputs(source, chosen, given)
    module = Module(build.artifact, threads, device)
    if module.functions:
        plain = steps.compile_for_inputs(source, Options(math="strict", vectorize=False), given)[0]
        modules = module, Module(plain.artifact, 1)
        make = partial(
            example_arguments, given=given, shapes=flags.shapes, fill_mode=running.fill_mode
        )
        found_by_each = [
            _written_by(each, build.artifact.manifest.functions, make) for each in modules
        ]
        is_same = _print_table("Output", compare(found_by_each[0], found_by_each[1], tolerance))
        _conclude(is_same, source.name, "plain build: this CPU's scalar code, on one thread")
        return
    arrays = steps.complete_inputs(module, given, flags, running.fill_mode)

    def remake(shapes: steps.Shapes) -> Module:
        nonlocal chosen
        shaped = replace(chosen, input_shapes=shapes)
        build, chosen = steps.compile_for_inputs(source, shaped, given)
        return Module(build.artifact, threads, device)

    _, results = steps.first_run(module, arrays, remake)
    graph = model_of(source, chosen)
    tolerance = tolerance_of(graph, tolerance)
    evaluation = Evaluation(graph, arrays, tolerance)
    outputs = compare(results, evaluation.outputs, tolerance)

    matches = _print_table("Output", outputs)
    if chosen.weights:
        say("", f"What --weights {chosen.weights} costs, against the model's own weights:")
        _print_costs(results, evaluate(source.load(flags.shapes, chosen.binding), arrays))
    found = None
    if not matches or any(output.has_nan for output in outputs):
        found = diagnose(source, chosen, arrays, tolerance, threads, device, evaluation.magnified)
    is_at_fault = found and found.step and not found.is_close_call
    fragilities = [] if is_at_fault else evaluation.fragilities()
    if found:
        say("", *(() if matches else _explain(found, bool(fragilities))), *_explain_nan(found))
    if fragilities:
        say("", *_explain_fragility(fragilities), "")
    _conclude(matches, source.name, "evaluator")


def _written_by(
    module: Module, functions: Sequence[FunctionInfo[Formula]], make: Callable[..., Any]
) -> dict[str, Array]:
    """What each function writes and gives, on arguments of its own."""
    import numpy as np

    found: dict[str, Array] = {}
    for function in functions:
        arguments = make(function)[0]
        returned = module.call(function.name, *arguments)
        pairs = zip(function.parameters, arguments, strict=True)
        found |= {f"@{function.name} %{each.name}": x for each, x in pairs if each.is_written}
        results = returned if isinstance(returned, tuple) else [returned] * len(function.results)
        found |= {f"@{function.name} result {n}": np.asarray(x) for n, x in enumerate(results)}
    return found


def _device_for(chosen: Options, device: str | None) -> str | None:
    """The simulator stands in for a device that this machine lacks."""
    from treadle.runtime.families import runs_here
    from treadle.targets import parse_target

    target = parse_target(chosen.target)
    if device is None and target.family.has_simulator and not runs_here(target):
        say(f"There is no {target.name} here, so this checks it in the simulator.")
        return "sim"
    return device


def _check_loops(path: str, chosen: Options, device: str | None, tolerance: float | None) -> None:
    from treadle.codegen.workers import Workers
    from treadle.debug.loop_files import Trial, loose_program, read_functions
    from treadle.driver.compiler import build_program

    functions = read_functions(path)
    with Workers() as workers:
        # The interpreter takes the verifier's word for much.
        build_program(loose_program(functions), chosen, workers)
        buffers = Trial(chosen, workers, device, tolerance).compare(functions)
    _conclude(_print_table("Buffer", buffers), path, "interpreter")


def _print_table(kind: str, tensors: list[Comparison]) -> bool:
    rows = [
        (
            tensor.name,
            format_shape(tensor.shape),
            f"{tensor.error:.1e}",
            f"{tensor.tolerance:.1e}",
            "ok" if tensor.passed else "MISMATCH",
        )
        for tensor in tensors
    ]
    say_table((kind, "Shape", "Error", "Allowed", ""), rows, "<<>><")
    return all(tensor.passed for tensor in tensors)


def _print_costs(actual: Mapping[str, Array], expected: Mapping[str, Array]) -> None:
    from treadle.debug.check import cosine, relative_error

    rows = [
        (
            name,
            f"{relative_error(actual[name], exact):.1e}",
            f"{cosine(actual[name], exact):.5f}" if actual[name].shape == exact.shape else "",
        )
        for name, exact in expected.items()
    ]
    say_table(("Output", "Error", "Mean cosine"), rows, "<>>")
    say("")


def _conclude(matches: bool, name: str, judge: str) -> None:
    if not matches:
        say(f"the compiled {name} does not match the {judge}", file=sys.stderr)
        raise Exit(1)
    say(f"The compiled {name} matches the {judge}.")


def _explain(found: Diagnosis, is_fragile: bool) -> Iterator[str]:
    from treadle.ir.pass_runner import OPTIONAL

    if found.wrong_pass:
        yield f"The results change in the pass {found.wrong_pass}, before there are any kernels."
        if is_fragile:
            yield "  For that it need only round differently."
        elif found.wrong_pass in OPTIONAL:
            yield f"  Leave it out with --disabled-pass {found.wrong_pass}."
    elif found.step and found.difference:
        yield f"The first kernel that differs is {_name(found.step, found.launches)}."
        yield f"  Nodes:   {', '.join(found.step.sources)}"
        yield from _describe(found.difference)
        if found.is_close_call:
            yield "  It magnifies the least error this far, so it need not be wrong."
    else:
        yield "Each kernel matches the evaluator on its own operands, so small errors add up."
        yield "  If it matches with --math strict, the model is sensitive to rounding."


def _describe(found: Difference) -> Iterator[str]:
    shape, total = format_shape(found.shape), prod(found.shape)
    if not found.box and found.shape:
        yield f"  Wrong:   its size, which should be {shape}"
        return
    box = ",".join(f"{low}:{high + 1}" for low, high in found.box)
    yield f"  Wrong:   {found.count:,} of the {total:,} elements of {shape}, within [{box}]"
    yield f"  Worst:   {found.actual:.7g} for {found.expected:.7g} at {format_shape(found.place)}"
    yield f"  Error:   {found.error:.1e} of the largest value"


def _explain_fragility(fragilities: list[Fragility]) -> Iterator[str]:
    yield "The model is fragile: on these inputs, rounding errors decide its outputs."
    for each in fragilities:
        changed, output = each.difference, each.output
        moved = "entirely" if output.error == inf else f"by {output.error:.1e} of its largest value"
        yield f"  Nodes:   {', '.join(each.sources)}"
        yield (
            f"           Errors of one rounding change {changed.count:,} of its "
            f"{prod(changed.shape):,} elements, and so {output.name!r} {moved}."
        )
    yield "  Two right engines, or one on two processors, can differ that much."


def _explain_nan(found: Diagnosis) -> Iterator[str]:
    if nan := found.nan:
        yield f"The first NaN is at {format_shape(nan.place)} in {_name(nan.step, found.launches)}."
        yield f"  Nodes:   {', '.join(nan.step.sources)}"
        if nan.is_expected:
            yield "  The evaluator has it too, so it comes from the model or its inputs."
    else:
        yield "No kernel makes a NaN."


def _name(step: Step, launches: int) -> str:
    if step.control:
        return (
            f"one of {', '.join(step.kernels) or 'none'}, inside a node of the kind {step.control}"
        )
    return f"{', '.join(step.kernels)}, launch {step.number} of {launches}"
