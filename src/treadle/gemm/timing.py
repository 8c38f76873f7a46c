"""What a build does on a GPU: it finds each size's winner by timing, and checks custom kernels."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from treadle.errors import InputError, ModelError, TargetError
from treadle.gemm.elements import Element
from treadle.gemm.index import Entry, Row, Table
from treadle.gemm.launch import Scratch, device_kernels, launch, workspace_bytes
from treadle.gemm.problem import Problem, Size, first_failed
from treadle.gemm.ranking import fastest_first, operations
from treadle.gemm.validation import Subject, verdict
from treadle.ir.device import Device, Span
from treadle.runtime.drivers import Hip
from treadle.runtime.timing import sample, seconds_of

#: Each solution gets the best of this many runs, after one that warms it up.
_RUNS = 3
_PATTERN_ELEMENTS = 1 << 20


def time_table(table: Table, sizes: Iterable[Size], folder: Path, warnings: list[str]) -> Table:
    """A size that cannot be timed keeps its row. The folder has the code objects."""
    try:
        device = Hip(table.architecture)
    except TargetError:
        warnings.append("nothing was timed, as no AMD GPU can be used.")
        return table
    with closing(device):
        if not _load(device, table, folder):
            warnings.append(f"nothing was timed for {table.architecture}: the GPU is another chip.")
            return table
        earlier, timed = {row.size: row for row in table.rows[::-1]}, {}
        for size in sorted({*sizes, *earlier}):
            try:
                speed, position = _fastest(device, table, size)
            except InputError as error:
                warnings.append(f"the size {list(size)} was not timed: {error}")
                continue
            is_exact_only = size in earlier and earlier[size].is_exact_only
            timed[size] = Row(size, position, speed, "device", is_exact_only)
    kept = [row for row in table.rows if row.size not in timed]
    return replace(table, rows=(*fastest_first(list(timed.values())), *kept))


def validate_customs(table: Table, folder: Path) -> dict[str, int]:
    """The sizes on which each was right. There are none unless this machine has the chip."""
    customs = [(entry, entry.custom.mapping or 1) for entry in table.solutions if entry.custom]
    if not customs:
        return {}
    try:
        device = Hip(table.architecture)
    except TargetError:
        return {}
    counts = {}
    with closing(device):
        for entry, mapping in customs if _load(device, table, folder) else ():
            if isinstance(found := verdict(device, Subject(table.kind, entry, mapping, {})), str):
                raise ModelError(
                    f"the custom kernel {entry.name} for {table.architecture} is wrong {found}",
                    "Correct it, or give `--no-custom-kernels`. The library was not changed.",
                )
            counts[entry.name] = found
    return counts


def _load(device: Device, table: Table, folder: Path) -> bool:
    names = {entry.code_object for entry in table.solutions}
    codes = {name: (folder / name).read_bytes() for name in names}
    try:
        for entry in table.solutions:
            device.load(device_kernels(table.kind, entry, codes[entry.code_object]))
    except TargetError:
        return False
    return True


def _fastest(device: Device, table: Table, size: Size) -> tuple[float, int]:
    kind, problem = table.kind, Problem.dense(table.kind, size, beta=1)
    simple = problem.simplified()
    usable = {n: e for n, e in enumerate(table.solutions) if not first_failed(e.predicates, simple)}
    with Scratch(device) as memory:
        spans = {
            name: _random(device, memory, name, kind.element(name), problem.extent(kind, name))
            for name in "abd"
        }
        most = max(workspace_bytes(kind, entry, problem) for entry in usable.values())
        spans |= {"c": spans["d"], "workspace": memory.allocate("workspace", most)}
        spans = memory.as_arguments(kind, problem, spans)

        def seconds(entry: Entry) -> float:
            def run() -> None:
                launch(device, kind, entry, problem, spans)
                device.synchronize()

            run()
            return min(sample(lambda: seconds_of(run), _RUNS))

        best, position = min((seconds(entry), n) for n, entry in usable.items())
    return round(operations(size) / best / 1e9, 1), position


def _random(device: Device, memory: Scratch, name: str, element: Element, count: int) -> Span:
    """Zeros would flatter a chip whose clock depends on its power."""
    span = memory.allocate(name, count * element.size)
    numbers = np.random.default_rng(0).uniform(-4, 4, min(span.size + 1, _PATTERN_ELEMENTS))
    pattern = numbers.astype(element.numpy)
    for start in range(0, span.size, pattern.nbytes):
        size = min(pattern.nbytes, span.size - start)
        device.upload(span.address + start, pattern.ctypes.data, size)
    return span
