"""Scatters that reduce, and bags of embeddings."""

from __future__ import annotations

from treadle.frontends.torch.operators.indexing import scatter
from treadle.frontends.torch.operators.ordering import bisect
from treadle.frontends.torch.registry import Result, as_value, aten, with_an_axis
from treadle.graph import ops
from treadle.graph.nodes import Reducer, Value
from treadle.graph.ops import Operand
from treadle.ir.dtypes import DType
from treadle.ir.index import product
from treadle.ir.operations import identity

_REDUCERS: dict[str, Reducer] = {
    "add": "add",
    "amax": "max",
    "amin": "min",
    "max": "max",
    "mean": "add",
    "min": "min",
    "multiply": "mul",
    "prod": "mul",
    "sum": "add",
}
#: The modes of `embedding_bag`.
_MEAN, _MAX = 1, 2


@aten("scatter_reduce", "scatter.reduce", "scatter.value_reduce")
def scatter_reduce(
    result: Result,
    x: Value,
    dim: int,
    indices: Value,
    source: Operand,
    reduce: str,
    include_self: bool = True,
) -> Value:
    reducer, x = _REDUCERS[reduce], ops.cast(x, result.wide)
    if not include_self:
        x = scatter(result, x, dim, indices, identity(reducer, x.dtype))
    x = scatter(result, x, dim, indices, source, reducer)
    if reduce != "mean":
        return x
    counts = scatter(
        result, ops.full(x.shape, int(include_self), DType.i64), dim, indices, 1, "add"
    )
    divisors = ops.cast(ops.maximum(counts, 1), x.dtype)
    return ops.elementwise("div" if x.dtype.is_float else "floordiv", x, divisors)


@aten("index_reduce")
def index_reduce(
    result: Result,
    x: Value,
    dim: int,
    indices: Value,
    source: Value,
    reduce: str,
    include_self: bool = True,
) -> Value:
    source = with_an_axis(source)
    rank, dim = len(source.shape), ops.checked_axis(dim, len(source.shape))
    indices = ops.reshape(indices, ops.replaced([1] * rank, dim, source.shape[dim]))
    indices = ops.broadcast_to(indices, source.shape)
    return scatter_reduce(result, x, dim, indices, source, reduce, include_self)


@aten("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    result: Result,
    table: Value,
    indices: Value,
    offsets: Value,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Value | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> list[Value]:
    """Padding goes to a spare last bag. An empty bag is zero."""
    bags, count = result.shape[0], indices.shape[0]
    indices = ops.checked_within(indices, table.shape[0] - 1, "the indices")
    rows = ops.cast(ops.take(table, indices, 0), result.wide)
    if per_sample_weights:
        rows = ops.mul(rows, ops.unsqueeze(ops.cast(per_sample_weights, rows.dtype), [1]))
    starts = ops.unsqueeze(ops.checked_within(offsets, count, "the offsets"), [0])
    owners = ops.sub(ops.reshape(bisect(starts, ops.iota(count, 1, 2), right=True), [count]), 1)
    is_spare = ops.either(ops.equal(indices, padding_idx), ops.less(owners, 0))
    owners = ops.where(is_spare, bags, owners)

    def reduced(x: Value, reducer: Reducer) -> Value:
        blank = ops.full((bags + 1, x.shape[1]), identity(reducer, x.dtype), x.dtype)
        return ops.slice_axis(ops.scatter(blank, owners, x, reducer), 0, 0, bags)

    sizes = reduced(ops.full((count, 1), 1, DType.i64), "add")
    if mode == _MAX:
        return [ops.where(ops.less(0, sizes), reduced(rows, "max"), 0)]
    sums = reduced(rows, "add")
    return [ops.div(sums, ops.cast(ops.maximum(sizes, 1), sums.dtype)) if mode == _MEAN else sums]


@aten("segment_reduce")
def segment_reduce(
    result: Result,
    x: Value,
    reduce: str,
    lengths: Value | None = None,
    offsets: Value | None = None,
    axis: int = 0,
    initial: Operand | None = None,
    **unread: object,
) -> Value:
    """What lies outside all the segments goes to a spare one."""
    axis, reducer = ops.checked_axis(axis, len(x.shape)), _REDUCERS[reduce]
    outer, size, count = product(x.shape[:axis]), x.shape[axis], result.shape[axis]
    rows = ops.reshape(ops.cast(x, result.wide), (outer * size, product(x.shape[axis + 1 :])))
    if lengths:
        ends = ops.scan(ops.checked_within(lengths, size, "the lengths"), "add", -1)
        offsets = ops.pad(ops.flatten(ends, -1), [0, 1], [0, 0], ops.scalar(0))
    assert offsets
    offsets = ops.flatten(ops.checked_within(offsets, size, "the offsets"), -1)
    owners = ops.sub(
        bisect(offsets, ops.broadcast_to(ops.iota(size), (outer, size)), right=True), 1
    )
    is_spare = ops.either(ops.less(owners, 0), ops.equal(owners, count))
    owners = ops.where(
        is_spare, outer * count, ops.add(owners, ops.mul(ops.iota(outer, 0, 2), count))
    )

    def reduced(terms: Value, how: Reducer, first: Operand) -> Value:
        blank = ops.broadcast_to(as_value(first, terms.dtype), (outer * count + 1, terms.shape[1]))
        totals = ops.scatter(blank, ops.reshape(owners, [outer * size]), terms, how)
        return ops.slice_axis(totals, 0, 0, outer * count)

    y = reduced(rows, reducer, identity(reducer, rows.dtype) if initial is None else initial)
    if reduce == "mean":
        sizes = reduced(ops.full((outer * size, 1), 1, DType.i64), "add", 0)
        y = ops.div(y, ops.cast(sizes if initial is None else ops.maximum(sizes, 1), y.dtype))
    return ops.reshape(y, result.shape)
