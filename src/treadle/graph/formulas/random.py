"""Random numbers, each a function of a seed and its own position.

So they fuse as any elementwise operator does, and do not depend on the threads. The bits are those
of SplitMix64 (Steele, Lea and Flood, 2014), which is not for secrets. A seed is an integer scalar.
"""

import math

from treadle.graph import ops
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType
from treadle.ir.index import Shape, product

_INCREMENT = 0x9E3779B97F4A7C15
_ROUNDS = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)
#: How many bits a float holds exactly.
_DIGITS = {DType.bf16: 8, DType.f16: 11, DType.f32: 24, DType.f64: 53}


def _draw(seed: Value, positions: Value) -> Value:
    steps = ops.mul(ops.add(ops.cast(positions, DType.u64), 1), _INCREMENT)
    x = ops.add(ops.cast(seed, DType.u64), steps)
    for shift, factor in _ROUNDS:
        x = ops.mul(ops.elementwise("xor", x, ops.elementwise("shr", x, shift)), factor)
    return x


def split(seed: Value, stream: ops.Operand) -> Value:
    """A seed whose numbers are independent of those of every other `stream`."""
    return _draw(seed, stream if isinstance(stream, Value) else ops.scalar(stream))


def bits(seed: Value, shape: Shape) -> Value:
    """Uniform u64s."""
    return ops.reshape(_draw(seed, ops.iota(product(shape))), shape)


def uniform(seed: Value, shape: Shape, dtype: DType) -> Value:
    """In [0, 1)."""
    whole = ops.cast(ops.elementwise("shr", bits(seed, shape), 64 - _DIGITS[dtype]), DType.i64)
    return ops.mul(ops.cast(whole, dtype), 2.0 ** -_DIGITS[dtype])


def normal(seed: Value, shape: Shape, dtype: DType) -> Value:
    """With mean 0 and deviation 1, by Box and Muller's transform."""
    wide = DType.f64 if dtype is DType.f64 else DType.f32
    share, turn = (uniform(split(seed, stream), shape, wide) for stream in (0, 1))
    radius = ops.sqrt(ops.mul(ops.log(ops.sub(1, share)), -2))
    return ops.cast(ops.mul(radius, ops.elementwise("cos", ops.mul(turn, 2 * math.pi))), dtype)
