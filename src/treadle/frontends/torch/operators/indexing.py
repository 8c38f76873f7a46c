"""Gathers and scatters."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.errors import ModelError
from treadle.frontends.torch.registry import Result, as_value, aten
from treadle.graph import ops
from treadle.graph.bounds import bounds_of
from treadle.graph.builder import current
from treadle.graph.formulas import indexing
from treadle.graph.nodes import Value
from treadle.graph.ops import Operand
from treadle.ir.dtypes import DType
from treadle.ir.index import product


@aten("index_select")
def index_select(result: Result, x: Value, dim: int, indices: Value) -> Value:
    """Unlike in `x[indices]`, a negative index is an error."""
    dim, bounds = ops.checked_axis(dim, len(x.shape)), bounds_of(indices)
    if bounds and current().proves(0, bounds[0]):
        taken = ops.gather(x, indices, dim)
    else:
        taken = ops.take(x, ops.checked_within(indices, x.shape[dim] - 1, "the indices"), dim)
    return ops.reshape(taken, result.shape)


@aten("embedding")
def embedding(result: Result, table: Value, indices: Value, *for_training: object) -> Value:
    return index_select(result, table, 0, indices)


@aten("gather")
def gather(result: Result, x: Value, dim: int, indices: Value, sparse_grad: bool = False) -> Value:
    return indexing.gather_elements(x, indices, axis=dim)


@aten("scatter.src", "scatter.value")
def scatter(
    result: Result, x: Value, dim: int, indices: Value, source: Operand, reduction: str = "none"
) -> Value:
    updates = as_value(source, x.dtype)
    for axis, size in enumerate(updates.shape):
        ops.require(indices.shape[axis], "le", size, "the indices exceed ", updates.shape)
        updates = ops.slice_axis(updates, axis, 0, indices.shape[axis])
    updates = ops.broadcast_to(updates, indices.shape)
    return indexing.scatter_elements(x, indices, updates, axis=dim, reduction=reduction)


@aten("scatter_add")
def scatter_add(result: Result, x: Value, dim: int, indices: Value, source: Value) -> Value:
    return scatter(result, x, dim, indices, source, "add")


class _Subscript:
    """`x[indices]`, as one gather from x with its indexed axes merged."""

    def __init__(self, x: Value, indices: Sequence[Value | None]) -> None:
        given = {axis: each for axis, each in enumerate(indices) if each}
        if any(map(_is_mask, given.values())):
            raise ModelError("indexing by a mask is not supported; use torch.where or masked_fill")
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


@aten("index_put")
def index_put(
    result: Result,
    x: Value,
    indices: Sequence[Value | None],
    values: Value,
    accumulate: bool = False,
) -> Value:
    values, mask = ops.cast(values, x.dtype), indices[0]
    if len(indices) == 1 and mask and _is_mask(mask) and not values.shape:
        mask = ops.reshape(mask, mask.shape + (1,) * (len(x.shape) - len(mask.shape)))
        return ops.where(
            ops.cast(mask, DType.bool_), ops.add(x, values) if accumulate else values, x
        )
    subscript = _Subscript(x, indices)
    axis, positions, table = subscript.axis, subscript.positions, subscript.table
    before, after, count = table.shape[:axis], table.shape[axis + 1 :], product(positions.shape)
    values = ops.broadcast_to(values, (*before, *positions.shape, *after))
    values = ops.move_axis(ops.reshape(values, (*before, count, *after)), axis, 0)
    table, rows = ops.move_axis(table, axis, 0), ops.reshape(positions, [count])
    reducer = "add" if accumulate else None
    updated = ops.scatter(ops.flatten(table, 1), rows, ops.flatten(values, 1), reducer)  # type: ignore[arg-type]
    updated = ops.move_axis(ops.reshape(updated, table.shape), 0, axis)
    back = sorted(range(len(x.shape)), key=subscript.order.__getitem__)
    return ops.transpose(ops.reshape(updated, subscript.moved.shape), back)
