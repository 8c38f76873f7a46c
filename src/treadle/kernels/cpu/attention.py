"""Attention as one kernel. The scores of a few queries at a time never leave the cache."""

from __future__ import annotations

from dataclasses import replace

from treadle.graph import nodes as g
from treadle.graph.nodes import Value
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.buffer import Buffer
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Expr
from treadle.kernels.attention import exponential, masked
from treadle.kernels.cpu import tiling
from treadle.kernels.cpu.dots import F32, Dot, choose_dot
from treadle.kernels.cpu.matmul import stage
from treadle.kernels.cpu.panels import copy_panel, panel_rows
from treadle.kernels.cpu.rowwise import Scores
from treadle.kernels.cpu.tiling import DeepSums, Multiplier, Runs, call_factor, count_calls, named
from treadle.kernels.frame import Frame
from treadle.loops.vectorize import vector_for

#: For so few, rounding the keys and values to bf16 costs more than it saves.
_MOST_UNROUNDED_QUERIES = 8


def build(frame: Frame) -> None:
    b, op, (q, k, v, *_) = frame.b, frame.node.op, frame.node.inputs
    assert isinstance(op, g.Attention)
    *head_shape, queries, depth = q.shape
    keys, features = v.shape[-2:]
    dot = _choose_dot(frame, queries)
    depth_words, key_words = (ix.ceildiv(each, dot.group) for each in (depth, keys))
    shapes = tiling.pick_tile(frame, keys), tiling.pick_tile(frame, features, "value_tile")
    tile_rows = min(shape.rows for shape in shapes)
    heights = tiling.tile_heights(queries, tile_rows)
    heads, tiles = ix.product(head_shape), ix.ceildiv(queries, tile_rows)
    scoring, mixing = (
        Multiplier(frame, shape, columns, heights, call_factor(words), words, tiles, dot)
        for shape, columns, words in zip(
            shapes, (keys, features), (depth_words, key_words), strict=True
        )
    )

    # A head is cut only when there are too few to go round, because each part packs it again.
    parts = ix.minimum(ix.ceildiv(frame.machine.threads, ix.maximum(heads, 1)), tiles)
    task = frame.split_into(heads * parts)
    parts = named(b, parts, "parts")
    *at, part = (named(b, each, "part") for each in ix.unravel(task, (*head_shape, parts)))
    head, rows = tuple(at), Runs.of(b, queries, tiles)
    first_tile, tile_count = Runs.of(b, rows.count, parts).span(b, part)

    key_panels, value_panels = (
        _pack(frame, dot, x, head, by) for x, by in ((k, scoring), (v, mixing))
    )
    scaled = frame.scratch("queries", [tile_rows, ix.round_up(depth_words, frame.lanes)])
    score_shape = tile_rows, scoring.panels * scoring.width + frame.lanes
    score_sums = DeepSums(frame, "scores", score_shape, count_calls(depth_words))
    mixed_shape = tile_rows, mixing.panels * mixing.width
    mixed_sums = DeepSums(frame, "mixed", mixed_shape, count_calls(key_words))
    scores, mixed = score_sums.buffer, mixed_sums.buffer
    weights = scores
    if dot is not F32:
        weights = frame.scratch("weights", [tile_rows, ix.round_up(key_words, frame.lanes)])
    largest, scales = frame.scratch("largest", [tile_rows]), frame.scratch("scales", [tile_rows])
    next_head = [named(b, each, "next") for each in ix.unravel(task // parts + 1, head_shape)]
    offsets = {
        each: tiling.strided_table(frame, tile_rows, each.strides[0]) for each in (scaled, weights)
    }

    def multiply(
        by: Multiplier, left: Buffer, length: Index, panels: Buffer, sums: DeepSums
    ) -> None:
        with b.loop("panel", by.panels) as panel, tiling.in_calls(b, length) as (call, k, count):
            own = sums.tile(panel * by.width, height, by.columns_of(panel))
            by.multiply(
                height=height,
                panel=panel,
                a=left.address(0, k),
                row_offsets=offsets[left].pointer,
                segment_offsets=offsets[left].pointer,
                depth=count,
                weights=panels.address(panel, k, 0),
                sums=own,
                accumulate=call,
            )
            sums.end_call(own, call)

    def query(i: Index) -> Expr:
        return ex.mul(frame.read(q, (*head, first + row, i)), op.scale)

    def scores_of(row: Index) -> Scores:
        return Scores(frame, replace(scores[row], shape=(keys,)), frame.lanes)

    def score(key: Index) -> Expr:
        return masked(frame, (*head, first + row, key), scores.load(row, key))

    def write_result(i: Index) -> None:
        frame.write((*head, first + row, i), ex.mul(mixed.load(row, i), scales.load(row)))

    with b.loop("tile", tile_count) as tile:
        first, height = rows.span(b, first_tile + tile)
        with b.loop("row", height) as row:
            stage(frame, dot, scaled.address(row, 0), depth, query)
        multiply(scoring, scaled, depth_words, key_panels, score_sums)
        # Two loops, so that one row's long chain of latencies overlaps the next row's.
        with b.loop("row", height) as row:
            b.write(largest, [row], scores_of(row).fill(score))
        with b.loop("row", height) as row:
            _prefetch_token(frame, tuple(next_head), first + row)
            b.write(scales, [row], _weigh(op, scores_of(row), b.let(largest.load(row))))
            if weights is not scores:
                stage(frame, dot, weights.address(row, 0), keys, scores[row].load)
        multiply(mixing, weights, key_words, value_panels, mixed_sums)
        with b.loop("row", height) as row:
            vector_for(b, features, frame.lanes, write_result)


def _choose_dot(frame: Frame, queries: Index) -> Dot:
    if ix.at_most(queries, _MOST_UNROUNDED_QUERIES):
        return F32
    return choose_dot(frame.target, frame.machine.precision, DType.f32)


def _pack(frame: Frame, dot: Dot, matrix: Value, head: Shape, multiplier: Multiplier) -> Buffer:
    length, width = matrix.shape[-2], multiplier.width
    depth = ix.ceildiv(length, dot.group)
    panels = frame.scratch("panels", [multiplier.panels, panel_rows(frame, depth), width])
    with frame.b.loop("panel", multiplier.panels) as panel:

        def element(k: Index, column: Index) -> Expr:
            def part(n: int) -> Expr:
                at = *head, k * dot.group + n, panel * width + column
                guard = ex.less(at[-2], length) if n and length % dot.group != 0 else None
                return ex.convert(frame.read_or(matrix, at, guard, 0), dot.left)

            return dot.word([part(n) for n in range(dot.group)])

        is_transposed = frame.group.minor[matrix] == len(head)
        copy_panel(
            frame, panels[panel], depth, multiplier.columns_of(panel), element, is_transposed
        )
    return panels


def _prefetch_token(frame: Frame, head: Shape, token: Index) -> None:
    """Each query asks for one token of the next head, whose packing would else wait for it."""
    q, k, v = frame.node.inputs[:3]
    line = frame.target.line_bytes // 4
    for x, axis in ((q, -1), (k, -2), (v, -1)):
        with frame.b.loop("line", ix.ceildiv(x.shape[axis], line)) as nth:
            at = (token, nth * line) if axis == -1 else (nth * line, token)
            frame.prefetch(x, (*head, *at))


def _weigh(op: g.Attention, scores: Scores, largest: Expr) -> Expr:
    """Turns a row of scores into weights, and gives the factor that makes them add up to 1."""
    frame, b, row = scores.frame, scores.frame.b, scores.kept
    if op.zero_masked:
        largest = b.let(ex.select(ex.apply("ne", largest, largest.type.dtype.lowest), largest, 0))
    total = scores.exponentiate(largest, exponential(frame))
    # The largest weight is 1, so this changes only the sum of no weights at all.
    scale = b.variable(ex.apply("div", 1, ex.apply("max", total, 1)), "scale")
    if op.zero_nan:
        with b.if_(ex.apply("ne", total, total)):
            b.assign(scale, 0)
            vector_for(b, row.shape[0], frame.lanes, lambda i: b.write(row, [i], 0))
    return scale
