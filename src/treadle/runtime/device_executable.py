"""An artifact for a GPU, whose entry calls back into Python for each launch.

That suits the simulator, a trace, and named functions whose host code uses the buffers too. On a
real GPU, a function that only launches kernels goes to a native queue.
"""

from __future__ import annotations

import ctypes
import itertools
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
from numpy.lib.stride_tricks import as_strided

from treadle.artifact import Artifact
from treadle.errors import ArtifactError, Error, InputError
from treadle.ir import abi
from treadle.ir.abi import Context
from treadle.ir.device import Device, Span
from treadle.ir.dtypes import Array
from treadle.runtime.arguments import Arguments
from treadle.runtime.callbacks import Services, function_of, serving
from treadle.runtime.device_memory import DeviceMemory
from treadle.runtime.dlpack import Outline
from treadle.runtime.drivers import Driver
from treadle.runtime.executable import failure
from treadle.runtime.library import Library
from treadle.runtime.mirrors import Mirrors
from treadle.runtime.queues import Loaded, Queue
from treadle.targets import host

_WORD = ctypes.c_int64


class DeviceExecutable:
    """Takes over a device. Runs from several threads take turns, since they share one arena."""

    def __init__(self, artifact: Artifact, device: Device) -> None:
        manifest = artifact.manifest
        self.device, self._manifest, self._memory = device, manifest, DeviceMemory(device)
        self._closing = ExitStack()
        # Not at exit, when the driver may have gone already.
        weakref.finalize(self, _close, self._closing, self._memory, device).atexit = False
        self._library = host_code(artifact)
        self._kernels = {kernel.name: kernel for kernel in artifact.kernels}
        self._lock = threading.Lock()
        self._profile: Array | None = None
        device.load(artifact.kernels)
        self._weights = self._memory.allocate_lasting(artifact.weights.size)
        self._upload(self._weights, artifact.weights)
        self._queue: Queue | None = None
        if isinstance(device, Driver) and any(each.only_launches for each in manifest.functions):
            loaded = Loaded(device, manifest, artifact.kernels, self._weights)
            self._queue = loaded.new_queue(device.api.default_stream)
            self._closing.callback(self._queue.close)

    def run(
        self, inputs: Sequence[Array], profile: Array | None = None, state: Sequence[int] = ()
    ) -> dict[str, Array]:
        """`inputs` come from `Signature.bind`. `profile` has two i64 for each launch site."""
        with self._lock:
            self._profile = profile
            try:
                given = [word for each in inputs for word in self._input(each)] + [*state]
                count = sum(1 + len(info.shape) for info in self._manifest.outputs)
                stream, outputs = iter(self._call(self._manifest.entry, given, count)), {}
                for info in self._manifest.outputs:
                    address, *shape = itertools.islice(stream, 1 + len(info.shape))
                    outputs[info.name] = self._output(address, shape, info.dtype.numpy)
                return outputs
            finally:
                self._memory.end_run()

    def call(self, arguments: Arguments, profile: Array | None = None) -> list[np.generic]:
        """Runs a named function. The host's arrays are copied, and back if it writes them."""
        with self.repeatable(arguments, profile) as call:
            return call()

    @contextmanager
    def repeatable(
        self, arguments: Arguments, profile: Array | None = None
    ) -> Iterator[Callable[[], list[np.generic]]]:
        """Gives the call, to be made any number of times while the buffers stay on the device."""
        function, words = arguments.function, list(arguments.words)

        def call() -> list[np.generic]:
            if self._queue and function.only_launches and profile is None:
                self._queue.run(self._library.address(function.entry), words, (), None)
                self._queue.deliver(())
                return []
            outputs = self._call(function.entry, words, len(function.results))
            return arguments.results(np.array(outputs, np.int64).tobytes())

        with self._lock:
            self._profile = profile
            try:
                for at, (parameter, array) in arguments.buffers.items():
                    span = _span_of(array, function.name, parameter.name)
                    if not isinstance(array, Outline):
                        words[at] = self._input(span)[0]
                    elif not span.size:
                        words[at] = self._allocate(0)
                    elif words[at] % abi.ALIGNMENT:
                        raise InputError(
                            f"cannot call {function.name}: {parameter.name} is on the GPU, and not "
                            f"aligned to {abi.ALIGNMENT} bytes. Give a copy of it."
                        )
                    else:
                        self._memory.borrowed[words[at]] = span.nbytes
                yield call
                for at, (parameter, array) in arguments.buffers.items():
                    if parameter.is_written and not isinstance(array, Outline):
                        shape = _span_of(array, function.name, parameter.name).shape
                        # What lies between the elements is not the function's to write.
                        span = self._output(words[at], shape, array.dtype)
                        array[...] = as_strided(span, array.shape, array.strides)
            finally:
                self._memory.end_run()

    def _call(self, entry: str, inputs: Sequence[int], output_words: int) -> list[int]:
        """Runs an entry, and waits for the device."""
        mirrors = Mirrors(self.device, self._memory)
        services: Services = {
            Context.PARALLEL_FOR: (5, lambda _, __, *rest: self._site(mirrors, *rest)),
            Context.RESERVE: (2, lambda _, size: self._reserve(size)),
            Context.ALLOCATE: (2, lambda _, size: self._allocate(size)),
            Context.FREE: (2, lambda _, block: mirrors.free(block)),
            Context.COPY: (3, self._copy),
            Context.READ: (3, lambda _, *place: self._read(*place)),
            Context.MAP: (3, lambda _, *place: mirrors.map(*place)),
        }
        given, results = (_WORD * len(inputs))(*inputs), (_WORD * output_words)()
        code = function_of(4)(self._library.address(entry))
        with serving(services) as context:
            context[Context.THREADS] = 1
            lists = map(ctypes.addressof, (given, results))
            status = code(ctypes.addressof(context), self._weights, *lists)
        if raised := self._library.raised.pop(ctypes.addressof(context), None):
            self.device.synchronize()
            raise raised
        if status != abi.OK:
            self.device.synchronize()  # The caller may then free its tensors.
            raise failure(self._manifest, status, context[Context.FIRST_DETAIL :])
        mirrors.flush()
        self.device.synchronize()
        return list(results)

    def _input(self, array: Array) -> tuple[int, ...]:
        address = self._allocate(array.nbytes)
        self._upload(address, array)
        return address, *array.shape

    def _upload(self, address: int, array: Array) -> None:
        if not address:
            raise Error(
                f"out of memory: the device has no room for {array.nbytes} more bytes of weights "
                "or inputs. Free some of its memory."
            )
        if array.nbytes:
            self.device.upload(address, array.ctypes.data, array.nbytes)

    def _output(self, address: int, shape: Sequence[int], dtype: np.dtype[np.generic]) -> Array:
        array = np.empty(shape, dtype)
        if math.prod(shape):
            self.device.download(array.ctypes.data, address, array.nbytes)
        return array

    def _reserve(self, size: int) -> int:
        return self._memory.reserve(size)

    def _allocate(self, size: int) -> int:
        return self._memory.allocate(size)

    def _copy(self, address: int, source: int, size: int) -> None:
        if size:
            self.device.copy(address, source, size)

    def _read(self, address: int, size: int) -> int:
        word = _WORD()
        self.device.download(ctypes.addressof(word), address, size)
        return word.value

    def _site(self, mirrors: Mirrors, words: int, workgroups: int, number: int) -> None:
        if workgroups <= 0:
            return
        site = self._manifest.sites[number]
        if workgroups > abi.MAX_WORKGROUPS:
            raise InputError(
                f"the kernel {site.kernel} needs {workgroups} workgroups for these inputs, but a "
                f"launch has at most {abi.MAX_WORKGROUPS}. Use smaller inputs."
            )
        parameters = self._kernels[site.kernel].parameters
        pointers = [at for at, (_, is_pointer) in enumerate(parameters) if is_pointer]
        values = (_WORD * (len(parameters) + len(pointers))).from_address(words)[:]
        arguments: list[Span | int] = [*values[: len(parameters)]]
        names = site.buffers or [parameters[at][0] for at in pointers]
        for at, name, extent in zip(pointers, names, values[len(parameters) :], strict=True):
            arguments[at] = Span(name, values[at], extent)
        if self._manifest.functions:
            with mirrors.on_device(arguments) as placed:
                self._timed_launch(number, workgroups, placed)
        else:
            self._timed_launch(number, workgroups, arguments)

    def _timed_launch(self, number: int, workgroups: int, arguments: Sequence[Span | int]) -> None:
        if self._profile is None:
            self._launch(number, workgroups, arguments)
            return
        self.device.synchronize()
        start = time.perf_counter_ns()
        self._launch(number, workgroups, arguments)
        self.device.synchronize()
        self._profile[number] += time.perf_counter_ns() - start, 1

    def _launch(self, site: int, workgroups: int, arguments: Sequence[Span | int]) -> None:
        self.device.launch(self._manifest.sites[site].kernel, workgroups, arguments)


def host_code(artifact: Artifact) -> Library:
    triple, family = artifact.manifest.host_triple, host.architecture()
    if triple != family.triple:
        raise ArtifactError(
            f"{artifact.name} drives its GPU from {triple}, but this machine is {family.name}. "
            "Compile the model here."
        )
    return Library(artifact.code)


def _span_of(array: Array, function: str, name: str) -> Array:
    """The memory from an array's first element to its last, gaps included."""
    steps = [(size - 1) * step for size, step in zip(array.shape, array.strides, strict=True)]
    if array.size and min(steps, default=0) < 0:
        raise InputError(
            f"cannot call {function}: {name} has a negative stride, and a GPU's buffers have none. "
            "Use np.ascontiguousarray."
        )
    count = sum(steps) // array.itemsize + 1 if array.size else 0
    return as_strided(array, (count,), (array.itemsize,))


def _close(queues: ExitStack, memory: DeviceMemory, device: Device) -> None:
    queues.close()
    # After a fault a driver refuses every call, and that fault has been reported.
    with suppress(Error):
        memory.close()
    with suppress(Error):
        device.close()
