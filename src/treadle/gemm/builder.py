"""From files to a library."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from treadle.artifact.files import StrPath
from treadle.codegen.executor import open_executor
from treadle.errors import InputError
from treadle.frozen import frozen
from treadle.gemm import c_source, report, rocblas
from treadle.gemm.formats import read_source
from treadle.gemm.formats.source import parse_architectures
from treadle.gemm.index import FILE_NAME, Index, Table
from treadle.gemm.plan import CustomPolicy, make_plans
from treadle.gemm.problem import CONVENTIONS, Convention
from treadle.gemm.ranking import table_rows
from treadle.gemm.stages import Progress, Stages, Unit
from treadle.gemm.store import digest, open_store
from treadle.gemm.timing import time_table, validate_customs
from treadle.objects.lld import find_linker, link_shared
from treadle.system.threads import map_on_threads


@frozen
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
    #: On this machine's GPU.
    custom_validated: int = 0


def build(
    files: StrPath | Sequence[StrPath],
    folder: StrPath,
    architectures: str | Sequence[str] | None = None,
    *,
    format: Convention = "treadle",
    defaults: bool = False,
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
    if not paths and architectures is None:
        raise InputError("a build needs a file, or for the default library `--arch`. Give one.")
    if jobs is not None and jobs < 1:
        raise InputError(f"jobs is {jobs}. A build needs at least one at a time.")
    if format not in CONVENTIONS:
        raise InputError(f"unknown format {format!r}. Choose from {', '.join(CONVENTIONS)}.")
    custom_folder = None if custom_kernels is None else Path(custom_kernels)
    if custom_folder and custom_folder.exists() and not custom_folder.is_dir():
        raise InputError(f"{custom_folder} is not a folder. Name the one that has the .s files.")
    if not isinstance(architectures, str | None):
        architectures = ",".join(architectures)
    targets = None if architectures is None else parse_architectures(architectures)
    sources = [read_source(path) for path in dict.fromkeys(paths)]
    policy = CustomPolicy(custom_folder, no_custom_kernels, strict)
    plans = make_plans(sources, targets, policy, format, defaults or not paths)
    units, linker = list(map(Unit.of, plans)), find_linker()
    with open_executor(jobs, scheduler) as executor, open_store(Path(folder)) as store:
        if format != "treadle":
            store.refuse_to_replace(rocblas.index_of(plan.target.cpu) for plan in plans)
        stages = Stages(store, executor, progress)
        stages.generate(units)
        compiled = stages.compile(units)
        if validate:
            stages.validate(units)
        tables = map_on_threads(partial(_write_table, stages, linker, store.staging), units)
        for position, unit in enumerate(units):
            if validate:
                unit.validated |= validate_customs(tables[position], store.staging)
            if benchmark:
                sizes, warnings = unit.plan.sizes, unit.plan.warnings
                tables[position] = time_table(tables[position], sizes, store.staging, warnings)
        for name, contents in ({} if format == "treadle" else rocblas.write(tables)).items():
            (store.staging / name).write_bytes(contents)
        digests = {path.name: digest(path.read_bytes()) for path in sorted(store.staging.iterdir())}
        index = Index(tuple(tables), digests)
        texts = {FILE_NAME: index.to_json(), report.FILE_NAME: report.write(sources, units, tables)}
        texts |= c_source.write(index, store.staging) if format == "treadle" else {}
        for name, text in texts.items():
            (store.staging / name).write_text(text, "utf-8", "backslashreplace")
        store.publish()
    return Summary(
        solutions=sum(plan.candidates for plan in plans),
        rejected=sum(candidate.count for plan in plans for candidate, _ in plan.rejected),
        kernels=len({(unit.chip, name) for unit in units for name in unit.kernels}),
        compiled=compiled,
        validated=report.count_validated(units),
        custom_kernels=sum(len(plan.customs) for plan in plans),
        warnings=report.all_warnings(sources, units),
        custom_validated=sum(bool(u.validated.get(n)) for u in units for n in u.plan.customs),
    )


def _write_table(stages: Stages, linker: Sequence[str], folder: Path, unit: Unit) -> Table:
    plan = unit.plan
    entries = [unit.entry(name) for name in unit.recipes if name in plan.solutions]
    objects = [stages.object(unit, name) for name in unit.kernels]
    (folder / entries[0].code_object).write_bytes(link_shared(linker, *objects))
    # A custom kernel may have another code object version, so it cannot be linked with the rest.
    customs = [custom for _, custom in sorted(plan.customs.items())]
    for file in {custom.entry.code_object for custom in customs}:
        codes = [custom.code for custom in customs if custom.entry.code_object == file]
        (folder / file).write_bytes(link_shared(linker, *codes))
    entries += [custom.entry for custom in customs]
    llvm_ir = f"{plan.stem}.ll.zip"
    with zipfile.ZipFile(folder / llvm_ir, "w") as archive:
        for name in unit.kernels:
            # A bare ZipInfo has a fixed date.
            member = zipfile.ZipInfo(f"{name}.ll")
            archive.writestr(member, stages.llvm_ir(unit, name), zipfile.ZIP_DEFLATED)
    return Table(plan.target.name, plan.kind, tuple(entries), table_rows(plan, entries), llvm_ir)
