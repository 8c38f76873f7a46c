"""What a function's body draws on: memory for intermediate results, threads, other functions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from treadle.ir import abi, traverse
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.abi import Context
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Symbol
from treadle.ir.nodes import Expr, Function, Var
from treadle.ir.program import LaunchSite
from treadle.schedule.language.fragments import FRAGMENT_AXES
from treadle.schedule.program.bounds import Faults
from treadle.schedule.program.fragments import Fragments
from treadle.schedule.refusals import refusal
from treadle.schedule.terms import axis_symbols

#: Larger buffers, and those that would take a function past its share, go in the arena.
MOST_BYTES_ON_STACK, STACK_SHARE_BYTES = 16 << 10, 256 << 10


class Workspace:
    """Of a host function, which has an arena and launches kernels."""

    def __init__(self, b: Builder, name: str, sizes: frozenset[Symbol]) -> None:
        """`sizes` are the symbols that are known on entry."""
        self.b = b
        self.callees: dict[str, Function] = {}
        #: The line that first calls each function that is defined elsewhere.
        self.externs: dict[str, str] = {}
        #: None if accesses are not to be checked.
        self.faults: Faults | None = None
        self.context = Var(ir.pointer_to(DType.i64), "context")
        self.sites: list[LaunchSite] = []
        #: Whether the code may call the functions that this process has registered.
        self.calls_back = False
        self.fragments = Fragments(b)
        self._name, self.sizes, self._stack_bytes = name, sizes, 0
        self._threads = Symbol("threads", low=1)
        #: The number of the running thread, inside a kernel.
        self._thread: Symbol | None = None
        #: By owner, bytes and whether each thread has its own.
        self._slots: dict[tuple[object, Index, bool], Var] = {}

    def allocate(
        self, owner: object, dtype: DType, count: Index, name: str, scope: str = "global"
    ) -> Expr:
        """Uninitialised memory for the rest of the block. An owner has one piece at a time."""
        if scope in FRAGMENT_AXES:
            room = partial(self._allocate, owner, dtype, name=name, scope="local")
            return self.fragments.allocate(scope, count, room)
        return self._allocate(owner, dtype, count, name, scope)

    def _allocate(self, owner: object, dtype: DType, count: Index, name: str, scope: str) -> Expr:
        size = _aligned_bytes(dtype, count)
        room = min(MOST_BYTES_ON_STACK, STACK_SHARE_BYTES - self._stack_bytes)
        if isinstance(count, int) and isinstance(size, int) and size <= room:
            self._stack_bytes += size
            return self.b.allocate(dtype, [max(count, 0)], name).pointer
        return self._in_arena(owner, dtype, count, name)

    def _in_arena(self, owner: object, dtype: DType, count: Index, name: str) -> Expr:
        size = _aligned_bytes(dtype, count)
        if axis_symbols(size) or not ix.symbols_of(size) <= self.sizes:
            cause = f"Its size, {count}, does not follow from the function's arguments."
            remedy = "Use a size that no loop changes, and make each variable an argument."
            raise refusal(f"allocate {name}", cause, remedy, self.b.source)
        key = owner, size, self._thread is not None
        slot = self._slots.setdefault(key, Var(ir.pointer_to(dtype), name))
        if self._thread is None:
            return slot
        return self.b.let(ex.address(slot, self._thread * (size // dtype.size)), name)

    @contextmanager
    def parallel(self, name: str, stop: Index, start: Index) -> Iterator[Index]:
        """Makes the body a kernel, with a task for each iteration. Inside one, it is a loop."""
        b = self.b
        if self._thread is not None or stop - start == 1:
            with b.loop(name, stop, start) as position:
                yield position
            return
        source, task, thread = b.source, Symbol(name, 0, stop - start - 1), Symbol("thread")
        self._thread = thread
        with b.capture() as body:
            yield start + task
        self._thread = None
        captured = [
            x for x in traverse.free_variables(tuple(body), task) if x not in (task, thread)
        ]
        for position, variable in enumerate(captured):
            if isinstance(variable, Var) and not variable.type.scope:
                # A kernel takes only pointers and symbols.
                cell = b.allocate(variable.type.dtype, [variable.type.lanes], variable.name).pointer
                assert isinstance(cell, Var)
                b.store(cell, 0, variable)
                body.insert(
                    0, ir.Let(variable, ex.load(cell, 0, variable.type.lanes), source=source)
                )
                captured[position] = cell
        kernel = f"{self._name}_parallel{len(self.sites)}"
        self.callees[kernel] = Function(kernel, (task, thread, *captured), tuple(body), None, True)
        tasks, arguments = ix.maximum(stop - start, 0), tuple(map(ex.as_expr, captured))
        b.add(ir.Launch(self.context, kernel, tasks, arguments, len(self.sites), source=source))
        self.sites.append(LaunchSite(kernel, (source,), None))

    @contextmanager
    def bound(self, tag: str, extents: Sequence[tuple[str, Index]]) -> Iterator[Index]:
        """The scope of a thread axis. `extents` has its own, then those of the scopes inside."""
        open_loop = self.parallel if tag.startswith("blockIdx") else self.b.loop
        with open_loop(tag, ix.maximum(extents[0][1], 0), 0) as position:
            yield position

    def barrier(self) -> None:
        cause = "Only the threads of a GPU's workgroup can wait for each other."
        remedy = "Build for a GPU, and put it after a scope_attr that gives a thread_extent."
        raise refusal("place a barrier", cause, remedy, self.b.source)

    @property
    def most_bytes(self) -> Index:
        """Of the arena, for any number of threads."""
        return ix.total(size * (abi.MAX_THREADS if own else 1) for _, size, own in self._slots)

    def reserve(self) -> None:
        """Defines the slots that the body turned out to need. It belongs before the body."""
        b = self.b
        if not self._slots:
            return
        b.add(ir.Let(self._threads, ex.load(self.context, Context.THREADS), source=b.source))
        starts: list[Index] = [0]
        for _, size, is_private in self._slots:
            starts.append(starts[-1] + size * (self._threads if is_private else 1))
        address = b.call_for(
            ir.I64, ex.load(self.context, Context.RESERVE), self.context, starts[-1]
        )
        with b.if_(ex.apply("eq", address, 0)):
            b.return_(abi.OUT_OF_MEMORY)
        arena = b.let(ex.reinterpret(address, ir.pointer_to(DType.u8)), "arena")
        for slot, start in zip(self._slots.values(), starts, strict=False):
            b.add(
                ir.Let(slot, ex.reinterpret(ex.address(arena, start), slot.type), source=b.source)
            )


def _aligned_bytes(dtype: DType, count: Index) -> Index:
    return ix.round_up(ix.maximum(count, 0) * dtype.size, abi.ALIGNMENT)
