"""Reads LLVM text as Treadle emits it, and drops what only a device's back end understands.

LLVM's own parser would do, but llvmlite cannot change a module that it has parsed.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from treadle.codegen.llvm.syntax import Value
from treadle.ir.device import DYNAMIC_SHARED

#: A local or global name.
NAME = r'[%@](?:"[^"]*"|[\w.$-]+)'

_DEVICE_ONLY = re.compile(
    r',? addrspace\(\d+\)| syncscope\("[^"]*"\)|, ![\w.]+ !(?:\d+|\{\})| #\d+$| inbounds'
)
_ATTRIBUTE = r" (?:noalias|noundef|nonnull|readonly|writeonly|inreg|immarg|align \d+|\w+\([^)]*\))"
_TYPE = r"<\d+ x \w+>|\{[^}]*\}|\[.*\]|\w+"
_OPERAND = re.compile(rf"({_TYPE})(?:{_ATTRIBUTE})* (.*)")
_CALL = re.compile(rf".*?({_TYPE}) ({NAME})\((.*)\)")
_ARRAY = re.compile(rf"({NAME}) = .*\bglobal (\[.*\]) \w+, align (\d+)")
_POOL = re.compile(rf"(@{DYNAMIC_SHARED}(\d+)) = external global .*, align (\d+)")
_INSTRUCTION = re.compile(rf"(?:({NAME}) = )?(\w+) ?(.*)")
_PUNCTUATION = re.compile(r'"[^"]*"|[,<>()\[\]{}]')
_SIZES = {"half": 2, "bfloat": 2, "float": 4, "double": 8, "ptr": 8}


class Instruction(NamedTuple):
    #: Empty if it has none.
    result: str
    opcode: str
    rest: str
    #: The model node or the line of source that it came from.
    source: str = ""

    def __str__(self) -> str:
        return f"{self.result}{' = ' if self.result else ''}{self.opcode} {self.rest}"


class Call(NamedTuple):
    returns: str
    callee: str
    arguments: list[Value]


class Array(NamedTuple):
    """A global variable without an initial value."""

    name: str
    size: int
    alignment: int


@dataclass
class Function:
    name: str
    parameters: list[Value]
    #: By label, in the order of the text.
    blocks: dict[str, list[Instruction]] = field(default_factory=dict)


@dataclass
class Module:
    arrays: list[Array] = field(default_factory=list)
    functions: list[Function] = field(default_factory=list)


def read_module(text: str) -> Module:
    module, source = Module(), ""
    block: list[Instruction] = []
    for line in map(str.strip, text.split("\n")):
        if line.startswith(";"):
            source = line[1:].strip()[1:-1]
            continue
        line = _DEVICE_ONLY.sub("", line)
        if line.startswith("define "):
            _, name, parameters = read_call(line[: _end_of_parameters(line)])
            module.functions.append(Function(name, parameters))
        elif pool := _POOL.fullmatch(line):
            module.arrays.append(Array(pool[1], int(pool[2]), int(pool[3])))
        elif array := _ARRAY.fullmatch(line):
            module.arrays.append(Array(array[1], size_of(array[2]), int(array[3])))
        elif line.endswith(":"):
            block = module.functions[-1].blocks[line[:-1]] = []
        elif line == "}":
            block = []
        elif found := _INSTRUCTION.fullmatch(line):
            block.append(Instruction(found[1] or "", found[2], found[3], source))
    return module


def _end_of_parameters(definition: str) -> int:
    depth = 0
    for mark in _PUNCTUATION.finditer(definition):
        depth += (mark[0] == "(") - (mark[0] == ")")
        if mark[0] == ")" and not depth:
            return mark.end()
    return len(definition)


def split(text: str) -> list[str]:
    """At the commas that are outside all brackets."""
    parts, start, depth = [], 0, 0
    for mark in _PUNCTUATION.finditer(text):
        depth += (mark[0] in "<([{") - (mark[0] in ">)]}")
        if mark[0] == "," and not depth:
            parts.append(text[start : mark.start()].strip())
            start = mark.end()
    return [*parts, text[start:].strip()] if text else []


def read_operand(text: str) -> Value:
    found = _OPERAND.fullmatch(text)
    assert found, text
    return Value(found[1], found[2])


def read_name(text: str) -> str:
    """The inverse of `global_name`."""
    escaped = text[1:].strip('"').encode()
    return re.sub(rb"\\(\w\w)", lambda byte: bytes([int(byte[1], 16)]), escaped).decode()


def read_call(text: str) -> Call:
    found = _CALL.fullmatch(text)
    assert found, text
    return Call(found[1], read_name(found[2]), [*map(read_operand, split(found[3]))])


def lanes_of(llvm_type: str) -> int:
    return int(llvm_type[1:].partition(" ")[0]) if llvm_type.startswith("<") else 1


def element_of(llvm_type: str) -> str:
    return llvm_type.rstrip("]>").rpartition(" ")[2]


@cache
def size_of(llvm_type: str) -> int:
    """The bytes of a scalar, a vector or an array."""
    element = element_of(llvm_type)
    count = math.prod(map(int, re.findall(r"(\d+) x ", llvm_type)))
    return count * (_SIZES.get(element) or (int(element[1:]) + 7) // 8)
