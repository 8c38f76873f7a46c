"""Puts linked code into executable memory."""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref
from collections.abc import Iterable, Mapping
from ctypes import c_int, c_long, c_size_t, c_void_p

from treadle.errors import ArtifactError
from treadle.objects.linker import link

__all__ = ["Library"]

_MAP_FAILED = c_void_p(-1).value


class Library:
    """Object files that are ready to call, for as long as this object lives."""

    def __init__(self, objects: Iterable[bytes], linked: Mapping[str, int] | None = None) -> None:
        """`linked` has the addresses of what the code calls outside the C library."""
        image = link(objects)
        size = len(image.contents)
        libc = _open_c_library()
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        start = libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
        if start == _MAP_FAILED:
            raise _refusal()
        # Not at exit, when workers and daemon threads may still be running the code.
        weakref.finalize(self, libc.munmap, start, size).atexit = False
        given = linked or {}
        placed = image.placed_at(start, lambda name: given.get(name) or _resolve(libc, name))
        ctypes.memmove(start, placed, size)
        if libc.mprotect(start, size, mmap.PROT_READ | mmap.PROT_EXEC):
            raise _refusal()
        self._addresses: dict[str, int] = {
            name: start + offset for name, offset in image.exports.items()
        }

    def address(self, name: str) -> int:
        return self._addresses[name]


def _open_c_library() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.argtypes = (c_void_p, c_size_t, c_int, c_int, c_int, c_long)
    libc.mmap.restype = c_void_p
    libc.mprotect.argtypes = (c_void_p, c_size_t, c_int)
    libc.munmap.argtypes = (c_void_p, c_size_t)
    return libc


def _resolve(libc: ctypes.CDLL, name: str) -> int:
    try:
        return ctypes.cast(libc[name], c_void_p).value or 0
    except AttributeError:
        raise ArtifactError(
            f"the compiled code calls {name}, which this system's C library lacks."
        ) from None


def _refusal() -> ArtifactError:
    return ArtifactError(
        f"cannot get executable memory for the compiled code: {os.strerror(ctypes.get_errno())}. "
        "Free some memory, or allow this process to map anonymous memory as executable."
    )
