"""Host bodies for matrix instructions.

Each lane writes its elements of A and B, widened, to slots of the wave's mailbox. When all have,
each computes its own elements of the result. Those are some rows by some columns, so a slot keeps,
for each step of the depth, a lane's rows or its columns side by side.
"""

from __future__ import annotations

from treadle.codegen.llvm.syntax import Value, global_name, integers, mangled
from treadle.sim.gpu import scheduler
from treadle.sim.gpu.batches import Batch, Fragment
from treadle.sim.gpu.layouts import Layout
from treadle.sim.gpu.records import Cause, Thread
from treadle.sim.llvm.text import lanes_of, size_of
from treadle.sim.llvm.writer import Writer


class MatrixWriter:
    """Writes one batch."""

    def __init__(self, out: Writer, batch: Batch) -> None:
        self.batch, self._out = batch, out
        self.layout = next(iter(batch.products.values())).layout
        self._slots: dict[Fragment, Value] = {}
        self._lane = Value("i64", "poison")

    def share_factors(self, thread: str, site: int) -> None:
        out, layout = self._out, self.layout
        lanes = out.get(thread, Thread.LANES)
        with out.unless(out.value(f"icmp eq i64 {lanes}, {layout.lanes}")):
            out.call_words(scheduler.fail.name, thread, Cause.ABSENT_LANE, site, lanes, 0)
        self._lane = Value("i64", out.get(thread, Thread.LANE))
        mailbox = out.get(thread, Thread.MAILBOX, "ptr")
        for number, factor in enumerate(self.batch.factors()):
            slot = out.value(f"getelementptr i8, ptr {mailbox}, i64 {number * layout.slot_bytes}")
            self._slots[factor] = Value("ptr", slot)
            name = f"sim.{self.batch.intrinsic}.{factor.operand}.{factor.is_signed:d}"
            if name not in out.callees:
                out.callees[name] = _define_sharing(Writer(out.callees), name, layout, factor)
            words = Value("i64", thread), Value("i64", str(site)), self._lane
            out.call("void", name, *words, self._slots[factor], self._joined(factor))
        out.call_words(scheduler.meet.name, thread, site)

    def multiply(self, result: str, returns: str) -> None:
        out, (layout, a, b, c) = self._out, self.batch.products[result]
        name, sums = f"sim.{self.batch.intrinsic}", self._joined(c)
        if name not in out.callees:
            out.callees[name] = _define_product(Writer(out.callees), name, layout)
        arguments = self._lane, self._slots[a], self._slots[b], sums
        if returns == sums.type:
            out.call(returns, name, *arguments, name=result)
            return
        # NVPTX gives a structure of registers.
        product, fields = out.call(sums.type, name, *arguments), "poison"
        for at in range(lanes_of(sums.type)):
            field = out.value(f"extractelement {sums.type} {product}, i32 {at}")
            inserted = f"insertvalue {returns} {fields}, {layout.total} {field}, {at}"
            fields = out.value(inserted, result if at == lanes_of(sums.type) - 1 else "")

    def _joined(self, fragment: Fragment) -> Value:
        """The bits of its registers, as one vector."""
        out, whole = self._out, fragment.registers[0]
        if len(fragment.registers) > 1:
            word = f"i{8 * size_of(whole.type)}"
            whole = Value(f"<{len(fragment.registers)} x {word}>", "poison")
            for at, register in enumerate(fragment.registers):
                bits = out.value(f"bitcast {register} to {word}")
                text = out.value(f"insertelement {whole}, {word} {bits}, i32 {at}")
                whole = Value(whole.type, text)
        vector = self.layout.fragment_type(fragment.operand)
        return Value(vector, out.value(f"bitcast {whole} to {vector}"))


def _positions(layout: Layout, axis: int) -> dict[int, int]:
    """Where a slot keeps each row, or each column: in the order in which the results need them."""
    needed = [place[axis] for lane in range(layout.lanes) for place in layout.places("c", lane)]
    return {each: position for position, each in enumerate(dict.fromkeys(needed))}


class _Table:
    """Some offsets into a slot for each lane, counted in elements."""

    def __init__(self, function: str, rows: list[list[int]]) -> None:
        self._name, self._row = global_name(f"{function}.table"), f"[{len(rows[0])} x i16]"
        texts = ", ".join(f"{self._row} [{', '.join(f'i16 {n}' for n in row)}]" for row in rows)
        self.definition = f"{self._name} = private constant [{len(rows)} x {self._row}] [{texts}]"

    def pointer(self, out: Writer, element: str, slot: str, entry: int) -> str:
        at = out.value(f"getelementptr {self._row}, ptr {self._name}, i64 %lane, i64 {entry}")
        offset = out.value(f"zext i16 {out.value(f'load i16, ptr {at}')} to i64")
        return out.value(f"getelementptr {element}, ptr {slot}, i64 {offset}")


def _define_sharing(out: Writer, name: str, layout: Layout, fragment: Fragment) -> str:
    positions = _positions(layout, "ab".index(fragment.operand))
    places = [layout.places(fragment.operand, lane) for lane in range(layout.lanes)]
    offsets = [[depth * len(positions) + positions[at] for at, depth in each] for each in places]
    table, factor = _Table(name, offsets), Value(layout.fragment_type(fragment.operand), "%factor")
    out.start_block("entry")
    if layout.copies > 1:
        is_original = _compare_with_original(out, layout, factor, fragment.operand)
        out.do(f"br i1 {is_original}, label %original, label %copy")
        out.start_block("copy")
        out.do("ret void")
        out.start_block("original")
    wide = _widened(out, factor, fragment.is_signed, layout)
    wide = _flushed(out, wide, layout.dtype) if layout.flushes else wide
    for at in range(lanes_of(wide.type)):
        element = out.value(f"extractelement {wide}, i32 {at}")
        pointer = table.pointer(out, layout.total, "%slot", at)
        out.do(f"store {layout.total} {element}, ptr {pointer}")
    out.do("ret void")
    parameters = f"i64 %thread, i64 %site, i64 %lane, ptr %slot, {factor}"
    return f"{table.definition}\n{out.define(f'internal void {global_name(name)}({parameters})')}"


def _widened(out: Writer, factor: Value, is_signed: bool, layout: Layout) -> Value:
    lanes = lanes_of(factor.type)
    wide, words = f"<{lanes} x {layout.total}>", f"<{lanes} x i32>"
    if layout.dtype == "bf16":
        bits = out.value(f"zext {factor} to {words}")
        factor = Value(words, out.value(f"shl {words} {bits}, splat (i32 16)"))
    opcode = {"f16": "fpext", "i8": "sext" if is_signed else "zext"}.get(layout.dtype, "bitcast")
    return Value(wide, out.value(f"{opcode} {factor} to {wide}"))


def _flushed(out: Writer, floats: Value, dtype: str) -> Value:
    """With zeros of their signs for those that are subnormal as a `dtype`."""
    words = f"<{lanes_of(floats.type)} x i32>"
    least_normal = (127 - 14 if dtype == "f16" else 1) << 23
    bits = out.value(f"bitcast {floats} to {words}")
    size = out.value(f"and {words} {bits}, splat (i32 {(1 << 31) - 1})")
    is_subnormal = out.value(f"icmp ult {words} {size}, splat (i32 {least_normal})")
    sign = out.value(f"xor {words} {bits}, {size}")
    choice = f"select <{lanes_of(words)} x i1> {is_subnormal}, {words} {sign}, {words} {bits}"
    return Value(floats.type, out.value(f"bitcast {words} {out.value(choice)} to {floats.type}"))


def _compare_with_original(out: Writer, layout: Layout, factor: Value, operand: str) -> str:
    """The first lane to hold a fragment leaves its bits at the slot's end. Is this that lane?"""
    originals, size = layout.lanes // layout.copies, size_of(factor.type)
    original = out.value(f"urem i64 %lane, {originals}")
    is_original = out.value(f"icmp eq i64 %lane, {original}")
    start = out.value(f"getelementptr i8, ptr %slot, i64 {layout.slot_bytes - originals * size}")
    at = out.value(f"getelementptr {factor.type}, ptr {start}, i64 {original}")
    before = out.value(f"load i{8 * size}, ptr {at}")
    out.do(f"store {factor}, ptr {at}")
    bits = out.value(f"bitcast {factor} to i{8 * size}")
    is_equal = out.value(f"icmp eq i{8 * size} {before}, {bits}")
    with out.unless(out.value(f"or i1 {is_original}, {is_equal}")):
        cause, which = Cause.UNEQUAL_COPIES, "ab".index(operand)
        out.call_words(scheduler.fail.name, "%thread", cause, "%site", original, which)
    return is_original


def _define_product(out: Writer, name: str, layout: Layout) -> str:
    rows, columns = _positions(layout, 0), _positions(layout, 1)
    firsts = [layout.places("c", lane)[0] for lane in range(layout.lanes)]
    table = _Table(name, [[rows[row], columns[column]] for row, column in firsts])
    # Every lane's results lie as those of lane 0 do, counted from its first row and column.
    row_order = [rows[row] for row, _ in layout.places("c", 0)]
    column_order = [columns[column] for _, column in layout.places("c", 0)]
    out.start_block("entry")
    a, b = (table.pointer(out, layout.total, slot, at) for at, slot in enumerate(("%a", "%b")))
    sums = c = Value(layout.fragment_type("c"), "%c")
    sums = _flushed(out, sums, "f32") if layout.flushes else sums
    for depth in range(layout.k):
        left = _spread(out, layout.total, a, row_order, depth * layout.m)
        right = _spread(out, layout.total, b, column_order, depth * layout.n)
        if layout.dtype == "i8":
            text = out.value(f"add {sums}, {out.value(f'mul {left}, {right.text}')}")
        else:
            text = out.call(c.type, f"llvm.fmuladd.{mangled(c.type)}", left, right, sums)
        sums = Value(c.type, text)
    sums = _flushed(out, sums, "f32") if layout.flushes else sums
    out.do(f"ret {sums}")
    header = f"internal {c.type} {global_name(name)}(i64 %lane, ptr %a, ptr %b, {c})"
    return f"{table.definition}\n{out.define(header)}"


def _spread(out: Writer, element: str, start: str, order: list[int], offset: int) -> Value:
    """Loads a lane's rows or columns, and repeats each for the results that it goes into."""
    vector = f"<{max(order) + 1} x {element}>"
    at = out.value(f"getelementptr {element}, ptr {start}, i64 {offset}")
    loaded = out.value(f"load {vector}, ptr {at}, align {size_of(element)}")
    text = out.value(f"shufflevector {vector} {loaded}, {vector} poison, {integers('i32', order)}")
    return Value(f"<{len(order)} x {element}>", text)
