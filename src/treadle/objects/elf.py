"""The records of a 64-bit, little-endian ELF object file, and a reader of them."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
SECTION = struct.Struct("<IIQQQQIIQQ")
#: Its name, its binding and type, its visibility, its section, its offset there, and its size.
SYMBOL = struct.Struct("<IBBHQQ")
_RELOCATION = struct.Struct("<QIIq")

SHT_PROGBITS, SHT_SYMTAB, SHT_STRTAB, SHT_RELA = 1, 2, 3, 4
SHF_WRITE, SHF_ALLOC = 1, 2
_STB_LOCAL = 0


class Section(NamedTuple):
    name: str
    alignment: int
    is_writable: bool
    contents: bytes


class Symbol(NamedTuple):
    name: str
    is_global: bool
    #: 0 if another file defines it.
    section: int
    offset: int


class Relocation(NamedTuple):
    offset: int
    kind: int
    symbol: int
    addend: int


class SectionHeader(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class ObjectFile:
    def __init__(self, data: bytes) -> None:
        self._data = data
        *fields, count, self._names = HEADER.unpack_from(data)
        self.machine, self.headers_at = fields[2], fields[6]
        table = data[self.headers_at : self.headers_at + count * SECTION.size]
        self.headers = list(map(SectionHeader._make, SECTION.iter_unpack(table)))

    def sections(self) -> Iterator[tuple[int, Section]]:
        """Those that belong in memory, with their numbers."""
        for number, header in enumerate(self.headers):
            if header.flags & SHF_ALLOC:
                name, alignment = self._string(self._names, header.name), header.alignment or 1
                is_writable = bool(header.flags & SHF_WRITE)
                yield number, Section(name, alignment, is_writable, self.contents(header))

    def symbols(self) -> list[Symbol]:
        return [
            Symbol(self._string(header.link, name), info >> 4 != _STB_LOCAL, section, offset)
            for header in self.headers
            if header.kind == SHT_SYMTAB
            for name, info, _, section, offset, _ in SYMBOL.iter_unpack(self.contents(header))
        ]

    def relocations(self) -> Iterator[tuple[int, Iterator[Relocation]]]:
        """The number of each section that has some, with them."""
        for header in self.headers:
            if header.kind == SHT_RELA:
                entries = _RELOCATION.iter_unpack(self.contents(header))
                yield header.info, map(Relocation._make, entries)

    def contents(self, header: SectionHeader) -> bytes:
        return self._data[header.offset : header.offset + header.size]

    def _string(self, table: int, offset: int) -> str:
        start = self.headers[table].offset + offset
        return self._data[start : self._data.index(0, start)].decode()
