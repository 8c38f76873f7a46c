"""Writes an artifact: an uncompressed zip of the weights, the code and the manifest."""

from __future__ import annotations

import os
import struct
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import field, is_dataclass, replace
from typing import Any, BinaryIO, TypeAlias

import numpy as np
from zlib_ng import zlib_ng

from treadle.artifact.formula import Formula
from treadle.artifact.image import Image
from treadle.artifact.manifest import MANIFEST, WEIGHTS, Kernel, Manifest, Site
from treadle.errors import InternalError
from treadle.frozen import frozen
from treadle.ir import abi
from treadle.ir.device import DeviceKernel
from treadle.ir.dtypes import Array
from treadle.ir.index import Derived, Index, IndexExpr, Symbol
from treadle.ir.program import Program
from treadle.ir.sizes import names_in
from treadle.targets import MathMode, Target

Output: TypeAlias = BinaryIO | Image

_PAGE = 4096
#: Still in the cache when it is written, after its checksum was taken.
_PIECE = 512 << 10
_LOCAL_HEADER_BYTES = 30
_ZIP64_FIELD_BYTES = 20
#: The extra field that Android's zipalign pads with: a tag, a length and the alignment.
_PADDING = struct.Struct("<HHH")
_PADDING_TAG = 0xD935


@frozen
class Code:
    """All that was compiled for a program, by the names of the functions."""

    objects: Mapping[str, bytes]
    support: Mapping[str, bytes]
    llvm_ir: Mapping[str, str] = field(default_factory=dict)
    kernels: Sequence[DeviceKernel] = ()
    kernel_suffix: str = ""
    #: The machine that `objects` are for, if that is not the target.
    host_triple: str | None = None


class Writer:
    """Fills an empty, seekable file. The weights go first, so the code need not be ready."""

    def __init__(self, file: Output, program: Program) -> None:
        self._file, self._program = file, program
        self._weights = _aligned_first_member(WEIGHTS, program.weight_bytes)

    def write_weights(self, report: Callable[[float], None] = lambda done: None) -> None:
        """Not through `zipfile`, whose checksum takes longer than all the rest."""
        file, member = self._file, self._weights
        if isinstance(file, Image):
            attached = sum(map(len, self._program.attachments.values()))
            file.reserve(_PAGE + member.file_size + attached)
        file.write(member.FileHeader(zip64=True))
        for data in _weights(self._program, report):
            for start in range(0, len(data), _PIECE):
                member.CRC = zlib_ng.crc32(data[start : start + _PIECE], member.CRC)
                file.write(data[start : start + _PIECE])
            del data  # before the next one is made
        file.seek(0)
        file.write(member.FileHeader(zip64=True))
        file.seek(0, os.SEEK_END)

    def write_code(self, code: Code, target: Target, math: MathMode) -> None:
        with zipfile.ZipFile(self._file, "w") as archive:
            archive.filelist.append(self._weights)
            self._write_code(archive, code, target, math)

    def _write_code(
        self, archive: zipfile.ZipFile, code: Code, target: Target, math: MathMode
    ) -> None:
        program = self._program
        manifest = Manifest(
            abi_version=abi.VERSION,
            entry=abi.ENTRY if program.is_whole and not program.exports else "",
            target=target,
            math=math,
            inputs=program.inputs,
            outputs=program.outputs,
            state=program.state,
            interface=program.interface,
            checks=program.checks,
            sites=tuple(Site(**vars(each)) for each in _stored(program.sites)),
            weight_bytes=program.weight_bytes,
            code=_write_members(archive, "code/{}.o", code.objects),
            support=_write_members(archive, "support/{}.o", code.support),
            kernels=tuple(_write_kernel(archive, x, code.kernel_suffix) for x in code.kernels),
            host_triple=code.host_triple,
            copy_takes_context=target.family.has_own_memory,
            llvm_ir=_write_members(archive, "code/{}.ll", code.llvm_ir),
            functions=_stored(program.exports),
            operators=program.operators,
            arena=_stored(program.arena),
            derived_sizes=_derived_sizes(program),
            attachments=_write_members(archive, "{}", program.attachments),
        )
        archive.writestr(_member(MANIFEST), manifest.to_json())


def formula_of(index: Index) -> Formula:
    if isinstance(index, int):
        return index
    if isinstance(index, Symbol):
        return index.name
    if isinstance(index, Derived):
        return [index.kind, formula_of(index.left), formula_of(index.right)]
    return ["add", *(["mul", factor, *map(formula_of, atoms)] for atoms, factor in index.terms)]


def _stored(value: Any) -> Any:
    """The same records, with a formula in place of each index."""
    if isinstance(value, IndexExpr):
        return formula_of(value)
    if isinstance(value, tuple):
        return tuple(map(_stored, value))
    if is_dataclass(type(value)):
        return replace(value, **{name: _stored(each) for name, each in vars(value).items()})
    return value


def _derived_sizes(program: Program) -> tuple[tuple[str, Formula], ...]:
    sizes = [n for site in program.sites for n in (site.flops, site.traffic) if n is not None]
    if arena := program.arena:
        sizes += (arena.scratch, *arena.slots, *(tenant.size for tenant in arena.tenants))
    return tuple((each.name, formula_of(each.definition)) for each in names_in(*sizes))


def _write_kernel(archive: zipfile.ZipFile, kernel: DeviceKernel, suffix: str) -> Kernel:
    code, llvm_ir = (f"device/{kernel.name}.{each}" for each in (suffix, "ll"))
    archive.writestr(_member(code), kernel.code)
    archive.writestr(_member(llvm_ir), kernel.llvm_ir)
    return Kernel(kernel.name, kernel.workgroup, kernel.parameters, code, llvm_ir)


def _weights(program: Program, report: Callable[[float], None]) -> Iterator[bytes | memoryview]:
    """Each in turn, and the zeros between them."""
    position = 0
    for weight in program.weights:
        array = weight.make()
        if not position <= weight.offset <= program.weight_bytes - array.nbytes:
            raise InternalError(f"the weight at {weight.offset} overruns its neighbour or the end")
        yield bytes(weight.offset - position)
        yield from _bytes_of(array)
        position = weight.offset + array.nbytes
        report(position / max(program.weight_bytes, 1))
        del array  # before the next one is made
    yield bytes(program.weight_bytes - position)


def _bytes_of(array: Array) -> Iterator[memoryview]:
    """A view is copied a part at a time, which then needs no new pages and stays in the cache."""
    if array.flags.c_contiguous or array.nbytes <= _PIECE:
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    elif rows := _PIECE * len(array) // array.nbytes:
        for start in range(0, len(array), rows):
            yield from _bytes_of(array[start : start + rows])
    else:
        for row in array:
            yield from _bytes_of(row)


def _write_members(
    archive: zipfile.ZipFile, pattern: str, contents: Mapping[str, bytes | str]
) -> tuple[str, ...]:
    members = {pattern.format(name): code for name, code in contents.items()}
    for name, code in members.items():
        archive.writestr(_member(name), code)
    return tuple(members)


def _member(name: str) -> zipfile.ZipInfo:
    """A member with the format's earliest date, so that equal programs give equal bytes."""
    member = zipfile.ZipInfo(name)
    member.external_attr = 0o100644 << 16
    return member


def _aligned_first_member(name: str, size: int) -> zipfile.ZipInfo:
    member = _member(name)
    member.file_size = member.compress_size = size
    member.header_offset = member.CRC = 0
    room = _PAGE - _LOCAL_HEADER_BYTES - len(name) - _ZIP64_FIELD_BYTES
    member.extra = _PADDING.pack(_PADDING_TAG, room - 4, _PAGE).ljust(room, b"\0")
    return member
