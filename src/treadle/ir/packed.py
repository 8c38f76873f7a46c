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


class Argument(NamedTuple):
    kind: Literal["buffer", "address", "number", "text"]
    #: A dtype's name, or the text.
    detail: str = ""
    rank: int = 0


def symbol_of(name: str, arguments: Sequence[Argument]) -> str:
    return PREFIX + json.dumps([name, *arguments]).encode().hex()


def parse(symbol: str) -> tuple[str, list[Argument]]:
    name, *arguments = json.loads(bytes.fromhex(symbol.removeprefix(PREFIX)))
    return name, [Argument(*each) for each in arguments]
