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

    @property
    def wide(self) -> DType:
        """As in PyTorch, a formula takes f16 and bf16 through f32."""
        return DType.f32 if self.dtype in (DType.f16, DType.bf16) else self.dtype


#: By "NAME.OVERLOAD", or by "NAME" for all of its overloads.
OPERATORS: dict[str, Callable[..., Results]] = {}

#: PyTorch spells these in the operators here, as it does all that are outside its core set.
_ALSO_DECOMPOSED = (
    "_adaptive_avg_pool2d",
    "_fused_rms_norm",
    "_weight_norm_interface",
    "cudnn_batch_norm",
    "grid_sampler_2d",
    "linalg_vector_norm",
    "miopen_batch_norm",
    "reflection_pad1d",
    "reflection_pad2d",
    "replication_pad1d",
    "replication_pad2d",
    "upsample_bicubic2d",
    "upsample_bilinear2d",
    "upsample_linear1d",
    "upsample_nearest1d",
    "upsample_nearest2d",
    "upsample_nearest3d",
    "upsample_trilinear3d",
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
    return {target: rule for target, rule in table.items() if not find_operator(target)}


def as_value(operand: ops.Operand, dtype: DType) -> Value:
    if isinstance(operand, Value):
        return ops.cast(operand, dtype)
    if isinstance(operand, bool | int | float):
        # Through a wide type, so that a number out of range wraps or overflows as in PyTorch.
        wide = DType.f64 if isinstance(operand, float) else DType.i64
        return ops.cast(ops.scalar(operand, wide), dtype)
    return ops.scalar(operand, dtype)
