"""`treadle inspect`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from treadle.cli import options
from treadle.cli.terminal import megabytes, say, say_table
from treadle.data.shapes import format_shape
from treadle.errors import InputError

_RESOURCES = {
    "Threads": "threads",
    "Registers": "registers",
    "Spills": "spills",
    "Private bytes": "private_bytes",
    "Shared bytes": "shared_bytes",
    "Occupancy": "occupancy",
}


@options.spread
def command(
    model: options.ModelOrArtifact,
    flags: options.Flags,
    running: options.Running,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of tables.")] = False,
    launches: Annotated[
        bool, Option("--launches", help="Trace one run on a GPU, as JSON.")
    ] = False,
    html: Annotated[
        Path | None,
        Option(metavar="FILE", help="Run the model, and write a report as one web page."),
    ] = None,
) -> None:
    """Show a model's inputs, outputs, operators, kernels and memory, or trace its launches."""
    from treadle.artifact.files import saving
    from treadle.artifact.reader import is_artifact
    from treadle.cli import steps
    from treadle.data.given import fit, read_given
    from treadle.data.inputs import example_inputs
    from treadle.frontends.source import open_source
    from treadle.reports.describe import describe
    from treadle.reports.trace import trace_launches
    from treadle.runtime import Signature

    if html and (as_json or launches):
        raise InputError("--html writes a page, and prints no JSON", "Ask for one or the other.")
    given, device, threads = read_given(running.inputs), running.device, running.threads
    if html:
        from treadle.reports import html as page

        steps.refuse_to_overwrite(html, model, "--html")
        listings = page.Listings()
    if html and not is_artifact(model):
        source, chosen = open_source(model), steps.options_of(flags)
        artifact = steps.compile_source(source, chosen, ["asm"], listings.watch).artifact
    else:
        artifact = steps.open_or_compile(model, flags, device, given)
    infos = artifact.manifest.inputs
    arrays = fit(given, infos, artifact.manifest.interface)[0]
    arrays = example_inputs(infos, arrays, flags.shapes, running.fill_mode).arrays

    if html:
        facts = page.gather(steps.label(model), artifact, arrays, listings.code, threads, device)
        with saving(html) as file:
            file.write(page.render(facts).encode())
        say(f"Wrote {html}")
    elif launches:
        _print_json(trace_launches(artifact, arrays, device))
    elif as_json:
        _print_json(describe(artifact, Signature(infos).bind(arrays)[1]))
    else:
        data = describe(artifact, Signature(infos).bind(arrays)[1])
        _print_tables(data, artifact.manifest.target.family.has_own_memory)
        _print_memory(data["memory"])


def _print_json(data: dict[str, Any]) -> None:
    say(*json.dumps(data, indent=1).split("\n"))


def _print_memory(memory: dict[str, Any]) -> None:
    if memory["arena_bytes"] is None:
        return
    names = {
        "Arena": "arena_bytes",
        "Most alive in it at once": "most_live_bytes",
        "Scratch of each thread": "scratch_bytes_per_thread",
    }
    sizes = ", ".join(f"{name}={size}" for name, size in memory["sizes"].items())
    rows = [(label, f"{memory[key]:,}") for label, key in names.items()]
    say("")
    say_table((f"Memory for {sizes}" if sizes else "Memory", "Bytes"), rows, "<>")


def _print_tables(data: dict[str, Any], has_resources: bool) -> None:
    weights = megabytes(data["weight_bytes"])
    say(f"Built for {data['target']} with {data['math']} math, and {weights} of weights", "")
    tensors = [
        (side, each["name"], each["dtype"], format_shape(each["shape"]))
        for side in ("input", "output", "state")
        for each in data[f"{side}s"]
    ]
    if data["functions"]:
        say(*data["functions"])
    else:
        say_table(("", "Name", "Type", "Shape"), tensors, "<<<<")
    if operators := data["operators"]:
        say("")
        say_table(("Operator", "Nodes"), [(x, str(n)) for x, n in operators.items()], "<>")
    columns = {"Kernel": "name", "Launches": "launches", **(_RESOURCES if has_resources else {})}
    rows = [
        [*(_cell(kernel[key]) for key in columns.values()), "".join(kernel["sources"][:1])]
        for kernel in data["kernels"]
    ]
    say("")
    say_table((*columns, "First node"), rows, "<" + ">" * (len(columns) - 1) + "<")
    if has_resources and any(kernel["registers"] is None for kernel in data["kernels"]):
        say("", "Counting registers needs ptxas. Get it with `pip install nvidia-cuda-nvcc`.")


def _cell(value: str | float | None) -> str:
    return "-" if value is None else f"{value:.0%}" if isinstance(value, float) else str(value)
