"""`index.json`: what a library holds, and all that selection and launching need to know."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, Literal

from treadle.artifact.from_json import reader
from treadle.errors import ArtifactError
from treadle.frozen import frozen
from treadle.gemm.elements import TYPES
from treadle.gemm.problem import (
    CONVENTIONS,
    MODE_SUFFIXES,
    TRANSPOSES,
    Predicate,
    Problem,
    ProblemType,
    Size,
)

FILE_NAME = "index.json"
FORMAT, VERSION = "treadle-gemm-library", 2
#: A file's name must not lead out of the folder.
_NAME_PATTERN = r"[A-Za-z_][A-Za-z0-9_.+-]*"


@frozen
class Custom:
    """What the arguments of a hand-written kernel depend on."""

    stagger: int
    stagger_steps: int
    mapping: int
    argument_bytes: int


@frozen
class Entry:
    """A solution. Those that came to the same code share a kernel."""

    name: str
    kernel: str
    code_object: str
    #: M, N and K.
    tile: tuple[int, int, int]
    threads: int
    global_split: int = 1
    predicates: tuple[Predicate, ...] = ()
    custom: Custom | None = None
    #: Whether it takes subnormal halves as zero.
    flushes: bool = False

    def count_tiles(self, problem: Problem) -> tuple[int, int]:
        return -(-problem.m // self.tile[0]), -(-problem.n // self.tile[1])


@frozen
class Row:
    size: Size
    #: A position in `Table.solutions`.
    solution: int
    #: In the file's own unit, or else in GFLOP/s.
    speed: float
    #: Who chose the solution: a library-logic file, the static model, or timing on a device.
    ranked_by: Literal["file", "model", "device"]
    #: Whether the row is for its own size alone, as in an Equality table.
    is_exact_only: bool = False


@frozen
class Table:
    """One problem type on one architecture."""

    architecture: str
    kind: ProblemType
    #: The first is the fallback, which has no predicates.
    solutions: tuple[Entry, ...]
    #: Among rows that are equally near, the first wins.
    rows: tuple[Row, ...]
    #: A zip of the generated kernels' LLVM IR, which is what the simulator runs.
    llvm_ir: str


@frozen
class Index:
    tables: tuple[Table, ...]
    #: The SHA-256 of each file that the tables name.
    files: dict[str, str]

    @property
    def architectures(self) -> list[str]:
        return list(dict.fromkeys(table.architecture for table in self.tables))

    def to_json(self) -> str:
        data = {"format": FORMAT, "version": VERSION, **asdict(self)}
        text = json.dumps({**data, "checksum": _checksum(data)}, indent=1)
        # A line for each list of plain values.
        return (
            re.sub(r"\[[^\[\]{}]*\]", lambda found: json.dumps(json.loads(found[0])), text) + "\n"
        )


def read_index(folder: Path) -> Index:
    path = folder / FILE_NAME
    try:
        data = json.loads(path.read_bytes())
        if data["format"] != FORMAT:
            raise ValueError(f"its format is {data['format']!r}")
        if data["version"] not in range(1, VERSION + 1):
            raise ArtifactError(
                f"{path} has format version {data['version']}, but this Treadle reads up to "
                f"version {VERSION}. Update Treadle, or build the library again."
            )
        if "checksum" in data and data.pop("checksum") != _checksum(data):
            raise ValueError("it does not match its checksum")
        index: Index = reader(Index)(data)
        _check(index)
    except OSError as error:
        raise ArtifactError(
            f"cannot read {path}: {error.strerror}. Name a folder that `treadle gemm build` made."
        ) from None
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ArtifactError(
            f"{path} is not the index of a GEMM library, or is damaged ({error!r}). "
            "Build the library again."
        ) from None
    return index


def _checksum(data: dict[str, Any]) -> str:
    """A damaged size of a tile would leave part of a product unwritten."""
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()


def _check(index: Index) -> None:
    quantities = {field.name for field in fields(Problem)}
    is_sound = bool(index.tables) and all(re.fullmatch(_NAME_PATTERN, each) for each in index.files)
    for table in index.tables:
        is_sound &= table.kind.types in TYPES and table.kind.transposes in TRANSPOSES
        is_sound &= table.kind.mode in MODE_SUFFIXES and table.kind.convention in CONVENTIONS
        is_sound &= table.llvm_ir in index.files and not table.solutions[0].predicates
        is_sound &= all(row.solution in range(len(table.solutions)) for row in table.rows)
        for entry in table.solutions:
            is_sound &= entry.code_object in index.files and min(entry.tile) > 0
            is_sound &= all(each.quantity in quantities for each in entry.predicates)
    if not is_sound:
        raise ValueError("a table names something that does not exist")
