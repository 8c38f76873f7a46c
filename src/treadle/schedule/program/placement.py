"""Where each stage is computed, and which part of it: inlining, attachment and bound inference."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import field, replace
from functools import reduce
from typing import TypeAlias

from treadle.frozen import frozen
from treadle.ir import index as ix
from treadle.ir.index import Index, Shape, Symbol
from treadle.schedule.language.buffers import ExternOp
from treadle.schedule.language.conditions import margin
from treadle.schedule.language.schedule import Schedule
from treadle.schedule.language.stages import AtLoop, TensorStage
from treadle.schedule.language.tensor import (
    ComputeOp,
    Op,
    PlaceholderOp,
    Read,
    ScanOp,
    Tensor,
    reads_in,
)
from treadle.schedule.nest import Loop, Nest, Window
from treadle.schedule.program.scans import first_rows, scan_cells
from treadle.schedule.ranges import Span, span
from treadle.schedule.refusals import refusal
from treadle.schedule.stage import Mark
from treadle.schedule.terms import I32, Cast, IndexTerm, Term, axis_symbols, rewrite, substitute


@frozen(eq=False)
class Placed:
    stage: TensorStage
    #: With the inlined stages written out.
    op: Op
    nest: Nest
    #: The loops of other stages that it is inside, outermost first.
    path: tuple[Loop, ...]
    #: The stages at the top of each loop's body, in order.
    inside: dict[Loop, list[Placed]] = field(default_factory=dict)

    def loop_of(self, request: AtLoop[object], verb: str) -> Loop:
        return self.nest.loops[self.stage.position(request.axis, verb, request.source)]

    def path_to(self, loop: Loop) -> tuple[Loop, ...]:
        return *self.path, *self.nest.loops[: self.nest.loops.index(loop) + 1]


#: Picks, of the loops around a stage, those of which each iteration has a buffer to itself.
StandingStill: TypeAlias = Callable[[TensorStage, Sequence[Loop]], frozenset[Symbol]]


def every_loop(stage: TensorStage, path: Sequence[Loop]) -> frozenset[Symbol]:
    return frozenset(loop.symbol for loop in path)


class Placement:
    def __init__(
        self, schedule: Schedule, arguments: Collection[Tensor], standing_still: StandingStill
    ) -> None:
        self._arguments, self._standing_still = arguments, standing_still
        stages = [each for each in schedule.stages if not isinstance(each.op, PlaceholderOp)]
        self.scan_of = scan_cells(stages)
        #: The tensors that are kept in a scan's result, and that result.
        self.aliases = {
            part: result
            for stage in stages
            if isinstance(op := stage.op, ScanOp)
            for parts in (op.init, op.update, op.state_placeholder)
            for part, result in zip(parts, stage.tensors, strict=True)
        }
        self.placed: dict[TensorStage, Placed] = {}
        self.roots: list[Placed] = []
        self._ops = _inlined(stages)
        #: Where the first axis of each stage starts.
        self.first_rows = first_rows(stages, self.scan_of, arguments)
        for stage in reversed(stages):
            self._check_kept(stage)
            if not stage.inlined_by:
                self.placed[stage] = self._place(stage)

    def spans(
        self, tensors: Collection[Tensor], parent: Placed, loop: Loop, still: frozenset[Symbol]
    ) -> list[list[Span | None]]:
        """For each read of the tensors inside a loop, what one iteration covers of each axis."""
        found = []
        for reader in self.placed.values():
            op = reader.op
            if not isinstance(op, ComputeOp) or not (reader is parent or loop in reader.path):
                continue
            if reads := [each for each in reads_in(op.expressions) if each.tensor in tensors]:
                depth = reader.nest.loops.index(loop) + 1 if reader is parent else 0
                at = reader.nest.iteration(depth)
                values = axis_values(op, at.indices, at.reduce_indices)
                found += [[_span(each, values, still) for each in read.operands] for read in reads]
        return found

    def _check_kept(self, stage: TensorStage) -> None:
        """Refuses to compute in parts what is needed whole."""
        source = stage.inlined_by or (stage.attachment.source if stage.attachment else "")
        action = f"inline {stage.name}" if stage.inlined_by else f"compute {stage.name} in parts"
        is_argument = any(each in self._arguments for each in stage.tensors)
        is_alias = any(each in self.aliases for each in stage.tensors)
        if is_argument and (is_alias or stage in self.scan_of):
            remedy = "Pass the scan's result in its place."
            raise refusal(f"pass {stage.name} as an argument", "It is part of a scan.", remedy)
        if not source:
            return
        if is_argument or stage.is_output or is_alias:
            cause = "It is part of a scan's result." if is_alias else "It is a result."
            raise refusal(action, cause, "Use cache_write, and schedule the cache.", source)
        for reader, op in self._ops.items():
            if isinstance(op, ExternOp) and any(each in op.inputs for each in stage.tensors):
                cause = f"The extern {reader.name} needs all of it in memory."
                raise refusal(action, cause, "Use compute_root.", source)

    def _place(self, stage: TensorStage) -> Placed:
        op, scan, first = self._ops[stage], self.scan_of.get(stage), self.first_rows[stage]
        if not stage.attachment and not scan:
            whole = [Window.whole(axis.extent) for axis in stage.axes]
            rows = _from_row(first, whole) if first != 0 else None
            self.roots.insert(0, Placed(stage, op, _nest(stage, op, rows), ()))
            return self.roots[0]
        parent, loop = self._attachment(stage)
        if any(each in self.aliases for each in stage.tensors):
            (step,) = parent.nest.innermost.indices
            windows = [Window(step, 1, step), *(Window.whole(x.extent) for x in stage.axes[1:])]
        else:
            still = self._standing_still(stage, parent.path_to(loop))
            reads = self.spans(stage.tensors, parent, loop, still)
            windows = [
                _window([read[n] for read in reads], axis.extent)
                for n, axis in enumerate(stage.axes)
            ]
            if first != 0 and windows[0] == Window.whole(stage.axes[0].extent):
                windows = _from_row(first, windows)
        placed = Placed(stage, op, _nest(stage, op, windows), parent.path_to(loop))
        parent.inside.setdefault(loop, []).insert(0, placed)
        return placed

    def _attachment(self, stage: TensorStage) -> tuple[Placed, Loop]:
        request = stage.attachment
        if request is None:
            scan = self.scan_of[stage]
            request = AtLoop(scan.loops[0], scan, scan.op.source)
        action = f"compute {stage.name} at {request.axis.name} of {request.what.name}"
        readers = [
            each
            for each in self.placed.values()
            if any(tensor in stage.tensors for tensor in each.op.input_tensors)
        ]
        remedy = f"Compute it at a loop around {' and '.join(x.stage.name for x in readers)}"
        remedy += ", or use compute_root."
        parent = self.placed.get(request.what)
        if parent is None:
            why = "is inlined" if request.what.inlined_by else "does not read it"
            raise refusal(action, f"{request.what.name} {why}.", remedy, request.source)
        loop = parent.loop_of(request, f"compute {stage.name} at")
        for reader in readers:
            if reader is not parent and loop not in reader.path:
                cause = f"{reader.stage.name} reads it too, and is not inside that loop."
                raise refusal(action, cause, remedy, request.source)
        tile = parent.stage.intrinsic and parent.loop_of(parent.stage.intrinsic, "tensorize")
        for around in parent.path_to(loop):
            if around is tile or around.kind == "vectorize":
                cause = f"{around.axis.name} is {'tensorized' if around is tile else 'vectorized'}."
                raise refusal(action, cause, "Compute it at a loop outside that.", request.source)
        return parent, loop


def axis_values(op: ComputeOp, i: Shape, r: Shape) -> dict[Symbol, Index]:
    return {x.index: at for x, at in zip((*op.axis, *op.reduce_axis), (*i, *r), strict=True)}


def unenforced(op: ComputeOp) -> list[Term]:
    """The conditions of a reduction that do not become limits of its loops."""
    return [each for each in op.conditions if margin(each) is None]


def _span(index: Term, values: dict[Symbol, Index], still: frozenset[Symbol]) -> Span | None:
    if not isinstance(index, IndexTerm):
        return None
    position = ix.substitute(index.index, values)
    return span(position, axis_symbols(position) - still)


def _window(spans: Sequence[Span | None], extent: Index) -> Window:
    """The window that holds all these spans."""
    known = list(dict.fromkeys(each for each in spans if each is not None))
    if None in spans or not known:
        return Window.whole(extent)
    start = reduce(ix.minimum, [each.low for each in known])
    width = reduce(ix.maximum, [each.low - start + each.width for each in known])
    widest = span(width, axis_symbols(width))
    if widest is None or ix.at_most(extent, widest.high + 1):
        return Window.whole(extent)
    return Window(start, widest.high + 1, reduce(ix.maximum, [each.high for each in known]))


def _from_row(first: Index, windows: Sequence[Window]) -> list[Window]:
    return [Window(first, windows[0].size - first, windows[0].last), *windows[1:]]


def _nest(stage: TensorStage, op: Op, windows: Sequence[Window] | None) -> Nest:
    def term_limits(i: Shape, r: Shape) -> Iterator[Index]:
        if isinstance(op, ComputeOp):
            margins = (each for each in map(margin, op.conditions) if each is not None)
            yield from (ix.substitute(each, axis_values(op, i, r)) for each in margins)

    nest = Nest(stage, windows, term_limits)
    for request in stage.auto_unrolls:
        steps: Index = 1
        first = stage.position(request.axis, "put a pragma on", request.source)
        for n in reversed(range(first, len(nest.loops))):
            loop = nest.loops[n]
            steps *= 1 if loop.kind == "vectorize" else loop.extent
            if not loop.mark and isinstance(steps, int) and steps <= request.what:
                nest.loops[n] = replace(loop, mark=Mark("unroll", request.source))
    return nest


def _inlined(stages: Iterable[TensorStage]) -> dict[TensorStage, Op]:
    bodies: dict[Tensor, ComputeOp] = {}
    # Equal reads share one expansion, or a chain of stencils would double at every stage.
    expanded: dict[tuple[object, ...], Term] = {}

    def expand(term: Term) -> Term:
        if not isinstance(term, Read) or term.tensor not in bodies:
            return term
        op, indices = bodies[term.tensor], term.operands
        key = term.tensor, *(x.index if isinstance(x, IndexTerm) else x for x in indices)
        if key not in expanded:
            values = {axis.index: each for axis, each in zip(op.axis, indices, strict=True)}
            body = substitute([op.terms[term.tensor.value_index]], values)
            expanded[key] = _as_stored(*rewrite(body, expand))
        return expanded[key]

    ops: dict[TensorStage, Op] = {}
    for stage in stages:
        op = stage.op
        if stage.inlined_by:
            assert isinstance(op, ComputeOp)
            bodies.update(dict.fromkeys(stage.tensors, op))
        elif isinstance(op, ComputeOp) and bodies:
            op = op.changed(lambda terms: rewrite(terms, expand))
        ops[stage] = op
    return ops


def _as_stored(term: Term) -> Term:
    """Arithmetic on axes is exact, but an element of a tensor wraps around in its dtype."""
    if not isinstance(term, IndexTerm) or term.type != I32:
        return term
    fits = ix.at_most(-(1 << 31), term.index) and ix.at_most(term.index, (1 << 31) - 1)
    return term if fits else Cast(term.type, (term.astype("int64"),))
