"""The process's one copy of the native runtime, and the contexts and blocks that it hands out."""

from __future__ import annotations

import ctypes
import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from treadle.errors import Error
from treadle.ir import abi
from treadle.ir.dtypes import Array
from treadle.runtime.library import Library
from treadle.runtime.visible import VisibleLibrary
from treadle.system.calls import after_fork
from treadle.targets import host

#: What makes an array of an output's block, and what then releases the block if the array does not.
Taker: TypeAlias = tuple[Callable[[], Array], Callable[[], None] | None]

#: To copy this much takes less time than to make an array that owns a block.
_SMALL_BYTES = 16 << 10
_small_block_at: Callable[[int], Any] = (ctypes.c_char * _SMALL_BYTES).from_address
word_at = ctypes.c_int64.from_address
#: In NumPy's C ABI, the address of the elements follows the header of the array's object.
DATA_OFFSET = object.__basicsize__


#: Python, as an `abi.Interpreter`. Native code calls these itself, for ctypes would swallow what a
#: handler raises on the way into a callback. It does raise what is left set when a call returns.
PYTHON = (ctypes.c_void_p * abi.Interpreter.WORDS)(
    *(
        ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p)
        for name in ("PyEval_SaveThread", "PyEval_RestoreThread", "PyErr_CheckSignals")
    ),
    threading.main_thread().ident,
)
# Never freed, since a daemon thread may be in mid-run at exit.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(PYTHON))
after_fork(lambda: PYTHON.__setitem__(abi.Interpreter.THREAD, threading.get_ident()))


def address_of(array: Array) -> int:
    """As `array.ctypes.data`, which takes longer than all the rest of a small model's call."""
    return word_at(id(array) + DATA_OFFSET).value


class Support:
    """The functions of `ir.abi`. All but two let go of the GIL while they run."""

    def __init__(self, abi_version: int, objects: Sequence[bytes], debug: bool = False) -> None:
        self._library = VisibleLibrary(objects, {}) if debug else Library(objects)
        self._create_context = self._function(abi.CREATE_CONTEXT, 2)
        self.destroy_context = self._function(abi.DESTROY_CONTEXT, 1)
        self._calling = ctypes.PYFUNCTYPE if abi_version > abi.OLDEST_VERSION else ctypes.CFUNCTYPE
        prototype = self._calling(ctypes.c_int64, *[ctypes.c_void_p] * 7)
        self.call = prototype(self._library.address(abi.CALL))
        self.release = self._function(abi.RELEASE, 2)
        # It returns sooner than the GIL could change hands.
        self._release_small = ctypes.PYFUNCTYPE(None)(self._library.address(abi.RELEASE))
        create_runtime = self._function(abi.CREATE_RUNTIME, 2)
        self.runtime = _allocated(create_runtime(host.default_threads(), PYTHON))
        try:
            # With the GIL, no run finds its context gone for a trim, and makes another.
            self.trim_context = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(
                self._library.address(abi.TRIM)
            )
            self._trim_spares = self._function(abi.TRIM_SPARES, 1)
            self._largest: Callable[[int], int] | None = self._function(abi.LARGEST, 1)
        except KeyError:
            self._largest = None

    def largest(self, context: int) -> ctypes.c_int64:
        """The word of `abi.LARGEST`. It stays 0 if this copy cannot trim."""
        return word_at(self._largest(context)) if self._largest else ctypes.c_int64()

    def trim(self) -> None:
        self._trim_spares(self.runtime)

    def create_context(self, threads: int) -> int:
        return _allocated(self._create_context(self.runtime, threads))

    def prepare_call(self, *words: int) -> Callable[[ctypes.c_void_p | None], int]:
        """`call` with all its arguments but the last, which ctypes then converts only once."""
        unconverting = self._calling(ctypes.c_int64)(self._library.address(abi.CALL))
        return functools.partial(unconverting, *map(ctypes.c_void_p.from_param, words))

    def taker(self, block: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Taker:
        """It serves every output that is ever at this address with this shape."""
        if math.prod(shape) * dtype.itemsize > _SMALL_BYTES:
            return lambda: _Block(self, block).as_array(dtype, shape), None
        words = map(ctypes.c_void_p.from_param, (self.runtime, block))
        view: Array = np.ndarray(shape, dtype, _small_block_at(block))
        return view.copy, functools.partial(self._release_small, *words)

    def _function(self, name: str, words: int) -> Callable[..., int]:
        prototype = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * words)
        return prototype(self._library.address(name))


class _Block:
    """Owns an output's memory. It is the base of the arrays that show that memory."""

    __slots__ = ("__array_interface__", "_address", "_support")

    def __init__(self, support: Support, address: int) -> None:
        self._support, self._address = support, address

    def as_array(self, dtype: np.dtype[np.generic], shape: tuple[int, ...]) -> Array:
        self.__array_interface__ = {
            "version": 3,
            "data": (self._address, False),
            "shape": shape,
            "typestr": dtype.str,
        }
        # The interface has no name for bfloat16, and gives plain bytes for it.
        array = np.asarray(self)
        return array if array.dtype is dtype else array.view(dtype)

    def __del__(self) -> None:
        self._support.release(self._support.runtime, self._address)


#: By ABI version. Debug builds share another copy, through which gdb can unwind.
_loaded: dict[tuple[int, bool], Support] = {}


def shared_support(abi_version: int, objects: Sequence[bytes], debug: bool = False) -> Support:
    """The first copy that was loaded. It is never unloaded, since its workers never end."""
    # If two threads race, the loser's copy is dropped unused. A lock could be held across a fork.
    key = abi_version, debug
    return _loaded.get(key) or _loaded.setdefault(key, Support(abi_version, objects, debug))


def _allocated(address: int) -> int:
    if not address:
        raise Error("out of memory while preparing to run the model. Free some memory.")
    return address
