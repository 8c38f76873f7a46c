"""What a function for a GPU draws on: kernels, their grids, and memory of each scope."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import field

from treadle.frozen import frozen
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir import traverse
from treadle.ir.buffer import Buffer
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Symbol
from treadle.ir.nodes import Expr, Var
from treadle.ir.program import LaunchSite
from treadle.loops.outlining import outline
from treadle.schedule.device.fragments import WaveFragments
from treadle.schedule.device.sharing import BLOCK_TAGS, LANE_TAG, THREAD_TAGS
from treadle.schedule.program.workspace import Workspace
from treadle.schedule.refusals import refusal
from treadle.targets.target import Target

#: Of one thread. Every chip can give a thread a stack of this size.
MOST_PRIVATE_BYTES = 64 << 10


@frozen
class Grid:
    """The kernel that is being built. Its three dimensions lie over the flat ones of a launch."""

    extents: Mapping[str, Index]
    threads: int
    thread: Symbol
    #: Where this thread is along each axis.
    positions: dict[str, Index] = field(default_factory=dict)

    def size(self, tag: str) -> int:
        return ix.evaluate(self.extents.get(tag, 1), {})

    def stride(self, tag: str) -> int:
        """How far apart the numbers of two neighbours along a thread axis are."""
        return math.prod(map(self.size, THREAD_TAGS[THREAD_TAGS.index(tag) + 1 :]))


class DeviceWorkspace(Workspace):
    """Its arena is on the device, so only its kernels may touch a tensor."""

    def __init__(
        self,
        b: Builder,
        name: str,
        sizes: frozenset[Symbol],
        arguments: Sequence[Buffer],
        target: Target,
    ) -> None:
        super().__init__(b, name, sizes)
        self.grid: Grid | None = None
        self.fragments = WaveFragments(b, target, self._lane)
        #: The bytes that a kernel may touch from each global pointer on.
        self._spans = {each.pointer: _bytes_spanned(each) for each in arguments}
        #: By owner. A kernel that uses one makes it at its top, for all unrolled copies to share.
        self._arrays: dict[object, ir.Allocate] = {}

    def _lane(self, wave_size: int) -> Index:
        if not self.grid or self.grid.size(LANE_TAG) % wave_size:
            cause = f"The lanes of a wave hold it, and a wave of this chip has {wave_size}."
            remedy = f"Give {LANE_TAG} that extent."
            raise refusal("use a fragment", cause, remedy, self.b.source)
        return self.grid.positions[LANE_TAG] % wave_size

    def _allocate(self, owner: object, dtype: DType, count: Index, name: str, scope: str) -> Expr:
        if scope == "global" and not self.grid:
            slot = self._in_arena(owner, dtype, count, name)
            self._spans[slot] = ix.maximum(count, 0) * dtype.size
            return slot
        if not isinstance(count, int):
            cause = f"Its size, {count}, is not fixed."
            remedy = "Use a fixed size. For a stage, compute it at a loop whose tile has one."
            raise refusal(f"allocate {name}", cause, remedy, self.b.source)
        fixed, is_private = max(count, 0), scope in ("global", "local")
        if is_private and self.grid:
            return self.b.allocate(dtype, [fixed], name).pointer
        pointer = Var(ir.pointer_to(dtype, "private" if is_private else "shared"), name)
        array = ir.Allocate(pointer, fixed, source=self.b.source)
        return self._arrays.setdefault(owner, array).variable

    @contextmanager
    def parallel(self, name: str, stop: Index, start: Index) -> Iterator[Index]:
        with self.b.loop(name, stop, start) as position:
            yield position

    @contextmanager
    def bound(self, tag: str, extents: Sequence[tuple[str, Index]]) -> Iterator[Index]:
        known = self.grid.extents if self.grid else dict(extents)
        for axis, extent in extents:
            if known.get(axis, 1) != extent:
                cause = f"The kernel's {axis} has the extent {known.get(axis, 1)}."
                remedy = "Give an axis one extent, or start another kernel with new_scope."
                raise refusal(f"give {axis} the extent {extent}", cause, remedy, self.b.source)
        if self.grid:
            yield self.grid.positions.get(tag, 0)
            return
        with self.kernel(known) as grid:
            yield grid.positions[tag]

    def barrier(self) -> None:
        if not self.grid:
            super().barrier()
        self.b.barrier()

    @contextmanager
    def kernel(self, extents: Mapping[str, Index]) -> Iterator[Grid]:
        """Makes the body a kernel, and launches it. An axis that is left out has one position."""
        b, source = self.b, self.b.source
        blocks, sizes = ([extents.get(x, 1) for x in tags] for tags in (BLOCK_TAGS, THREAD_TAGS))
        tasks, threads = ix.product(ix.maximum(each, 0) for each in blocks), ix.product(sizes)
        if not isinstance(threads, int) or threads < 1:
            cause = f"A workgroup would have {threads} threads."
            raise refusal("make a kernel", cause, "Use a fixed, positive number.", source)
        task, thread = Symbol("workgroup", 0, tasks - 1), Symbol("thread", 0, threads - 1)
        self.grid = grid = Grid(extents, threads, thread)
        with b.capture() as body:
            for tags, number, shape in (BLOCK_TAGS, task, blocks), (THREAD_TAGS, thread, sizes):
                grid.positions.update(zip(tags, self.unravel(number, shape, tags), strict=True))
            yield grid
        self.grid, b.source = None, source
        self._launch(task, grid, tasks, body)

    def unravel(self, number: Index, shape: Sequence[Index], names: Sequence[str]) -> list[Index]:
        """As symbols, whose bounds are plainer to see than those of quotients."""
        return [
            0 if size == 1 else self.b.symbol(index, name, 0, size - 1)
            for index, size, name in zip(ix.unravel(number, shape), shape, names, strict=True)
        ]

    def _launch(self, task: Symbol, grid: Grid, tasks: Index, body: list[ir.Stmt]) -> None:
        source, site = self.b.source, len(self.sites)
        arrays: dict[object, ir.Stmt] = {each.variable: each for each in self._arrays.values()}
        made = [arrays[each] for each in traverse.free_variables(tuple(body)) if each in arrays]
        name, block = f"{self._name}_kernel{site}", (*reversed(made), *body)
        kernel, arguments = outline(name, task, grid.thread, block, grid.threads)
        pointers = [each for each in kernel.parameters if isinstance(each, Var)]
        if not pointers or tasks == 0:
            return
        _check_private_memory(block, source)
        if self.faults:
            self._spans[self.faults.record] = DType.i32.size
        self.callees[name], spans = kernel, tuple(self._spans[each] for each in pointers)
        self.b.add(
            ir.Launch(self.context, name, tasks, tuple(arguments), site, spans, source=source)
        )
        self.sites.append(LaunchSite(name, (source,), None, tuple(x.name for x in pointers)))


def _bytes_spanned(buffer: Buffer) -> Index:
    last = buffer.position([size - 1 for size in buffer.shape])
    return ix.maximum(last + 1, 0) * buffer.pointer.type.dtype.size


def _check_private_memory(body: ir.Block, source: str) -> None:
    sizes = {
        each: each.count * each.variable.type.dtype.size
        for each in traverse.statements(body)
        if isinstance(each, ir.Allocate) and each.variable.type.scope == "private"
    }
    if (total := sum(sizes.values())) > MOST_PRIVATE_BYTES:
        largest = max(sizes, key=sizes.__getitem__)
        raise refusal(
            f"give each thread its own {largest.variable.name}",
            f"A thread would need {total} bytes, but the most is {MOST_PRIVATE_BYTES}.",
            "Compute it at a loop further in, or use compute_root.",
            largest.source or source,
        )
