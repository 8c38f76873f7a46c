"""Exports an artifact: its code under new names, its weights, and a C interface to them."""

from __future__ import annotations

import re
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path, PurePosixPath

from treadle.artifact import Artifact, Manifest
from treadle.artifact.files import StrPath, publish, writable
from treadle.artifact.reader import embedded
from treadle.codegen.workers import Workers
from treadle.errors import ArtifactError, InputError, TargetError
from treadle.export import constants, header, linking
from treadle.export.constants import WEIGHTS, Constants
from treadle.export.engine import Engine, ProcessorEngine
from treadle.export.functions import FunctionInterface
from treadle.export.gpu import GpuEngine
from treadle.export.interface import Interface
from treadle.export.sequences import Sequences
from treadle.frozen import frozen
from treadle.ir import packed
from treadle.objects.elf import ObjectFile
from treadle.objects.writer import Member, data_object, renamed, write_archive
from treadle.targets import parse_target
from treadle.targets.processors import architecture_of

#: The C library has a `create`, `destroy` or `error` with each of these prefixes.
_TAKEN = ("aio", "cnd", "epoll", "mtx", "pthread", "sem", "thrd", "timer", "tss")


@frozen
class Export:
    """The files that were written."""

    library: Path
    header: Path
    example: Path
    #: Compiles the example, and links it with the library.
    example_command: str
    #: If no linker was found, `library` is an archive, and this makes the shared library of it.
    link_command: str | None = None

    @property
    def advice(self) -> str:
        """What to tell a user who has a `link_command` to run."""
        return (
            f"No linker was found, so {self.library} was written. Link it with: {self.link_command}"
        )


def is_library(path: StrPath) -> bool:
    return Path(path).suffix.lower() in (".so", ".a")


def export_library(
    artifact: Artifact, path: StrPath, cross_compiler: str | None = None, context: int | None = None
) -> Export:
    """All the files appear, or none does. With a `context`, it has a language model's calls."""
    wanted, manifest = Path(path), artifact.manifest
    name, texts = _prefix(wanted), Constants()
    if not isinstance(cross_compiler, str | None):
        raise InputError(f"cross_compiler must be a command as a str, not {cross_compiler!r}.")
    engine = _engine(artifact, texts)
    sequences = None if context is None else Sequences(manifest, engine, context)
    target, needed = engine.machine, _libraries(manifest, engine)
    linker = linking.choose_linker(target, cross_compiler)
    library = wanted if linker else wanted.with_suffix(".a")
    files = library, wanted.with_suffix(".h"), wanted.with_name(f"{wanted.stem}_example.c")
    with _drafting(path, files) as drafts:
        members = _members(artifact, name, engine, texts, sequences)
        if linker and library.suffix.lower() == ".so":
            linker.link(members, target, drafts[0], needed)
        else:
            with open(drafts[0], "wb") as file:
                write_archive(file, members)
        drafts[1].write_text(header.header(name, manifest, sequences))
        drafts[2].write_text(header.example(name, files[1].name, manifest, sequences))

    driver = linker.command if linker and linker.is_driver else (linking.usual_driver(target),)
    search = ["-Wl,-rpath,$ORIGIN"] if library.suffix.lower() == ".so" else []
    build = [*driver, str(files[2]), str(library), *search, *linking.program_flags(manifest.target)]
    build += ["-lm"] * bool(manifest.functions)
    link = linking.driver_command(driver, library, wanted, needed) if library != wanted else None
    example = shlex.join([*build, "-o", str(files[2].with_suffix(""))])
    return Export(*files, example, shlex.join(link) if link else None)


def export_object(artifact: Artifact, path: StrPath) -> None:
    """One object file, with the symbols of the library that has the same stem."""
    texts, name = Constants(), _prefix(Path(path).with_suffix(".a"))
    engine = _engine(artifact, texts)
    if not (linker := linking.choose_linker(engine.machine, None)):
        raise TargetError("an object file needs a linker. Install one with `pip install ziglang`.")
    with _drafting(path, [Path(path)]) as (draft,):
        linker.combine(_members(artifact, name, engine, texts, None), draft)


@contextmanager
def _drafting(path: StrPath, files: Sequence[Path]) -> Iterator[list[Path]]:
    """Drafts in a folder of their own, which take the files' places at the end."""
    try:
        places = [writable(file) for file in files]
        with tempfile.TemporaryDirectory(prefix=".treadle-", dir=places[0].parent) as folder:
            yield (drafts := [Path(folder, file.name) for file in files])
            publish(dict(zip(drafts, places, strict=True)))
    except OSError as error:
        raise ArtifactError(
            f"cannot write {path}: {error.strerror or error}. "
            "Choose a folder that exists, can be written and has room."
        ) from error


def _libraries(manifest: Manifest, engine: Engine) -> linking.Libraries:
    """A named function may call the C library's mathematics."""
    return [*engine.libraries, *[("m", 6)] * bool(manifest.functions)]


def _prefix(path: Path) -> str:
    """The start of every symbol: `libbert-base.so` has `bert_base_run`."""
    if not is_library(path) or not re.fullmatch(r"\w[\w.+-]*", path.stem, re.ASCII):
        raise InputError(
            f"cannot export a library as {str(path)!r}. Its name must end in .so or .a, and "
            "have only ASCII letters, digits and _.+-, as in libmodel.so."
        )
    name = re.sub(r"\W", "_", path.stem.removeprefix("lib"))
    return name if name[:1].isalpha() and name not in _TAKEN else f"model_{name}".rstrip("_")


def _engine(artifact: Artifact, texts: Constants) -> Engine:
    manifest = artifact.manifest
    for symbol in (each.name for code in artifact.code for each in ObjectFile(code).symbols()):
        if symbol.startswith(packed.PREFIX):
            raise InputError(
                f"{artifact.name} calls {packed.parse(symbol)[0]!r} through Python, which a C "
                "library cannot. Call it with call_extern, or save a .trd."
            )
    if not manifest.host_triple:
        return ProcessorEngine(manifest, texts)
    if not manifest.copy_takes_context:
        raise TargetError(
            f"{artifact.name} was compiled for {manifest.target.name} by an older Treadle, whose "
            "code needs Python. Compile the model again."
        )
    if touching := [each.name for each in manifest.functions if not each.only_launches]:
        raise TargetError(
            f"the host code of {touching[0]} uses a buffer or checks a kernel's accesses, which on "
            "a GPU needs Python. Leave buffers to the kernels, and give bounds_checks=False."
        )
    return GpuEngine(artifact, parse_target(f"llvm -mtriple={manifest.host_triple}"), texts)


def _members(
    artifact: Artifact, name: str, engine: Engine, texts: Constants, sequences: Sequences | None
) -> list[Member]:
    """The support code is compiled afresh, because an older artifact's cannot end its threads."""
    manifest = artifact.manifest
    interface = (
        FunctionInterface(manifest, texts, engine)
        if manifest.functions
        else Interface(manifest, texts, engine, sequences)
    )
    functions = [*interface.functions, *engine.support]
    family = architecture_of(engine.machine)
    # The code that says that a feature is missing must not need it.
    features = family.with_implied(family.processors[family.baseline].features)
    with Workers() as workers:
        compiled = workers.submit(
            functions, replace(engine.machine, features=features), "default"
        ).result()

    data = {constants.SYMBOL: memoryview(interface.constants.data), WEIGHTS: artifact.weights.data}
    if manifest.functions:
        data = {"library_artifact": memoryview(embedded(artifact)), **data}
    defined = [PurePosixPath(member).stem for member in manifest.code]
    defined += [*(function.name for function in functions), *data]
    hidden = {symbol: f"{name}.{symbol}" for symbol in defined}
    public = {symbol: f"{name}_{ending}" for symbol, ending in interface.public.items()}
    objects = *(each.code for each in compiled), *artifact.code
    return [
        *(renamed(code, hidden, public) for code in objects),
        *(
            data_object(hidden[symbol], contents, family.toolchain)
            for symbol, contents in data.items()
        ),
    ]
