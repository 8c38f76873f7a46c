"""The library that needs no file: a few tilings for each product that rocBLAS has."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from treadle.gemm.arguments import can_split
from treadle.gemm.problem import TRANSPOSES, Convention, Predicate, ProblemType, Size
from treadle.gemm.solution import Solution, tiling_for
from treadle.targets import Target

_TYPES = "S", "D", "HHH", "HHS", "HSS", "BBS", "BSS", "I8II", "C", "Z"
#: The table's rows, for which the static model picks among the tilings.
SIZES: list[Size] = [
    (m, n, 1, k)
    for m, n, k in itertools.product(*[(16, 64, 256, 1024, 4096)] * 2, (64, 1024, 4096, 16384))
]
_PARTS = 16


def default_kinds(convention: Convention) -> list[ProblemType]:
    """rocBLAS 6 dropped packed bytes."""
    kinds = (
        ProblemType(types, transposes, has_tables).called_by(convention)
        for types in (*_TYPES, *["4xi8II"] * (convention == "rocblas5"))
        for transposes in TRANSPOSES
        for has_tables in (False, True)
    )
    return sorted({kind for kind in kinds if kind.is_complex or "C" not in kind.transposes})


def default_solutions(kind: ProblemType, target: Target) -> Iterator[Solution]:
    """Beside the fallback: for large products, for those with few columns, and for deep ones."""
    yield Solution(kind, tiling_for(kind, target, 8192, 8192, 1024))
    yield Solution(kind, tiling_for(kind, target, 64, 16, 1 << 16))
    # The nearest row is found without the batch, and a large batch fills the chip by itself.
    if can_split(kind) and not kind.has_tables:
        tiling = replace(tiling_for(kind, target, 64, 64, 1 << 16), mapping=1)
        yield Solution(kind, tiling, _PARTS, (Predicate("batch", "<", _PARTS),))
