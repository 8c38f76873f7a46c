"""`manifest.json`: all that a caller must know about the code and weights beside it."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from treadle.artifact.formula import Formula, evaluate
from treadle.ir.dtypes import DType
from treadle.ir.program import ArenaMap, FunctionInfo, Parameter, Tenant, TensorInfo
from treadle.targets import Gpu, MathMode, Target

__all__ = ["FORMAT", "FORMAT_VERSION", "MANIFEST", "WEIGHTS", "Kernel", "Manifest", "Site"]

FORMAT = "treadle"
FORMAT_VERSION = 1

#: The members of the zip that the manifest does not name.
MANIFEST = "manifest.json"
WEIGHTS = "weights.bin"


@dataclass(frozen=True)
class Site:
    """A `LaunchSite` as it is stored."""

    kernel: str
    sources: tuple[str, ...]
    flops: Formula | None
    buffers: tuple[str, ...] = ()
    traffic: Formula | None = None
    reads: tuple[int, ...] = ()
    result: str = ""


@dataclass(frozen=True)
class Kernel:
    """A `DeviceKernel` as it is stored: `code` and `llvm_ir` name members."""

    name: str
    workgroup: int
    parameters: tuple[tuple[str, bool], ...]
    code: str
    llvm_ir: str


@dataclass(frozen=True)
class Manifest:
    abi_version: int
    #: The symbol of the model. It is empty if there are only named functions.
    entry: str
    target: Target
    math: MathMode
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    checks: tuple[tuple[str, ...], ...]
    sites: tuple[Site, ...]
    weight_bytes: int
    #: The members that hold the model's object files, and the native runtime's.
    code: tuple[str, ...]
    support: tuple[str, ...]
    #: For a GPU: its kernels, and the machine that `code` is for. There is then no `support`.
    kernels: tuple[Kernel, ...] = ()
    host_triple: str | None = None
    #: For the Vector Engine: the members that hold the LLVM IR of `code`, for the simulator.
    llvm_ir: tuple[str, ...] = ()
    functions: tuple[FunctionInfo[Formula], ...] = ()
    #: For reports alone.
    operators: tuple[tuple[str, int], ...] = ()
    arena: ArenaMap[Formula] | None = None
    #: Sizes that the formulas of `sites` and `arena` know by name, each after those that it needs.
    derived_sizes: tuple[tuple[str, Formula], ...] = ()

    def all_sizes(self, dimensions: Mapping[str, int]) -> dict[str, int]:
        """The inputs' named dimensions, and the sizes that follow from them."""
        sizes = dict(dimensions)
        for name, definition in self.derived_sizes:
            sizes[name] = evaluate(definition, sizes)
        return sizes

    def to_json(self) -> str:
        fields = {"format": FORMAT, "format_version": FORMAT_VERSION, **vars(self)}
        return json.dumps(fields, default=_plain, indent=1) + "\n"

    @staticmethod
    def from_data(data: dict[str, Any]) -> Manifest:
        """Raises `KeyError`, `TypeError` or `ValueError` if the data has another form."""
        return Manifest(
            abi_version=data["abi_version"],
            entry=data["entry"],
            target=_target(data["target"]),
            math=data["math"],
            inputs=tuple(map(_tensor, data["inputs"])),
            outputs=tuple(map(_tensor, data["outputs"])),
            checks=tuple(map(tuple, data["checks"])),
            sites=tuple(map(_site, data["sites"])),
            weight_bytes=data["weight_bytes"],
            code=tuple(data["code"]),
            support=tuple(data["support"]),
            kernels=tuple(map(_kernel, data.get("kernels", ()))),
            host_triple=data.get("host_triple"),
            llvm_ir=tuple(data.get("llvm_ir", ())),
            functions=tuple(map(_function, data.get("functions", ()))),
            operators=tuple(map(tuple, data.get("operators", ()))),
            arena=_arena(data["arena"]) if data.get("arena") else None,
            derived_sizes=tuple(map(tuple, data.get("derived_sizes", ()))),
        )


def _target(data: dict[str, Any]) -> Target:
    if gpu := data.get("gpu"):
        gpu = Gpu(**{**gpu, "matrix_instructions": tuple(gpu["matrix_instructions"])})
    return Target(**{**data, "features": frozenset(data["features"]), "gpu": gpu})


def _site(data: dict[str, Any]) -> Site:
    lists = {name: tuple(data.get(name, ())) for name in ("sources", "buffers", "reads")}
    return Site(**{**data, **lists})


def _arena(data: dict[str, Any]) -> ArenaMap[Formula]:
    tenants = tuple(Tenant(**each) for each in data["tenants"])
    return ArenaMap(data["scratch"], tuple(data["slots"]), tenants)


def _kernel(data: dict[str, Any]) -> Kernel:
    return Kernel(**{**data, "parameters": tuple(map(tuple, data["parameters"]))})


def _tensor(data: dict[str, Any]) -> TensorInfo:
    return TensorInfo(data["name"], DType(data["dtype"]), tuple(data["shape"]))


def _function(data: dict[str, Any]) -> FunctionInfo[Formula]:
    parameters = tuple(
        Parameter(
            each["name"],
            DType(each["dtype"]),
            None if each["shape"] is None else tuple(each["shape"]),
            tuple(each["strides"]),
            each["is_written"],
            each["alignment"],
        )
        for each in data["parameters"]
    )
    results = tuple(map(DType, data["results"]))
    requirements = tuple((room, cause) for room, cause in data["requirements"])
    return FunctionInfo(data["name"], data["entry"], parameters, results, requirements)


def _plain(value: object) -> object:
    if isinstance(value, DType):
        return value.value
    if isinstance(value, frozenset):
        return sorted(value)
    if dataclasses.is_dataclass(value):
        return vars(value)
    raise TypeError(f"a manifest cannot hold {value!r}")
