"""NVIDIA's instructions that the loop IR has no statement for. A kernel calls one by its name.

A name is "ptx.", a key of `INSTRUCTIONS`, and the constants that the instruction needs, each after
a dot. A *tile* is rows of 128 bytes in shared memory, from a multiple of 1,024 bytes on, in which
piece `p` of row `r` lies in place `p ^ r % 8`. A piece has 16 bytes.
"""

from __future__ import annotations

from dataclasses import dataclass

from treadle.targets.target import Target

__all__ = ["INSTRUCTIONS", "PREFIX", "Instruction", "has", "name_of", "parse"]

PREFIX = "ptx."


@dataclass(frozen=True)
class Instruction:
    #: The first compute capability to have it, as in "sm_80".
    since: int
    #: With `{}` for each constant, and `$0` for the first register. See `codegen.llvm.ptx`.
    text: str = ""
    #: The one chip that has it, if later ones do not.
    only: str = ""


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
    # (flag): readies a word of shared memory for `copy_bulk`.
    "new_flag": Instruction(90, "mbarrier.init.shared::cta.b64 [$0], 1;"),
    # (shared, global, bytes, flag): the copy engine moves the bytes, and then flips the flag.
    "copy_bulk": Instruction(
        90,
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$3], $2; "
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1], $2, [$3];",
        only="sm_90a",
    ),
    # (flag, parity): waits for an odd-numbered flip if the parity is 0, and else for an even one.
    "await_flag": Instruction(
        90,
        "{{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1; "
        "@!done bra again; }}",
    ),
    # Shows what this thread has put in shared memory to the copy engine and to `multiply`.
    "publish": Instruction(90, "fence.proxy.async.shared::cta;", only="sm_90a"),
    # (sums, left, right), with the dtype and whether each tile runs along its lines: four waves
    # start to add a product of 64 rows and depth 64 to their sums.
    "multiply": Instruction(90, only="sm_90a"),
    # (sums): waits until at most so many of the latest products are under way.
    "await_products": Instruction(90, "wgmma.wait_group.sync.aligned {};", only="sm_90a"),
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
    return chip == row.only if row.only else int(chip[3:].rstrip("af")) >= row.since
