"""Operators that make tensors, or only rearrange elements. Most read just the result's shape."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.frontends.torch.registry import Result, as_value, aten
from treadle.graph import ops
from treadle.graph.nodes import Value
from treadle.graph.ops import Operand
from treadle.graph.sizes import is_less
from treadle.ir.index import Index, ceildiv, maximum, minimum, product, total


@aten(
    "_conj_physical",
    "_to_copy",
    "_unsafe_view",
    "alias",
    "clone",
    "convert_element_type",
    "detach",
    "lift_fresh_copy",
    "squeeze",
    "unsqueeze",
    "view.default",
)
def reshape(result: Result, x: Value, *ignored: object) -> Value:
    return x if x.shape == result.shape else ops.reshape(x, result.shape)


@aten("expand")
def expand(result: Result, x: Value, sizes: object, implicit: bool = False) -> Value:
    return ops.broadcast_to(x, result.shape)


@aten("copy", "fill", "full", "full_like")
def fill(result: Result, like: object, source: Operand, non_blocking: bool = False) -> Value:
    return ops.broadcast_to(as_value(source, result.dtype), result.shape)


@aten("empty", "empty_permuted", "empty_strided", "new_empty_strided")
def empty(result: Result, *ignored: object) -> Value:
    return ops.full(result.shape, 0, result.dtype)


@aten("scalar_tensor")
def scalar_tensor(result: Result, number: Operand) -> Value:
    return as_value(number, result.dtype)


@aten("arange.start_step")
def arange(result: Result, start: Operand, end: Operand, step: Operand = 1) -> Value:
    steps = ops.cast(ops.iota(result.shape[0]), result.wide)
    steps = steps if step == 1 else ops.mul(steps, as_value(step, result.wide))
    return steps if start == 0 else ops.add(steps, as_value(start, result.wide))


@aten("permute")
def permute(result: Result, x: Value, dims: Sequence[int]) -> Value:
    return ops.transpose(x, ops.checked_axes(dims, len(x.shape))) if x.shape else x


def _from_the_front(position: Index | None, size: Index) -> Index:
    return 0 if position is None else maximum(position + is_less(position, 0) * size, 0)


@aten("slice.Tensor")
def slice_(
    result: Result,
    x: Value,
    dim: int = 0,
    start: Index | None = None,
    end: Index | None = None,
    step: int = 1,
) -> Value:
    dim = ops.checked_axis(dim, len(x.shape))
    start, size = _from_the_front(start, x.shape[dim]), x.shape[dim]
    if not result.shape:  # data decide it
        end = size if end is None else minimum(_from_the_front(end, size), size)
        return ops.slice_axis(
            x, dim, minimum(start, size), ceildiv(maximum(end - start, 0), step), step
        )
    count = result.shape[dim]
    # PyTorch's size may rest on a guard, which an exported program no longer checks.
    last = start + (count - 1) * step
    ops.require(is_less(0, count) * (last + 1), "le", x.shape[dim], "a slice exceeds ", x.shape)
    return ops.slice_axis(x, dim, start, count, step)


@aten("select.int")
def select(result: Result, x: Value, dim: int, index: Index) -> Value:
    return ops.gather(x, ops.scalar(index), dim)


@aten("split_with_sizes")
def split(result: Result, x: Value, sizes: Sequence[Index], dim: int = 0) -> list[Value]:
    dim = ops.checked_axis(dim, len(x.shape))
    sizes = ops.checked_shape(sizes)
    ops.require(total(sizes), "eq", x.shape[dim], "cannot split ", x.shape, " into ", sizes)
    return [ops.slice_axis(x, dim, total(sizes[:n]), size) for n, size in enumerate(sizes)]


@aten("cat.default")
def cat(result: Result, pieces: Sequence[Value], dim: int = 0) -> Value:
    # An empty vector goes with any rank, which is how caches start.
    kept = [ops.cast(each, result.dtype) for each in pieces if each.shape != (0,)]
    return ops.concat(kept, dim) if kept else pieces[0]


@aten("flip")
def flip(result: Result, x: Value, dims: Sequence[int]) -> Value:
    for axis in ops.checked_axes(dims, len(x.shape)) if x.shape else ():
        x = ops.flip(x, axis)
    return x


@aten("repeat")
def repeat(result: Result, x: Value, repeats: Sequence[Index]) -> Value:
    sizes = (1,) * (len(repeats) - len(x.shape)) + x.shape
    spread = ops.reshape(x, [each for size in sizes for each in (1, size)])
    shape = tuple(each for pair in zip(repeats, sizes, strict=True) for each in pair)
    return ops.reshape(ops.broadcast_to(spread, shape), result.shape)


@aten("constant_pad_nd")
def pad(result: Result, x: Value, pads: Sequence[Index], value: Operand = 0) -> Value:
    """`pads` has a pair for each of the last axes, from the last one back."""
    unpadded: list[Index] = [0] * (len(x.shape) - len(pads) // 2)
    before, after = [*unpadded, *pads[-2::-2]], [*unpadded, *pads[::-2]]
    return ops.pad(x, before, after, as_value(value, x.dtype))


@aten("slice_scatter")
def slice_scatter(
    result: Result,
    x: Value,
    source: Value,
    dim: int = 0,
    start: Index | None = None,
    end: Index | None = None,
    step: int = 1,
) -> Value:
    rank = len(x.shape)
    dim = ops.checked_axis(dim, rank)
    if (count := source.shape[dim]) == 0:
        return x
    offsets = ops.sub(ops.iota(x.shape[dim]), _from_the_front(start, x.shape[dim]))
    positions = ops.clip(ops.div(offsets, step), 0, count - 1)
    is_written = ops.equal(ops.mul(positions, step), offsets)
    is_written = ops.reshape(is_written, ops.replaced([1] * rank, dim, x.shape[dim]))
    ops.require(1, "le", count, "the slice that is assigned to is empty")
    return ops.where(is_written, ops.take(ops.cast(source, x.dtype), positions, dim), x)


@aten("select_scatter")
def select_scatter(result: Result, x: Value, source: Value, dim: int, index: Index) -> Value:
    return slice_scatter(result, x, ops.unsqueeze(source, [dim]), dim, index)


@aten("diagonal.default")
def diagonal(result: Result, x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    axes = ops.checked_axes([dim1, dim2], len(x.shape))
    x = ops.transpose(x, [*(axis for axis in range(len(x.shape)) if axis not in axes), *axes])
    *outer, rows, columns = x.shape
    first = offset if offset >= 0 else -offset * columns
    positions = ops.add(ops.mul(ops.iota(result.shape[-1]), columns + 1), first)
    return ops.take(ops.reshape(x, (*outer, rows * columns)), positions, len(outer))


@aten("diagonal_scatter")
def diagonal_scatter(
    result: Result, x: Value, source: Value, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Value:
    rank = len(x.shape)
    dim1, dim2 = ops.checked_axes([dim1, dim2], rank)
    rows, columns = (ops.iota(x.shape[axis], axis, rank) for axis in (dim1, dim2))
    along, across = (dim1, dim2) if offset >= 0 else (dim2, dim1)
    source = ops.with_length(
        ops.cast(source, x.dtype), rank - 2, x.shape[along], ops.scalar(0, x.dtype)
    )
    source = ops.unsqueeze(ops.move_axis(source, -1, along - (across < along)), [across])
    return ops.where(ops.equal(ops.add(rows, offset), columns), source, x)


@aten("unfold")
def unfold(result: Result, x: Value, dimension: int, size: int, step: int) -> Value:
    if not x.shape:
        return ops.broadcast_to(x, result.shape)
    axis = ops.checked_axis(dimension, len(x.shape))
    ops.require(size, "le", x.shape[axis], "a window of ", size, " does not fit ", x.shape)
    positions = ops.add(ops.mul(ops.iota(result.shape[axis], 0, 2), step), ops.iota(size))
    return ops.move_axis(ops.take(x, positions, axis), axis + 1, -1)


@aten("pixel_shuffle")
def pixel_shuffle(result: Result, x: Value, factor: int) -> Value:
    """With open sizes, PyTorch's own decomposition takes exponential time in a chain of these."""
    images = ops.reshape(x, (product(result.shape[:-2]), factor, factor, *x.shape[-2:]))
    return ops.reshape(ops.transpose(images, [0, 3, 1, 4, 2]), result.shape)


@aten("pixel_unshuffle")
def pixel_unshuffle(result: Result, x: Value, factor: int) -> Value:
    height, width = result.shape[-2:]
    images = ops.reshape(x, (product(x.shape[:-2]), height, factor, width, factor))
    return ops.reshape(ops.transpose(images, [0, 2, 4, 1, 3]), result.shape)
