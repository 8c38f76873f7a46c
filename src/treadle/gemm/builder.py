"""From files to a library."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from treadle.artifact.files import StrPath
from treadle.codegen.executor import open_executor
from treadle.errors import InputError
from treadle.gemm import c_source, report
from treadle.gemm.formats import read_source
from treadle.gemm.formats.source import parse_architectures
from treadle.gemm.index import FILE_NAME, Index, Table
from treadle.gemm.plan import CustomPolicy, make_plans
from treadle.gemm.ranking import table_rows
from treadle.gemm.stages import Progress, Stages, Unit
from treadle.gemm.store import digest, open_store
from treadle.gemm.timing import time_table
from treadle.objects.lld import find_linker, link_shared


@dataclass(frozen=True)
class Summary:
    """Each count is summed over the architectures."""

    #: As the files give them.
    solutions: int
    rejected: int
    #: The distinct generated kernels, and those of them that no earlier build had left.
    kernels: int
    compiled: int
    validated: int
    custom_kernels: int
    warnings: list[str]


def build(
    files: StrPath | Sequence[StrPath],
    folder: StrPath,
    architectures: str | Sequence[str] | None = None,
    *,
    jobs: int | None = None,
    scheduler: str | None = None,
    custom_kernels: StrPath | None = None,
    no_custom_kernels: bool = False,
    strict: bool = False,
    validate: bool = False,
    benchmark: bool = False,
    progress: Progress | None = None,
) -> Summary:
    """Does what `treadle gemm build` does. A build that fails leaves the folder's library alone."""
    paths = [Path(each) for each in ([files] if isinstance(files, str | os.PathLike) else files)]
    if not paths or (jobs is not None and jobs < 1):
        raise InputError("a build needs at least one file, and at least one job at a time.")
    custom_folder = None if custom_kernels is None else Path(custom_kernels)
    if custom_folder and custom_folder.exists() and not custom_folder.is_dir():
        raise InputError(f"{custom_folder} is not a folder. Name the one that has the .s files.")
    if not isinstance(architectures, str | None):
        architectures = ",".join(architectures)
    targets = None if architectures is None else parse_architectures(architectures)
    sources = [read_source(path) for path in dict.fromkeys(paths)]
    plans = make_plans(sources, targets, CustomPolicy(custom_folder, no_custom_kernels, strict))
    units, linker = list(map(Unit.of, plans)), find_linker()
    with open_executor(jobs, scheduler) as executor, open_store(Path(folder)) as store:
        stages = Stages(store, executor, progress)
        stages.generate(units)
        compiled = stages.compile(units)
        if validate:
            stages.validate(units)
        tables = [_write_table(unit, stages, linker, store.staging, benchmark) for unit in units]
        digests = {path.name: digest(path.read_bytes()) for path in sorted(store.staging.iterdir())}
        index = Index(tuple(tables), digests)
        texts = {FILE_NAME: index.to_json(), report.FILE_NAME: report.write(sources, units, tables)}
        for name, text in (texts | c_source.write(index, store.staging)).items():
            (store.staging / name).write_text(text, "utf-8", "backslashreplace")
        store.publish()
    return Summary(
        solutions=sum(plan.candidates for plan in plans),
        rejected=sum(candidate.count for plan in plans for candidate, _ in plan.rejected),
        kernels=sum(len(unit.kernels) for unit in units),
        compiled=compiled,
        validated=sum(map(report.count_validated, units)),
        custom_kernels=sum(len(plan.customs) for plan in plans),
        warnings=report.all_warnings(sources, units),
    )


def _write_table(
    unit: Unit, stages: Stages, linker: Sequence[str], folder: Path, benchmark: bool
) -> Table:
    plan = unit.plan
    entries = [unit.entry(name) for name in unit.recipes if name != unit.part_sums]
    objects = [stages.object(unit, name) for name in unit.kernels]
    (folder / entries[0].code_object).write_bytes(link_shared(linker, *objects))
    # A custom kernel may have another code object version, so it cannot be linked with the rest.
    for _, custom in sorted(plan.customs.items()):
        (folder / custom.entry.code_object).write_bytes(custom.code)
        entries.append(custom.entry)
    llvm_ir = f"{plan.stem}.ll.zip"
    with zipfile.ZipFile(folder / llvm_ir, "w") as archive:
        for name in unit.kernels:
            # A bare ZipInfo has a fixed date.
            member = zipfile.ZipInfo(f"{name}.ll")
            archive.writestr(member, stages.llvm_ir(unit, name), zipfile.ZIP_DEFLATED)
    rows = table_rows(plan, entries)
    table = Table(plan.target.name, plan.kind, tuple(entries), rows, llvm_ir, unit.part_sums)
    return time_table(table, plan.sizes, folder, plan.warnings) if benchmark else table
