"""Reads what a linker needs from a 64-bit, little-endian ELF object file."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

__all__ = ["ObjectFile", "Relocation", "Section", "Symbol"]

_HEADER = struct.Struct("<18xH20xQ12xHH")
_SECTION = struct.Struct("<IIQ8xQQIIQ8x")
_SYMBOL = struct.Struct("<IBxHQ8x")
_RELOCATION = struct.Struct("<QIIq")

_SHT_SYMTAB = 2
_SHT_RELA = 4
_SHF_WRITE = 1
_SHF_ALLOC = 2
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


class _Header(NamedTuple):
    name: int
    kind: int
    flags: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int


class ObjectFile:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self.machine, start, count, self._names = _HEADER.unpack_from(data)
        table = data[start : start + count * _SECTION.size]
        self._headers = list(map(_Header._make, _SECTION.iter_unpack(table)))

    def sections(self) -> Iterator[tuple[int, Section]]:
        """Those that belong in memory, with their numbers."""
        for number, header in enumerate(self._headers):
            if header.flags & _SHF_ALLOC:
                name, alignment = self._string(self._names, header.name), header.alignment or 1
                is_writable = bool(header.flags & _SHF_WRITE)
                yield number, Section(name, alignment, is_writable, self._contents(header))

    def symbols(self) -> list[Symbol]:
        return [
            Symbol(self._string(header.link, name), info >> 4 != _STB_LOCAL, section, offset)
            for header in self._headers
            if header.kind == _SHT_SYMTAB
            for name, info, section, offset in _SYMBOL.iter_unpack(self._contents(header))
        ]

    def relocations(self) -> Iterator[tuple[int, Iterator[Relocation]]]:
        """The number of each section that has some, with them."""
        for header in self._headers:
            if header.kind == _SHT_RELA:
                entries = _RELOCATION.iter_unpack(self._contents(header))
                yield header.info, map(Relocation._make, entries)

    def _contents(self, header: _Header) -> bytes:
        return self._data[header.offset : header.offset + header.size]

    def _string(self, table: int, offset: int) -> str:
        start = self._headers[table].offset + offset
        return self._data[start : self._data.index(0, start)].decode()
