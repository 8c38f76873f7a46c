"""A thread's asynchronous copies, which arrive only when it waits for them."""

from __future__ import annotations

from treadle.codegen.llvm.syntax import Value
from treadle.sim.llvm.text import Call, Instruction
from treadle.sim.llvm.writer import Writer

#: With more than this many under way, the oldest are lost.
_MOST = 256
_RING = "%copies"

#: What a kernel that copies starts with.
NEW_RING = (
    Instruction(_RING, "alloca", f"[{32 * (_MOST + 1)} x i8], align 16"),
    Instruction("", "store", f"<4 x i64> zeroinitializer, ptr {_RING}, align 16"),
)

#: A copy is its destination, its group and its piece. A ring has the counts of the copies begun,
#: of those that arrived, and of the groups closed.
_FUNCTIONS = f"""
%sim.copy = type {{ ptr, i64, <8 x i16> }}
%sim.ring = type {{ i64, i64, i64, i64, [{_MOST} x %sim.copy] }}

define internal void @sim.copy(ptr %ring, ptr %to, <8 x i16> %piece) noinline {{
  %begun = load i64, ptr %ring
  %more = add i64 %begun, 1
  store i64 %more, ptr %ring
  %groups = getelementptr %sim.ring, ptr %ring, i64 0, i32 2
  %group = load i64, ptr %groups
  %slot = urem i64 %begun, {_MOST}
  %entry = getelementptr %sim.ring, ptr %ring, i64 0, i32 4, i64 %slot
  %one = insertvalue %sim.copy poison, ptr %to, 0
  %two = insertvalue %sim.copy %one, i64 %group, 1
  %copy = insertvalue %sim.copy %two, <8 x i16> %piece, 2
  store %sim.copy %copy, ptr %entry
  ret void
}}

define internal void @sim.commit_copies(ptr %ring) {{
  %groups = getelementptr %sim.ring, ptr %ring, i64 0, i32 2
  %group = load i64, ptr %groups
  %more = add i64 %group, 1
  store i64 %more, ptr %groups
  ret void
}}

define internal void @sim.await_copies(ptr %ring, i64 %spared) noinline {{
  %arrivals = getelementptr %sim.ring, ptr %ring, i64 0, i32 1
  %groups = getelementptr %sim.ring, ptr %ring, i64 0, i32 2
  %begun = load i64, ptr %ring
  %closed = load i64, ptr %groups
  %due = sub i64 %closed, %spared
  br label %next
next:
  %arrived = load i64, ptr %arrivals
  %slot = urem i64 %arrived, {_MOST}
  %entry = getelementptr %sim.ring, ptr %ring, i64 0, i32 4, i64 %slot
  %copy = load %sim.copy, ptr %entry
  %group = extractvalue %sim.copy %copy, 1
  %exists = icmp slt i64 %arrived, %begun
  %is_due = icmp slt i64 %group, %due
  %goes_on = select i1 %exists, i1 %is_due, i1 false
  br i1 %goes_on, label %arrive, label %end
arrive:
  %to = extractvalue %sim.copy %copy, 0
  %piece = extractvalue %sim.copy %copy, 2
  store <8 x i16> %piece, ptr %to
  %more = add i64 %arrived, 1
  store i64 %more, ptr %arrivals
  br label %next
end:
  ret void
}}
"""


def is_of_copies(name: str) -> bool:
    return name == "ptx.copy" or name.startswith(("ptx.commit_copies", "ptx.await_copies"))


def write_call(out: Writer, call: Call) -> None:
    """Begins a copy, closes a group of them, or lets groups arrive."""
    _, key, *counts = call.callee.split(".")
    out.callees["sim.ring"] = _FUNCTIONS
    arguments = Value("ptr", _RING), *call.arguments, *(Value("i64", n) for n in counts)
    out.do(f"call void @sim.{key}({', '.join(map(str, arguments))})")
