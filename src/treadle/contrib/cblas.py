"""A matrix product by the installed CBLAS library."""

from __future__ import annotations

from typing import Any

from treadle import te
from treadle.runtime.blas import MATMUL


def matmul(
    lhs: te.Tensor, rhs: te.Tensor, transa: bool = False, transb: bool = False, **kwargs: Any
) -> Any:
    """An extern, to which `kwargs` go."""
    shape = lhs.shape[bool(transa)], rhs.shape[not transb]
    return te.extern(
        shape,
        [lhs, rhs],
        lambda ins, outs: te.call_packed(MATMUL, *ins, *outs, transa, transb),
        **{"name": "C", **kwargs},
    )
