"""Layers of attention over a paged cache, and the same in plain NumPy with no cache."""

from dataclasses import dataclass, replace

import numpy as np

from treadle.graph import builder, ops
from treadle.graph.formulas import decoding
from treadle.graph.nodes import Model, Value
from treadle.ir.dtypes import DType
from treadle.ir.index import Symbol


@dataclass(frozen=True)
class Layer:
    heads: int = 6
    kv_heads: int = 2
    size: int = 32
    rotated: int = 32
    interleaved: bool = False
    window: int | None = None
    cap: float | None = None
    dtype: DType = DType.f32
    page: int = decoding.PAGE

    @property
    def width(self):
        return self.heads + 2 * self.kv_heads

    @property
    def frequencies(self):
        return (100.0 ** -np.linspace(0, 1, self.rotated // 2)).astype(np.float32)

    def cache(self, pages):
        return Value(self.dtype, (pages, 2 * self.kv_heads, self.page, self.size))

    def rotation(self, positions):
        at = ops.unsqueeze(ops.cast(positions, DType.f32), [1])
        angles = ops.mul(at, ops.constant(self.frequencies))
        cos, sin = (ops.elementwise(name, angles) for name in ("cos", "sin"))
        return decoding.Rotation.of(cos, sin, self.size, interleaved=self.interleaved)

    def attend(self, x, cache, where, turn):
        """x is [tokens, width, size]: queries, keys and values."""
        q = ops.slice_axis(x, 1, 0, self.heads)
        k, v = (ops.slice_axis(x, 1, self.heads + n, self.kv_heads) for n in (0, self.kv_heads))
        options = {"scale": self.size**-0.5, "window": self.window, "cap": self.cap}
        return decoding.attend(turn(q), turn(k), v, cache, where, **options)

    def model(self):
        pages, tokens, inputs = Symbol("pages"), Symbol("tokens"), {}
        inputs["x"] = Value(DType.f32, (tokens, self.width, self.size))
        inputs |= placement(tokens) | {"cache": self.cache(pages)}
        x, positions, sequences, table, cache = inputs.values()
        with builder.building() as building, builder.sourced("layer"):
            where = decoding.Paging.of(positions, sequences, table, pages, self.page)
            outputs = self.attend(x, cache, where, self.rotation(positions))
        graph = building.finish([*inputs.values()], outputs)
        return replace(Model(graph, (*inputs,), ("y", "next")), state=(("cache", "next"),))

    def reference(self, x):
        """For the whole of one sequence."""
        q, k, v = np.split(x.astype(np.float64), [self.heads, self.heads + self.kv_heads], axis=1)
        q, k = self._turned(q), self._turned(k)
        k, v = (each.astype(self.dtype.numpy).astype(np.float64) for each in (k, v))
        k, v = (each.repeat(self.heads // self.kv_heads, 1).swapaxes(0, 1) for each in (k, v))
        scores = q.swapaxes(0, 1) @ k.swapaxes(1, 2) * self.size**-0.5
        scores = self.cap * np.tanh(scores / self.cap) if self.cap else scores
        age = np.subtract.outer(np.arange(len(x)), np.arange(len(x)))
        weights = np.exp(scores) * ((age >= 0) & (age < (self.window or len(x))))
        return (weights @ v / weights.sum(-1, keepdims=True)).swapaxes(0, 1).astype(np.float32)

    def _turned(self, x):
        half, x = self.rotated // 2, x.copy()
        first = np.arange(half) * (2 if self.interleaved else 1)
        second = first + (1 if self.interleaved else half)
        angles = np.arange(len(x), dtype=np.float32)[:, None, None] * self.frequencies
        turned = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles.astype(np.float64))
        x[..., first], x[..., second] = turned.real, turned.imag
        return x


def placement(tokens):
    return {
        "positions": Value(DType.i64, (tokens,)),
        "sequences": Value(DType.i64, (tokens,)),
        "table": Value(DType.i64, (Symbol("count"), Symbol("width"))),
    }
