"""Links position-independent object files into one image, which runs at any page boundary.

Treadle's code has no writable data, thread-local storage, constructors or exceptions, so little
of a linker is needed. LLVM has one, but loading LLVM takes more time and memory than all the
rest of opening a model, and its lock does not survive a fork.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from treadle.errors import InternalError
from treadle.objects.elf import ObjectFile

_WORD = struct.Struct("<q")
_INSTRUCTION = struct.Struct("<I")
_DISPLACEMENT = struct.Struct("<i")
_LINE = 64

#: Writes a reference to a target at a place. Both are offsets in the image.
_Patch: TypeAlias = "Callable[[Image, int, int], None]"


@dataclass
class Image:
    contents: bytearray = field(default_factory=bytearray)
    #: The offset of each function that the objects define.
    exports: dict[str, int] = field(default_factory=dict)
    #: For each function that they only use, the word that must hold its address.
    imports: dict[str, int] = field(default_factory=dict)
    #: Words to which the image's own address must be added.
    pointers: list[int] = field(default_factory=list)

    def append(self, data: bytes, alignment: int) -> int:
        self.contents += bytes(-len(self.contents) % alignment) + data
        return len(self.contents) - len(data)

    def placed_at(self, address: int, resolve: Callable[[str], int]) -> bytes:
        placed = bytearray(self.contents)
        for place in self.pointers:
            _WORD.pack_into(placed, place, _WORD.unpack_from(placed, place)[0] + address)
        for name, place in self.imports.items():
            _WORD.pack_into(placed, place, resolve(name))
        return bytes(placed)


def link(objects: Iterable[bytes]) -> Image:
    image = Image()
    files = [ObjectFile(data) for data in objects]
    starts = [_add_sections(image, file) for file in files]
    symbols = [file.symbols() for file in files]
    for table, sections in zip(symbols, starts, strict=True):
        for symbol in table:
            if symbol.is_global and symbol.section in sections:
                image.exports[symbol.name] = sections[symbol.section] + symbol.offset

    machine = _MACHINES[files[0].machine]
    tables = _Tables(image, machine.stub)
    for file, table, sections in zip(files, symbols, starts, strict=True):
        for section, relocations in file.relocations():
            for offset, kind, number, addend in relocations if section in sections else ():
                name, _, home, value = table[number]
                target = sections[home] + value if home else tables.function(name)
                if kind in machine.direct:
                    patch = machine.direct[kind]
                elif kind in machine.through_pointer:
                    patch, target = machine.through_pointer[kind], tables.pointer_to(target)
                else:
                    raise InternalError(f"the linker has no rule for relocation type {kind}")
                patch(image, sections[section] + offset, target + addend)
    return image


def _add_sections(image: Image, file: ObjectFile) -> dict[int, int]:
    starts = {}
    for number, section in file.sections():
        if section.is_writable and not section.name.startswith(".data.rel.ro"):
            raise InternalError(f"compiled code has the writable section {section.name}")
        if section.name != ".eh_frame":
            # Starting on a cache line keeps a kernel's speed independent of its neighbours.
            starts[number] = image.append(section.contents, max(section.alignment, _LINE))
    return starts


class _Tables:
    """The stubs and pointers that a dynamic linker would keep in its PLT and GOT."""

    def __init__(self, image: Image, stub: bytes) -> None:
        self._image, self._stub = image, stub
        self._functions = dict(image.exports)
        self._pointers: dict[int, int] = {}

    def function(self, name: str) -> int:
        """Where to call. The C library is too far away for a call instruction."""
        if name not in self._functions:
            stub = self._image.append(self._stub + bytes(_WORD.size), 2 * _WORD.size)
            self._functions[name] = stub
            self._pointers[stub] = self._image.imports[name] = stub + len(self._stub)
        return self._functions[name]

    def pointer_to(self, target: int) -> int:
        if target not in self._pointers:
            self._pointers[target] = self._image.append(bytes(_WORD.size), _WORD.size)
            _absolute(self._image, self._pointers[target], target)
        return self._pointers[target]


def _absolute(image: Image, place: int, target: int) -> None:
    _WORD.pack_into(image.contents, place, target)
    image.pointers.append(place)


def _relative(image: Image, place: int, target: int) -> None:
    _DISPLACEMENT.pack_into(image.contents, place, target - place)


def _set_bits(image: Image, place: int, bits: int) -> None:
    (instruction,) = _INSTRUCTION.unpack_from(image.contents, place)
    _INSTRUCTION.pack_into(image.contents, place, instruction | bits)


def _branch(image: Image, place: int, target: int) -> None:
    if abs(target - place) >= 1 << 27:
        raise InternalError("the code is too large for AArch64's branches")
    _set_bits(image, place, ((target - place) >> 2) & 0x3FFFFFF)


def _page(image: Image, place: int, target: int) -> None:
    pages = (target >> 12) - (place >> 12)
    _set_bits(image, place, (pages & 3) << 29 | ((pages >> 2) & 0x7FFFF) << 5)


def _offset_in_page(unit: int) -> _Patch:
    return lambda image, place, target: _set_bits(image, place, (target & 0xFFF) // unit << 10)


class _Machine(NamedTuple):
    #: Jumps to the address in the word that follows it.
    stub: bytes
    #: By relocation type: references to a symbol, and to a word that holds its address.
    direct: dict[int, _Patch]
    through_pointer: dict[int, _Patch]


_X86_64 = _Machine(
    stub=bytes.fromhex("ff2502000000 cccc"),  # jmp *2(%rip)
    direct={
        1: _absolute,  # 64
        2: _relative,  # PC32
        4: _relative,  # PLT32
    },
    through_pointer={
        9: _relative,  # GOTPCREL
        41: _relative,  # GOTPCRELX
        42: _relative,  # REX_GOTPCRELX
    },
)
_AARCH64 = _Machine(
    stub=bytes.fromhex("50000058 00021fd6"),  # ldr x16, .+8; br x16
    direct={
        257: _absolute,  # ABS64
        261: _relative,  # PREL32
        275: _page,  # ADR_PREL_PG_HI21
        277: _offset_in_page(1),  # ADD_ABS_LO12_NC
        278: _offset_in_page(1),  # LDST8_ABS_LO12_NC
        282: _branch,  # JUMP26
        283: _branch,  # CALL26
        284: _offset_in_page(2),  # LDST16_ABS_LO12_NC
        285: _offset_in_page(4),  # LDST32_ABS_LO12_NC
        286: _offset_in_page(8),  # LDST64_ABS_LO12_NC
        299: _offset_in_page(16),  # LDST128_ABS_LO12_NC
    },
    through_pointer={
        311: _page,  # ADR_GOT_PAGE
        312: _offset_in_page(8),  # LD64_GOT_LO12_NC
    },
)
#: By ELF's `e_machine`.
_MACHINES = {62: _X86_64, 183: _AARCH64}
