"""Input shapes as people type them: `a:[1,3,224,224] b:1x10`."""

from __future__ import annotations

import re
from collections.abc import Iterable

from treadle.errors import InputError

# A name may hold colons, as in `input:0`, so it ends at the first colon that a whole shape follows.
_ENTRY = re.compile(
    r"""
    (?: "(?P<double>[^"]+)" | '(?P<single>[^']+)' | (?P<bare>[^\s\[\],]+?) ) \s* : \s*
    (?: \[ (?P<listed>[^\]]*) \] | (?P<crossed>\d+(?:x\d+)*) (?=[\s,]|$) )
    [\s,]*
    """,
    re.VERBOSE,
)


def parse_input_shapes(text: str) -> dict[str, tuple[int, ...]]:
    """All of the text must be entries: none is ever skipped."""
    shapes: dict[str, tuple[int, ...]] = {}
    rest = text.strip()
    while rest:
        entry = _ENTRY.match(rest)
        if entry is None:
            raise InputError(
                f"cannot read the input shapes at {rest!r}",
                'Write them as in "data:[1,3,224,224] mask:[1,10]".',
            )
        name = entry["double"] or entry["single"] or entry["bare"]
        if name in shapes:
            raise InputError(f"the shape of input {name!r} is given twice", "Give it once.")
        shapes[name] = _sizes(name, entry["listed"] or (entry["crossed"] or "").replace("x", ","))
        rest = rest[entry.end() :]
    return shapes


def format_shape(shape: Iterable[int | str]) -> str:
    return f"[{','.join(map(str, shape))}]"


def _sizes(name: str, text: str) -> tuple[int, ...]:
    sizes = [size.strip() for size in text.split(",")] if text.strip() else []
    for size in sizes:
        if not size.isdecimal():
            raise InputError(
                f"the shape of input {name!r} has {size!r} for a size",
                "Sizes are whole numbers. To keep an input's dimensions open, leave it out.",
            )
    return tuple(map(int, sizes))
