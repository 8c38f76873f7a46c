"""Compiled code beside another engine, on random graphs.

`python -m tests.fuzz.compare 0 5000` tries that range of seeds, and names those that fail.
"""

import sys
import warnings
from dataclasses import replace

import numpy as np

from tests.frontends.onnx.engines import onnx_runtime, reference
from tests.fuzz.graphs import RandomGraph
from tests.support.graphs import artifact_of
from tests.support.processors import native_levels
from treadle.frontends.onnx.importer import import_model
from treadle.graph.passes import optimize
from treadle.module import Module
from treadle.targets import parse_target

_HOST = parse_target("cpu")
#: With a small cache, small graphs take the paths that are meant for large tensors.
TARGETS = (_HOST, replace(_HOST, l2_bytes=32 << 10), *map(parse_target, native_levels()[:2]))
TOLERANCE = 2e-4


def compare(seed):
    graph = RandomGraph(seed)
    proto = graph.model()
    # Otherwise, the GELU of -inf is 0 and not NaN.
    is_delicate = any(node.op_type == "Erf" for node in proto.graph.node)
    math = "strict" if graph.is_special and is_delicate else "default"
    model = optimize(import_model(proto), math)
    module = Module(artifact_of(model, graph.pick(*TARGETS), math), graph.pick(1, 2))
    # ONNX Runtime is faster, but some of its operators lose NaN.
    oracle = (reference if graph.is_special else onnx_runtime)(proto)
    for inputs in (graph.arrays(), graph.arrays()):
        with warnings.catch_warnings(action="ignore"):
            expected = oracle(inputs)
        for name, found in module.run(inputs).items():
            wanted = expected[name]
            largest = np.abs(wanted[np.isfinite(wanted)], dtype=np.float64).max(initial=1)
            assert found.shape == wanted.shape, name
            np.testing.assert_allclose(found, wanted, 0, TOLERANCE * largest, err_msg=name)


def main(first, stop):
    failures = 0
    for seed in range(first, stop):
        try:
            compare(seed)
        except Exception as error:  # whatever it is, the other seeds are still worth trying
            failures += 1
            print(f"seed {seed}: {type(error).__name__}: {' '.join(str(error).split())[:300]}")
    print(f"{failures} of {stop - first} graphs failed")
    return failures


if __name__ == "__main__":
    sys.exit(bool(main(*map(int, sys.argv[1:]))))
