"""Gathers and scatters."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.errors import ModelError
from treadle.frontends.torch.registry import Result, as_value, aten, with_an_axis
from treadle.graph import ops
from treadle.graph.bounds import bounds_of
from treadle.graph.builder import current
from treadle.graph.formulas import indexing
from treadle.graph.nodes import Value
from treadle.graph.ops import Operand
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape, product


def _from_front(indices: Value, x: Value, dim: int) -> Value:
    """Unlike in `x[indices]`, a negative index is an error."""
    size, bounds = x.shape[ops.checked_axis(dim, len(x.shape))], bounds_of(indices)
    if bounds and current().proves(0, bounds[0]):
        return ops.checked_indices(indices, size)
    return ops.checked_within(indices, size - 1, "the indices")


@aten("index_select")
def index_select(result: Result, x: Value, dim: int, indices: Value) -> Value:
    x = with_an_axis(x)
    taken = ops.take(x, _from_front(indices, x, dim), ops.checked_axis(dim, len(x.shape)))
    return ops.reshape(taken, result.shape)


@aten("embedding")
def embedding(result: Result, table: Value, indices: Value, *for_training: object) -> Value:
    return index_select(result, table, 0, indices)


@aten("gather")
def gather(result: Result, x: Value, dim: int, indices: Value, sparse_grad: bool = False) -> Value:
    if 0 in indices.shape:
        return ops.full(result.shape, 0, x.dtype)
    x = with_an_axis(x)
    taken = indexing.gather_elements(x, _from_front(with_an_axis(indices), x, dim), axis=dim)
    return ops.reshape(taken, result.shape)


@aten("scatter.src", "scatter.value")
def scatter(
    result: Result, x: Value, dim: int, indices: Value, source: Operand, reduction: str = "none"
) -> Value:
    if 0 in indices.shape:
        return x
    updates, indices = as_value(source, x.dtype), with_an_axis(indices)
    for axis, size in enumerate(updates.shape):
        ops.require(indices.shape[axis], "le", size, "the indices exceed ", updates.shape)
        updates = ops.slice_axis(updates, axis, 0, indices.shape[axis])
    updates = ops.broadcast_to(updates, indices.shape)
    indices = _from_front(indices, with_an_axis(x), dim)
    y = indexing.scatter_elements(with_an_axis(x), indices, updates, axis=dim, reduction=reduction)
    return ops.reshape(y, x.shape)


@aten("scatter_add")
def scatter_add(result: Result, x: Value, dim: int, indices: Value, source: Value) -> Value:
    return scatter(result, x, dim, indices, source, "add")


@aten("take")
def take(result: Result, x: Value, indices: Value) -> Value:
    return ops.gather(_flat(x), indices, 0)


@aten("put")
def put(result: Result, x: Value, indices: Value, source: Value, accumulate: bool = False) -> Value:
    flat, indices, source = map(_flat, (x, indices, source))
    return ops.reshape(index_put(result, flat, [indices], source, accumulate), x.shape)


def _flat(x: Value) -> Value:
    return ops.reshape(x, [product(x.shape)])


def _coordinates(positions: Value, shape: Shape) -> list[Value]:
    return [
        ops.elementwise("rem", ops.div(positions, product(shape[axis + 1 :])), size)
        for axis, size in enumerate(shape)
    ]


def _true_positions(x: Value) -> Value:
    return ops.true_positions(ops.cast(x, DType.bool_))


def _as_rows(positions: Value, shape: Shape) -> Value:
    if not shape:
        return ops.full((*positions.shape, 0), 0, DType.i64)
    return ops.stack(_coordinates(positions, shape), 1)


@aten("nonzero")
def nonzero(result: Result, x: Value) -> Value:
    return _as_rows(_true_positions(x), x.shape)


@aten("nonzero_static")
def nonzero_static(result: Result, x: Value, size: Index, fill_value: int = -1) -> Value:
    return ops.with_length(nonzero(result, x), 0, result.shape[0], ops.scalar(fill_value))


@aten("masked_select")
def masked_select(result: Result, x: Value, mask: Value) -> Value:
    shape = ops.broadcast_shapes(x.shape, mask.shape)
    x, mask = (ops.broadcast_to(each, shape) for each in (x, mask))
    return ops.take(_flat(x), _true_positions(mask), 0)


@aten("masked_scatter")
def masked_scatter(result: Result, x: Value, mask: Value, source: Value) -> Value:
    mask, source = ops.broadcast_to(ops.cast(mask, DType.bool_), result.shape), _flat(source)
    ones, (length,) = ops.cast(_flat(mask), DType.i64), source.shape
    count = ops.read_size(ops.reduce_all(ones, "add"), "count", 0, ones.shape[0])
    ops.require(count, "le", length, "the mask takes ", count, " elements of only ", length)
    # Position 0 is for the elements before the mask's first.
    source = ops.pad(source, [1], [0], ops.scalar(0, source.dtype))
    taken = ops.take(source, ops.minimum(ops.scan(ones, "add", 0), length), 0)
    return ops.where(mask, ops.reshape(taken, result.shape), x)


def _without_masks(x: Value, indices: Sequence[Value | None]) -> list[Value | None]:
    """A mask stands for the coordinates of its true elements, one vector for each of its axes."""
    plain: list[Value | None] = []
    for each in indices:
        if not (each and _is_mask(each)):
            plain.append(each)
            continue
        if not each.shape:
            raise ModelError("a mask with no axes is not supported")
        mask = ops.with_shape(each, x.shape[len(plain) :][: len(each.shape)], "the mask")
        plain += _coordinates(_true_positions(mask), mask.shape)
    return plain


class _Subscript:
    """`x[indices]`, as one gather from x with its indexed axes merged."""

    def __init__(self, x: Value, indices: Sequence[Value | None]) -> None:
        given = {axis: each for axis, each in enumerate(_without_masks(x, indices)) if each}
        others = [axis for axis in range(len(x.shape)) if axis not in given]
        #: The indices' shape goes where their axes were if those are neighbours, or else first.
        self.axis = min(given) if max(given) - min(given) < len(given) else 0
        self.order = [*others[: self.axis], *given, *others[self.axis :]]
        self.moved = ops.transpose(x, self.order)
        sizes, shape = [x.shape[axis] for axis in given], self.moved.shape
        merged = (*shape[: self.axis], product(sizes), *shape[self.axis + len(given) :])
        self.table = ops.reshape(self.moved, merged)
        self.positions = ops.ravel(list(map(ops.checked_indices, given.values(), sizes)), sizes)


def _is_mask(indices: Value) -> bool:
    return indices.dtype in (DType.bool_, DType.u8)


@aten("index.Tensor", "_unsafe_index.Tensor")
def index(result: Result, x: Value, indices: Sequence[Value | None]) -> Value:
    given = [(axis, each) for axis, each in enumerate(indices) if each]
    if _is_outer_product([each for _, each in given]) and given[-1][0] - given[0][0] < len(given):
        # One axis at a time keeps the layout, and checks a few short vectors. Resizing does this.
        for axis, each in given:
            x = ops.gather(x, ops.reshape(each, each.shape[:1]), axis)
        return x
    subscript = _Subscript(x, indices)
    return ops.take(subscript.table, subscript.positions, subscript.axis)


def _is_outer_product(indices: Sequence[Value]) -> bool:
    return all(
        not _is_mask(each) and each.shape and each.shape[1:] == (1,) * (len(indices) - 1 - n)
        for n, each in enumerate(indices)
    )


@aten("index_put", "_unsafe_index_put")
def index_put(
    result: Result,
    x: Value,
    indices: Sequence[Value | None],
    values: Value,
    accumulate: bool = False,
) -> Value:
    values, mask = ops.cast(values, x.dtype), indices[-1]
    combine = ops.either if x.dtype is DType.bool_ else ops.add
    if mask and _is_mask(mask) and not any(indices[:-1]) and product(values.shape) == 1:
        rest = len(x.shape) - len(mask.shape) - len(indices) + 1
        mask, values = ops.reshape(mask, mask.shape + (1,) * rest), ops.reshape(values, ())
        return ops.where(
            ops.cast(mask, DType.bool_), combine(x, values) if accumulate else values, x
        )
    subscript = _Subscript(x, indices)
    axis, positions, table = subscript.axis, subscript.positions, subscript.table
    before, after, count = table.shape[:axis], table.shape[axis + 1 :], product(positions.shape)
    shape = (*before, *positions.shape, *after)
    values = ops.squeeze(values, range(len(values.shape) - len(shape)))
    values = ops.broadcast_to(values, shape)
    values = ops.move_axis(ops.reshape(values, (*before, count, *after)), axis, 0)
    table, rows = ops.move_axis(table, axis, 0), ops.reshape(positions, [count])
    reducer = ("max" if x.dtype is DType.bool_ else "add") if accumulate else None
    updated = ops.scatter(ops.flatten(table, 1), rows, ops.flatten(values, 1), reducer)  # type: ignore[arg-type]
    updated = ops.move_axis(ops.reshape(updated, table.shape), 0, axis)
    back = sorted(range(len(x.shape)), key=subscript.order.__getitem__)
    return ops.transpose(ops.reshape(updated, subscript.moved.shape), back)
