"""Built functions: their arguments, their text, and their artifacts."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import treadle
from tests.support.schedules import load_program, quick_build, whole_numbers
from treadle import InputError, te
from treadle.ir.dtypes import DType
from treadle.ir.entry import export
from treadle.ir.parser import parse
from treadle.ir.program import Parameter, Program

FIXTURE = Path(__file__).parents[1] / "fixtures/function1.trd"


def scaled():
    """y = x * factor. The rows of x may be any distance apart."""
    m, factor = te.var("m"), te.var("factor", "float32")
    X = te.placeholder((m, 4), name="x")
    Y = te.compute((m, 4), lambda i, j: X[i, j] * factor, name="y")
    s = te.create_schedule(Y.op)
    s[Y].parallel(Y.op.axis[0])
    s[Y].vectorize(Y.op.axis[1])
    binds = {X: te.decl_buffer(X.shape, strides=[te.var("ld"), 1])}
    return {"args": [X, factor, Y], "binds": binds, "name": "scale"}, s


@pytest.fixture(scope="module")
def scale():
    options, s = scaled()
    return treadle.build(s, **options)


class Foreign:
    """A tensor of some other library."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_strided_arrays_and_dlpack_tensors_are_used_in_place(scale):
    x, y = whole_numbers(6, 9)[::-2, 3:7], np.empty((3, 4), np.float32)
    scale(Foreign(x), 3, Foreign(y))
    np.testing.assert_array_equal(y, x * 3)
    scale(x[:0], 3, y[:0])


def misaligned():
    return np.zeros(49, np.uint8)[1:].view(np.float32).reshape(3, 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda x, y: (x, y), r"3 arguments, not 2: scale\(x: float32 \[m, 4\], factor: float32"),
        (lambda x, y: (x.astype(float), 1, y), "x is float64"),
        (lambda x, y: (x.tolist(), 1, y), "x is a list"),
        (lambda x, y: (x, "1", y), "factor is '1'"),
        (lambda x, y: (x, 1, y[:2]), r"y has shape \[2, 4\], but must have \[3, 4\]"),
        (lambda x, y: (x, 1, np.asfortranarray(y)), r"y has strides \[1, 3\].* \[4, 1\]"),
        (lambda x, y: (y, 1, y), "x and y overlap"),
        (lambda x, y: (x, 1, np.broadcast_to(y, y.shape)), "read-only"),
        (
            lambda x, y: (x, 1, np.lib.stride_tricks.as_strided(y, strides=(4, 4))),
            "elements overlap",
        ),
        (lambda x, y: (misaligned(), 1, y), "not aligned"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_is_written(scale, arguments, message):
    y = np.zeros((3, 4), np.float32)
    with pytest.raises(InputError, match=message):
        scale(*arguments(whole_numbers(3, 4), y))
    assert not y.any()


def test_sizes_that_make_no_sense_are_refused():
    n = te.var("n", "int64")
    T = te.compute((n - 2,), lambda i: i, "T")
    k = te.reduce_axis((0, n - 2))
    Y = te.compute((), lambda: te.sum(T[k], axis=k))
    f, y = quick_build(te.create_schedule(Y.op), [n, Y]), np.empty((), np.int32)
    f(6, y)
    assert y == 6
    for size, message in (1, "T has the extent n - 2"), (1 << 62, "would not fit"), (1.5, "int64"):
        with pytest.raises(InputError, match=message):
            f(size, y)


def test_timing_and_source(scale):
    x = whole_numbers(3, 4)
    timing = scale.time_evaluator(scale.entry_name, None, number=2, repeat=3)(x, 1, x.copy())
    assert len(timing.results) == 3
    assert 0 < timing.min <= timing.median <= timing.max
    assert "fmul" in scale.get_source("ll")
    assert "scale_parallel0:" in scale.get_source("asm")
    with pytest.raises(InputError, match=r"no function 'other'\. It has scale"):
        scale.time_evaluator("other")
    with pytest.raises(InputError, match="not a model"):
        scale.run({})


def test_the_printed_loop_ir_parses_back():
    options, s = scaled()
    names = [each.name for each in parse(str(treadle.lower(s, **options)))]
    assert names == ["scale", "scale_parallel0"]


def test_a_saved_function_loads(scale, tmp_path):
    scale.save(tmp_path / "scale.trd")
    frozen = [FIXTURE] if scale.target.triple.startswith("x86_64") else []
    for path in tmp_path / "scale.trd", *frozen:
        x, y = whole_numbers(5, 8)[:, :4], np.empty((5, 4), np.float32)
        treadle.load(path).call("scale", x, 0.5, y)
        np.testing.assert_array_equal(y, x / 2)


def test_an_artifact_may_have_several_functions_with_scalar_results():
    functions = parse("""
def double(context: global_i64, x: f32, out: global_f32) -> i64:
    store(out, 0, x + x)
    return i64(0)

def both(context: global_i64, x: i8, first: global_i8, second: global_bool) -> i64:
    store(first, 0, x)
    store(second, 0, x < i8(0))
    return i64(0)
""")
    signatures = (DType.f32, [DType.f32]), (DType.i8, [DType.i8, DType.bool_])
    entries, infos = zip(
        *(
            export(function, [Parameter("x", dtype)], results=results)
            for function, (dtype, results) in zip(functions, signatures, strict=True)
        ),
        strict=True,
    )
    module = load_program(Program((*functions, *entries), (), (), (), 0, (), (), infos))
    assert (module.call("double", 1.25), module.call("both", -3)) == (2.5, (-3, True))


def test_the_language_loads_on_first_use():
    script = "import sys, treadle; assert 'treadle.schedule' not in sys.modules; treadle.te.compute"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_what_was_lowered_can_be_built_for_the_same_target():
    options, s = scaled()
    lowered = treadle.lower(s, **options)
    f = treadle.build(lowered, target="llvm")
    x, y = whole_numbers(3, 4), np.empty((3, 4), "float32")
    f["scale"](x, 2.0, y)
    np.testing.assert_array_equal(y, x * 2)
    with pytest.raises(InputError, match="scale"):
        f["other"]
    with pytest.raises(treadle.TargetError, match="lowered for cpu"):
        treadle.build(lowered, target="riscv64")
    with pytest.raises(treadle.ScheduleError, match="no arguments"):
        treadle.build(s)
