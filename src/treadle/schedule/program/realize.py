"""Builds the code of placed stages: their buffers, their loops, and their intrinsics."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial

from treadle.errors import ScheduleError
from treadle.frozen import frozen
from treadle.ir import index as ix
from treadle.ir.buffer import Buffer
from treadle.ir.index import Index, Shape, Symbol
from treadle.ir.nodes import Expr
from treadle.schedule.language.buffers import DeclaredBuffer, ExternOp
from treadle.schedule.language.declared import DeclaredIntrinsic
from treadle.schedule.language.fragments import has_fragment_steps
from treadle.schedule.language.statements import Statement, thread_scopes
from treadle.schedule.language.tensor import ComputeOp, Tensor
from treadle.schedule.lower import Lowering, Place, Positions, Surroundings, Tensorized
from treadle.schedule.nest import Iteration, Loop, Window
from treadle.schedule.program.binding import Memory, Refuse, bind
from treadle.schedule.program.bounds import reach
from treadle.schedule.program.matching import Match, match
from treadle.schedule.program.placement import (
    Placed,
    Placement,
    axis_values,
    every_loop,
    unenforced,
)
from treadle.schedule.program.translate import Translator
from treadle.schedule.ranges import span
from treadle.schedule.refusals import refusal
from treadle.schedule.terms import Term, Variable, substitute
from treadle.targets.target import Target


@frozen
class Tile:
    """The loops from `depth` on, which have been found to be what an intrinsic describes."""

    intrinsic: DeclaredIntrinsic
    depth: int
    loops: Iteration
    matches: Sequence[Match]
    refuse: Refuse
    #: The values of the intrinsic's `scalar_params`, in the symbols of the loops around the tile.
    scalars: Mapping[Term, Term]

    def limits(self) -> tuple[Shape, Shape]:
        """None is negative where the tile has all its elements, and where it has all its terms."""

        def worst(limits: Shape) -> Shape:
            spans = [span(limit, frozenset(self.loops.inner.values())) for limit in limits]
            return tuple(-1 if each is None else each.low for each in spans)

        return worst(self.loops.limits), worst(self.loops.term_limits)


class Realizer:
    def __init__(self, placement: Placement, translator: Translator, target: Target) -> None:
        """The translator knows the arguments, and nothing else yet."""
        self._placement, self._workspace, self._target = placement, translator.workspace, target
        self.b, self._arguments = self._workspace.b, translator.storage
        #: Where each tensor is at this point of the code.
        self._storage = dict(translator.storage)
        self._translator = replace(translator, storage=self._storage)
        self._scopes = {x: stage.scope for stage in placement.placed for x in stage.tensors}
        #: The bytes to which some intrinsic or extern needs each tensor aligned.
        self.alignments: dict[Tensor, int] = {}

    def run(self) -> None:
        for placed in self._placement.roots:
            self._allocate(placed, {})
        for part, whole in self._placement.aliases.items():
            self._storage[part] = self._storage[whole]
        for placed in self._placement.roots:
            self._stage(placed, {}, 1)

    def _allocate(self, placed: Placed, at: Positions) -> None:
        self.b.source = f"{placed.stage.name} ({placed.op.source})"
        for tensor in placed.stage.tensors:
            if tensor in self._arguments or tensor in self._placement.aliases:
                continue
            windows = placed.nest.windows if placed.path else [*map(Window.whole, tensor.extents)]
            shape = tuple(window.size for window in windows)
            strides, count = _padded(shape, placed.stage.alignments)
            lanes = tensor.type.lanes
            buffer = Buffer(self._memory(placed, tensor, count * lanes, at), shape, strides)
            first = buffer.position([ix.substitute(window.start, at) for window in windows])
            self._storage[tensor] = replace(buffer, offset=-first)

    def _memory(self, placed: Placed, tensor: Tensor, count: Index, at: Positions) -> Expr:
        dtype, scope = tensor.type.dtype, placed.stage.scope
        return self._workspace.allocate(tensor, dtype, count, tensor.name, scope)

    def _stage(self, placed: Placed, at: Positions, copies: int) -> None:
        op = placed.op
        self.b.source = f"{placed.stage.name} ({op.source})"
        if isinstance(op, ComputeOp):
            self._compute(placed, op, at, copies)
        elif isinstance(op, ExternOp):
            self._extern(placed, op)
        else:
            (step,) = placed.nest.loops
            with self.b.loop(step.axis.name, step.extent) as position:
                self._enter(placed, step, {**at, step.symbol: position}, copies)

    def _compute(self, placed: Placed, op: ComputeOp, at: Positions, copies: int) -> None:
        compute = self._translator.compute(op, placed.stage.tensors, unenforced(op))
        enter = partial(self._enter, placed)
        around = Surroundings(self._spread, self._lanes(op), enter, self._tensorized(placed, op))
        Lowering(compute, placed.nest, self.b, around, Place(at, copies=copies)).run()

    def _lanes(self, op: ComputeOp) -> int:
        combining = op.combiner.results if op.combiner else ()
        return self._translator.lanes_for([*op.expressions, *combining])

    def _extern(self, placed: Placed, op: ExternOp) -> None:
        pairs = zip(op.buffers, (*op.inputs, *placed.stage.tensors), strict=True)
        views = [(buffer, tensor, self._storage[tensor]) for buffer, tensor in pairs]
        refuse = partial(refusal, f"run the extern {op.name}", source=op.source)
        is_shared = thread_scopes(op.body) and has_fragment_steps([op.body])
        if is_shared and not self._target.family.has_own_memory:
            raise refuse("Its threads share fragments, which a CPU's cannot.", "Build for a GPU.")
        self._bound(views, {each: each for each in self._workspace.sizes}, refuse).run(op.body)

    def _spread(self, loop: Loop, stop: Index, start: Index) -> AbstractContextManager[Index]:
        """On a CPU, blocks are tasks, and the threads of a block take turns."""
        assert loop.mark
        is_block = loop.mark.thread.startswith("blockIdx") and not loop.axis.is_reduction
        is_parallel = loop.kind == "parallel" or is_block
        open_loop = self._workspace.parallel if is_parallel else self.b.loop
        return open_loop(loop.axis.name, stop, start)

    def _enter(self, placed: Placed, loop: Loop, at: Positions, copies: int) -> None:
        source = self.b.source
        for request in placed.stage.prefetches:
            if placed.loop_of(request, "prefetch at") is loop:
                tensor, distance = request.what
                self._prefetch(
                    placed, loop, tensor, {**at, loop.symbol: at[loop.symbol] + distance}
                )
        self._produce(placed.inside.get(loop, ()), at, copies)
        self.b.source = source

    def _produce(self, stages: Sequence[Placed], at: Positions, copies: int) -> None:
        """The stages at the top of one loop's body."""
        for placed in stages:
            self._allocate(placed, at)
            self._stage(placed, at, copies)

    def _prefetch(self, placed: Placed, loop: Loop, tensor: Tensor, at: Positions) -> None:
        """A tensor that is computed in parts has no later part to fetch."""
        if any(x.path and tensor in x.stage.tensors for x in self._placement.placed.values()):
            return
        line = self._target.line_bytes // tensor.type.dtype.size
        still = every_loop(placed.stage, placed.path_to(loop))
        for read in dict.fromkeys(map(tuple, self._placement.spans([tensor], placed, loop, still))):
            spans, indices = [each for each in read if each is not None], []
            if len(spans) < len(read):
                continue
            with ExitStack() as loops:
                for n, (low, _, width) in enumerate(spans, 1):
                    step = line if n == len(spans) else 1
                    count = ix.substitute(width, at) // step + 1
                    position = loops.enter_context(self.b.loop("prefetch", count))
                    indices.append(ix.substitute(low, at) + position * step)
                buffer = self._storage[tensor]
                self.b.prefetch(buffer.pointer, buffer.position(indices) * tensor.type.lanes, 1)

    def _tile(self, placed: Placed, op: ComputeOp) -> Tile:
        request = placed.stage.intrinsic
        assert request
        intrinsic, loops = request.what, placed.nest.loops
        action = (
            f"tensorize {op.name} at {request.axis.name} with {getattr(intrinsic, 'name', '?')}"
        )
        refuse = partial(refusal, action, source=request.source)
        if not isinstance(intrinsic, DeclaredIntrinsic):
            raise refuse("No tensor expression describes it.", "Use te.decl_tensor_intrin.")
        depth = loops.index(placed.loop_of(request, "tensorize"))
        for loop in loops[:depth]:
            if loop.kind == "vectorize":
                raise refuse(f"It is inside {loop.axis.name}, which is vectorized.", "Drop one.")
            if loop.reduces and intrinsic.update is None:
                raise refuse(
                    f"The reduction is split: {loop.axis.name} is outside the tile, "
                    "but the intrinsic has no reset and update.",
                    "Return (body, reset, update), or move every reduction loop inside the tile.",
                )
        tile = placed.nest.iteration(depth)
        if len(intrinsic.scalars) != len(intrinsic.scalar_params):
            remedy = "Call it on slices, with its scalars, in a te.compute."
            raise refuse("Nothing gives its scalar_params their values.", remedy)
        at = axis_values(op, tile.indices, tile.reduce_indices)
        scalars = dict(zip(intrinsic.scalar_params, substitute(intrinsic.scalars, at), strict=True))
        matches = match(intrinsic.op, scalars, op, placed.stage.tensors, tile, refuse)
        return Tile(intrinsic, depth, tile, matches, refuse, scalars)

    def _tensorized(self, placed: Placed, op: ComputeOp) -> Tensorized | None:
        if placed.stage.intrinsic is None:
            return None
        tile = self._tile(placed, op)
        intrinsic = tile.intrinsic

        def code(
            statement: Statement | None, tensors: Collection[Tensor]
        ) -> Callable[[Positions], None] | None:
            return None if statement is None else partial(self._run_tile, tile, statement, tensors)

        whole, update = (code(x, intrinsic.buffers) for x in (intrinsic.whole, intrinsic.update))
        reset = code(intrinsic.reset, intrinsic.op.outputs)
        return Tensorized(tile.depth, *tile.limits(), whole, reset, update)

    def _run_tile(
        self, tile: Tile, statement: Statement, tensors: Collection[Tensor], at: Positions
    ) -> None:
        errors, source, here = [], self.b.source, self._translator.given(at.items())
        scalars = tile.scalars.items()
        indices = [(x.index, here.index(each)) for x, each in scalars if isinstance(x, Variable)]
        values = [(x, here.value(each)) for x, each in scalars if not isinstance(x, Variable)]
        for found in tile.matches:
            views = []
            for tensor in tensors:
                view = found.views[tensor]
                shape = tuple(ix.substitute(each, found.sizes) for each in tensor.extents)
                memory = view.within(self._storage[view.tensor], shape, at)
                views.append((tile.intrinsic.buffers[tensor], view.tensor, memory))
            try:
                translator = self._bound(views, found.sizes, tile.refuse)
            except ScheduleError as error:
                errors.append(error)
            else:
                translator.given(indices, values).run(statement)
                self.b.source = source
                return
        raise errors[0]

    def _bound(
        self,
        views: Sequence[tuple[DeclaredBuffer, Tensor, Buffer]],
        known: Mapping[Symbol, Index],
        refuse: Refuse,
    ) -> Translator:
        sizes, pointers = dict(known), []
        for declared, tensor, view in views:
            whole = self._placement.aliases.get(tensor, tensor)
            scope = self._scopes.get(whole, "global")
            memory = Memory(tensor.name, view, scope, whole in self._arguments)
            pointers.append((declared.data, bind(declared, memory, sizes, refuse)))
            self.alignments[whole] = max(self.alignments.get(whole, 1), declared.data_alignment)
        reaches = [(declared.data, reach(declared)) for declared, _, _ in views]
        return self._translator.given(sizes.items(), pointers).reaching(reaches)


def _padded(shape: Shape, alignments: Mapping[int, tuple[int, int]]) -> tuple[Shape, Index]:
    """Row-major strides under `storage_align`, and the number of elements that they span."""
    strides: list[Index] = []
    stride: Index = 1
    for axis in reversed(range(len(shape))):
        factor, offset = alignments.get(axis, (1, 0))
        stride += (offset - stride) % factor
        strides.insert(0, stride)
        stride *= shape[axis]
    return tuple(strides), stride
