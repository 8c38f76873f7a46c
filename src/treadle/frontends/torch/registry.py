"""The table of ATen operators.

An operator is a function over `graph.ops`. It takes a `Result`, and then ATen's own arguments, with
tensors as values and symbolic integers as indices. The importer gives what it returns the dtype
that PyTorch inferred, so it may compute in a wider one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import torch
from torch.utils._pytree import tree_leaves

from treadle.frontends.torch.tensors import element_type
from treadle.graph import ops
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType
from treadle.ir.index import Shape

#: One that is None is refused if the graph reads it.
Results: TypeAlias = Value | Sequence[Value | None]
Function = TypeVar("Function", bound=Callable[..., Results])


@dataclass(frozen=True)
class Result:
    """What PyTorch inferred of a node's result, or of the first of several."""

    dtype: DType
    shape: Shape
    #: Whether the graph reads any result but the first.
    wants_more: bool = False
    #: The node's own, if it draws random numbers and the model takes a seed.
    seed: Value | None = None

    @property
    def wide(self) -> DType:
        """As in PyTorch, a formula takes f16 and bf16 through f32."""
        return DType.f32 if self.dtype in (DType.f16, DType.bf16) else self.dtype


#: By "NAME.OVERLOAD", or by "NAME" for all of its overloads.
OPERATORS: dict[str, Callable[..., Results]] = {}

#: The overloads whose functions find the sizes that data decide. Their `Result` has no shape.
SIZED_BY_DATA = frozenset(
    f"aten.{name}"
    for name in (
        "index.Tensor",
        "masked_select.default",
        "nonzero.default",
        "repeat_interleave.Tensor",
    )
)

#: PyTorch spells these in the operators here, as it does all that are outside its core set.
_ALSO_DECOMPOSED = (
    "_adaptive_avg_pool2d",
    "_addmm_activation",
    "_batch_norm_no_update",
    "_batch_norm_with_update_functional",
    "_fused_rms_norm",
    "_native_batch_norm_legit_functional",
    "_weight_norm_interface",
    "addmv",
    "as_strided_copy",
    "cudnn_batch_norm",
    "dist",
    "grid_sampler_2d",
    "ldexp",
    "linalg_vector_norm",
    "miopen_batch_norm",
    "narrow_copy",
    "native_batch_norm",
    "permute_copy",
    "reflection_pad1d",
    "reflection_pad2d",
    "replication_pad1d",
    "replication_pad2d",
    "tril_indices",
    "triu_indices",
    "unbind_copy",
    "upsample_bicubic2d",
    "upsample_bilinear2d",
    "upsample_linear1d",
    "upsample_nearest1d",
    "upsample_nearest2d",
    "upsample_nearest3d",
    "upsample_trilinear3d",
    "view_copy",
)


def aten(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register


def find_operator(target: Any) -> Callable[..., Results] | None:
    namespace, _, name = str(target).partition(".")
    if namespace not in ("aten", "prims"):
        return None
    return OPERATORS.get(name) or OPERATORS.get(name.partition(".")[0])


@functools.cache
def decompositions() -> dict[Any, Any]:
    """How PyTorch is to rewrite the operators that have no function here."""
    from torch._decomp import core_aten_decompositions, get_decompositions

    more = get_decompositions([getattr(torch.ops.aten, name) for name in _ALSO_DECOMPOSED])
    table = {**dict(core_aten_decompositions().items()), **more}
    table = {target: rule for target, rule in table.items() if not find_operator(target)}
    return {**table, torch.ops.aten.convolution.default: _fix_window}


def _fix_window(x: Any, weights: Any, bias: Any, *settings: Any) -> Any:
    """A kernel is compiled for one window. PyTorch guards the sizes that are read here."""
    for size in tree_leaves([list(weights.shape[2:]), settings]):
        int(size)
    return NotImplemented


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
