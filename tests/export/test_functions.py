"""Libraries and object files of named functions."""

import ctypes
import shlex
import subprocess

import numpy as np
import pytest

import treadle
from tests.export.test_gpu import Library, Tensor, export  # noqa: F401
from tests.runtime.conftest import driver, driver_folders  # noqa: F401
from tests.support.schedules import whole_numbers
from treadle import te
from treadle.contrib import cc, utils
from treadle.export.records import DTYPE_CODES, Status
from treadle.ir.dtypes import DType


def differences(target="cpu", unary=lambda x: x):
    n, scale = te.var("n"), te.var("scale", "float32")
    A = te.placeholder((n, 4), name="A")
    B = te.compute((n - 1, 4), lambda i, j: unary(A[i + 1, j] - A[i, j]) * scale, name="B")
    return treadle.build(te.create_schedule(B.op), [A, B, scale], target, name="differences")


def call(library, model, *arrays):
    shapes = [np.array(each.shape, np.int64) for each in arrays]
    tensors = [
        Tensor(x.ctypes.data, DTYPE_CODES[DType.of(x)], x.ndim, shape.ctypes.data)
        for x, shape in zip(arrays, shapes, strict=True)
    ]
    return library.call_differences(model, (Tensor * len(arrays))(*tensors)) & 0xFF


def check(library):
    model, a, b = library.create(0), whole_numbers(6, 4), np.zeros((5, 4), np.float32)
    scale = np.array(0.5, np.float32)
    for arguments, message in [
        ((a, b[:4], scale), "'B' has size 4 in axis 0, but must have 5"),
        ((a, a[1:], scale), "'A' and 'B' overlap"),
        ((a, b, np.array(0.5)), "'scale' has dtype"),
    ]:
        assert call(library, model, *arguments) == Status.BAD_INPUT
        assert message in library.error(model).decode()
    assert call(library, model, a, b, scale) == Status.OK
    np.testing.assert_array_equal(b, np.diff(a, axis=0) / 2)
    library.destroy(model)


def test_c_calls_a_function_on_the_processor(tmp_path):
    check(Library(differences()._artifact, tmp_path))


def test_c_calls_a_function_on_a_gpu(driver, export):  # noqa: F811
    check(export(differences(driver.chip)._artifact))


@pytest.mark.parametrize("suffix", [".a", ".so"])
def test_the_example_runs(suffix, tmp_path):
    written = differences(unary=te.atan).export_library(tmp_path / f"libdiff{suffix}")
    subprocess.run(shlex.split(written.example_command), check=True)
    assert subprocess.run([written.example.with_suffix("")]).returncode == 0


def test_an_object_file_links_and_loads():
    folder, a, b = utils.tempdir(), whole_numbers(3, 4), np.zeros((2, 4), np.float32)
    for name in ("one.o", "two.o"):
        differences().save(folder.relpath(name))
    assert sorted(folder.listdir()) == ["one.o", "two.o"]
    cc.create_shared(folder.relpath("one.so"), [folder.relpath("one.o")])
    assert ctypes.CDLL(folder.relpath("one.so")).one_call_differences
    treadle.runtime.load_module(folder.relpath("one.so"))(a, b, 2.0)
    np.testing.assert_array_equal(b, 2 * np.diff(a, axis=0))
    cc.create_shared(folder.relpath("both.so"), list(map(folder.relpath, ("one.o", "two.o"))))
    with pytest.raises(treadle.ArtifactError, match="several modules"):
        treadle.load(folder.relpath("both.so"))
