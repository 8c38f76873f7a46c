"""Named functions of an artifact for a GPU, in the simulator."""

import numpy as np
import pytest

import treadle
from tests.support.compilers import emitted
from treadle.ir import abi
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.entry import export
from treadle.ir.index import Symbol
from treadle.ir.program import LaunchSite, Parameter, Program
from treadle.targets import parse_target

WORDS = ir.pointer_to(DType.i64)


def shift_program():
    """`y[:] += x + amount`, which gives the new `y[0]`."""
    context, x, y, first = (ir.Var(WORDS, name) for name in ("context", "x", "y", "first"))
    amount, n, step = Symbol("amount", low=None), Symbol("n"), Symbol("step", low=None)
    task, thread, b = Symbol("task", 0, n - 1), Symbol("thread", 0, 0), Builder("shift")
    b.store(y, task * step, ex.add(ex.load(y, task * step), ex.add(ex.load(x, task), amount)))
    kernel = ir.Function("add", (task, thread, x, y, amount, n, step), b.finish(), None, True, 1)

    b, arguments = Builder("shift"), tuple(map(ex.as_expr, kernel.parameters[2:]))
    b.add(
        ir.Launch(context, "add", n, arguments, 0, (8 * n, 8 * ix.maximum((n - 1) * step + 1, 0)))
    )
    b.store(first, 0, b.call_for(ir.I64, ex.load(context, abi.Context.READ), context, y, 8))
    b.return_(abi.OK)
    function = ir.Function("shift", (context, x, y, amount, first, n, step), b.finish(), ir.I64)
    parameters = [
        Parameter("x", DType.i64, (n,), (1,)),
        Parameter("y", DType.i64, (n,), (step,), is_written=True),
        Parameter("amount", DType.i64),
    ]
    entry, info = export(function, parameters, results=[DType.i64])
    sites = (LaunchSite("add", ("shift",), None),)
    return Program((kernel, function, entry), (), (), (), 0, (), sites, (info,))


@pytest.fixture(scope="module")
def shift(tmp_path_factory):
    program, target = shift_program(), parse_target("sm_80")
    path = tmp_path_factory.mktemp("functions") / "shift.trd"
    emitted(program, target, back_end=True).save(path)
    return treadle.load(path, device="sim:check")


def test_a_strided_buffer_is_updated_and_its_gaps_are_left_alone(shift):
    memory = np.arange(30).reshape(10, 3)
    expected = memory.copy()
    expected[:, 1] += np.arange(10) - 7
    assert shift(np.arange(10), memory[:, 1], -7) == expected[0, 1]
    np.testing.assert_array_equal(memory, expected)


def test_the_simulator_times_one_call_and_its_result_comes_back(shift):
    y = np.zeros(4, np.int64)
    assert shift.time_evaluator("shift", number=2, repeat=3)(np.ones(4, np.int64), y, 0).min > 0
    assert y.tolist() == [1] * 4


def test_a_negative_stride_is_refused(shift):
    with pytest.raises(treadle.InputError, match="y has a negative stride"):
        shift(np.arange(4), np.arange(4)[::-1], 0)
