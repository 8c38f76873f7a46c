"""An artifact's code in this process, and the call of it."""

from __future__ import annotations

import ctypes
import struct
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Protocol, TypeAlias

import numpy as np

from treadle.artifact import Artifact, Manifest
from treadle.errors import ArtifactError, Error, InputError, InternalError
from treadle.ir import abi
from treadle.ir.dtypes import Array
from treadle.runtime import blas, sweeper
from treadle.runtime.arguments import Arguments
from treadle.runtime.library import Library
from treadle.runtime.oversight import current_oversight
from treadle.runtime.support import DATA_OFFSET, Support, address_of, shared_support, word_at
from treadle.runtime.visible import VisibleLibrary
from treadle.targets import host

if TYPE_CHECKING:
    from treadle.sim import VectorEngine


class Code(Protocol):
    """Functions that are loaded in this process."""

    def address(self, name: str) -> int: ...


_Takers: TypeAlias = list[tuple[str, Callable[[], Array], Callable[[], None] | None]]
_MOST_TAKERS = 16
#: The `ranks` of a call that hands over no memory.
_NO_BLOCKS = (ctypes.c_int64 * 1)(0)


def check_machine(artifact: Artifact, remedy: str) -> None:
    """Refuses an artifact whose code this processor might not be able to run."""
    target, family = artifact.manifest.target, host.architecture()
    built_for = f"{artifact.name} was built for {target.name!r} ({target.cpu}, {target.triple})"
    if target.triple != family.triple:
        raise ArtifactError(f"{built_for}, but this machine is {family.name}. {remedy}")
    if missing := sorted(target.features - host.features()):
        raise ArtifactError(f"{built_for}, but this CPU lacks {', '.join(missing)}. {remedy}")


def _aligned_copy(data: Array) -> Array:
    room = np.empty(data.size + abi.ALIGNMENT, np.uint8)
    copy = room[-room.ctypes.data % abi.ALIGNMENT :][: data.size]
    copy[:] = data
    return copy


class NativeContext:
    """What one call has to itself: a native context with its arena, and the lists of tensors."""

    def __init__(
        self, support: Support, threads: int, words: tuple[int, int], model: tuple[int, int, int]
    ) -> None:
        """`words` are the lengths of the lists, and `model` its entry, weights and ranks."""
        self.address = support.create_context(threads)
        # Not at exit, when a daemon thread may still be using it.
        weakref.finalize(self, support.destroy_context, self.address).atexit = False
        self.largest = support.largest(self.address)
        self.inputs, self.outputs = ((ctypes.c_int64 * count)() for count in words)
        self.pack_inputs = partial(struct.Struct(f"{words[0]}q").pack_into, self.inputs, 0)
        self.results = memoryview(self.outputs).cast("B") if words[1] else memoryview(b"")
        entry, weights, ranks = model
        lists = map(ctypes.addressof, (self.inputs, self.outputs))
        self.run = support.prepare_call(self.address, entry, weights, *lists, ranks)

    def details(self) -> list[int]:
        words = (ctypes.c_int64 * (abi.Context.FIRST_DETAIL + abi.DETAILS)).from_address(
            self.address
        )
        return list(words[abi.Context.FIRST_DETAIL :])


class Executable:
    #: What runs the code, if the host's processor does not.
    device: VectorEngine | None = None

    def __init__(self, artifact: Artifact, threads: int) -> None:
        manifest = artifact.manifest
        self._artifact, self._threads = artifact, threads
        self._support, self._library = self._load()
        self._entry = self._library.address(manifest.entry) if manifest.entry else 0
        # A named function may write to its weights: they are its globals.
        self._globals = _aligned_copy(artifact.weights) if manifest.functions else artifact.weights
        self._weights = self._globals.ctypes.data
        self._input_words = sum(1 + len(info.shape) for info in (*manifest.inputs, *manifest.state))
        #: Each output's name and dtype, and the range of its words.
        self._outputs: list[tuple[str, np.dtype[np.generic], int, int]] = []
        self._output_words = 0
        for info in manifest.outputs:
            start, self._output_words = self._output_words, self._output_words + 1 + len(info.shape)
            self._outputs.append((info.name, info.dtype.numpy, start, self._output_words))
        ranks = [len(info.shape) for info in manifest.outputs]
        self._ranks = (ctypes.c_int64 * (1 + len(ranks)))(len(ranks), *ranks)
        self._unpack_outputs = struct.Struct(f"{self._output_words}q").unpack
        #: By the words of the outputs, which an allocator soon repeats.
        self._takers: dict[bytes, _Takers] = {}
        # Popping and appending are atomic, so no lock is needed, nor left held by a fork.
        self._idle: list[NativeContext] = []

    def _load(self) -> tuple[Support, Code]:
        artifact, target = self._artifact, self._artifact.manifest.target
        remedy = "Run it on such a machine, or compile the model here with the target 'cpu'."
        check_machine(artifact, remedy)
        support = shared_support(artifact.manifest.abi_version, artifact.support, target.debug)
        linked = blas.functions() if target.blas else {}
        return support, (VisibleLibrary if target.debug else Library)(artifact.code, linked)

    def run(
        self, inputs: Sequence[Array], profile: Array | None = None, state: Sequence[int] = ()
    ) -> dict[str, Array]:
        """`inputs` come from `Signature.bind`, and `state` has the words of a `State`.

        `profile` has two i64 for each launch site.
        """
        # For a small model these lines are most of the time, which is why they are plain loops.
        context, words = self._take_context(), []
        for array in inputs:
            words.append(word_at(id(array) + DATA_OFFSET).value)  # `address_of`
            words += array.shape
        words += state
        try:
            context.pack_inputs(*words)
            if profile is not None:
                status = context.run(ctypes.c_void_p(address_of(profile)))
            elif oversight := current_oversight():
                status = oversight.call(context.run, context.address, self._artifact.manifest)
            else:
                status = context.run(None)
            if status:
                raise failure(self._artifact.manifest, status, context.details())
            results = context.results.tobytes()
        finally:
            self._idle.append(context)
            if context.largest.value > sweeper.LARGE:
                sweeper.look_after(self, self._support)
        outputs = {}
        for name, take, release in self._takers.get(results) or self._new_takers(results):
            outputs[name] = take()
            if release:
                release()
        return outputs

    def _new_takers(self, results: bytes) -> _Takers:
        words = self._unpack_outputs(results)
        takers = [
            (name, *self._support.taker(words[start], dtype, words[start + 1 : end]))
            for name, dtype, start, end in self._outputs
        ]
        if len(self._takers) >= _MOST_TAKERS:
            self._takers.clear()
        self._takers[results] = takers
        return takers

    def call(self, arguments: Arguments, profile: Array | None = None) -> list[np.generic]:
        """Runs a named function, and gives its results."""
        function, context = arguments.function, self._take_context()
        inputs = (ctypes.c_int64 * len(arguments.words))(*arguments.words)
        outputs = (ctypes.c_int64 * len(function.results))()
        entry = self._library.address(function.entry)
        times = None if profile is None else address_of(profile)
        raised = self._library.raised if isinstance(self._library, Library) else {}
        try:
            status = self._support.call(
                context.address, entry, self._weights, inputs, outputs, _NO_BLOCKS, times
            )
            if context.address in raised:
                raise raised[context.address]
            if status != abi.OK:
                raise failure(self._artifact.manifest, status, context.details())
        finally:
            raised.pop(context.address, None)
            self._idle.append(context)
            if context.largest.value > sweeper.LARGE:
                sweeper.look_after(self, self._support)
        return arguments.results(bytes(outputs))

    @contextmanager
    def repeatable(self, arguments: Arguments) -> Iterator[Callable[[], list[np.generic]]]:
        """Gives the call, to be made any number of times."""
        yield lambda: self.call(arguments)

    def trim(self) -> None:
        """Gives back each idle arena that is far more than runs have needed since the last call."""
        for context in self._idle[::-1]:
            with suppress(ValueError):  # A run has taken it meanwhile.
                self._idle.remove(context)
                self._support.trim_context(context.address)
                self._idle.insert(0, context)

    def _take_context(self) -> NativeContext:
        try:
            return self._idle.pop()
        except IndexError:
            words = self._input_words, self._output_words
            model = self._entry, self._weights, ctypes.addressof(self._ranks)
            return NativeContext(self._support, self._threads, words, model)


def failure(manifest: Manifest, status: int, details: Sequence[int]) -> Error:
    if status == abi.OUT_OF_MEMORY:
        return Error(
            "out of memory: the model's tensors do not fit for these inputs. "
            "Use smaller inputs, or free some memory."
        )
    is_fault = status <= abi.FIRST_FAULT
    check = abi.FIRST_FAULT - status if is_fault else status - abi.FIRST_CHECK
    first, *pieces = manifest.checks[check]
    numbered = zip(details, pieces, strict=False)
    message = first + "".join(f"{number}{piece}" for number, piece in numbered)
    return InternalError(message) if is_fault else InputError(message)
