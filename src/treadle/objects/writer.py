"""Writes and edits ELF objects, and gathers them in an archive, for any architecture."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from typing import BinaryIO

from treadle.errors import ArtifactError
from treadle.frozen import frozen
from treadle.ir import abi
from treadle.objects import elf
from treadle.objects.elf import HEADER, SECTION, SYMBOL, ObjectFile
from treadle.targets.processors import X86_64, Toolchain

_IDENTITY = b"\x7fELF\2\1\1"  # 64 bits, little-endian, version 1
_ET_REL = 1
_SHF_X86_64_LARGE = 0x10000000
_GLOBAL_OBJECT = 0x11
_STV_DEFAULT, _STV_HIDDEN = 0, 2

_ARCHIVE_MAGIC = b"!<arch>\n"
_ARCHIVE_HEADER_BYTES = 60
#: An archive gives a member's size in ten digits.
_LARGEST_MEMBER = 10**10 - 1
_COPY_BYTES = 8 << 20


@frozen
class Member:
    """An object file, in parts, so that the weights are never copied."""

    parts: tuple[bytes | memoryview, ...]
    defines: tuple[str, ...]

    @property
    def size(self) -> int:
        return sum(map(len, self.parts))

    def write(self, file: BinaryIO) -> None:
        for part in self.parts:
            for start in range(0, len(part), _COPY_BYTES):
                file.write(part[start : start + _COPY_BYTES])


def data_object(symbol: str, data: bytes | memoryview, toolchain: Toolchain) -> Member:
    """Read-only bytes under a hidden symbol, in the section that linkers keep out of the way."""
    # Without the note, a linker takes the object to need an executable stack.
    names = ["", ".lrodata", ".symtab", ".strtab", ".note.GNU-stack", symbol]
    strings = "".join(f"{name}\0" for name in names).encode()
    name_at = [sum(len(name) + 1 for name in names[:n]) for n in range(len(names))]
    symbols = bytes(SYMBOL.size)
    symbols += SYMBOL.pack(name_at[5], _GLOBAL_OBJECT, _STV_HIDDEN, 1, 0, len(data))
    symbols_at = HEADER.size + 5 * SECTION.size
    strings_at = symbols_at + len(symbols)
    data_at = -(-(strings_at + len(strings)) // abi.ALIGNMENT) * abi.ALIGNMENT
    flags = elf.SHF_ALLOC | (_SHF_X86_64_LARGE if toolchain == X86_64.toolchain else 0)
    sections = (
        # The fields of a `SectionHeader`, after its name.
        (0, 0, 0, 0, 0, 0, 0, 0, 0),
        (elf.SHT_PROGBITS, flags, 0, data_at, len(data), 0, 0, abi.ALIGNMENT, 0),
        (elf.SHT_SYMTAB, 0, 0, symbols_at, len(symbols), 3, 1, 8, SYMBOL.size),
        (elf.SHT_STRTAB, 0, 0, strings_at, len(strings), 0, 0, 1, 0),
        (elf.SHT_PROGBITS, 0, 0, data_at, 0, 0, 0, 1, 0),
    )
    head = HEADER.pack(
        *(_IDENTITY, _ET_REL, toolchain.elf_machine, 1, 0, 0, HEADER.size, toolchain.elf_flags),
        *(HEADER.size, 0, 0, SECTION.size, len(sections), 3),
    )
    head += b"".join(SECTION.pack(name_at[n], *fields) for n, fields in enumerate(sections))
    return Member(((head + symbols + strings).ljust(data_at, b"\0"), data), (symbol,))


def renamed(code: bytes, hidden: Mapping[str, str], public: Mapping[str, str]) -> Member:
    """An object with new names for its symbols, both where it defines and where it uses them."""
    file, edited, defines = ObjectFile(code), bytearray(code), []
    table = next(each for each in file.headers if each.kind == elf.SHT_SYMTAB)
    strings = bytearray(file.contents(file.headers[table.link]))
    for number, symbol in enumerate(file.symbols()):
        if symbol.is_global and (new := public.get(symbol.name) or hidden.get(symbol.name)):
            place = table.offset + number * SYMBOL.size
            _, info, _, *rest = SYMBOL.unpack_from(code, place)
            visibility = _STV_DEFAULT if symbol.name in public else _STV_HIDDEN
            SYMBOL.pack_into(edited, place, len(strings), info, visibility, *rest)
            strings += new.encode() + b"\0"
            defines += [new] if symbol.section else []
    # The longer table of names goes at the end.
    moved = file.headers[table.link]._replace(offset=len(code), size=len(strings))
    SECTION.pack_into(edited, file.headers_at + table.link * SECTION.size, *moved)
    return Member((bytes(edited + strings),), tuple(defines))


def write_archive(file: BinaryIO, members: Sequence[Member]) -> None:
    """A static library with its index. Only the last member may end beyond 4 GB."""
    if any(member.size > _LARGEST_MEMBER for member in members):
        raise ArtifactError("a static library cannot hold 10 GB of weights. Export a .so instead.")
    symbols = [name.encode() + b"\0" for member in members for name in member.defines]
    index_bytes = 4 + 4 * len(symbols) + sum(map(len, symbols))
    start, starts = len(_ARCHIVE_MAGIC) + _with_header(index_bytes), []
    for member in members:
        starts += [start] * len(member.defines)
        start += _with_header(member.size)
    index = Member((struct.pack(f">{1 + len(symbols)}I", len(symbols), *starts), *symbols), ())
    file.write(_ARCHIVE_MAGIC)
    for name, member in [("/", index), *((f"{n}.o/", each) for n, each in enumerate(members))]:
        file.write(f"{name:16}{0:<12}{0:<6}{0:<6}{644:<8}{member.size:<10}`\n".encode())
        member.write(file)
        file.write(b"\n" * (member.size % 2))


def _with_header(size: int) -> int:
    return _ARCHIVE_HEADER_BYTES + size + size % 2
