"""Numbers the iterations of a function's loops."""

from __future__ import annotations

import re

from treadle.sim.llvm.text import Function, Instruction

_TARGET = re.compile(r"label %([\w.$-]+)")
#: Large and odd, so that the iterations of nested loops get different numbers.
_MIXER = 0x2545F4914F6CDD1D


def successors(block: list[Instruction]) -> list[str]:
    return _TARGET.findall(block[-1].rest)


def number_iterations(function: Function) -> dict[str, str]:
    """Adds counters. Gives, for each block, an i64 that tells its executions apart.

    Control flow is structured, so a loop is the text from a label to the last branch back to it.
    """
    positions = {label: position for position, label in enumerate(function.blocks)}
    predecessors: dict[str, list[str]] = {label: [] for label in positions}
    for label, block in function.blocks.items():
        for target in successors(block):
            predecessors[target].append(label)

    iterations, loops = {}, [(len(positions), "0")]
    for label, block in function.blocks.items():
        here = positions[label]
        while loops[-1][0] < here:
            loops.pop()
        end = max([positions[each] for each in predecessors[label]], default=-1)
        if end >= here:
            count, following, outer, iteration = (f"%{label}.sim{part}" for part in range(4))
            edges = [
                f"[{following if positions[each] >= here else 0}, %{each}]"
                for each in predecessors[label]
            ]
            phis = sum(instruction.opcode == "phi" for instruction in block)
            block[phis:phis] = [
                Instruction(count, "phi", f"i64 {', '.join(edges)}"),
                Instruction(following, "add", f"i64 {count}, 1"),
                Instruction(outer, "mul", f"i64 {loops[-1][1]}, {_MIXER}"),
                Instruction(iteration, "add", f"i64 {outer}, {following}"),
            ]
            loops.append((end, iteration))
        iterations[label] = loops[-1][1]
    return iterations
