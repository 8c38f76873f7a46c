"""The `treadle` command: arguments and printing, nothing else.

Commands import the compiler only when they run, so that `--help` answers at once.
"""

from __future__ import annotations

import sys
from typing import Annotated, NoReturn

import typer

from treadle.cli import (
    cache,
    check,
    compile,
    gemm,
    generate,
    inspect,
    reduce,
    run,
    selftest,
    targets,
    tune,
)
from treadle.cli.terminal import say
from treadle.errors import Error

app = typer.Typer(
    help="Compile trained models to fast native code, and run them.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("compile")(compile.command)
app.command("run")(run.command)
app.command("generate")(generate.command)
app.command("check")(check.command)
app.command("reduce")(reduce.command)
app.command("inspect")(inspect.command)
app.command("tune")(tune.command)
app.command("targets")(targets.command)
app.command("selftest")(selftest.command)
app.add_typer(cache.app, name="cache")
app.add_typer(gemm.app, name="gemm")


def main() -> None:
    try:
        app(prog_name="treadle")
    except Error as error:
        _fail(error)
    except MemoryError:
        _fail(Error("there is not enough memory", "Use smaller input shapes, or free some memory."))


def _fail(error: Error) -> NoReturn:
    say(*str(error).split("\n"), file=sys.stderr)
    sys.exit(1)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        say(f"treadle {version('treadle')}")
        raise typer.Exit


@app.callback()
def _common_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """The options that come before a command."""
