"""Builds placed stages for a GPU: a kernel for each outermost one, with the barriers inside it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from treadle.ir import abi, traverse
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.buffer import Buffer
from treadle.ir.index import Index, Symbol
from treadle.ir.nodes import Expr
from treadle.loops.lockstep import interleaved
from treadle.schedule.device.grid import bound_loops, free_loops, grid_extents, stages_in
from treadle.schedule.device.lower import ThreadLowering, WaveTile
from treadle.schedule.device.matrix import (
    instruction_of,
    load_fragment,
    runs_by_waves,
    store_fragment,
    uses_fragments,
)
from treadle.schedule.device.sharing import BLOCK_TAGS, LANE_TAG, THREAD_TAGS, Sharing, tag_of
from treadle.schedule.device.workspace import DeviceWorkspace, Grid
from treadle.schedule.language import statements as st
from treadle.schedule.language.buffers import ExternOp
from treadle.schedule.language.fragments import FRAGMENT_AXES
from treadle.schedule.language.tensor import ComputeOp, Tensor
from treadle.schedule.lower import Place, Positions, Surroundings
from treadle.schedule.nest import Loop
from treadle.schedule.program.placement import Placed, Placement, unenforced
from treadle.schedule.program.realize import Realizer, Tile
from treadle.schedule.program.translate import Translator
from treadle.schedule.ranges import span
from treadle.schedule.refusals import refusal
from treadle.schedule.workgroup import Team
from treadle.targets.matrix import MatrixInstruction
from treadle.targets.target import Target

#: Of a workgroup, in a kernel whose schedule binds nothing.
DEFAULT_THREADS = 256


class DeviceRealizer(Realizer):
    _workspace: DeviceWorkspace

    def __init__(
        self, placement: Placement, translator: Translator, target: Target, sharing: Sharing
    ) -> None:
        super().__init__(placement, translator, target)
        assert target.gpu
        self._sharing, self._gpu = sharing, target.gpu
        #: The loops whose iterations run side by side.
        self._concurrent: set[Symbol] = set()

    def _extern(self, placed: Placed, op: ExternOp) -> None:
        """Code that declares no threads is run by one."""
        if not st.thread_scopes(op.body):
            with self._workspace.kernel({}):
                super()._extern(placed, op)
            return
        with self.b.capture() as on_host:
            super()._extern(placed, op)
        for statement in traverse.statements(tuple(on_host)):
            if isinstance(statement, ir.Store | ir.Call) or _needs_device(statement):
                cause = "It is outside every thread_extent, where the device's memory is not seen."
                remedy = "Move it after a scope_attr. Give it a new_scope to make it a kernel."
                raise refusal(f"run a statement of {op.name}", cause, remedy, statement.source)
        self.b.add(*on_host)

    def _compute(self, placed: Placed, op: ComputeOp, at: Positions, copies: int) -> None:
        if grid := self._workspace.grid:
            self._lower(placed, op, grid, at, copies)
            return
        extents, free = grid_extents(placed, self._gpu), free_loops(placed)
        shape = [loop.extent for loop in free]
        count, width = ix.product(shape), 1
        if free:
            if not any(self._has_threads(each) for each in stages_in(placed)):
                width = min(count, DEFAULT_THREADS) if isinstance(count, int) else DEFAULT_THREADS
                extents[LANE_TAG] = width
            extents[BLOCK_TAGS[-1]] = ix.ceildiv(count, width)
        with self._workspace.kernel(extents) as grid:
            number = grid.positions[BLOCK_TAGS[-1]] * width + grid.thread % width
            with self.b.if_(ex.less(number, count) if free else None):
                positions = self._workspace.unravel(number, shape, [x.axis.name for x in free])
                spread = {loop.symbol: each for loop, each in zip(free, positions, strict=True)}
                self._concurrent.update(spread)
                # Threads that each have elements of their own are as good as workgroups of one.
                own = grid if width == 1 else Grid({}, 1, grid.thread)
                self._workspace.grid = own
                self._lower(placed, op, own, {**at, **spread}, copies)

    def _lower(self, placed: Placed, op: ComputeOp, grid: Grid, at: Positions, copies: int) -> None:
        self._check_fragments(placed, op)
        bound = bound_loops(placed, self._sharing.home(placed.stage) == "global")
        self._concurrent.update(loop.symbol for loop in bound.values())
        # A thread beyond a short loop follows the last one, as far as the next barrier.
        at = {
            **at,
            **{x.symbol: ix.minimum(grid.positions[t], x.extent - 1) for t, x in bound.items()},
        }
        reduced = [tag for tag, loop in bound.items() if loop.axis.is_reduction]
        instruction, loops = instruction_of(placed.stage), {x.symbol: x for x in placed.nest.loops}
        is_private = self._sharing.home(placed.stage) == "private"

        def within(tag: str) -> Index:
            return (bound[tag].extent if tag in bound else 1) - 1 - grid.positions.get(tag, 0)

        # Of the threads that could compute an element in common memory, only the first does.
        together = [*reduced, *[LANE_TAG] * runs_by_waves(placed.stage)]
        owners = [tag for tag in THREAD_TAGS if tag not in together]
        virtual = [x for x in placed.path if self._sharing.is_interleaved(placed.stage, x)]
        limits = *map(within, owners), *(-at[loop.symbol] for loop in virtual)
        meetings = [x for x in loops if any(map(self._meets, placed.inside.get(loops[x], ())))]
        start = Place(at, copies=copies, meeting=meetings[-1] if meetings else None)
        around = Surroundings(
            partial(self._virtual_threads, placed),
            self._lanes(op),
            lambda loop, at, copies: self._enter(placed, loops[loop.symbol], at, copies),
            None if instruction else self._tensorized(placed, op),
            () if is_private else limits,
            tuple(map(within, reduced)),
        )
        compute = self._translator.compute(op, placed.stage.tensors, unenforced(op))
        lowering = ThreadLowering(compute, placed.nest, self.b, around, start)
        if instruction:
            lowering.by_waves(self._wave_tile(placed, op, instruction, grid.positions[LANE_TAG]))
        elif reduced and op.combiner:
            team = partial(Team, self.b, grid.thread, grid.threads, self._gpu.wave_size)
            teams = [team(grid.size(tag), grid.stride(tag)) for tag in reduced]
            identities = list(map(self._translator.given().value, op.combiner.identity))
            first = () if is_private else tuple(-grid.positions[tag] for tag in reduced)
            lowering.across(teams, identities, first, bool(op.initial))
        else:
            lowering.run()

    def _check_fragments(self, placed: Placed, op: ComputeOp) -> None:
        """Ordinary code cannot find an element among the lanes."""
        stage = placed.stage
        held = [
            x for x in (*stage.tensors, *op.input_tensors) if self._scopes.get(x) in FRAGMENT_AXES
        ]
        if stage.scope in FRAGMENT_AXES and self._sharing.home(stage) == "global":
            cause = "Only a wave can hold fragments, and it is a kernel of its own."
            raise refusal(
                f"keep {stage.name} in {stage.scope}", cause, "Use compute_at.", op.source
            )
        if held and not uses_fragments(stage):
            cause = f"{held[0].name} is in fragments, and no intrinsic of {stage.name} takes those."
            remedy = "Tensorize it with one that calls tvm_load_matrix_sync or the like."
            raise refusal(f"compute {stage.name}", cause, remedy, op.source)
        if held:
            _check_whole(self._tile(placed, op), "the fragments' shape")

    def _has_threads(self, placed: Placed) -> bool:
        is_bound = any(tag_of(loop) in THREAD_TAGS for loop in placed.nest.loops)
        return is_bound or runs_by_waves(placed.stage)

    def _is_shared(self, placed: Placed) -> bool:
        return self._sharing.home(placed.stage) == "shared"

    def _meets(self, placed: Placed) -> bool:
        """Whether every thread of the workgroup must reach a stage."""
        return any(self._is_shared(each) or self._has_threads(each) for each in stages_in(placed))

    @contextmanager
    def _virtual_threads(
        self, placed: Placed, loop: Loop, stop: Index, start: Index
    ) -> Iterator[Index]:
        """Any other loop that is parallel, or bound to no axis of the grid, runs in turn."""
        with self.b.capture() as statements, self.b.loop(loop.axis.name, stop, start) as position:
            yield position
        is_virtual = self._sharing.is_interleaved(placed.stage, loop) and stop - start != 1
        for each in statements:
            self.b.add(*interleaved(each) if is_virtual and isinstance(each, ir.For) else [each])

    def _memory(self, placed: Placed, tensor: Tensor, count: Index, at: Positions) -> Expr:
        dtype, home = tensor.type.dtype, self._sharing.home(placed.stage)
        own = placed.stage.scope if placed.stage.scope in FRAGMENT_AXES else "local"
        scope = own if home == "private" else home
        if not self._is_doubled(placed):
            return self._workspace.allocate(tensor, dtype, count, tensor.name, scope)
        half = ix.round_up(count, abi.ALIGNMENT // dtype.size)
        both = self._workspace.allocate(tensor, dtype, 2 * half, tensor.name, scope)
        return ex.address(both, at[placed.path[-1].symbol] % 2 * half)

    def _is_doubled(self, placed: Placed) -> bool:
        """Whether a stage is to be computed one iteration ahead, and what it reads is there."""
        if not placed.stage.is_double_buffered or not self._is_shared(placed):
            return False
        loop, stages = placed.path[-1], self._placement.placed.values()
        beside = [x for x in stages if x is not placed and x.path == placed.path]
        return self._repeats(placed, [loop]) and not _reads(placed, beside)

    def _repeats(self, placed: Placed, loops: Iterable[Loop]) -> bool:
        in_turn = (x for x in loops if x.extent != 1 and x.symbol not in self._concurrent)
        return not all(self._sharing.is_interleaved(placed.stage, each) for each in in_turn)

    def _produce(self, stages: Sequence[Placed], at: Positions, copies: int) -> None:
        """A barrier parts each write of shared memory from the reads before it and after it."""
        shared, produce = list(filter(self._is_shared, stages)), super()._produce
        doubled = list(filter(self._is_doubled, shared))
        if doubled:
            *outer, loop = doubled[0].path
            position = at[loop.symbol]
            if (is_first := ex.less(position, 1)) is not ex.FALSE:
                with self.b.if_(is_first):
                    if self._repeats(doubled[0], outer):
                        self.b.barrier()
                    produce(doubled, {**at, loop.symbol: 0}, copies)
            self.b.barrier()
            if (has_next := ex.less(position + 1, loop.extent)) is not ex.FALSE:
                with self.b.if_(has_next):
                    produce(doubled, {**at, loop.symbol: position + 1}, copies)
        elif shared and self._repeats(shared[0], shared[0].path):
            self.b.barrier()
        unseen: list[Placed] = []
        for placed in stages:
            if placed in doubled:
                self._allocate(placed, at)
                continue
            if _reads(placed, unseen):
                self.b.barrier()
                unseen.clear()
            produce([placed], at, copies)
            if placed in shared:
                unseen.append(placed)
        if unseen:
            self.b.barrier()

    def _wave_tile(
        self, placed: Placed, op: ComputeOp, instruction: MatrixInstruction, lane: Index
    ) -> WaveTile:
        tile, b = self._tile(placed, op), self.b
        if instruction.name not in self._gpu.matrix_instructions:
            remedy = f"Use te.matrix_intrin({self._target.name!r}, {instruction.dtype.value!r})."
            raise tile.refuse(f"{self._target.name} lacks that instruction.", remedy)
        _check_whole(tile, str(instruction.shape))
        described = tile.intrinsic.op

        def view(tensor: Tensor, at: Positions) -> Buffer:
            found = tile.matches[0].views[tensor]
            return found.within(self._storage[found.tensor], tensor.extents, at)

        def multiply(at: Positions, sums: Expr) -> Expr:
            left, right = (view(each, at) for each in described.input_tensors)
            a = load_fragment(left, instruction.a, "mk", lane)
            return b.matrix_multiply(
                instruction.name, a, load_fragment(right, instruction.b, "kn", lane), sums
            )

        def store(at: Positions, sums: Expr) -> None:
            store_fragment(b, view(described.output(0), at), instruction.c, lane, sums)

        return WaveTile(tile.depth, *tile.limits(), instruction.operand_types[2], multiply, store)


def _check_whole(tile: Tile, shape: str) -> None:
    for limit in *tile.loops.limits, *tile.loops.term_limits:
        reach = span(limit, frozenset(tile.loops.inner.values()))
        if not reach or not (ix.is_nonnegative(reach.low) or reach.low % (reach.width + 1) == 0):
            cause = "A tile may be cut short, and the instruction works only on whole ones."
            raise tile.refuse(cause, f"Pad the sizes to multiples of {shape}.")


def _reads(reader: Placed, producers: Iterable[Placed]) -> bool:
    read = {tensor for each in stages_in(reader) for tensor in each.op.input_tensors}
    return any(tensor in read for each in producers for tensor in each.stage.tensors)


def _needs_device(node: ir.Stmt | Expr) -> bool:
    """Whether it loads, or makes a vector, which a kernel cannot be given."""
    if isinstance(node, Expr) and (isinstance(node, ir.Load) or node.type.lanes > 1):
        return True
    return any(map(_needs_device, traverse.operands(node)))
