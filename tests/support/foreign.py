"""Plays another library on a stand-in's GPU: its tensors, its streams and its side of DLPack."""

import ctypes

import numpy as np

from treadle.runtime import dlpack
from treadle.targets.drivers import APIS


class Foreign:
    """A tensor whose elements arrive only when its stream gets to them."""

    def __init__(self, stand_in, array, stream=0, offset=0, device=0, strides=None):
        self.stand_in, self.array, self.stream, self.device = stand_in, array, stream, device
        self.strides, self.start = strides, stand_in.place(array.nbytes + offset + 1, device)
        self.address = self.start + offset
        ctypes.memset(self.address, 0xFF, array.nbytes)
        self._on(stream).add(lambda: ctypes.memmove(self.address, array.ctypes.data, array.nbytes))

    def _on(self, stream):
        return self.stand_in.stream(stream, self.device)

    def numpy(self):
        return read_later(self.stand_in, self, self.stream)()

    def __dlpack_device__(self):
        return APIS[self.stand_in.vendor].dlpack_device, self.device

    def __dlpack__(self, stream=None, max_version=None):
        assert stream not in ((1, 2) if self.stand_in.vendor == "amd" else (0,))
        self._on(stream or 0).add(after=[self._on(self.stream).add()])
        return self._capsule(max_version)

    def _capsule(self, max_version=None):
        array, device = self.array, self.__dlpack_device__()
        made = dlpack.capsule(self.address, array.dtype, array.shape, device, self, max_version)
        if self.strides:
            self._strides = (ctypes.c_int64 * array.ndim)(*self.strides)
            field = ctypes.c_void_p.from_address(dlpack._tensor_in(made) + 32)
            field.value = ctypes.addressof(self._strides)
        return made


def with_exchange(current_stream):
    """A kind of `Foreign` with DLPack's table of C functions. `current_stream()` gives a handle."""

    def describe(tensor, record):
        tensor.held = tensor._capsule()
        ctypes.memmove(record, dlpack._tensor_in(tensor.held), 48)
        return 0

    def stream(kind, number, result):
        result[0] = current_stream()
        return 0

    number, words = ctypes.c_int, ctypes.POINTER(ctypes.c_uint64)
    functions = (
        ctypes.PYFUNCTYPE(number, ctypes.py_object, ctypes.c_void_p)(describe),
        ctypes.PYFUNCTYPE(number, number, number, words)(stream),
    )
    addresses = (ctypes.cast(each, ctypes.c_void_p).value for each in functions)
    table, name = (ctypes.c_uint64 * 7)(1 | 2 << 32, 0, 0, 0, 0, *addresses), b"dlpack_exchange_api"
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    capsule = prototype(("PyCapsule_New", ctypes.pythonapi))(table, name, None)
    members = {"__dlpack_c_exchange_api__": capsule, "kept": (functions, table, name)}
    return type("Exchanging", (Foreign,), members)


def read_later(stand_in, source, stream):
    """Takes a tensor as a consumer does, puts a read of it on a stream, and lets go of it.

    The result waits for the stream, and gives what was read.
    """
    default = APIS[stand_in.vendor].default_stream
    capsule = source.__dlpack__(stream=stream or default, max_version=(1, 0))
    tensor = dlpack.open_capsule(capsule)
    array, queue = np.empty(tensor.shape, tensor.dtype), stand_in.stream(stream, tensor.device[1])
    work = queue.add(lambda: ctypes.memmove(array.ctypes.data, tensor.address, array.nbytes))
    return lambda: work.finish() or array
