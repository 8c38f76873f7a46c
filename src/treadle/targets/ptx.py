"""NVIDIA's instructions that the loop IR has no statement for. A kernel calls one by its name.

A name is "ptx.", a key of `INSTRUCTIONS`, and the constants that the instruction needs, each after
a dot. A *piece* has 16 bytes.
"""

from __future__ import annotations

from treadle.frozen import frozen
from treadle.targets.target import Target

__all__ = ["INSTRUCTIONS", "PREFIX", "Instruction", "has", "name_of", "parse"]

PREFIX = "ptx."


@frozen
class Instruction:
    #: The first compute capability to have it, as in "sm_80".
    since: int
    #: With `{}` for each constant, and `$0` for the first register. See `codegen.llvm.ptx`.
    text: str


INSTRUCTIONS = {
    # (global): asks for a line to be brought into the second-level cache.
    "prefetch": Instruction(20, "prefetch.global.L2 [$0];"),
    # (shared, global, bytes): starts to copy one piece. With 0 bytes and not 16, it writes zeros.
    "copy": Instruction(80, "cp.async.cg.shared.global [$0], [$1], 16, $2;"),
    # Closes a group of this thread's copies.
    "commit_copies": Instruction(80, "cp.async.commit_group;"),
    # Waits until at most so many of the latest groups are under way.
    "await_copies": Instruction(80, "cp.async.wait_group {};"),
    # (shared): each lane points at a row of one of four 8 by 8 matrices, and gets two neighbours
    # of each matrix, along its rows or along its columns.
    "load_rows": Instruction(75, "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {{$0,$1,$2,$3}}, [$4];"),
    "load_columns": Instruction(
        75, "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {{$0,$1,$2,$3}}, [$4];"
    ),
    # Lets the next kernel be launched, once the one before this has ended and its stores are seen.
    "await_inputs": Instruction(90, "griddepcontrol.wait; griddepcontrol.launch_dependents;"),
}


def name_of(key: str, *constants: object) -> str:
    return PREFIX + ".".join(map(str, (key, *constants)))


def parse(name: str) -> tuple[str, list[str]]:
    """The key and the constants."""
    key, *constants = name.removeprefix(PREFIX).split(".")
    return key, constants


def has(target: Target, key: str) -> bool:
    row, chip = INSTRUCTIONS.get(key), target.cpu
    if row is None or not chip.startswith("sm_"):
        return False
    return int(chip[3:]) >= row.since
