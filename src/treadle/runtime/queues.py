"""The native GPU runtime in this process, and the queues on which it runs a model."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

from treadle.artifact import Manifest
from treadle.codegen.support.gpu import blocks, gpu_support_functions, layout, queues
from treadle.codegen.support.gpu.layout import FUNCTIONS, Failure, Gpu, Site
from treadle.codegen.support.gpu.layout import Queue as Field
from treadle.codegen.support.words import Routine
from treadle.codegen.workers import Workers
from treadle.errors import Error, InputError
from treadle.ir import abi
from treadle.ir.device import DeviceKernel
from treadle.runtime.device_array import Lease, Lender
from treadle.runtime.drivers import Driver
from treadle.runtime.executable import failure
from treadle.runtime.library import Library
from treadle.runtime.support import PYTHON
from treadle.targets import host

_WORD = ctypes.c_int64


class _Native:
    """It is compiled here and not with each model, so its records are no part of the ABI."""

    def __init__(self) -> None:
        with Workers(1) as workers:
            functions = gpu_support_functions(host.target())
            objects = workers.submit(functions, host.target(), "default").result()
        self._library = Library(each.code for each in objects)
        self.create = self._function(queues.create, 3)
        self.destroy = self._function(queues.destroy, 1)
        self.deliver = self._function(queues.deliver, 2)
        # The first lets go of the GIL itself, and the others are over sooner than that takes.
        self.run = self._function(queues.run, 7, ctypes.PYFUNCTYPE)
        self.adopt = self._function(blocks.adopt, 3, ctypes.PYFUNCTYPE)
        self.hand_over = self._function(blocks.hand_over, 2, ctypes.PYFUNCTYPE)

    def _function(self, routine: Routine, words: int, calling: Any = ctypes.CFUNCTYPE) -> Any:
        return calling(_WORD, *[ctypes.c_void_p] * words)(self._library.address(routine.name))


_native = functools.cache(_Native)


class Loaded:
    """A model's code and weights on one GPU, which its queues share."""

    def __init__(
        self,
        driver: Driver,
        manifest: Manifest,
        kernels: Sequence[DeviceKernel],
        weights: int,
    ) -> None:
        self.driver, self.manifest, self.native = driver, manifest, _native()
        self.weights = weights
        by_name = {each.name: each for each in kernels}
        self.kernels = [by_name[site.kernel] for site in manifest.sites]
        words = layout.gpu_words(driver.api, self.kernels)
        words[Gpu.DEVICE] = driver.handle
        for field, name in enumerate(FUNCTIONS, Gpu.FIRST_FUNCTION):
            words[field] = driver.function_address(name, name in layout.OPTIONAL)
        functions = [driver.kernel_handle(each.name) for each in self.kernels]
        words[Gpu.FIRST_SITE + Site.FUNCTION :: Site.WORDS] = functions
        self.record = (_WORD * len(words))(*words)

    def new_queue(self, stream: int | None) -> Queue:
        return Queue(self, stream)


class Queue:
    """One caller at a time has it. With no stream, it makes one of its own."""

    def __init__(self, model: Loaded, stream: int | None) -> None:
        self._model, self._native, self._lender = model, model.native, Lender(model.driver)
        manifest, asked = model.manifest, layout.OWN_STREAM if stream is None else stream
        self._address = self._native.create(model.record, asked, PYTHON)
        if not self._address:
            raise failure(manifest, abi.OUT_OF_MEMORY, ())
        self._fields = (_WORD * Field.WORDS).from_address(self._address)
        self._outputs = (_WORD * sum(1 + len(info.shape) for info in manifest.outputs))()
        if self._fields[Field.FAILURE]:
            error = self._failure(abi.STOPPED)
            self.close()
            raise error

    def run(
        self, entry: int, inputs: Sequence[int], moves: Sequence[int], profile: int | None
    ) -> list[int]:
        """Takes and gives the ABI's words. `moves` has those of each `layout.Move`."""
        model, returned = self._model, self._lender.returned
        while returned:
            address, size, has_left_stream = returned.popleft()
            if has_left_stream:
                model.driver.synchronize()
            if not self._native.adopt(self._address, address, size):
                model.driver.free(address)
        given = (_WORD * len(inputs))(*inputs)
        if status := self._native.run(
            self._address, entry, model.weights, given, self._outputs, _list(moves), profile
        ):
            raise self._failure(status)
        return self._outputs[:]

    def deliver(self, moves: Sequence[int]) -> None:
        """Copies outputs to the host, and waits."""
        if status := self._native.deliver(self._address, _list(moves)):
            raise self._failure(status)

    def lease(self, address: int, size: int) -> Lease:
        """Takes an output's block out of use until the result is dropped."""
        self._native.hand_over(self._address, address)
        return Lease(self._lender, address, size)

    def close(self) -> None:
        self._native.destroy(self._address)
        self._lender.close()

    def _failure(self, status: int) -> Error:
        model, fields = self._model, self._fields
        if status != abi.STOPPED:
            details = fields[abi.Context.FIRST_DETAIL : abi.Context.FIRST_DETAIL + abi.DETAILS]
            return failure(model.manifest, status, details)
        number, site = fields[Field.FAILED_WITH], fields[Field.FAILED_SITE]
        match fields[Field.FAILURE]:
            case Failure.OUT_OF_MEMORY:
                return failure(model.manifest, abi.OUT_OF_MEMORY, ())
            case Failure.TOO_MANY_WORKGROUPS:
                return model.driver.too_many_workgroups(model.kernels[site - 1], [number])
            case Failure.IS_CAPTURING:
                return InputError(
                    "the stream is being captured into a graph, which a run cannot be part of. "
                    "Call it outside the capture: it replays a graph of its own."
                )
        name = FUNCTIONS[fields[Field.FAILURE] - Failure.FIRST_FUNCTION]
        place = f" in the launch of {model.kernels[site - 1].name}" if site else ""
        return model.driver.failure(name, number, place)


def _list(moves: Sequence[int]) -> ctypes.Array[ctypes.c_int64]:
    return (_WORD * (1 + len(moves)))(len(moves) // layout.Move.WORDS, *moves)
