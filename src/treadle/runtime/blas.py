"""Finds the CBLAS library for code that was built with `-libs=cblas`, or that calls `MATMUL`."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.errors import InputError, TargetError
from treadle.system.calls import open_library

MATMUL = "tvm.contrib.cblas.matmul"
_ROW_MAJOR, _AS_IT_IS = 101, 111
_FUNCTIONS = ("cblas_sgemm", "cblas_dgemm")
_LIBRARIES = ("libopenblas.so.0", "libmkl_rt.so.2", "libblis.so.4", "libcblas.so.3", "libblas.so.3")


def functions() -> dict[str, int]:
    """Their addresses. The library stays loaded."""
    chosen = os.environ.get("TREADLE_BLAS")
    for name in [chosen] if chosen else _LIBRARIES:
        try:
            library = _open(name)
            return {f: ctypes.cast(library[f], ctypes.c_void_p).value or 0 for f in _FUNCTIONS}
        except (OSError, AttributeError) as error:
            failure = str(error)
    cause = (
        f"TREADLE_BLAS does not name one ({failure})"
        if chosen
        else f"found none among {', '.join(_LIBRARIES)}"
    )
    raise TargetError(
        f"-libs=cblas and contrib.cblas need a CBLAS library, but {cause}. Install "
        "one (apt-get install libopenblas0), set TREADLE_BLAS to its path, or leave -libs out."
    )


@functools.cache
def matmul() -> Callable[..., None]:
    """The function of (a, b, c, transa, transb) that writes a product to c."""
    addresses = functions()

    def multiply(a: Any, b: Any, c: Any, transa: bool = False, transb: bool = False) -> None:
        left, right, out = np.ascontiguousarray(a), np.ascontiguousarray(b), np.asarray(c)
        shapes = left.shape[:: -1 if transa else 1], right.shape[:: -1 if transb else 1]
        is_real = left.dtype == right.dtype == out.dtype and out.dtype.char in "fd"
        depth = shapes[0][-1:]
        fits = out.ndim == 2 and shapes == ((len(out), *depth), (*depth, out.shape[1]))
        if not (is_real and fits and out.flags.c_contiguous):
            given = ", ".join(f"{x.dtype} {list(x.shape)}" for x in (left, right, out))
            raise InputError(f"{MATMUL} was given {given}. Give compact matrices of f32 or f64.")
        real = ctypes.c_float if out.dtype.char == "f" else ctypes.c_double
        matrix = ctypes.c_void_p, ctypes.c_int
        kinds = *[ctypes.c_int] * 6, real, *matrix, *matrix, real, *matrix
        gemm = ctypes.CFUNCTYPE(None, *kinds)(addresses[_FUNCTIONS[out.dtype.char == "d"]])
        x, y, z = ((each.ctypes.data, max(each.shape[1], 1)) for each in (left, right, out))
        orders = _ROW_MAJOR, _AS_IT_IS + bool(transa), _AS_IT_IS + bool(transb)
        gemm(*orders, *out.shape, *depth, 1, *x, *y, 0, *z)

    return multiply


def _open(name: str) -> ctypes.CDLL:
    library, was_loaded = open_library(name)
    # If the program has it already, its settings are the program's.
    if not was_loaded and hasattr(library, "openblas_set_num_threads"):
        library.openblas_set_num_threads(1)  # each of Treadle's threads makes calls of its own
    return library
