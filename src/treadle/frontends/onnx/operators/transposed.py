"""Operators that spread each element over a window: the reverses of convolution and pooling."""

import functools
import itertools
import math
from collections.abc import Sequence

from treadle.frontends.onnx.registry import operator
from treadle.graph import match, ops
from treadle.graph.formulas import transposed
from treadle.graph.formulas.placement import checked_steps
from treadle.graph.nodes import Reducer, Value
from treadle.ir.dtypes import DType
from treadle.ir.index import maximum, product

#: With a stride of 1, a block of up to this many taps is a sum of shifted planes, and no scatter.
_FEW_TAPS = 49

operator("ConvTranspose", since=1)(transposed.conv_transpose)


@operator("MaxUnpool", since=9)
def max_unpool(
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    strides, _, pads = checked_steps(x, kernel_shape, strides, (), pads)
    axes = zip(x.shape[2:], strides, kernel_shape, pads, pads[len(strides) :], strict=False)
    sizes = [*x.shape[:2], *((n - 1) * stride + taps - a - b for n, stride, taps, a, b in axes)]
    shape = ops.checked_shape(ops.read_sizes(output_shape, "the shape") if output_shape else sizes)
    ops.check_length("the shape", shape, len(x.shape))
    indices = ops.with_shape(indices, x.shape, "the tensor of indices")
    rows = ops.reshape(
        ops.checked_within(indices, product(shape) - 1, "indices"), [product(x.shape)]
    )
    zeros = ops.full((product(shape), 1), 0, x.dtype)
    return ops.reshape(ops.scatter(zeros, rows, ops.flatten(x, len(x.shape))), shape)


@operator("Col2Im", since=18)
def columns_to_image(
    x: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    ops.check_rank(x, "the input", 3, 3)
    space = ops.checked_shape(ops.read_sizes(image_shape, "the image's shape"))
    block = ops.checked_shape(ops.read_sizes(block_shape, "the block's shape"))
    rank = len(space)
    ops.check_length("the block's shape", block, rank)
    image = ops.full((1, 1, *space), 0, x.dtype)
    strides, dilations, pads = checked_steps(image, [1] * rank, strides, dilations, pads)
    padded = [size + pads[axis] + pads[axis + rank] for axis, size in enumerate(space)]
    coordinates = []
    for axis, (size, taps) in enumerate(zip(padded, block, strict=True)):
        slack = size - (taps - 1) * dilations[axis] - 1
        for least, number in ((1, taps), (0, slack)):
            ops.require(least, "le", number, "the block ", block, " does not fit ", space)
        starts = ops.iota(maximum(slack, 0) // strides[axis] + 1, rank + axis, 2 * rank)
        offsets = ops.mul(ops.iota(taps, axis, 2 * rank), dilations[axis])
        coordinates.append(ops.add(ops.mul(starts, strides[axis]), offsets))
    rows = ops.ravel(coordinates, padded)
    area, blocks = product(block), product(rows.shape[rank:])
    batch, channels = x.shape[0], x.shape[1] // maximum(area, 1)
    x = ops.with_shape(x, (batch, channels * area, blocks), "the input")
    reducer: Reducer = "max" if x.dtype is DType.bool_ else "add"
    if set(strides) == {1} and (fixed := match.static(block)) and math.prod(fixed) <= _FEW_TAPS:
        planes = ops.reshape(x, (batch, channels, area, *rows.shape[rank:]))

        def shifted(number: int, tap: Sequence[int]) -> Value:
            plane = ops.pick(planes, 2, number)
            before = [t * step - pad for t, step, pad in zip(tap, dilations, pads, strict=False)]
            after = [a - b - c for a, b, c in zip(space, plane.shape[2:], before, strict=True)]
            return ops.pad(plane, [0, 0, *before], [0, 0, *after], ops.scalar(0, x.dtype))

        parts = itertools.starmap(shifted, enumerate(itertools.product(*map(range, fixed))))
        return functools.reduce(functools.partial(ops.elementwise, reducer), parts)
    updates = ops.swap_axes(ops.reshape(x, (batch * channels, area * blocks)), 0, 1)
    zeros = ops.full(ops.checked_shape((product(padded), batch * channels)), 0, x.dtype)
    sums = ops.scatter(zeros, ops.reshape(rows, [area * blocks]), updates, reducer)
    y = ops.reshape(ops.swap_axes(sums, 0, 1), (batch, channels, *padded))
    for axis, size in enumerate(space):
        y = ops.slice_axis(y, 2 + axis, pads[axis], size)
    return y
