"""Runs kernels on a device, such as the checking simulator, and compares them with NumPy."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from treadle.errors import SimulationError
from treadle.frozen import frozen
from treadle.gemm.arguments import MATRICES, fields_of
from treadle.gemm.assertions import allowed_values
from treadle.gemm.index import Entry
from treadle.gemm.launch import Scratch, device_kernels, launch, workspace_bytes
from treadle.gemm.problem import SIZE_NAMES, Problem, ProblemType, first_failed
from treadle.ir.device import Device
from treadle.ir.dtypes import Array
from treadle.sim import Simulator
from treadle.targets import Target

#: Predicates may allow only sizes that would take the simulator too long, or too much memory.
_MOST_PRODUCTS, _MOST_ELEMENTS = 1 << 30, 1 << 24
#: Enough tiles to see a second box of any usual WorkGroupMapping.
_MOST_TILES = 17


@frozen
class Subject:
    kind: ProblemType
    entry: Entry
    mapping: int
    #: By the names of its kernels.
    llvm_ir: dict[str, str]


def validate(target: Target, subjects: list[Subject]) -> list[int | str]:
    """For each, the number of sizes on which it was right, or what went wrong."""
    loaded = (device_kernels(s.kind, s.entry, b"", s.llvm_ir.__getitem__) for s in subjects)
    with closing(Simulator(target, checks=True)) as device:
        device.load(list({each.name: each for kernels in loaded for each in kernels}.values()))
        return [verdict(device, subject) for subject in subjects]


def verdict(device: Device, subject: Subject) -> int | str:
    """As `validate` gives, on a device that has loaded the kernels."""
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
    imaginary = 1j if kind.is_complex else 0
    has_offsets = any(field.name == "offset_a" for field in fields_of(kind))
    # The size, alpha, beta, and the gap after each column.
    cases = [
        ((1, 1, 1, 1), 1, 0, 0),
        ((m, n, 1, step * parts), 1, 1, 0),
        ((m + 3, 2 * n - 1, 2, 3 * step * parts + 1), 2 - imaginary, 2 * imaginary - 3, 3),
        ((m - 1, 2, 1, 0), 1, imaginary or 2, 1),
        ((*boxes, 1, 3), -1, 0, 0),
    ]
    for size, alpha, beta, gap in cases:
        m, n, batch, k = (_nearest(*each, entry) for each in zip(SIZE_NAMES, size, strict=True))
        problem = replace(Problem.dense(kind, (m, n, batch, k), alpha, beta), c_is_d=not gap)
        fixed: dict[str, Any] = {
            p.quantity: p.value for p in entry.predicates if p.relation == "=="
        }
        is_sound = m * n * batch * k <= _MOST_PRODUCTS
        for matrix, (rows, columns) in kind.stored_shapes(problem.size).items():
            # C and D differ in their gaps, unless they are one.
            own_gap = gap * (1 + (matrix == "c" and "c_is_d" not in fixed))
            leading = fixed.setdefault(f"ld{matrix}", max(rows, 1) + own_gap)
            stride = fixed.setdefault(f"stride_{matrix}", leading * columns + own_gap)
            is_apart = matrix in "ab" or batch == 1 or stride >= leading * columns
            extent = (batch - 1) * stride + leading * columns
            is_sound &= leading >= rows and is_apart and extent <= _MOST_ELEMENTS
        problem = replace(problem, **fixed)
        if problem.steps("c") != problem.steps("d"):
            problem = replace(problem, c_is_d=False)
        if has_offsets and gap:
            problem = replace(problem, offsets=(1, 1 if problem.c_is_d else 2, 3, 5))
        if is_sound and not first_failed(entry.predicates, problem.simplified()):
            yield problem


def _nearest(name: str, size: int, entry: Entry) -> int:
    low, high, step = allowed_values(name, entry.predicates)
    return min(max(size + -size % step, low), high)


def _compare(device: Device, subject: Subject, problem: Problem) -> None:
    kind, random = subject.kind, np.random.default_rng(problem.size)
    arrays = {matrix: random_matrix(kind, problem, matrix, random) for matrix in "abd"}
    arrays["c"] = arrays["d"] if problem.c_is_d else random_matrix(kind, problem, "c", random)
    found = np.empty_like(arrays["d"])
    with Scratch(device) as memory:
        spans = {matrix: memory.upload(matrix, array) for matrix, array in arrays.items()}
        if problem.c_is_d:
            spans["c"] = spans["d"]
        if not problem.beta:
            # Any read of it is then out of bounds.
            spans["c"] = replace(spans["c"], size=0)
        size = workspace_bytes(kind, subject.entry, problem)
        spans["workspace"] = memory.allocate("workspace", size)
        launch(device, kind, subject.entry, problem, memory.as_arguments(kind, problem, spans))
        device.synchronize()
        device.download(found.ctypes.data, spans["d"].address, found.nbytes)
    if fault := mismatch(kind, problem, arrays, found):
        raise SimulationError(fault)


def random_matrix(
    kind: ProblemType, problem: Problem, matrix: str, random: np.random.Generator
) -> Array:
    """All of its memory, in small whole numbers, whose sums are exact in any order."""
    element = kind.element(matrix)
    count = problem.offsets[MATRICES.index(matrix)] + problem.extent(kind, matrix)
    parts = random.integers(-4, 5, count * element.parts)
    if element.is_complex:
        return parts.astype(element.part.numpy).view(element.numpy)
    return parts.astype(np.float32).astype(element.numpy)


def mismatch(
    kind: ProblemType, problem: Problem, arrays: dict[str, Array], found: Array
) -> str | None:
    """How D's memory, gaps and all, differs from what it should be after `arrays` went in."""
    wide = np.complex128 if kind.is_complex else np.float64
    a, b, c = (_view(kind, problem, each, arrays[each]).astype(wide) for each in "abc")
    a, b = (
        {"N": matrix, "T": matrix.swapaxes(1, 2), "C": matrix.swapaxes(1, 2).conj()}[how]
        for matrix, how in zip((a, b), kind.transposes, strict=True)
    )
    product = sum(a[..., n] @ b[..., n] for n in range(a.shape[-1]))
    exact = problem.alpha * product + problem.beta * c[..., 0]
    expected = arrays["d"].copy()
    if kind.element("d").is_float8:
        info = kind.element("d").limits
        exact = exact.clip(-float(info.max), float(info.max))
        if kind.mode == "StochasticRounding":
            # Either neighbour is right.
            own = _view(kind, problem, "d", found)[..., 0].astype(wide)
            step = np.ldexp(float(info.eps), np.frexp(exact)[1] - 1)
            exact = np.where(abs(own - exact) < step * (exact != 0), own, exact)
    _view(kind, problem, "d", expected)[..., 0] = exact.astype(expected.dtype)
    if not (wrong := np.flatnonzero(found != expected)).size:
        return None
    return (
        f"{wrong.size} elements of D differ from NumPy's. Element {wrong[0]} is "
        f"{found[wrong[0]]}, not {expected[wrong[0]]}."
    )


def _view(kind: ProblemType, problem: Problem, matrix: str, memory: Array) -> Array:
    """By batch, row and column as it is stored, and then the numbers in an element."""
    element, (rows, columns) = kind.element(matrix), kind.stored_shapes(problem.size)[matrix]
    (leading, stride), start = problem.steps(matrix), problem.offsets[MATRICES.index(matrix)]
    shape = problem.batch, rows, columns, element.size // memory.itemsize
    strides = [*(step * element.size for step in (stride, 1, leading)), memory.itemsize]
    return np.lib.stride_tricks.as_strided(memory[start * shape[-1] :], shape, strides)
