"""Finds the instructions that touch memory, and the buffer that each pointer was derived from."""

from __future__ import annotations

import enum
import re
from typing import NamedTuple

from treadle.codegen.llvm.syntax import Value
from treadle.sim.llvm.text import Function, Instruction, read_operand, size_of, split

_ORDERING = re.compile(r"( (monotonic|acquire|release|acq_rel|seq_cst))+$")


class Kind(enum.IntEnum):
    LOAD = 0
    STORE = 1
    ATOMIC = 2


class Access(NamedTuple):
    kind: Kind
    pointer: Value
    #: In bytes.
    width: int
    alignment: int
    source: str
    #: What a plain store writes.
    value: Value | None = None


class Origin(NamedTuple):
    """A buffer, as three operands. They are constants unless the program chooses a buffer."""

    number: str
    base: str
    size: str


#: Of a pointer that was made from an integer or read from memory. Nothing is inside it.
NOWHERE = Origin("-1", "null", "0")


class Pointer(NamedTuple):
    """The operand `root`, moved by a constant number of bytes."""

    origin: Origin
    root: str
    displacement: int = 0


def access_of(instruction: Instruction) -> Access | None:
    _, opcode, rest, source = instruction
    if opcode not in ("load", "store", "atomicrmw", "cmpxchg"):
        return None
    is_plain = opcode in ("load", "store") and not rest.startswith("atomic ")
    rest = rest.partition(" ")[2] if opcode == "atomicrmw" else rest.removeprefix("atomic ")
    first, second, *_, alignment = [_ORDERING.sub("", part) for part in split(rest)]
    pointer, value = (second, first) if opcode in ("load", "store") else (first, second)
    width = size_of(value if opcode == "load" else read_operand(value).type)
    kind = Kind[opcode.upper()] if is_plain else Kind.ATOMIC
    stored = read_operand(value) if kind is Kind.STORE else None
    return Access(kind, read_operand(pointer), width, int(alignment.split()[1]), source, stored)


class Pointers:
    """Every pointer of a function, traced back to the buffers in `origins`."""

    def __init__(self, function: Function, origins: dict[str, Origin]) -> None:
        self._known = {name: Pointer(origin, name) for name, origin in origins.items()}
        for block in function.blocks.values():
            for instruction in block:
                if "ptr" in instruction.rest and (pointer := self._derive(instruction)):
                    self._known[instruction.result] = pointer

    def __getitem__(self, operand: str) -> Pointer:
        return self._known.get(operand) or Pointer(NOWHERE, operand)

    def _derive(self, instruction: Instruction) -> Pointer | None:
        result, opcode, rest, _ = instruction
        if opcode == "getelementptr":
            element, base, *indices = split(rest)
            origin, root, displacement = self[read_operand(base).text]
            count = read_operand(indices[0]).text
            if len(indices) == 1 and re.fullmatch(r"-?\d{1,12}", count):
                return Pointer(origin, root, displacement + int(count) * size_of(element))
            return Pointer(origin, result)
        if opcode == "addrspacecast":
            return self[read_operand(rest.rpartition(" to ")[0]).text]
        if _is_choice(instruction):
            return Pointer(Origin(*[f"{result}.{part}" for part in Origin._fields]), result)
        return None

    def companions(self, instruction: Instruction) -> list[Instruction]:
        """For a choice between pointers, the same choice between their buffers."""
        if not _is_choice(instruction):
            return []
        result, opcode, rest, _ = instruction
        companions = []
        for part, llvm_type in enumerate(("i64", "ptr", "i64")):
            if opcode == "phi":
                edges = [split(edge[1:-1]) for edge in split(rest.removeprefix("ptr "))]
                texts = [f"[{self[value].origin[part]}, {label}]" for value, label in edges]
                operands = f"{llvm_type} {', '.join(texts)}"
            else:
                condition, *values = split(rest)
                texts = [self[read_operand(value).text].origin[part] for value in values]
                operands = ", ".join([condition, *[f"{llvm_type} {text}" for text in texts]])
            companions.append(Instruction(self[result].origin[part], opcode, operands))
        return companions


def _is_choice(instruction: Instruction) -> bool:
    _, opcode, rest, _ = instruction
    return rest.startswith("ptr ") if opcode == "phi" else opcode == "select" and ", ptr " in rest
