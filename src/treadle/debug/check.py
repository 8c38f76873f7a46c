"""Compares compiled code with the graph evaluator."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from treadle.frozen import frozen
from treadle.graph.evaluator import evaluate
from treadle.graph.liveness import all_nodes
from treadle.graph.nodes import Cast, Conv, MatMul, Model, Packed
from treadle.ir.dtypes import Array, DType
from treadle.module import Module

#: By an output's dtype. The others must be exact.
TOLERANCES = {DType.f64: 1e-4, DType.f32: 1e-4, DType.f16: 1e-2, DType.bf16: 5e-2}
_BYTE_TOLERANCE = 1e-1
_HALVES = DType.f16, DType.bf16


@frozen
class Comparison:
    """One output of the compiled model, beside the evaluator's."""

    name: str
    shape: tuple[int, ...]
    error: float
    tolerance: float
    has_nan: bool

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


@frozen
class Difference:
    """Where and how far a tensor is wrong."""

    shape: tuple[int, ...]
    error: float
    #: The elements that are out of tolerance, and their least and greatest index on each axis.
    count: int
    box: tuple[tuple[int, int], ...] = ()
    #: The worst element.
    place: tuple[int, ...] = ()
    actual: float = math.nan
    expected: float = math.nan


def check(
    module: Module, model: Model, inputs: Mapping[str, Array], tolerance: float | None = None
) -> list[Comparison]:
    """`model` is the graph as it was imported, so that the rewrites are checked too."""
    return compare(module.run(inputs), evaluate(model, inputs), tolerance)


def compare(
    actual: Mapping[str, Array], expected: Mapping[str, Array], tolerance: float | None
) -> list[Comparison]:
    return [
        Comparison(
            name,
            actual[name].shape,
            relative_error(actual[name], array),
            _allowed(array, tolerance),
            DType.of(array).is_float and bool(np.isnan(actual[name]).any()),
        )
        for name, array in expected.items()
    ]


def difference(actual: Array, expected: Array, tolerance: float | None) -> Difference | None:
    error, allowed = relative_error(actual, expected), _allowed(expected, tolerance)
    if error <= allowed:
        return None
    if actual.shape != expected.shape:
        return Difference(expected.shape, error, expected.size)
    actual, expected = (np.asarray(each, np.longdouble) for each in (actual, expected))
    with np.errstate(invalid="ignore"):
        is_same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        gaps = np.where(is_same, 0, np.nan_to_num(abs(actual - expected), nan=np.inf))
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0) or 1
    is_wrong, place = gaps >= min(allowed * largest, gaps.max()), place_of(gaps)
    is_wrong &= ~is_same
    box = tuple((int(x.min()), int(x.max())) for x in (is_wrong.nonzero() if gaps.ndim else ()))
    worst = float(actual[place]), float(expected[place])
    return Difference(expected.shape, error, int(is_wrong.sum()), box, place, *worst)


def place_of(array: Array) -> tuple[int, ...]:
    """Of its first largest element."""
    return tuple(map(int, np.unravel_index(np.argmax(array), array.shape)))


def tolerance_for(precision: str | None, given: float | None) -> float | None:
    """None leaves it to each tensor's dtype."""
    return TOLERANCES[DType[precision]] if given is None and precision in ("f16", "bf16") else given


def tolerance_of(model: Model, given: float | None) -> float | None:
    """For the coarsest products of a model, whose outputs may have a finer dtype.

    Some weights let a product round its activations to 8 bits, which the evaluator does not.
    """
    if given is not None:
        return given
    coarse = []
    for node in all_nodes(model.graph):
        if isinstance(node.op, Packed) and node.op.matrix.format.byte_activations:
            coarse.append(_BYTE_TOLERANCE)
        elif isinstance(node.op, MatMul | Conv | Cast):
            coarse += (TOLERANCES[x.dtype] for x in node.outputs if x.dtype in _HALVES)
    return max(coarse, default=None)


def cosine(actual: Array, expected: Array) -> float:
    """The mean over the vectors along the last axis. Two vectors of zeros agree."""
    a, b = (np.atleast_1d(each).astype(np.float64) for each in (actual, expected))
    with np.errstate(all="ignore"):
        cosines = (a * b).sum(-1) / np.sqrt((a * a).sum(-1) * (b * b).sum(-1))
    return float(np.where((a == b).all(-1), 1, cosines).mean()) if a.size else 1.0


def _allowed(expected: Array, tolerance: float | None) -> float:
    return TOLERANCES.get(DType.of(expected), 0.0) if tolerance is None else tolerance


def relative_error(actual: Array, expected: Array) -> float:
    """The largest error as a share of the largest finite expected value.

    It is infinite unless the shapes, the dtypes, and the places of NaN and infinity all agree.
    """
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return math.inf
    # The widest type, since f64 would hide a difference between large 64-bit integers.
    wide = np.float64 if DType.of(expected).is_float else np.longdouble
    actual, expected = actual.astype(wide), expected.astype(wide)
    finite = np.isfinite(expected) & np.isfinite(actual)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf
    error = float(np.abs(actual[finite] - expected[finite]).max(initial=0))
    return error / (float(np.abs(expected[finite]).max(initial=0)) or 1.0)
