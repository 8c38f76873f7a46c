"""Whole functions, compiled and run, against the interpreter and NumPy."""

import os

import numpy as np
import pytest

from tests.support.loop_texts import PROGRAMS, SIZE
from tests.support.loops import gemm, launcher, pointer
from tests.support.native import Native, serial_context
from tests.support.processors import LEVELS
from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Symbol
from treadle.ir.interpreter import Interpreter
from treadle.ir.parser import parse


@pytest.mark.parametrize("target", LEVELS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_compiled_code_agrees_with_the_interpreter(name, target):
    functions = parse(PROGRAMS[name])
    native, interpreter = Native(functions, target, "strict"), Interpreter(functions)
    x = np.random.default_rng(0).normal(0, 3, SIZE).astype(np.float32)
    for n in (0, 1, 4, 7, 16, 20):
        found, expected = np.full((2, SIZE), -1.0)
        native.call("run", serial_context(), n, x, found)
        interpreter.call("run", serial_context(), n, x, expected)
        np.testing.assert_array_equal(found, expected, err_msg=f"n = {n}")


@pytest.mark.parametrize("target", LEVELS)
@pytest.mark.parametrize("depth", [0, 1, 33])
def test_a_launched_matrix_product(depth, target):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((6, depth), np.float32), rng.standard_normal((depth, 32), np.float32)
    c = np.full((6, 32), np.nan, np.float32)
    kernel = gemm(rows=3, vectors=2, lanes=8)
    Native([kernel, launcher(kernel)], target).call("host", serial_context(), 2, a, b, c, depth, 32)
    np.testing.assert_allclose(c, np.maximum(a @ b, 0), atol=1e-5)


def test_a_symbol_may_be_defined_again_once_it_is_out_of_scope():
    b, out, size = Builder(), pointer("out", DType.i64), Symbol("size")
    for number in (4, 9):
        with b.loop("i", 2):
            b.add(ir.Let(size, ex.as_expr(number)))
            b.store(out, size // 2, size * size)
    found = np.zeros(5, np.int64)
    Native([ir.Function("run", (out,), b.finish())]).call("run", found)
    assert found.tolist() == [0, 0, 16, 0, 81]


def test_the_c_library_and_intrinsics_are_called_by_name():
    text = """
def run() -> i32:
    process: i32 = call("getpid")
    ones: i32 = call("llvm.ctpop.i32", i32(7))
    return process + intrinsic("llvm.smax.i32", i32, ones, i32(0))
"""
    assert Native(parse(text)).call("run") == os.getpid() + 3
