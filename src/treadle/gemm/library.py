"""A built library, called with NumPy arrays."""

from __future__ import annotations

import hashlib
import io
import numbers
import threading
import weakref
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from treadle.artifact.files import StrPath
from treadle.errors import ArtifactError, InputError, TargetError
from treadle.gemm.index import Entry, Index, Table, read_index
from treadle.gemm.launch import Scratch, device_kernels, launch, workspace_bytes
from treadle.gemm.problem import MAX_SIZE, Problem, ProblemType
from treadle.gemm.selection import find_architecture, select
from treadle.ir.device import Device
from treadle.ir.dtypes import Array
from treadle.runtime.families import check_device, is_simulator, open_device
from treadle.targets import installed, parse_target


def load(folder: StrPath, arch: str | None = None, device: str | None = None) -> Library:
    """Reads the index alone. `arch` may be left out if the library has one, or a GPU decides it."""
    index = read_index(Path(folder))
    offered = index.architectures
    if arch is None and len(offered) > 1:
        chips = [] if is_simulator(device) else installed.amd_chips()
        if not chips:
            raise TargetError(
                f"the library {folder} is for {', '.join(offered)}. Choose one with `arch`."
            )
        built = {each.partition(":")[0] for each in offered}
        arch = next((chip for chip in installed.cards_first(chips) if chip in built), chips[0])
    return Library(Path(folder), index, find_architecture(index, arch or offered[0]), device)


class Library:
    """Made by `load`. Calls from several threads take turns."""

    def __init__(self, folder: Path, index: Index, arch: str, device: str | None) -> None:
        self.arch, self._folder, self._digests = arch, folder.absolute(), index.files
        self._target, self._device_name = parse_target(arch), device
        check_device(device, self._target)
        self._is_simulated = is_simulator(device)
        self._tables = [table for table in index.tables if table.architecture == arch]
        self._device: Device | None = None
        self._files: dict[str, bytes] = {}
        self._loaded: set[str] = set()
        self._lock = threading.Lock()

    def gemm(
        self,
        a: Array,
        b: Array,
        c: Array | None = None,
        alpha: complex = 1,
        beta: complex = 0,
        trans_a: bool | Literal["C"] = False,
        trans_b: bool | Literal["C"] = False,
        *,
        seed: int | None = None,
    ) -> Array:
        """`alpha * op(a) @ op(b) + beta * c`, as a new array. A third axis in front is a batch.

        "C" is the conjugate transpose. With a `seed`, 8-bit results are rounded stochastically.
        """
        a, b = _matrix("a", a), _matrix("b", b)
        c = None if c is None else _matrix("c", c)
        asked = _transpose("trans_a", trans_a) + _transpose("trans_b", trans_b)
        table = self._find_table(a, b, c, asked, seed is not None)
        kind, left, right = table.kind, a.mT if trans_a else a, b.mT if trans_b else b
        shape = _result_shape(left, right, c)
        _check_scalars(kind, alpha, beta, c)
        depth = -(-left.shape[-1] // 4) if kind.element("a").is_packed else left.shape[-1]
        size = shape[-2], shape[-1], shape[0] if len(shape) == 3 else 1, depth
        scalars = (complex(x) if kind.is_complex else complex(x).real for x in (alpha, beta))
        problem = Problem.dense(kind, size, *scalars)
        # A matrix without a batch serves the whole batch.
        problem = replace(
            problem,
            stride_a=problem.stride_a * (left.shape[:-2] == shape[:-2]),
            stride_b=problem.stride_b * (right.shape[:-2] == shape[:-2]),
            seed=(seed or 0) % (1 << 32),
        )
        # NumPy's rows are contiguous, so a column-major matrix is held as its transpose.
        result = np.empty((*shape[:-2], shape[-1], shape[-2]), kind.element("d").numpy)
        if beta and c is not None:
            result[...] = c.mT
        stored = {"a": _stored(kind, "a", left, asked), "b": _stored(kind, "b", right.mT, asked)}
        if result.size:
            self._run(table, problem, stored, result)
        return result.mT

    def _run(self, table: Table, problem: Problem, stored: dict[str, Array], result: Array) -> None:
        entry, kind = select(table, problem, is_simulated=self._is_simulated).entry, table.kind
        with self._lock, Scratch(device := self._ready(table, entry)) as memory:
            spans = {name: memory.upload(name, array) for name, array in stored.items()}
            d = memory.upload("d", result) if problem.beta else memory.allocate("d", result.nbytes)
            workspace = memory.allocate("workspace", workspace_bytes(kind, entry, problem))
            spans |= {"c": d, "d": d, "workspace": workspace}
            launch(device, kind, entry, problem, memory.as_arguments(kind, problem, spans))
            device.synchronize()
            device.download(result.ctypes.data, d.address, d.size)

    def _find_table(
        self, a: Array, b: Array, c: Array | None, transposes: str, is_random: bool
    ) -> Table:
        """Operands are copied anyway, so a table for another layout serves if it must."""
        tables = [
            table
            for table in self._tables
            if (table.kind.mode == "StochasticRounding") == is_random
            and all(
                array is None or array.dtype.name == table.kind.element(name).numpy.name
                for name, array in zip("abc", (a, b, c), strict=True)
            )
        ]
        if not tables:
            kinds = dict.fromkeys(_describe(table.kind) for table in self._tables)
            given = f"{a.dtype} by {b.dtype}" + ("" if c is None else f" with a c of {c.dtype}")
            given += " with a seed" * is_random
            raise InputError(
                f"the library has no product of {given}, only {', '.join(kinds)}. "
                "Convert the arrays with `astype`, or build it with that type."
            )

        def unlikeness(table: Table) -> tuple[object, ...]:
            """Without a c, the result is the narrowest that has 16 bits or more."""
            kind, result = table.kind, table.kind.element("d")
            rare = kind.types == "HHH", kind.element("a").is_packed, kind.mode
            return result.is_float8, result.size, *rare, kind.transposes != transposes

        return min(tables, key=unlikeness)

    def _ready(self, table: Table, entry: Entry) -> Device:
        if self._device is None:
            self._device = open_device(self._device_name, self._target)
            weakref.finalize(self, self._device.close)
        if entry.kernel not in self._loaded:
            if self._is_simulated:
                archive = zipfile.ZipFile(io.BytesIO(self._read(table.llvm_ir)))
                kernels = device_kernels(
                    table.kind, entry, b"", lambda name: archive.read(f"{name}.ll").decode()
                )
            else:
                kernels = device_kernels(table.kind, entry, self._read(entry.code_object))
            self._device.load(kernels)
            self._loaded.add(entry.kernel)
        return self._device

    def _read(self, name: str) -> bytes:
        if name not in self._files:
            path = self._folder / name
            try:
                data = path.read_bytes()
            except OSError as error:
                raise ArtifactError(
                    f"cannot read {path}: {error.strerror}. Build the library again."
                ) from None
            if hashlib.sha256(data).hexdigest() != self._digests[name]:
                raise ArtifactError(
                    f"{path} is not the file that the index lists. "
                    "If the library has been built again, load it again. Otherwise build it again."
                )
            self._files[name] = data
        return self._files[name]


def _describe(kind: ProblemType) -> str:
    inputs = " by ".join(dict.fromkeys(kind.element(each).numpy.name for each in "ab"))
    seed = " with a seed" * (kind.mode == "StochasticRounding")
    return f"{inputs} to {kind.element('d').numpy.name}{seed}"


def _transpose(name: str, given: object) -> str:
    if isinstance(given, str) and given != "C":
        raise InputError(f'{name} is {given!r}. Give False, True, or "C" to conjugate too.')
    return given if isinstance(given, str) else "NT"[bool(given)]


def _stored(kind: ProblemType, matrix: str, lines: Array, asked: str) -> Array:
    """The memory that the kind wants, from an operand whose last axis is K."""
    element, side = kind.element(matrix), "ab".index(matrix)
    if kind.is_complex and (asked[side] == "C") != (kind.transposes[side] == "C"):
        lines = lines.conj()
    dtype = element.numpy
    if element.is_packed:
        zeros = [(0, 0)] * (lines.ndim - 1) + [(0, -lines.shape[-1] % 4)]
        lines = np.ascontiguousarray(np.pad(lines, zeros)).view(dtype := np.dtype(np.int32))
    is_along_depth = kind.trans_a if matrix == "a" else not kind.trans_b
    return np.ascontiguousarray(lines if is_along_depth else lines.mT, dtype)


def _matrix(name: str, given: Any) -> Array:
    if not isinstance(given, np.ndarray) or given.ndim not in (2, 3):
        what = (
            f"has the shape {given.shape}"
            if isinstance(given, np.ndarray)
            else f"is a {type(given).__name__}"
        )
        raise InputError(f"{name} {what}. Give a NumPy array with 2 axes, or 3 for a batch.")
    if max(given.shape) > MAX_SIZE:
        raise InputError(f"{name} has the shape {given.shape}. Keep each size below 2**31.")
    return np.asarray(given)


def _result_shape(left: Array, right: Array, c: Array | None) -> tuple[int, ...]:
    batches = {each.shape[0] for each in (left, right) if each.ndim == 3}
    if left.shape[-1] != right.shape[-2] or len(batches - {1}) > 1:
        raise InputError(
            f"cannot multiply op(a), of shape {left.shape}, by op(b), of shape {right.shape}. "
            "Check the shapes, and trans_a and trans_b."
        )
    shape = *(batches - {1} or batches), left.shape[-2], right.shape[-1]
    if c is not None and c.shape not in (shape, shape[-2:]):
        raise InputError(f"c has the shape {c.shape}. Give it the product's, {shape}.")
    return shape


def _check_scalars(kind: ProblemType, alpha: object, beta: object, c: Array | None) -> None:
    for name, value in (("alpha", alpha), ("beta", beta)):
        if kind.is_complex and isinstance(value, numbers.Complex):
            continue
        if not isinstance(value, numbers.Real):
            raise InputError(
                f"{name} is {value!r}. Give a {'real ' * (not kind.is_complex)}number."
            )
        if not kind.dtype.is_float and not (
            float(value).is_integer() and abs(float(value)) <= MAX_SIZE
        ):
            raise InputError(f"{name} is {value}. For int8, give a whole number that fits int32.")
    if beta and c is None:
        raise InputError(f"beta is {beta}, but there is no c. Give c, or leave beta at 0.")
