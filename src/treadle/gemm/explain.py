"""What `treadle gemm select` says."""

from __future__ import annotations

from pathlib import Path

from treadle.errors import InputError
from treadle.gemm.elements import find_types
from treadle.gemm.index import read_index
from treadle.gemm.problem import Problem, Size
from treadle.gemm.selection import find_architecture, select


def explain(
    folder: Path,
    size: Size,
    scalars: tuple[float, float],
    arch: str | None,
    types: str | None,
    transposes: str | None,
) -> list[str]:
    """For each table that the last three leave, the choice for matrices without gaps."""
    index = read_index(folder)
    arch = arch and find_architecture(index, arch)
    types = types and (find_types(types) or types)
    tables = [table for table in index.tables if arch in (None, table.architecture)]
    lines = []
    for table in tables:
        kind = table.kind
        if (
            types in (None, kind.types)
            and (transposes or kind.transposes).upper() == kind.transposes
        ):
            problem = Problem.dense(kind, size, *scalars)
            lines += ["", f"{kind.name} for {table.architecture}"]
            lines += [f"  {line}" for line in select(table, problem).explain(problem.simplified())]
    if not lines:
        offered = dict.fromkeys(f"{table.kind.types} {table.kind.transposes}" for table in tables)
        raise InputError(
            f"the library has no {' '.join(filter(None, (types, transposes)))} product. "
            f"Choose from {', '.join(offered)}."
        )
    return lines[1:]
