"""What passes between the pool and a worker: pickles, each after its length.

A call is a function of no arguments. The answer is its result, or a `Failure`.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from dataclasses import fields
from operator import attrgetter
from typing import IO, Any

from treadle.codegen.object_cache import ObjectCache
from treadle.codegen.objects import CompiledObject, LlvmText
from treadle.frozen import frozen
from treadle.ir import nodes as ir
from treadle.targets.target import MathMode, Target


@frozen
class Job:
    function: ir.Function | LlvmText
    target: Target
    math: MathMode
    want_text: bool

    def compile(self, known: ObjectCache | None = None) -> CompiledObject:
        from treadle.codegen import backend  # LLVM is loaded only in a worker.

        if isinstance(self.function, LlvmText):
            return backend.compile_text(self.function, self.target, self.want_text)
        return backend.compile_function(
            self.function, self.target, self.math, want_text=self.want_text, known=known
        )


@frozen
class Failure:
    """In place of the result of a call that raised an error, or whose worker died."""

    cause: str


def _reducer(kind: type[Any]) -> Callable[[Any], Any]:
    arguments = attrgetter(*[field.name for field in fields(kind)])
    return lambda node: (kind, arguments(node))


_NUMEROUS: list[type[Any]] = [ir.Type, *ir.Expr.__subclasses__()]
#: Several times faster than the way in which a frozen dataclass pickles itself.
_REDUCERS = {kind: _reducer(kind) for kind in _NUMEROUS}


def encode(message: object) -> bytes:
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream, pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = _REDUCERS
    pickler.dump(message)
    return stream.getvalue()


def send(stream: IO[bytes], encoded: bytes) -> None:
    stream.write(len(encoded).to_bytes(8, "little") + encoded)
    stream.flush()


def receive(stream: IO[bytes]) -> Any:
    """Raises EOFError once the other side has gone."""
    size = int.from_bytes(stream.read(8), "little")
    encoded = stream.read(size)
    if not size or len(encoded) < size:
        raise EOFError
    return pickle.loads(encoded)
