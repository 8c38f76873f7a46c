"""Writes a library's index as C, into the fixed code in `c/` that selects and launches."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from dataclasses import replace
from importlib import resources
from pathlib import Path

from treadle.gemm.arguments import SUM_THREADS, second_kernels
from treadle.gemm.index import Custom, Entry, Index

C_FILES = "treadle_gemm.h", "treadle_gemm.c"
_C_IS_D = "p->c == p->d && p->ldc == p->ldd && p->stride_c == p->stride_d"


def write(index: Index, folder: Path) -> dict[str, str]:
    """The text of each file, by its name. The folder has the code objects."""
    header, code = (
        (resources.files("treadle.gemm") / "c" / name).read_text("utf-8")
        for name in ("treadle_gemm.h", "launch.c")
    )
    texts = header, code.replace("/* TABLES */", _tables(index, folder))
    return dict(zip(C_FILES, texts, strict=True))


def _tables(index: Index, folder: Path) -> str:
    entries: list[Entry] = []
    arrays, tables = [], []
    for number, table in enumerate(index.tables):
        first, kind = len(entries), table.kind
        entries += table.solutions
        seconds = second_kernels(kind, max(entry.global_split for entry in table.solutions))
        for name in seconds:
            entries.append(replace(entries[first], name=name, kernel=name, threads=SUM_THREADS))
        rows = [_braces(*row.size, first + row.solution, row.is_exact_only) for row in table.rows]
        arrays += [_array(f"row rows_{number}", rows)] if rows else []
        names = f'"{table.architecture}"', f"TREADLE_GEMM_{kind.types.upper()}"
        part_sums = len(entries) - 1 if seconds else -1
        listed = (f"rows_{number}" if rows else "NULL"), len(rows)
        flags = *map("NTC".index, kind.transposes), kind.has_tables
        rounding = kind.mode == "StochasticRounding", kind.sum_bytes
        tables.append(_braces(*names, *flags, *rounding, first, part_sums, *listed))
    files = _numbered(entry.code_object for entry in entries)
    conditions = _numbered(map(_condition, entries))

    def solution(entry: Entry) -> str:
        custom = entry.custom or Custom(0, 0, 0, 0)
        return _braces(
            *(f'"{entry.name}"', f'"{entry.kernel}"', files[entry.code_object], *entry.tile),
            *(entry.threads, entry.global_split, conditions[_condition(entry)]),
            *(custom.argument_bytes, custom.stagger, custom.stagger_steps, custom.mapping),
        )

    cases = "".join(f"    case {n}: return {text};\n" for text, n in conditions.items())
    return "\n\n".join(
        [
            _array("code_object files", [_code_object(folder / name) for name in files]),
            _array("solution solutions", map(solution, entries)),
            *arrays,
            _array("table tables", tables),
            "static int holds(int predicates, const problem *p) {\n"
            f"    switch (predicates) {{\n{cases}    }}\n    return 0;\n}}",
        ]
    )


def _code_object(path: Path) -> str:
    code = path.read_bytes()
    return _braces(f'"{path.name}"', len(code), zlib.crc32(code))


def _condition(entry: Entry) -> str:
    terms = [_C_IS_D if each.quantity == "c_is_d" else f"p->{each}" for each in entry.predicates]
    terms += [f"p->{name}_im == 0" for name, _, _ in entry.predicates if name in ("alpha", "beta")]
    return " && ".join(terms) or "p != NULL"


def _numbered(texts: Iterable[str]) -> dict[str, int]:
    return {text: number for number, text in enumerate(dict.fromkeys(texts))}


def _braces(*values: str | int) -> str:
    texts = (each if isinstance(each, str) else str(int(each)) for each in values)
    return "{" + ", ".join(texts) + "}"


def _array(declaration: str, items: Iterable[str]) -> str:
    lines = "".join(f"    {each},\n" for each in items)
    return f"static const {declaration}[] = {{\n{lines}}};"
