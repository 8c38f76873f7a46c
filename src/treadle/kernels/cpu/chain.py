"""A depthwise convolution or a pool, fused with the convolutions before and after it.

The tensors on both sides of such a window are the largest of their networks, and it does little
arithmetic for each of their bytes. So the kernel makes them a line at a time, and keeps only the
few lines that the window still needs. The products fetch what the next line will read and write.
"""

from __future__ import annotations

from collections.abc import Sequence

from treadle.frozen import frozen
from treadle.graph import nodes as g
from treadle.graph.nodes import Value
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.buffer import Buffer
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.kernels.cpu import conv, window
from treadle.kernels.cpu.reading import Wanted
from treadle.kernels.cpu.sparse import kernel as sparse
from treadle.kernels.cpu.sparse.choice import may_skip_zeros
from treadle.kernels.cpu.tiling import Runs
from treadle.kernels.frame import Frame
from treadle.kernels.group import Chain, Group


@frozen(eq=False)
class _Ring(Buffer):
    """The latest lines of one image."""

    def position(self, indices: Sequence[Index]) -> Index:
        _, channel, y, x = indices
        return super().position((0, channel, y % self.shape[2], x))


def is_window(group: Group) -> bool:
    return window.is_pool(group) or window.is_depthwise(group.root)


def build(frame: Frame) -> None:
    b, chain = frame.b, frame.group
    assert isinstance(chain, Chain)
    (middle,) = (stage for stage in chain.stages if is_window(stage))
    before, after = (
        None if each is middle else each for each in (chain.stages[0], chain.stages[-1])
    )
    assert isinstance(middle.root.op, g.Conv | g.Pool)
    shape, x = middle.root.op.window, middle.root.inputs[0]
    stride, reach = shape.strides[0], (shape.taps[0] - 1) * shape.dilations[0] + 1
    images, _, height, _ = frame.result.shape

    # Each band makes the lines above its first again, so there are as few as will do.
    bands = ix.minimum(ix.ceildiv(frame.machine.threads, ix.maximum(images, 1)), height)
    task = frame.split_into(images * bands)
    lines = Runs.of(b, height, bands)
    image, band = (b.symbol(each, "part") for each in ix.unravel(task, (images, lines.count)))
    first, count = lines.span(b, band)

    def hold(value: Value, lines: int) -> None:
        _, channels, _, width = value.shape
        memory = frame.scratch("lines", [lines, width, channels], value.dtype)
        strides = 0, 1, *memory.strides[:2]
        frame.hold(value, _Ring(memory.pointer, (1, channels, lines, width), strides))

    def convolve(stage: Group, y: Index, *wanted: Wanted | None) -> None:
        with frame.building(stage):
            conv.build_line(frame, image, y, tuple(filter(None, wanted)))

    def lines_of(stage: Group, value: Value, y: Index, pixels: int) -> Wanted | None:
        """From line `y` on, with so many pixels for each of a product's."""
        with frame.building(stage):
            is_stored = value in stage.inputs or value in stage.outputs
            if not is_stored or stage.minor[value] != 1:
                return None
            start = frame.buffer(value).address(image, 0, y, 0)
        words = pixels * ix.evaluate(value.shape[1], {}) * value.dtype.size // 4
        return Wanted(ex.reinterpret(start, ir.pointer_to(DType.f32)), words) if words else None

    if before:
        hold(before.outputs[0], reach)
    if after:
        hold(middle.outputs[0], 1)
    with b.loop("line", count) as nth:
        y = b.symbol(first + nth, "y", 0, height - 1)
        top = y * stride - shape.before[0]
        if before:
            kept = max(reach - stride, 0) * ix.minimum(nth, 1)
            end = ix.minimum(top + reach, x.shape[2])
            with b.loop("line", end, ix.maximum(top + kept, 0)) as line:
                read = lines_of(before, before.root.inputs[0], line + 1, 1)
                written = None if after else lines_of(middle, middle.outputs[0], y, 1)
                convolve(before, b.symbol(line, "y", 0, x.shape[2] - 1), read, written)
        with frame.building(middle):
            window.build_line(frame, image, y)
        if after:
            read = None if before else lines_of(middle, x, top + reach, stride * shape.strides[1])
            with frame.building(after):
                is_suited = may_skip_zeros(after, frame.machine, frame.result.shape[3])
                if is_suited and frame.pick("sparse", True, (False,)):
                    sparse.build_line(frame, image, y, read)
                else:
                    convolve(after, y, read)
