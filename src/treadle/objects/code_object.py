"""Reads the metadata of an AMD code object: MessagePack, in an ELF note."""

from __future__ import annotations

import io
import struct
from typing import Any

from treadle.objects.elf import ObjectFile

__all__ = ["kernel_metadata"]

#: The sizes of a note's owner and of its contents, its kind, and the owner with its padding.
_NOTE = struct.Struct("<III8s")
_NT_AMDGPU_METADATA = 32

_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
#: By first byte: the kind of an item, and the size of the number or length that follows.
_LONG_FORMS = {
    **{0xCC + n: (int, 1 << n) for n in range(4)},
    **{0xD9 + n: (str, 1 << n) for n in range(3)},
    **{0xDC + n: (list, 2 << n) for n in range(2)},
    **{0xDE + n: (dict, 2 << n) for n in range(2)},
}
#: The kinds whose number or length is in the first byte, by where their bytes start and stop.
_SHORT_FORMS = ((int, 0, 0x80), (dict, 0x80, 0x90), (list, 0x90, 0xA0), (str, 0xA0, 0xC0))


def kernel_metadata(code: bytes) -> dict[str, Any]:
    """Of a code object's one kernel. Raises `LookupError` or `ValueError` for anything else."""
    try:
        note = {each.name: each.contents for _, each in ObjectFile(code).sections()}[".note"]
        _, size, kind, _ = _NOTE.unpack_from(note)
    except struct.error:
        raise ValueError("it is not a code object") from None
    if kind != _NT_AMDGPU_METADATA:
        raise ValueError("it has no metadata")
    (kernel,) = _unpack(io.BytesIO(note[_NOTE.size :][:size]))["amdhsa.kernels"]
    return dict(kernel)


def _unpack(stream: io.BytesIO) -> Any:
    first = stream.read(1)[0]
    if first in _CONSTANTS:
        return _CONSTANTS[first]
    kind: type
    for kind, start, stop in _SHORT_FORMS:  # noqa: B007
        if start <= first < stop:
            number = first - start
            break
    else:
        kind, size = _LONG_FORMS[first]
        number = int.from_bytes(stream.read(size), "big")
    if kind is dict:
        return {_unpack(stream): _unpack(stream) for _ in range(number)}
    if kind is list:
        return [_unpack(stream) for _ in range(number)]
    return stream.read(number).decode() if kind is str else number
