"""Seeded random chains of hundreds of nodes with open sizes, and what NumPy makes of them.

`python -m tests.fuzz.deep 0 2000` tries that range of seeds, and names those that fail.

Each tensor is [batch, channels, height, width], and only its channels are fixed. NumPy runs
every step on inputs of several sizes, and what it finds steers the chain away from tensors that
are tiny or huge. Now and then a tensor is an output, because later steps would drop its faults.
"""

import itertools
import random
import sys
import time
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from onnx import helper, numpy_helper

from tests.support.graphs import artifact_of, assert_close
from treadle.frontends.onnx.importer import import_model
from treadle.graph.passes import optimize
from treadle.module import Module

LAST = 2**63 - 1
SHORTEST, LONGEST = 4, 40


@dataclass(frozen=True)
class Tensor:
    name: str
    #: Its value for each of the inputs.
    arrays: tuple[np.ndarray, ...]

    @property
    def channels(self):
        return self.arrays[0].shape[1]

    def sizes(self, axis):
        return [array.shape[axis] for array in self.arrays]


class DeepGraph:
    def __init__(self, seed, nodes=None):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.initializers, self._names = [], [], itertools.count()
        channels, sides = self.pick(2, 4, 6), range(SHORTEST + 2, 20)
        shapes = [(n, channels, self.pick(*sides), self.pick(*sides)) for n in (1, 2)]
        x = self.input = Tensor("x", tuple(self.numbers.random(each, "f4") for each in shapes))
        self.history, self.outputs = [x], []
        nodes = nodes or self.random.randint(100, 300)
        # Each graph has steps that it favours, so that some have long runs of one kind.
        weights = [weight * self.pick(0.2, 1, 1, 5) for weight in STEPS.values()]
        while len(self.nodes) < nodes:
            (step,) = self.random.choices(list(STEPS), weights)
            y = step(self, x, self.pick(2, 3))
            if y is not None and y is not x:
                self.history.append(x := y)
                self.outputs += [x] * (self.random.random() < 0.03)
        self.outputs = list({each.name: each for each in (*self.outputs, x)}.values())

    def model(self):
        x = helper.make_tensor_value_info("x", 1, ["n", self.input.channels, "h", "w"])
        outputs = [helper.make_empty_tensor_value_info(each.name) for each in self.outputs]
        graph = helper.make_graph(self.nodes, "deep", [x], outputs, self.initializers)
        return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)])

    def pick(self, *choices):
        return self.random.choice(choices)

    def node(self, kind, *inputs, **attributes):
        """An input is a tensor, a name, a list of integers or an array."""
        name = f"t{next(self._names)}"
        self.nodes.append(helper.make_node(kind, map(self._name, inputs), [name], **attributes))
        return name

    def step(self, function, kind, *inputs, **attributes):
        """A node, and the function that gives its result from its tensors."""
        operands = zip(*(x.arrays for x in inputs if isinstance(x, Tensor)), strict=True)
        arrays = tuple(np.asarray(function(*each), "f4") for each in operands)
        return Tensor(self.node(kind, *inputs, **attributes), arrays)

    def _name(self, operand):
        if isinstance(operand, Tensor | str):
            return getattr(operand, "name", operand)
        name = f"c{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(operand), name))
        return name


def along(axis, item, otherwise):
    return [item if each == axis else otherwise for each in range(4)]


def may_shrink(x, axis, by=2):
    return min(x.sizes(axis)) >= by * SHORTEST


def may_grow(x, axis):
    """The shortest must be able to grow, whatever that does to the longest."""
    return max(x.sizes(axis)) <= LONGEST or min(x.sizes(axis)) < 2 * SHORTEST


def transposed(g, x, order):
    return g.step(lambda a: a.transpose(order), "Transpose", x, perm=order)


def swap(g, x, axis):
    return transposed(g, x, [0, 1, 3, 2])


def reshaped_like(g, x, like):
    shape = g.node("Shape", like)
    arrays = tuple(a.reshape(b.shape) for a, b in zip(x.arrays, like.arrays, strict=True))
    return Tensor(g.node("Reshape", x, shape), arrays)


def scramble(g, x, axis):
    return reshaped_like(g, transposed(g, x, g.random.sample(range(4), 4)), x)


def shuffle_channels(g, x, axis):
    split = g.step(
        lambda a: a.reshape(len(a), 2, x.channels // 2, -1),
        "Reshape",
        x,
        [0, 2, x.channels // 2, -1],
    )
    return reshaped_like(g, transposed(g, split, [0, 2, 1, 3]), x)


def fold(g, x, axis):
    """Moves a factor of two from the height to the width, after cutting the height to fit."""
    if not (may_shrink(x, 2) and may_grow(x, 3)):
        return None
    half = g.node("Div", g.node("Shape", x, start=2, end=3), [2])
    end = g.node("Mul", half, [2])
    x = g.step(lambda a: a[:, :, : a.shape[2] // 2 * 2], "Slice", x, [0], end, [2])
    shape = g.node("Concat", [0, 0], half, [-1], axis=0)
    return g.step(lambda a: a.reshape(*a.shape[:2], a.shape[2] // 2, -1), "Reshape", x, shape)


def slice_(g, x, axis):
    start, end, step = g.pick(
        (1, LAST, 1), (0, -1, 1), (1, -1, 1), (-1, -LAST, -1), (-2, 0, -1),
        (-LONGEST, LAST, 1), (0, LONGEST, 1), (1, LAST, 2), (-1, -LAST, -2), (0, -1, 3),
    )  # fmt: skip
    if may_shrink(x, axis, abs(step) + 0.5):
        part = tuple(along(axis, slice(start, end, step), slice(None)))
        return g.step(lambda a: a[part], "Slice", x, [start], [end], [axis], [step])


def pad(g, x, axis):
    if may_grow(x, axis):
        mode, amounts = (
            g.pick("constant", "edge", "reflect", "wrap"),
            (g.pick(0, 1, 2), g.pick(1, 2)),
        )
        widths = along(axis, amounts, (0, 0))
        return g.step(lambda a: np.pad(a, widths, mode), "Pad", x, amounts, "", [axis], mode=mode)


def _window(g, x, axis):
    """A window's attributes, and a function that gives its taps as a last axis."""
    taps, stride, margin = g.pick(2, 3), g.pick(1, 2, 2) if may_shrink(x, axis, 3) else 1, 1
    margin = g.pick(0, 1) if may_shrink(x, axis) else 1

    def windows(a, fill):
        a = np.pad(a, along(axis, (margin, margin), (0, 0)), constant_values=fill)
        return sliding_window_view(a, taps, axis)[*along(axis, np.s_[::stride], np.s_[:])]

    kernel, strides, pads = (
        along(axis, n, rest)[2:] for n, rest in ((taps, 1), (stride, 1), (margin, 0))
    )
    return windows, {"kernel_shape": kernel, "strides": strides, "pads": pads * 2}


def conv(g, x, axis):
    windows, attributes = _window(g, x, axis)
    taps = max(attributes["kernel_shape"])
    # Orthonormal filters neither blow an error up nor let the signal die.
    matrix = np.linalg.qr(g.numbers.standard_normal((x.channels * taps, x.channels)))[0].T
    weights = matrix.astype("f4").reshape(x.channels, x.channels, *attributes["kernel_shape"])

    def convolve(a):
        return np.einsum("nchwt,mct->nmhw", windows(a, 0), matrix.reshape(x.channels, -1, taps))

    return g.step(convolve, "Conv", x, weights, **attributes)


def pool(g, x, axis):
    windows, attributes = _window(g, x, axis)
    if g.pick(True, False):
        return g.step(lambda a: windows(a, -np.inf).max(-1), "MaxPool", x, **attributes)
    return g.step(lambda a: np.nanmean(windows(a, np.nan), -1), "AveragePool", x, **attributes)


def resize(g, x, axis):
    scale = g.pick(0.5, 0.75, 1.5, 2)
    if may_grow(x, axis) if scale > 1 else may_shrink(x, axis):

        def nearest(a):
            return a.take((np.arange(int(a.shape[axis] * scale)) / scale).astype(int), axis)

        settings = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return g.step(nearest, "Resize", x, "", np.array(along(axis, scale, 1), "f4"), **settings)


def concat(g, x, axis):
    if may_grow(x, axis):
        other = g.pick(unary, slice_, pad)(g, x, axis) or x
        parts = g.random.sample([x, other], 2)
        return g.step(lambda *arrays: np.concatenate(arrays, axis), "Concat", *parts, axis=axis)


def unary(g, x, axis):
    function, kind = g.pick((np.negative, "Neg"), (np.negative, "Neg"), (np.tanh, "Tanh"))
    return g.step(function, kind, x)


def skip(g, x, axis):
    """Joins an earlier tensor, with both cropped to the smaller sizes."""
    earlier = g.pick(*g.history[-6:])
    ends = g.node("Min", g.node("Shape", x, start=2), g.node("Shape", earlier, start=2))
    names = [g.node("Slice", each, [0, 0], ends, [2, 3]) for each in (x, earlier)]

    def larger(a, b):
        height, width = np.minimum(a.shape[2:], b.shape[2:])
        return np.maximum(a[..., :height, :width], b[..., :height, :width])

    return Tensor(g.node("Max", *names), tuple(map(larger, x.arrays, earlier.arrays)))


STEPS = {
    swap: 3, scramble: 1, shuffle_channels: 2, fold: 2, slice_: 6, pad: 3,
    conv: 1, pool: 1, resize: 1, concat: 1, unary: 2, skip: 1,
}  # fmt: skip


def compare(seed, nodes=None):
    graph = DeepGraph(seed, nodes)
    module = Module(artifact_of(optimize(import_model(graph.model()), "default")), 1)
    for case, x in enumerate(graph.input.arrays):
        results = module.run({"x": x})
        for output in graph.outputs:
            assert_close(results[output.name], output.arrays[case], 1e-4)


def main(first, stop):
    failures, longest = 0, 0
    for seed in range(first, stop):
        start = time.process_time()
        try:
            compare(seed)
        except Exception as error:  # whatever it is, the other seeds are still worth trying
            failures += 1
            print(
                f"seed {seed}: {type(error).__name__}: {' '.join(str(error).split())[:300]}",
                flush=True,
            )
        longest = max(longest, time.process_time() - start)
    print(f"{failures} of {stop - first} graphs failed, and the slowest took {longest:.1f} s")
    return failures


if __name__ == "__main__":
    sys.exit(bool(main(*map(int, sys.argv[1:]))))
