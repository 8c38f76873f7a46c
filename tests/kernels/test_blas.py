"""`-libs=cblas`, with OpenBLAS."""

import ctypes.util

import numpy as np
import pytest

from tests.support import c_programs, needs
from tests.support.graphs import artifact_of, assert_close, check, model_of, normal, weights
from treadle.errors import TargetError
from treadle.graph import ops
from treadle.module import Module

BLAS = "llvm -libs=cblas"


@pytest.fixture(autouse=True)
def _openblas():
    if not ctypes.util.find_library("openblas"):
        needs.missing("needs OpenBLAS (apt-get install libopenblas-pthread-dev)")


def swapped(x):
    return ops.transpose(x, (*range(len(x.shape) - 2), len(x.shape) - 1, len(x.shape) - 2))


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (lambda x: ops.elementwise("tanh", ops.matmul(x, weights(9, 801))), [(3, 100, 9)]),
        (ops.matmul, [(2, 3, 5, 7), (2, 3, 7, 150)]),
        (lambda a, b: ops.matmul(swapped(a), swapped(b)), [(2, 7, 5), (2, 140, 7)]),
        (lambda a, b: ops.matmul(ops.elementwise("abs", a), b), [(300, 7), (7, 1)]),
        (ops.matmul, [(1, 1), (1, 130)]),
        (ops.matmul, [normal(2, 5, 33, dtype="float64"), normal(2, 33, 9, dtype="float64")]),
    ],
    ids=["epilogue", "batched", "transposed", "prologue", "outer", "f64"],
)
def test_a_product_is_one_fused_kernel(function, inputs):
    assert check(function, *inputs, target=BLAS) == ["cblas"]


def test_symbolic_and_empty_sizes():
    shapes = (2, 300, 5, 800), (1, 1, 1, 1), (2, 3, 0, 4), (0, 3, 2, 4), (1, 0, 2, 4)
    sizes = [dict(zip("bmkn", shape, strict=True)) for shape in shapes]
    assert check(ops.matmul, tuple("bmk"), tuple("bkn"), sizes=sizes, target=BLAS) == ["cblas"]


def test_an_exported_library_takes_blas_from_the_program(tmp_path):
    a, b = normal(20, 30), normal(30, 200)
    module = Module(artifact_of(model_of(ops.matmul, a, b), BLAS))
    export = module.export_library(tmp_path / "libmodel.so")
    assert "-lopenblas" in export.example_command
    assert b"cblas_sgemm" in export.library.read_bytes()
    assert_close(c_programs.run(module.target, export.library, [a, b])[0][0], a @ b)


@pytest.mark.parametrize("library", ["/no/such/libblas.so", "libm.so.6"])
def test_without_the_library(library, monkeypatch):
    monkeypatch.setenv("TREADLE_BLAS", library)
    module = Module(artifact_of(model_of(ops.matmul, (2, 2), (2, 2)), BLAS))
    with pytest.raises(TargetError, match=r"need a CBLAS library.*TREADLE_BLAS"):
        module.run({"x0": normal(2, 2), "x1": normal(2, 2)})


@pytest.mark.parametrize("depth", [20000, "k"])
def test_a_deep_product_takes_several_calls(depth):
    sizes = [{"k": k} for k in (0, 8192, 8193, 20000)]
    check(ops.matmul, (3, depth), (depth, 5), sizes=sizes, target=BLAS)


def test_more_ones_than_f32_can_count():
    ones = np.ones((1, 2 * 10**7), np.float32)
    module = Module(artifact_of(model_of(ops.matmul, ones.shape, ones.T.shape), BLAS))
    assert module.run({"x0": ones, "x1": ones.T})["y0"] == 2e7
