"""The calls of a library of named functions. Each checks what `runtime.arguments` does."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping
from functools import partial, reduce

from treadle.artifact import Manifest
from treadle.artifact.formula import Formula
from treadle.codegen.support.words import WORD, Routine, WordBuilder, eq, lt, ne
from treadle.export.constants import Constants, Refusals
from treadle.export.engine import Engine, Listed
from treadle.export.handles import Handle, Handles
from treadle.export.interface import checked_input
from treadle.export.records import Tensor
from treadle.ir import abi
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.buffer import dense_strides
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.ir.program import FunctionInfo, Parameter, TensorInfo


def calls_of(manifest: Manifest) -> dict[str, FunctionInfo[Formula]]:
    """Each function, by what follows the library's prefix in the name of its call."""
    calls: dict[str, FunctionInfo[Formula]] = {}
    for function in manifest.functions:
        name = "call_" + re.sub(r"\W", "_", function.name, flags=re.ASCII)
        while name in calls:
            name += "_"
        calls[name] = function
    return calls


def tensors_of(function: FunctionInfo[Formula]) -> list[TensorInfo]:
    """What a caller lists: the parameters, and then a scalar for each result."""

    def described(each: Parameter[Formula]) -> TensorInfo:
        sizes = enumerate(each.shape or ())
        shape = [f"{each.name}.shape[{n}]" if isinstance(x, list) else x for n, x in sizes]
        return TensorInfo(each.name, each.dtype, tuple(shape))

    results = (TensorInfo(f"result {n}", dtype, ()) for n, dtype in enumerate(function.results))
    return [*map(described, function.parameters), *results]


class FunctionInterface(Handles):
    def __init__(self, manifest: Manifest, texts: Constants, engine: Engine) -> None:
        super().__init__(manifest, texts, engine)
        alone = {
            name: Routine(f"library_alone_{name}", partial(self._check_and_call, function=each))
            for name, each in calls_of(manifest).items()
        }
        calls = {name: partial(self._call, alone=each) for name, each in alone.items()}
        self._build(calls, list(alone.values()))

    def _call(self, b: WordBuilder, handle: Index, arguments: Index, *, alone: Routine) -> None:
        self._exclusively(b, alone, handle, arguments)

    def _check_and_call(
        self, b: WordBuilder, handle: Index, arguments: Index, *, function: FunctionInfo[Formula]
    ) -> None:
        refuse, infos = self._begin(b, handle), tensors_of(function)
        if infos:
            refuse.when(eq(arguments, 0), "the list of arguments is NULL. Give a tensor for each.")
        check = partial(checked_input, b, refuse, sizes={}, nouns=("argument", "function"))
        tensors = [check(x, arguments + n * Tensor.WORDS * WORD) for n, x in enumerate(infos)]
        words, buffers = _words(b, refuse, function, tensors)
        given, results = b.local(len(words) + 1), b.local(len(function.results) + 1)
        for position, word in enumerate(words):
            b.set(given, position, word)
        record, lists = b.get(handle, Handle.ENGINE), (given, results)
        status, context = self._engine.call_function(
            b, refuse, record, function.entry, lists, buffers
        )
        with b.if_(ne(status, abi.OK)):
            self._fail(b, handle, context, status)
        for n, dtype in enumerate(function.results):
            b.call(
                "memmove", tensors[len(function.parameters) + n][0], results + n * WORD, dtype.size
            )


def _words(
    b: WordBuilder, refuse: Refusals, function: FunctionInfo[Formula], tensors: list[list[Index]]
) -> tuple[list[Index], list[tuple[Listed, bool]]]:
    """The entry's inputs, and each buffer among them with whether it is written."""
    given = list(zip(function.parameters, tensors, strict=False))
    sizes = {x.name: _scalar(b, x.dtype, data) for x, (data, *_) in given if x.shape is None}
    for each, (_, *shape) in given:
        layout = zip(
            (*(each.shape or ()), *each.strides), (*shape, *dense_strides(shape)), strict=True
        )
        sizes = {name: b.word(found) for name, found in layout if isinstance(name, str)} | sizes
    words, buffers = list[Index](), list[tuple[Listed, bool]]()
    for each, (data, *shape) in given:
        if each.shape is None:
            words.append(sizes[each.name])
            continue
        name, count = f"argument {each.name!r}", b.word(ix.product(shape))
        strides = [_evaluate(b, formula, sizes) for formula in each.strides]
        for axis, (size, step) in enumerate(zip(shape, dense_strides(shape), strict=True)):
            wanted = _evaluate(b, each.shape[axis], sizes)
            parts = f"{name} has size ", size, f" in axis {axis}, but must have ", wanted, "."
            refuse.when(ne(size, wanted), *parts)
            has_gaps = ex.both(lt(1, size), ne(count, 0), ne(step, strides[axis]))
            refuse.when(has_gaps, f"{name} was built with strides that are not row-major.")
        is_misaligned = ne(ex.apply("and", data, each.alignment - 1), 0)
        refuse.when(is_misaligned, f"{name} is not aligned to {each.alignment} bytes.")
        buffers.append(
            (Listed(each.name, len(words), data, count * each.dtype.size), each.is_written)
        )
        words += data, *shape, *strides
    for room, cause in function.requirements:
        refuse.when(lt(_evaluate(b, room, sizes), 0), f"{cause} Use other sizes.")
    for (x, writes_x), (y, writes_y) in itertools.combinations(buffers, 2):
        if writes_x or writes_y:
            end = ix.minimum(x.address + x.size, y.address + y.size)
            message = f"{x.name!r} and {y.name!r} overlap, and one is written. Keep them apart."
            refuse.when(lt(ix.maximum(x.address, y.address), end), message)
    return words, buffers


def _scalar(b: WordBuilder, dtype: DType, address: Index) -> Index:
    """An integer's value, or a float's bits."""
    kind = DType(f"uint{8 * dtype.size}") if not dtype.is_integer else dtype
    value = ex.load(ex.reinterpret(ex.as_expr(address), ir.pointer_to(kind)), 0)
    return b.word(ex.convert(value, DType.i64))


def _evaluate(b: WordBuilder, formula: Formula, sizes: Mapping[str, Index]) -> Index:
    if not isinstance(formula, list):
        return sizes[formula] if isinstance(formula, str) else formula
    operation, *operands = formula
    values = (ex.as_expr(_evaluate(b, each, sizes)) for each in operands)
    return b.word(reduce(partial(ex.apply, str(operation)), values))
