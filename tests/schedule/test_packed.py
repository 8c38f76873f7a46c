"""Calls from a kernel to functions that are registered by name."""

import ctypes

import numpy as np
import pytest

import treadle
from tests.support.schedules import whole_numbers
from treadle import te, tir
from treadle.contrib import cblas


def calling(name, *extra, dtype="float32", **options):
    A = te.placeholder((te.var("n"), 3), dtype, "A")
    B = te.extern(A.shape, [A], lambda ins, outs: tir.call_packed(name, *ins, *outs, *extra))
    C = te.compute(A.shape, lambda i, j: B[i, j] + B[i, j], name="C")
    variables = [each for each in extra if isinstance(each, tir.PrimExpr)]
    return treadle.build(te.create_schedule(C.op), [A, C, *variables], **options)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_python_function_gets_buffers_numbers_and_text_after_a_load(dtype, tmp_path):
    name, seen = f'test "é"\n{dtype}', []
    calling(name, te.var("x", "float32"), -7, True, "*/ text", dtype=dtype).save(tmp_path / "f.trd")

    @treadle.register_func(name)
    def add(x, y, *rest):
        seen.append(rest)
        treadle.nd.array(x.numpy() + 1).copyto(y)

    a = treadle.nd.array(np.arange(6).reshape(2, 3).astype(dtype))
    treadle.load(tmp_path / "f.trd")(a, c := treadle.nd.empty((2, 3), dtype), 0.5)
    np.testing.assert_array_equal(c.numpy(), 2 * (a.numpy() + 1))
    assert seen == [(0.5, -7, True, "*/ text")]


def test_an_input_can_be_read_but_not_written():
    @treadle.register_func("test.backwards")
    def backwards(x, y):
        assert x.__dlpack__() and (np.from_dlpack(x) == 1).all()
        x.copyfrom(y)

    with pytest.raises(ValueError, match="read-only"):
        calling("test.backwards")(a := np.ones((2, 3), np.float32), np.zeros_like(a))
    assert (a == 1).all()


def test_a_c_function_gets_addresses():
    copy = ctypes.CDLL(None)["bcopy"]
    with pytest.raises(treadle.InputError, match="no argtypes"):
        treadle.register_func("test.copy", copy)
    copy.argtypes = ctypes.c_void_p, ctypes.POINTER(ctypes.c_float), ctypes.c_size_t
    treadle.register_func("test.copy", copy)
    calling("test.copy", 48)(a := whole_numbers(4, 3), c := np.zeros_like(a))
    np.testing.assert_array_equal(c, 2 * a)


def test_an_exception_on_any_thread_reaches_the_caller():
    def check(i):
        if i == wrong:
            raise KeyError(i)
        return i * i

    treadle.register_func("test.check", check)
    B = te.compute((64,), lambda i: tir.call_packed("test.check", i), name="B")
    s = te.create_schedule(B.op)
    s[B].parallel(B.op.axis[0])
    f, b, wrong = treadle.build(s, [B], threads=2), np.zeros(64, np.int32), 40
    with pytest.raises(KeyError, match="40"):
        f(b)
    wrong = None
    f(b)
    np.testing.assert_array_equal(b, np.arange(64) ** 2)


def test_mistakes(tmp_path):
    f = calling("test.missing")
    with pytest.raises(treadle.InputError, match=r"no function is named 'test\.missing'"):
        f(whole_numbers(1, 3), whole_numbers(1, 3))
    with pytest.raises(treadle.InputError, match="through Python"):
        f.export_library(tmp_path / "libf.so")
    assert treadle.get_global_func("test.missing", allow_missing=True) is None
    for target in ("sm_80", "ve"):
        with pytest.raises(treadle.ScheduleError, match=r"cannot call test\.missing"):
            calling("test.missing", target=target)
    with pytest.raises(treadle.ScheduleError, match="Pass its buffer"):
        tir.call_packed("test.missing", te.placeholder((3,)))
    with pytest.raises(treadle.InputError, match="no negative size"):
        treadle.nd.empty((-1,))
    treadle.register_func("test.twice", print)
    with pytest.raises(treadle.InputError, match="override=True"):
        treadle.register_func("test.twice", print)


def test_cblas_multiplies_with_a_transpose():
    A, B = te.placeholder((5, 7), "float64", "A"), te.placeholder((3, 7), "float64", "B")
    C = cblas.matmul(A, B, transb=True)
    a, b = (whole_numbers(*each.shape).astype(np.float64) for each in (A, B))
    treadle.build(te.create_schedule(C.op), [A, B, C])(a, b, c := np.zeros((5, 3)))
    np.testing.assert_array_equal(c, a @ b.T)
