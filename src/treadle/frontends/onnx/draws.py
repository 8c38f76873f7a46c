"""Seeds for random nodes, from the run, the node, and the steps of the loops around it.

A model that draws any gets one more input, which says what run this is. So it stays a pure
function, and gives the same numbers on any number of threads and on any target.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from treadle.graph import ops
from treadle.graph.formulas import random
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType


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


def key(seed: float | None) -> Value:
    """For one node. With a seed it depends on how many runs came before, and not on the entropy."""
    source = _source.get()
    source.draws += 1
    entropy, count = (ops.pick(source.run, 0, position) for position in (0, 1))
    if seed is None:
        first = random.split(entropy, source.draws)
    else:
        first = random.split(ops.scalar(int.from_bytes(struct.pack("<f", seed), "little")), 0)
    return functools.reduce(random.split, [count, *source.steps], first)
