"""All printing goes through here, so that a name in a model can never control the terminal."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import TextIO

from treadle.errors import visible

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def say(*lines: str, file: TextIO | None = None) -> None:
    stream = file or sys.stdout
    encoding = stream.encoding or "utf-8"
    for line in lines:
        print(visible(line).encode(encoding, "backslashreplace").decode(encoding), file=stream)


def stream(text: str) -> None:
    """Running text, at once. A terminal gets no control characters but tabs and line ends."""
    if sys.stdout.isatty():
        text = _CONTROLS.sub(lambda found: visible(found[0]), text)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


def say_table(header: Sequence[str], rows: Iterable[Sequence[str]], align: str) -> None:
    """`align` has a `<` or `>` for each column. Nothing wraps, so a pipe gets a line for a row."""
    from rich.cells import cell_len

    table = [list(map(visible, row)) for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]

    def pad(cell: str, width: int, side: str) -> str:
        padding = " " * (width - cell_len(cell))
        return cell + padding if side == "<" else padding + cell

    say(*("  ".join(map(pad, row, widths, align)).rstrip() for row in table))


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None] | None]:
    """What to call with a stage and the fraction done, or None if nobody is watching."""
    # What reads a pipe may print to the same terminal.
    if not (sys.stdout.isatty() and sys.stderr.isatty()):
        yield None
        return

    @cache
    def start() -> Callable[..., None]:
        """Not before the first report: a download has a bar of its own, and a cache hit none."""
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

        columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
        bar = shown.enter_context(Progress(*columns, console=Console(stderr=True), transient=True))
        return partial(bar.update, bar.add_task("reading", total=1.0))

    with ExitStack() as shown:
        yield lambda stage, done: start()(description=visible(stage), completed=done)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
