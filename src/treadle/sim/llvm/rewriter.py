"""Copies a device function for the host, with a check of bounds and alignment on every access."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import NamedTuple

from treadle.codegen.llvm.syntax import Value
from treadle.sim.llvm.accesses import Access, Origin, Pointers, access_of
from treadle.sim.llvm.loops import successors
from treadle.sim.llvm.text import Call, Function, Instruction, read_call, size_of, split
from treadle.sim.llvm.writer import Writer

#: What memory holds before it is written: NaN as a float, and -1 as an integer.
POISON = 0xFF


class Checked(NamedTuple):
    """An access, and its distance in bytes from the pointer that is checked on its behalf."""

    access: Access
    displacement: int


class Rewriter(ABC):
    """A subclass says what a device's intrinsics mean, and what becomes of a failed check."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.out = Writer()

    @abstractmethod
    def enter(self) -> None:
        """Writes what comes before the function's own code."""

    @abstractmethod
    def leave(self, block: list[Instruction]) -> None:
        """Writes what comes before a block's last instruction."""

    @abstractmethod
    def poll(self) -> None:
        """Writes what leaves the function if the run has been told to stop. Every loop has it."""

    @abstractmethod
    def refuse(self, accesses: list[Checked], origin: Origin, offset: str) -> None:
        """One of the accesses is bad, with the pointer `offset` bytes into its buffer."""

    @abstractmethod
    def replace(self, instruction: Instruction, call: Call) -> bool:
        """Writes the host's form of a call, unless it can stay as it is."""

    @abstractmethod
    def observe(self, access: Access, origin: Origin, label: str) -> None:
        """Comes before each access, once it is known to be inside its buffer."""

    def rewrite(self, origins: dict[str, Origin]) -> None:
        pointers, earlier = Pointers(self.function, origins), set[str]()
        for position, (label, block) in enumerate(self.function.blocks.items()):
            self.out.start_block(label)
            earlier.add(label)
            if position == 0:
                self.enter()
            accesses = [access_of(instruction) for instruction in block]
            groups = _groups(accesses, pointers)
            for at, (instruction, access) in enumerate(zip(block, accesses, strict=True)):
                if access:
                    origin, root, _ = pointers[access.pointer.text]
                    if at in groups:
                        self._check_group(groups[at], origin, root)
                    self.observe(access, origin, label)
                for companion in pointers.companions(instruction):
                    self.out.do(companion)
                if at == len(block) - 1:
                    self.leave(block)
                    if not earlier.isdisjoint(successors(block)):
                        self.poll()
                self.copy(instruction)

    def copy(self, instruction: Instruction) -> None:
        out, (result, opcode, rest, _) = self.out, instruction
        if opcode == "call":
            call = read_call(rest)
            if not self.replace(instruction, call):
                out.call(call.returns, call.callee, *call.arguments, name=result)
        elif opcode == "addrspacecast":
            out.value(f"bitcast {rest}", result)
        elif opcode != "fence":
            out.do(instruction)
        if opcode == "alloca":
            size = Value("i64", str(allocated_bytes(instruction)))
            operands = Value("ptr", result), Value("i8", str(POISON)), size, Value("i1", "false")
            out.call("void", "llvm.memset.p0.i64", *operands)

    def _check_group(self, group: list[Checked], origin: Origin, root: str) -> None:
        out, alignment = self.out, group[0].access.alignment
        low = min(displacement for _, displacement in group)
        high = max(displacement + access.width for access, displacement in group)
        is_known = root == origin.base and origin.size.isdigit()
        # Left unchecked, an array that only constants index can still move into registers.
        if is_known and low >= 0 and high <= int(origin.size) and low % alignment == 0:
            return
        address = out.value(f"ptrtoint ptr {root} to i64")
        base = out.value(f"ptrtoint ptr {origin.base} to i64")
        first = out.value(f"add i64 {address}, {low}")
        offset = out.value(f"sub i64 {first}, {base}")
        is_inside = out.value(f"icmp ult i64 {offset}, {self._limit(origin, high - low)}")
        excess = out.value(f"and i64 {first}, {alignment - 1}")
        is_aligned = out.value(f"icmp eq i64 {excess}, 0")
        with out.unless(out.value(f"and i1 {is_inside}, {is_aligned}")):
            self.refuse([Checked(access, at - low) for access, at in group], origin, offset)

    def _limit(self, origin: Origin, width: int) -> str:
        """The first offset at which `width` bytes do not fit."""
        if origin.size.isdigit():
            return str(max(0, int(origin.size) - width + 1))
        operands = Value("i64", origin.size), Value("i64", str(width - 1))
        return self.out.call("i64", "llvm.usub.sat.i64", *operands)


def allocated_bytes(alloca: Instruction) -> int:
    return size_of(split(alloca.rest)[0])


def _groups(accesses: list[Access | None], pointers: Pointers) -> dict[int, list[Checked]]:
    """Accesses of a block that one check can cover, by the position of the first.

    An unrolled tile has many at constant distances. Checking only its two ends keeps the block in
    one piece, which saves more time in LLVM than it does in the run.
    """
    starts: dict[Hashable, int] = {}
    groups: dict[int, list[Checked]] = {}
    for position, access in enumerate(accesses):
        if access:
            _, root, displacement = pointers[access.pointer.text]
            key = root, access.alignment, displacement % access.alignment
            group = groups.setdefault(starts.setdefault(key, position), [])
            group.append(Checked(access, displacement))
    return groups
