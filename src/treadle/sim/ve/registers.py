"""Gives each vector and mask of a function a place in its frame, and shares places where it can."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict

from treadle.sim.llvm.text import Function, Instruction, split

_LOCAL = re.compile(r"%[\w.]+")


def is_register(instruction: Instruction) -> bool:
    """Whether its result is a vector or a mask."""
    return instruction.opcode in ("call", "phi") and instruction.rest.startswith("<")


def edges_of(phi: Instruction) -> list[list[str]]:
    """Each value, with the label that it comes from."""
    return [split(edge[1:-1]) for edge in split(phi.rest[phi.rest.index("[") :])]


def assign_places(function: Function) -> dict[str, int]:
    """An instruction may put its result where an operand is, since all work lane by lane."""
    last_use: dict[str, dict[str, int]] = defaultdict(dict)
    for label, block in function.blocks.items():
        for position, instruction in enumerate(block):
            for name in _LOCAL.findall(instruction.rest):
                last_use[name]["" if instruction.opcode == "phi" else label] = position

    places: dict[str, int] = {}
    fresh = itertools.count()
    free: list[int] = []
    for label, block in function.blocks.items():
        #: The phi whose value in the next pass of this block a value is.
        successors: dict[str, str] = {}
        ending: dict[int, list[int]] = defaultdict(list)
        for position, instruction in enumerate(block):
            free += ending.pop(position, [])
            if not is_register(instruction):
                continue
            name = instruction.result
            phi = successors.get(name, "")
            if instruction.opcode == "phi":
                places[name] = next(fresh)
                successors |= {x: name for x, edge in edges_of(instruction) if edge[1:] == label}
            elif set(last_use[phi]) == {label} and last_use[phi][label] <= position:
                places[name] = places[phi]  # so that a loop does not copy its sums
            elif set(last_use[name]) == {label}:
                places[name] = free.pop() if free else next(fresh)
                ending[last_use[name][label]].append(places[name])
            else:
                places[name] = next(fresh)
    return places
