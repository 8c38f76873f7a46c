"""An access that is not proved in bounds is checked when the kernel runs."""

import numpy as np
import pytest

import treadle
from treadle import InputError, te, tir

MACHINES = [("cpu", None), ("gfx906", "sim"), ("sm_80", "sim"), ("ve", "sim")]
FAR = [-1, 10, 1 << 40, -(1 << 63), (1 << 63) - 1]
TABLE = np.arange(10, dtype="f4")


def lookup(step):
    table, rows = te.placeholder((te.var("n"),), name="T"), te.placeholder((37,), "int64")
    result = te.compute((37,), lambda i: te.if_then_else(rows[i].equal(99), 0.0, table[rows[i]]))
    s = te.create_schedule(result.op)
    if step:
        getattr(s[result], step)(result.op.axis[0])
    return s, [table, rows, result]


@pytest.mark.parametrize(
    ("step", "target", "device"),
    [("parallel", "cpu", None), ("vectorize", "cpu", None), ("vectorize", "ve", "sim")]
    + [(None, *machine) for machine in MACHINES[:3]],
)
def test_an_index_that_is_read_from_a_tensor(step, target, device):
    f = treadle.build(*lookup(step), target, device)
    rows, out = np.arange(37) % 10, np.empty(37, "f4")
    for far in FAR:
        rows[35] = far
        with pytest.raises(InputError, match=r"test_bounds.py:\d+\): a read is outside T"):
            f(TABLE, rows, out)
    rows[35] = 99
    f(TABLE, rows, out)
    np.testing.assert_array_equal(out, rows % 99)


@pytest.mark.parametrize(
    "element",
    [
        lambda x, i: x[i * 7 % 12],
        lambda x, i: te.if_then_else(i.equal(3), x[i + 7], 0.0),
        lambda x, i: te.if_then_else(te.all(i > 1, i < 5), x[i * 3], 0.0),
    ],
)
def test_a_read_that_is_in_bounds_only_at_the_corners(element):
    x = te.placeholder((10,), name="x")
    y = te.compute((7,), lambda i: element(x, i))
    with pytest.raises(InputError, match=r"outside x, which has shape \[10\]"):
        treadle.build(te.create_schedule(y.op), [x, y])(TABLE, np.empty(7, "f4"))


def extern(body, *inputs, shape=(10,)):
    def statement(ins, outs):
        ib = tir.ir_builder.create()
        body(ib, *map(ib.buffer_ptr, (*ins, *outs)))
        return ib.get()

    y = te.extern(shape, list(inputs), statement, name="y", dtype="float32")
    return te.create_schedule(y.op), [*inputs, y]


@pytest.mark.parametrize(("target", "device"), MACHINES)
def test_a_store_in_a_statement(target, device):
    def scatter(ib, rows, y):
        with ib.for_range(0, 2) as i:
            y[rows[i]] = 5.0

    f = treadle.build(*extern(scatter, te.placeholder((2,), "int64")), target, device)
    memory = np.zeros(12, "f4")
    for far in FAR:
        with pytest.raises(InputError, match=r"test_bounds.py:\d+: an access is outside y"):
            f(np.array([far, 9]), memory[1:11])
    f(np.array([0, 9]), memory[1:11])
    assert memory.nonzero()[0].tolist() == [1, 10]


def test_a_search_that_runs_off_its_end_stops():
    def search(ib, x, y):
        at = ib.allocate("int32", 1)
        at[0] = 0
        with ib.while_loop(x[at[0]] < 20.0):
            at[0] += 1
        y[0] = at[0].astype("float32")

    f, out = treadle.build(*extern(search, te.placeholder((10,), name="x"))), np.empty(10, "f4")
    with pytest.raises(InputError, match="outside x"):
        f(TABLE, out)
    f(TABLE * 3, out)
    assert out[0] == 7


def test_what_is_proved_is_not_checked():
    n, m = te.var("n"), te.var("m")
    x = te.placeholder((n, m))

    def copy(ib, source, y):
        with ib.for_range(0, n) as i, ib.for_range(0, m) as j:
            y[i, j] = source[i * m + j]

    padded = te.compute(
        (n + 2, m), lambda i, j: te.if_then_else(te.any(i < 1, i > n), 0.0, x[i - 1, j])
    )
    for proved in extern(copy, x, shape=(n, m)), (te.create_schedule(padded.op), [x, padded]):
        assert not treadle.lower(*proved).program.checks
    assert treadle.lower(*lookup(None)).program.checks
    assert not treadle.lower(*lookup(None), bounds_checks=False).program.checks
