"""Spells a plan as the host function: one native call that allocates, branches and launches."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile

from treadle.ir import abi
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.abi import Context
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape, Symbol
from treadle.ir.nodes import Expr, Function, Var
from treadle.plan import steps as s
from treadle.plan.sizes import MOST_MAGNITUDE, elements, magnitude, with_names_defined
from treadle.plan.steps import Block, Place, Region

BYTES, WORDS = ir.pointer_to(DType.u8), ir.pointer_to(DType.i64)

#: No machine has the memory for this many elements, and sizes below it cannot overflow.
MOST_ELEMENTS = 2.0**48
#: A branch that needs no more than this has its room in the arena, whether it is taken or not.
#: A larger one allocates when it is taken, which costs little beside its work.
MOST_RESERVED_BYTES = 256 << 20


def host_function(plan: s.Plan) -> Function:
    return _Host(plan).entry()


class _Host:
    def __init__(self, plan: s.Plan) -> None:
        self.plan, self.b, self.context = plan, Builder("host"), Var(WORDS, "context")
        self.pointers: dict[s.Buffer, Expr] = {}
        #: For a block that a loop makes in every pass: the memory that the last pass left, or 0.
        self.spares: dict[Block, Var] = {}
        #: The bytes that a block has, where that may be more than its size.
        self.rooms: dict[Block, Expr] = {}

    def entry(self) -> Function:
        plan, b, inputs, outputs = self.plan, self.b, Var(WORDS, "inputs"), Var(WORDS, "outputs")
        self.pointers[s.WEIGHTS] = weights = Var(BYTES, "weights")
        self.define(plan.machine.threads, ex.load(self.context, Context.THREADS))
        word, defined = 0, set[Symbol]()
        for block in plan.inputs:
            self.pointers[block] = b.let(ex.reinterpret(ex.load(inputs, word), BYTES), "input")
            for position, size in enumerate(block.shape, word + 1):
                if isinstance(size, Symbol) and size not in defined:
                    defined.add(size)
                    self.define(size, ex.load(inputs, position))
            word += 1 + len(block.shape)
        rest = self._check_first(plan.body)
        self._measure_branches(plan.region)
        starts = self._lay_out(plan.region)
        self._place_slots(plan.region, self._memory_from(Context.RESERVE, starts[-1]), starts)
        self._run(rest)
        results = [(ex.reinterpret(self.pointers[x], ir.I64), *x.shape) for x in plan.body.outputs]
        for word, item in enumerate(item for result in results for item in result):
            b.store(outputs, word, item)
        b.return_(abi.OK)
        parameters = self.context, weights, inputs, outputs
        return Function(abi.ENTRY, parameters, with_names_defined(b.finish()), ir.I64)

    def define(self, name: Symbol | Var, value: Expr) -> None:
        self.b.add(ir.Let(name, value, source=self.b.source))

    def _check_first(self, body: s.Body) -> Sequence[s.Step]:
        """Makes the checks that a body starts with, ahead of its region, and gives the rest.

        A model's own account of a bad size is better than running out of memory because of it.
        """
        checks = list(takewhile(lambda step: isinstance(step, s.Check), body.steps))
        self._run(checks)
        return body.steps[len(checks) :]

    def _run(self, steps: Sequence[s.Step]) -> None:
        outer = self.b.source
        for step in steps:
            self.b.source = "check" if isinstance(step, s.Check) else step.source
            self._step(step)
        self.b.source = outer

    def _step(self, step: s.Step) -> None:
        b, context = self.b, self.context
        match step:
            case s.Allocate(block):
                self._allocate(block)
            case s.Copy(block, original):
                self._call(Context.COPY, self._allocate(block), self._pointer(original), block.size)
            case s.Grow(block, old):
                self._grow(block, old)
            case s.Write(place, original, size):
                self._call(Context.COPY, self._pointer(place), self._pointer(original), size)
            case s.Commit(state, block):
                self._call(Context.COPY, self.pointers[state], self.pointers[block], block.size)
                self._step(s.Free(block))
            case s.Free(block):
                self._call(Context.FREE, context, self.pointers[block])
            case s.Launch(kernel, tasks, arguments, site, extents):
                passed = tuple(
                    self._pointer(x) if isinstance(x, Place) else ex.as_expr(x) for x in arguments
                )
                b.add(ir.Launch(context, kernel, tasks, passed, site, extents, source=b.source))
            case s.ReadSize(symbol, place):
                self.define(symbol, self._first_element(self._pointer(place), DType.i64))
            case s.Require(number, left, relation, right, details):
                with b.if_(ex.apply("ne" if relation == "eq" else "lt", right, left)):
                    for word, detail in enumerate(details, Context.FIRST_DETAIL):
                        b.store(context, word, detail)
                    b.return_(abi.FIRST_CHECK + number)
            case s.RefuseOverflow(number, sums, shapes):
                found: Expr = ex.FALSE
                for amount in (*map(magnitude, sums), *map(elements, shapes)):
                    is_too_large = ex.apply("lt", float(MOST_MAGNITUDE), amount)
                    found = b.let(ex.apply("or", found, is_too_large), "overflows")
                with b.if_(found):
                    b.return_(abi.FIRST_CHECK + number)
            case s.If(condition, then, otherwise, blocks, defines):
                results = _Results(self, blocks, defines)
                with b.if_(self._first_element(self._pointer(condition), DType.bool_)):
                    self._branch(then, results)
                with b.else_():
                    self._branch(otherwise, results)
                results.get(blocks, defines)
            case s.Loop():
                self._loop(step)

    def _branch(self, branch: s.Branch, results: _Results) -> None:
        b, rest = self.b, self._check_first(branch.body)
        starts = self._lay_out(branch.region)
        base = b.variable(self.pointers[branch.slot], "region")
        is_apart = b.let(ex.apply("lt", branch.room, starts[-1]))
        with b.if_(is_apart):
            b.assign(base, self._memory_from(Context.ALLOCATE, starts[-1]))
        self._place_slots(branch.region, base, starts)
        self._run(rest)
        results.set(branch.body.outputs)
        with b.if_(is_apart):
            self._call(Context.FREE, self.context, base)

    def _loop(self, loop: s.Loop) -> None:
        b, count = self.b, len(loop.carried)
        blocks, stacked = loop.results[:count], loop.results[count:]
        state, rows = _Results(self, blocks, loop.defines), loop.body.outputs[count:]
        counted = {x.shape[0] for x in stacked}.intersection(loop.defines)
        state.set(loop.first)
        stacks = [
            b.variable(self._memory_from(Context.ALLOCATE, 0) if counted else self._allocate(x))
            for x in stacked
        ]
        spares = {x: b.variable(ex.reinterpret(ex.as_expr(0), BYTES), "spare") for x in loop.reused}
        self.spares |= spares
        passes = b.variable(ex.as_expr(0), "passes")
        goes_on = b.variable(self._first_element(state.pointers[0], DType.bool_), "goes_on")
        with b.while_(goes_on):
            state.get(loop.carried, loop.varying)
            self._run(loop.body.steps)
            done = b.symbol(passes, "done")
            for stack, row in zip(stacks, rows, strict=True):
                if counted:
                    self._add_row(stack, done, row.size)
                end = ex.address(stack, done * row.size)
                self._call(Context.COPY, end, self.pointers[row], row.size)
            for spent, made in zip((*loop.carried, *rows), loop.body.outputs, strict=True):
                if made in spares:
                    b.assign(spares[made], self.pointers[spent])
                elif spent not in loop.given:
                    self._step(s.Free(spent))
            state.set(loop.body.outputs[:count])
            b.assign(passes, done + 1)
            b.assign(goes_on, self._first_element(state.pointers[0], DType.bool_))
        with b.if_(ex.apply("ne", passes, 0)):
            for spare in spares.values():
                self._call(Context.FREE, self.context, spare)
        state.get(blocks, [symbol for symbol in loop.defines if symbol not in counted])
        for symbol in loop.defines:
            if symbol in counted:
                self.define(symbol, passes)
        self.pointers.update(zip(stacked, map(b.let, stacks), strict=True))

    def _add_row(self, stack: Var, rows: Index, row_size: Index) -> None:
        """Makes room for one more. A stack is full with none, or with a power of two."""
        with self.b.if_(ex.apply("eq", ex.apply("and", rows, rows - 1), 0)):
            self._move(stack, rows * row_size, ix.maximum(2 * rows, 1) * row_size)

    def _grow(self, block: Block, old: Block) -> None:
        b = self.b
        self._refuse_if_too_large(block.shape)
        memory, room = b.variable(self.pointers[old], "memory"), b.variable(self.room(old), "room")
        with b.if_(ex.apply("lt", room, block.size)):
            self._move(memory, old.size, 2 * block.size)
            b.assign(room, 2 * block.size)
        self.pointers[block], self.rooms[block] = b.let(memory, "block"), b.let(room, "room")

    def room(self, block: Block) -> Expr:
        return self.rooms.get(block) or ex.as_expr(block.size)

    def _move(self, memory: Var, used: Index, size: Index) -> None:
        larger = self._memory_from(Context.ALLOCATE, size)
        self._call(Context.COPY, larger, memory, used)
        self._call(Context.FREE, self.context, memory)
        self.b.assign(memory, larger)

    def _measure_branches(self, region: Region) -> None:
        """Finds the room of each branch in a region, which the region's own size depends on."""
        b, outer = self.b, self.b.source
        for branch in region.branches:
            self._measure_branches(inner := branch.region)
            b.source = branch.source
            room = b.variable(ex.as_expr(0), "room")
            fitting = (ex.apply("lt", elements(shape), MOST_ELEMENTS) for shape in inner.shapes)
            with b.if_(ex.both(*fitting)):
                size = self._starts(inner, inner.map.scratch + self.plan.gap)[-1]
                # The branch has not checked its sizes yet, so this one may have overflowed.
                with b.if_(ex.both(ex.apply("le", 0, size), ex.less(size, MOST_RESERVED_BYTES))):
                    b.assign(room, size)
            self.define(branch.room, room)
        b.source = outer

    def _lay_out(self, region: Region) -> list[Index]:
        for shape in region.shapes:
            self._refuse_if_too_large(shape)
        self.define(region.scratch_stride, ex.as_expr(region.map.scratch + self.plan.gap))
        return self._starts(region, region.scratch_stride)

    def _starts(self, region: Region, scratch_stride: Index) -> list[Index]:
        """The offset of the scratch memory and of each slot, and then the size of the whole."""
        starts: list[Index] = [0, scratch_stride * self.plan.machine.threads]
        for size in region.map.slots:
            end = starts[-1] + ix.round_up(size, self.plan.alignment) + self.plan.gap
            starts.append(self.b.symbol(end, "end"))
        return starts

    def _place_slots(self, region: Region, base: Expr, starts: Sequence[Index]) -> None:
        for slot, start in zip((region.scratch, *region.slots), starts, strict=False):
            self.pointers[slot] = pointer = Var(BYTES, "slot")
            self.define(pointer, ex.address(base, start))

    def _pointer(self, place: Place) -> Expr:
        address = ex.address(self.pointers[place.buffer], place.offset)
        return ex.reinterpret(address, ir.pointer_to(place.dtype))

    def _first_element(self, pointer: Expr, dtype: DType) -> Expr:
        """Of a tensor. On a device, this waits for every kernel that has been launched."""
        if not self.plan.machine.target.family.has_own_memory:
            return ex.load(ex.reinterpret(pointer, ir.pointer_to(dtype)), 0)
        read = ex.load(self.context, Context.READ)
        return ex.convert(self.b.call_for(ir.I64, read, self.context, pointer, dtype.size), dtype)

    def _allocate(self, block: Block) -> Expr:
        b, spare = self.b, self.spares.get(block)
        with b.if_(spare and ex.apply("eq", ex.reinterpret(spare, ir.I64), 0)):
            self._refuse_if_too_large(block.shape)
            memory = self._memory_from(Context.ALLOCATE, block.size)
            if spare:
                b.assign(spare, memory)
        self.pointers[block] = b.let(spare or memory, "block")
        return self.pointers[block]

    def _refuse_if_too_large(self, shape: Shape) -> None:
        if not ix.at_most(ix.product(shape), int(MOST_ELEMENTS)):
            with self.b.if_(ex.apply("lt", MOST_ELEMENTS, elements(shape))):
                self.b.return_(abi.OUT_OF_MEMORY)

    def _memory_from(self, function: Context, size: Index) -> Expr:
        address = self.b.call_for(ir.I64, ex.load(self.context, function), self.context, size)
        with self.b.if_(ex.apply("eq", address, 0)):
            self.b.return_(abi.OUT_OF_MEMORY)
        return self.b.let(ex.reinterpret(address, BYTES), "block")

    def _call(self, function: Context, *arguments: Expr | Index) -> None:
        if function is Context.COPY and self.plan.machine.target.family.has_own_memory:
            arguments += (self.context,)
        self.b.call(ex.load(self.context, function), *arguments)


class _Results:
    """Variables that carry tensors, and the sizes not known before, out of a branch or a loop."""

    def __init__(self, host: _Host, blocks: Sequence[Block], symbols: Sequence[Symbol]) -> None:
        self._host, b = host, host.b
        self.pointers = [b.variable(ex.reinterpret(ex.as_expr(0), BYTES), "result") for _ in blocks]
        self._sizes = {
            (number, axis): b.variable(ex.as_expr(0), "size")
            for number, block in enumerate(blocks)
            for axis, size in enumerate(block.shape)
            if size in symbols
        }
        numbers = dict.fromkeys(number for number, _ in self._sizes)
        self._rooms = {number: b.variable(ex.as_expr(0), "room") for number in numbers}

    def set(self, blocks: Sequence[Block]) -> None:
        for variable, block in zip(self.pointers, blocks, strict=True):
            self._host.b.assign(variable, self._host.pointers[block])
        for (number, axis), variable in self._sizes.items():
            self._host.b.assign(variable, blocks[number].shape[axis])
        for number, variable in self._rooms.items():
            self._host.b.assign(variable, self._host.room(blocks[number]))

    def get(self, blocks: Sequence[Block], symbols: Sequence[Symbol]) -> None:
        """Gives the blocks, and these symbols in their shapes, what was last set."""
        sizes = {blocks[number].shape[axis]: size for (number, axis), size in self._sizes.items()}
        for symbol in symbols:
            self._host.define(symbol, sizes[symbol])
        self._host.pointers.update(zip(blocks, map(self._host.b.let, self.pointers), strict=True))
        for number, variable in self._rooms.items():
            self._host.rooms[blocks[number]] = self._host.b.let(variable)
