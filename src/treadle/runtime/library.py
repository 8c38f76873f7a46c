"""Puts linked code into executable memory."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Mapping
from typing import Any

from treadle.errors import ArtifactError
from treadle.ir import packed
from treadle.objects.linker import link
from treadle.system import calls


class Library:
    """Object files that are ready to call, for as long as this object lives."""

    def __init__(self, objects: Iterable[bytes], linked: Mapping[str, int] | None = None) -> None:
        """`linked` has the addresses of what the code calls outside the C library."""
        image, given = link(objects), dict(linked or {})
        #: What packed calls have raised, by the context of their run.
        self.raised: dict[int, BaseException] = {}
        if called := [name for name in image.imports if name.startswith(packed.PREFIX)]:
            from treadle.runtime.registry import callback

            self._callbacks = {name: callback(name, self.raised) for name in called}
            given |= {name: _address(each) for name, each in self._callbacks.items()}

        def placed_at(start: int) -> bytes:
            return image.placed_at(start, lambda name: given.get(name) or _resolve(name))

        try:
            self._start = calls.map_code(self, len(image.contents), placed_at)
        except OSError as error:
            raise ArtifactError(
                f"cannot get executable memory for the compiled code: {error.strerror}. "
                "Free some memory, or allow this process to map anonymous memory as executable."
            ) from None
        self._exports = image.exports

    def address(self, name: str) -> int:
        return self._start + self._exports[name]


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _resolve(name: str) -> int:
    if address := calls.c_function(name):
        return address
    raise ArtifactError(f"the compiled code calls {name}, which this system's C library lacks.")
