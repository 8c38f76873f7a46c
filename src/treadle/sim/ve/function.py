"""Rewrites a function of the Vector Engine for the host, with its checks and its counts."""

from __future__ import annotations

import re
from typing import NamedTuple

from treadle.codegen.llvm.syntax import Value, global_name
from treadle.codegen.objects import LlvmText
from treadle.errors import SimulationError, whence
from treadle.frozen import frozen
from treadle.ir import abi
from treadle.ir import nodes as ir
from treadle.sim.llvm.accesses import Access, Kind, Origin, Pointers
from treadle.sim.llvm.loader import ENTRY, host_module
from treadle.sim.llvm.rewriter import Checked, Rewriter, allocated_bytes
from treadle.sim.llvm.text import (
    Call,
    Instruction,
    read_call,
    read_module,
    read_name,
    read_operand,
    split,
)
from treadle.sim.ve import instructions, state
from treadle.sim.ve.instructions import LANES
from treadle.sim.ve.registers import assign_places, edges_of, is_register
from treadle.sim.ve.state import Tally

_PREFIX = "llvm.ve.vl."
_REGISTER_BYTES = 8 * LANES
_COUNTERS = Tally.INSTRUCTIONS, Tally.LANES, Tally.VECTOR_FLOPS, Tally.SCALAR_FLOPS
_SCALAR_FLOPS = re.compile(r'(?:f(?:add|sub|mul|div) |call \w+ @"llvm\.(fmuladd))')
_DECLARATION = re.compile(r'^declare .*?(@".*")\(.*$', re.MULTILINE)
#: Empty assembly, which gives back its operand.
_HIDDEN = re.compile(r'call ptr asm "", "=r,0"\((.*)\)')
_INDIRECT = re.compile(r"\w+ %")


class Site(NamedTuple):
    """Where a check may fail: the accesses that it covers, or none for a vector length."""

    source: str
    accesses: tuple[Checked, ...] = ()
    instruction: str = ""


@frozen
class HostFunction:
    name: str
    #: Its one export is the function's `Tally`.
    module: LlvmText
    sites: list[Site]
    callees: list[ir.Function]
    #: The other functions that it names.
    imports: list[str]


def rewrite_function(llvm_ir: str, kernels: frozenset[str]) -> HostFunction:
    return _FunctionRewriter(llvm_ir, kernels).finish()


class _FunctionRewriter(Rewriter):
    def __init__(self, text: str, kernels: frozenset[str]) -> None:
        text = _HIDDEN.sub(r"getelementptr i8, \1, i64 0", text)
        super().__init__(function := read_module(text).functions[0])
        self._returns = re.findall(r'^define (.*?) @"', text, re.MULTILINE)[0]
        self._is_kernel = function.name in kernels
        self._sites: list[Site] = []
        self._callees: dict[str, ir.Function] = {}
        self._places = assign_places(function)
        #: What the current block adds to each counter: constants, and operands.
        self._pending: list[tuple[Tally, str, int]] = []
        self._origins: dict[str, Origin] = {}
        self._definitions = {each.result: each for b in function.blocks.values() for each in b}
        self._imports: list[str] = []
        self.out.callees[function.name] = ""
        for declared in _DECLARATION.finditer(text):
            if not (name := read_name(declared[1])).startswith(_PREFIX):
                self.out.callees[name] = declared[0]
                self._imports += [] if name.startswith("llvm.") else [name]

    def finish(self) -> HostFunction:
        function, extents = self.function, self._extent_words()
        for label, block in function.blocks.items():
            steps = [each for line in block for each in self._with_origin(line, extents)]
            function.blocks[label] = self._with_joins(steps)
        for parameter in function.parameters:
            if parameter.type == "ptr":
                function.blocks["entry"][:0] = self._find_buffer(parameter.text, "-1")
        self._pointers = Pointers(function, self._origins)
        self.rewrite(self._origins)
        name, parameters = global_name(function.name), ", ".join(map(str, function.parameters))
        definition = self.out.define(f"{self._returns} {name}({parameters})")
        words = ", ".join([f"i64 ptrtoint (ptr {name} to i64)", *["i64 0"] * len(_COUNTERS)])
        tally = f"{ENTRY} = global [{Tally.WORDS.value} x i64] [{words}]"
        module = host_module([tally, definition, *self.out.callees.values()])
        callees = list(self._callees.values())
        return HostFunction(function.name, module, self._sites, callees, self._imports)

    def _extent_words(self) -> dict[str, int]:
        """A kernel starts by loading its arguments. Each pointer's extent comes after them all."""
        if not self._is_kernel:
            return {}
        pointers, words = Pointers(self.function, {}), self.function.parameters[0].text
        loads = [
            each
            for each in self.function.blocks["entry"]
            if each.opcode == "load" and pointers[split(each.rest)[1].split()[1]].root == words
        ]
        names = [each.result for each in loads if each.rest.startswith("ptr")]
        return {name: word for word, name in enumerate(names, len(loads))}

    def _with_origin(self, instruction: Instruction, extents: dict[str, int]) -> list[Instruction]:
        """An instruction, and if it makes a pointer of its own, those that find its buffer."""
        result, opcode, rest, _ = instruction
        if opcode in ("load", "store") and ", align " not in rest:
            instruction = instruction._replace(rest=f"{rest}, align 8")
        if opcode == "alloca":
            self._origins[result] = Origin("0", result, str(allocated_bytes(instruction)))
        elif result in extents:
            place = f"i64, {self.function.parameters[0]}, i64 {extents[result]}"
            return [
                instruction,
                Instruction(f"{result}.at", "getelementptr", place),
                Instruction(f"{result}.extent", "load", f"i64, ptr {result}.at, align 8"),
                *self._find_buffer(result, f"{result}.extent"),
            ]
        elif opcode == "inttoptr" or (opcode == "call" and rest.startswith("ptr ")):
            return [instruction, *self._find_buffer(result, "-1")]
        return [instruction]

    def _find_buffer(self, pointer: str, extent: str) -> list[Instruction]:
        self._origins[pointer] = Origin("0", f"{pointer}.base", f"{pointer}.size")
        ask = f"i64 @{state.buffer_of.name}(i64 {pointer}.word, i64 {extent}, i64"
        return [
            Instruction(f"{pointer}.word", "ptrtoint", f"ptr {pointer} to i64"),
            Instruction(f"{pointer}.start", "call", f"{ask} 0)"),
            Instruction(f"{pointer}.size", "call", f"{ask} 1)"),
            Instruction(f"{pointer}.base", "inttoptr", f"i64 {pointer}.start to ptr"),
        ]

    def _with_joins(self, block: list[Instruction]) -> list[Instruction]:
        """A phi of registers becomes a phi of their places, and a copy from the chosen one."""
        phis = [each for each in block if each.opcode == "phi" and is_register(each)]
        names = {phi.result for phi in phis}
        choices, first, second = [], [], []
        copy = f"i64 @{self._callee(instructions.COPY, '')}"
        for phi in phis:
            source, edges = f"{phi.result}.from", edges_of(phi)
            listed = ", ".join(f"[{self._place(value)}, {label}]" for value, label in edges)
            choices.append(Instruction(source, "phi", f"i64 {listed}"))
            if any(value in names for value, _ in edges):
                # All phis choose at once, so what another may overwrite is first set aside.
                self._places[source] = 1 + max(self._places.values())
                aside = self._place(source)
                first.append(Instruction("", "call", f"{copy}(i64 {aside}, i64 {source})"))
                source = aside
            own = self._place(phi.result)
            second.append(Instruction("", "call", f"{copy}(i64 {own}, i64 {source})"))
        rest = [each for each in block if each.result not in names]
        others = sum(each.opcode == "phi" for each in rest)
        return [*choices, *rest[:others], *first, *second, *rest[others:]]

    def _place(self, register: str) -> str:
        return f"%sim.place{self._places[register]}"

    def _callee(self, name: str, source: str) -> str:
        if (function := instructions.host_function(name)) is None:
            raise SimulationError(
                f"cannot simulate {self.function.name}{whence(source)}: the simulator has no "
                f"model of {_PREFIX}{name}. Run it on a Vector Engine, or avoid the call."
            )
        self._callees[name] = function
        return function.name

    def enter(self) -> None:
        out, places = self.out, set(self._places.values())
        frame = out.value(f"alloca [{len(places) * _REGISTER_BYTES} x i8], align 64")
        start = out.value(f"ptrtoint ptr {frame} to i64")
        for place in sorted(places):
            out.value(f"add i64 {start}, {place * _REGISTER_BYTES}", f"%sim.place{place}")
        for name in ("turn", *(counter.name for counter in _COUNTERS)):
            out.do(f"store i64 0, ptr {out.value('alloca i64', f'%sim.{name}')}")

    def leave(self, block: list[Instruction]) -> None:
        out = self.out
        found = [_SCALAR_FLOPS.match(f"{each.opcode} {each.rest}") for each in block]
        self._pending += [(Tally.SCALAR_FLOPS, "1", 2 if each[1] else 1) for each in found if each]
        for counter in _COUNTERS:
            terms: dict[str, int] = {}
            for operand, factor in (each[1:] for each in self._pending if each[0] is counter):
                terms[operand] = terms.get(operand, 0) + factor
            total = out.value(f"load i64, ptr %sim.{counter.name}")
            for operand, factor in terms.items():
                total = out.value(f"add i64 {total}, {out.value(f'mul i64 {operand}, {factor}')}")
            out.do(f"store i64 {total}, ptr %sim.{counter.name}")
            if block[-1].opcode == "ret":
                field = out.value(f"getelementptr i64, ptr {ENTRY}, i64 {counter.value}")
                out.value(f"atomicrmw add ptr {field}, i64 {total} monotonic")
        self._pending.clear()

    def poll(self) -> None:
        out = self.out
        turn = out.value("load i64, ptr %sim.turn")
        out.do(f"store i64 {out.value(f'add i64 {turn}, 1')}, ptr %sim.turn")
        self._give_up_if_stopped(turn)

    def _give_up_if_stopped(self, turn: str) -> None:
        out = self.out
        with out.unless(out.value(f"icmp eq i64 {out.call_words(state.must_stop.name, turn)}, 0")):
            self._give_up()

    def observe(self, access: Access, origin: Origin, label: str) -> None:
        """Scalar accesses are checked, but not counted."""

    def refuse(self, accesses: list[Checked], origin: Origin, offset: str) -> None:
        base = self._word(Value("ptr", origin.base))
        site = Site(accesses[0].access.source, tuple(accesses))
        self._fail(site, self.out.value(f"add i64 {base}, {offset}"), base, origin.size)

    def _fail(self, site: Site, *details: str) -> None:
        self._sites.append(site)
        tally = self._word(Value("ptr", ENTRY))
        self.out.call_words(state.fail.name, tally, len(self._sites) - 1, *details)
        self._give_up()

    def _give_up(self) -> None:
        """An entry's status must not be OK, or its outputs would be handed over."""
        returns = self._returns.rpartition(" ")[2]
        value = {"void": "", "i64": str(abi.OUT_OF_MEMORY)}.get(returns, "zeroinitializer")
        self.out.do(f"ret {returns} {value}")

    def replace(self, instruction: Instruction, call: Call) -> bool:
        out = self.out
        if call.callee.startswith(_PREFIX):
            self._vector_instruction(instruction, call)
        elif _INDIRECT.match(instruction.rest):
            out.do(instruction)
            if call.returns == "void":  # perhaps a launch, on whose results the rest depends
                self._give_up_if_stopped("0")
        elif call.callee == self.function.name or call.callee in self._imports:
            self.poll()  # a recursion may be long without any loop
        return call.callee.startswith(_PREFIX) or bool(_INDIRECT.match(instruction.rest))

    def _vector_instruction(self, instruction: Instruction, call: Call) -> None:
        out, name, source = self.out, call.callee.removeprefix(_PREFIX), instruction.source
        callee, words = self._callee(name, source), [*map(self._word, call.arguments)]
        if name.endswith("l"):
            length = words[-1]
            if not length.isdigit() or int(length) > LANES:
                with out.unless(out.value(f"icmp ule i64 {length}, {LANES}")):
                    self._fail(Site(source, (), name), length, "0", "0")
            self._pending += [(Tally.INSTRUCTIONS, "1", 1), (Tally.LANES, length, 1)]
            self._pending.append((Tally.VECTOR_FLOPS, length, instructions.flops_per_lane(name)))
        if is_register(instruction):
            words.insert(0, self._place(instruction.result))
        if width := instructions.access_width(name):
            origin = self._origin_of(call)
            buffer = self._word(Value("ptr", origin.base)), origin.size
            bad = out.call_words(callee, *words, *buffer)
            kind = Kind.STORE if call.returns == "void" else Kind.LOAD
            access = Checked(Access(kind, Value("ptr", bad), width, width, source), 0)
            with out.unless(out.value(f"icmp eq i64 {bad}, {instructions.NO_FAULT}")):
                self._fail(Site(source, (access,), name), bad, *buffer)
        else:
            result = "" if is_register(instruction) else instruction.result
            out.call("i64", callee, *[Value("i64", word) for word in words], name=result)

    def _origin_of(self, call: Call) -> Origin:
        """A gather's buffer is that of the pointer which `vsfa` added to its offsets."""
        for argument in call.arguments:
            if argument.type == "ptr":
                return self._pointers[argument.text].origin
        addresses = self._definitions[call.arguments[call.returns == "void"].text]
        if f"{_PREFIX}vsfa" in addresses.rest:
            base = self._definitions.get(read_call(addresses.rest).arguments[2].text)
            if base and base.opcode == "ptrtoint":
                return self._pointers[read_operand(base.rest.rpartition(" to ")[0]).text].origin
        return Origin("0", "null", str(state.UNBOUNDED))

    def _word(self, value: Value) -> str:
        out = self.out
        match value.type:
            case "i64":
                return value.text
            case "i32":
                return value.text if value.text.isdigit() else out.value(f"sext {value} to i64")
            case "ptr":
                return out.value(f"ptrtoint {value} to i64")
            case "double":
                return out.value(f"bitcast {value} to i64")
            case "float":
                bits = out.value(f"zext i32 {out.value(f'bitcast {value} to i32')} to i64")
                return out.value(f"shl i64 {bits}, 32")
        return self._place(value.text)
