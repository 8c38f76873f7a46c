"""Kernels for any group in any dtype: a tensor expression under the default schedule."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from treadle.graph import nodes as g
from treadle.graph.nodes import Value
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Expr
from treadle.ir.operations import identity
from treadle.kernels import decoding, forest, sorting, sums
from treadle.kernels.frame import Frame
from treadle.kernels.windows import read_padded, under_tap
from treadle.loops.vectorize import accumulator, vector_for
from treadle.schedule.axis import Axis
from treadle.schedule.compute import Compute, Reduction
from treadle.schedule.lower import lower
from treadle.schedule.stage import Stage

#: Elements for a task: enough that handing it out costs little, and few enough to share out.
TASK_ELEMENTS = 8192


def build(frame: Frame) -> None:
    match frame.node.op:
        case g.Scan():
            _scan(frame, frame.node.op)
        case g.Scatter():
            _scatter(frame, frame.node.op)
        case g.Sort():
            sorting.sort_rows(frame)
        case g.Forest():
            forest.build(frame, frame.node.op)
        case g.Concat(axis):
            _run(frame, concat_parts(frame, axis))
        case g.Append():
            _run(frame, decoding.appended_parts(frame))
        case g.MergeAttention():
            _run(frame, [decoding.merged(frame)])
        case g.CachedAttention():
            rows = frame.result.shape[:-1]
            decoding.attend_alone(frame, ix.unravel(frame.split_into(ix.product(rows)), rows))
        case _:
            _run(frame, [describe(frame)])


def describe(frame: Frame) -> Compute:
    node, result = frame.node, frame.result

    def reducing(operation: str, shape: Sequence[Index]) -> Reduction:
        return Reduction(operation, result.dtype, tuple(shape))

    match node.op:
        case g.Reduce(reducer, axes):

            def term(i: Shape, r: Shape) -> Expr:
                indices = tuple(r[axes.index(a)] if a in axes else i[a] for a in range(len(i)))
                return frame.read(node.inputs[0], indices)

            reduction = reducing(reducer, [node.inputs[0].shape[axis] for axis in axes])
        case g.MatMul():
            left, right = node.inputs

            def term(i: Shape, r: Shape) -> Expr:
                batch = i[: len(right.shape) - 2]
                a = frame.read(left, (*i[:-1], r[0]))
                return ex.mul(a, frame.read(right, (*batch, r[0], i[-1])))

            reduction = reducing("add", left.shape[-1:])
        case g.Conv(window, groups):
            x, weights = node.inputs

            def term(i: Shape, r: Shape) -> Expr:
                channel = i[1] // (result.shape[1] // groups) * weights.shape[1] + r[0]
                tap = read_padded(frame, x, under_tap(window, (i[0], channel, *i[2:]), r[1:]), 0)
                return ex.mul(tap, frame.read(weights, (i[1], *r)))

            reduction = reducing("add", weights.shape[1:])
        case g.Pool(reducer, window):

            def term(i: Shape, r: Shape) -> Expr:
                fill = identity(reducer, result.dtype)
                return read_padded(frame, node.inputs[0], under_tap(window, i, r), fill)

            reduction = reducing(reducer, window.taps)
        case g.Forest(reducer):

            def term(i: Shape, r: Shape) -> Expr:
                return forest.share_of_group(frame, reducer, r[0], i[0], i[1])

            reduction = reducing(reducer, node.inputs[2].shape[:1])
        case _:
            return Compute(
                result.shape, lambda i, _: frame.elements().compute(node, i), frame.write
            )
    return Compute(result.shape, term, frame.write, reduction)


def _is_long_sum(compute: Compute) -> bool:
    total = compute.reduction
    if not isinstance(total, Reduction) or total.operation != "add" or not total.dtype.is_float:
        return False
    return not ix.at_most(ix.product(total.shape), sums.LONGEST_CHAIN)


def _in_f64(compute: Compute) -> Compute:
    """Each addition waits for the last in either dtype, so with no product to make, f64 is free."""
    assert compute.reduction
    return Compute(
        compute.shape,
        lambda i, r: ex.convert(compute.terms(i, r)[0], DType.f64),
        lambda i, element: compute.store(i, ex.convert(element, DType.f32)),
        Reduction("add", DType.f64, compute.reduction.shape),
    )


def _in_blocks(frame: Frame, compute: Compute) -> Compute:
    """A sum as a computation with no reduction, whose every element has loops of its own."""
    b, total, last = frame.b, compute.reduction, _contiguous_terms(frame)
    assert isinstance(total, Reduction)
    dtype = total.dtype

    def term(i: Shape, r: Shape) -> Expr:
        return compute.terms(i, r)[0]

    def along_lanes(i: Shape, _: Shape) -> Expr:
        assert last is not None
        shape = *total.shape[:last], *total.shape[last + 1 :], total.shape[last]
        lanes = frame.machine.lanes(dtype)
        return sums.reduce_in_lanes(
            b, "add", dtype, shape, lanes, lambda r: term(i, (*r[:last], r[-1], *r[last:-1]))
        )

    def in_turn(i: Shape, _: Shape) -> Expr:
        return b.let(sums.reduce_in_turn(b, "add", dtype, total.shape, lambda r: term(i, r)))

    return Compute(compute.shape, in_turn if last is None else along_lanes, compute.store)


def _contiguous_terms(frame: Frame) -> int | None:
    """The axis of a reduction along which its terms lie side by side, if there is one."""
    op = frame.node.op
    if isinstance(op, g.Reduce) and (minor := frame.group.minor[frame.node.inputs[0]]) in op.axes:
        return op.axes.index(minor)
    return None


def concat_parts(frame: Frame, axis: int) -> list[Compute]:
    def part(x: Value, start: Index) -> Compute:
        def store(i: Shape, element: Expr) -> None:
            frame.write((*i[:axis], i[axis] + start, *i[axis + 1 :]), element)

        return Compute(x.shape, lambda i, _: frame.read(x, i), store)

    sizes = [x.shape[axis] for x in frame.node.inputs]
    return [part(x, ix.total(sizes[:n])) for n, x in enumerate(frame.node.inputs)]


def _schedule(frame: Frame, compute: Compute) -> tuple[Compute, Stage]:
    """Loops in memory order, vectors along the contiguous axis, and tasks of equal work."""
    work = ix.product(compute.reduction.shape if compute.reduction else ())
    if _is_long_sum(compute):
        is_plain = isinstance(frame.node.op, g.Reduce) and frame.result.dtype is DType.f32
        compute = _in_f64(compute) if is_plain else _in_blocks(frame, compute)
    stage, minor = Stage.of(compute), frame.group.minor
    lanes = frame.machine.lanes(frame.result.dtype)
    spatial = list(stage.axes)
    if spatial:
        spatial.append(spatial.pop(minor[frame.result]))
    spatial.sort(key=lambda axis: axis.extent != 1)
    stage.reorder(*spatial)

    if (last := _contiguous_terms(frame)) is not None:
        if stage.reduce_axes:
            contiguous = stage.reduce_axes[last]
            stage.reorder(*sorted(stage.reduce_axes, key=lambda axis: axis is contiguous))
            stage.vectorize(contiguous, lanes)
    elif spatial and spatial[-1].extent != 1:
        inner = _fuse_short_rows(frame, stage, spatial, lanes)
        spatial = [axis for axis in stage.loops if not axis.is_reduction and axis is not inner]
        chunk = max(TASK_ELEMENTS // max(work, 1) // lanes, 4) if isinstance(work, int) else 4
        if not ix.at_most(inner.extent, 2 * chunk * lanes):
            work *= ix.minimum(inner.extent, chunk * lanes)
            chunks, inner = stage.split(inner, chunk * lanes)
            spatial.append(chunks)
        else:
            work *= inner.extent
        stage.vectorize(inner, lanes)

    if spatial:
        rows = ix.maximum(TASK_ELEMENTS // ix.maximum(work, 1), 1)
        outer = stage.fuse(*spatial)
        if not ix.at_most(outer.extent, rows):
            stage.parallel(stage.split(outer, rows)[0])
    return compute, stage


def _fuse_short_rows(frame: Frame, stage: Stage, spatial: Sequence[Axis], lanes: int) -> Axis:
    """The loop to vectorize: rows are joined while they are short and every tensor is dense."""
    group, result = frame.group, frame.result
    extent = spatial[-1].extent
    is_short = not isinstance(extent, int) or extent % lanes != 0
    is_flat = all(isinstance(n.op, g.Elementwise | g.Cast) for n in (group.root, *group.epilogue))
    is_flat &= all(ix.product(x.shape) == 1 for node in group.inlined for x in node.inputs)
    is_flat &= all(
        (x.shape, group.minor[x]) == (result.shape, group.minor[result]) for x in group.tensors
    )
    return stage.fuse(*spatial) if is_short and is_flat else spatial[-1]


def _run(frame: Frame, computes: Sequence[Compute]) -> None:
    scheduled = [_schedule(frame, compute) for compute in computes]
    task = frame.split_into(ix.total(stage.tasks for _, stage in scheduled))
    first: Index = 0
    for compute, stage in scheduled:
        with frame.b.if_(ex.within(task - first, stage.tasks)):
            lower(compute, stage, frame.b, frame.b.symbol(task - first, "task", 0, stage.tasks - 1))
        first += stage.tasks


def _scan(frame: Frame, op: g.Scan) -> None:
    (x,) = frame.node.inputs
    others = x.shape[: op.axis] + x.shape[op.axis + 1 :]
    line = ix.unravel(frame.split_into(ix.product(others)), others)
    scan_line(frame, op, lambda position: (*line[: op.axis], position, *line[op.axis :]))


def scan_line(frame: Frame, op: g.Scan, indices: Callable[[Index], Shape]) -> None:
    """One line of a running sum or product, an element at a time."""
    b, (x,) = frame.b, frame.node.inputs
    part, length = accumulator(b, op.reducer, x.dtype), x.shape[op.axis]
    totals = sums.Totals(b, [part], length, op.reducer)
    with totals.loop("position", length) as position:
        b.assign(part, ex.apply(op.reducer, part, frame.read(x, indices(position))))
        frame.write(indices(position), totals.so_far(part))


def _scatter(frame: Frame, op: g.Scatter) -> None:
    """One task, because updates of the same row must land in order."""
    b, (x, rows, _) = frame.b, frame.node.inputs
    output, lanes = frame.buffer(frame.result), frame.machine.lanes(x.dtype)

    def along_row(body: Callable[[Index], object]) -> None:
        if x.shape[1] == 1:
            body(0)
        else:
            vector_for(b, x.shape[1], lanes, body)

    with b.loop("row", x.shape[0]) as row:
        along_row(lambda column: b.write(output, (row, column), frame.read(x, (row, column))))
    with b.loop("update", rows.shape[0]) as update:
        target = b.symbol(frame.read(rows, (update,)), "row")
        along_row(lambda column: update_element(frame, op, update, target, column))


def update_element(frame: Frame, op: g.Scatter, update: Index, row: Index, column: Index) -> None:
    output, element = frame.buffer(frame.result), frame.read(frame.node.inputs[2], (update, column))
    if op.reducer:
        element = ex.apply(op.reducer, output.load(row, column), element)
    frame.b.write(output, (row, column), element)
