"""The table of ATen operators.

An operator is a function over `graph.ops`. It takes a `Result`, and then ATen's own arguments, with
tensors as values and symbolic integers as indices. The importer gives what it returns the dtype
that PyTorch inferred, so it may compute in a wider one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import torch

from treadle.frontends.torch.tensors import element_type
from treadle.frozen import frozen
from treadle.graph import ops
from treadle.graph.formulas.fourier import Complex
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType
from treadle.ir.index import Shape

#: One that is None is refused if the graph reads it.
Results: TypeAlias = Value | Complex | Sequence[Value | Complex | None]
Function = TypeVar("Function", bound=Callable[..., Results])


@frozen
class Result:
    """What PyTorch inferred of a node's result, or of the first of several."""

    dtype: DType
    shape: Shape
    #: Whether the graph reads any result but the first.
    wants_more: bool = False
    #: The node's own, if it draws random numbers and the model takes a seed.
    seed: Value | None = None
    #: If so, `dtype` is that of each part.
    is_complex: bool = False

    @property
    def wide(self) -> DType:
        """As in PyTorch, a formula takes f16 and bf16 through f32."""
        return DType.f32 if self.dtype in (DType.f16, DType.bf16) else self.dtype


#: By "NAME.OVERLOAD", or by "NAME" for all of its overloads.
OPERATORS: dict[str, Callable[..., Results]] = {}
#: Those for nodes that take or give complex tensors, each of which is a `Complex`.
_ON_COMPLEX: dict[str, Callable[..., Results]] = {}

#: The overloads whose functions find the sizes that data decide. Their `Result` has no shape.
SIZED_BY_DATA = frozenset(
    f"aten.{name}"
    for name in (
        "_unique.default",
        "_unique2.default",
        "bincount.default",
        "index.Tensor",
        "masked_select.default",
        "nonzero.default",
        "repeat_interleave.Tensor",
        "select.int",
        "slice.Tensor",
        "unique_consecutive.default",
        "unique_dim.default",
    )
)


def aten(
    *names: str, table: dict[str, Callable[..., Results]] = OPERATORS
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        table.update(dict.fromkeys(names, function))
        return function

    return register


def on_complex(*names: str) -> Callable[[Function], Function]:
    return aten(*names, table=_ON_COMPLEX)


def find_operator(target: Any, *, is_complex: bool = False) -> Callable[..., Results] | None:
    namespace, _, name = str(target).partition(".")
    if namespace not in ("aten", "prims"):
        return None
    table = _ON_COMPLEX if is_complex else OPERATORS
    return table.get(name) or table.get(name.partition(".")[0])


def require_all(holds: Value, message: str) -> None:
    """Makes sure, on every run, that all the elements of a tensor are true."""
    whole = ops.cast(ops.reduce_all(ops.cast(holds, DType.bool_), "min"), DType.i64)
    ops.require(ops.read_size(whole, "holds", 0, 1), "eq", 1, message)


def as_value(operand: ops.Operand, dtype: DType) -> Value:
    if isinstance(operand, Value):
        return ops.cast(operand, dtype)
    if isinstance(operand, bool | int | float):
        # Through a wide type, so that a number out of range wraps or overflows as in PyTorch.
        wide = DType.f64 if isinstance(operand, float) else DType.i64
        return ops.cast(ops.scalar(operand, wide), dtype)
    return ops.scalar(operand, dtype)


def promoted(a: ops.Operand, b: ops.Operand) -> DType:
    """The type in which PyTorch compares two operands."""
    return element_type(torch.result_type(_stand_in(a), _stand_in(b)))


def _stand_in(operand: ops.Operand) -> object:
    """Something of PyTorch's that promotes as the operand does."""
    if isinstance(operand, Value):
        shape = (0,) if operand.shape else ()
        return torch.empty(shape, dtype=getattr(torch, operand.dtype.value))
    return operand if isinstance(operand, float | int) else 0


def with_an_axis(x: Value) -> Value:
    """PyTorch lets a scalar stand for a vector wherever an operator takes `dim`."""
    return x if x.shape else ops.reshape(x, [1])
