"""A kernel under construction: its parameters, its scratch memory, its prologue and epilogue."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import field
from typing import TypeAlias

from treadle.frozen import frozen
from treadle.graph import match
from treadle.graph.blocks import BlockFormat, BlockMatrix
from treadle.graph.nodes import Value
from treadle.ir import abi
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.buffer import Buffer, dense_strides
from treadle.ir.builder import Builder
from treadle.ir.dtypes import Array, DType
from treadle.ir.index import Index, Shape, Symbol
from treadle.ir.nodes import Expr, Function, Var
from treadle.kernels.choices import Choices, Option
from treadle.kernels.elements import Elements, view_indices
from treadle.kernels.group import Chain, Group, Kernel, Operand
from treadle.kernels.layouts import BlockLayout, Planes, Stored
from treadle.kernels.subnormals import may_flush
from treadle.targets import ptx
from treadle.targets.target import MathMode, Target

ChooseLayout: TypeAlias = Callable[["Machine", BlockFormat, tuple[int, int]], BlockLayout | None]


@frozen
class Machine:
    """What all the kernels of a model are built for."""

    target: Target
    math: MathMode
    #: Known only at run time, so that one artifact serves any number of threads.
    threads: Symbol
    #: The operands of f32 products may be rounded to this: "bf16" on a CPU, "f16" on a GPU.
    precision: str = "f32"
    #: Those of the one kernel that is being built.
    choices: Choices = field(default_factory=Choices, compare=False)
    #: Names from `passes.OPTIONAL`.
    disabled: frozenset[str] = frozenset()
    #: The family's layouts for packed weights.
    block_layout: ChooseLayout | None = None
    #: The packed weights that are only looked up, and so lie row by row.
    tables: frozenset[BlockMatrix] = frozenset()

    def layout_of(self, value: Value) -> BlockLayout:
        """Of packed weights, for every kernel that reads them."""
        matrix = match.packed(value)
        assert matrix
        if matrix in self.tables:
            return Planes(matrix.format, matrix.shape, by_rows=True)
        own = self.block_layout and self.block_layout(self, matrix.format, matrix.shape)
        return own or Planes(matrix.format, matrix.shape)

    def lanes(self, dtype: DType = DType.f32) -> int:
        return self.target.vector_bytes // max(dtype.size, self.target.lane_bytes)


class Frame:
    """A template reads and writes tensors only through this, and so gets fusion for nothing."""

    def __init__(self, group: Group, machine: Machine) -> None:
        self.group, self.machine, self.target = group, machine, machine.target
        self.node, self.result = group.root, group.root.outputs[0]
        #: Of 32 bits. A template that works on wider numbers lowers this first.
        self.lanes = machine.lanes()
        self.b = Builder(", ".join(group.root.sources[:1]))
        self._parameters = Symbol("task"), Symbol("thread")
        self._tasks: Index = 1
        self._workgroup: int | None = None
        #: See `Function.resident`.
        self.resident = 1
        self._scratch = Var(ir.pointer_to(DType.u8), "scratch")
        self._scratch_stride = Symbol("scratch_stride")
        self._scratch_bytes: Index = 0
        self._definitions = Builder(self.b.source)
        self._positions = {value: position for position, value in enumerate(group.tensors)}
        self._kernel_group = group
        self._buffers: dict[Value, Buffer] = {}
        self._stored: dict[Value, Stored] = {}
        self._operands: dict[Var, Operand] = {}
        self._callees: dict[str, Function] = {}
        self._arguments: dict[Symbol, Index] = {}
        #: See `Kernel.may_share`.
        self.may_share = False

    def split_into(self, tasks: Index) -> Index:
        """Says how many tasks the kernel has, and gives the one that this call runs."""
        self._tasks = tasks
        return self.b.symbol(self._parameters[0], "task", 0, tasks - 1) if tasks != 1 else 0

    def argument(self, size: Index, name: str, low: int = 0) -> Symbol:
        """A size that the host works out for the kernel, as it does the number of tasks."""
        self._arguments[symbol := Symbol(name, low)] = size
        return symbol

    @contextmanager
    def building(self, stage: Group) -> Iterator[None]:
        """Inside, this is the frame of one stage of its chain."""
        outer = self.group, self.node, self.result
        self.group, self.node, self.result = stage, stage.root, stage.root.outputs[0]
        yield
        self.group, self.node, self.result = outer

    def pick(self, name: str, default: Option, options: Iterable[Option]) -> Option:
        """A choice that a tuner may vary. Each stage of a chain has its own."""
        if isinstance(self._kernel_group, Chain):
            name = f"{name}{self._kernel_group.stages.index(self.group)}"
        return self.machine.choices.pick(name, default, options)

    def hold(self, value: Value, buffer: Buffer) -> None:
        """Gives a place to a tensor that passes from one stage of a chain to the next."""
        self._buffers[value] = buffer

    def split_into_workgroups(self, workgroups: Index, threads: int) -> tuple[Index, Index]:
        """Makes this a device kernel, and gives the workgroup and the thread that run this call."""
        self._workgroup = threads
        thread = self.b.symbol(self._parameters[1], "thread", 0, threads - 1) if threads > 1 else 0
        return self.split_into(workgroups), thread

    def await_inputs(self) -> None:
        """Up to here, a GPU's kernel may run beside the one before it, so touches only weights.

        Every thread must pass it. A kernel that has none waits at its start.
        """
        if ptx.has(self.target, "await_inputs"):
            self.b.call(ptx.name_of("await_inputs"))

    def elements(self) -> Elements:
        return Elements(self.b, self._input)

    def read(self, value: Value, indices: Shape, guard: Expr | None = None) -> Expr:
        """One element of an operand, through the prologue."""
        return self.elements().read(value, indices, guard)

    def read_or(self, value: Value, indices: Shape, guard: Expr | None, fill: float) -> Expr:
        """Like `read`, and `fill` where the guard is false."""
        guard = guard and self.b.let(guard, "inside")
        element = self.read(value, indices, guard)
        is_masked_load = fill == 0 and self.locate(value, indices) is not None
        return element if is_masked_load else ex.select(guard, element, fill)

    def write(self, indices: Shape, element: Expr, view: Value | None = None) -> None:
        """Takes one element of the root's result through the epilogue, and stores the outputs.

        Everything is read before anything is stored, so an output may overwrite an input.
        The indices may be those of a `view` of the result, if that starts the epilogue.
        """
        rest = self.group.epilogue[1:] if view else self.group.epilogue
        results = self.elements().forward(view or self.result, indices, element, rest)
        for output in self.group.outputs:
            self.b.write(self.buffer(output), *results[output])

    def counterparts(self) -> list[Value]:
        """The tensors that the epilogue loads or stores at the index of the root's element."""
        group, kernel = self.group, self._kernel_group
        touched = {*group.outputs, *(x for node in group.epilogue for x in node.inputs)}
        layout = self.result.shape, group.minor[self.result]
        return [x for x in kernel.tensors if x in touched and (x.shape, group.minor[x]) == layout]

    def destination(self, indices: Shape) -> Expr | None:
        """Where the first output's element is stored, if it is among the `counterparts`."""
        output = self.group.outputs[0]
        return self.buffer(output).address(*indices) if output in self.counterparts() else None

    def locate_result(self, indices: Shape) -> tuple[Expr, Index]:
        """The pointer and offset of the first output's element that the root's becomes."""
        output, blank = self.group.outputs[0], ex.as_expr(0, self.result.dtype)
        with self.b.capture():
            results = self.elements().forward(self.result, indices, blank, self.group.epilogue)
        return self.buffer(output).pointer, self.buffer(output).position(results[output][0])

    def prefetch(self, value: Value, indices: Shape, level: int = 2) -> None:
        """Asks for an operand's element, if it lies in memory. It may be out of range."""
        if place := self.locate(value, indices):
            self.b.prefetch(*place, level=level)

    def locate(self, value: Value, indices: Shape) -> tuple[Expr, Index] | None:
        """The pointer and offset of an element, if it lies in memory as it is."""
        while value not in self.group.inputs:
            viewed = view_indices(value.node, indices) if value.node else None
            if value.node is None or viewed is None:
                return None
            value, indices = value.node.inputs[0], viewed
        if match.packed(value):
            return None
        buffer = self.buffer(value)
        return buffer.pointer, buffer.position(indices)

    def is_contiguous(self, value: Value, axis: int) -> bool:
        """Whether an operand lies in memory with this axis side by side."""
        indices = tuple(Symbol("i", 0, size - 1) for size in value.shape)
        place = self.locate(value, indices)
        if place is None:
            return False
        return value.shape[axis] == 1 or ix.stride_of(place[1], indices[axis]) == 1

    def buffer(self, value: Value) -> Buffer:
        if value not in self._buffers:
            pointer = self._pointer(value, Operand(self._positions[value]))
            shape = self._kernel_group.wholes.get(value, value.shape)
            strides = dense_strides(shape, self.group.minor[value])
            self._buffers[value] = Buffer(pointer, value.shape, strides)
        return self._buffers[value]

    def sizes(self) -> dict[Expr, Index]:
        """The elements of each tensor that has been touched so far, by its pointer."""
        return {buffer.pointer: ix.product(x.shape) for x, buffer in self._buffers.items()}

    def large_tensors(self) -> set[Expr]:
        """Those of these pointers whose tensors may not be in a core's own caches."""
        most, sizes = self.target.l2_bytes // 2, self.sizes().items()
        return {x for x, size in sizes if not ix.at_most(size * x.type.dtype.size, most)}

    def packed(
        self,
        value: Value,
        shape: Sequence[int],
        pack: Callable[[Array], Array],
        dtype: DType | None = None,
    ) -> Buffer:
        """A constant as `pack` lays it out. Kernels are shared, so `pack` must hold no weights."""
        dtype, stored, given = dtype or value.dtype, self.group.stored_as(value), value.dtype.numpy
        widening = pack if stored is value else lambda array: pack(array.astype(given))
        packing = widening, math.prod(shape) * dtype.size
        pointer = self._pointer(stored, Operand(self._positions[stored], packing))
        return Buffer.dense(ex.reinterpret(pointer, ir.pointer_to(dtype)), shape)

    def blocks(self, value: Value) -> Stored:
        """Packed weights: their layout, and a pointer to their bytes."""
        if value not in self._stored:
            layout = self.machine.layout_of(value)
            pointer = self._pointer(value, Operand(self._positions[value], layout=layout))
            self._stored[value] = Stored(layout, ex.reinterpret(pointer, ir.pointer_to(DType.u8)))
        return self._stored[value]

    def scratch(self, name: str, shape: Sequence[Index], dtype: DType = DType.f32) -> Buffer:
        """On a CPU, memory of this thread's own, which holds nothing from one task to the next."""
        start = self._parameters[1] * self._scratch_stride + self._scratch_bytes
        self._scratch_bytes += ix.round_up(ix.product(shape) * dtype.size, abi.ALIGNMENT)
        pointer = ex.reinterpret(ex.address(self._scratch, start), ir.pointer_to(dtype))
        return Buffer.dense(self._definitions.let(pointer, name), shape)

    def workspace(self, name: str, shape: Sequence[int], dtype: DType = DType.f32) -> Buffer:
        """On a GPU, the one buffer in which a group's kernel leaves something for its next."""
        self._scratch_bytes = math.prod(shape) * dtype.size
        pointer = ex.reinterpret(self._scratch, ir.pointer_to(dtype))
        return Buffer.dense(self._definitions.let(pointer, name), shape)

    def callee(self, function: Function) -> str:
        """Makes a shared function part of the program, and gives its name."""
        self._callees[function.name] = function
        return function.name

    def finish(self, name: str) -> Kernel:
        symbols, operands = self.group.symbols, self._operands
        if self.may_share:  # whatever the order of their first use
            operands = dict(sorted(operands.items(), key=lambda each: each[1].tensor))
        scratch: tuple[Var | Symbol, ...] = ()
        if self._workgroup is None:
            symbols = self.machine.threads, *symbols
            scratch = self._scratch, self._scratch_stride
        elif self._scratch_bytes != 0:
            scratch = (self._scratch,)
        parameters: tuple[Var | Symbol, ...]
        parameters = (*self._parameters, *scratch, *operands, *symbols, *self._arguments)
        body = self._definitions.finish() + self.b.finish()
        return Kernel(
            Function(
                name,
                parameters,
                body,
                is_kernel=True,
                workgroup=self._workgroup,
                resident=self.resident,
                may_flush=self._may_flush(),
            ),
            tuple(self._callees.values()),
            tuple(operands.values()),
            (*symbols, *self._arguments.values()),
            self._tasks,
            self._scratch_bytes,
            self.may_share,
        )

    def _may_flush(self) -> bool:
        """A BLAS would pass the mode on to any threads that it starts."""
        is_free = self.machine.math != "strict" and not self.target.blas
        return is_free and self._workgroup is None and may_flush(self.group)

    def _input(self, value: Value) -> Buffer | Stored | None:
        if value not in self.group.inputs:
            return None
        return self.blocks(value) if match.packed(value) else self.buffer(value)

    def _pointer(self, value: Value, operand: Operand) -> Var:
        name = "output" if value in self.group.outputs else "input"
        pointer = Var(ir.pointer_to(value.dtype), "packed" if operand.packing else name)
        self._operands[pointer] = operand
        return pointer
