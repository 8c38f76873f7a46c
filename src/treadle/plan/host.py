"""The host function: one native call that sizes, allocates, branches, loops and launches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from treadle.errors import InternalError
from treadle.graph import nodes as g
from treadle.graph.nodes import Graph, Node, Value
from treadle.ir import abi
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.abi import Context
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Symbol
from treadle.ir.nodes import Expr, Function, Var
from treadle.ir.program import ArenaMap
from treadle.ir.sizes import roots_of
from treadle.kernels.choices import Tuning
from treadle.kernels.frame import Machine
from treadle.kernels.group import Group, Kernel, Operand, constant_of
from treadle.plan.chains import join_chains
from treadle.plan.concats import Piece, remove_concats
from treadle.plan.families import planning_for
from treadle.plan.fusion import fuse
from treadle.plan.layout import choose_layouts
from treadle.plan.memory import Slot, Weights, bytes_of, bytes_spanned, can_overwrite
from treadle.plan.probes import Probe
from treadle.plan.regions import Region, refuse_if_too_large
from treadle.plan.selection import Kernels
from treadle.plan.sites import Sites
from treadle.plan.sizes import MOST_MAGNITUDE, Risks, risks_of, with_names_defined

BYTES, WORDS = ir.pointer_to(DType.u8), ir.pointer_to(DType.i64)


class Host:
    """Builds the entry function, and collects the kernels, weights and checks that it uses."""

    def __init__(
        self, machine: Machine, names: Mapping[Value, str], tuning: Tuning | None = None
    ) -> None:
        """`names` has the model's own name for each of its inputs and outputs."""
        self.machine, self.b, self._names = machine, Builder("host"), names
        self._is_device = machine.target.family.has_own_memory
        # A tensor starts a line of memory, or a wave's accesses would straddle one line more.
        self._alignment = max(abi.ALIGNMENT, machine.target.line_bytes)
        self.kernels = Kernels(machine, tuning or Tuning())
        self.weights = Weights(self._alignment)
        self.checks: list[tuple[str, ...]] = []
        self.sites = Sites(self.is_known)
        self.probes: dict[Probe, Expr] = {}
        self.context, self.weights_pointer = Var(WORDS, "context"), Var(BYTES, "weights")
        #: The symbols that are known on entry. Only sizes made of these can be in the arena.
        #: Each has the words that tell a user where it comes from.
        self._known: dict[Symbol, str] = {}
        self.region = self._new_region()
        #: The code that finds each branch's room. It runs before the arena is reserved.
        self._measures: list[ir.Stmt] = []

    def entry(self, graph: Graph, *, probed: bool = False) -> Function:
        """If it is `probed`, the `probes` follow the graph's own outputs."""
        b, inputs, outputs = self.b, Var(WORDS, "inputs"), Var(WORDS, "outputs")
        self.define(self.machine.threads, ex.load(self.context, Context.THREADS))
        pointers, word = [], 0
        for value in graph.inputs:
            pointers.append(b.let(ex.reinterpret(ex.load(inputs, word), BYTES), "input"))
            for position, size in enumerate(value.shape, word + 1):
                if isinstance(size, Symbol) and size not in self._known:
                    name = self._names.get(value, "")
                    self._known[size] = f"axis {position - word - 1} of input {name!r}"
                    self.define(size, ex.load(inputs, position))
            word += 1 + len(value.shape)
        self.refuse_overflow(
            Risks([size * (MOST_MAGNITUDE // ix.MOST_SIZE) for size in self._known])
        )
        with self._captured() as body:
            results, word = _Run(self, graph, pointers).outputs(probed), 0
            copies = [(probe.memory, block) for probe, block in self.probes.items()]
            for value, pointer in (*zip(graph.outputs, results, strict=True), *copies):
                for item in (ex.reinterpret(pointer, ir.I64), *value.shape):
                    b.store(outputs, word, item)
                    word += 1
            b.return_(abi.OK)
        b.add(*self._measures)
        starts = self.region.starts()
        self.region.place(self._memory_from(Context.RESERVE, starts[-1]), starts)
        b.add(*body)
        parameters = self.context, self.weights_pointer, inputs, outputs
        return Function(abi.ENTRY, parameters, with_names_defined(b.finish()), ir.I64)

    def define(self, symbol: Symbol, value: Expr) -> None:
        self.b.add(ir.Let(symbol, value, source=self.b.source))

    def is_known(self, *sizes: Index) -> bool:
        return roots_of(*sizes) <= self._known.keys()

    def take_slot(self, value: Value) -> Slot:
        self.region.shapes[value.shape] = None
        return self.region.arena.take(bytes_of(value))

    def arena_map(self) -> ArenaMap[Index]:
        return self.region.map()

    def allocate(self, value: Value) -> Expr:
        refuse_if_too_large(self.b, value.shape)
        return self._memory_from(Context.ALLOCATE, bytes_of(value))

    def copy_of(self, value: Value, pointer: Expr) -> Expr:
        block = self.allocate(value)
        self.b.call(ex.load(self.context, Context.COPY), block, pointer, bytes_of(value))
        return block

    def free(self, block: Expr) -> None:
        self.b.call(ex.load(self.context, Context.FREE), self.context, block)

    def require(self, op: g.Require) -> None:
        pieces = [""]
        numbers: list[Index] = []
        for part in (*op.message, *self._causes(op)):
            if isinstance(part, str | int) or len(numbers) == abi.DETAILS:
                pieces[-1] += str(part)
            else:
                numbers.append(part)
                pieces.append("")
        outer, self.b.source = self.b.source, "check"
        with self.b.if_(ex.apply("ne" if op.relation == "eq" else "lt", op.right, op.left)):
            for word, number in enumerate(numbers, Context.FIRST_DETAIL):
                self.b.store(self.context, word, number)
            self.b.return_(abi.FIRST_CHECK + len(self.checks))
        self.b.source = outer
        self.checks.append(tuple(pieces))

    def refuse_overflow(self, risks: Risks) -> None:
        conditions = list(risks.is_too_large())
        if not conditions:
            return
        b, outer, self.b.source = self.b, self.b.source, "check"
        found: Expr = ex.FALSE
        for condition in conditions:
            found = b.let(ex.apply("or", found, condition), "overflows")
        with b.if_(found):
            b.return_(abi.FIRST_CHECK + len(self.checks))
        b.source = outer
        self.checks.append((risks.message,))

    def _causes(self, op: g.Require) -> list[str | Index]:
        """The part of a failed check's message that names the inputs' dimensions behind it."""
        involved = roots_of(op.left, op.right)
        parts: list[str | Index] = []
        for size, place in self._known.items():
            if size in involved:
                parts += ", and " if parts else "\n  Here, ", f"{place} ({size}) has size ", size
        return [*parts, ". Give the inputs sizes that the model was made for."] if parts else []

    def first_element(self, pointer: Expr, dtype: DType) -> Expr:
        """Of a tensor. On a device, this waits for every kernel that has been launched."""
        if not self._is_device:
            return ex.load(ex.reinterpret(pointer, ir.pointer_to(dtype)), 0)
        read = ex.load(self.context, Context.READ)
        return ex.convert(self.b.call_for(ir.I64, read, self.context, pointer, dtype.size), dtype)

    def launch(self, group: Group, pointer_of: Callable[[Value], Expr]) -> None:
        if all(0 in value.shape for value in group.outputs):
            return
        b, kernel = self.b, self.kernels.kernel_for(group)
        arguments = []
        for operand in kernel.operands:
            value = group.tensors[operand.tensor]
            if operand.packing:
                offset = self.weights.offset(value, operand.packing)
                pointer = ex.address(self.weights_pointer, offset)
            else:
                pointer = pointer_of(value)
            arguments.append(ex.reinterpret(pointer, ir.pointer_to(value.dtype)))
        arguments += map(ex.as_expr, kernel.symbols)
        # An empty result needs no work, and the count of its tasks may have divided by zero.
        filled = ix.product(ix.minimum(size, 1) for size in group.root.outputs[0].shape)
        target = self.machine.target
        is_checked = target.debug or target.family.has_simulator
        spans = [self._span(group, operand) for operand in kernel.operands if is_checked]
        names, extents = tuple(name for name, _ in spans), tuple(size for _, size in spans)
        name = kernel.function.name
        site = self.sites.add(name, group, names)
        with self._scratch_for(kernel, filled) as scratch:
            if scratch and is_checked:
                extents = scratch[1] * self.machine.threads, *extents
            tasks, passed = kernel.tasks * filled, (*map(ex.as_expr, scratch), *arguments)
            b.add(ir.Launch(self.context, name, tasks, passed, site, extents, source=b.source))

    def _span(self, group: Group, operand: Operand) -> tuple[str, Index]:
        """The name and the bytes of the tensor that an argument points to."""
        value = group.tensors[operand.tensor]
        size = operand.packing[1] if operand.packing else bytes_spanned(group, value)
        if value in self._names:
            return self._names[value], size
        if constant_of(value) is not None:
            return f"constant {operand.tensor} of {', '.join(group.sources[:1])}", size
        if value.node is None:
            return "argument of a subgraph", size
        return f"result of {', '.join(value.node.sources[-1:])}", size

    @contextmanager
    def _scratch_for(
        self, kernel: Kernel, filled: Index
    ) -> Iterator[tuple[Expr, Index] | tuple[()]]:
        """The arguments that give each thread of a CPU its scratch memory."""
        size = kernel.scratch_bytes * filled
        if self._is_device:
            yield ()
        elif self.is_known(size):
            self.region.scratch.widen(size)
            yield self.region.scratch.pointer, self.region.scratch_stride
        else:
            block = self._memory_from(Context.ALLOCATE, size * self.machine.threads)
            yield block, size
            self.free(block)

    @contextmanager
    def branch(self) -> Iterator[None]:
        """Gives the code of a branch its own region, so that it cannot fail a run that skips it."""
        b, outer, self.region = self.b, self.region, self._new_region()
        with self._captured() as body:
            yield
        region, self.region = self.region, outer
        with b.capture() as measure:
            room = region.room()
        self._measures += measure
        slot, outer.branches[room] = outer.arena.take(room), region
        starts, base = region.starts(), b.variable(slot.pointer, "region")
        is_apart = b.let(ex.apply("lt", room, starts[-1]))
        with b.if_(is_apart):
            b.assign(base, self._memory_from(Context.ALLOCATE, starts[-1]))
        region.place(base, starts)
        b.add(*body)
        with b.if_(is_apart):
            self.free(base)
        outer.arena.release(slot, len(self.sites))

    @contextmanager
    def _captured(self) -> Iterator[list[ir.Stmt]]:
        """Holds back a body, except for the checks that it starts with.

        A model's own account of a bad size is better than running out of memory because of it.
        """
        with self.b.capture() as body:
            yield body
        checks = next((n for n, each in enumerate(body) if each.source != "check"), len(body))
        self.b.add(*body[:checks])
        del body[:checks]

    def _new_region(self) -> Region:
        gap = planning_for(self.machine.target).stagger_bytes
        return Region(self.b, self.machine.threads, self._alignment, gap)

    def _memory_from(self, function: Context, size: Index) -> Expr:
        address = self.b.call_for(ir.I64, ex.load(self.context, function), self.context, size)
        with self.b.if_(ex.apply("eq", address, 0)):
            self.b.return_(abi.OUT_OF_MEMORY)
        return self.b.let(ex.reinterpret(address, BYTES), "block")


class _Run:
    """The code for one graph. It borrows its inputs, and each output is a block of its own."""

    def __init__(self, host: Host, graph: Graph, inputs: Iterable[Expr]) -> None:
        self.host, self.b, self.graph = host, host.b, graph
        self.pointers = dict(zip(graph.inputs, inputs, strict=True))
        #: The memory that this graph must give back: a slot, or None for a block.
        self.owned: dict[Value, Slot | None] = {}
        self.pieces: dict[Value, Piece] = {}

    def outputs(self, probed: bool = False) -> list[Expr]:
        graph, host, outer = self.graph, self.host, self.b.source
        steps = self._steps()
        last_step = {value: step for step in steps for value in self._touched(step)}
        risks = risks_of(graph)
        unchecked = risks[None]
        for step in steps:
            # The model's own checks come first, because they say more.
            if not (isinstance(step, Node) and isinstance(step.op, g.Require)):
                host.refuse_overflow(unchecked)
                unchecked = risks[step] if isinstance(step, Node) else Risks()
            ending = [
                x for x in self._touched(step) if last_step[x] is step and x not in graph.outputs
            ]
            self.b.source, first_site = ", ".join(step.sources[:1]), len(host.sites)
            if isinstance(step, Group):
                for value in step.outputs:
                    self._place(value, step, ending)
                host.launch(step, self._pointer)
            else:
                self._run_on_host(step)
            for value in step.outputs if probed else ():
                probe = Probe.of(value, step, range(first_site, len(host.sites)))
                host.probes[probe] = host.copy_of(probe.memory, self._pointer(value))
            for value in filter(self.owned.__contains__, ending):
                slot = self.owned.pop(value)
                if slot:
                    host.region.arena.release(slot, len(host.sites))
                else:
                    host.free(self.pointers[value])
        host.refuse_overflow(unchecked)
        self.b.source = outer
        return [self._hand_over(value) for value in graph.outputs]

    def _steps(self) -> Sequence[Group | Node]:
        graph, machine = self.graph, self.host.machine
        planning = planning_for(machine.target)
        minor = choose_layouts(graph, rows_keep_layout=planning.rows_keep_layout)
        steps = fuse(graph, minor, machine.lanes(), epilogues="epilogues" not in machine.disabled)
        if planning.joins_chains and "chains" not in machine.disabled:
            steps = join_chains(steps, graph.outputs, machine.target)
        if planning.removes_concats and "concats" not in machine.disabled:
            steps, self.pieces = remove_concats(steps, graph.outputs, self.host.is_known)
        return steps

    def _touched(self, step: Group | Node) -> Iterable[Value]:
        """The tensors whose memory a step uses."""
        values = *step.inputs, *step.outputs
        return dict.fromkeys(self.pieces[x].whole if x in self.pieces else x for x in values)

    def _place(self, value: Value, group: Group, ending: Sequence[Value]) -> None:
        if piece := self.pieces.get(value):
            if piece.whole not in self.pointers:
                self._use_slot(piece.whole, self.host.take_slot(piece.whole))
            return
        if value in self.graph.outputs or not self.host.is_known(*value.shape):
            self._own(value, self.host.allocate(value))
            return
        shared = {self.pieces[x].whole for x in group.inputs if x in self.pieces}
        spent = (x for x in group.inputs if x in ending and self.owned.get(x) and x not in shared)
        may_overwrite = "in-place" not in self.host.machine.disabled
        old = next((x for x in spent if may_overwrite and can_overwrite(group, x, value)), None)
        slot = self.owned.pop(old) if old else self.host.take_slot(value)
        assert slot
        self._use_slot(value, slot)

    def _use_slot(self, value: Value, slot: Slot) -> None:
        self.pointers[value], self.owned[value] = slot.pointer, slot
        self.host.region.arena.hold(slot, bytes_of(value), len(self.host.sites))

    def _own(self, value: Value, block: Expr) -> None:
        self.pointers[value], self.owned[value] = block, None

    def _hand_over(self, value: Value) -> Expr:
        if value in self.owned:
            del self.owned[value]
            return self.pointers[value]
        return self.host.copy_of(value, self._pointer(value))

    def _pointer(self, value: Value) -> Expr:
        if piece := self.pieces.get(value):
            return ex.address(self.pointers[piece.whole], piece.offset_bytes)
        if constant_of(value) is None:
            return self.pointers[value]
        return ex.address(self.host.weights_pointer, self.host.weights.offset(value, None))

    def _run_on_host(self, node: Node) -> None:
        arguments = [self._pointer(value) for value in node.inputs]
        match node.op:
            case g.Require():
                self.host.require(node.op)
            case g.ReadSize(symbol):
                self.host.define(symbol, self.host.first_element(arguments[0], DType.i64))
            case g.If(then, otherwise, defines):
                results = _Results(self.b, node.outputs, defines)
                condition = self.host.first_element(arguments[0], DType.bool_)
                with self.b.if_(condition), self.host.branch():
                    results.set(then.outputs, _Run(self.host, then, arguments[1:]).outputs())
                with self.b.else_(), self.host.branch():
                    blocks = _Run(self.host, otherwise, arguments[1:]).outputs()
                    results.set(otherwise.outputs, blocks)
                self._take(node, results)
            case g.Loop():
                self._take(node, self._loop(node, node.op, arguments))
            case _:
                raise InternalError(f"the host cannot run {type(node.op).__name__}")

    def _loop(self, node: Node, op: g.Loop, arguments: list[Expr]) -> _Results:
        host, count = self.host, len(node.outputs) - op.stacked
        state = _Results(self.b, node.outputs[:count], op.defines)
        state.set(node.inputs[:count], list(map(host.copy_of, node.inputs[:count], arguments)))
        stacks = [host.allocate(value) for value in node.outputs[count:]]
        ends = [self.b.variable(stack, "end") for stack in stacks]
        goes_on = self.b.variable(host.first_element(state.blocks[0], DType.bool_), "goes_on")
        with self.b.while_(goes_on):
            state.define(host, op.body.inputs[:count], op.varying)
            old = [self.b.let(block) for block in state.blocks]
            new = _Run(host, op.body, [*old, *arguments[count:]]).outputs()
            for end, row, block in zip(ends, op.body.outputs[count:], new[count:], strict=True):
                self.b.call(ex.load(host.context, Context.COPY), end, block, bytes_of(row))
                self.b.assign(end, ex.address(end, bytes_of(row)))
            for block in (*old, *new[count:]):
                host.free(block)
            state.set(op.body.outputs, new[:count])
            self.b.assign(goes_on, host.first_element(state.blocks[0], DType.bool_))
        state.blocks += [self.b.variable(stack, "stack") for stack in stacks]
        return state

    def _take(self, node: Node, results: _Results) -> None:
        results.define(self.host, node.outputs, results.symbols)
        for value, block in zip(node.outputs, results.blocks, strict=True):
            self._own(value, self.b.let(block))


class _Results:
    """Variables that carry tensors, and the sizes not known before, out of a branch or a loop."""

    def __init__(self, b: Builder, values: Sequence[Value], symbols: Sequence[Symbol]) -> None:
        self._b, self.symbols = b, symbols
        self.blocks = [b.variable(ex.reinterpret(ex.as_expr(0), BYTES), "result") for _ in values]
        self._sizes = {
            (number, axis): b.variable(ex.as_expr(0), "size")
            for number, value in enumerate(values)
            for axis, size in enumerate(value.shape)
            if size in symbols
        }

    def set(self, values: Sequence[Value], blocks: Sequence[Expr]) -> None:
        for variable, block in zip(self.blocks, blocks, strict=True):
            self._b.assign(variable, block)
        for (number, axis), variable in self._sizes.items():
            self._b.assign(variable, values[number].shape[axis])

    def define(self, host: Host, values: Sequence[Value], symbols: Sequence[Symbol]) -> None:
        """Gives the symbols in the shapes of `values` the sizes that were last set."""
        sizes = {values[number].shape[axis]: size for (number, axis), size in self._sizes.items()}
        for symbol in symbols:
            host.define(symbol, sizes[symbol])
