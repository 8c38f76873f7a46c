"""A whole model in loop IR, with what a caller must know to run it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import field
from typing import TYPE_CHECKING, Generic, TypeVar

from treadle.frozen import frozen
from treadle.ir.dtypes import Array, DType
from treadle.ir.interface import Interface

if TYPE_CHECKING:  # loading an artifact has no use for the loop IR
    from treadle.ir.index import Index
    from treadle.ir.nodes import Function

#: An `Index` in a program, and a formula once it is stored.
Size = TypeVar("Size")


@frozen
class TensorInfo:
    """An input or output. A dimension that is not fixed has a name, or a formula for one."""

    name: str
    dtype: DType
    shape: tuple[int | str, ...]


@frozen
class Parameter(Generic[Size]):
    """A buffer that a function works on in place, or with no shape, a scalar.

    A symbol stands for the integer parameter of its name, or else for the first size or stride
    that is that symbol alone.
    """

    name: str
    dtype: DType
    shape: tuple[Size, ...] | None = None
    #: In elements.
    strides: tuple[Size, ...] = ()
    #: Such a buffer may overlap no other.
    is_written: bool = False
    #: Of the first element, in bytes.
    alignment: int = 1


@frozen
class FunctionInfo(Generic[Size]):
    """A function that is called by name."""

    name: str
    #: The symbol of the code.
    entry: str
    parameters: tuple[Parameter[Size], ...]
    #: The scalars that it gives.
    results: tuple[DType, ...]
    #: What the caller must find not to be negative, and what is wrong if it is.
    requirements: tuple[tuple[Size, str], ...]
    #: Its host code leaves every buffer to its kernels, so a GPU's native runtime can serve it.
    only_launches: bool = False


@frozen
class LaunchSite:
    """One launch of a kernel, for the profiler."""

    kernel: str
    sources: tuple[str, ...]
    #: Floating-point operations by the operators' definitions, over the inputs' named dimensions.
    #: None if it depends on a size that is found in mid-run.
    flops: Index | None
    #: For a device kernel, the name of the tensor behind each pointer among the arguments.
    buffers: tuple[str, ...] = ()
    #: The bytes of its operands and results, over the same dimensions.
    traffic: Index | None = None
    #: The sites whose results it reads.
    reads: tuple[int, ...] = ()
    #: The type of its first result, as text.
    result: str = ""


@frozen
class Tenant(Generic[Size]):
    """A tensor in a slot of the arena, from the launch site `start` until before `stop`."""

    slot: int
    size: Size
    start: int
    stop: int


@frozen
class ArenaMap(Generic[Size]):
    """How a run uses its arena, in bytes, for reports. The code places the slots by itself."""

    #: Of each thread.
    scratch: Size
    slots: tuple[Size, ...]
    tenants: tuple[Tenant[Size], ...]


@frozen
class Weight:
    """A constant. It is packed only when it is written, so that few are in memory at once."""

    offset: int
    #: Gives an array, which may be a view. Its elements are stored in row-major order.
    make: Callable[[], Array]


@frozen
class Program:
    """A model's function, named `abi.ENTRY`, or else `exports`; and all that they need."""

    functions: tuple[Function, ...]
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    #: In order of offset.
    weights: tuple[Weight, ...]
    weight_bytes: int
    #: Each check's message, as the pieces of text before, between and after its numbers.
    checks: tuple[tuple[str, ...], ...]
    sites: tuple[LaunchSite, ...]
    exports: tuple[FunctionInfo[Index], ...] = ()
    #: False for loose functions, which can be compiled and not run.
    is_whole: bool = True
    #: How many nodes of each kind the model had, as it was written.
    operators: tuple[tuple[str, int], ...] = ()
    arena: ArenaMap[Index] | None = None
    #: Modules of LLVM text that a user gave, each with the line of theirs that did.
    imports: Mapping[str, str] = field(default_factory=dict)
    #: The names that a user's code calls and does not define, each with a line that calls it.
    externs: Mapping[str, str] = field(default_factory=dict)
    #: Files that travel in the artifact and that no code reads, such as a tokenizer.
    attachments: Mapping[str, bytes] = field(default_factory=dict)
    #: Tensors that the caller keeps from one call to the next, and that a call updates.
    state: tuple[TensorInfo, ...] = ()
    interface: Interface | None = None
    #: For a site's kernel whose code is shared: the function that is launched in its place.
    stand_ins: Mapping[str, str] = field(default_factory=dict)
