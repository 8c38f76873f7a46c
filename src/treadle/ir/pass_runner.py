"""The names of the compiler's passes, and what runs each so that it can be watched or left out."""

from __future__ import annotations

import time
import traceback
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import ParamSpec, TypeAlias, TypeVar

from treadle.errors import Error, InputError, InternalError

#: In order. Each has a result that can be printed.
PASSES = (
    *("import", "recognize", "regroup", "widen", "decompose", "extend", "decoders", "masks"),
    *("quantize", "thin", "divide", "rows", "relayout", "sort", "late-checks", "project"),
    *("plan", "kernels", "legalize", "emit", "llvm"),
)
#: The passes, and the parts of passes, without which a model is only slower.
OPTIONAL = (
    *("recognize", "gelu", "normalize", "softmax", "attention", "fold-padding"),
    *("regroup", "fold-affine", "reciprocal", "decoders", "masks", "divide", "quantize"),
    *("rows", "relayout", "late-checks", "project", "epilogues", "chains", "concats", "in-place"),
    *("thin", "extend", "winograd", "sparse", "share"),
)

#: Is told the name, the result and the seconds of each pass that ends.
Watch: TypeAlias = Callable[[str, object, float], None]

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


@dataclass
class Passes:
    disabled: Collection[str] = ()
    watch: Watch | None = None
    #: The pass that started last.
    current: str = ""

    def run(
        self,
        name: str,
        function: Callable[_Arguments, _Result],
        *arguments: _Arguments.args,
        **keywords: _Arguments.kwargs,
    ) -> _Result:
        """An exception that nobody planned for becomes an `InternalError`."""
        self.current, start = name, time.perf_counter()
        try:
            result = function(*arguments, **keywords)
        except (Error, MemoryError, OSError):
            raise
        except Exception as error:
            raise InternalError("".join(traceback.format_exception(error, limit=-4))) from error
        if self.watch:
            self.watch(name, result, time.perf_counter() - start)
        return result

    def improve(
        self, name: str, function: Callable[[_Result], _Result], subject: _Result
    ) -> _Result:
        """Runs a pass unless it is disabled."""
        return subject if name in self.disabled else self.run(name, function, subject)


def check_names(names: Collection[str], known: Collection[str], purpose: str) -> None:
    if unknown := [name for name in names if name not in known]:
        raise InputError(
            f"there is no pass named {unknown[0]!r} {purpose}", f"Choose from: {', '.join(known)}"
        )
