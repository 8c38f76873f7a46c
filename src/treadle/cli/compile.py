"""`treadle compile`."""

from __future__ import annotations

import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

from typer import Option

from treadle.cli import options
from treadle.cli.terminal import megabytes, say, say_table
from treadle.data.shapes import format_shape
from treadle.errors import InputError

if TYPE_CHECKING:
    from treadle.debug.listing import Listing
    from treadle.driver.compilation import Build
    from treadle.driver.options import Options
    from treadle.targets import MathMode

_DUMPS = ("graph", "ir", "ll", "asm")


@options.spread
def command(
    model: options.ModelOrLoops,
    flags: options.Flags,
    output: Annotated[
        Path,
        Option("--output", "-o", metavar="OUT", help="An artifact, or a C library: .so or .a."),
    ] = Path("module.trd"),
    dump_code: Annotated[
        str,
        Option(metavar="FORMS", help=f"Also write OUT.FORM for each of: {','.join(_DUMPS)}."),
    ] = "",
    tuning_records: Annotated[
        Path | None, Option(metavar="FILE", help="Use the choices that `treadle tune` found.")
    ] = None,
    cross_compiler: Annotated[
        str | None,
        Option(metavar="CC", help="The C compiler that links a library.", show_default="ld.lld"),
    ] = None,
    state: Annotated[
        bool, Option("--state", help="Keep an ONNX decoder's past as state, updated in place.")
    ] = False,
    print_ir_after: Annotated[
        list[str] | None,
        Option(metavar="PASSES", help="Print the program after these passes, or after `all`."),
    ] = None,
    kernel: Annotated[
        str | None, Option(metavar="NAME", help="Print only this kernel, and what it calls.")
    ] = None,
    print_pass_times: Annotated[
        bool, Option("--print-pass-times", help="Show the time that each pass takes.")
    ] = False,
) -> None:
    """Compile a model, and save it as an artifact or a C library."""
    start = time.perf_counter()
    from treadle.artifact.files import saving
    from treadle.cli import steps
    from treadle.data.calls import signature
    from treadle.driver.options import with_records
    from treadle.export import export_library, is_library
    from treadle.frontends.language.source import is_language_model
    from treadle.frontends.source import is_loop_ir
    from treadle.llm.model import facts_of
    from treadle.module import OTHER_FORMAT, Module

    forms = steps.read_names([dump_code])
    if unknown := [form for form in forms if form not in _DUMPS]:
        raise InputError(
            f"--dump-code has no form named {', '.join(map(repr, unknown))}",
            f"Choose from: {', '.join(_DUMPS)}",
        )
    steps.refuse_to_overwrite(output, model)
    for form in forms:
        steps.refuse_to_overwrite(Path(f"{output}.{form}"), model, "--dump-code")
    remedy = "End the name in .so or .a for a C library, or in .trd for an artifact."
    steps.refuse_other_ending(output, [".trd"], remedy)
    if OTHER_FORMAT.search(output.name) and not is_library(output):
        raise InputError(f"Treadle does not write the kind of file that {output} names", remedy)
    if cross_compiler is not None and not is_library(output):
        raise InputError(
            f"--cross-compiler links a library, but {output} is an artifact",
            "Leave it out, or give -o a name such as libmodel.so.",
        )
    if is_loop_ir(model) and (is_library(output) or "graph" in forms):
        raise InputError(
            f"{model} is loop IR, which has no graph and no entry for a library",
            "Give -o a name such as kernel.trd, and --dump-code any of ir, ll and asm.",
        )
    chosen = with_records(steps.options_of(flags), tuning_records)
    chosen = replace(chosen, binding=replace(chosen.binding, keeps_state=state))
    after = steps.read_names(print_ir_after) or ["kernels"] * (kernel is not None)
    listing = _listing(after, kernel, chosen) if after or print_pass_times else None
    build = _build(model, chosen, forms, listing)
    # What is printed can then be sent to a file, and compiled.
    tell = partial(say, file=sys.stderr if after else sys.stdout)
    module = Module(build.artifact)
    export = None
    if is_library(output):
        context = facts_of(build.artifact).context if is_language_model(model) else None
        export = export_library(build.artifact, output, cross_compiler, context)
    else:
        module.save(output)
    written = export.library if export else output
    tell(
        f"Compiled {model} for {module.target.name} in {time.perf_counter() - start:.1f} s: "
        f"{written} ({megabytes(written.stat().st_size)})"
    )
    if export:
        tell(f"Wrote {export.header} and {export.example}. Build the example with:")
        tell(f"  {export.example_command}", *([export.advice] if export.link_command else []))
    for form in forms:
        with saving(f"{output}.{form}") as file:
            file.write(build.dumps[form].encode())
        tell(f"Wrote {output}.{form}")
    tell(*(f"  {signature(each)}" for each in build.artifact.manifest.functions))
    rows = [
        (side, info.name, str(info.dtype), format_shape(info.shape))
        for side, infos in (("input", module.inputs), ("output", module.outputs))
        for info in infos
    ]
    if rows and not after:
        say_table(("", "Name", "Type", "Shape"), rows, "<<<<")
    if listing and print_pass_times:
        _print_times(listing)


def _listing(after: list[str], kernel: str | None, chosen: Options) -> Listing:
    from treadle.debug.listing import Listing
    from treadle.driver.options import target_of

    def write(text: str) -> None:
        say(*text.expandtabs().split("\n"))
        sys.stdout.flush()

    return Listing(after, kernel, target_of(chosen), cast("MathMode", chosen.math), write)


def _build(model: str, chosen: Options, forms: list[str], listing: Listing | None) -> Build:
    from treadle.cli import steps
    from treadle.codegen.workers import Workers
    from treadle.driver.compiler import build, build_program
    from treadle.frontends.language.source import LanguageSource, is_language_model
    from treadle.frontends.source import is_loop_ir, open_source

    watch = listing.watch if listing else None
    dump = [*forms, "asm"] if listing and "llvm" in listing.after else forms
    if is_loop_ir(model):
        from treadle.debug.loop_files import loose_program, read_functions

        with Workers() as workers:
            functions = read_functions(model)
            if listing:
                listing.start_from(functions)
            return build_program(loose_program(functions), chosen, workers, dump=dump, watch=watch)
    source = LanguageSource.find(model) if is_language_model(model) else open_source(model)
    if listing and listing.after:  # A progress bar would get among the lines.
        return build(source, chosen, dump=dump, watch=watch)
    return steps.compile_source(source, chosen, dump, watch)


def _print_times(listing: Listing) -> None:
    here = {"write" if name == "llvm" else name: s for name, s in listing.seconds.items()}
    rows = [(name, f"{seconds * 1e3:.1f}", "") for name, seconds in here.items()]
    rows += [(name, "", f"{s * 1e3:.1f}") for name, s in listing.worker_seconds.items()]
    ours, theirs = (sum(each.values()) * 1e3 for each in (here, listing.worker_seconds))
    rows.append(("total", f"{ours:.1f}", f"{theirs:.1f}"))
    say("")
    say_table(("Pass", "ms", "ms in workers"), rows, "<>>")
