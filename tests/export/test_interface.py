"""The functions of an exported library, called as C calls them."""

import _ctypes
import ctypes
import os
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, Structure, byref, c_char_p, c_int64, c_void_p
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import treadle
from tests.driver.test_compiler import ROWS
from tests.support.graphs import artifact_of, assert_close, model_of, normal, weights
from tests.support.needs import missing
from tests.support.programs import artifact, visits
from treadle.graph import ops
from treadle.module import Module
from treadle.targets import host

F32, I64, BAD_INPUT = 1, 7, 2


class Tensor(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_int64),
        ("rank", c_int64),
        ("shape", POINTER(c_int64)),
    )


def tensor(array, dtype=F32):
    return Tensor(array.ctypes.data, dtype, array.ndim, (c_int64 * array.ndim)(*array.shape))


def as_array(output):
    elements = ctypes.cast(output.data, POINTER(ctypes.c_float))
    return np.ctypeslib.as_array(elements, output.shape[: output.rank]).copy()


def exported(module, folder):
    library = ctypes.CDLL(module.export_library(folder / "libm1.so").library)
    library.m1_create.restype = type("Handle", (c_void_p,), {})
    library.m1_create.argtypes = [c_int64]
    library.m1_error.restype = library.m1_dimension_name.restype = c_char_p
    return library


def run(library, model, *inputs):
    output = Tensor()
    status = library.m1_run(model, (Tensor * len(inputs))(*inputs), byref(output))
    return status, output, library.m1_error(model).decode()


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """y = x0 @ w + x1"""
    model = model_of(lambda x, y: ops.add(ops.matmul(x, weights(8, 8)), y), ("n", 8), ("n", 8))
    return exported(Module(artifact_of(model)), tmp_path_factory.mktemp("library"))


@pytest.fixture
def model(library):
    handle = library.m1_create(3)
    yield handle
    library.m1_destroy(handle)


@pytest.mark.parametrize("rows", [1, 0, 70_000])
def test_an_output_may_be_the_next_input(library, model, rows):
    x, w = normal(rows, 8), normal(8, 8, seed=1)
    _, first, _ = run(library, model, tensor(x), tensor(x))
    status, second, error = run(library, model, first, tensor(x))
    assert (status, error) == (0, "")
    assert_close(as_array(second), (x @ w + x) @ w + x)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dtype": I64}, "input 'x1' has dtype 7, but the model takes float32, which is 1."),
        ({"rank": 1}, "input 'x1' has 1 axes, but the model takes [n, 8]."),
        ({"shape": None}, "input 'x1' has a NULL shape"),
        ({"shape": (c_int64 * 2)(2, 100)}, "input 'x1' has size 100 in axis 1"),
        ({"shape": (c_int64 * 2)(-(2**63), 8)}, f"has size {-(2**63)} in axis 0"),
        ({"shape": (c_int64 * 2)(0, 8)}, "'n': it is 2 in axis 0 of 'x0', but 0 in axis 0 of 'x1'"),
        ({"data": None}, "input 'x1' has NULL data"),
        ({"data": 4098}, "not aligned"),
    ],
)
def test_a_bad_input_leaves_the_model_usable(library, model, change, message):
    x = normal(2, 8)
    bad = tensor(x)
    for field, value in change.items():
        setattr(bad, field, value)
    status, output, error = run(library, model, tensor(x), bad)
    assert (status, output.data) == (BAD_INPUT, None)
    assert message in error
    assert run(library, model, tensor(x), tensor(x))[::2] == (0, "")


def test_a_second_call_at_once_is_refused(tmp_path):
    library = exported(Module(artifact(visits)), tmp_path)
    model, plan = library.m1_create(1), np.array([1, 1, 100_000])

    def call(_):
        status = library.m1_run(model, byref(tensor(plan, I64)), (Tensor * 3)())
        return status, library.m1_error(model) if status else b""

    with ThreadPoolExecutor(2) as callers:
        rounds = (sorted(callers.map(call, range(2))) for _ in range(50))
        first, second = next(each for each in rounds if each[1][0])
    assert (first[0], second[0], b"one call at a time" in second[1]) == (0, BAD_INPUT, True)
    assert (call(0)[0], library.m1_error(model)) == (0, b"")
    library.m1_destroy(model)


def test_a_loaded_library_outlasts_a_new_export_to_its_path(tmp_path):
    def module(factor):
        return Module(artifact_of(model_of(lambda x: ops.mul(x, factor), (2,))))

    library, x = exported(module(2.0), tmp_path), normal(2)
    module(3.0).export_library(tmp_path / "libm1.so")
    model = library.m1_create(1)
    assert_close(as_array(run(library, model, tensor(x))[1]), 2 * x)
    library.m1_destroy(model)


def test_sizes_that_no_memory_holds(library, model):
    vast = Tensor(4096, F32, 2, (c_int64 * 2)(2**45, 8))
    status, _, error = run(library, model, vast, vast)
    assert (status, error[:13]) == (1, "out of memory")


def test_null_and_counts_out_of_range(library, model):
    assert not library.m1_create(-1)
    assert not library.m1_create(1025)
    assert library.m1_run(None, None, None) == library.m1_run(model, None, None) == BAD_INPUT
    assert b"0 to 1024 threads" in library.m1_error(None)
    assert library.m1_input_info(c_int64(2), byref(Tensor())) == BAD_INPUT
    library.m1_destroy(None)


def test_descriptions(library):
    assert (library.m1_input_count(), library.m1_output_count()) == (2, 1)
    for describe, index, name in ("m1_input_info", 1, b"x1"), ("m1_output_info", 0, b"y0"):
        info = Tensor()
        assert library[describe](c_int64(index), byref(info)) == 0
        assert (c_char_p(info.data).value, info.dtype, info.shape[: info.rank]) == (
            name,
            F32,
            [-1, 8],
        )
        names = [library.m1_dimension_name(byref(info), c_int64(axis)) for axis in range(-1, 3)]
        assert names == [None, b"n", None, None]


@pytest.mark.parametrize("pause", [0, 0.02], ids=["spinning", "asleep"])
def test_destroy_ends_the_threads(library, pause):
    before, x = set(os.listdir("/proc/self/task")), normal(5000, 8)
    model = library.m1_create(4)
    run(library, model, tensor(x), tensor(x))
    started = set(os.listdir("/proc/self/task")) - before
    assert len(started) == 3
    time.sleep(pause)
    library.m1_destroy(model)
    # A thread that has been joined is listed for a moment longer.
    deadline = time.monotonic() + 5
    while started & set(os.listdir("/proc/self/task")):
        assert time.monotonic() < deadline


def test_a_processor_that_lacks_a_feature(tmp_path, monkeypatch):
    target, known = replace(host.target(), name="newer"), host.architecture().features
    lacking = min(target.features)
    monkeypatch.setitem(known, lacking, replace(known[lacking], flag="not_yet_made"))
    library = exported(Module(artifact_of(model_of(lambda x: x, (1,)), target)), tmp_path)
    model, x = library.m1_create(1), normal(1)
    status, _, error = run(library, model, tensor(x))
    library.m1_destroy(model)
    assert status == 4
    assert f"built for 'newer' ({target.cpu}), but this CPU lacks {lacking}." in error


def test_an_artifact_of_format_1_and_a_library_closed_too_soon(tmp_path):
    if host.architecture().name != "x86-64":
        missing("needs an x86-64 processor")
    library = exported(treadle.load(Path(__file__).parents[1] / "fixtures/format1.trd"), tmp_path)
    model, ids = library.m1_create(0), np.array([[1, 3, -2]])
    assert_close(as_array(run(library, model, tensor(ids, I64))[1]), ROWS[ids])
    ids[0, 1] = -77
    status, _, error = run(library, model, tensor(ids, I64))
    assert (status, "index -77 " in error) == (BAD_INPUT, True)

    destroy = library.m1_destroy
    _ctypes.dlclose(library._handle)
    assert str(tmp_path) in Path("/proc/self/maps").read_text()
    destroy(model)
