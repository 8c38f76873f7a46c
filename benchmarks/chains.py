"""Chains of any depth that strain size and index arithmetic, each with NumPy's result."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from onnx import numpy_helper, parser

LAST = 2**63 - 1
_FILTERS = np.random.default_rng(0).standard_normal((8, 8, 2), "f4") / 16


@dataclass(frozen=True)
class Chain:
    #: From IN to OUT. A # keeps its other names apart.
    block: str
    #: What the block does.
    step: Callable
    declared: str
    #: The input's shape, for a number of blocks.
    shape: Callable
    #: The number of blocks that the benchmark starts from.
    depth: int
    constants: dict = field(default_factory=dict)

    def model(self, count):
        nodes = (
            self.block.replace("IN", f"t{n}").replace("OUT", f"t{n + 1}").replace("#", str(n))
            for n in range(count)
        )
        return _model(f"float[{self.declared}] t0", " ".join(nodes), f"t{count}", self.constants)

    def case(self, count):
        x = y = np.random.default_rng(count).standard_normal(self.shape(count), "f4")
        for _ in range(count):
            y = self.step(y)
        return {"t0": x}, y


@dataclass(frozen=True)
class WideConcat:
    depth: int = 300

    def model(self, count):
        names = [f"x{n}" for n in range(count)]
        inputs = ", ".join(f"float[rows, {1 + n % 4}] {name}" for n, name in enumerate(names))
        return _model(inputs, f"y = Concat<axis = 1>({', '.join(names)})", "y", {})

    def case(self, count):
        random = np.random.default_rng(count)
        inputs = {f"x{n}": random.standard_normal((3, 1 + n % 4), "f4") for n in range(count)}
        return inputs, np.concatenate(list(inputs.values()), 1)


def _model(inputs, nodes, output, constants):
    proto = parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21]> g ({inputs}) => ({output}) {{ {nodes} }}'
    )
    arrays = (numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    proto.graph.initializer.extend(arrays)
    return proto


def _wavenet(x):
    taps = np.stack([x[..., :-1], x[..., 1:]], -1)
    return np.tanh(np.einsum("nclt,mct->nml", taps, _FILTERS)) + x[..., 1:]


CHAINS = {
    "shuffles": Chain(
        "a# = Reshape(IN, split) b# = Transpose<perm = [0, 2, 1, 3]>(a#) "
        "c# = Reshape(b#, joined) OUT = Tanh(c#)",
        lambda x: np.tanh(x.reshape(1, 2, 58, 16).swapaxes(1, 2).reshape(x.shape)),
        "1, 116, 16",
        lambda _: (1, 116, 16),
        17,
        {"split": [1, 2, 58, 16], "joined": [1, 116, 16]},
    ),
    "wavenet": Chain(
        "a# = Conv(IN, w) b# = Tanh(a#) c# = Slice(IN, start, end, axis) OUT = Add(b#, c#)",
        _wavenet,
        "1, 8, n",
        lambda count: (1, 8, count + 40),
        12,
        {"w": _FILTERS, "start": [1], "end": [LAST], "axis": [2]},
    ),
    "reshapes": Chain(
        "a# = Reshape(IN, rows) OUT = Transpose(a#)",
        lambda x: x.reshape(6, -1).T,
        "n, 6",
        lambda _: (35, 6),
        20,
        {"rows": [6, -1]},
    ),
    "slices": Chain(
        "OUT = Slice(IN, start, end)",
        lambda x: x[1:-1],
        "n",
        lambda count: (2 * count + 100,),
        200,
        {"start": [1], "end": [-1]},
    ),
    "concat": WideConcat(),
}
