"""`treadle reduce`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from typer import Option

from treadle.cli import options
from treadle.cli.terminal import count, say
from treadle.errors import InputError


@options.spread
def command(
    model: options.ModelOrLoops,
    flags: options.Flags,
    running: options.Running,
    output: Annotated[
        Path | None,
        Option(
            "--output", "-o", metavar="OUT", help="The result.", show_default="reduced.onnx or .tir"
        ),
    ] = None,
    test: Annotated[
        str | None,
        Option(
            metavar="COMMAND",
            help="Is given a candidate's path last, and exits 0 while the fault is there.",
            show_default="a compile error or a mismatch",
        ),
    ] = None,
    tolerance: options.Tolerance = None,
) -> None:
    """Shrink a failing model or loop-IR file to a small one that fails in the same way."""
    from treadle.artifact.files import saving, writable
    from treadle.cli import steps
    from treadle.data.arrays import write_arrays
    from treadle.data.given import read_given
    from treadle.debug.check import tolerance_for
    from treadle.debug.loop_files import read_functions
    from treadle.debug.reduce.faults import Command
    from treadle.debug.reduce.loops import reduce_loops
    from treadle.debug.reduce.models import ModelReducer
    from treadle.frontends.source import is_loop_ir, open_source

    is_loops, device = is_loop_ir(model), running.device
    output = output or Path("reduced.tir" if is_loops else "reduced.onnx")
    steps.refuse_to_overwrite(output, model)
    endings = (".tir", ".ir") if is_loops else (".onnx", ".pb")
    steps.refuse_other_ending(output, endings, f"End the name in {endings[0]}.")
    if not writable(output).parent.is_dir():
        raise InputError(f"cannot write {output}: its folder does not exist", "Make it first.")
    chosen = steps.options_of(flags, device)
    judge = None if test is None else Command(test)
    tolerance = tolerance_for(flags.precision, tolerance)

    if is_loops:
        loops = reduce_loops(read_functions(model), chosen, judge, device, tolerance, _note("line"))
        if loops is None:
            raise _no_fault(model, test)
        with saving(output) as file:
            file.write(loops.text.encode())
        lines = count(loops.text.count("\n"), "line")
        say(f"The fault: {loops.fault}", f"Reduced {model} to {lines}: {output}")
        return

    reducer = ModelReducer(chosen, judge, device, running.threads, tolerance, running.fill_mode)
    reduced = reducer.reduce(open_source(model), read_given(running.inputs), _note("node"))
    if reduced is None:
        raise _no_fault(model, test)
    with saving(output) as file:
        file.write(reduced.model.SerializeToString())
    nodes = reduced.model.graph.node
    say(
        f"The fault: {reduced.fault}",
        f"Reduced {model} from {count(reduced.nodes_before, 'node')} to {len(nodes)}: {output}",
        *(f"  {node.op_type} {node.name}".rstrip() for node in nodes[:20]),
    )
    if reduced.inputs:
        write_arrays(Path(f"{output}.npz"), reduced.inputs)
        say(f"Its inputs, as they were in the whole model: {output}.npz")


def _note(noun: str) -> Callable[[int], None]:
    """Says each new size, if somebody is watching."""
    said: set[int] = set()

    def note(size: int) -> None:
        if sys.stderr.isatty() and size not in said:
            said.add(size)
            say(f"Down to {count(size, noun)}", file=sys.stderr)

    return note


def _no_fault(model: str, test: str | None) -> InputError:
    if test is not None:
        return InputError(
            f"there is nothing to reduce: --test does not exit with 0 for {model}",
            "It must exit with 0 while the fault is there, and otherwise once it is gone.",
        )
    return InputError(
        f"there is nothing to reduce: {model} compiles, and shows no mismatch",
        "Give the flags with which it failed, --device for a GPU, or a --test of your own.",
    )
