"""One run of a GPU's artifact as JSON data, from which another program can replay it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from treadle.artifact import Artifact
from treadle.artifact.manifest import WEIGHTS
from treadle.errors import InputError, TargetError
from treadle.ir import abi
from treadle.ir.device import Device, DeviceKernel, Span
from treadle.ir.dtypes import Array
from treadle.runtime import Signature, check_device, open_device
from treadle.runtime.device_executable import DeviceExecutable

VERSION = 1


def trace_launches(
    artifact: Artifact, inputs: Mapping[str, Any], device: str | None = None
) -> dict[str, Any]:
    """Kernels run only if their results steer the model: on `device`, or else in the simulator."""
    target = artifact.manifest.target
    if not target.family.has_own_memory:
        raise TargetError(
            f"only a GPU's launches can be traced, but the target is {target.name!r}. "
            "Give a GPU's target, or see the kernels with `treadle run --profile`."
        )
    if artifact.manifest.functions:
        raise InputError("only a model's launches can be traced. Use --dump-code ir for functions.")
    check_device(device, target)
    arrays = Signature(artifact.manifest.inputs).bind(inputs)[0]
    try:
        return _Tracer(artifact, _Idle()).trace(arrays)
    except _NeedsResults:
        return _Tracer(artifact, open_device(device or "sim", target)).trace(arrays)


class _Tracer(DeviceExecutable):
    def __init__(self, artifact: Artifact, device: Device) -> None:
        super().__init__(artifact, device)
        self._code = {kernel.name: kernel for kernel in artifact.manifest.kernels}
        #: The name, address and size of each buffer. A later one may take an earlier one's place.
        self._buffers = [("weights", self._weights, artifact.weights.size)]
        self._tensors: list[dict[str, Any]] = []
        self._steps: list[dict[str, Any]] = []

    def trace(self, inputs: Sequence[Array]) -> dict[str, Any]:
        self.run(inputs)
        infos = *self._manifest.inputs, *self._manifest.outputs
        tensors = [
            {"name": info.name, "dtype": info.dtype.value, **place}
            for info, place in zip(infos, self._tensors, strict=True)
        ]
        buffers = [{"name": name, "bytes": size} for name, _, size in self._buffers]
        buffers[0]["contents"] = WEIGHTS
        return {
            "format": "treadle-launches",
            "version": VERSION,
            "target": self._manifest.target.name,
            "buffers": buffers,
            "inputs": tensors[: len(inputs)],
            "steps": self._steps,
            "outputs": tensors[len(inputs) :],
        }

    def _input(self, array: Array) -> tuple[int, ...]:
        words = super()._input(array)
        self._tensors.append({"shape": list(array.shape), **self._place(words[0])})
        return words

    def _output(self, address: int, shape: Sequence[int], dtype: np.dtype[np.generic]) -> Array:
        self._tensors.append({"shape": list(shape), **self._place(address)})
        return np.empty(0, dtype)

    def _reserve(self, size: int) -> int:
        self._buffers.append(("arena", super()._reserve(size), size))
        return self._buffers[-1][1]

    def _allocate(self, size: int) -> int:
        self._buffers.append((f"block{len(self._buffers)}", super()._allocate(size), size))
        return self._buffers[-1][1]

    def _copy(self, address: int, source: int, size: int) -> None:
        super()._copy(address, source, size)
        places = {"to": self._place(address), "from": self._place(source)}
        self._steps.append({"kind": "copy", **places, "bytes": size})

    def _read(self, address: int, size: int) -> int:
        value = super()._read(address, size)
        self._steps.append({"kind": "read", **self._place(address), "bytes": size, "value": value})
        return value

    def _launch(self, site: int, workgroups: int, arguments: Sequence[Span | int]) -> None:
        super()._launch(site, workgroups, arguments)
        kernel = self._code[self._manifest.sites[site].kernel]
        launch: dict[str, Any] = {
            "kind": "launch",
            "code": kernel.code,
            "symbol": kernel.name,
            "grid": [workgroups, 1, 1],
            "block": [kernel.workgroup, 1, 1],
            "arguments": list(map(self._argument, arguments)),
            "sources": list(self._manifest.sites[site].sources),
        }
        if self._kernels[kernel.name].takes_table:
            launch["takes_table"] = True
        self._steps.append(launch)

    def _argument(self, argument: Span | int) -> dict[str, Any]:
        if isinstance(argument, int):
            return {"value": argument}
        return {**self._place(argument.address), "bytes": argument.size, "tensor": argument.name}

    def _place(self, address: int) -> dict[str, Any]:
        """An empty tensor may lie at the very end of its buffer."""
        return next(
            {"buffer": name, "offset": address - start}
            for past_the_end in (0, 1)
            for name, start, size in reversed(self._buffers)
            if start <= address < start + max(size, 1) + past_the_end
        )


class _NeedsResults(Exception):
    """The model branches on, or takes a size from, what a kernel computed."""


class _Idle:
    """A device that hands out addresses and computes nothing."""

    def __init__(self) -> None:
        self._end = abi.ALIGNMENT

    def allocate(self, size: int) -> int:
        address = self._end
        self._end += size + -size % abi.ALIGNMENT
        return address

    def download(self, host_address: int, address: int, size: int) -> None:
        raise _NeedsResults

    def load(self, kernels: Sequence[DeviceKernel]) -> None: ...

    def free(self, address: int) -> None: ...

    def upload(self, address: int, host_address: int, size: int) -> None: ...

    def copy(self, address: int, source: int, size: int) -> None: ...

    def launch(self, kernel: str, workgroups: int, arguments: Sequence[Span | int]) -> None: ...

    def synchronize(self) -> None: ...

    def close(self) -> None: ...
