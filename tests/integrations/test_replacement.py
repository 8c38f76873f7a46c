"""`treadle.replace_onnxruntime`. It changes a whole process, so each test has its own."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import treadle
from tests.support.linear import linear

LIBRARY = """
import importlib.metadata, importlib.util, numpy as np
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

assert importlib.util.find_spec("onnxruntime") and importlib.metadata.version("onnxruntime")
assert tuple(map(int, ort.__version__.split("."))) > (1, 20) and ort.get_device() in ("CPU", "GPU")
ort.disable_telemetry_events()
ort.set_default_logger_severity(3)
options = ort.SessionOptions()
options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
session = ort.InferenceSession("model.onnx", options, providers=["CPUExecutionProvider"])
assert session._model_path == "model.onnx"
try:
    session.run(None, {"x": np.ones((2, 3), "f4")})
except InvalidArgument:
    np.save("y.npy", session.run(None, {"x": np.ones((2, 30), "f4")}, ort.RunOptions())[0])
"""
REPLACE = "import sys, treadle\ntreadle.replace_onnxruntime()\ntreadle.replace_onnxruntime()\n"
#: Only ONNX Runtime's package and its record are out of sight.
HIDE = """
import sys
from importlib.machinery import PathFinder

class Without(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name == "onnxruntime" else super().find_spec(name, path, target)

    @staticmethod
    def find_distributions(context):
        return [] if context.name == "onnxruntime" else PathFinder.find_distributions(context)

sys.meta_path[sys.meta_path.index(PathFinder)] = Without
"""
TOOLS = """
from onnxruntime.quantization import quantize_dynamic
quantize_dynamic("model.onnx", "small.onnx")
assert ort.InferenceSession is treadle.InferenceSession
assert "onnxruntime_pybind11_state" not in open("/proc/self/maps").read()
"""


@pytest.mark.parametrize(
    "program", [HIDE + REPLACE + LIBRARY, REPLACE + LIBRARY + TOOLS], ids=["absent", "installed"]
)
def test_a_library_gets_onnx_runtimes_results(tmp_path, program):
    model = linear()
    model.ir_version = 8
    onnx.save(model, tmp_path / "model.onnx")
    results = []
    for text in (LIBRARY, program):
        subprocess.run([sys.executable, "-c", text], cwd=tmp_path, check=True)
        results.append(np.load(tmp_path / "y.npy"))
        (tmp_path / "y.npy").unlink()
    np.testing.assert_allclose(*results, rtol=1e-5)


def test_it_is_too_late_once_that_is_imported():
    with pytest.raises(treadle.Error, match="before you import"):
        treadle.replace_onnxruntime()
    assert sys.modules["onnxruntime"] is onnxruntime
