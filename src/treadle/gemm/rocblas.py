"""The MessagePack files from which rocBLAS learns a library's kernels.

It reads `TensileLibrary_lazy_CHIP.dat` at its first product. That leads from a problem's type to
the file of one table, which is read when it is needed, as is the code object of the same name.
The keys are those that Tensile's host library reads, in its `Serialization` headers.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import msgpack

from treadle.gemm.index import Entry, Row, Table
from treadle.gemm.problem import SIZE_NAMES, Convention, Predicate, ProblemType

_Node: TypeAlias = dict[str, Any]

_TRUE = {"type": "TruePred"}
_RELATIONS = {"==": "SizeEqual", ">": "SizeGreaterThan", "<": "SizeLessThan", "%": "SizeMultiple"}
_SIZES = "FreeSizeA", "FreeSizeB", "BatchSize", "BoundSize"
#: A predicate that only the convention's own releases know. Others, which would pass the wrong
#: arguments, then refuse the library.
_KNOWN_ONLY_TO = {
    "rocblas": {"type": "AIGreaterThanEqual", "value": 0.0},
    "rocblas5": {"type": "WorkspaceCheck", "index": 0, "value": 0},
}


def stem_of(kind: ProblemType, chip: str) -> str:
    """`rocblas_initialize` loads the files whose names are like this."""
    return f"TensileLibrary_{kind.name}_{chip}"


def index_of(chip: str) -> str:
    return f"TensileLibrary_lazy_{chip}.dat"


def write(tables: Sequence[Table]) -> dict[str, bytes]:
    """The contents of each file, by its name."""
    files, by_chip = {}, dict[str, list[Table]]()
    for table in tables:
        by_chip.setdefault(table.architecture.partition(":")[0], []).append(table)
    for chip, own in by_chip.items():
        files[index_of(chip)] = _master([table.kind for table in own], chip)
        first = 0
        for table in own:
            files[f"{stem_of(table.kind, chip)}.dat"] = _table(table, first)
            first += len(table.solutions)
    return {name: msgpack.packb(contents) for name, contents in files.items()}


def _master(kinds: list[ProblemType], chip: str) -> _Node:
    """Tensile has no name for many chips, so only the file's own name says which it is for."""
    rows: dict[str, list[tuple[_Node, _Node]]] = {}
    # A mode's own table comes before the plain one.
    for kind in sorted(kinds, key=lambda kind: not kind.mode):
        table = {"type": "Placeholder", "value": stem_of(kind, chip)}
        rows.setdefault(_operation(kind), []).append((_all(list(_of_kind(kind))), table))
    by_operation = {
        "type": "ProblemMap",
        "property": {"type": "OperationIdentifier"},
        "map": {operation: _first_of(each) for operation, each in rows.items()},
    }
    always = {"type": "Or", "value": [_TRUE, _KNOWN_ONLY_TO[kinds[0].convention]]}
    return {"solutions": [], "library": _first_of([(always, by_operation)])}


def _table(table: Table, first: int) -> _Node:
    """It chooses as `selection.select` does. Solutions are numbered through a chip's tables."""
    batches = Counter((m, n, k) for m, n, _, k in (row.size for row in table.rows))
    exact = [r for r in table.rows if r.is_exact_only or batches[(*r.size[:2], r.size[3])] > 1]
    near = [row for row in table.rows if not row.is_exact_only]
    choices = [
        *[_matching(exact, first, "Equality", (0, 1, 2, 3))] * bool(exact),
        *[_matching(near, first, "Euclidean", (0, 1, 3))] * bool(near),
        {"type": "Single", "index": first},
    ]
    return {
        "solutions": [_solution(table.kind, e, n) for n, e in enumerate(table.solutions, first)],
        "library": _first_of([(_TRUE, each) for each in choices]),
    }


def _matching(rows: list[Row], first: int, distance: str, axes: tuple[int, ...]) -> _Node:
    return {
        "type": "Matching",
        "properties": [{"type": _SIZES[axis], "index": 0} for axis in axes],
        "distance": distance,
        "table": [
            {
                "key": [row.size[axis] for axis in axes],
                "value": {"type": "Single", "index": first + row.solution},
                "speed": float(row.speed),
            }
            for row in rows
        ],
    }


def _first_of(rows: list[tuple[_Node, _Node]]) -> _Node:
    return {"type": "Problem", "rows": [{"predicate": p, "library": each} for p, each in rows]}


def _all(predicates: list[_Node]) -> _Node:
    return {"type": "And", "value": predicates}


def _operation(kind: ProblemType) -> str:
    return f"Contraction_l_{kind.operands}_Cijk_Dijk"


def _is_widening(kind: ProblemType) -> bool:
    """What rocBLAS means by HighPrecisionAccumulate. It counts packed bytes one by one."""
    return kind.scalar.size > kind.element("a").part.size and not kind.is_complex


def _of_kind(kind: ProblemType) -> Iterator[_Node]:
    yield {"type": "TypesEqual", "value": [kind.element(each).name for each in "abcd"]}
    yield {"type": "StridedBatched", "value": not kind.has_tables}
    if kind.types in ("HHH", "HHS"):
        yield {"type": "HighPrecisionAccumulate", "value": _is_widening(kind)}
    if kind.element("d").is_float8:
        yield {"type": "StochasticRounding", "value": kind.mode == "StochasticRounding"}
    if kind.mode == "Fp16AltImpl":
        yield {"type": "Fp16AltImpl"}
    if kind.mode == "XFloat32":
        yield {"type": "F32XdlMathOp", "value": "XFloat32"}


def _solution(kind: ProblemType, entry: Entry, index: int) -> _Node:
    predicates = [*_of_kind(kind), {"type": "OperationIdentifierEqual", "value": _operation(kind)}]
    # rocBLAS 5's gemm_ext2 may have gaps inside a column.
    predicates += [{"type": f"Stride{each}Equal", "index": 0, "value": 1} for each in "ABCD"]
    predicates += [node for each in entry.predicates for node in _predicate(kind, each)]
    if entry.flushes:
        predicates.append({"type": "Not", "value": {"type": "Fp16AltImpl"}})
    workspace = entry.global_split * kind.sum_bytes if entry.global_split > 1 else 0
    return {
        "name": entry.kernel,
        "index": index,
        "hardwarePredicate": _TRUE,
        **_with_workspace(predicates, workspace, kind.convention),
        "debugKernel": False,
        "sizeMapping": _size_mapping(entry, workspace),
        "problemType": {
            "operationIdentifier": _operation(kind),
            **{f"{matrix}Type": kind.element(matrix).name for matrix in "abcd"},
            "useBeta": True,
            "highPrecisionAccumulate": _is_widening(kind),
            "stridedBatched": not kind.has_tables,
            **({"fp16AltImpl": True} if kind.mode == "Fp16AltImpl" else {}),
            **({"stochasticRounding": True} if kind.mode == "StochasticRounding" else {}),
        },
    }


def _with_workspace(predicates: list[_Node], each: int, convention: Convention) -> _Node:
    """A solution is passed over if rocBLAS lacks `each` bytes for each element of D."""
    if convention == "rocblas":
        return {"problemPredicate": _all(predicates), "taskPredicate": {"type": "WorkspaceCheck"}}
    check = {"type": "WorkspaceCheck", "index": 0, "value": each}
    return {"problemPredicate": _all([*predicates, check])}


def _size_mapping(entry: Entry, workspace: int) -> _Node:
    """Generated kernels order their own tiles. A StaggerU of 1 has every release pass its word."""
    custom = entry.custom
    return {
        "workGroup": [entry.threads, 1, 1],
        "threadTile": [1, 1],
        "macroTile": [*entry.tile[:2], 1],
        "depthU": entry.tile[2],
        "staggerU": custom.stagger if custom else 1,
        "staggerStrideShift": custom.stagger_steps.bit_length() - 1 if custom else 0,
        "workGroupMapping": custom.mapping if custom else 1,
        "globalSplitU": entry.global_split,
        # With 2, each part has its own sums in the workspace.
        "globalAccumulation": 2 if workspace else 0,
        "workspaceSizePerElemC": workspace,
        "persistentKernel": 0,
        "persistentKernelAlongBatch": False,
        "sourceKernel": not custom,
    }


def _predicate(kind: ProblemType, predicate: Predicate) -> Iterator[_Node]:
    quantity, relation, value = predicate
    matrix = quantity[-1]
    if quantity in SIZE_NAMES:
        yield {"type": _RELATIONS[relation], "index": SIZE_NAMES.index(quantity), "value": value}
    elif quantity in ("alpha", "beta"):
        yield {"type": f"{quantity.title()}Value", "value": str(int(value))}
    elif quantity == "c_is_d":
        yield from ({"type": "CEqualsD"}, {"type": "CDStridesEqual"})
    elif relation == "==":
        axis = 1 if quantity.startswith("ld") else 2
        yield {"type": f"Stride{matrix.upper()}Equal", "index": axis, "value": value}
    elif quantity.startswith("ld"):
        yield _leading_below(kind, matrix, value)
    # What is left is a custom kernel's need for 32-bit strides. Tensile passes no others.


def _leading_below(kind: ProblemType, matrix: str, limit: int) -> _Node:
    """Tensile can only ask whether some number of columns take less than 2**32 bytes."""
    columns = -(-(1 << 32) // (limit * kind.element(matrix).size))
    if matrix in "ab":
        sides = {"DUorMT0": columns * (matrix == "a"), "DUorMT1": columns * (matrix == "b")}
        value = {"ShiftPtrElemA": 0, "ShiftPtrElemB": 0, **sides}
        return {"type": "BufferLoadOffsetLimitCheck", "value": value}
    if matrix == "c":
        return {"type": "LDCEqualsLDD"}
    return {"type": "BufferStoreOffsetLimitCheck", "value": columns}
