"""A case's graph, built together with its seeded inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from treadle.graph import builder, ops
from treadle.graph.nodes import Model, Value
from treadle.ir.dtypes import Array, DType
from treadle.ir.index import Index, Symbol

Results: TypeAlias = Value | Sequence[Value]


class Tensors:
    """Hands out the operands of one graph. Floats have the `dtype`."""

    def __init__(self, dtype: DType) -> None:
        self.dtype, self.random = dtype, np.random.default_rng(0)
        self.inputs: dict[Value, Array] = {}
        self._sizes: dict[Index, int] = {}

    def open(self, size: int) -> Symbol:
        """A dimension that the compiler is not told."""
        symbol = Symbol(f"n{len(self._sizes)}")
        self._sizes[symbol] = size
        return symbol

    def given(self, array: Array, shape: Sequence[Index] | None = None) -> Value:
        value = Value(DType.of(array), tuple(shape or array.shape))
        self.inputs[value] = array
        return value

    def floats(self, *shape: Index) -> Value:
        numbers = self.random.standard_normal(self._known(shape), np.float32)
        return self.given(numbers.astype(self.dtype.numpy), shape)

    def integers(self, limit: int, *shape: Index, dtype: DType = DType.i64) -> Value:
        """From 0 up to the limit."""
        numbers = self.random.integers(0, limit, self._known(shape))
        return self.given(numbers.astype(dtype.numpy), shape)

    def weights(self, *shape: int) -> Value:
        """A constant, small enough that sums of its products stay within f16's range."""
        numbers = self.random.standard_normal(shape, np.float32) / math.prod(shape) ** 0.25
        return ops.constant(numbers.astype(self.dtype.numpy))

    def _known(self, shape: Sequence[Index]) -> list[int]:
        return [size if isinstance(size, int) else self._sizes[size] for size in shape]


def model_of(recipe: Callable[[Tensors], Results], dtype: DType) -> tuple[Model, dict[str, Array]]:
    """The graph, and its inputs."""
    tensors = Tensors(dtype)
    with builder.building() as building, builder.sourced("selftest"):
        made = recipe(tensors)
    results = (made,) if isinstance(made, Value) else tuple(made)
    inputs = {f"x{n}": array for n, array in enumerate(tensors.inputs.values())}
    graph = building.finish(tuple(tensors.inputs), results)
    return Model(graph, tuple(inputs), tuple(f"y{n}" for n in range(len(results)))), inputs
