"""Hand-written kernels: assembly files with a `custom.config` map in their metadata."""

from __future__ import annotations

import re
import struct
from pathlib import Path

from treadle.codegen.assembler import assemble
from treadle.errors import ModelError
from treadle.frozen import frozen
from treadle.gemm.assertions import predicates_of
from treadle.gemm.custom_arguments import custom_layout
from treadle.gemm.formats import document, parameters
from treadle.gemm.formats.document import Node
from treadle.gemm.formats.problem_types import read_problem_type
from treadle.gemm.formats.source import Source
from treadle.gemm.geometry import (
    Geometry,
    Parameters,
    RejectedError,
    geometry,
    stagger_steps,
)
from treadle.gemm.index import Custom, Entry
from treadle.gemm.problem import MAX_SIZE, Predicate, ProblemType
from treadle.objects.elf import ObjectFile
from treadle.runtime.drivers import MAX_GRID_SIDE
from treadle.targets import Target
from treadle.targets.matrix import INSTRUCTIONS, flushes_subnormals

#: These give a kernel other arguments or another grid.
_OTHER_CONVENTIONS = "PersistentKernel", "StreamK", "PreloadKernelArguments", "PackBatchDims"
_LAUNCHED_TYPES = "S", "D", "HHS", "HSS", "BBS", "BSS", "I8II"
#: By the second number of `amdhsa.version`.
_CODE_OBJECT_VERSIONS = {1: 4, 2: 5}


class UnavailableError(Exception):
    """Why there is no such kernel for this chip. A generated one may take its place."""


@frozen
class CustomKernel:
    entry: Entry
    shape: Geometry
    #: An object, which is still to be linked.
    code: bytes
    warnings: list[str]


def parameters_in_name(name: str) -> Parameters:
    """For a kernel of which nothing else is known."""
    found: dict[str, object] = {}
    if tile := re.search(r"(?:^|_)MT([1-9]\d{0,3})x([1-9]\d{0,3})x(\d{1,4})", name):
        found = {"MacroTile": (int(tile[1]), int(tile[2])), "DepthU": int(tile[3])}
    if numbers := re.search(r"_MI([1-9]\d?)x([1-9]\d?)x([1-9]\d?)x([1-9]\d?)", name):
        found["MatrixInstruction"] = tuple(map(int, numbers.groups()))
    for full in ("GlobalReadVectorWidth", "StaggerU", "StaggerUStride", "WorkGroupMapping"):
        if number := re.search(rf"_{re.sub('[a-z]', '', full)}(\d{{1,4}})(?:_|$)", name):
            found[full] = int(number[1])
    return found


def load_custom_kernel(
    folder: Path, given: Parameters, kind: ProblemType, target: Target, file: str
) -> CustomKernel:
    """A file that is there and is wrong is an error, since nobody meant it to be replaced."""
    name = given["CustomKernelName"]
    if kind.convention == "rocblas5":
        raise UnavailableError("before ROCm 6.1, Tensile passes other arguments")
    if kind.has_tables or kind.mode or kind.types not in _LAUNCHED_TYPES:
        raise UnavailableError(f"Treadle launches none for {kind.name}")
    path = folder / f"{name}.s"
    try:
        text = document.read(path)
    except FileNotFoundError:
        raise UnavailableError(f"{path.name} is missing") from None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}. Fix or remove it.") from None
    # A packager who strips a file may leave a comment in its place.
    if not re.sub(r"(?s:/\*.*?\*/)|(?://|;|#).*", "", text).strip():
        raise UnavailableError(f"{path.name} is empty")
    target_id = _target_id(text, path, target)
    source = Source(str(path))
    root = _metadata(text, source)
    values = _read_config(root, given, kind, source)
    try:
        shape = geometry(values)
        predicates = {*predicates_of(given), *predicates_of(values), *_limits(kind, shape, values)}
    except RejectedError as error:
        raise root.get("custom.config").error(f"{error}. Correct custom.config.") from None
    waves = values.get("WavefrontSize", 64) if shape.instruction else 1
    threads = shape.grid[0] * shape.grid[1] * shape.local_split * waves
    stagger, mapping = values.get("StaggerU", 32), values.get("WorkGroupMapping", 8)
    size = _check_kernel(root, name, threads, custom_layout(kind, stagger, mapping), source)
    custom = Custom(stagger, stagger_steps(values, shape.depth * kind.dtype.size), mapping, size)
    predicates.update(_grid_limits(shape, threads))
    code = assemble(text, path.name, target_id, _code_object_version(root))
    if not {name, f"{name}.kd"} <= {
        each.name for each in ObjectFile(code).symbols() if each.section
    }:
        raise ModelError(
            f"{path} does not define the kernel {name}. Name the file after its kernel."
        )
    tile = *shape.tile, shape.depth
    rows = [row for row in INSTRUCTIONS.values() if shape.instruction and row.dtype is kind.dtype]
    flushes = any(flushes_subnormals(row, target.cpu) for row in rows)
    entry = Entry(name, name, file, tile, threads, 1, tuple(sorted(predicates)), custom, flushes)
    warnings = [each.replace(source.name, path.name) for each in source.warnings]
    return CustomKernel(entry, shape, code, warnings)


def _target_id(text: str, path: Path, target: Target) -> str:
    found = re.search(r'^\s*\.amdgcn_target\s+"amdgcn-amd-amdhsa--([\w:+-]+)"', text, re.M)
    if not found:
        raise ModelError(
            f"{path} does not name its chip. "
            f'Add `.amdgcn_target "amdgcn-amd-amdhsa--{target.cpu}"`.'
        )
    chip, *settings = found[1].split(":")
    if chip != target.cpu or not target.features.issuperset(settings):
        raise UnavailableError(f"{path.name} is for {found[1]}")
    return found[1]


def _metadata(text: str, source: Source) -> Node:
    pattern = r"^[ \t]*\.amdgpu_metadata[^\n]*(.*?)^[ \t]*\.end_amdgpu_metadata"
    if not (found := re.search(pattern, text, re.M | re.S)):
        raise ModelError(f"{source.name} has no .amdgpu_metadata. Add it, with a custom.config.")
    # Blank lines keep the line numbers.
    root = document.parse("\n" * text.count("\n", 0, found.start(1)) + found[1], source.name, [])
    if "custom.config" not in root.fields("the metadata"):
        raise root.error("the metadata has no custom.config. Add the kernel's parameters there.")
    return root


def _read_config(root: Node, given: Parameters, kind: ProblemType, source: Source) -> Parameters:
    config = root.get("custom.config")
    fields = config.fields("custom.config", {*parameters.NAMES, "ProblemType"})
    own = read_problem_type(config.get("ProblemType"), source).called_by(kind.convention)
    if own != kind:
        raise config.get("ProblemType").error(
            f"the kernel is for {own.name}, but a solution for {kind.name} names it. "
            "Name another kernel there."
        )
    values = {**given, **parameters.read_used(fields)}
    others = [name for name in _OTHER_CONVENTIONS if config.get(name).value]
    if others := others + ["GlobalSplitU"] * (values.get("GlobalSplitU", 1) > 1):
        raise config.error(f"a custom kernel with {others[0]} cannot be launched. Leave it out.")
    return values


def _limits(kind: ProblemType, shape: Geometry, values: Parameters) -> list[Predicate]:
    """Tensile's kernels have 32-bit strides and offsets, and move an edge's vectors inwards."""
    longest = (1 << 32) // (max(*shape.tile, shape.depth) * max(kind.dtype.size, 4))
    limits = [Predicate(f"ld{matrix}", "<", longest) for matrix in "abcd"]
    limits += [Predicate(f"stride_{matrix}", "<", 1 << 32) for matrix in "abcd"]
    width = values.get("GlobalReadVectorWidth", -1)
    width = width if width > 0 else 16 // kind.dtype.size
    contiguous = ["m"] * (not kind.trans_a) + ["n"] * kind.trans_b
    return limits + [Predicate(size, ">", width - 1) for size in contiguous]


def _grid_limits(shape: Geometry, threads: int) -> list[Predicate]:
    """The grid is the tiles of M, those of N and the batch. A generated kernel takes the rest."""
    largest = {
        "m": ((1 << 32) - 1) // threads * shape.tile[0],
        "n": MAX_GRID_SIDE * shape.tile[1],
        "batch": MAX_GRID_SIDE,
    }
    return [Predicate(size, "<", most + 1) for size, most in largest.items() if most < MAX_SIZE]


def _code_object_version(root: Node) -> int:
    node = root.get("amdhsa.version")
    match [each.value for each in node.items("amdhsa.version")]:
        case [1, int(minor)] if minor in _CODE_OBJECT_VERSIONS:
            return _CODE_OBJECT_VERSIONS[minor]
    raise node.mistyped("amdhsa.version", "[1, 1] or [1, 2]")


def _check_kernel(
    root: Node, name: str, threads: int, layout: list[tuple[str, str]], source: Source
) -> int:
    """Gives the bytes of its arguments."""
    kernels = root.get("amdhsa.kernels").items("amdhsa.kernels")
    if [each.fields("a kernel") and each.get(".name").value for each in kernels] != [name]:
        raise root.get("amdhsa.kernels").error(f"this must list one kernel, named {name}.")
    kernel = kernels[0]
    kernel.get(".max_flat_workgroup_size").integer(".max_flat_workgroup_size", threads, 1024)
    declared, offset = kernel.get(".args").items(".args"), 0
    if declared and declared[0].fields("an argument") and declared[0].get(".name").value == "sizeC":
        # Tensile dropped it from its kernels' code and from its launches, but not from here.
        source.warnings.append(
            f"{declared[0].place}: the metadata starts with sizeC, which Tensile no longer passes. "
            "Nor does Treadle, so the kernel's code must not expect it."
        )
        declared, offset = declared[1:], 8
    for position, (wanted, code) in enumerate(layout):
        size, is_pointer = struct.calcsize(code), wanted in "ABCD"
        expected = wanted, size, offset, "global_buffer" if is_pointer else "by_value"
        argument = declared[position] if position < len(declared) else kernel.get(".args")
        fields = argument.fields("an argument") if position < len(declared) else {}
        keys = ".name", ".size", ".offset", ".value_kind"
        found = tuple(fields[key].value if key in fields else None for key in keys)
        if found != expected or (wanted == "alpha" and argument.get(".value_type").value == "f16"):
            raise argument.error(
                "the arguments are not as Tensile passes them. Expected {}, of {} bytes "
                "at offset {}, {}, but found {}, of {} bytes at offset {}, {}. ".format(
                    *expected, *found
                )
                + "Correct the kernel, or its custom.config."
            )
        offset += size
    for extra in declared[len(layout) :]:
        if extra.fields("an argument") and extra.get(".name").value not in ("padding", "pad"):
            raise extra.error(
                f"Tensile passes no argument {extra.get('.name').describe()} here. Remove it."
            )
    return kernel.get(".kernarg_segment_size").integer(".kernarg_segment_size", offset, 256)
