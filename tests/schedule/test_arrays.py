"""What programs for TVM call around their kernels: arrays, devices and targets."""

import numpy as np
import pytest

import treadle
from tests.runtime.conftest import driver, driver_folders  # noqa: F401
from tests.support.schedules import whole_numbers
from treadle import te
from treadle.contrib import clang
from treadle.runtime import ndarray
from treadle.targets import installed


@pytest.fixture(autouse=True)
def _forget_devices():
    yield
    for each in (ndarray._target, ndarray._is_installed, ndarray._driver):
        each.cache_clear()


def doubling(target):
    A = te.placeholder((te.var("n"),), name="A")
    B = te.compute(A.shape, lambda i: A[i] * 2, name="B")
    return treadle.build(te.create_schedule(B.op), [A, B], target)


def check(f, device):
    a, b = treadle.nd.array(whole_numbers(9), device), treadle.nd.empty(9, device=device)
    f(a, b)
    treadle.testing.assert_allclose(b.copyto(treadle.cpu()), 2 * a.numpy())
    assert f.time_evaluator(f.entry_name, device, number=2)(a, b).mean > 0
    with pytest.raises(treadle.InputError, match=r"shape \[3\] to one of \[9\]"):
        b.copyfrom([1, 2, 3])


def test_on_the_processor():
    target = treadle.target.Target("llvm", host="llvm")
    with treadle.transform.PassContext(opt_level=3):
        f = doubling(target)
    assert f.imported_modules == []
    check(f, treadle.device(target.kind.name))


def test_the_simulator_stands_in_for_a_missing_gpu(monkeypatch):
    monkeypatch.setattr(installed, "usable_chips", lambda _: [])
    f = doubling("sm_80")
    assert ".entry" in f.imported_modules[0].get_source()
    with pytest.warns(UserWarning, match=r"cuda\(0\) is the simulator"):
        check(f, treadle.cuda())


def test_arrays_stay_on_a_gpu(driver, monkeypatch):  # noqa: F811
    monkeypatch.setattr(installed, "usable_chips", lambda _: [driver.chip])
    f, device = doubling(driver.chip), treadle.device(driver.chip)
    driver.serve(f._artifact.kernels)
    assert isinstance(treadle.nd.empty(1, device=device).contents, treadle.DeviceArray)
    check(f, device)
    ndarray._driver.cache_clear()  # It is otherwise kept for the life of the process.


def test_clang_makes_what_import_llvm_takes():
    B = te.compute((4,), lambda i: te.call_extern("int32", "square", i), name="B")
    s = te.create_schedule(B.op)
    text = clang.create_llvm('extern "C" int square(int x) { return x * x; }')
    s[B].pragma(B.op.axis[0], "import_llvm", text)
    treadle.build(s, [B])(b := np.zeros(4, np.int32))
    assert b.tolist() == [0, 1, 4, 9]
    with pytest.raises(treadle.InputError, match="undeclared"):
        clang.create_llvm("int f() { return y; }")
