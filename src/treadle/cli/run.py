"""`treadle run`."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from treadle.cli import options
from treadle.cli.terminal import count, say, say_table
from treadle.data.shapes import format_shape
from treadle.errors import InputError

if TYPE_CHECKING:
    from treadle.artifact.formula import Formula
    from treadle.ir.dtypes import Array
    from treadle.ir.program import FunctionInfo
    from treadle.module import KernelProfile, Module
    from treadle.runtime.timing import Timing


@options.spread
def command(
    model: options.ModelOrArtifact,
    flags: options.Flags,
    running: options.Running,
    entry: Annotated[
        str | None,
        Option(
            metavar="NAME", help="The MLIR function to run.", show_default="the only one, or main"
        ),
    ] = None,
    outputs: Annotated[
        Path | None,
        Option(
            "--outputs",
            "--output",
            "-o",
            metavar="FILE",
            help="Save output_0, output_1, ... as an .npz.",
        ),
    ] = None,
    print_time: Annotated[bool, Option("--print-time", help="Time the runs.")] = False,
    print_top: Annotated[
        int | None, Option(min=1, metavar="N", help="Show the first output's N largest values.")
    ] = None,
    repeat: Annotated[
        int | None,
        Option(min=1, metavar="N", help="How many runs to time.", show_default="a second's worth"),
    ] = None,
    profile: Annotated[bool, Option("--profile", help="Time each kernel.")] = False,
    trace: Annotated[
        Path | None, Option(metavar="FILE", help="Also write the profile as a trace for Perfetto.")
    ] = None,
) -> None:
    """Run an artifact, or compile a model and run it."""
    from treadle.artifact.reader import is_artifact
    from treadle.cli import steps
    from treadle.data.arrays import write_arrays
    from treadle.data.calls import choose_function, example_arguments
    from treadle.data.given import read_given
    from treadle.measure.timing import place_of, time_runs
    from treadle.module import Module
    from treadle.runtime.families import LAUNCHERS, is_simulator

    given, device, fill_mode = read_given(running.inputs), running.device, running.fill_mode
    if outputs:
        steps.refuse_to_overwrite(outputs, model)
        steps.refuse_other_ending(outputs, [".npz"], "End the name in .npz.")
    if trace:
        steps.refuse_to_overwrite(trace, model, "--trace")
    profile = profile or trace is not None

    def remake(shapes: steps.Shapes) -> Module:
        shaped = steps.open_or_compile(model, flags, device, given, shapes)
        return Module(shaped, running.threads, device)

    artifact = steps.open_or_compile(model, flags, device, given)
    module = Module(artifact, running.threads, device)
    if module.state_tensors:
        raise InputError(
            f"{model} keeps state between calls, which `treadle run` does not",
            "Give a language model to `treadle generate`, and run any other from Python or C.",
        )
    launcher = LAUNCHERS[module.target.family]
    is_counted = (device or launcher.devices[0]) == launcher.counting_device

    if module.functions or entry is not None:
        function = choose_function(artifact.manifest.functions, entry)
        arguments, made, notices = example_arguments(function, given, flags.shapes, fill_mode)
        say(*notices)
        steps.report_inputs(made, fill_mode)
        run: Callable[[], object] = partial(module.call, function.name, *arguments)
        launches = partial(module.profile_call, function.name, *arguments)
        arrays, results = made.arrays, _call_results(function, arguments, run())
    else:
        strangers: dict[str, int] = {}
        arrays = steps.complete_inputs(module, given, flags, fill_mode, strangers)
        module, results = steps.first_run(module, arrays, None if is_artifact(model) else remake)
        run = partial(module.run, arrays)
        launches = partial(module.profile, arrays)
        if module._converter:
            results = module._converter.with_strings(results, strangers)
        _print_outputs(results)
    if outputs:
        write_arrays(outputs, {f"output_{i}": array for i, array in enumerate(results.values())})
    if print_top and results:
        _print_top(next(iter(results.values())), print_top)
    place = place_of(module, device) + f", not on {launcher.hardware}" * is_simulator(device)
    if profile and is_counted:
        _print_counts(module)
    if print_time or (repeat and not profile):
        _print_time(time_runs(run, repeat), place)
    runs = repeat or (1 if is_simulator(device) else 10)
    if profile and module.device is None and not module.functions:
        _print_profile(module, arrays, repeat)
    elif profile and not is_counted:
        _print_launches(launches(repeat=runs), place)
    if trace:
        kernels = launches(repeat=runs)
        _write_trace(trace, kernels, f"{steps.label(model)} {place}")


def _write_trace(path: Path, kernels: list[KernelProfile], title: str) -> None:
    from treadle.artifact.files import saving
    from treadle.reports.timeline import trace_events

    with saving(path) as file:
        file.write(json.dumps(trace_events(kernels, title)).encode())
    say("", f"Wrote {path}. Open it at https://ui.perfetto.dev.")


def _call_results(
    function: FunctionInfo[Formula], arguments: list[Any], returned: object
) -> dict[str, Array]:
    """Prints and gives the buffers that were written, and then the results."""
    import numpy as np

    named = zip(function.parameters, arguments, strict=True)
    written = {each.name: array.copy() for each, array in named if each.is_written}
    scalars = () if returned is None else returned if isinstance(returned, tuple) else (returned,)
    if written:
        _print_outputs(written)
    say(f"@{function.name} returned {', '.join(map(str, scalars)) or 'nothing'}")
    return written | {f"result {n}": np.asarray(each) for n, each in enumerate(scalars)}


def _print_outputs(results: dict[str, Array]) -> None:
    say("Outputs: " + " ".join(f"{name}:{format_shape(a.shape)}" for name, a in results.items()))


def _print_top(scores: Array, number: int) -> None:
    """The largest values of the first item of a batch, with their indices in row-major order."""
    if scores.dtype.kind == "U":
        raise InputError("--print-top needs numbers, and the first output has strings", "Use -o.")
    values = (scores[:1] if scores.ndim > 1 else scores).astype("float64").ravel()
    rows = [(str(i), f"{values[i]:.6g}") for i in (-values).argsort(kind="stable")[:number]]
    say("")
    say_table(("Index", "Value"), rows, ">>")


def _print_time(timing: Timing, place: str) -> None:
    names = "mean", "median", "max", "min", "std"
    say("", f"Time of {count(len(timing.results), 'run')} {place}:")
    row = [f"{getattr(timing, name) * 1e3:.3f}" for name in names]
    say_table([f"{name} (ms)" for name in names], [row], ">>>>>")


def _print_profile(module: Module, arrays: dict[str, Array], repeat: int | None) -> None:
    from treadle.measure.profile import profile_kernels, rate

    profile = profile_kernels(module, arrays, repeat)

    def row(name: str, kernels: list[KernelProfile], nodes: str) -> tuple[str, ...]:
        seconds, speed = sum(kernel.seconds for kernel in kernels), rate(kernels)
        time = f"{seconds * 1e3:.3f}", f"{seconds / (profile.seconds or 1):.1%}"
        work = (f"{speed / 1e9:.1f}", f"{speed / profile.peak:.0%}") if speed else ("-", "-")
        return name, *time, *work, nodes

    rows = [row(kernel.kernel, [kernel], ", ".join(kernel.sources)) for kernel in profile.kernels]
    rows.append(row("total", profile.kernels, ""))
    say("", f"Measured peak on {count(module.threads, 'thread')}: {profile.peak / 1e9:.1f} GFLOP/s")
    say_table(("Kernel", "ms", "Time", "GFLOP/s", "Of peak", "Nodes"), rows, "<>>>><")


def _print_counts(module: Module) -> None:
    from treadle.sim import Simulator, VectorEngine

    assert isinstance(module.device, Simulator | VectorEngine)
    subject, header, rows = module.device.count_table()
    say("", f"The simulator's counts for {subject}:")
    say_table(header, rows, "<".ljust(len(header), ">"))


def _print_launches(kernels: list[KernelProfile], place: str) -> None:
    if not kernels:
        say("", "Nothing was launched: it all ran in turn on the host. Time it with --print-time.")
        return
    total = sum(kernel.seconds for kernel in kernels)
    rows = [
        (
            kernel.kernel,
            f"{kernel.seconds * 1e3:.3f}",
            f"{kernel.seconds / total:.1%}",
            f"{kernel.flops / 1e6:.1f}" if kernel.flops else "-",
            ", ".join(kernel.sources),
        )
        for kernel in sorted(kernels, key=lambda kernel: -kernel.seconds)
    ]
    say("", f"Time of each launch {place}:")
    say_table(("Kernel", "ms", "Time", "MFLOP", "Nodes"), rows, "<>>><")
