"""The functions of a model's header, in loop IR."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from treadle.artifact import Manifest
from treadle.codegen.support.words import WORD, Routine, WordBuilder, eq, lt, ne
from treadle.export import constants
from treadle.export.constants import Constants, Refusals, address_of
from treadle.export.engine import ON_HOST, STATE_IN_PLACE, Engine, starts_of
from treadle.export.handles import Handle, Handles
from treadle.export.records import DTYPE_CODES, OPEN, Info, Status, Tensor
from treadle.export.sequences import Sequences
from treadle.ir import abi
from treadle.ir import expr as ex
from treadle.ir.index import Index
from treadle.ir.program import TensorInfo
from treadle.targets.drivers import PER_THREAD_STREAM


class Interface(Handles):
    def __init__(
        self, manifest: Manifest, texts: Constants, engine: Engine, sequences: Sequences | None
    ) -> None:
        # To C, the state is the last inputs.
        manifest = replace(manifest, inputs=manifest.inputs + manifest.state)
        super().__init__(manifest, texts, engine)
        self._input_starts = starts_of(manifest.inputs)
        self._run_alone = Routine("library_run_alone", self._check_and_run)
        helpers = [self._run_alone]
        if sequences:
            extend = Routine("library_extend_alone", partial(self._extend_alone, on=sequences))
            helpers += extend, sequences.resize
        bodies: dict[str, Callable[..., None]] = {
            "run": self._run,
            "input_count": partial(_count, tensors=manifest.inputs),
            "output_count": partial(_count, tensors=manifest.outputs),
            "input_info": partial(self._describe, tensors=manifest.inputs),
            "output_info": partial(self._describe, tensors=manifest.outputs),
            "dimension_name": _dimension_name,
        }
        if engine.takes_streams:
            bodies["run_on_stream"] = self._run_on_stream
        if manifest.state:
            bodies["state_count"] = partial(_count, tensors=manifest.state)
        if sequences:
            bodies |= sequences.public | {"sequence_extend": partial(self._extend, alone=extend)}
        self._build(bodies, helpers)

    def _run(self, b: WordBuilder, handle: Index, inputs: Index, outputs: Index) -> None:
        self._exclusively(b, self._run_alone, handle, inputs, outputs, ON_HOST)

    def _run_on_stream(
        self, b: WordBuilder, handle: Index, inputs: Index, outputs: Index, stream: Index
    ) -> None:
        # A handle that would pass for one of the engine's own is refused as that one is.
        stream = b.word(ex.select(lt(stream, 0), ex.as_expr(PER_THREAD_STREAM), stream))
        self._exclusively(b, self._run_alone, handle, inputs, outputs, stream)

    def _extend(
        self,
        b: WordBuilder,
        handle: Index,
        sequence: Index,
        ids: Index,
        count: Index,
        logits: Index,
        *,
        alone: Routine,
    ) -> None:
        self._exclusively(b, alone, handle, sequence, ids, count, logits)

    def _extend_alone(
        self,
        b: WordBuilder,
        handle: Index,
        sequence: Index,
        ids: Index,
        count: Index,
        logits: Index,
        *,
        on: Sequences,
    ) -> None:
        def run(inputs: Index, outputs: Index) -> Index:
            return self._run_alone(b, handle, inputs, outputs, STATE_IN_PLACE)

        record = b.get(handle, Handle.ENGINE)
        on.extend(b, self._begin(b, handle), record, run, (sequence, ids, count, logits))

    def _check_and_run(
        self, b: WordBuilder, handle: Index, inputs: Index, outputs: Index, stream: Index
    ) -> None:
        manifest, starts, refuse = self._manifest, self._output_starts, self._begin(b, handle)
        if manifest.inputs:
            refuse.when(eq(inputs, 0), "the list of inputs is NULL. Give a tensor for each input.")
        if manifest.outputs:
            refuse.when(eq(outputs, 0), "the list of outputs is NULL. Give room for each output.")
        given, results = b.local(self._input_starts[-1]), b.local(starts[-1])
        sizes: dict[str, tuple[Index, str]] = {}
        for n, info in enumerate(manifest.inputs):
            words = checked_input(b, refuse, info, inputs + n * Tensor.WORDS * WORD, sizes)
            for position, word in enumerate(words, self._input_starts[n]):
                b.set(given, position, word)

        record = b.get(handle, Handle.ENGINE)
        status, context = self._engine.call(b, refuse, record, (given, results), stream)
        with b.if_(ne(status, abi.OK)):
            self._fail(b, handle, context, status)

        # Only now, because the last run's outputs may have been this one's inputs.
        held = handle + Handle.OUTPUTS * WORD
        self._engine.release_outputs(b, record, held, stream)
        b.call("memmove", held, results, starts[-1] * WORD)
        for n, info in enumerate(manifest.outputs):
            tensor = outputs + n * Tensor.WORDS * WORD
            b.set(tensor, Tensor.DATA, b.get(held, starts[n]))
            b.set(tensor, Tensor.DTYPE, DTYPE_CODES[info.dtype])
            b.set(tensor, Tensor.RANK, len(info.shape))
            b.set(tensor, Tensor.SHAPE, held + (starts[n] + 1) * WORD)

    def _describe(
        self, b: WordBuilder, index: Index, record: Index, *, tensors: Sequence[TensorInfo]
    ) -> None:
        base, add = address_of(b, constants.SYMBOL), self.constants
        for n, info in enumerate(tensors):
            names = [add.text(size) if isinstance(size, str) else None for size in info.shape]
            shape = add.words([OPEN if isinstance(size, str) else size for size in info.shape])
            add.words([0 if name is None else name - shape for name in names])
            with b.if_(ex.both(eq(index, n), ne(record, 0))):
                b.set(record, Info.NAME, base + add.text(info.name))
                b.set(record, Info.DTYPE, DTYPE_CODES[info.dtype])
                b.set(record, Info.RANK, len(info.shape))
                b.set(record, Info.SHAPE, base + shape)
                b.return_(Status.OK.value)
        b.return_(Status.BAD_INPUT.value)


def _count(b: WordBuilder, *, tensors: Sequence[TensorInfo]) -> None:
    b.return_(len(tensors))


def _dimension_name(b: WordBuilder, info: Index, axis: Index) -> None:
    b.return_if(eq(info, 0))
    rank, shape = b.get(info, Info.RANK), b.get(info, Info.SHAPE)
    b.return_if(ex.apply("or", lt(axis, 0), lt(rank - 1, axis)))
    distance = b.get(shape, rank + axis)
    b.return_if(ne(distance, 0), shape + distance)


def checked_input(
    b: WordBuilder,
    refuse: Refusals,
    info: TensorInfo,
    tensor: Index,
    sizes: dict[str, tuple[Index, str]],
    nouns: tuple[str, str] = ("input", "model"),
) -> list[Index]:
    """An input's address and dimensions. `sizes` has each named one so far, and its place."""
    name, taker, code = f"{nouns[0]} {info.name!r}", nouns[1], DTYPE_CODES[info.dtype]
    takes = f", but the {taker} takes [{', '.join(map(str, info.shape))}]."
    data, dtype, rank, shape = (b.get(tensor, field) for field in range(Tensor.WORDS))
    wanted = f", but the {taker} takes {info.dtype.value}, which is {code}."
    refuse.when(ne(dtype, code), f"{name} has dtype ", dtype, wanted)
    refuse.when(ne(rank, len(info.shape)), f"{name} has ", rank, f" axes{takes}")
    if info.shape:
        refuse.when(eq(shape, 0), f"{name} has a NULL shape{takes}")
    dimensions = [b.get(shape, axis) for axis in range(len(info.shape))]
    for axis, (expected, size) in enumerate(zip(info.shape, dimensions, strict=True)):
        is_wrong = ne(size, expected) if isinstance(expected, int) else lt(size, 0)
        refuse.when(is_wrong, f"{name} has size ", size, f" in axis {axis}{takes}")
        place = f"axis {axis} of {info.name!r}"
        if isinstance(expected, str) and sizes.setdefault(expected, (size, place))[0] is not size:
            known, other = sizes[expected]
            refuse.when(
                ne(size, known),
                *(f"the {nouns[0]}s disagree on the dimension {expected!r}: it is ", known),
                *(f" in {other}, but ", size, f" in {place}. Give both the same size."),
            )
    is_missing = ex.both(eq(data, 0), *(ne(size, 0) for size in dimensions))
    refuse.when(is_missing, f"{name} has NULL data. Give the address of its elements.")
    refuse.when(
        ne(ex.apply("and", data, info.dtype.size - 1), 0),
        f"the data of {name} are not aligned. Put them at a multiple of {info.dtype.size} bytes.",
    )
    return [data, *dimensions]
