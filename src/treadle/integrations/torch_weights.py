"""Notices when frozen weights have changed after all."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence

import numpy as np
import torch

from treadle.frontends.torch.tensors import to_array
from treadle.ir.dtypes import Array

#: Weights up to this size, in all, are compared whole: that takes some tens of microseconds.
WHOLE_BYTES = 1 << 20
#: Of each tensor of a larger model. Each costs a cache miss on every call.
SAMPLES = 8

_count_of_writes = operator.attrgetter("_version")


class WeightWatch:
    """PyTorch counts a tensor's writes, but not those through `.data` or NumPy.

    So the elements themselves are compared too, as far as a call can afford. On a GPU it cannot.
    """

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        arrays = [to_array(weight) for weight in weights if not weight.is_cuda]
        self._kept = [weight.detach() for weight in weights if weight.is_cuda]
        is_small = sum(array.nbytes for array in arrays) <= WHOLE_BYTES
        # These views also keep the memory, so that its address cannot come to mean another.
        self._views = arrays if is_small else [_sample(array) for array in arrays]
        self._contents = [*map(np.ndarray.tobytes, self._views)]
        self._has_count = [not weight.is_inference() for weight in weights]
        self._stamps = self._stamps_of(weights)

    def is_current(self, weights: Sequence[torch.Tensor]) -> bool:
        # A view may be read only while the tensor still has that memory.
        if self._stamps_of(weights) != self._stamps:
            return False
        return [*map(np.ndarray.tobytes, self._views)] == self._contents

    def _stamps_of(self, weights: Sequence[torch.Tensor]) -> list[int]:
        counted = itertools.compress(weights, self._has_count)
        return [*map(torch.Tensor.data_ptr, weights), *map(_count_of_writes, counted)]


def _sample(array: Array) -> Array:
    """A view of a few elements from all over the array."""
    in_memory_order = array.transpose(np.argsort(array.strides)[::-1])
    while not in_memory_order.flags.c_contiguous:
        in_memory_order = in_memory_order[0, ...]
    # An odd step does not stay in one column.
    return in_memory_order.reshape(-1)[:: in_memory_order.size // SAMPLES | 1]
