"""The GGUF container: its metadata, and where its tensors lie.

The `gguf` package's reader makes three arrays for each string, and so takes seconds over a model.
"""

from __future__ import annotations

import math
import os
import struct
import weakref
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from treadle.errors import ModelError
from treadle.frontends.language.packages import needed
from treadle.frontends.language.settings import Settings
from treadle.frontends.language.tensors import Tensor, row_bytes
from treadle.frontends.names import printable
from treadle.ir.dtypes import Array
from treadle.system.calls import read_at

#: By the number of a value's type.
_SCALARS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_AGAIN = "Download or copy it again."
_SOURCES = "Give a .gguf file, a Transformers folder, hf://OWNER/NAME or a saved .trd file."


def read_gguf(paths: Sequence[Path]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The metadata and the tensors of a file, or of all the parts of a split one."""
    parts = [_File(path) for path in paths]
    metadata, tensors = parts[0].metadata, [each for part in parts for each in part.tensors]
    settings, named = Settings(metadata), {each.name: each for each in tensors}
    if (count := settings.count("split.count", 0, least=0) or 1) != len(parts):
        raise ModelError(
            f"it is split into {count} files, of which {len(parts)} could be found by name",
            f"Keep them in one folder, with names that end like -00001-of-{count:05}.gguf.",
        )
    if len(named) != (count := settings.count("split.tensors.count", len(tensors), least=0)):
        raise ModelError(f"it should have {count} different tensors, but has {len(named)}", _AGAIN)
    return metadata, named


class _File:
    """It stays open for as long as one of its tensors is held."""

    def __init__(self, path: Path) -> None:
        self._name, self._descriptor = path.name, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._size = os.fstat(self._descriptor).st_size
        with open(self._descriptor, "rb", closefd=False) as self._stream:
            self._read_header(self._stream)

    def _read_header(self, stream: BinaryIO) -> None:
        if stream.read(4) != b"GGUF":
            remedy = _AGAIN if self._name.lower().endswith(".gguf") else _SOURCES
            raise ModelError(f"{self._name} is not a GGUF file", remedy)
        if (version := self._numbers("I")[0]) not in (2, 3):
            what = f"has GGUF version {version}" if version & 0xFFFF else "is big-endian"
            raise ModelError(f"{self._name} {what}, which is not supported", "Convert it again.")
        tensors, entries = self._numbers("Q", 2)
        self.metadata = {
            self._strings(1)[0]: self._value(self._numbers("I")[0]) for _ in range(entries)
        }
        places = []
        for _ in range(tensors):
            name, extents = self._strings(1)[0], self._numbers("Q", self._numbers("I")[0])
            places.append((name, extents[::-1], self._numbers("I")[0], self._numbers("Q")[0]))
        start = stream.tell()
        start += -start % Settings(self.metadata).count("general.alignment", 32)
        self.tensors = [
            self._tensor(name, shape, kind, start + at) for name, shape, kind, at in places
        ]

    def _tensor(self, name: str, shape: tuple[int, ...], number: int, start: int) -> Tensor:
        types = needed("gguf").GGMLQuantizationType
        kind = types(number).name if number in set(types) else f"number {number}"
        if not (shape and all(shape)):
            raise ModelError(f"the tensor {printable(name)} has the shape {list(shape)}", _AGAIN)
        length = row_bytes(name, kind, shape[-1])
        if (end := start + math.prod(shape[:-1]) * length) > self._size:
            raise self._truncated(f"the tensor {printable(name)} ends at byte {end:,}")
        return Tensor(name, kind, shape, partial(self._rows, start, length))

    def _rows(self, offset: int, length: int, start: int, stop: int) -> Array:
        rows = np.empty((stop - start) * length, np.uint8)
        rest, offset = rows.data, offset + start * length
        while rest:
            if not (count := read_at(self._descriptor, rest, offset)):
                raise ModelError(f"{self._name} was cut short while it was being read")
            rest, offset = rest[count:], offset + count
        return rows

    def _value(self, kind: int) -> Any:
        count = None
        if kind == _ARRAY:
            kind, count = self._numbers("I")[0], self._numbers("Q")[0]
        if kind != _STRING and kind not in _SCALARS:
            raise ModelError(f"{self._name} is damaged: a value has the type {kind}", _AGAIN)
        read = self._strings if kind == _STRING else partial(self._numbers, _SCALARS[kind])
        return read(1)[0] if count is None else list(read(count))

    def _numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self._bytes(count * struct.calcsize(f"<{code}")))

    def _strings(self, count: int) -> list[str]:
        take, number = self._bytes, int.from_bytes
        return [take(number(take(8), "little")).decode(errors="replace") for _ in range(count)]

    def _bytes(self, count: int) -> bytes:
        if count > self._size or len(data := self._stream.read(count)) < count:
            raise self._truncated("its header is longer")
        return data

    def _truncated(self, sign: str) -> ModelError:
        size = f"it has {self._size:,} bytes"
        return ModelError(f"{self._name} is truncated: {size}, but {sign}", _AGAIN)
