"""What the copies into shared memory and `ldmatrix` mean, restated from the vendors' manuals.

Each becomes plain loads and stores where it can, so that it is checked as they are. A thread's copy
leaves NaN behind until it is awaited.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from treadle.codegen.llvm.syntax import Value, global_name
from treadle.sim.gpu import copies, scheduler
from treadle.sim.gpu.records import Thread
from treadle.sim.llvm.text import Call, Function, Instruction, read_call
from treadle.sim.llvm.writer import Writer

_ZEROS = "%zeros"
_PIECE = "<8 x i16>"
#: They only order, hasten or await what has here been done already.
_WAITS = "await_inputs", "prefetch"
_SPELLED = re.compile(r'@"?(ptx\.|llvm\.amdgcn\.(global\.load\.lds|s\.waitcnt))')
#: The two fields of `vmcnt` in the operand of gfx9's `s_waitcnt`.
_LOAD_COUNT = 0xC00F


def spell_out(function: Function) -> None:
    """Gives the function's calls their loads and stores."""
    has_copies = False
    for label, block in function.blocks.items():
        instructions, block[:] = list(block), []
        for each in instructions:
            if each.opcode == "call" and _SPELLED.search(each.rest):
                stem = f"%ptx.{label}.{len(block)}"
                for result, text in _spelled(each, read_call(each.rest), stem):
                    opcode, rest = text.split(" ", 1)
                    has_copies |= opcode == "call" and copies.is_of_copies(read_call(rest).callee)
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
    result, key = instruction.result, call.callee.removeprefix("llvm.amdgcn").split(".")[1]
    match key, call.arguments:
        case "global", [source, start, Value(text="16"), Value(text="0"), _]:
            yield f"{stem}.thread", "call i32 @llvm.amdgcn.workitem.id.x()"
            yield f"{stem}.lane", f"and i32 {stem}.thread, 63"
            yield f"{stem}.to", f"getelementptr {_PIECE}, {start}, i32 {stem}.lane"
            yield from _copy(stem, source, Value("ptr", f"{stem}.to"))
        case "s", [counts]:
            if not int(counts.text) & _LOAD_COUNT:
                yield "", 'call void @"ptx.commit_copies"()'
                yield "", 'call void @"ptx.await_copies.0"()'
        case "copy", [destination, source, size]:
            yield f"{stem}.reads", f"icmp ne {size}, 0"
            yield f"{stem}.from", f"select i1 {stem}.reads, {source}, ptr {_ZEROS}"
            yield from _copy(stem, Value("ptr", f"{stem}.from"), destination)
        case "load_rows" | "load_columns", [row]:
            yield stem, f"load {_PIECE}, {row}, align 16"
            yield result, f"call {call.returns} {global_name(call.callee)}({_PIECE} {stem})"
        case _ if key not in _WAITS:
            yield result, f"call {instruction.rest}"


def _copy(stem: str, source: Value, destination: Value) -> Iterator[tuple[str, str]]:
    yield stem, f"load {_PIECE}, {source}, align 16"
    yield "", f"store {_PIECE} splat (i16 -1), {destination}, align 16"
    yield "", f'call void @"ptx.copy"({destination}, {_PIECE} {stem})'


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
