"""Runs generated kernels in the checking simulator, and compares them with NumPy."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from treadle.errors import SimulationError
from treadle.gemm.index import Entry
from treadle.gemm.launch import Scratch, device_kernels, launch, workspace_bytes
from treadle.gemm.problem import SIZE_NAMES, Problem, ProblemType, first_failed
from treadle.gemm.solution import allowed_values
from treadle.ir.device import Device
from treadle.ir.dtypes import Array
from treadle.sim import Simulator
from treadle.targets import Target

#: Predicates may allow only sizes that would take the simulator too long, or too much memory.
_MOST_PRODUCTS, _MOST_ELEMENTS = 1 << 30, 1 << 24
#: Enough tiles to see a second box of any usual WorkGroupMapping.
_MOST_TILES = 17


@dataclass(frozen=True)
class Subject:
    kind: ProblemType
    entry: Entry
    mapping: int
    part_sums: str | None
    #: By the names of its kernels.
    llvm_ir: dict[str, str]


def validate(target: Target, subjects: list[Subject]) -> list[int | str]:
    """For each, the number of sizes on which it was right, or what went wrong."""
    loaded = (device_kernels(s.entry, s.part_sums, b"", s.llvm_ir.__getitem__) for s in subjects)
    with closing(Simulator(target, checks=True)) as device:
        device.load([kernel for kernels in loaded for kernel in kernels])
        return [_verdict(device, subject) for subject in subjects]


def _verdict(device: Device, subject: Subject) -> int | str:
    problems = list(dict.fromkeys(_edge_cases(subject)))
    for problem in problems:
        try:
            _compare(device, subject, problem)
        except SimulationError as error:
            return f"at the size {list(problem.size)}: {error}"
    return len(problems)


def _edge_cases(subject: Subject) -> Iterator[Problem]:
    """Each is moved to the nearest problem that the predicates allow."""
    kind, entry = subject.kind, subject.entry
    (m, n, step), parts = entry.tile, entry.global_split
    tiles = min(abs(subject.mapping), _MOST_TILES)
    boxes = (m + 1, n * tiles + 1) if subject.mapping > 0 else (m * tiles + 1, n + 1)
    # The size, alpha, beta, and the gap after each column.
    cases = [
        ((1, 1, 1, 1), 1, 0, 0),
        ((m, n, 1, step * parts), 1, 1, 0),
        ((m + 3, 2 * n - 1, 2, 3 * step * parts + 1), 2, -3, 3),
        ((m - 1, 2, 1, 0), 1, 2, 1),
        ((*boxes, 1, 3), -1, 0, 0),
    ]
    for size, alpha, beta, gap in cases:
        m, n, batch, k = (_nearest(*each, entry) for each in zip(SIZE_NAMES, size, strict=True))
        problem = replace(Problem.dense(kind, (m, n, batch, k), alpha, beta), c_is_d=not gap)
        fixed = {each.quantity: each.value for each in entry.predicates if each.relation == "=="}
        is_sound = m * n * batch * k <= _MOST_PRODUCTS
        for matrix, (rows, columns) in kind.stored_shapes(problem.size).items():
            # C and D differ in their gaps, unless they are one.
            own_gap = gap * (1 + (matrix == "c" and "c_is_d" not in fixed))
            leading = fixed.setdefault(f"ld{matrix}", max(rows, 1) + own_gap)
            stride = fixed.setdefault(f"stride_{matrix}", leading * columns + own_gap)
            is_apart = matrix in "ab" or batch == 1 or stride >= leading * columns
            extent = (batch - 1) * stride + leading * columns
            is_sound &= leading >= rows and is_apart and extent <= _MOST_ELEMENTS
        problem = replace(problem, **fixed)  # type: ignore[arg-type]
        if problem.steps("c") != problem.steps("d"):
            problem = replace(problem, c_is_d=False)
        if is_sound and not first_failed(entry.predicates, problem.simplified()):
            yield problem


def _nearest(name: str, size: int, entry: Entry) -> int:
    low, high, step = allowed_values(name, entry.predicates)
    return min(max(size + -size % step, low), high)


def _compare(device: Device, subject: Subject, problem: Problem) -> None:
    kind, random = subject.kind, np.random.default_rng(problem.size)

    def numbers(matrix: str) -> Array:
        """Small whole numbers, whose sums are exact in any order."""
        dtype = kind.dtype if matrix in "ab" else kind.result_dtype
        return random.integers(-4, 5, problem.extent(kind, matrix)).astype(dtype.numpy)

    def view(matrix: str, memory: Array) -> Array:
        rows, columns = kind.stored_shapes(problem.size)[matrix]
        leading, stride = problem.steps(matrix)
        strides = [step * memory.itemsize for step in (stride, 1, leading)]
        return np.ndarray((problem.batch, rows, columns), memory.dtype, memory, 0, strides)

    arrays = {matrix: numbers(matrix) for matrix in "abd"}
    arrays["c"] = arrays["d"] if problem.c_is_d else numbers("c")
    a, b, c = (view(matrix, arrays[matrix]).astype(np.float64) for matrix in "abc")
    product = (a.mT if kind.trans_a else a) @ (b.mT if kind.trans_b else b)
    # The gaps in D must stay as they were.
    expected, found = arrays["d"].copy(), np.empty_like(arrays["d"])
    view("d", expected)[...] = (problem.alpha * product + problem.beta * c).astype(expected.dtype)
    with Scratch(device) as memory:
        spans = {matrix: memory.upload(matrix, array) for matrix, array in arrays.items()}
        if problem.c_is_d:
            spans["c"] = spans["d"]
        if not problem.beta:
            # Any read of it is then out of bounds.
            spans["c"] = replace(spans["c"], size=0)
        size = workspace_bytes(kind, subject.entry, problem)
        spans["workspace"] = memory.allocate("workspace", size)
        launch(device, kind, subject.entry, subject.part_sums, problem, spans)
        device.download(found.ctypes.data, spans["d"].address, found.nbytes)
    if (wrong := np.flatnonzero(found != expected)).size:
        raise SimulationError(
            f"{wrong.size} elements of D differ from NumPy's. Element {wrong[0]} is "
            f"{found[wrong[0]]}, not {expected[wrong[0]]}."
        )
