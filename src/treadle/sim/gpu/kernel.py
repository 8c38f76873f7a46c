"""Rewrites a GPU kernel as the host function that each of its threads runs."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field

from treadle.codegen.llvm.syntax import Value
from treadle.codegen.objects import LlvmText
from treadle.codegen.support.words import WORD
from treadle.errors import SimulationError, whence
from treadle.ir.device import TABLE, DeviceKernel
from treadle.sim.gpu import copies, races, scheduler, staging
from treadle.sim.gpu.batches import Batch, gather_batches
from treadle.sim.gpu.matrix import MatrixWriter
from treadle.sim.gpu.records import Cause, Core, Region, Scope, Tally, Thread
from treadle.sim.llvm.accesses import Access, Kind, Origin
from treadle.sim.llvm.loader import ENTRY, host_module
from treadle.sim.llvm.loops import number_iterations
from treadle.sim.llvm.rewriter import Checked, Rewriter, allocated_bytes
from treadle.sim.llvm.text import (
    NAME,
    Call,
    Function,
    Instruction,
    lanes_of,
    read_module,
    read_operand,
    size_of,
    split,
)
from treadle.targets import Target

_THREAD, _CORE = "%sim.thread", "%sim.core"

#: The most bytes that one shadow cell stands for.
COARSEST = 16

_VECTOR = re.compile(r"<\d+ x \w+>")
_ARITHMETIC = re.compile(r"f(add|sub|mul|div)")
_MULTIPLY_ADD = re.compile(r'@"?llvm\.(fma|fmuladd)\.')


@dataclass(frozen=True)
class Step:
    """What happens at a site: where a thread stops, or may fail."""

    what: str
    source: str = ""
    accesses: tuple[Checked, ...] = ()


@dataclass
class Buffer:
    """An argument, or an array of the kernel's own."""

    name: str
    scope: Scope
    #: Of an array. A launch gives those of an argument.
    offset: int = 0
    size: int = 0
    #: Known only with checks: whether it is written, and what divides each access's width and
    #: address.
    is_written: bool = False
    granule: int = COARSEST


@dataclass
class HostKernel:
    device: DeviceKernel
    module: LlvmText = field(init=False)
    #: By their numbers. The arguments come first.
    buffers: list[Buffer] = field(default_factory=list)
    sites: list[Step] = field(default_factory=lambda: [Step("the kernel's end")])
    shared_bytes: int = 0
    #: Enough for its private arrays, even if every value spills.
    frame_bytes: int = 0


def rewrite_kernel(kernel: DeviceKernel, target: Target, *, checks: bool) -> HostKernel:
    return _KernelRewriter(kernel, target, checks).finish()


def _unpack_table(function: Function) -> None:
    """What a kernel loads from its table becomes its parameters, whose bounds a launch gives."""
    entry, kept = next(iter(function.blocks.values())), []
    positions: dict[str, int] = {}
    parameters: dict[int, Value] = {}
    for instruction in entry:
        match instruction.opcode, split(instruction.rest):
            case "getelementptr", ["i64", base, position] if base == f"ptr {TABLE}":
                positions[f"ptr {instruction.result}"] = int(read_operand(position).text)
            case "load", [llvm_type, word, _] if word in positions:
                parameters[positions[word]] = Value(llvm_type, instruction.result)
            case _:
                kept.append(instruction)
    entry[:], function.parameters = kept, [parameters[at] for at in range(len(parameters))]


class _KernelRewriter(Rewriter):
    def __init__(self, device: DeviceKernel, target: Target, checks: bool) -> None:
        module = read_module(device.llvm_ir)
        super().__init__(module.functions[0])
        if device.takes_table:
            _unpack_table(self.function)
        staging.spell_out(self.function)
        self._target, self._checks = target, checks
        self._kernel = kernel = HostKernel(device)
        self._iterations = number_iterations(self.function) if checks else {}
        self._batches: dict[str, Batch] = {}
        for block in self.function.blocks.values():
            self._batches |= gather_batches(block, target)
        self._matrices: MatrixWriter | None = None
        #: The name of each array in shared memory, and where it starts.
        self._shared: dict[str, int] = {}

        self._origins: dict[str, Origin] = {}
        for (name, _), value in zip(device.parameters, self.function.parameters, strict=True):
            self._add_buffer(Buffer(name, Scope.GLOBAL), value.text, f"{value.text}.size")
        renamed = {}
        for number, (name, size, alignment) in enumerate(module.arrays):
            offset = kernel.shared_bytes + -kernel.shared_bytes % alignment
            renamed[name] = local = f"%sim.shared{number}"
            self._shared[local], kernel.shared_bytes = offset, offset + size
            buffer = Buffer(name[1:].strip('"').rsplit(".", 1)[0], Scope.SHARED, offset, size)
            self._add_buffer(buffer, local, str(size))
        for block in self.function.blocks.values():
            for at, instruction in enumerate(block):
                if "@" in instruction.rest:
                    rest = re.sub(
                        NAME, lambda name: renamed.get(name[0], name[0]), instruction.rest
                    )
                    block[at] = instruction._replace(rest=rest)
                if instruction.opcode == "inttoptr":
                    parts = (f"{instruction.result}.{part}" for part in Origin._fields)
                    self._origins[instruction.result] = Origin(*parts)
                if instruction.opcode == "alloca":
                    size = allocated_bytes(instruction)
                    buffer = Buffer(instruction.result, Scope.PRIVATE, size=size)
                    self._add_buffer(buffer, instruction.result, str(size))
                    kernel.frame_bytes += size
                kernel.frame_bytes += max([16, *map(size_of, _VECTOR.findall(instruction.rest))])

    def _add_buffer(self, buffer: Buffer, pointer: str, size: str) -> None:
        self._origins[pointer] = Origin(str(len(self._kernel.buffers)), pointer, size)
        self._kernel.buffers.append(buffer)

    def _site(self, what: str, source: str, *accesses: Checked) -> int:
        self._kernel.sites.append(Step(what, source, accesses))
        return len(self._kernel.sites) - 1

    def finish(self) -> HostKernel:
        self.rewrite(self._origins)
        definition = self.out.define(f"void {ENTRY}(i64 {_THREAD})")
        self._kernel.module = host_module([definition, *self.out.callees.values()])
        return self._kernel

    def enter(self) -> None:
        out = self.out
        out.get(_THREAD, Thread.CORE, name=_CORE)
        regions = out.get(_CORE, Core.REGIONS)
        for number, (llvm_type, name, *_) in enumerate(self.function.parameters):
            out.get(regions, number * Region.WORDS + Region.BASE, llvm_type, name)
            out.get(regions, number * Region.WORDS + Region.SIZE, name=f"{name}.size")
        shared = out.get(_CORE, Core.SHARED, "ptr")
        for name, offset in self._shared.items():
            out.value(f"getelementptr i8, ptr {shared}, i64 {offset}", name)

    def copy(self, instruction: Instruction) -> None:
        super().copy(instruction)
        if instruction.opcode == "inttoptr":
            out, origin = self.out, self._origins[instruction.result]
            address = out.value(f"ptrtoint ptr {instruction.result} to i64")
            number = out.call_words(scheduler.find_pointee.name, _CORE, address)
            out.value(f"bitcast i64 {number} to i64", origin.number)
            offset = out.value(f"mul i64 {number}, {WORD * Region.WORDS}")
            region = out.value(f"add i64 {out.get(_CORE, Core.REGIONS)}, {offset}")
            out.get(region, Region.BASE, "ptr", origin.base)
            out.get(region, Region.SIZE, name=origin.size)

    def leave(self, block: list[Instruction]) -> None:
        self._count_flops(sum(map(_flops, block)) if self._checks else 0)

    def poll(self) -> None:
        out = self.out
        stopped = out.value(f"load volatile i64, ptr {out.field(_CORE, Core.STOPPED)}")
        with out.unless(out.value(f"icmp eq i64 {stopped}, 0")):
            out.call_words(scheduler.fail.name, _THREAD, Cause.STOPPED, 0, 0, 0)

    def _count_flops(self, count: int) -> None:
        if count and self._checks:
            out = self.out
            total = out.field(out.get(_CORE, Core.TALLY), Tally.FLOPS)
            before = out.value(f"load i64, ptr {total}")
            out.do(f"store i64 {out.value(f'add i64 {before}, {count}')}, ptr {total}")

    def refuse(self, accesses: list[Checked], origin: Origin, offset: str) -> None:
        site = self._site("an access", "", *accesses)
        self.out.call_words(scheduler.fail_at.name, _THREAD, site, origin.number, offset)

    def observe(self, access: Access, origin: Origin, label: str) -> None:
        buffers = self._kernel.buffers
        if origin.number.isdigit():
            buffers = [buffers[int(origin.number)]]
        if not self._checks or all(buffer.scope is Scope.PRIVATE for buffer in buffers):
            return
        for buffer in buffers:
            buffer.is_written |= access.kind is not Kind.LOAD
            buffer.granule = math.gcd(buffer.granule, access.width, access.alignment)
        site = self._site("an access", access.source, Checked(access, 0))
        address = self.out.value(f"ptrtoint {access.pointer} to i64")
        iteration = self._iterations[label]
        words = origin.number, address, iteration, self._changes(access)
        self.out.call_words(races.observe.name, _THREAD, site, *words)

    def _changes(self, access: Access) -> str:
        """0 for a store of the bits that are there already, and otherwise 1."""
        out, bits = self.out, f"i{8 * access.width}"
        if access.value is None or re.search(r"\b(ptr|i1)\b", access.value.type):
            return "1"
        new = out.value(f"freeze {bits} {out.value(f'bitcast {access.value} to {bits}')}")
        old = out.value(f"load {bits}, {access.pointer}, align 1")
        return out.value(f"zext i1 {out.value(f'icmp ne {bits} {new}, {old}')} to i64")

    def replace(self, instruction: Instruction, call: Call) -> bool:
        out, (result, _, _, source) = self.out, instruction
        match call.callee, call.arguments:
            case "llvm.amdgcn.workitem.id.x" | "llvm.nvvm.read.ptx.sreg.tid.x", _:
                out.get(_THREAD, Thread.NUMBER, "i32", result)
            case "llvm.amdgcn.workgroup.id.x" | "llvm.nvvm.read.ptx.sreg.ctaid.x", _:
                self._grid_place("x", result)
            case "llvm.amdgcn.workgroup.id.y" | "llvm.amdgcn.workgroup.id.z", _:
                self._grid_place(call.callee[-1], result)
            case "llvm.amdgcn.s.barrier" | "llvm.nvvm.barrier.cta.sync.aligned.all", _:
                out.call_words(scheduler.barrier.name, _THREAD, self._site("a barrier", source))
            case "llvm.amdgcn.ds.bpermute", [byte, value]:
                self._exchange(instruction, value, self._permuted_lane(byte))
            case "llvm.amdgcn.wave.shuffle.i32", [value, lane]:
                self._exchange(instruction, value, lane.text)
            case "llvm.nvvm.shfl.sync.idx.i32", [Value(text="-1"), value, lane, Value(text="31")]:
                self._exchange(instruction, value, lane.text)
            case name, _ if copies.is_of_copies(name):
                copies.write_call(out, call)
            case "ptx.load_rows" | "ptx.load_columns", _:
                staging.load_matrices(
                    out, _THREAD, self._site("a load of matrices", source), call, result
                )
            case "llvm.nvvm.idp4a.s.s", [left, right, total]:
                self._dot(result, left, right, total)
            case "llvm.amdgcn.sdot4", [left, right, total, Value(text="0" | "false")]:
                self._dot(result, left, right, total)
            case _ if result in self._batches:
                self._multiply(instruction, call.returns)
            case name, arguments:
                is_portable = re.match(r"llvm\.(?!amdgcn|nvvm)", name)
                if not is_portable or any("ptr" in argument.type for argument in arguments):
                    raise self._unknown(instruction, call)
                return False
        return True

    def _grid_place(self, axis: str, result: str) -> None:
        out, fields = self.out, (Core.WORKGROUP, Core.GRID_X, Core.GRID_Y)
        number, wide, high = (out.get(_CORE, field, "i32") for field in fields)
        if axis == "x":
            out.value(f"urem i32 {number}, {wide}", result)
        else:
            row = out.value(f"udiv i32 {number}, {wide}")
            out.value(f"{'urem' if axis == 'y' else 'udiv'} i32 {row}, {high}", result)

    def _multiply(self, instruction: Instruction, returns: str) -> None:
        batch = self._batches[instruction.result]
        if self._matrices is None or self._matrices.batch is not batch:
            self._matrices = MatrixWriter(self.out, batch)
            self._matrices.share_factors(
                _THREAD, self._site("a matrix instruction", instruction.source)
            )
        self._matrices.multiply(instruction.result, returns)
        layout = self._matrices.layout
        if layout.dtype != "i8":
            self._count_flops(2 * layout.m * layout.n * layout.k // layout.lanes)

    def _dot(self, result: str, left: Value, right: Value, total: Value) -> None:
        out = self.out
        quads = [out.value(f"bitcast {word} to <4 x i8>") for word in (left, right)]
        first, second = (out.value(f"sext <4 x i8> {quad} to <4 x i32>") for quad in quads)
        products = Value("<4 x i32>", out.value(f"mul <4 x i32> {first}, {second}"))
        out.value(
            f"add {total}, {out.call('i32', 'llvm.vector.reduce.add.v4i32', products)}", result
        )

    def _permuted_lane(self, byte: Value) -> str:
        out = self.out
        lane = out.value(f"lshr {byte}, 2")
        if not self._target.cpu.startswith(("gfx10", "gfx11")):
            return lane
        # On these chips, `ds_bpermute` stays within its half of a wave of 64.
        half = out.value(f"and i32 {out.get(_THREAD, Thread.LANE, 'i32')}, 32")
        return out.value(f"or i32 {half}, {out.value(f'and i32 {lane}, 31')}")

    def _exchange(self, instruction: Instruction, value: Value, lane: str) -> None:
        out, site = self.out, self._site("a shuffle", instruction.source)
        lane = out.value(f"and i32 {lane}, {self._target.wave_size - 1}")
        words = [out.value(f"zext i32 {word} to i64") for word in (value.text, lane)]
        other = out.call_words(scheduler.exchange.name, _THREAD, site, *words)
        out.value(f"trunc i64 {other} to i32", instruction.result)

    def _unknown(self, instruction: Instruction, call: Call) -> SimulationError:
        origin = whence(instruction.source)
        return SimulationError(
            f"cannot simulate kernel {self._kernel.device.name}{origin}: the simulator has no "
            f"model of this call to {call.callee}. Run the kernel on a GPU, or avoid the call."
        )


def _flops(instruction: Instruction) -> int:
    is_fused = instruction.opcode == "call" and _MULTIPLY_ADD.search(instruction.rest)
    if not is_fused and not _ARITHMETIC.fullmatch(instruction.opcode):
        return 0
    vector = _VECTOR.search(instruction.rest)
    return (2 if is_fused else 1) * (lanes_of(vector[0]) if vector else 1)
