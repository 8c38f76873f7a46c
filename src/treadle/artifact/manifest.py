"""`manifest.json`: all that a caller must know about the code and weights beside it."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping

from treadle.artifact.formula import Formula, evaluate
from treadle.frozen import frozen
from treadle.ir.dtypes import DType
from treadle.ir.interface import Interface
from treadle.ir.program import ArenaMap, FunctionInfo, TensorInfo
from treadle.targets import MathMode, Target

FORMAT = "treadle"
#: The newest that can be read. A file has the oldest version whose readers can run it.
FORMAT_VERSION = 3
OLDEST_FORMAT_VERSION = 1

#: The members of the zip that the manifest does not name.
MANIFEST = "manifest.json"
WEIGHTS = "weights.bin"


@frozen
class Site:
    """A `LaunchSite` as it is stored."""

    kernel: str
    sources: tuple[str, ...]
    flops: Formula | None
    buffers: tuple[str, ...] = ()
    traffic: Formula | None = None
    reads: tuple[int, ...] = ()
    result: str = ""


@frozen
class Kernel:
    """A `DeviceKernel` as it is stored: `code` and `llvm_ir` name members."""

    name: str
    workgroup: int
    parameters: tuple[tuple[str, bool], ...]
    code: str
    llvm_ir: str


@frozen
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
    #: Without this, `Context.COPY` cannot tell its stream, and Python must serve the entry.
    copy_takes_context: bool = False
    #: For the Vector Engine: the members that hold the LLVM IR of `code`, for the simulator.
    llvm_ir: tuple[str, ...] = ()
    functions: tuple[FunctionInfo[Formula], ...] = ()
    #: For reports alone.
    operators: tuple[tuple[str, int], ...] = ()
    arena: ArenaMap[Formula] | None = None
    #: Sizes that the formulas of `sites` and `arena` know by name, each after those that it needs.
    derived_sizes: tuple[tuple[str, Formula], ...] = ()
    #: The members that hold `Program.attachments`, under their own names.
    attachments: tuple[str, ...] = ()
    state: tuple[TensorInfo, ...] = ()
    interface: Interface | None = None

    @property
    def format_version(self) -> int:
        return 3 if self.interface else 2 if self.state else OLDEST_FORMAT_VERSION

    def all_sizes(self, dimensions: Mapping[str, int]) -> dict[str, int]:
        """The inputs' named dimensions, and the sizes that follow from them."""
        sizes = dict(dimensions)
        for name, definition in self.derived_sizes:
            sizes[name] = evaluate(definition, sizes)
        return sizes

    def to_json(self) -> str:
        fields = {"format": FORMAT, "format_version": self.format_version, **vars(self)}
        return json.dumps(fields, default=_plain, indent=1) + "\n"


def _plain(value: object) -> object:
    if isinstance(value, DType):
        return value.value
    if isinstance(value, frozenset):
        return sorted(value)
    if dataclasses.is_dataclass(value):
        return vars(value)
    raise TypeError(f"a manifest cannot hold {value!r}")
