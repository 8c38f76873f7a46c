"""Operators on complex tensors, each of which is a pair of real ones, and Fourier transforms."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from treadle.errors import ModelError
from treadle.frontends.torch.operators.bits import atan2
from treadle.frontends.torch.operators.pointwise import hypot
from treadle.frontends.torch.registry import OPERATORS, Result, as_value, on_complex
from treadle.graph import ops
from treadle.graph.formulas import fourier
from treadle.graph.formulas.fourier import Complex, times
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, product


def _parts(operand: Any) -> tuple[Any, Any]:
    """Of a tensor or a number, real or not, or of each of a list of them."""
    match operand:
        case Complex():
            return operand.real, operand.imaginary
        case complex():
            return operand.real, operand.imag
        case Value():
            return operand, ops.full(operand.shape, 0, operand.dtype)
        case list() | tuple():
            return [_parts(each)[0] for each in operand], [_parts(each)[1] for each in operand]
    return operand, 0


def _as_complex(operand: Any, dtype: DType) -> Complex:
    return Complex(*(as_value(part, dtype) for part in _parts(operand)))


def _part_by_part(
    name: str, data: Sequence[int], result: Result, *arguments: Any, **named: Any
) -> Any:
    """`data` are the positions of the arguments in which the operator is linear."""
    others = [*(x for n, x in enumerate(arguments) if n not in data), *named.values()]
    if any(isinstance(each, complex) for each in others):
        raise ModelError("a complex factor is not supported")

    def part(which: int) -> Any:
        own = (_parts(x)[which] if n in data else x for n, x in enumerate(arguments))
        return OPERATORS[name](result, *own, **named)

    real, imaginary = part(0), part(1)
    if not isinstance(real, Value):
        return list(map(Complex, real, imaginary))
    if result.dtype is DType.bool_:
        return ops.either(ops.cast(real, result.dtype), ops.cast(imaginary, result.dtype))
    return Complex(real, imaginary) if result.is_complex else real


_LINEAR = {
    (): "empty empty_permuted empty_strided new_empty_strided",
    (0,): "_to_copy _unsafe_index.Tensor _unsafe_view alias cat.default clone convert_element_type "
    "cumsum detach diagonal.default expand flip gather index.Tensor index_select lift_fresh_copy "
    "mean neg permute repeat scalar_tensor select.int slice.Tensor split_with_sizes squeeze sum "
    "unfold unsqueeze view.default",
    (1,): "copy fill full full_like",
    (0, 1): "add diagonal_scatter select_scatter slice_scatter sub",
    (0, 2): "constant_pad_nd index_put",
    (1, 2): "where.self",
}


for _data, _names in _LINEAR.items():
    for _name in _names.split():
        on_complex(_name)(functools.partial(_part_by_part, _name, _data))


@on_complex("complex")
def from_parts(result: Result, real: Value, imaginary: Value) -> Complex:
    return Complex(real, imaginary).map(lambda part: ops.broadcast_to(part, result.shape))


@on_complex("polar")
def polar(result: Result, length: Value, angle: Value) -> Complex:
    return times(length, Complex(*(ops.elementwise(name, angle) for name in ("cos", "sin"))))


@on_complex("view_as_complex")
def view_as_complex(result: Result | None, x: Value) -> Complex:
    return Complex(ops.pick(x, -1, 0), ops.pick(x, -1, 1))


@on_complex("view_as_real")
def view_as_real(result: Result | None, z: Complex) -> Value:
    return ops.stack([z.real, z.imaginary], -1)


@on_complex("_conj", "_conj_physical")
def conjugate(result: Result, z: Complex) -> Complex:
    return z.conjugate()


def _product(by: Callable[[Value, Value], Value], result: Result, a: Any, b: Any) -> Complex:
    return times(_as_complex(a, result.wide), _as_complex(b, result.wide), by)


on_complex("mul")(functools.partial(_product, ops.mul))
on_complex("bmm", "mm")(functools.partial(_product, ops.matmul))


@on_complex("div.Scalar", "div.Tensor", "true_divide")
def divide(result: Result, a: Any, b: Any) -> Complex:
    """As Smith does, by the ratio of the divisor's parts, so that no square overflows."""
    a, b = _as_complex(a, result.wide), _as_complex(b, result.wide)
    is_flat = ops.less_equal(ops.absolute(b.imaginary), ops.absolute(b.real))
    long, short = ops.where(is_flat, b.real, b.imaginary), ops.where(is_flat, b.imaginary, b.real)
    ratio, is_zero = ops.div(short, long), ops.equal(long, 0)
    top = times(a, Complex(ops.where(is_flat, 1, ratio), ops.where(is_flat, ratio, 1)).conjugate())
    bottom = ops.where(is_zero, 0, ops.add(long, ops.mul(short, ratio)))
    top = Complex(
        ops.where(is_zero, a.real, top.real), ops.where(is_zero, a.imaginary, top.imaginary)
    )
    return top.map(lambda part: ops.div(part, bottom))


@on_complex("reciprocal")
def reciprocal(result: Result, z: Complex) -> Complex:
    return divide(result, 1, z)


@on_complex("pow.Tensor_Scalar")
def square(result: Result, z: Any, exponent: Any) -> Complex:
    if exponent != 2:
        raise ModelError("of the powers of complex numbers, only the square is supported")
    return _product(ops.mul, result, z, z)


@on_complex("abs")
def magnitude(result: Result, z: Complex) -> Value:
    z = _as_complex(z, result.wide)
    return hypot(z.real, z.imaginary)


@on_complex("angle")
def angle(result: Result, z: Complex) -> Value:
    return atan2(result, z.imaginary, z.real)


@on_complex("exp")
def exp(result: Result, z: Complex) -> Complex:
    z = _as_complex(z, result.wide)
    y = polar(result, ops.exp(z.real), z.imaginary)
    return Complex(y.real, ops.where(ops.equal(z.imaginary, 0), z.imaginary, y.imaginary))


@on_complex("log")
def log(result: Result, z: Complex) -> Complex:
    z = _as_complex(z, DType.f64)
    return Complex(ops.log(hypot(z.real, z.imaginary)), angle(result, z))


@on_complex("isnan")
def is_nan(result: Result, z: Complex) -> Value:
    return ops.either(ops.is_nan(z.real), ops.is_nan(z.imaginary))


def _along(z: Complex, axes: Sequence[int], sign: int) -> Complex:
    for axis in axes:
        z = fourier.transform(
            z.map(functools.partial(ops.move_axis, source=axis, destination=-1)), sign
        )
        z = z.map(functools.partial(ops.move_axis, source=-1, destination=axis))
    return z


def _normalized(x: Value, lengths: Sequence[Index], normalization: int) -> Value:
    """It is 0 for none, 1 for the root of the length, and 2 for the length."""
    count = ops.scalar(product(lengths), DType.f64)
    factor = ops.div(1, ops.sqrt(count) if normalization == 1 else count)
    return ops.mul(x, ops.cast(factor, x.dtype)) if normalization else x


@on_complex("_fft_c2c")
def fft(
    result: Result, z: Complex, dims: Sequence[int], normalization: int, forward: bool
) -> Complex:
    lengths = [z.real.shape[axis] for axis in dims]
    z = _along(_as_complex(z, result.wide), dims, -1 if forward else 1)
    return z.map(lambda part: _normalized(part, lengths, normalization))


@on_complex("_fft_r2c")
def fft_of_reals(
    result: Result, x: Value, dims: Sequence[int], normalization: int, onesided: bool
) -> Complex:
    lengths, last = [x.shape[axis] for axis in dims], dims[-1]
    z = fourier.transform(ops.move_axis(ops.cast(x, result.wide), last, -1), -1, result.shape[last])
    # Rounding noise there would make the angle of a negative bin either pi or -pi.
    is_real = fourier.is_own_mirror(ops.iota(result.shape[last]), lengths[-1])
    z = Complex(z.real, ops.where(is_real, 0, z.imaginary))
    z = z.map(lambda part: ops.move_axis(part, -1, last))
    return _along(z, dims[:-1], -1).map(lambda part: _normalized(part, lengths, normalization))


@on_complex("_fft_c2r")
def fft_to_reals(
    result: Result, z: Complex, dims: Sequence[int], normalization: int, length: Index
) -> Value:
    z = _along(_as_complex(z, result.wide), dims[:-1], 1)
    x = fourier.real_transform(z.map(lambda part: ops.move_axis(part, dims[-1], -1)), length, 1)
    lengths = [result.shape[axis] for axis in dims]
    return _normalized(ops.move_axis(x, -1, dims[-1]), lengths, normalization)
