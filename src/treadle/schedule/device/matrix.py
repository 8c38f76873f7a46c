"""The GPUs' matrix instructions, as intrinsics that users can give to `tensorize`."""

from __future__ import annotations

from collections.abc import Iterator

from treadle.frozen import frozen
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.buffer import Buffer
from treadle.ir.builder import Builder
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Expr
from treadle.schedule.axis import reduce_axis
from treadle.schedule.language import ir_builder, reducers
from treadle.schedule.language.buffers import DeclaredBuffer, decl_buffer
from treadle.schedule.language.declared import DeclaredIntrinsic, decl_tensor_intrin
from treadle.schedule.language.fragments import has_fragment_steps
from treadle.schedule.language.functions import var
from treadle.schedule.language.stages import TensorStage
from treadle.schedule.language.statements import Statement
from treadle.schedule.language.tensor import compute, placeholder
from treadle.schedule.refusals import refusal
from treadle.targets import parse_target
from treadle.targets.matrix import INSTRUCTIONS, Layout, MatrixInstruction


@frozen(repr=False)
class MatrixIntrinsic(DeclaredIntrinsic):
    """Its statements are plain loops, for a CPU. On a GPU, a wave runs the instruction."""

    instruction: MatrixInstruction

    @property
    def shape(self) -> tuple[int, int, int]:
        """The rows, the columns and the depth of a tile."""
        return self.instruction.shape


def matrix_intrin(target: str, kind: str = "float16") -> MatrixIntrinsic:
    """`c[i, j] = sum(a[i, k].astype(c.dtype) * b[k, j].astype(c.dtype))`, by one wave.

    `kind` is the dtype of `a` and `b`, or the name of one of the target's instructions.
    """
    gpu = parse_target(target).gpu
    rows = [INSTRUCTIONS[name] for name in (gpu.matrix_instructions if gpu else ())]
    row = next((each for each in rows if kind in (each.name, each.dtype.value)), None)
    if row is None:
        others = ", ".join(f"{each.name} for {each.dtype.value}" for each in rows)
        remedy = f"Choose from {others}." if rows else "Use multiply-adds, or another target."
        raise refusal("make a matrix intrinsic", f"{target} has none for {kind!r}.", remedy)
    (m, n, depth), dtype, wide = row.shape, row.dtype.value, row.accumulator.value
    a, b = placeholder((m, depth), dtype, "a"), placeholder((depth, n), dtype, "b")
    k = reduce_axis((0, depth), "k")
    c = compute(
        (m, n), lambda i, j: reducers.sum(a[i, k].astype(wide) * b[k, j].astype(wide), k), "c"
    )

    def code(ins: list[DeclaredBuffer], outs: list[DeclaredBuffer]) -> list[Statement | None]:
        (left, right), (out,) = ins, outs
        reset, update = ir_builder.create(), ir_builder.create()
        with reset.for_range(0, m) as i, reset.for_range(0, n) as j:
            reset.emit(out.vstore([i, j], 0))
        with update.for_range(0, m) as i, update.for_range(0, n) as j:
            with update.for_range(0, depth) as r:
                product = left[i, r].astype(wide) * right[r, j].astype(wide)
                update.emit(out.vstore([i, j], out[i, j] + product))
        return [None, reset.get(), update.get()]

    binds = {
        each: decl_buffer(each.shape, each.dtype, each.name, strides=[var("row"), var("column")])
        for each in (a, b, c)
    }
    return MatrixIntrinsic(**vars(decl_tensor_intrin(c.op, code, row.name, binds)), instruction=row)


def instruction_of(stage: TensorStage) -> MatrixInstruction | None:
    intrinsic = stage.intrinsic.what if stage.intrinsic else None
    return intrinsic.instruction if isinstance(intrinsic, MatrixIntrinsic) else None


def uses_fragments(stage: TensorStage) -> bool:
    intrinsic = stage.intrinsic.what if stage.intrinsic else None
    if not isinstance(intrinsic, DeclaredIntrinsic):
        return False
    code = [x for x in (intrinsic.whole, intrinsic.reset, intrinsic.update) if x is not None]
    return has_fragment_steps(code)


def runs_by_waves(stage: TensorStage) -> bool:
    """Whether all the lanes of a wave run each of its tiles together."""
    return bool(instruction_of(stage)) or uses_fragments(stage)


def load_fragment(tile: Buffer, layout: Layout, axes: str, lane: Index) -> Expr:
    """A lane's part of a tile. `axes` names the tile's two, as the layout does."""
    offsets = [tile.position(each) for each in _elements(layout, axes, lane)]
    run = len(offsets)
    while any(offsets[n] != offsets[n - n % run] + n % run for n in range(len(offsets))):
        run //= 2
    parts = [ex.load(tile.pointer, first, run) for first in offsets[::run]]
    if run == 1 < len(parts):
        # A shuffle takes vectors.
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [ex.shuffle(ex.splat(x, 2), ex.splat(y, 2), (0, 2)) for x, y in pairs]
    while len(parts) > 1:
        lanes = tuple(range(2 * parts[0].type.lanes))
        parts = [ex.shuffle(x, y, lanes) for x, y in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def store_fragment(b: Builder, tile: Buffer, layout: Layout, lane: Index, sums: Expr) -> None:
    for n, indices in enumerate(_elements(layout, "mn", lane)):
        b.write(tile, indices, ex.shuffle(sums, sums, (n,)))


def _elements(layout: Layout, axes: str, lane: Index) -> Iterator[Shape]:
    firsts = [layout.coordinate(axis, lane, 0) for axis in axes]
    for steps in zip(*map(layout.offsets, axes), strict=True):
        yield tuple(map(ix.total, zip(firsts, steps, strict=True)))
