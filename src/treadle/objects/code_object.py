"""Reads the metadata of an AMD code object: MessagePack, in an ELF note."""

from __future__ import annotations

import struct
from typing import Any

import msgpack

from treadle.objects.elf import ObjectFile

#: The sizes of a note's owner and of its contents, its kind, and the owner with its padding.
_NOTE = struct.Struct("<III8s")
_NT_AMDGPU_METADATA = 32


def kernel_metadata(code: bytes) -> dict[str, Any]:
    """Of a code object's one kernel. Raises `LookupError` or `ValueError` for anything else."""
    try:
        note = {each.name: each.contents for _, each in ObjectFile(code).sections()}[".note"]
        _, size, kind, _ = _NOTE.unpack_from(note)
    except struct.error:
        raise ValueError("it is not a code object") from None
    if kind != _NT_AMDGPU_METADATA:
        raise ValueError("it has no metadata")
    (kernel,) = msgpack.unpackb(note[_NOTE.size :][:size])["amdhsa.kernels"]
    return dict(kernel)
