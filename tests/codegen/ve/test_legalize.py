"""Vector code for the Vector Engine: through LLVM's back end, and then in the simulator."""

import os
import re

import numpy as np
import pytest

from tests.codegen.test_operations import assert_same, samples
from tests.codegen.ve.random_vectors import RandomProgram
from tests.support.loops import elementwise, gemm, launcher, pointer
from tests.support.native import Native, serial_context
from treadle.codegen.backend import compile_function
from treadle.errors import ScheduleError
from treadle.ir import expr as ex
from treadle.ir import meanings
from treadle.ir import nodes as ir
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.interpreter import Interpreter
from treadle.ir.operations import OPERATIONS
from treadle.ir.parser import parse
from treadle.targets import parse_target

VE = parse_target("ve")
SEEDS = range(int(os.environ.get("TREADLE_RANDOM_CASES", "6")))


def test_random_vector_code_agrees_with_the_interpreter():
    programs = list(map(RandomProgram, SEEDS))
    native = Native([each.function for each in programs], VE, "strict")
    for program in programs:
        name = program.function.name
        for n in (0, 7, 263, 601):
            found, expected = program.arguments(), program.arguments()
            native.call(name, n, *found)
            Interpreter([program.function]).call(name, n, *expected)
            assert_same(found[-1], expected[-1], (name, n))


@pytest.mark.parametrize("dtype", [DType.f32, DType.f64], ids=str)
def test_math_functions(dtype):
    names = [name for name, each in OPERATIONS.items() if each.approximate and name != "exp_flush"]
    computations = [lambda x, n=name: ex.apply(n, *[x] * OPERATIONS[n].arity) for name in names]
    spread = np.random.default_rng(0).normal(0, 4, 200).astype(dtype.numpy)
    x = np.concatenate([spread, samples(dtype)])
    x = x[x != -np.inf]
    outputs = [np.zeros_like(x) for _ in names]
    Native([elementwise(computations, [dtype], len(x))], VE, "strict").call("run", 1, x, *outputs)
    tolerance = 8 * np.finfo(x.dtype).eps
    for name, found in zip(names, outputs, strict=True):
        expected = meanings.apply(name, *[x] * OPERATIONS[name].arity)
        np.testing.assert_allclose(found, expected, tolerance, tolerance, err_msg=name)


def test_a_tile_of_more_sums_than_registers_is_spilled():
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((25, 5), np.float32), rng.standard_normal((5, 600), np.float32)
    c = np.full((25, 600), np.nan, np.float32)
    kernel = gemm(rows=25, vectors=1, lanes=600)
    Native([kernel, launcher(kernel)], VE).call("host", serial_context(), 1, a, b, c, 5, 600)
    np.testing.assert_allclose(c, np.maximum(a @ b, 0), atol=1e-5)


def test_equal_loads_that_llvm_would_merge_and_vectors_that_outlive_a_call():
    b, x, out = Builder(), pointer("x"), pointer("out")
    total = kept = b.let(ex.load(x, 0, 9))
    for row in (*range(100), *range(100)):
        total = b.let(ex.add(total, ex.load(x, row * 9, 9)))
    b.call("getpid")
    b.store(out, 0, ex.sub(total, kept))
    values, found = np.arange(900, dtype=np.float32), np.zeros(9, np.float32)
    Native([ir.Function("run", (x, out), b.finish())], VE).call("run", values, found)
    assert_same(found, 2 * values.reshape(100, 9).sum(axis=0), "sums")


def test_a_tail_is_a_vector_length_and_needs_no_mask():
    text = """
def run(n: index, x: global_f32):
    y: f32x256 = load(x, 0, 256, mask=active(n, 256))
    store(x, 0, sqrt(y * y), mask=active(n, 256))
"""
    assembly = compile_function(*parse(text), VE, want_text=True).assembly
    assert re.findall(r"\t(v\S+)", assembly) == ["vldu", "vfmul.s", "vfsqrt.s", "vstu"]
    native, x = Native(parse(text), VE), np.full(100, -3, np.float32)
    native.call("run", 100, x)
    assert (x.tolist(), native.engine.total.mean_length) == ([3] * 100, 100)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("def run(v: f32x4):\n    return", "takes or returns a vector"),
        ('def run():\n    call("f", f32x4(0))', "takes or returns a vector"),
        (
            'def run():\n    v: f32x4 = intrinsic("llvm.fabs.v4f32", f32x4, f32x4(1))',
            "has no llvm.fabs.v4f32 for vectors",
        ),
    ],
)
def test_a_vector_that_llvm_would_have_to_see_is_refused(text, message):
    with pytest.raises(ScheduleError, match=message):
        compile_function(*parse(text), VE)
