"""`treadle tune`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

from treadle.cli import options
from treadle.cli.terminal import count, progress_bar, say, say_table
from treadle.data.shapes import parse_input_shapes


def command(
    model: options.Model,
    output: Annotated[
        Path,
        Option("--output", "-o", metavar="FILE", help="The records. A search resumes from them."),
    ] = Path("records.json"),
    time_limit: Annotated[
        float | None,
        Option(min=0, metavar="SECONDS", help="When to stop.", show_default="60, without --trials"),
    ] = None,
    trials: Annotated[
        int | None, Option(min=0, metavar="N", help="The most builds of the model to try.")
    ] = None,
    target: options.Target = None,
    input_shapes: options.InputShapes = None,
    precision: options.Precision = None,
    weights: options.Weights = None,
    math: options.Math = None,
    threads: options.Threads = None,
    inputs: options.Inputs = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Compile the candidates on a Dask cluster.")
    ] = None,
) -> None:
    """Search for a model's fastest kernels by measuring, for `compile --tuning-records`."""
    from treadle.data.given import read_given
    from treadle.tuning import tune

    shapes, given = parse_input_shapes(" ".join(input_shapes or ())), read_given(inputs)
    with progress_bar() as progress:
        outcome = tune(
            model,
            output,
            given,
            target=target or "cpu",
            input_shapes=shapes,
            threads=threads,
            precision=precision or "f32",
            math=math or "default",
            weights=weights,
            trials=trials,
            time_limit=time_limit,
            scheduler=scheduler,
            progress=progress,
        )
    if outcome.picks:
        rows = [
            (", ".join(map("=".join, picks.items())), name) for name, picks in outcome.picks.items()
        ]
        say_table(("Choices", "Kernel"), rows, "<<")
    gain = f"{outcome.speedup:.3f}x the default's speed" if outcome.picks else "the defaults stand"
    if not outcome.picks and not outcome.trials and trials != 0:
        gain = "nothing was measured, as the time ran out or no choice was left to try"
    tally = f"{count(outcome.trials, 'trial')}, {count(outcome.faults, 'fault')}"
    say(f"{tally}: {gain}. Wrote {output}")
