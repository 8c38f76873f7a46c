"""Random bits, as a hash of the run, the node, the steps of the loops around it, and the position.

A model that draws any gets one more input, which says what run this is. So it stays a pure
function, and gives the same numbers on any number of threads and on any target.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from treadle.graph import ops
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType
from treadle.ir.index import Shape, product

#: These constants are those of SplitMix64.
_INCREMENT = 0x9E3779B97F4A7C15
_ROUNDS = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)


@dataclass
class Source:
    #: The input `abi.RANDOM_INPUT`.
    run: Value = field(default_factory=lambda: Value(DType.i64, (2,)))
    draws: int = 0
    steps: list[Value] = field(default_factory=list)


_source: ContextVar[Source] = ContextVar("source")


@contextmanager
def drawing() -> Iterator[Source]:
    token = _source.set(source := Source())
    try:
        yield source
    finally:
        _source.reset(token)


@contextmanager
def at_step(step: Value) -> Iterator[None]:
    """For the body of a loop."""
    steps = _source.get().steps
    steps.append(step)
    try:
        yield
    finally:
        steps.pop()


def bits(shape: Shape, seed: float | None) -> Value:
    """u64. With a seed they depend on how many runs came before, and not on the run's entropy."""
    source = _source.get()
    source.draws += 1
    entropy, count = (ops.pick(source.run, 0, position) for position in (0, 1))
    if seed is None:
        words = [entropy, ops.scalar(source.draws)]
    else:
        words = [ops.scalar(int.from_bytes(struct.pack("<f", seed), "little"))]
    key = ops.scalar(0, DType.u64)
    for word in (*words, count, *source.steps, ops.reshape(ops.iota(product(shape)), shape)):
        key = _mixed(ops.add(key, ops.mul(ops.cast(ops.add(word, 1), DType.u64), _INCREMENT)))
    return key


def _mixed(x: Value) -> Value:
    for shift, factor in _ROUNDS:
        x = ops.mul(ops.elementwise("xor", x, ops.elementwise("shr", x, shift)), factor)
    return x
