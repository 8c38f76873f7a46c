"""`treadle gemm`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from treadle.cli.terminal import count, progress_bar, say

app = typer.Typer(help="Build a GEMM library for AMD GPUs, or ask one.", no_args_is_help=True)

_MAX_SIZE = (1 << 31) - 1


@app.command()
def build(
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The library's folder.")],
    files: Annotated[
        list[Path] | None,
        Argument(
            metavar="[FILE...]",
            help="Tensile configs, library logic, or the short form.",
            show_default="the default library",
        ),
    ] = None,
    arch: Annotated[
        list[str] | None,
        Option(
            metavar="LIST",
            help='Such as gfx906,gfx90a or "gfx906:xnack-;gfx90a".',
            show_default="each file's own",
        ),
    ] = None,
    format_: Annotated[
        Literal["treadle", "rocblas", "rocblas5"],
        Option("--format", help="Who loads it: Treadle, rocBLAS 6.1 to 6.4, or 5.5 to 6.0."),
    ] = "treadle",
    defaults: Annotated[
        bool, Option("--defaults", help="Add the default library's kernels for all other types.")
    ] = False,
    jobs: Annotated[
        int | None,
        Option(
            "--jobs", "-j", min=1, metavar="N", help="Local workers.", show_default="every core"
        ),
    ] = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run the jobs on this Dask cluster instead.")
    ] = None,
    custom_kernels: Annotated[
        Path | None, Option(metavar="DIR", help="The folder of hand-written .s files.")
    ] = None,
    no_custom_kernels: Annotated[
        bool, Option("--no-custom-kernels", help="Generate a kernel in place of each of those.")
    ] = False,
    strict: Annotated[
        bool, Option("--strict", help="Fail if a custom kernel would be replaced.")
    ] = False,
    validate: Annotated[
        bool, Option("--validate", help="Check every generated kernel in the simulator.")
    ] = False,
    benchmark: Annotated[
        bool, Option("--benchmark", help="Choose the winners by timing on this machine's GPU.")
    ] = False,
) -> None:
    """Generate code objects, an index, a report, and C source or rocBLAS's files."""
    from treadle import gemm

    with progress_bar() as progress:
        built = gemm.build(
            files or [],
            output,
            arch or None,
            format=format_,
            defaults=defaults,
            jobs=jobs,
            scheduler=scheduler,
            custom_kernels=custom_kernels,
            no_custom_kernels=no_custom_kernels,
            strict=strict,
            validate=validate,
            benchmark=benchmark,
            progress=progress,
        )
    say(*[f"Warning: {each}" for each in built.warnings], file=sys.stderr)
    reused, custom = built.kernels - built.compiled, built.custom_kernels
    checked = "not validated"
    if built.custom_validated:
        checked = f"and validated {built.custom_validated} on this machine's GPU"
    say(
        *[f"Read {count(built.solutions, 'solution')}, and rejected {built.rejected}."]
        * bool(files),
        f"Generated {count(built.kernels, 'kernel')}: {built.compiled} compiled, {reused} reused.",
        *[f"Validated {built.validated} in the simulator."] * validate,
        *[f"Assembled {count(custom, 'custom kernel')}, {checked}."] * (custom > 0),
        f"Wrote {output}. The details are in {output / 'report.txt'}.",
    )


@app.command()
def select(
    folder: Annotated[Path, Argument(metavar="DIR", help="A library.")],
    m: Annotated[int, Argument(metavar="M", min=0, max=_MAX_SIZE, help="The rows of the result.")],
    n: Annotated[int, Argument(metavar="N", min=0, max=_MAX_SIZE, help="Its columns.")],
    k: Annotated[int, Argument(metavar="K", min=0, max=_MAX_SIZE, help="The terms of each sum.")],
    batch: Annotated[int, Option(min=0, max=_MAX_SIZE, metavar="N", help="The products.")] = 1,
    alpha: Annotated[float, Option(metavar="X", help="The factor of the product.")] = 1,
    beta: Annotated[float, Option(metavar="X", help="The factor of C.")] = 0,
    arch: Annotated[str | None, Option(metavar="ID", help="Only this architecture.")] = None,
    types: Annotated[
        str | None, Option("--type", metavar="T", help="Only this type, such as S, Z or HSS.")
    ] = None,
    transposes: Annotated[str | None, Option(metavar="XY", help="Only these, such as NT.")] = None,
) -> None:
    """Say which kernel a size gets, and why."""
    from treadle.gemm.explain import explain

    say(*explain(folder, (m, n, batch, k), (alpha, beta), arch, types, transposes))
