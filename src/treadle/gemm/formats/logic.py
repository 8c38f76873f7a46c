"""Reads Tensile's library-logic files, which are positional lists, or maps with decision trees."""

from __future__ import annotations

import math

from treadle.gemm.defaults import SIZES
from treadle.gemm.formats import parameters
from treadle.gemm.formats.document import Node, nearest
from treadle.gemm.formats.problem_types import read_problem_type
from treadle.gemm.formats.sizes import read_size
from treadle.gemm.formats.source import Candidate, Request, Source
from treadle.gemm.problem import Size

_ARCHITECTURE, _PROBLEM_TYPE, _SOLUTIONS, _TABLE, _METRIC, _DISTANCE = 2, 4, 5, 7, 10, 12
#: Tensile adds many keys of its own, which differ by version. So only these can be seen to be
#: misspelt: every solution has them.
_ALWAYS_GIVEN = (
    *("DepthU", "ThreadTile", "WorkGroup", "WorkGroupMapping", "GlobalSplitU", "VectorWidth"),
    *("GlobalReadVectorWidth", "PrefetchGlobalRead", "MatrixInstruction", "StaggerUStride"),
)


def read_logic(root: Node, source: Source) -> None:
    items = root.items("library logic")
    if len(items) <= _TABLE:
        raise root.error(
            f"library logic is a list of at least {_TABLE + 1} items, but this has {len(items)}. "
            "Check that the file is whole."
        )
    source.is_logic, architecture = True, items[_ARCHITECTURE]
    if isinstance(architecture.value, dict):
        source.unused |= {str(name) for name in architecture.value if name != "Architecture"}
        architecture = architecture.get("Architecture")
    source.architectures.append(architecture)
    kind = read_problem_type(items[_PROBLEM_TYPE], source, is_derived=True)
    has_batch = items[_PROBLEM_TYPE].flag("Batched")
    candidates = _read_solutions(items[_SOLUTIONS], has_batch, source)
    source.is_experimental = len(items) > _METRIC and "Experimental" in str(items[_METRIC].value)
    rows = items[_TABLE].items("the table")
    winners = [_read_row(row, len(candidates), has_batch) for row in rows]
    distance = items[_DISTANCE].value if len(items) > _DISTANCE else None
    if distance not in (None, "Euclidean", "Equality"):
        source.warnings.append(
            f"{items[_DISTANCE].place}: the distance {items[_DISTANCE].describe()} "
            "is taken as Euclidean."
        )
    source.requests.append(Request(kind, candidates, [], winners, distance == "Equality"))


def read_decision_trees(root: Node, source: Source) -> None:
    """Only for their solutions."""
    source.is_logic = source.is_experimental = True
    source.architectures.append(root.get("ArchitectureName"))
    kind = read_problem_type(root.get("ProblemType"), source, is_derived=True)
    has_batch = root.get("ProblemType").flag("Batched")
    candidates = _read_solutions(root.get("Solutions"), has_batch, source)
    source.warnings.append(
        f"{root.get('LibraryType').place}: decision trees are not followed. "
        "The static model chooses among their solutions."
    )
    source.requests.append(Request(kind, candidates, SIZES))


def _read_solutions(solutions: Node, has_batch: bool, source: Source) -> list[Candidate]:
    candidates = []
    for position, node in enumerate(solutions.items("the solutions")):
        values = parameters.read_used(_read_fields(node, source), has_batch)
        candidates.append(Candidate(values, f"{node.place} solution {position}"))
    return candidates


def _read_fields(node: Node, source: Source) -> dict[str, Node]:
    fields = node.fields("a solution")
    if absent := [name for name in _ALWAYS_GIVEN if name not in fields]:
        for name, value in fields.items():
            is_derived = name in parameters.NAMES or str(name).startswith(("_", "ThreadTile"))
            if not is_derived and (meant := nearest(name, absent, 0.83)):
                raise value.unknown("parameter", name, [meant])
    source.unused |= set(map(str, fields)) - {*parameters.USED, "SolutionIndex"}
    return fields


def _read_row(row: Node, solutions: int, has_batch: bool) -> tuple[Size, int, float]:
    """A row names a solution by its place in the list. `SolutionIndex` is no key: it repeats."""
    parts = row.items("a row")
    if len(parts) != 2 or len(winner := parts[1].items("a row's winner")) != 2:
        raise row.mistyped("a row", "[size, [solution index, speed]]")
    number, speed = winner[0].integer("a solution index", 0, 1 << 31), winner[1].value
    if number >= solutions:
        raise winner[0].error(
            f"no solution has the index {number}: the list has {solutions}, counted from 0. "
            "Add it, or remove this row."
        )
    if not isinstance(speed, int | float):
        raise winner[1].mistyped("a speed", "a number")
    # A time of 0 left an infinite speed, which says nothing.
    return read_size(parts[0], has_batch), number, float(speed) if math.isfinite(speed) else 0.0
