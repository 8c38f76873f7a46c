"""Finds each size's winner, by a static model of the time that a solution takes."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.gemm.index import Entry, Row
from treadle.gemm.plan import Plan
from treadle.gemm.problem import Problem, Size, first_failed
from treadle.ir.dtypes import DType

#: What one compute unit does in a cycle. They are round numbers, and were not fitted to any chip.
_MULTIPLY_ADDS, _GLOBAL_BYTES, _SHARED_BYTES = 64, 32, 128
#: The threads that keep a compute unit busy.
_FULL_THREADS = 256
#: The share of arithmetic or of reading shared memory that the other does not hide.
_EXPOSED = 0.25
_STEP_CYCLES, _LAUNCH_CYCLES = 64, 5000


def table_rows(plan: Plan, entries: Sequence[Entry]) -> tuple[Row, ...]:
    """What files say comes before what the model says, and then the faster before the slower."""
    positions = {entry.name: n for n, entry in enumerate(entries)}
    given = [
        Row(size, positions[name], speed, "file", only) for size, name, speed, only in plan.winners
    ]
    candidates = [entry for entry in entries if entry.name in plan.asked]
    estimated = []
    for size in sorted(set(plan.sizes)):
        problem = Problem.dense(plan.kind, size, beta=1)
        usable = (each for each in candidates if not first_failed(each.predicates, problem))
        # On a tie a custom kernel wins, since somebody found it worth writing.
        times = [(_cycles(plan, each, size), not each.custom, each.name) for each in usable]
        if times:
            cycles, _, name = min(times)
            speed = round(operations(size) / cycles, 1)
            estimated.append(Row(size, positions[name], speed, "model"))
    return (*fastest_first(given), *fastest_first(estimated))


def fastest_first(rows: Sequence[Row]) -> list[Row]:
    return sorted(
        set(rows), key=lambda row: (-row.speed, row.size, row.solution, row.is_exact_only)
    )


def operations(size: Size) -> int:
    m, n, batch, k = size
    return 2 * m * n * batch * k


def _cycles(plan: Plan, entry: Entry, size: Size) -> float:
    assert plan.target.gpu
    (m, n, batch, k), (high, wide, depth) = size, entry.tile
    units, dtype, parts = plan.target.gpu.compute_units, plan.kind.dtype, entry.global_split
    if entry.custom:
        shape = plan.customs[entry.name].shape
        has_matrix, repeats, overlaps = bool(shape.instruction), shape.repeats, True
    else:
        tiling = plan.solutions[entry.name].tiling
        has_matrix, repeats, overlaps = bool(tiling.matrix), tiling.repeats, tiling.prefetch > 0
    rate = _MULTIPLY_ADDS * min(entry.threads / _FULL_THREADS, 1)
    rate *= (2 if dtype in (DType.f32, DType.f64) else 8) if has_matrix else 1
    products = high * wide * depth * plan.kind.element("a").parts * plan.kind.scalar.parts
    # A wave shares what it reads of shared memory among 16 rows or more. A thread shares nothing.
    reads = products * (1 / repeats[0] + 1 / repeats[1]) / (16 if has_matrix else 1)
    lesser, greater = sorted((products / rate, reads * dtype.size / _SHARED_BYTES))
    computing = greater + lesser * _EXPOSED
    loading = (high + wide) * depth * plan.kind.element("a").size / _GLOBAL_BYTES
    step = _STEP_CYCLES + (max(computing, loading) if overlaps else computing + loading)
    storing = high * wide * plan.kind.element("d").size / _GLOBAL_BYTES
    rounds = -(-(-(-m // high) * -(-n // wide) * batch * parts) // units)
    cycles = _LAUNCH_CYCLES + rounds * (-(-k // (depth * parts)) * step + storing)
    return cycles + (_LAUNCH_CYCLES + rounds * storing) * (parts > 1)
