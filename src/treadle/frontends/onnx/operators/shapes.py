"""Operators that give a tensor's elements another shape or order."""

from collections.abc import Sequence

from treadle.errors import ModelError
from treadle.frontends.binding import FOR_THESE_SHAPES
from treadle.frontends.onnx.arguments import constant_ints
from treadle.frontends.onnx.registry import operator
from treadle.graph import ops
from treadle.graph.builder import current
from treadle.graph.nodes import Value
from treadle.graph.sizes import is_less, is_nonzero
from treadle.ir.index import Index, Shape, maximum, product, terms_of
from treadle.ir.sizes import named


@operator("Reshape", since=5)
def reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    """An entry of -1 stands for whatever is left, and one of 0 for the input's own size."""
    target = ops.read_sizes(shape, "the shape")
    if target.count(-1) > 1:
        raise ModelError(f"the shape {target} has -1 more than once")
    if not allowzero:
        target = [_copy_if_zero(size, axis, x.shape) for axis, size in enumerate(target)]
    if -1 in target:
        axis = target.index(-1)
        others = ops.checked_shape(ops.replaced(target, axis, 1))
        if product(others) == 0:
            raise ModelError(f"the -1 in the shape {target} could be any size")
        return ops.reshape(x, ops.replaced(others, axis, _quotient(x, product(others))))
    if ops.is_from_data(*target):
        target = _infer_at_run_time(x, target)
    return ops.reshape(x, ops.checked_shape(target))


def _copy_if_zero(size: Index, axis: int, shape: Shape) -> Index:
    if isinstance(size, int):
        if size == 0 and axis >= len(shape):
            raise ModelError(f"entry {axis} of the shape is 0, but {list(shape)} has no such axis")
        return shape[axis] if size == 0 else size
    if axis >= len(shape) or _vanishes_with(shape[axis], size) or current().proves(1, size):
        return size
    if ops.is_from_data(size):
        return named(size + (1 - is_nonzero(size)) * shape[axis])
    # A size that is computed from the inputs' shapes is meant as itself. It stays plain that way.
    ops.require(
        1, "le", size, f"cannot reshape with {size} equal to ", size, f". {FOR_THESE_SHAPES}"
    )
    return size


def _vanishes_with(whole: Index, part: Index) -> bool:
    if len(terms_of(part)) > 1:
        return whole == part
    return all(set(terms_of(part)[0][0]) <= set(atoms) for atoms, _ in terms_of(whole))


def _quotient(x: Value, divisor: Index) -> Index:
    elements = product(x.shape)
    if divisor != 0 and elements % divisor == 0:
        return elements // divisor
    # A division by zero could give any number, and this one must be a size.
    return elements // maximum(divisor, 1)


def _infer_at_run_time(x: Value, target: Sequence[Index]) -> list[Index]:
    for size in target:
        ops.require(-1, "le", size, "the shape ", tuple(target), " has a negative size")
    known = [named(maximum(size, -size)) for size in target]
    rest = _quotient(x, product(ops.checked_shape(known)))
    return [named(size + is_less(size, 0) * (rest + 1)) for size in target]


@operator("Flatten", since=1)
def flatten(x: Value, *, axis: int = 1) -> Value:
    return ops.flatten(x, axis)


@operator("Squeeze", since=1)
def squeeze_by_attribute(x: Value, *, axes: Sequence[int] = ()) -> Value:
    if axes:
        return ops.squeeze(x, axes)
    kept = [n for n in x.shape if not (current().proves(n, 1) and current().proves(1, n))]
    for size in kept:
        if not isinstance(size, int):
            message = f"it has no axes, so its rank would change when {size} is 1."
            remedy = "" if ops.is_from_data(size) else f" {FOR_THESE_SHAPES}"
            ops.require(is_nonzero(size - 1), "eq", 1, message + remedy)
    return ops.reshape(x, kept)


@operator("Squeeze", since=13)
def squeeze(x: Value, axes: Value | None = None) -> Value:
    if axes is None:
        return squeeze_by_attribute(x)
    return ops.squeeze(x, constant_ints(axes, "the list of axes"))


@operator("Unsqueeze", since=1)
def unsqueeze_by_attribute(x: Value, *, axes: Sequence[int]) -> Value:
    return ops.unsqueeze(x, axes)


@operator("Unsqueeze", since=13)
def unsqueeze(x: Value, axes: Value) -> Value:
    return ops.unsqueeze(x, constant_ints(axes, "the list of axes"))


@operator("Transpose", since=1)
def transpose(x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return ops.transpose(x, range(len(x.shape))[::-1] if perm is None else perm)


@operator("Concat", since=4)
def concat(*pieces: Value, axis: int) -> Value:
    return ops.concat(pieces, axis)


@operator("Expand", since=8)
def expand(x: Value, shape: Value) -> Value:
    target = ops.checked_shape(ops.read_sizes(shape, "the shape"))
    result = ops.checked_shape(ops.broadcast_shapes(x.shape, target))
    # Broadcasting something of the target's shape checks that it fits the result too.
    ops.broadcast_to(ops.full(target, 0, x.dtype), result)
    return ops.broadcast_to(x, result)


@operator("Tile", since=6)
def tile(x: Value, repeats: Value) -> Value:
    counts = ops.checked_shape(ops.read_sizes(repeats, "the list of repeats"))
    ops.check_length("the list of repeats", counts, len(x.shape))
    pairs = list(zip(counts, x.shape, strict=True))
    spread = ops.checked_shape([size for pair in pairs for size in pair])
    copies = ops.broadcast_to(ops.unsqueeze(x, range(0, len(spread), 2)), spread)
    return ops.reshape(copies, [count * size for count, size in pairs])


def _check_blocks(x: Value, blocksize: int, mode: str) -> None:
    ops.check_rank(x, "the input", 4, 4)
    ops.check_extents("blocksize", [blocksize])
    ops.check_choice("mode", mode, ("DCR", "CRD"))


@operator("DepthToSpace", since=1)
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    _check_blocks(x, blocksize, mode)
    batch, depth, height, width = x.shape
    channels, block = depth // blocksize**2, (blocksize, blocksize)
    if mode == "DCR":
        x = ops.transpose(
            ops.reshape(x, (batch, *block, channels, height, width)), (0, 3, 4, 1, 5, 2)
        )
    else:
        x = ops.transpose(
            ops.reshape(x, (batch, channels, *block, height, width)), (0, 1, 4, 2, 5, 3)
        )
    return ops.reshape(x, (batch, channels, height * blocksize, width * blocksize))


@operator("SpaceToDepth", since=1)
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    _check_blocks(x, blocksize, mode)
    batch, channels, height, width = *x.shape[:2], x.shape[2] // blocksize, x.shape[3] // blocksize
    x = ops.with_shape(x, (batch, channels, height * blocksize, width * blocksize), "the input")
    x = ops.reshape(x, (batch, channels, height, blocksize, width, blocksize))
    x = ops.transpose(x, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return ops.reshape(x, (batch, channels * blocksize**2, height, width))
