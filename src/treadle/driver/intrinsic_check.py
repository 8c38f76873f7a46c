"""Runs an intrinsic against its own description, on random strided data."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from treadle.driver.scheduled import build
from treadle.errors import InputError
from treadle.frozen import frozen
from treadle.ir import index as ix
from treadle.ir.dtypes import Array, DType
from treadle.ir.index import Index, Symbol
from treadle.schedule.axis import Axis
from treadle.schedule.language.buffers import DeclaredBuffer, decl_buffer
from treadle.schedule.language.declared import DeclaredIntrinsic
from treadle.schedule.language.schedule import create_schedule
from treadle.schedule.language.tensor import ComputeOp, Read, Tensor, placeholder
from treadle.schedule.refusals import refusal
from treadle.schedule.terms import Term, rewrite, substitute

#: Every tensor gets two more axes: several tiles, and for each, several parts of its reduction.
_TILES, _PARTS = 3, 2
_TOLERANCES = {DType.f16: 1e-2, DType.bf16: 5e-2, DType.f32: 1e-4, DType.f64: 1e-10}


@frozen
class _Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    alignment: int

    def random(self, rng: np.random.Generator) -> tuple[Array, Array]:
        """An array, and all the memory that it lies in."""
        count = self.strides[0] * (self.shape[0] + 1) + self.alignment
        if self.dtype.is_float:
            memory = rng.uniform(-1, 1, count).astype(self.dtype.numpy)
        else:
            low, high = int(max(self.dtype.lowest, -100)), int(min(self.dtype.highest, 100))
            memory = rng.integers(low, high + 1, count).astype(self.dtype.numpy)
        start = -memory.ctypes.data % self.alignment
        strides = [each * self.dtype.size for each in self.strides]
        return np.ndarray(self.shape, memory.dtype, memory, start, strides), memory


def check_intrin(
    intrin: DeclaredIntrinsic, import_llvm: str | None = None, target: str = "cpu", seed: int = 0
) -> None:
    """Raises `ScheduleError` if its body, or its reset and update, differ from its description.

    `import_llvm` has the functions that it calls.
    """
    if not isinstance(intrin, DeclaredIntrinsic):
        raise refusal(f"check {intrin!r}", "It is not an intrinsic.", "Use te.decl_tensor_intrin.")
    rng = np.random.default_rng(seed)
    sizes = _choose_sizes(list(intrin.buffers.values()), rng)
    layouts = {tensor: _layout(buffer, sizes) for tensor, buffer in intrin.buffers.items()}
    inputs = {
        each: placeholder(layouts[each].shape, each.dtype, each.name)
        for each in intrin.op.input_tensors
    }
    parts = {"body": 1} if intrin.whole is not None else {}
    if intrin.update is not None and intrin.op.combiner:
        parts["reset and update"] = _PARTS
    pairs = {
        what: [_widened(intrin.op, inputs, sizes, count) for _ in ("expected", "found")]
        for what, count in parts.items()
    }
    ops = [op for pair in pairs.values() for op in pair]
    s = create_schedule(ops)
    # Where each tensor is does not matter to the code, so the scopes are left out.
    unscoped = {key: replace(each, declared_scope="") for key, each in intrin.buffers.items()}
    for _, op in pairs.values():
        outer = [*op.axis[:2], *op.reduce_axis[:1]]
        # A last loop of one iteration marks the tile, which may have no loop of its own.
        last, tile = s[op].split(outer[-1], 1)
        order = [*outer[:-1], last, tile]
        s[op].reorder(*order, *(each for each in s[op].loops if each not in order))
        s[op].tensorize(tile, replace(intrin, buffers=unscoped))
        if import_llvm is not None:
            s[op].pragma(tile, "import_llvm", import_llvm)

    arguments = {new: layouts[old] for old, new in inputs.items()}
    for op in ops:
        for old, new in zip(intrin.op.outputs, op.outputs, strict=True):
            arguments[new] = replace(layouts[old], shape=(_TILES, 1, *layouts[old].shape[2:]))
    binds = {x: decl_buffer(x.shape, x.dtype, strides=y.strides) for x, y in arguments.items()}
    data = {tensor: layout.random(rng) for tensor, layout in arguments.items()}
    before = {tensor: memory.copy() for tensor, (_, memory) in data.items()}
    function = build(s, list(arguments), target, name="treadle_check", binds=binds)

    def differs(cause: str) -> Exception:
        return refusal(
            f"trust the intrinsic {intrin.name}", cause, "Correct its code or its description."
        )

    try:
        function(*(x for x, _ in data.values()))
    except InputError as error:
        raise differs(f"It read or wrote to memory that is not its own: {error}") from None
    for what, (expected, found) in pairs.items():
        for ours, theirs in zip(expected.outputs, found.outputs, strict=True):
            if cause := _difference(data[theirs][0], data[ours][0]):
                strides = list(arguments[theirs].strides[2:])
                raise differs(f"With strides {strides}, its {what} gave {theirs.name}{cause}.")
    for tensor, (array, memory) in data.items():
        if tensor not in inputs.values():
            start = array.ctypes.data - memory.ctypes.data
            np.ndarray(array.shape, array.dtype, before[tensor], start, array.strides)[...] = array
        if memory.tobytes() != before[tensor].tobytes():
            raise differs(f"It wrote to memory of {tensor.name} that is not part of its result.")


def _choose_sizes(buffers: Sequence[DeclaredBuffer], rng: np.random.Generator) -> dict[Symbol, int]:
    """Odd sizes, and strides that leave gaps."""
    symbols = ix.symbols_of(*(each for buffer in buffers for each in buffer.extents))
    sizes = {each: int(rng.choice([5, 7, 11])) for each in sorted(symbols, key=lambda s: s.key)}
    for depth in range(1, max(len(each.extents) for each in buffers) + 1):
        chosen: dict[Symbol, int] = {}
        for buffer in (each for each in buffers if len(each.extents) >= depth):
            inner = slice(len(buffer.extents) - depth + 1, None)
            least = _span(buffer.extents[inner], buffer.steps[inner], sizes)
            for symbol in ix.symbols_of(buffer.steps[-depth]).difference(sizes):
                chosen[symbol] = max(chosen.get(symbol, 0), least + int(rng.integers(1, 5)))
        sizes |= chosen
    return sizes


def _span(shape: Sequence[Index], strides: Sequence[Index], sizes: Mapping[Symbol, int]) -> int:
    return 1 + sum(
        ix.evaluate((n - 1) * step, sizes) for n, step in zip(shape, strides, strict=True)
    )


def _layout(buffer: DeclaredBuffer, sizes: Mapping[Symbol, int]) -> _Layout:
    dtype = buffer.data.type.dtype
    unit = math.lcm(buffer.offset_factor, buffer.data_alignment // dtype.size)
    tile = (_span(buffer.extents, buffer.steps, sizes) // unit + 1) * unit
    shape, strides = ([ix.evaluate(n, sizes) for n in x] for x in (buffer.extents, buffer.steps))
    return _Layout(
        (_TILES, _PARTS, *shape), (tile * _PARTS, tile, *strides), dtype, buffer.data_alignment
    )


def _widened(
    op: ComputeOp, inputs: Mapping[Tensor, Tensor], sizes: Mapping[Symbol, int], parts: int
) -> ComputeOp:
    """`op` with fixed sizes, for each tile, and reduced over that many parts."""
    tile, part = Axis.over("tile", _TILES), Axis.over("part", parts, is_reduction=True)
    axes = [
        Axis.over(x.name, ix.evaluate(x.extent, sizes), x.is_reduction, ix.evaluate(x.start, sizes))
        for x in (*op.axis, *op.reduce_axis)
    ]
    values: dict[Symbol, Any] = {
        x.index: y for x, y in zip((*op.axis, *op.reduce_axis), axes, strict=True)
    }

    def rule(term: Term) -> Term:
        if not isinstance(term, Read):
            return term
        return inputs[term.tensor](tile, part if op.combiner else 0, *term.operands)

    moved = op.changed(lambda terms: rewrite(substitute(terms, {**values, **sizes}), rule))
    spatial = [tile, Axis.over("unit", 1), *axes[: len(op.axis)]]
    reduced = (part, *axes[len(op.axis) :]) if op.combiner else ()
    fields = {"combiner": op.combiner, "conditions": moved.conditions, "initial": moved.initial}
    return ComputeOp.of(op.name, spatial, moved.terms, reduce_axis=reduced, **fields)


def _difference(found: Array, expected: Array) -> str:
    """The first element that differs by more than rounding, in words."""
    same = found == expected
    if tolerance := _TOLERANCES.get(DType.of(found)):
        left, right = found.astype(np.float64), expected.astype(np.float64)
        scale = np.abs(right[np.isfinite(right)]).max(initial=0)
        same = np.isclose(left, right, tolerance, tolerance * scale, equal_nan=True)
    if same.all():
        return ""
    at = tuple(np.argwhere(~same)[0].tolist())
    return f"{list(at[2:])} = {found[at]}, but its description gives {expected[at]}"
