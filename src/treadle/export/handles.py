"""What every library has: a handle that serves one call at a time, and keeps its last error."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence

from treadle.artifact import Manifest
from treadle.codegen.support.words import WORD, Routine, WordBuilder, eq, lt, ne
from treadle.export import constants
from treadle.export.constants import Constants, Refusals, address_of, format_message
from treadle.export.engine import Engine, starts_of
from treadle.export.records import Status
from treadle.ir import abi
from treadle.ir import expr as ex
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.ir.nodes import Function


class Handle(enum.IntEnum):
    #: The engine's own record.
    ENGINE = 0
    #: Whether a run is under way, and whether another has been refused since it began.
    IS_BUSY = 1
    HAS_REFUSED = 2
    #: The outputs of the last run that succeeded, as `ir.abi` lists them. The message follows.
    OUTPUTS = 3


class Handles:
    #: For each public function, what follows the library's prefix in its name.
    public: dict[str, str]
    functions: list[Function]

    def __init__(self, manifest: Manifest, texts: Constants, engine: Engine) -> None:
        self._manifest, self.constants, self._engine = manifest, texts, engine
        self._output_starts = starts_of(manifest.outputs)
        self._message = Handle.OUTPUTS + self._output_starts[-1]

    def _build(self, calls: Mapping[str, Callable[..., None]], helpers: Sequence[Routine]) -> None:
        """`calls` are public, beside those of the handle itself."""
        engine = self._engine
        # First, because `create` must make room for their messages.
        private = [x.build(engine.machine) for x in (*helpers, format_message, *engine.routines)]
        bodies = {**calls, "create": self._create, "destroy": self._destroy, "error": self._error}
        if engine.takes_streams:
            bodies["create_on"] = self._create_on
        routines = [Routine(f"library_{name}", body) for name, body in bodies.items()]
        self.public = {each.name: name for each, name in zip(routines, bodies, strict=True)}
        self.functions = [*(each.build(engine.machine) for each in routines), *private]

    def _create(self, b: WordBuilder, threads: Index) -> None:
        b.return_if(ex.apply("or", lt(threads, 0), lt(abi.MAX_THREADS, threads)))
        self._handle_for(b, self._engine.create(b, threads, 0))

    def _create_on(self, b: WordBuilder, gpu: Index) -> None:
        b.return_if(ex.apply("or", lt(gpu, 0), lt(DType.i32.highest, gpu)))
        self._handle_for(b, self._engine.create(b, 0, gpu))

    def _handle_for(self, b: WordBuilder, record: Index) -> None:
        handle = b.result("calloc", self._message * WORD + self.constants.message_bytes, 1)
        with b.if_(ne(handle, 0)):
            b.set(handle, Handle.ENGINE, record)
            b.return_(handle)
        nothing = self.constants.words([0] * self._output_starts[-1])
        self._engine.destroy(b, record, address_of(b, constants.SYMBOL) + nothing)

    def _destroy(self, b: WordBuilder, handle: Index) -> None:
        b.return_if(eq(handle, 0))
        self._engine.destroy(b, b.get(handle, Handle.ENGINE), handle + Handle.OUTPUTS * WORD)
        b.call("free", handle)

    def _error(self, b: WordBuilder, handle: Index) -> None:
        text = self.constants.text(
            f"the model is NULL: create takes 0 to {abi.MAX_THREADS} threads, and needs memory."
        )
        b.return_if(eq(handle, 0), address_of(b, constants.SYMBOL) + text)
        text = self.constants.text(
            "the model serves one call at a time, and another was under way. "
            "Create a model for each thread."
        )
        has_refused = ne(b.atomic("load", handle, Handle.HAS_REFUSED), 0)
        b.return_if(has_refused, address_of(b, constants.SYMBOL) + text)
        b.return_(handle + self._message * WORD)

    def _exclusively(self, b: WordBuilder, alone: Routine, handle: Index, *rest: Index) -> None:
        b.return_if(eq(handle, 0), Status.BAD_INPUT.value)
        is_busy = b.atomic("exchange", handle, Handle.IS_BUSY, 1)
        b.atomic("exchange", handle, Handle.HAS_REFUSED, is_busy)
        b.return_if(ne(is_busy, 0), Status.BAD_INPUT.value)
        status = alone(b, handle, *rest)
        b.atomic("exchange", handle, Handle.IS_BUSY, 0)
        b.return_(status)

    def _begin(self, b: WordBuilder, handle: Index) -> Refusals:
        """Clears the message, and refuses a machine that cannot run the kernels."""
        b.set(handle, self._message, 0)
        refuse = Refusals(b, self.constants, handle + self._message * WORD)
        objection, numbers = self._engine.objection(b, b.get(handle, Handle.ENGINE))
        with b.if_(ne(objection, 0)):
            refuse.with_text(objection, numbers, Status.WRONG_PROCESSOR)
        return refuse

    def _fail(self, b: WordBuilder, handle: Index, context: Index, status: Index) -> None:
        out_of_memory = (
            "out of memory: the model's tensors do not fit for these inputs. "
            "Use smaller inputs, or free some memory.",
        )
        messages = [self.constants.text(*each) for each in (out_of_memory, *self._manifest.checks)]
        base, is_fault = address_of(b, constants.SYMBOL), lt(status, 0)
        fault = ex.as_expr(abi.FIRST_FAULT - status)
        check = b.word(ex.select(is_fault, fault, status - abi.FIRST_CHECK))
        text = base + b.get(base + self.constants.words(messages), check + 1)
        numbers = context + abi.Context.FIRST_DETAIL * WORD
        format_message(b, handle + self._message * WORD, text, numbers)
        b.return_if(is_fault, Status.INTERNAL_ERROR.value)
        b.return_if(eq(status, abi.OUT_OF_MEMORY), Status.OUT_OF_MEMORY.value)
        b.return_(Status.BAD_INPUT.value)
