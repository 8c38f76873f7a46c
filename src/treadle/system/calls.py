"""What Treadle has the operating system do: for memory, libraries, files and processes."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import signal
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from ctypes import c_int, c_long, c_size_t, c_void_p
from pathlib import Path

HUGE_PAGE = 2 << 20
#: Those whose handlers raise: to interrupt, to shut down, or at a time limit.
STOPPING_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM

_ANONYMOUS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
_SYNC_FILE_RANGE_WRITE = 2
_MADV_POPULATE_WRITE = 23
_MAP_FAILED = c_void_p(-1).value

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = (c_void_p, c_size_t, c_int, c_int, c_int, c_long)
_libc.mmap.restype = c_void_p
_libc.mprotect.argtypes = (c_void_p, c_size_t, c_int)
_libc.madvise.argtypes = (c_void_p, c_size_t, c_int)
_libc.munmap.argtypes = (c_void_p, c_size_t)


def map_pages(size: int, huge: bool | None = None) -> memoryview:
    """Zeros from the start of a page, which take no room until they are touched.

    With `huge`, they start on a huge page if they fill any. None leaves it to the system.
    """
    slack = HUGE_PAGE if huge and size >= HUGE_PAGE else 0
    pages = mmap.mmap(-1, max(size, 1) + slack, _ANONYMOUS)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(pages)) % HUGE_PAGE if slack else 0
    if slack or huge is False:
        with suppress(OSError):  # where the system has no huge pages
            pages.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE, start, size)
    return memoryview(pages)[start : start + size]


def populate_pages(memory: memoryview) -> None:
    """Takes the page faults of part of `map_pages` ahead of time, if the system can."""
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    _libc.madvise(address, len(memory), _MADV_POPULATE_WRITE)


def discard_pages(address: int, size: int) -> None:
    """Gives back whole pages from `map_pages`, which then read as zeros."""
    _libc.madvise(address, size, mmap.MADV_DONTNEED)


def map_code(owner: object, size: int, placed_at: Callable[[int], bytes]) -> int:
    """The address of executable memory, which holds what `placed_at` gives while `owner` lives."""
    start: int = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, _ANONYMOUS, -1, 0)
    if start != _MAP_FAILED:
        # Not at exit, when workers and daemon threads may still be running the code.
        weakref.finalize(owner, _libc.munmap, start, size).atexit = False
        ctypes.memmove(start, placed_at(start), size)
        if not _libc.mprotect(start, size, mmap.PROT_READ | mmap.PROT_EXEC):
            return start
    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def c_function(name: str) -> int | None:
    """Its address, if the C library or another that the whole process sees has it."""
    with suppress(AttributeError):
        return ctypes.cast(_libc[name], c_void_p).value
    return None


def open_library(name: str) -> tuple[ctypes.CDLL, bool]:
    """Also gives whether the process had it already."""
    try:
        return ctypes.CDLL(name, os.RTLD_NOLOAD), True
    except OSError:
        return ctypes.CDLL(name), False


def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
    """Several threads may read one file at once. Gives the count of bytes, 0 at the end."""
    return os.preadv(descriptor, [buffer], offset)


def write_at(descriptor: int, data: memoryview, offset: int) -> None:
    while data:
        count = os.pwrite(descriptor, data, offset)
        data, offset = data[count:], offset + count


def write_past_cache(descriptor: int, pages: memoryview, offset: int) -> None:
    """The disk reads whole pages where they lie. A file system that cannot gets a plain write."""
    import fcntl  # Loading an artifact has no use for it.

    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
        write_at(descriptor, pages, offset)
        return
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    finally:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
    write_at(descriptor, pages, offset)


def sync(path: Path) -> None:
    """Returns when a file or a folder is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # the file system has no such thing
            raise
    finally:
        os.close(descriptor)


def start_sync(descriptor: int) -> None:
    """Has the disk begin on what was written, without waiting. A later `sync` reports errors."""
    _libc.sync_file_range(descriptor, c_long(0), c_long(0), _SYNC_FILE_RANGE_WRITE)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Raises `BlockingIOError` if another holds the lock."""
    import fcntl  # Loading an artifact has no use for it.

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def tell_perf(lines: Iterable[str]) -> None:
    """perf looks in this one place, after the process has ended."""
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
    with (
        suppress(OSError),
        open(os.open(f"/tmp/perf-{os.getpid()}.map", flags, 0o600), "w") as file,
    ):
        file.writelines(lines)


def after_fork(action: Callable[[], object]) -> None:
    os.register_at_fork(after_in_child=action)


@contextmanager
def dying_after(seconds: int) -> Iterator[None]:
    """Ends the process if the block takes longer, even in native code."""
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)
