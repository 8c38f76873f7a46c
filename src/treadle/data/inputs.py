"""Made-up inputs, so that any model can be run, timed and checked without data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal, TypeAlias

import numpy as np

from treadle.data.shapes import format_shape
from treadle.errors import InputError
from treadle.frozen import frozen
from treadle.ir.dtypes import Array, DType
from treadle.ir.program import TensorInfo

FillMode: TypeAlias = Literal["zeros", "ones", "random"]

_IMAGE_SHAPE = (1, 3, 224, 224)
_TOKENS = 128
#: Small enough for any vocabulary of words or their pieces.
_TOKEN_IDS = 100


@frozen
class Inputs:
    arrays: dict[str, Array]
    #: The inputs that were made up.
    filled: tuple[str, ...]
    #: The open dimensions that nothing decided, and the size that each got.
    assumed: dict[str, int]


def example_inputs(
    inputs: Sequence[TensorInfo],
    given: Mapping[str, Array] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    fill_mode: FillMode = "random",
    open_size: int | None = None,
) -> Inputs:
    """The `given` arrays, and a seeded one for every other input.

    An open dimension has the size that a given array or `shapes` gives it. Failing that, it
    has `open_size`, or else the first axis is 1, an image is 3 x 224 x 224, and any other is 128.
    """
    given, shapes = given or {}, shapes or {}
    known_shapes = {**shapes, **{name: array.shape for name, array in given.items()}}
    _check_names(inputs, known_shapes)
    for name, requested in shapes.items():
        if tuple(requested) != tuple(known_shapes[name]):
            raise InputError(
                f"the array for input {name!r} has shape {format_shape(known_shapes[name])}, but "
                f"{format_shape(requested)} was asked for",
                "Make them agree.",
            )
    sizes = {
        dimension: size
        for info in inputs
        for dimension, size in zip(info.shape, known_shapes.get(info.name, ()), strict=False)
        if isinstance(dimension, str)
    }
    missing = [info for info in inputs if info.name not in given]
    assumed: dict[str, int] = {}
    for info in missing:
        for axis, dimension in enumerate(info.shape):
            if isinstance(dimension, str) and dimension not in sizes:
                sizes[dimension] = assumed[dimension] = open_size or _default_size(info, axis)

    random = np.random.default_rng(0)
    arrays = dict(given)
    for info in missing:
        shape = shapes.get(info.name, [sizes[d] if isinstance(d, str) else d for d in info.shape])
        try:
            arrays[info.name] = _fill(info, tuple(shape), fill_mode, random)
        except (MemoryError, ValueError) as error:
            raise InputError(
                f"input {info.name!r} of shape {format_shape(shape)} does not fit in memory",
                "Give it a smaller shape.",
            ) from error
    return Inputs(arrays, tuple(info.name for info in missing), assumed)


def _check_names(inputs: Sequence[TensorInfo], given: Mapping[str, object]) -> None:
    names = [info.name for info in inputs]
    if unknown := [name for name in given if name not in names]:
        raise InputError(
            f"the model has no input named {', '.join(map(repr, unknown))}",
            f"Its inputs are: {', '.join(map(repr, names)) or 'none'}",
        )


def _default_size(info: TensorInfo, axis: int) -> int:
    is_image = len(info.shape) == 4 and all(isinstance(size, str) for size in info.shape[2:])
    if is_image and info.dtype.is_float:
        return _IMAGE_SHAPE[axis]
    return 1 if axis == 0 else _TOKENS


def _fill(
    info: TensorInfo, shape: tuple[int, ...], mode: FillMode, random: np.random.Generator
) -> Array:
    if mode == "random":
        return np.array(_random_values(info, shape, random), info.dtype.numpy)
    return np.full(shape, mode == "ones", info.dtype.numpy)


def _random_values(info: TensorInfo, shape: tuple[int, ...], random: np.random.Generator) -> Array:
    """Integers are mostly indices, whose range a model does not declare: its names are the clue."""
    name = info.name.lower()
    if "mask" in name:
        return np.ones(shape)
    if info.dtype.is_float:
        return random.uniform(-1, 1, shape)
    if info.dtype in (DType.i8, DType.u8):
        return random.integers(int(info.dtype.lowest), int(info.dtype.highest) + 1, shape)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]), shape)
    is_token = ("ids" in name or "token" in name) and "type" not in name and "segment" not in name
    return random.integers(0, _TOKEN_IDS if is_token else 2, shape)
