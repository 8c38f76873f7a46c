"""The contract of a call to a function that the process has registered by name.

Code calls `symbol(context, words)`, which gives an `int`. The symbol itself spells the name and
what each argument is, so an artifact needs no table of them. A buffer's words are its address,
its shape and its strides. A number is one word, as a 64-bit integer or a double.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Literal, NamedTuple

PREFIX = "treadle_packed_"
#: These are always there. The first prints its texts and numbers. The second takes an element of a
#: tensor, whether it is a character, its indices and the shape, and prints it in its brackets.
PRINT, PRINT_ELEMENT = "treadle.print", "treadle.print_element"


class Argument(NamedTuple):
    #: An input is a buffer that may only be read.
    kind: Literal["buffer", "input", "address", "number", "text"]
    #: A dtype's name, or the text.
    detail: str = ""
    rank: int = 0


def symbol_of(name: str, arguments: Sequence[Argument]) -> str:
    return PREFIX + json.dumps([name, *arguments]).encode().hex()


def parse(symbol: str) -> tuple[str, list[Argument]]:
    name, *arguments = json.loads(bytes.fromhex(symbol.removeprefix(PREFIX)))
    return name, [Argument(*each) for each in arguments]
