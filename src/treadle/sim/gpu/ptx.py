"""What NVIDIA's copies, `ldmatrix` and `wgmma` mean, restated from the PTX ISA.

Each becomes plain loads and stores where it can, so that it is checked as they are. A thread's copy
leaves NaN behind until it is awaited. Bulk copies and products happen at once, so a missing wait
for one of those goes unnoticed.
"""

from __future__ import annotations

from collections.abc import Iterator

from treadle.codegen.llvm.syntax import Value, global_name
from treadle.sim.gpu import copies, scheduler
from treadle.sim.gpu.records import Thread
from treadle.sim.llvm.text import Call, Function, Instruction, lanes_of, read_call
from treadle.sim.llvm.writer import Writer

_ZEROS = "%zeros"
_PIECE = "<8 x i16>"
#: They only order, hasten or await what has here been done already.
_WAITS = "await_inputs", "new_flag", "await_flag", "publish", "prefetch"


def spell_out(function: Function) -> None:
    """Gives the function's calls their loads and stores. `copy_bulk` stays as it is."""
    has_copies = False
    for label, block in function.blocks.items():
        instructions, block[:] = list(block), []
        for each in instructions:
            if each.opcode == "call" and '@"ptx.' in each.rest:
                has_copies |= copies.is_of_copies(read_call(each.rest).callee)
                stem = f"%ptx.{label}.{len(block)}"
                for result, text in _spelled(each, read_call(each.rest), stem):
                    opcode, rest = text.split(" ", 1)
                    block.append(Instruction(result, opcode, rest, each.source))
            else:
                block.append(each)
    if has_copies:
        next(iter(function.blocks.values()))[:0] = (
            Instruction(_ZEROS, "alloca", "[16 x i8], align 16"),
            Instruction("", "store", f"{_PIECE} zeroinitializer, ptr {_ZEROS}, align 16"),
            *copies.NEW_RING,
        )


def _spelled(instruction: Instruction, call: Call, stem: str) -> Iterator[tuple[str, str]]:
    result, key = instruction.result, call.callee.split(".")[1]
    match key, call.arguments:
        case "copy", [destination, source, size]:
            yield f"{stem}.reads", f"icmp ne {size}, 0"
            yield f"{stem}.from", f"select i1 {stem}.reads, {source}, ptr {_ZEROS}"
            yield stem, f"load {_PIECE}, ptr {stem}.from, align 16"
            yield "", f"store {_PIECE} splat (i16 -1), {destination}, align 16"
            yield "", f'call void @"ptx.copy"({destination}, {_PIECE} {stem})'
        case "load_rows" | "load_columns", [row]:
            yield stem, f"load {_PIECE}, {row}, align 16"
            yield result, f"call {call.returns} {global_name(call.callee)}({_PIECE} {stem})"
        case "multiply", [sums, *tiles]:
            # For the checks alone, the 128 threads each load their share of both tiles.
            yield f"{stem}.thread", 'call i32 @"llvm.nvvm.read.ptx.sreg.tid.x"()'
            yield f"{stem}.own", f"and i32 {stem}.thread, 127"
            for side, lines in enumerate((64, 2 * lanes_of(sums.type))):
                own = f"{stem}.{side}"
                yield own, f"getelementptr {_PIECE}, {tiles[side]}, i32 {stem}.own"
                for first in range(0, 8 * lines, 128):
                    yield f"{own}.{first}", f"getelementptr {_PIECE}, ptr {own}, i64 {first}"
                    yield f"{own}.{first}.read", f"load {_PIECE}, ptr {own}.{first}, align 16"
            yield result, f"call {instruction.rest}"
        case "await_products", [sums]:
            yield result, f"bitcast {sums} to {sums.type}"
        case _ if key not in _WAITS:
            yield result, f"call {instruction.rest}"


def load_matrices(out: Writer, thread: str, site: int, call: Call, result: str) -> None:
    """Lane `8 * m + r` has row `r` of matrix `m`. Lane `t` gets pair `t % 4` of line `t / 4`."""
    name = f"sim.{call.callee}"
    if name not in out.callees:
        body = Writer(out.callees)
        body.start_block("entry")
        mailbox, lane = body.get("%thread", Thread.MAILBOX, "ptr"), body.get("%thread", Thread.LANE)
        own = body.value(f"getelementptr {_PIECE}, ptr {mailbox}, i64 {lane}")
        body.do(f"store {_PIECE} %row, ptr {own}")
        body.call_words(scheduler.meet.name, "%thread", "%site")
        line, pair = body.value(f"lshr i64 {lane}, 2"), body.value(f"and i64 {lane}, 3")
        to_line, to_next = (1, 8) if call.callee.endswith("columns") else (8, 1)
        first = body.value(f"getelementptr [{to_line} x i16], ptr {mailbox}, i64 {line}")
        first = body.value(f"getelementptr [{2 * to_next} x i16], ptr {first}, i64 {pair}")
        vector = "poison"
        for n in range(8):
            at = body.value(f"getelementptr i16, ptr {first}, i64 {n // 2 * 64 + n % 2 * to_next}")
            element = body.value(f"load i16, ptr {at}")
            vector = body.value(f"insertelement {_PIECE} {vector}, i16 {element}, i32 {n}")
        body.do(f"ret {call.returns} {body.value(f'bitcast {_PIECE} {vector} to {call.returns}')}")
        header = f"{call.returns} {global_name(name)}(i64 %thread, i64 %site, {_PIECE} %row)"
        out.callees[name] = body.define(f"internal {header} noinline")
    words = Value("i64", thread), Value("i64", str(site))
    out.call(call.returns, name, *words, *call.arguments, name=result)


def multiply(out: Writer, thread: str, call: Call, result: str) -> None:
    """Thread `t` of four waves has sum `n` at row `16 * (t / 32) + t % 32 / 4 + 8 * (n / 2 % 2)`
    and column `8 * (n / 4) + 2 * (t % 4) + n % 2`."""
    sums, left, right = call.arguments
    name = f"sim.{call.callee}.{lanes_of(sums.type)}"
    if name not in out.callees:
        out.callees[name] = _define_product(Writer(out.callees), name, call)
    number = Value("i64", out.get(thread, Thread.NUMBER))
    out.call(sums.type, name, number, sums, left, right, name=result)


def _define_product(out: Writer, name: str, call: Call) -> str:
    *_, dtype, left_order, right_order = call.callee.split(".")
    type_, count, wide = call.returns, lanes_of(call.returns), "<64 x float>"

    def number(text: str) -> str:
        opcode, operands = text.split(" ", 1)
        return out.value(f"{opcode} i64 {operands}")

    def element_at(tile: str, row: str, within: str) -> str:
        """The hardware takes the swizzle from bits 7 to 9 of an address."""
        plain = out.value(f"getelementptr [64 x i16], ptr {tile}, i64 {row}, i64 {within}")
        address = out.value(f"ptrtoint ptr {plain} to i64")
        flips = number(f"and {number(f'lshr {address}, 3')}, 112")
        return out.value(f"inttoptr i64 {number(f'xor {address}, {flips}')} to ptr")

    def line_of(tile: str, order: str, line: str) -> str:
        step, type_ = (8, _PIECE) if order == "0" else (1, "i16")
        for k in range(0, 64, step):
            place = line, str(k)
            if order != "0":
                place = number(f"add {number(f'and {line}, -64')}, {k}"), number(f"and {line}, 63")
            part = out.value(f"load {type_}, ptr {element_at(tile, *place)}, align 2")
            to = out.value(f"getelementptr i16, ptr %line, i64 {k}")
            out.do(f"store {type_} {part}, ptr {to}, align 2")
        if dtype == "f16":
            halves = out.value("load <64 x half>, ptr %line, align 2")
            return out.value(f"fpext <64 x half> {halves} to {wide}")
        bits = out.value("load <64 x i16>, ptr %line, align 2")
        words = out.value(f"zext <64 x i16> {bits} to <64 x i32>")
        words = out.value(f"shl <64 x i32> {words}, splat (i32 16)")
        return out.value(f"bitcast <64 x i32> {words} to {wide}")

    out.start_block("entry")
    out.value("alloca [64 x i16], align 64", "%line")
    out.value(f"alloca {type_}, align 64", "%sums")
    out.do(f"store {type_} %c, ptr %sums, align 64")
    wave, lane = number(f"and {number('lshr %t, 5')}, 3"), number("and %t, 31")
    top = number(f"add {number(f'mul {wave}, 16')}, {number(f'lshr {lane}, 2')}")
    rows = [line_of("%a", left_order, number(f"add {top}, {skip}")) for skip in (0, 8)]
    first = number(f"mul {number('and %t, 3')}, 2")
    out.do("br label %column")
    out.start_block("column")
    out.value("phi i64 [0, %entry], [%next, %column]", "%n")
    group, odd = number("lshr %n, 1"), number("and %n, 1")
    column = number(f"add {number(f'mul {group}, 8')}, {number(f'add {first}, {odd}')}")
    factors = line_of("%b", right_order, column)
    for half, row in enumerate(rows):
        at = number(f"add {odd}, {2 * half}")
        place = out.value(f"getelementptr [4 x float], ptr %sums, i64 {group}, i64 {at}")
        terms, before = (
            out.value(f"fmul {wide} {row}, {factors}"),
            out.value(f"load float, ptr {place}"),
        )
        total = (
            f"call reassoc float @llvm.vector.reduce.fadd.v64f32(float {before}, {wide} {terms})"
        )
        out.do(f"store float {out.value(total)}, ptr {place}")
    out.value("add i64 %n, 1", "%next")
    out.do(f"br i1 {out.value(f'icmp ult i64 %next, {count // 2}')}, label %column, label %end")
    out.start_block("end")
    out.do(f"ret {type_} {out.value(f'load {type_}, ptr %sums, align 64')}")
    header = f"{type_} {global_name(name)}(i64 %t, {type_} %c, ptr %a, ptr %b)"
    return out.define(f"internal {header} noinline")
