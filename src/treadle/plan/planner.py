"""Decides a model's plan: which kernels run, where each tensor lies, and what is checked when."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from treadle.errors import InternalError
from treadle.graph import nodes as g
from treadle.graph.nodes import Graph, Model, Node, Value
from treadle.ir import index as ix
from treadle.ir.index import Index, Symbol
from treadle.kernels.choices import Tuning
from treadle.kernels.frame import Machine
from treadle.kernels.group import Group, Kernel, constant_of
from treadle.plan import steps as s
from treadle.plan.chains import join_chains
from treadle.plan.concats import Piece, remove_concats, remove_last_reshapes
from treadle.plan.fusion import fuse
from treadle.plan.growth import changing_state, postpone_extensions
from treadle.plan.layout import choose_layouts
from treadle.plan.memory import Arena, Slot, can_overwrite
from treadle.plan.probes import Probe
from treadle.plan.selection import Kernels, OnBuilt
from treadle.plan.shared import Shared
from treadle.plan.sizes import MOST_MAGNITUDE, Risks, bytes_of, risks_of
from treadle.plan.state import appended_in_place, given_outputs, is_made_by, leaving, may_reuse
from treadle.plan.steps import Block, Place


def decide(
    model: Model, machine: Machine, tuning: Tuning, probed: bool, on_built: OnBuilt
) -> s.Plan:
    shared, arena = Shared(model, machine, Kernels(machine, tuning, on_built)), Arena()
    state, graph = model.state_values(), model.graph
    blocks = {x: Block("input", x.shape, bytes_of(x)) for x in graph.inputs if x not in state}
    blocks |= {x: Block("state", x.shape, bytes_of(x)) for x in state}
    graph = replace(graph, outputs=(*given_outputs(model).values(), *state.values()))
    run = _Run(shared, arena, graph, (Place(blocks[x]) for x in graph.inputs), "host")
    run.state = {x: blocks[x] for x in state}
    run.refuse_overflow(Risks([size * (MOST_MAGNITUDE // ix.MOST_SIZE) for size in shared.known]))
    body = run.body(probed)
    return s.Plan(
        model=model,
        machine=machine,
        inputs=tuple(blocks.values()),
        body=replace(body, outputs=(*body.outputs, *run.probes.values())),
        region=arena.region(),
        alignment=shared.alignment,
        gap=shared.planning.stagger_bytes,
        kernels=tuple(shared.kernels.functions()),
        sharable=tuple(shared.kernels.sharable),
        probes=tuple(run.probes),
        weights=tuple(shared.weights.entries),
        weight_bytes=shared.weights.size,
        checks=tuple(shared.checks),
        sites=tuple(shared.sites.entries),
    )


class _Run:
    """The steps for one graph. It borrows its inputs, and each output is a block of its own.

    A subgraph may be `given` some of its inputs, which it then frees or hands on.
    """

    def __init__(
        self,
        shared: Shared,
        arena: Arena,
        graph: Graph,
        inputs: Iterable[Place],
        source: str,
        given: Collection[Block] = (),
    ) -> None:
        self.shared, self.arena, self.graph, self.source = shared, arena, graph, source
        self.machine, self.sites = shared.machine, shared.sites
        self.places = dict(zip(graph.inputs, inputs, strict=True))
        #: The memory that this graph must give back.
        self.owned: dict[Value, Slot | Block] = {
            value: block
            for value, at in self.places.items()
            for block in given
            if block is at.buffer
        }
        self.pieces: dict[Value, Piece] = {}
        #: The inputs whose next values are the graph's last outputs.
        self.state: dict[Value, Block] = {}
        #: The values that are made in the memory of a state.
        self.in_state: set[Value] = set()
        self.leaving = leaving(graph)
        self.probes: dict[Probe, Block] = {}
        self.steps: list[s.Step] = []

    def body(self, probed: bool = False) -> s.Body:
        graph, outer, parts = self.graph, self.source, self._parts()
        last_part = {value: part for part in parts for value in self._touched(part)}
        count = len(graph.outputs) - len(self.state)
        updates = dict(zip(self.state, graph.outputs[count:], strict=True))
        self.in_state = appended_in_place(updates, last_part, graph.outputs)
        risks = risks_of(graph)
        unchecked = risks[None]
        self._release(x for x in graph.inputs if x not in last_part and x not in graph.outputs)
        for part in parts:
            # The model's own checks come first, because they say more.
            if not (isinstance(part, Node) and isinstance(part.op, g.Require)):
                self.refuse_overflow(unchecked)
                unchecked = risks[part] if isinstance(part, Node) else Risks()
            ending = [
                x for x in self._touched(part) if last_part[x] is part and x not in graph.outputs
            ]
            self.source, first_site = ", ".join(part.sources[:1]), len(self.sites)
            if isinstance(part, Group):
                for value in part.outputs:
                    self._make_room(value, part, ending)
                self._launch(part)
            else:
                self._on_host(part, ending)
            for value in part.outputs if probed else ():
                probe = Probe.of(value, part, range(first_site, len(self.sites)))
                self.probes[probe] = self._copy(probe.memory, self._place(value))
            self._release(ending)
        self.refuse_overflow(unchecked)
        self.source = outer
        outputs = tuple(map(self._hand_over, graph.outputs[:count]))
        changed = [x for x, new in updates.items() if self._place(new) != self.places[x]]
        for commit in [s.Commit(self.state[x], self._hand_over(updates[x])) for x in changed]:
            self._add(commit)
        return s.Body(tuple(self.steps), outputs)

    def refuse_overflow(self, risks: Risks) -> None:
        if risks.sums or risks.shapes:
            number = self.shared.check(risks.message)
            self._add(s.RefuseOverflow(number, tuple(risks.sums), tuple(risks.shapes)))

    def _add(self, step: s.Step) -> None:
        self.steps.append(replace(step, source=self.source))

    def _release(self, values: Iterable[Value]) -> None:
        for value in filter(self.owned.__contains__, values):
            if isinstance(memory := self.owned.pop(value), Slot):
                self.arena.release(memory, len(self.sites))
            else:
                self._add(s.Free(memory))

    def _parts(self) -> Sequence[Group | Node]:
        graph, machine, planning = self.graph, self.machine, self.shared.planning
        minor = choose_layouts(
            graph, planning.conv_keeps_layout, rows_keep_layout=planning.rows_keep_layout
        )
        epilogues, recomputed = "epilogues" not in machine.disabled, planning.recomputed(graph)
        parts = fuse(graph, minor, machine.lanes(), recomputed, epilogues=epilogues)
        if planning.joins_chains and "chains" not in machine.disabled:
            parts = join_chains(parts, graph.outputs, machine.target)
        if planning.removes_concats and "concats" not in machine.disabled:
            parts, self.pieces = remove_concats(parts, graph.outputs, self.shared.is_known)
            parts = remove_last_reshapes(parts, graph.outputs, self.pieces)
        return postpone_extensions(parts)

    def _touched(self, part: Group | Node) -> Iterable[Value]:
        """The tensors whose memory it uses."""
        values = *part.inputs, *part.outputs
        return dict.fromkeys(self.pieces[x].whole if x in self.pieces else x for x in values)

    def _make_room(self, value: Value, group: Group, ending: Sequence[Value]) -> None:
        if piece := self.pieces.get(value):
            if piece.whole in self.leaving:
                self._add(s.Allocate(self._own(piece.whole)))
            elif piece.whole not in self.places:
                self._use_slot(piece.whole, self.arena.take(bytes_of(piece.whole)))
            return
        if is_made_by(value, g.InPlace):
            self._inherit(value, group, ending)
            return
        if value in self.leaving or not self.shared.is_known(*value.shape):
            self._add(s.Allocate(self._own(value)))
            return
        wholes = {self.pieces[x].whole for x in group.inputs if x in self.pieces}
        spent = (x for x in group.inputs if x in ending and isinstance(self.owned.get(x), Slot))
        fitting = (x for x in spent if x not in wholes and can_overwrite(group, x, value))
        old = None if "in-place" in self.machine.disabled else next(fitting, None)
        slot = self.owned.pop(old) if old else self.arena.take(bytes_of(value))
        assert isinstance(slot, Slot)
        self._use_slot(value, slot)

    def _inherit(self, value: Value, group: Group, ending: Sequence[Value]) -> None:
        """Gives the result of an `InPlace` the memory of its operand, or else a copy of that."""
        cache = group.root.inputs[0]
        if value in self.in_state:
            self.places[value] = self.places[cache]
        elif cache in ending and cache in self.owned and may_reuse(group):
            self.places[value], self.owned[value] = self.places[cache], self.owned.pop(cache)
        else:
            self._add(s.Copy(self._own(value), self._place(cache)))

    def _use_slot(self, value: Value, slot: Slot) -> None:
        self.places[value], self.owned[value] = Place(slot.buffer), slot
        self.arena.hold(slot, value, len(self.sites))

    def _own(self, value: Value) -> Block:
        self.owned[value] = block = _block_for(value)
        self.places[value] = Place(block)
        return block

    def _copy(self, value: Value, original: Place) -> Block:
        self._add(s.Copy(block := _block_for(value), original))
        return block

    def _hand_over(self, value: Value) -> Block:
        block = self.owned.pop(value, None)
        return block if isinstance(block, Block) else self._copy(value, self._place(value))

    def _place(self, value: Value) -> Place:
        if piece := self.pieces.get(value):
            return Place(self.places[piece.whole].buffer, piece.offset_bytes)
        if constant_of(value) is None:
            return self.places[value]
        return self.shared.weights.place(value, None, self.graph)

    def _launch(self, group: Group) -> None:
        if all(0 in value.shape for value in group.outputs):
            return
        for kernel in self.shared.kernels.kernels_for(group):
            self._launch_kernel(kernel, group)

    def _launch_kernel(self, kernel: Kernel, group: Group) -> None:
        shared, target, threads = self.shared, self.machine.target, self.machine.threads
        arguments: list[Place | Index] = []
        for operand in kernel.operands:
            value, packing = group.tensors[operand.tensor], operand.packing
            if operand.layout:
                place = shared.weights.place_blocks(value, operand.layout)
            elif packing:
                place = shared.weights.place(value, packing, self.graph)
            else:
                place = self._place(value)
            arguments.append(replace(place, dtype=value.dtype))
        # An empty result needs no work, and the count of its tasks may have divided by zero.
        filled = ix.product(ix.minimum(size, 1) for size in group.root.outputs[0].shape)
        is_checked = target.debug or target.family.has_simulator
        spans = [shared.span(group, operand) for operand in kernel.operands if is_checked]
        if kernel.function.workgroup and kernel.scratch_bytes != 0:
            self.arena.scratch.widen(kernel.scratch_bytes)
            arguments.insert(0, Place(self.arena.scratch.buffer))
            spans[:0] = [("scratch memory", kernel.scratch_bytes)] if is_checked else []
        name, extents = kernel.function.name, [size for _, size in spans]
        site, block = self.sites.add(name, group, tuple(each for each, _ in spans)), None
        if kernel.function.workgroup is None:
            stride = kernel.scratch_bytes * filled
            if shared.is_known(stride):
                self.arena.scratch.widen(stride)
                stride = self.arena.scratch_stride
            else:
                self._add(s.Allocate(block := Block("block", (), stride * threads)))
            arguments[:0] = Place(block or self.arena.scratch.buffer), stride
            extents[:0] = [stride * threads] if is_checked else []
        tasks, passed = kernel.tasks * filled, (*arguments, *kernel.sizes)
        self._add(s.Launch(name, tasks, passed, site, tuple(extents)))
        if block:
            self._add(s.Free(block))

    def _on_host(self, node: Node, ending: Sequence[Value]) -> None:
        arguments = [self._place(value) for value in node.inputs]
        results = tuple(map(self._own, node.outputs))

        def take(value: Value) -> Block | None:
            """An operand's memory, if only this one use of it remains."""
            block = self.owned.get(value)
            if not (isinstance(block, Block) and value in ending and node.inputs.count(value) == 1):
                return None
            del self.owned[value]
            return block

        match node.op:
            case g.Require():
                self._add(self.shared.requirement(node.op))
            case g.ReadSize(symbol):
                self._add(s.ReadSize(symbol, arguments[0]))
            case g.Extend():
                old, (block,) = take(node.inputs[0]), results
                self._add(s.Grow(block, old) if old else s.Allocate(block))
                sizes = list(map(bytes_of, node.inputs))
                for n in range(1 if old else 0, len(sizes)):
                    self._add(s.Write(Place(block, ix.total(sizes[:n])), arguments[n], sizes[n]))
            case g.If(then, otherwise, defines):
                given = tuple(block for block in map(take, node.inputs[1:]) if block)
                first, second = (self._branch(x, arguments[1:], given) for x in (then, otherwise))
                self._add(s.If(arguments[0], first, second, results, defines))
            case g.Loop(graph, varying, defines, stacked):
                count = len(results) - stacked
                state = tuple(take(x) or self._copy(x, self._place(x)) for x in node.inputs[:count])
                carried = tuple(map(_block_for, graph.inputs[:count]))
                inputs = *map(Place, carried), *arguments[count:]
                changing = changing_state(node.op)
                given = tuple(
                    block for x, block in zip(graph.inputs, carried, strict=False) if x in changing
                )
                body = _Run(self.shared, self.arena, graph, inputs, self.source, given).body()
                self._add(s.Loop(state, carried, given, varying, body, results, defines))
            case _:
                raise InternalError(f"the host cannot run {type(node.op).__name__}")

    def _branch(
        self, graph: Graph, arguments: Sequence[Place], given: Collection[Block]
    ) -> s.Branch:
        inner = Arena()
        body = _Run(self.shared, inner, graph, arguments, self.source, given).body()
        slot = self.arena.take(room := Symbol("room"))
        self.arena.release(slot, len(self.sites))
        self.arena.branches.append(s.Branch(body, inner.region(), slot.buffer, room, self.source))
        return self.arena.branches[-1]


def _block_for(value: Value) -> Block:
    return Block("block", value.shape, bytes_of(value))
