"""A compile does without `import onnx`, and leaves that package whole for whoever wants it."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.frontends.onnx.texts import parse
from treadle.frontends.onnx import standard
from treadle.ir.dtypes import DType

_PROGRAM = """
import sys, numpy, treadle
module = treadle.compile(sys.argv[1])
assert module.run({"x": numpy.ones(2, "f")})["y"].tolist() == [3, 4]
assert not {"onnx", "ml_dtypes"} & sys.modules.keys(), "import from frontends.onnx.standard"

import onnx
from treadle.frontends.onnx import standard
model = onnx.load(sys.argv[1])
onnx.checker.check_model(model, full_check=True)
assert type(model) is standard.ModelProto and onnx.onnx_cpp2py_export.defs is standard.schemas
assert onnx.defs.get_schema("Elu").attributes["alpha"].default_value.f == 1
"""


def test_onnx_is_not_imported_and_works_afterwards(tmp_path):
    model = parse("(float[2] x) => (float[2] y) <float[2] c = {2, 3}> { y = Add(x, c) }")
    onnx.save(model, path := tmp_path / "model.onnx")
    done = subprocess.run([sys.executable, "-c", _PROGRAM, path], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("dtype", DType)
def test_tensors_and_types_are_as_the_package_has_them(dtype):
    array, code = np.arange(6).reshape(2, 3).astype(dtype.numpy), standard.CODES[dtype]
    assert code == helper.np_dtype_to_tensor_dtype(array.dtype)
    for tensor in (numpy_helper.from_array(array), helper.make_tensor("", code, (2, 3), array)):
        np.testing.assert_array_equal(standard.to_array(tensor), array, strict=True)
    for shape in ([], [None, 0, 3]):
        assert standard.tensor_type(code, shape) == helper.make_tensor_type_proto(code, shape)
