"""The tensors that a model keeps between calls, in the host's memory or a GPU's."""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from treadle.errors import InputError
from treadle.ir.device import Device
from treadle.ir.dtypes import Array
from treadle.ir.program import TensorInfo
from treadle.runtime.inputs import Signature
from treadle.runtime.state_memory import DeviceBlock, HostBlock, Move

#: Each tensor starts a line of memory, on any machine.
_ALIGNMENT = 256


class State:
    """One instance of a model's state, from `Module.state`. Calls that use it take turns."""

    def __init__(
        self, tensors: Sequence[TensorInfo], sizes: Mapping[str, int], device: Device | None
    ) -> None:
        self._tensors, self._device, self._lock = tensors, device, threading.Lock()
        self._names = {n: None for info in tensors for n in info.shape if isinstance(n, str)}
        if missing := [name for name in self._names if name not in sizes]:
            raise InputError(
                f"the state's dimension {missing[0]!r} is open. Give its size by name."
            )
        self._layout = _Layout(tensors, self._checked(sizes), device)

    @property
    def sizes(self) -> dict[str, int]:
        """Of its open dimensions."""
        return dict(self._layout.sizes)

    @property
    def nbytes(self) -> int:
        """The memory that it takes, which is on the GPU if the module is."""
        return self._layout.starts[-1]

    def resize(self, **sizes: int) -> None:
        """Changes open dimensions. Elements keep their indices, and new ones are zero.

        It copies the state, so grow it by a share of its size and not by a fixed step.
        """
        with self._lock:
            old = self._layout
            if (wanted := old.sizes | self._checked(sizes)) == old.sizes:
                return
            new = _Layout(self._tensors, wanted, self._device)
            new.block.take_over(old.block.address, new.moves_from(old), lambda: self._become(new))

    def __getitem__(self, name: str) -> Array:
        """A copy of one tensor."""
        with self._lock:
            number, layout = self._number(name), self._layout
            array = np.empty(layout.shapes[number], self._tensors[number].dtype.numpy)
            layout.block.read(layout.starts[number], array)
            return array

    def __setitem__(self, name: str, value: Any) -> None:
        with self._lock:
            number, layout = self._number(name), self._layout
            info = TensorInfo(name, self._tensors[number].dtype, layout.shapes[number])
            layout.block.write(layout.starts[number], Signature([info]).bind({name: value})[0][0])

    def __repr__(self) -> str:
        return f"<treadle.State of {self.nbytes} bytes, with {self.sizes}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise InputError("a state cannot be copied or pickled. Copy its tensors, by name.")

    @contextmanager
    def held(
        self, tensors: Sequence[TensorInfo], device: Device | None, dimensions: Mapping[str, int]
    ) -> Iterator[Sequence[int]]:
        """For `Module`: the words of the ABI, for one call whose inputs have these dimensions."""
        if device is not self._device or (
            tensors is not self._tensors and tensors != self._tensors
        ):
            raise InputError("the state is another module's. Make one with this module's state().")
        with self._lock:
            for name, size in self._layout.sizes.items():
                if dimensions.get(name, size) != size:
                    raise InputError(
                        f"the dimension {name!r} is {dimensions[name]} in the inputs, but {size} "
                        "in the state. Give both the same size."
                    )
            yield self._layout.words

    def _become(self, layout: _Layout) -> None:
        self._layout = layout

    def _checked(self, sizes: Mapping[str, int]) -> dict[str, int]:
        for name, size in sizes.items():
            if name not in self._names:
                raise InputError(f"the state has no dimension {name!r}. It has {[*self._names]}.")
            if isinstance(size, bool) or not isinstance(size, int | np.integer) or size < 0:
                raise InputError(f"{name} must be a whole number of at least 0, not {size!r}.")
        return {name: int(size) for name, size in sizes.items()}

    def _number(self, name: str) -> int:
        names = [info.name for info in self._tensors]
        if name not in names:
            raise InputError(f"the state has no tensor {name!r}. It has {names}.")
        return names.index(name)


class _Layout:
    """All the tensors lie in one block, which can then have huge pages."""

    def __init__(
        self, tensors: Sequence[TensorInfo], sizes: dict[str, int], device: Device | None
    ) -> None:
        self.sizes, self._items = sizes, [info.dtype.size for info in tensors]
        self.shapes = [
            tuple(sizes[n] if isinstance(n, str) else n for n in info.shape) for info in tensors
        ]
        lengths = (math.prod(shape) * n for shape, n in zip(self.shapes, self._items, strict=True))
        self.starts = [0, *itertools.accumulate(n + -n % _ALIGNMENT for n in lengths)]
        size = self.starts[-1]
        self.block = DeviceBlock(device, size) if device else HostBlock(size)
        self.words = [
            word
            for start, shape in zip(self.starts, self.shapes, strict=False)
            for word in (self.block.address + start, *shape)
        ]

    def moves_from(self, old: _Layout) -> Iterator[Move]:
        """Each run of elements that both have, in order."""
        for n, (after, before) in enumerate(zip(self.shapes, old.shapes, strict=True)):
            common = tuple(map(min, after, before))
            if 0 in common:
                continue
            axis = max((a for a in range(len(after)) if after[a] != before[a]), default=0)
            size = math.prod(common[axis:]) * self._items[n]
            for at in np.ndindex(common[:axis]):
                yield self._offset(n, at), old._offset(n, at), size

    def _offset(self, number: int, at: tuple[int, ...]) -> int:
        shape = self.shapes[number]
        elements = sum(i * math.prod(shape[axis + 1 :]) for axis, i in enumerate(at))
        return self.starts[number] + elements * self._items[number]
