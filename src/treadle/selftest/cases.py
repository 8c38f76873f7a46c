"""Small graphs that between them reach every kernel template, with and without ragged edges."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from treadle.frontends.source import open_onnx
from treadle.frozen import frozen
from treadle.graph import ops
from treadle.graph.formulas import activations, windows
from treadle.graph.nodes import Model, Reducer, Value
from treadle.ir import index as ix
from treadle.ir.dtypes import Array, DType
from treadle.selftest import packed
from treadle.selftest.tensors import Results, Tensors, model_of

F32, F16, BF16, F64 = DType.f32, DType.f16, DType.bf16, DType.f64
#: For a network whose products round their rows to 8 bits, which the evaluator does not.
BYTE_TOLERANCE = 3e-2


@frozen
class Case:
    name: str
    make: Callable[[], tuple[Model, dict[str, Array]]]
    #: Whether it is compiled with the target's lower precision.
    is_rounded: bool = False
    #: In place of that of its outputs' dtypes.
    tolerance: float | None = None


def _elementwise(t: Tensors) -> Sequence[Value]:
    x, y = t.floats(t.open(37), 100), t.floats(100)
    return activations.gelu(ops.add(x, y)), ops.log(ops.add(ops.exp(x), 1)), ops.less(x, y)


def _integers(t: Tensors) -> Sequence[Value]:
    x, y = t.integers(1 << 40, 1001), ops.add(t.integers(1000, 1001), 1)
    return ops.elementwise("floordiv", x, y), ops.cast(x, DType.i8), ops.reduce_all(x, "max")


def _movement(t: Tensors) -> Sequence[Value]:
    x = t.floats(70, 3, 45)
    joined = ops.concat([x, t.floats(70, 2, 45)], 1)
    return ops.swap_axes(x, 0, 2), joined, ops.gather(x, t.integers(70, 9, 2), 0)


def _reductions(t: Tensors) -> Sequence[Value]:
    x, long = t.floats(130, 700), ops.square(t.floats(300_001))
    return ops.reduce(x, "add", [0]), ops.reduce(x, "max", [1]), ops.reduce_all(long, "add")


def _scans(t: Tensors) -> Sequence[Value]:
    x, long = t.floats(40, 700), t.integers(9, t.open(100_001))
    return ops.scan(x, "add", 0), ops.scan(x, "add", 1), ops.scan(long, "add", 0)


def _scatter(t: Tensors, updates: int, reducer: Reducer | None) -> Value:
    return ops.scatter(t.floats(500, 6), t.integers(500, updates), t.floats(updates, 6), reducer)


def _rows(t: Tensors, length: int) -> Sequence[Value]:
    x = t.floats(t.open(19), length)
    normalized = (ops.normalize(x, 1, 1e-5, centered=centered) for centered in (True, False))
    return ops.softmax(x), *(ops.mul(each, t.weights(length)) for each in normalized)


def _product(t: Tensors, rows: int, depth: int, columns: int) -> Value:
    return ops.matmul(t.floats(rows, depth), t.floats(depth, columns))


def _open_product(t: Tensors) -> Value:
    batch, rows, depth, columns = map(t.open, (3, 70, 45, 33))
    return ops.matmul(t.floats(batch, rows, depth), t.floats(batch, depth, columns))


def _dense(t: Tensors, rows: int, depth: int, columns: int) -> Value:
    y = ops.add(ops.matmul(t.floats(rows, depth), t.weights(depth, columns)), t.weights(columns))
    return ops.add(ops.maximum(y, 0), t.floats(rows, columns))


def _integer_product(t: Tensors) -> Value:
    left, right = (t.integers(100, *shape, dtype=DType.i32) for shape in ((33, 70), (70, 20)))
    return ops.matmul(left, right)


def conv_layer(
    t: Tensors, x: Value, filters: int, taps: int, stride: int = 1, groups: int = 1
) -> Value:
    weights = t.weights(filters, ix.evaluate(x.shape[1], {}) // groups, taps, taps)
    y = windows.conv(x, weights, group=groups, pads=[taps // 2] * 4, strides=[stride] * 2)
    return ops.maximum(y, 0)


def _convolutions(t: Tensors) -> Value:
    x = conv_layer(t, conv_layer(t, t.floats(2, 3, 57, 61), 64, 7, stride=2), 64, 3)
    return conv_layer(t, conv_layer(t, conv_layer(t, x, 128, 1), 72, 3, stride=2), 36, 3, groups=3)


def _windows(t: Tensors) -> Value:
    x = conv_layer(t, conv_layer(t, t.floats(2, 8, 45, 47), 32, 1), 32, 3, groups=32)
    return ops.mean(windows.max_pool(x, kernel_shape=[3, 3], strides=[2, 2], outputs=1)[0], [2, 3])


def _attention(t: Tensors, tokens: int, size: int, mask: str = "") -> Value:
    length = t.open(tokens) if mask == "bias" else tokens
    q, k, v = (ops.swap_axes(t.floats(2, length, 3, size), 1, 2) for _ in range(3))
    bias = t.floats(2, 1, 1, length) if mask == "bias" else None
    is_causal = mask == "causal"
    keep = ops.less_equal(ops.iota(length, 1, 2), ops.iota(length, 0, 2)) if is_causal else None
    return ops.attention(q, ops.swap_axes(k, 2, 3), v, size**-0.5, bias, keep)


def _resnet() -> tuple[Model, dict[str, Array]]:
    image = np.random.default_rng(0).random((1, 3, 224, 224), np.float32)
    return open_onnx("zoo:resnet18").load(), {"data": image}


def _in(
    dtypes: Sequence[DType], name: str, recipe: Callable[..., Results], **sizes: object
) -> Iterator[Case]:
    for dtype in dtypes:
        yield Case(f"{name} {dtype}", partial(model_of, partial(recipe, **sizes), dtype))


CASES = (
    *_in((F32, F16, BF16, F64), "elementwise", _elementwise),
    *_in((DType.i64,), "arithmetic", _integers),
    *_in((F32, F16), "movement", _movement),
    *_in((F32,), "reductions", _reductions),
    *_in((F32,), "scans", _scans),
    *_in((F32,), "scatter few", _scatter, updates=20, reducer="max"),
    *_in((F32,), "scatter last", _scatter, updates=9000, reducer=None),
    *_in((F32,), "scatter sum", _scatter, updates=9000, reducer="add"),
    *_in((F32,), "nonzero", lambda t: ops.true_positions(ops.less(t.floats(t.open(50_001)), 0))),
    *_in((F32,), "top-k", lambda t: ops.top_k(t.floats(3, 9000), 40, 1, largest=True)),
    *_in((F32,), "sort", lambda t: ops.top_k(t.floats(2, 9000), 9000, 1, largest=False)),
    *_in((F32, F16), "rows short", _rows, length=384),
    *_in((F32,), "rows long", _rows, length=4099),
    *_in((F32, F16, BF16, F64), "product ragged", _product, rows=131, depth=77, columns=93),
    *_in((F32, F16, BF16), "product large", _product, rows=1536, depth=256, columns=2048),
    *_in((F16,), "product deep", _product, rows=264, depth=1096, columns=200),
    *_in((F32, F16), "product open", _open_product),
    *_in((DType.i32,), "product", _integer_product),
    *_in((F32, F16), "dense one row", _dense, rows=1, depth=1024, columns=1000),
    *_in((F32, F16), "dense deep", _dense, rows=6, depth=4096, columns=64),
    *_in((F32, F16), "dense", _dense, rows=300, depth=384, columns=768),
    *_in((F16, BF16), "dense large", _dense, rows=1100, depth=1024, columns=2048),
    *_in((F16,), "dense divided", _dense, rows=49, depth=4608, columns=512),
    *_in((F32, F16), "convolutions", _convolutions),
    *_in((F32, F16), "windows", _windows),
    *_in((F32, F16, BF16), "attention", _attention, tokens=256, size=64),
    *_in((F32, F16), "attention causal", _attention, tokens=200, size=128, mask="causal"),
    *_in((F32, F16), "attention open", _attention, tokens=77, size=40, mask="bias"),
    *_in((DType.i32,), "bytes", packed.byte_products),
    *(
        case
        for name, form in packed.FORMATS.items()
        for rows, as_bytes in (("floats", False), ("bytes", True))
        for case in _in(
            (F32,), f"blocks {name} {rows}", packed.block_products, form=form, as_bytes=as_bytes
        )
    ),
    *_in((F32, F16), "cache token", packed.cached_attention, tokens=1, past=1500),
    *_in((F16,), "cache prompt", packed.cached_attention, tokens=150, past=9, window=100, cap=5),
    *(
        Case(f"decoder {name}", partial(model_of, recipe, F32), tolerance=BYTE_TOLERANCE)
        for name, tokens in (("token", 1), ("prompt", 40))
        for recipe in [partial(packed.decoder, tokens=tokens, width=256)]
    ),
    Case("resnet18 f32", _resnet),
    Case("resnet18 rounded", _resnet, is_rounded=True),
)
