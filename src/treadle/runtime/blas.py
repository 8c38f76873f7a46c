"""Finds the CBLAS library for code that was built with `-libs=cblas`."""

from __future__ import annotations

import ctypes
import os

from treadle.errors import TargetError
from treadle.system.calls import open_library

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
        f"the model was built with -libs=cblas and needs a CBLAS library, but {cause}. Install "
        "one (apt-get install libopenblas0), set TREADLE_BLAS to its path, or leave -libs out."
    )


def _open(name: str) -> ctypes.CDLL:
    library, was_loaded = open_library(name)
    # If the program has it already, its settings are the program's.
    if not was_loaded and hasattr(library, "openblas_set_num_threads"):
        library.openblas_set_num_threads(1)  # each of Treadle's threads makes calls of its own
    return library
