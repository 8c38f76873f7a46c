"""A model of one operator, and its inputs at any scale."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper, parser

#: The dimension that grows with the scale.
GROWING = "n"


@dataclass(frozen=True)
class Input:
    #: As in "1, 64, n=80, w=80". A dimension that has a name is left open in the symbolic model.
    dimensions: str
    #: From a random generator, the shape and the sizes by name, to the array.
    make: Callable
    dtype: str = "f4"

    def named(self):
        parts = (each.strip().rpartition("=") for each in self.dimensions.split(","))
        return [(name, int(size)) for name, _, size in parts]


@dataclass(frozen=True)
class Case:
    name: str
    #: In ONNX's text syntax, without the names of its results.
    node: str
    #: Each is an `Input`, or the array of a constant.
    operands: dict
    outputs: int = 1
    opset: int = 21
    #: The algorithm's cost, from the size of the growing dimension.
    cost: Callable = float
    #: Of an error, as a share of the result's largest magnitude.
    tolerance: float = 1e-4

    @property
    def inputs(self):
        return {name: x for name, x in self.operands.items() if isinstance(x, Input)}

    def sizes(self, scale=1):
        named = {name: size for x in self.inputs.values() for name, size in x.named() if name}
        return named | {GROWING: named[GROWING] * scale}

    def arrays(self, scale=1):
        random, sizes = np.random.default_rng(0), self.sizes(scale)

        def array(x):
            shape = [sizes.get(name, size) for name, size in x.named()]
            return np.ascontiguousarray(x.make(random, shape, sizes), x.dtype)

        return {name: array(x) for name, x in self.inputs.items()}

    def model(self):
        """With its named dimensions open."""
        results = ", ".join(f"y{n}" for n in range(self.outputs))
        proto = parser.parse_model(
            f'<ir_version: 10, opset_import: ["": {self.opset}, "com.microsoft": 1]> '
            f"operator () => ({results}) {{ {results} = {self.node} }}"
        )
        for name, x in self.operands.items():
            if isinstance(x, Input):
                kind = helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype))
                shape = [label or size for label, size in x.named()]
                proto.graph.input.append(helper.make_tensor_value_info(name, kind, shape))
            else:
                array = x() if callable(x) else np.asarray(x)
                proto.graph.initializer.append(numpy_helper.from_array(array, name))
        return proto


def case(name, node, *, outputs=1, opset=21, cost=float, tolerance=1e-4, **operands):
    return Case(name, node, operands, outputs, opset, cost, tolerance)


def n_log_n(size):
    return size * math.log(size)


def squared(size):
    return size * size


def normal(dimensions, dtype="f4"):
    return Input(dimensions, lambda random, shape, _: random.standard_normal(shape, "f4"), dtype)


def uniform(dimensions, low=0.0, high=1.0):
    return Input(
        dimensions, lambda random, shape, _: low + (high - low) * random.random(shape, "f4")
    )


def integers(dimensions, stop, dtype="i8", start=0):
    """`stop` may be the name of a dimension."""

    def make(random, shape, sizes):
        return random.integers(start, sizes.get(stop, stop), shape)

    return Input(dimensions, make, dtype)


def distinct(dimensions):
    """Each number below the count of elements, once."""

    def make(random, shape, _):
        return random.permutation(math.prod(shape)).reshape(shape)

    return Input(dimensions, make, "i8")


def mask(dimensions, share=0.5):
    return Input(dimensions, lambda random, shape, _: random.random(shape, "f4") < share, "?")


def boxes(dimensions, image, largest):
    """Two corners of each, in a square image."""

    def make(random, shape, _):
        corners = random.uniform(0, image - largest, (*shape[:-1], 2))
        return np.concatenate([corners, corners + random.uniform(1, largest, corners.shape)], -1)

    return Input(dimensions, make)


def weights(*shape, dtype="f4"):
    """A constant, which is made only when its model is."""

    def make():
        random = np.random.default_rng(shape)
        if np.dtype(dtype).kind != "f":
            return random.integers(0, 64, shape, dtype)
        return (random.standard_normal(shape, "f4") / math.prod(shape[1:]) ** 0.5).astype(dtype)

    return make


def floats(*numbers):
    return np.array(numbers, "f4")
