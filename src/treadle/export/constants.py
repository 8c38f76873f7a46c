"""The texts and tables of a library's interface, and the code that turns a text into a message."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from treadle.codegen.support.words import WORD, WordBuilder, eq, lt, ne, routine
from treadle.export.records import Status
from treadle.ir import abi
from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir.dtypes import DType
from treadle.ir.index import Index

SYMBOL = "constants"
#: The symbol of the model's weights.
WEIGHTS = "weights"
#: A mode of `fopen`.
READ_ONLY_CLOSE_ON_EXEC = "re"

#: Marks the place of a number in a message. No UTF-8 text has this byte.
_NUMBER = 0xFF
_LONGEST_NUMBER = len(str(-(2**63)))


class Constants:
    """Bytes that are linked under `SYMBOL`. Each method gives the offset of what it added."""

    def __init__(self) -> None:
        self.data = bytearray()
        #: The room that any message needs, with its numbers and its end.
        self.message_bytes = 1

    def text(self, *pieces: str) -> int:
        """A C string. Several pieces make a message, with a number between each two."""
        encoded = [
            piece.replace("\0", "\\x00").encode(errors="backslashreplace") for piece in pieces
        ]
        text = bytes([_NUMBER]).join(encoded) + b"\0"
        self.message_bytes = max(self.message_bytes, len(text) + _LONGEST_NUMBER * len(pieces))
        return self._add(text + bytes(-len(text) % WORD))

    def block(self, data: bytes) -> int:
        """Any bytes, with a zero after them."""
        return self._add(data + bytes(WORD - len(data) % WORD))

    def words(self, numbers: Sequence[int]) -> int:
        return self._add(struct.pack(f"<{len(numbers)}q", *numbers))

    def _add(self, data: bytes) -> int:
        self.data += data
        return len(self.data) - len(data)


def address_of(b: WordBuilder, symbol: str) -> Index:
    return b.word(ir.FunctionAddress(ir.I64, symbol))


def set_byte(b: WordBuilder, address: Index, value: int) -> None:
    b.store(ex.reinterpret(ex.as_expr(address), ir.pointer_to(DType.u8)), 0, value)


@routine("format_message")
def format_message(b: WordBuilder, message: Index, text: Index, numbers: Index) -> None:
    """Not `snprintf`, because the loop IR has no variadic calls."""
    read, written, used = (b.variable(ex.as_expr(0), name) for name in ("read", "written", "used"))
    source, destination = (
        ex.reinterpret(ex.as_expr(each), ir.pointer_to(DType.u8)) for each in (text, message)
    )

    def put(character: ir.Expr) -> None:
        b.store(destination, b.word(written), ex.convert(character, DType.u8))
        b.assign(written, ex.add(written, 1))

    with b.forever():
        character = b.let(ex.load(source, b.word(read)))
        b.assign(read, ex.add(read, 1))
        with b.if_(ne(character, _NUMBER)):
            put(character)
            b.return_if(eq(character, 0))
        with b.else_():
            number = b.get(numbers, b.word(used))
            b.assign(used, ex.add(used, 1))
            with b.if_(lt(number, 0)):
                put(ex.as_expr(ord("-")))
            magnitude = b.let(ex.convert(ex.apply("abs", number), DType.u64))
            unit = b.variable(ex.as_expr(1, DType.u64), "unit")
            with b.while_(lt(9, ex.apply("div", magnitude, unit))):
                b.assign(unit, ex.mul(unit, 10))
            with b.while_(ne(unit, 0)):
                put(ex.add(ex.apply("rem", ex.apply("div", magnitude, unit), 10), ord("0")))
                b.assign(unit, ex.apply("div", unit, 10))


class Refusals:
    """Builds the checks of a call's arguments."""

    def __init__(self, b: WordBuilder, texts: Constants, message: Index) -> None:
        self._b, self._texts, self._message = b, texts, message
        self._numbers = b.local(abi.DETAILS)

    def when(
        self, condition: ir.Expr | None, *parts: str | Index, status: Status = Status.BAD_INPUT
    ) -> None:
        """The message's parts are text and numbers in turn."""
        b = self._b
        with b.if_(condition):
            for position, number in enumerate(part for part in parts if not isinstance(part, str)):
                b.set(self._numbers, position, number)
            text = self._texts.text(*(part for part in parts if isinstance(part, str)))
            self.with_text(address_of(b, SYMBOL) + text, self._numbers, status)

    def with_text(self, text: Index, numbers: Index, status: Status) -> None:
        """Refuses with a message that is chosen at run time."""
        format_message(self._b, self._message, text, numbers)
        self._b.return_(status.value)
