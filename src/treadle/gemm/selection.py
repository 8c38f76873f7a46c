"""Chooses a solution as Tensile does: predicates, then an exact size, then the nearest.

`c/launch.c` does the same.
"""

from __future__ import annotations

import math

from treadle.errors import TargetError
from treadle.frozen import frozen
from treadle.gemm.index import Entry, Index, Row, Table
from treadle.gemm.problem import Problem, first_failed

_RANKED_BY = {
    "file": "a library-logic file chose it",
    "model": "the static model ranked it first; nothing was timed",
    "device": "it was the fastest on a device",
}


@frozen
class Choice:
    entry: Entry
    #: None for the fallback.
    row: Row | None
    #: Why each solution of a row was not usable, by its name.
    excluded: dict[str, str]

    def explain(self, problem: Problem) -> list[str]:
        lines = [f"Solution: {self.entry.name}", f"In:       {self.entry.code_object}"]
        if self.entry.kernel != self.entry.name:
            lines.append(f"Kernel:   {self.entry.kernel}, which has the same code")
        if self.row is None:
            lines.append("Why:      no row of the table is usable, so this is the general fallback")
        else:
            how = f"the nearest size, at {math.sqrt(_distance(self.row, problem)):.1f}, is"
            how = "the table has this exact size," if self.row.size == problem.size else how
            lines.append(f"Why:      {how} {list(self.row.size)}")
            lines.append(f"          For that size, {_RANKED_BY[self.row.ranked_by]}.")
        return lines + [f"Excluded: {name} {why}" for name, why in self.excluded.items()]


def select(table: Table, problem: Problem, *, is_simulated: bool = False) -> Choice:
    problem, excluded = problem.simplified(), {}
    for entry in (table.solutions[n] for n in sorted({row.solution for row in table.rows})):
        if failed := first_failed(entry.predicates, problem):
            excluded[entry.name] = f"needs {failed}"
        elif entry.custom and is_simulated:
            excluded[entry.name] = "is assembly, which the simulator cannot run"
    usable = [row for row in table.rows if table.solutions[row.solution].name not in excluded]
    row = next((row for row in usable if row.size == problem.size), None) or min(
        (row for row in usable if not row.is_exact_only),
        key=lambda row: _distance(row, problem),
        default=None,
    )
    return Choice(table.solutions[row.solution if row else 0], row, excluded)


def _distance(row: Row, problem: Problem) -> int:
    """Squared, and without the batch."""
    m, n, _, k = row.size
    return (m - problem.m) ** 2 + (n - problem.n) ** 2 + (k - problem.k) ** 2


def find_architecture(index: Index, wanted: str) -> str:
    """Of the target ids that do not contradict `wanted`, the one that is most like it."""
    chip, *settings = str(wanted).lower().split(":")
    opposed = {each[:-1] + ("-" if each.endswith("+") else "+") for each in settings}
    scores = {}
    for name in index.architectures:
        own_chip, *own = name.split(":")
        if own_chip == chip and opposed.isdisjoint(own):
            scores[name] = sum(1 if each in settings else -4 for each in own)
    if not scores:
        raise TargetError(
            f"the library is for {', '.join(index.architectures)}, and not for {wanted}. "
            "Choose one of those, or build it with another `--arch`."
        )
    return max(scores, key=scores.__getitem__)
