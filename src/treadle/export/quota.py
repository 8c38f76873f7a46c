"""Native code that finds a process's CPU quota, as `system.machine.cpu_quota` does in Python."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from treadle.codegen.support.words import WORD, WordBuilder, eq, lt, ne
from treadle.export import constants
from treadle.export.constants import Constants, address_of, set_byte
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.index import Index
from treadle.ir.nodes import Expr

#: Linux's longest path, and room for a file's name after two of them.
_PATH_BYTES, _NAME_BYTES = 4096, 64
_LIMIT_BYTES = 64


def within_quota(b: WordBuilder, texts: Constants, threads: Index) -> Index:
    """No more threads than the tightest control group has processors' worth of time, or else 1."""
    reader = _Reader(b, texts, threads)
    with reader.lines("/proc/self/cgroup") as line:
        _, controllers, group = reader.fields(line, ":", ":", "\n")
        is_unified = b.let(eq(b.result("strlen", controllers), 0))
        with b.if_(ex.apply("or", is_unified, reader.lists_cpu(controllers))):
            reader.visit_mounts(group, is_unified)
    return b.word(ex.apply("max", reader.least, 1))


class _Reader:
    """Each method writes the code that does what it says."""

    def __init__(self, b: WordBuilder, texts: Constants, threads: Index) -> None:
        self._b, self._texts, self._base = b, texts, address_of(b, constants.SYMBOL)
        self.least = b.variable(ex.as_expr(threads), "least")

    @contextmanager
    def lines(self, path: str) -> Iterator[Index]:
        b, file = self._b, self._open(self._text(path))
        with b.if_(ne(file, 0)):
            line, room = b.local(1), b.local(1)
            b.set(line, 0, 0)
            b.set(room, 0, 0)
            length = b.variable(ex.as_expr(b.result("getline", line, room, file)), "length")
            with b.while_(lt(0, length)):
                yield b.get(line, 0)
                b.assign(length, b.result("getline", line, room, file))
            b.call("free", b.get(line, 0))
            b.call("fclose", file)

    def fields(self, line: Index, *endings: str) -> list[Index]:
        """Cuts a line up in place. A field that is missing is empty."""
        b, rest = self._b, self._b.local(1)
        b.set(rest, 0, line)
        found = [b.result("strsep", rest, self._text(ending)) for ending in endings]
        empty = ex.as_expr(self._text(""))
        return [b.word(ex.select(eq(each, 0), empty, each)) for each in found]

    def lists_cpu(self, names: Index) -> Expr:
        """Whether "cpu" is among names that have commas between them, and not only "cpuset"."""
        b, rest = self._b, self._b.local(1)
        b.set(rest, 0, names)
        is_found, left = b.variable(ex.FALSE, "is_found"), b.variable(ex.as_expr(names), "left")
        with b.while_(ne(left, 0)):
            name = b.result("strsep", rest, self._text(","))
            b.assign(is_found, ex.apply("or", is_found, self._is(name, "cpu")))
            b.assign(left, b.get(rest, 0))
        return is_found

    def visit_mounts(self, group: Index, is_unified: Expr) -> None:
        b = self._b
        with self.lines("/proc/self/mountinfo") as line:
            dash = b.result("strstr", line, self._text(" - "))
            with b.if_(ne(dash, 0)):
                *_, subtree, mount_point = self.fields(line, *" " * 5)
                kind, _, options = self.fields(dash + 3, " ", " ", "\n")
                is_legacy = ex.apply("and", self._is(kind, "cgroup"), self.lists_cpu(options))
                with b.if_(ex.select(is_unified, self._is(kind, "cgroup2"), is_legacy)):
                    self._visit_groups(mount_point, self._inside(group, subtree), is_unified)

    def _inside(self, group: Index, subtree: Index) -> Index:
        """A container sees only a subtree, which is mounted as if it were the whole."""
        b = self._b
        length = b.word(ex.select(self._is(subtree, "/"), ex.as_expr(0), self._length(subtree)))
        inner = b.variable(ex.as_expr(self._text("")), "inner")
        with b.if_(eq(b.int_result("strncmp", group, subtree, length), 0)):
            with b.if_(eq(b.int_result("strncmp", group + length, self._text("/"), 1), 0)):
                b.assign(inner, group + length)
        return b.word(inner)

    def _visit_groups(self, mount_point: Index, inner: Index, is_unified: Expr) -> None:
        """The group, and each that contains it."""
        b, folder = self._b, self._b.local((2 * _PATH_BYTES + _NAME_BYTES) // WORD)
        b.set(folder, 0, 0)
        b.call("strncat", folder, mount_point, _PATH_BYTES)
        top = folder + self._length(folder)
        b.call("strncat", folder, inner, _PATH_BYTES)
        end = b.variable(ex.as_expr(folder + self._length(folder)), "end")
        with b.while_(ne(end, 0)):
            name = b.word(end)
            with b.if_(is_unified):
                self._limit(*self._numbers(folder, name, "/cpu.max"))
            with b.else_():
                quota, _ = self._numbers(folder, name, "/cpu.cfs_quota_us")
                self._limit(quota, self._numbers(folder, name, "/cpu.cfs_period_us")[0])
            set_byte(b, name, 0)
            b.assign(end, b.result("strrchr", top, ord("/")))

    def _numbers(self, folder: Index, end: Index, name: str) -> tuple[Index, Index]:
        """The first two in a file. What is missing, or is "max", gives 0."""
        b, contents, rest = self._b, self._b.local(_LIMIT_BYTES // WORD + 1), self._b.local(1)
        b.call("memmove", end, self._text(name), len(name) + 1)
        b.set(contents, 0, 0)
        file = self._open(folder)
        with b.if_(ne(file, 0)):
            set_byte(b, contents + b.result("fread", contents, 1, _LIMIT_BYTES, file), 0)
            b.call("fclose", file)
        first = b.result("strtol", contents, rest, 10)
        return first, b.result("strtol", b.get(rest, 0), 0, 10)

    def _limit(self, quota: Index, period: Index) -> None:
        b = self._b
        with b.if_(ex.apply("and", lt(0, quota), lt(0, period))):
            b.assign(self.least, ix.minimum(b.word(self.least), quota // period))

    def _open(self, path: Index) -> Index:
        return self._b.result("fopen", path, self._text(constants.READ_ONLY_CLOSE_ON_EXEC))

    def _is(self, string: Index, text: str) -> Expr:
        return eq(self._b.int_result("strncmp", string, self._text(text), len(text) + 1), 0)

    def _length(self, string: Index) -> Index:
        return self._b.result("strlen", string)

    def _text(self, contents: str) -> Index:
        return self._base + self._texts.text(contents)
