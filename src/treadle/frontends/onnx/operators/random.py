"""The random operators. The standard fixes their distributions, and not their numbers."""

from collections.abc import Sequence
from typing import Any

from treadle.frontends.onnx import draws
from treadle.frontends.onnx.arguments import as_float, element_type
from treadle.frontends.onnx.registry import operator
from treadle.frontends.onnx.standard import TensorProto
from treadle.graph import ops
from treadle.graph.formulas import random
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType
from treadle.ir.operations import FLOATS


def _float_type(like: Value, code: int | None) -> DType:
    typed = like if code is None else ops.scalar(0, element_type(code))
    return ops.common_dtype([typed], FLOATS, "a random tensor")


def _blank(shape: Sequence[int]) -> Value:
    return ops.full(ops.checked_shape(shape), 0, DType.f32)


@operator("RandomUniformLike", since=1)
def uniform_like(
    x: Value,
    *,
    dtype: int | None = None,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
) -> Value:
    result = _float_type(x, dtype)
    fraction = as_float(random.uniform(draws.key(seed), x.shape, result))
    return ops.cast(ops.add(ops.mul(fraction, high - low), low), result)


@operator("RandomUniform", since=1, shares=uniform_like)
def uniform(*, shape: Sequence[int], **shared: Any) -> Value:
    return uniform_like(_blank(shape), **shared)


@operator("RandomNormalLike", since=1)
def normal_like(
    x: Value,
    *,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Value:
    result = _float_type(x, dtype)
    y = random.normal(draws.key(seed), x.shape, result if result is DType.f64 else DType.f32)
    return ops.cast(ops.add(ops.mul(y, scale), mean), result)


@operator("RandomNormal", since=1, shares=normal_like)
def normal(*, shape: Sequence[int], **shared: Any) -> Value:
    return normal_like(_blank(shape), **shared)


@operator("Bernoulli", since=15)
def bernoulli(chances: Value, *, dtype: int | None = None, seed: float | None = None) -> Value:
    ops.common_dtype([chances], FLOATS, "Bernoulli")
    wide = as_float(chances)
    hits = ops.less(uniform_like(wide, seed=seed), wide)
    return ops.cast(hits, chances.dtype if dtype is None else element_type(dtype))


@operator("Multinomial", since=7)
def multinomial(
    logits: Value,
    *,
    dtype: int = TensorProto.INT32,
    sample_size: int = 1,
    seed: float | None = None,
) -> Value:
    """A sample is the number of classes whose running total lies below a uniform draw."""
    ops.check_rank(logits, "the input", 2, 2)
    ops.check_choice("dtype", dtype, (TensorProto.INT32, TensorProto.INT64))
    ops.check_extents("sample_size", [sample_size])
    (batch, classes), chances = logits.shape, ops.softmax(as_float(logits), 1)
    ops.require(1, "le", classes, "there are no classes to choose from")
    totals = ops.unsqueeze(ops.scan(ops.cast(chances, DType.f64), "add", 1), [1])
    fraction = random.uniform(draws.key(seed), (batch, sample_size, 1), DType.f64)
    passed = ops.less_equal(totals, ops.mul(fraction, ops.slice_axis(totals, 2, classes - 1, 1)))
    chosen = ops.reduce(ops.cast(passed, element_type(dtype)), "add", [2])
    return ops.squeeze(chosen, [2])
