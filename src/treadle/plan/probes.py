"""Copies of a model's inner tensors, taken as each is made, so that each kernel can be checked.

Only the host function changes. The kernels, their layouts and their memory are the real ones.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from treadle.frozen import frozen
from treadle.graph.nodes import Node, Value
from treadle.ir import index as ix
from treadle.ir.buffer import dense_strides
from treadle.ir.dtypes import Array
from treadle.ir.index import Shape, Symbol
from treadle.kernels.group import Group
from treadle.plan.sizes import bytes_spanned


@frozen
class Probe:
    """A further output of the program: a tensor's memory, from its first element to its last."""

    value: Value
    #: What made the tensor: a kernel, or a branch or a loop with all of its kernels.
    step: Group | Node
    sites: range
    strides: Shape
    #: The vector that the program gives.
    memory: Value

    @staticmethod
    def of(value: Value, step: Group | Node, sites: range) -> Probe:
        if isinstance(step, Group):
            strides = dense_strides(step.wholes.get(value, value.shape), step.minor[value])
            count = bytes_spanned(step, value) // value.dtype.size
        else:
            strides, count = dense_strides(value.shape), ix.product(value.shape)
        return Probe(value, step, sites, strides, Value(value.dtype, (count,)))

    def tensor(self, memory: Array, sizes: Mapping[Symbol, int]) -> Array | None:
        """None if the program and its reader disagree on a size."""
        if memory.size != ix.evaluate(self.memory.shape[0], sizes):
            return None
        shape = [ix.evaluate(size, sizes) for size in self.value.shape]
        strides = [ix.evaluate(stride, sizes) * memory.itemsize for stride in self.strides]
        bits = memory.view(f"u{memory.itemsize}")
        return np.ndarray(shape, bits.dtype, bits, 0, strides).view(memory.dtype)
