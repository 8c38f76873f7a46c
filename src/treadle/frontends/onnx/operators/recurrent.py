"""RNN, GRU and LSTM. All steps' inputs are projected by one product, ahead of the loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from treadle.errors import ModelError
from treadle.frontends.onnx.arguments import checked_lengths
from treadle.frontends.onnx.operators import activations as functions
from treadle.frontends.onnx.registry import operator
from treadle.frozen import frozen
from treadle.graph import ops
from treadle.graph.formulas.activations import leaky_relu
from treadle.graph.nodes import Value
from treadle.ir.operations import FLOATS

Activation: TypeAlias = Callable[[Value], Value]

_tanh = functools.partial(ops.elementwise, "tanh")

#: Each function, and the defaults of the parameters that it takes: alpha, and then beta.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "affine": (lambda x, alpha, beta: ops.add(ops.mul(x, alpha), beta), (1.0, 0.0)),
    "elu": (functions.elu, (1.0,)),
    "hardsigmoid": (functions.hard_sigmoid, (0.2, 0.5)),
    "leakyrelu": (leaky_relu, (0.01,)),
    "relu": (functions.relu, ()),
    "scaledtanh": (lambda x, alpha, beta: ops.mul(_tanh(ops.mul(x, beta)), alpha), (1.0, 1.0)),
    "sigmoid": (functools.partial(ops.elementwise, "sigmoid"), ()),
    "softplus": (functions.softplus, ()),
    "softsign": (functions.softsign, ()),
    "tanh": (_tanh, ()),
    "thresholdedrelu": (functions.thresholded_relu, (1.0,)),
}


@frozen
class _Direction:
    number: int
    #: [hidden, gates * hidden]
    recurrence: Value
    #: [gates * hidden]
    recurrence_bias: Value
    activations: Sequence[Activation]
    #: Multiplies by all of `recurrence`.
    recur: Callable[[Value], Value]


#: From a step's projected input and the state, whose first value is the output, to the next state.
Cell: TypeAlias = Callable[[_Direction, Value, Sequence[Value]], Sequence[Value]]
#: From some rows, 0 for W or 1 for R, and a direction, to their product by those weights.
Multiply: TypeAlias = Callable[[Value, int, int], Value]
LSTM_ACTIVATIONS = "Sigmoid", "Tanh", "Tanh"


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float], clip: float | None
) -> list[Activation]:
    """Each function takes the next of the parameters, if it has any."""
    if clip is not None and not clip > 0:
        raise ModelError(f"clip is {clip}, but must be positive")
    supplies = {"alpha": iter(alphas), "beta": iter(betas)}

    def activation(name: str) -> Activation:
        ops.check_choice("an activation", name.lower(), _ACTIVATIONS)
        function, defaults = _ACTIVATIONS[name.lower()]
        parameters = {k: next(supplies[k], d) for k, d in zip(supplies, defaults, strict=False)}
        return lambda x: function(x if clip is None else ops.clip(x, -clip, clip), **parameters)

    return list(map(activation, names))


def run_layer(
    cell: Cell,
    gates: int,
    usual_activations: Sequence[str],
    inputs: tuple[Value, Value, Value, Value | None, Value | None],
    initial: Sequence[Value | None],
    multiply: Multiply | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    output_sequence: int = 0,
) -> list[Value]:
    """`output_sequence` only says whether the first output may be left out."""
    x, w, r, bias, lengths = inputs
    dtype = ops.common_dtype([x, w, r], FLOATS, "a recurrent layer")
    ops.check_choice("direction", direction, ("forward", "reverse", "bidirectional"))
    ops.check_choice("layout", layout, (0, 1))
    for name, tensor in (("X", x), ("R", r)):
        ops.check_rank(tensor, name, 3, 3)
    x = ops.swap_axes(x, 0, layout)
    (steps, batch, width), ways = x.shape, 2 if direction == "bidirectional" else 1
    hidden = r.shape[2] if hidden_size is None else hidden_size
    w = ops.with_shape(w, (ways, gates * hidden, width), "W")
    r = ops.with_shape(r, (ways, gates * hidden, hidden), "R")
    bias = ops.with_shape(
        bias or ops.full((ways, 2 * gates * hidden), 0, dtype), (ways, 2 * gates * hidden), "B"
    )
    lengths = lengths and ops.unsqueeze(checked_lengths(lengths, batch, steps), [1])
    shape = (batch, ways, hidden) if layout else (ways, batch, hidden)
    starts = [
        ops.with_shape(s or ops.full(shape, 0, dtype), shape, "an initial state") for s in initial
    ]
    each = len(usual_activations)
    # The default that the standard lists for RNN has two entries, even for one direction.
    names = (activations or [*usual_activations] * ways)[: 1 if gates * ways == 1 else None]
    ops.check_length("activations", names, each * ways)
    applied = _activations(names, activation_alpha, activation_beta, clip)

    matrices = [[ops.swap_axes(ops.pick(m, 0, way), 0, 1) for way in range(ways)] for m in (w, r)]

    def times(side: int, way: int, rows: Value) -> Value:
        return multiply(rows, side, way) if multiply else ops.matmul(rows, matrices[side][way])

    results = []
    for way in range(ways):
        input_bias, recurrence_bias = _split(ops.pick(bias, 0, way), 2)
        projected = ops.add(times(0, way, x), input_bias)
        chosen = applied[way * each :][:each]
        recur = functools.partial(times, 1, way)
        own = _Direction(way, matrices[1][way], recurrence_bias, chosen, recur)
        state = [ops.pick(start, layout, way) for start in starts]
        backward = direction == "reverse" or way == 1
        results.append(_unfold(functools.partial(cell, own), projected, state, lengths, backward))
    *finals, history = zip(*results, strict=True)
    y = ops.move_axis(ops.stack(history, 1), 2, 0 if layout else 2)
    return [y, *(ops.stack(final, layout) for final in finals)]


def _unfold(
    cell: Callable[[Value, Sequence[Value]], Sequence[Value]],
    projected: Value,
    initial: Sequence[Value],
    lengths: Value | None,
    backward: bool,
) -> list[Value]:
    """The last state, and then the output of every step."""
    steps = projected.shape[0]

    def advance(step: Value, state: Sequence[Value]) -> list[Value]:
        time = ops.sub(steps - 1, step) if backward else step
        following = cell(ops.take(projected, time, 0), state)
        if lengths is None:
            return [*following, following[0]]
        is_live = ops.less(time, lengths)
        kept = (ops.where(is_live, new, old) for new, old in zip(following, state, strict=True))
        return [*kept, ops.where(is_live, following[0], 0)]

    *final, history = ops.repeat(steps, initial, advance)
    return [*final, ops.flip(history, 0) if backward else history]


def _split(x: Value, count: int) -> list[Value]:
    size = x.shape[-1] // count
    return [ops.slice_axis(x, len(x.shape) - 1, part * size, size) for part in range(count)]


def _recurred(own: _Direction, hidden: Value) -> Value:
    return ops.add(own.recur(hidden), own.recurrence_bias)


@operator("RNN", since=1, in_f32=True, shares=run_layer)
def rnn(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    **shared: Any,
) -> Sequence[Value]:
    def cell(own: _Direction, projected: Value, state: Sequence[Value]) -> list[Value]:
        return [own.activations[0](ops.add(_recurred(own, state[0]), projected))]

    return run_layer(cell, 1, ["Tanh"], (x, w, r, bias, lengths), [hidden], **shared)


@operator("GRU", since=1, in_f32=True, shares=run_layer)
def gru(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    *,
    linear_before_reset: int = 0,
    **shared: Any,
) -> Sequence[Value]:
    def cell(own: _Direction, projected: Value, state: Sequence[Value]) -> list[Value]:
        (gate, squash), (old,), given = own.activations, state, _split(projected, 3)
        size = old.shape[1]

        def recurred(source: Value, first: int, count: int) -> Value:
            weights = ops.slice_axis(own.recurrence, 1, first * size, count * size)
            offsets = ops.slice_axis(own.recurrence_bias, 0, first * size, count * size)
            return ops.add(ops.matmul(source, weights), offsets)

        count = 3 if linear_before_reset else 2
        parts = _split(recurred(old, 0, count), count)
        update, reset = (gate(ops.add(given[n], parts[n])) for n in (0, 1))
        recalled = (
            ops.mul(reset, parts[2]) if linear_before_reset else recurred(ops.mul(reset, old), 2, 1)
        )
        new = squash(ops.add(given[2], recalled))
        return [ops.add(ops.mul(ops.sub(1, update), new), ops.mul(update, old))]

    return run_layer(cell, 3, ["Sigmoid", "Tanh"], (x, w, r, bias, lengths), [hidden], **shared)


@operator("LSTM", since=1, in_f32=True, shares=run_layer)
def lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    memory: Value | None = None,
    peepholes: Value | None = None,
    *,
    input_forget: int = 0,
    **shared: Any,
) -> Sequence[Value]:
    cell, inputs = lstm_cell(w, peepholes, input_forget), (x, w, r, bias, lengths)
    return run_layer(cell, 4, LSTM_ACTIVATIONS, inputs, [hidden, memory], **shared)


def lstm_cell(w: Value, peepholes: Value | None, input_forget: int) -> Cell:
    def cell(own: _Direction, projected: Value, state: Sequence[Value]) -> list[Value]:
        (gate, squash, emit), (output, old) = own.activations, state
        sums = _split(ops.add(_recurred(own, output), projected), 4)

        def opened(number: int, seen: Value) -> Value:
            if peepholes is None:
                return gate(sums[number])
            table = ops.with_shape(peepholes, (w.shape[0], 3 * old.shape[1]), "P")
            weights = _split(ops.pick(table, 0, own.number), 3)[number]
            return gate(ops.add(sums[number], ops.mul(weights, seen)))

        admitted = opened(0, old)
        retained = ops.sub(1, admitted) if input_forget else opened(2, old)
        new = ops.add(ops.mul(retained, old), ops.mul(admitted, squash(sums[3])))
        return [ops.mul(opened(1, new), emit(new)), new]

    return cell
