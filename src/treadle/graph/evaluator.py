"""The meaning of every operator, in NumPy. It folds constants and judges compiled code."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from treadle.errors import InputError, InternalError
from treadle.graph import cached, nodes
from treadle.graph.nodes import Graph, Model, Node, Op, Reducer, Value, Window
from treadle.ir import index, meanings, operations
from treadle.ir.dtypes import Array, DType
from treadle.ir.index import Index, Symbol
from treadle.ir.sizes import Named, Values

Bindings: TypeAlias = dict[Symbol, int]
#: Is shown each tensor that a graph's own nodes make, and gives the one to go on with.
Inspect: TypeAlias = Callable[[Value, Array, Bindings], Array]

_REDUCERS: dict[Reducer, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}


def evaluate(
    model: Model, inputs: Mapping[str, Array], inspect: Inspect | None = None
) -> dict[str, Array]:
    """Runs the model. A wrong input or a failed check raises `InputError`."""
    if set(inputs) != set(model.input_names):
        raise InputError(f"the model's inputs are {list(model.input_names)}, not {list(inputs)}")
    arrays = [np.asarray(inputs[name]) for name in model.input_names]
    sizes: Bindings = {}
    for name, value, array in zip(model.input_names, model.graph.inputs, arrays, strict=True):
        _bind([value], [array], sizes)
        expected = tuple(index.substitute(size, sizes) for size in value.shape)
        if array.dtype != value.dtype.numpy or array.shape != expected:
            raise InputError(
                f"input {name!r} must be {value.dtype.value} {list(expected)}, "
                f"not {array.dtype} {list(array.shape)}"
            )
    results = _run(model.graph, arrays, sizes, inspect)
    # Copies, because a result may be a view of an input or of a weight.
    return {n: np.array(r, order="C") for n, r in zip(model.output_names, results, strict=True)}


def _bind(values: Sequence[Value], arrays: Sequence[Array], sizes: Bindings) -> None:
    """Gives each dimension that is a symbol with no value yet the size that it has here."""
    for value, array in zip(values, arrays, strict=True):
        for size, actual in zip(value.shape, array.shape, strict=False):
            if isinstance(size, Symbol) and not isinstance(size, Named):
                sizes.setdefault(size, actual)


def _run(
    graph: Graph, arguments: Sequence[Array], outer: Bindings, inspect: Inspect | None = None
) -> list[Array]:
    sizes = Values(outer)
    _bind(graph.inputs, arguments, sizes)
    arrays = dict(zip(graph.inputs, arguments, strict=True))
    last_reader = {value: node for node in graph.nodes for value in node.inputs}
    for value in graph.outputs:
        last_reader.pop(value, None)
    for node in graph.nodes:
        results = _run_node(node, [arrays[value] for value in node.inputs], sizes)
        _bind(node.outputs, results, sizes)
        for value, result in zip(node.outputs, results, strict=True):
            arrays[value] = inspect(value, result, sizes) if inspect else result
        for value in node.inputs:
            if last_reader.get(value) is node:
                arrays.pop(value, None)
    return [arrays[value] for value in graph.outputs]


def _run_node(node: Node, arrays: list[Array], sizes: Bindings) -> list[Array]:
    match node.op:
        case nodes.ReadSize(symbol):
            sizes[symbol] = int(arrays[0])
            return []
        case nodes.Require(left, relation, right, message):
            slack = index.evaluate(right - left, sizes)
            if slack < 0 or (slack > 0 and relation == "eq"):
                parts = (p if isinstance(p, str) else index.evaluate(p, sizes) for p in message)
                raise InputError("".join(map(str, parts)))
            return []
        case nodes.If(then, otherwise):
            return _run(then if arrays[0] else otherwise, arrays[1:], sizes)
        case nodes.Loop(body, stacked=stacked):
            count = len(node.outputs) - stacked
            state, passes = arrays[:count], []
            while state[0]:
                results = _run(body, state + arrays[count:], sizes)
                state = results[:count]
                passes.append(results[count:])
            for n, x in enumerate(node.outputs[count:]):
                stack = np.array([rows[n] for rows in passes], x.dtype.numpy)
                state.append(stack.reshape(len(passes), *_numbers(x.shape[1:], sizes)))
            return state
    (output,) = node.outputs
    shape = _numbers(output.shape, sizes)
    result = compute(node.op, arrays, output.dtype, shape, sizes)
    # NumPy forgives a slice that overruns its array, and compiled code would not.
    if result.shape != shape:
        raise InternalError(
            f"{node.op} of {node.sources} has the shape {result.shape}, not {shape}"
        )
    return [result]


def _numbers(indices: Sequence[Index], sizes: Bindings) -> tuple[int, ...]:
    return tuple(index.evaluate(each, sizes) for each in indices)


def compute(
    op: Op, arrays: Sequence[Array], dtype: DType, shape: tuple[int, ...], sizes: Bindings
) -> Array:
    """The output of an operator that has exactly one. It may be a view of an input."""
    match op:
        case nodes.Constant(array):
            return array
        case nodes.Packed(matrix):
            return matrix.decode()
        case nodes.Sizes(values):
            return np.array(_numbers(values, sizes), np.int64).reshape(shape)
        case nodes.Iota():
            return np.arange(shape[0], dtype=np.int64)
        case nodes.Elementwise(function):
            return meanings.apply(function, *arrays)
        case nodes.Cast():
            return meanings.cast(arrays[0], dtype)
        case nodes.Reinterpret():
            return arrays[0].view(dtype.numpy)
        case nodes.Reshape():
            return arrays[0].reshape(shape)
        case nodes.Transpose(order):
            return arrays[0].transpose(order)
        case nodes.Broadcast():
            return np.broadcast_to(arrays[0], shape)
        case nodes.Slice(starts, steps):
            return _slice(arrays[0], _numbers(starts, sizes), steps, shape)
        case nodes.Pad(before):
            return _pad(arrays[0], arrays[1], _numbers(before, sizes), shape)
        case nodes.Extend():
            return np.concatenate(arrays, axis=None).reshape(shape)
        case nodes.Concat(axis):
            return np.concatenate(arrays, axis)
        case nodes.Gather(axis):
            return np.asarray(np.take(arrays[0], arrays[1], axis))
        case nodes.Append():
            return cached.append(*arrays)
        case nodes.CachedAttention():
            return cached.attention(op, arrays, shape)
        case nodes.Forest(reducer):
            return _forest(reducer, *arrays, shape=shape)
        case nodes.KeySpans():
            return _key_spans(arrays[0])
        case nodes.MergeAttention():
            return cached.merge(arrays[0])
        case nodes.MatMul() | nodes.Conv() if arrays[1].dtype != dtype.numpy and not dtype.is_float:
            # The narrow operands of `graph.quantized`, whose sums are exact in f64, and quick.
            arrays = [each.astype(np.float64) for each in arrays]
    if dtype in (DType.f16, DType.bf16):
        arrays = [a.astype(np.float32) if a.dtype == dtype.numpy else a for a in arrays]
    with np.errstate(all="ignore"):
        return np.asarray(_accumulate(op, arrays, shape, sizes)).astype(dtype.numpy, copy=False)


def _accumulate(op: Op, arrays: Sequence[Array], shape: tuple[int, ...], sizes: Bindings) -> Array:
    x = arrays[0]
    match op:
        case nodes.Overwrite(reducer):
            matrix = x.reshape(-1 if x.size else 0, arrays[2].shape[1])
            operands = matrix, *arrays[1:]
            return _accumulate(nodes.Scatter(reducer), operands, matrix.shape, sizes).reshape(shape)
        case nodes.Scatter(reducer) | nodes.Update(reducer):
            result, (rows, updates) = np.array(x), (each[arrays[1] >= 0] for each in arrays[1:])
            if reducer is None:
                result[rows] = updates
            else:
                _REDUCERS[reducer].at(result, rows, updates)
            return result
        case nodes.Sort() | nodes.Merge():
            run = op.run if isinstance(op, nodes.Sort) else 2 * int(arrays[1])
            runs = np.split(x, range(run, x.shape[1], run), 1) if run else [x]
            return np.concatenate([np.sort(each) for each in runs], 1)[:, : shape[1]]
        case nodes.Suppress():
            return _suppress(np.stack(arrays[:4], -1), arrays[4], arrays[5], shape)
        case nodes.Scan(reducer, axis):
            return _REDUCERS[reducer].accumulate(x, axis, dtype=x.dtype)
        case nodes.Reduce(reducer, axes):
            # NumPy sums pairwise only along a contiguous axis, and f32 drifts along the others.
            wide = np.float64 if x.dtype.kind == "f" else x.dtype
            start = operations.identity(reducer, DType.of(x))
            return np.asarray(
                _REDUCERS[reducer].reduce(x, axes, wide, keepdims=True, initial=start)
            )
        case nodes.MatMul():
            return _matmul(x, arrays[1])
        case nodes.Project(epsilon, gate):
            x = x.astype(np.float32, copy=False)
            if epsilon is not None:
                x = _accumulate(nodes.Normalize(epsilon, centered=False), [x], x.shape, sizes)
            y = _matmul(math.prod(arrays[2:], start=x), arrays[1].T)
            if gate is None:
                return y
            opened, up = meanings.apply(gate, y[..., ::2]), y[..., 1::2]
            return np.asarray(opened * y[..., ::2] * up if gate == "sigmoid" else opened * up)
        case nodes.Conv(window, groups):
            return _conv(x, arrays[1], window, groups, shape, sizes)
        case nodes.Pool(reducer, window):
            start = operations.identity(reducer, DType.of(x))
            result = np.full(shape, start, x.dtype)
            for tap in _taps(x, start, window, shape[2:], sizes):
                _REDUCERS[reducer](result, tap, out=result)
            return result
        case nodes.Softmax():
            return _softmax(x)
        case nodes.TruePositions():
            return np.flatnonzero(x)
        case nodes.LogSoftmax():
            return _log_softmax(x)
        case nodes.Extremes():
            dtype = DType.of(x)
            ends = [[x.min(initial=dtype.highest)], [x.max(initial=dtype.lowest)]]
            return np.broadcast_to(np.array(ends, x.dtype), shape)
        case nodes.Normalize(epsilon, centered):
            y = x - x.sum(-1, keepdims=True) / shape[-1] if centered else x
            return np.asarray(y / np.sqrt((y * y).sum(-1, keepdims=True) / shape[-1] + epsilon))
        case nodes.Attention(scale, has_bias, fill, zero_nan, zero_masked):
            scores = _matmul(x, arrays[1]) * scale
            if fill is not None:
                scores = np.where(arrays[3 + has_bias], scores, fill)
            scores = scores + arrays[3] if has_bias else scores
            weights = _softmax(scores)
            if zero_masked:
                weights = np.where(np.isneginf(scores).all(-1, keepdims=True), 0, weights)
            if zero_nan:
                weights = np.where(np.isnan(weights), 0, weights)
            return _matmul(weights, arrays[2])
    raise InternalError(f"the evaluator has no meaning for {type(op).__name__}")


def _key_spans(bias: Array) -> Array:
    count = bias.shape[-1]
    keys, largest = np.arange(count), np.fmax.reduce(bias, -1, keepdims=True, initial=-np.inf)
    is_visible = ~(bias < largest - np.float32(nodes.HIDDEN_BY))
    start = np.where(is_visible, keys, count).min(-1, initial=count)
    middle = np.where((start[..., None] <= keys) & (bias != 0), keys, count).min(-1, initial=count)
    return np.stack([start, middle, np.where(is_visible, keys + 1, 0).max(-1, initial=0)], -1)


def _slice(x: Array, starts: Sequence[int], steps: Sequence[int], shape: Sequence[int]) -> Array:
    rest = tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))
    return x[rest][tuple(map(slice, shape))] if shape else x


def _pad(x: Array, fill: Array | float, before: Sequence[int], shape: Sequence[int]) -> Array:
    result = np.full(shape, fill, x.dtype)
    inside = result[tuple(slice(max(each, 0), None) for each in before)]
    kept = x[tuple(slice(max(-each, 0), None) for each in before)]
    common = tuple(map(slice, map(min, inside.shape, kept.shape)))
    inside[common] = kept[common]
    return result


def _matmul(a: Array, b: Array) -> Array:
    if b.ndim == 2:
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        return np.asarray(rows @ b).reshape(*a.shape[:-1], b.shape[1])
    return np.asarray(np.ascontiguousarray(a) @ np.ascontiguousarray(b))


def _forest(reducer: Reducer, *arrays: Array, shape: tuple[int, ...]) -> Array:
    keys, table, groups, leaves = arrays
    roots = np.arange(table.size).reshape(table.shape)[:, 0].reshape(-1)
    threshold, column, child, leaf = (table.reshape(-1)[2 * field :] for field in range(4))
    result = np.full(shape, operations.identity(reducer, DType.f64), np.float64)
    for group, (steps, first) in enumerate(groups):
        at = np.tile(roots[group * nodes.TREE_GROUP :][: nodes.TREE_GROUP], (len(keys), 1))
        for _ in range(steps):
            found = np.take_along_axis(keys, column[at].astype(np.int64), 1)
            at = child[at].astype(np.int64) + (found > threshold[at])
        part, combine = result[:, first : first + leaves.shape[1]], _REDUCERS[reducer]
        combine(part, combine.reduce(leaves[leaf[at]], 1, np.float64), out=part)
    return result


def _log_softmax(x: Array) -> Array:
    shifted = x - x.max(-1, keepdims=True, initial=-np.inf)
    others = np.where(shifted == 0, 0, np.exp(shifted)).sum(-1, keepdims=True)
    ties = (shifted == 0).sum(-1, keepdims=True, dtype=x.dtype) - 1
    return np.asarray(shifted - np.log1p(others + ties))


def _softmax(x: Array) -> Array:
    powers = np.exp(x - x.max(-1, keepdims=True, initial=-np.inf))
    return np.asarray(powers / powers.sum(-1, keepdims=True))


def _taps(
    x: Array, fill: float, window: Window, space: Sequence[int], sizes: Bindings
) -> Iterator[Array]:
    """For each tap of the window, what it reads at every output position."""
    axes = zip(space, window.strides, window.taps, window.dilations, strict=True)
    reach = [size * stride + (taps - 1) * dilation for size, stride, taps, dilation in axes]
    padded = _pad(x, fill, (0, 0, *_numbers(window.before, sizes)), (*x.shape[:2], *reach))
    for tap in itertools.product(*map(range, window.taps)):
        starts = [each * dilation for each, dilation in zip(tap, window.dilations, strict=True)]
        yield _slice(padded, (0, 0, *starts), (1, 1, *window.strides), (*x.shape[:2], *space))


def _conv(
    x: Array, weights: Array, window: Window, groups: int, shape: tuple[int, ...], sizes: Bindings
) -> Array:
    depth = math.prod(weights.shape[1:])
    columns = np.stack(list(_taps(x, 0, window, shape[2:], sizes)), axis=2)
    columns = columns.reshape(shape[0], groups, depth, math.prod(shape[2:]))
    return np.asarray(weights.reshape(groups, shape[1] // groups, depth) @ columns).reshape(shape)


def _suppress(boxes: Array, candidates: Array, threshold: Array, shape: tuple[int, ...]) -> Array:
    result = np.full(shape, candidates.shape[1], np.int64)
    for kept, row, remains in zip(result, boxes, candidates.copy(), strict=True):
        lows, highs = row[:, ::2], row[:, 1::2]
        areas = (highs - lows).prod(1)
        for slot in range(len(kept)):
            if not remains.any():
                break
            best = kept[slot] = remains.argmax()
            sides = np.minimum(highs[best], highs) - np.maximum(lows[best], lows)
            shared = np.maximum(sides, 0).prod(1)
            remains &= ~(threshold < shared / (areas[best] + areas - shared))
            remains[best] = False
    return result
