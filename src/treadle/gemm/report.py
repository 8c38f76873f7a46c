"""`report.txt`: what became of everything in the files. It holds no time and no folder's name."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from treadle.gemm.defaults import default_kinds
from treadle.gemm.formats.source import Source
from treadle.gemm.index import Table
from treadle.gemm.stages import Unit

FILE_NAME = "report.txt"
_RANKED_BY = {"file": "from library logic", "model": "by the static model", "device": "timed"}


def write(sources: Sequence[Source], units: Sequence[Unit], tables: Sequence[Table]) -> str:
    lines = [f"Warning: {each}" for each in all_warnings(sources, units)]
    for source in sources:
        lines += ["", f"{source.name}: parameters that were read and not used"]
        names = ", ".join(sorted(source.unused)) or "none"
        lines += textwrap.wrap(names, 100, initial_indent="  ", subsequent_indent="  ")
    for unit, table in zip(units, tables, strict=True):
        lines += ["", *_describe(unit, table)]
    text = "\n".join(lines).lstrip() + "\n"
    for name in sorted((source.name for source in sources), key=len, reverse=True):
        text = text.replace(name, Path(name).name)
    return text


def all_warnings(sources: Sequence[Source], units: Sequence[Unit]) -> list[str]:
    lists = [source.warnings for source in sources] + [unit.plan.warnings for unit in units]
    lists.append(list(_gaps(units)))
    return list(dict.fromkeys(warning for each in lists for warning in each))


def _gaps(units: Sequence[Unit]) -> Iterator[str]:
    for chip, convention in dict.fromkeys((u.chip, u.plan.kind.convention) for u in units):
        built = {unit.plan.kind for unit in units if unit.chip == chip}
        if convention != "treadle" and (absent := set(default_kinds(convention)) - built):
            yield (
                f"on {chip}, rocBLAS will find no kernel for {len(absent)} kinds of product, such "
                f"as {min(absent).name}. Add them with `--defaults`."
            )


def count_validated(units: Sequence[Unit]) -> int:
    kernels = ((unit, name) for unit in units for name in unit.kernels)
    return len({(unit.chip, name) for unit, name in kernels if _sizes_validated(unit, name)})


def _sizes_validated(unit: Unit, kernel: str) -> int:
    if kernel in unit.plan.solutions:
        return unit.validated.get(kernel, 0)
    users = [name for name in unit.plan.solutions if unit.second_kernel(name) == kernel]
    return sum(unit.validated.get(name, 0) for name in users)


def _describe(unit: Unit, table: Table) -> Iterator[str]:
    plan, rejected = unit.plan, sum(candidate.count for candidate, _ in unit.plan.rejected)
    rankers = Counter(_RANKED_BY[row.ranked_by] for row in table.rows)
    wins = Counter(table.solutions[row.solution].name for row in table.rows)
    yield f"{plan.kind.name} for {table.architecture}"
    yield f"  Solutions: {plan.candidates} read, {rejected} rejected"
    yield f"  Kernels:   {len(unit.kernels)} generated, {len(plan.customs)} custom"
    yield f"  Sizes:     {', '.join(f'{n} {how}' for how, n in rankers.items()) or 'none'}"
    for name, kernel in unit.kernel_of.items():
        notes = ["the general fallback"] * (name == table.solutions[0].name)
        notes += [f"the same code as {kernel}"] * (kernel != name)
        if sizes := _sizes_validated(unit, kernel):
            notes.append(f"validated on {sizes} sizes")
        else:
            cause = ": its predicates allow none of the sizes" * (kernel in unit.validated)
            notes.append(f"not validated{cause}")
        yield f"  {name}: {'; '.join(notes)}; rows: {wins[name]}"
    for name in sorted(plan.customs):
        sizes = unit.validated.get(name, 0)
        note = f"validated on {sizes} sizes, on a GPU" if sizes else "not validated"
        yield f"  {name}: custom; {note}; rows: {wins[name]}"
    for candidate, names in plan.adapted:
        yield f"  Adapted: {candidate.label}: it has another {' and '.join(names)}"
    for candidate, reason in plan.rejected:
        alike = f" (and {candidate.count - 1} that differ only in unused parameters)"
        yield f"  Rejected: {candidate.label}{alike * (candidate.count > 1)}: {reason}"
