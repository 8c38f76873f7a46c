"""Intrinsics that a compute calls on slices, and tensors of vectors."""

import numpy as np
import pytest

import treadle
from tests.support.schedules import quick_build, whole_numbers
from treadle import te, tir


def scaling():
    """Its code adds 100, so that a result shows whether it ran."""
    n, scale, shift = te.size_var("n"), te.var("scale"), te.var("shift", "float32")
    x = te.placeholder((n,), name="x")
    z = te.compute((n,), lambda i: x[i] * scale + shift, name="z")

    def code(ins, outs, scalars):
        ib = tir.ir_builder.create()
        with ib.for_range(0, n) as i:
            ib.emit(outs[0].vstore(i, ins[0][i] * scalars[0] + scalars[1] + 100))
        return ib.get()

    return te.decl_tensor_intrin(z.op, code, "scaling", scalar_params=[scale, shift])


def test_scalars_take_their_values_at_each_call():
    A, intrinsic = te.placeholder((5, 12), name="A"), scaling()
    rows = te.compute((5, 8), lambda i: intrinsic(A[i, 2:10], i * i, 0.5), name="rows")
    single = te.compute((5, 12), lambda i, j: intrinsic(3, A[i, j], i + j), name="single")
    a, r, s = whole_numbers(5, 12), np.zeros((5, 8), np.float32), np.zeros((5, 12), np.float32)
    quick_build(te.create_schedule([rows.op, single.op]), [A, rows, single], "cpu")(a, r, s)
    np.testing.assert_array_equal(r, a[:, 2:10] * np.arange(5)[:, None] ** 2 + 100.5)
    np.testing.assert_array_equal(s, a * 3 + np.add.outer(range(5), range(12)) + 100)


def test_a_called_reduction_goes_on_over_an_outer_axis():
    intrinsic = te.matrix_intrin("sm_80", "float16")
    A, B = te.placeholder((2, 16, 48), "float16", "A"), te.placeholder((48, 8), "float16", "B")
    k = te.reduce_axis((0, 3), "k")
    depth = slice(k * 16, k * 16 + 16)
    C = te.compute((2, 16, 8), lambda i: intrinsic(A[i, :, depth], B[depth, :], reduce_axis=k))
    a, b = (whole_numbers(*each.shape).astype(np.float16) for each in (A, B))
    for target in ("cpu", "sm_80"):
        quick_build(te.create_schedule(C.op), [A, B, C], target)(a, b, c := whole_numbers(2, 16, 8))
        np.testing.assert_array_equal(c, a.astype(np.float32) @ b)


def test_mistakes():
    A, intrinsic = te.placeholder((5, 12), name="A"), scaling()
    for body, message in [
        (lambda i: intrinsic(A[i, 0:7], 1, 1), r"Its x has shape \[n\], not \[1, 7\]"),
        (lambda i: intrinsic(A[i, 0:8], 1), "1 slices and 2 scalars"),
        (lambda i: intrinsic(A[i, 0:8:2], 1, 1), "is not a slice"),
        (lambda i: A[i, 0], "Its shape has 2 axes"),
    ]:
        with pytest.raises(treadle.ScheduleError, match=message):
            te.compute((5, 8), body)
    B = te.compute((5, 12), lambda i, j: A[i, j] * 2 + 1)
    s = te.create_schedule(B.op)
    s[B].tensorize(B.op.axis[1], intrinsic)
    with pytest.raises(treadle.ScheduleError, match="Call it on slices"):
        treadle.lower(s, [A, B])


@pytest.mark.parametrize("outer_shape", [(16,), (64,)])
def test_a_compute_that_reads_an_outer_tensor_is_blamed(outer_shape):
    A = te.placeholder(outer_shape, name="A")
    a = te.placeholder((16,), name="a")
    c = te.compute((16,), lambda i: A[i] + 1, name="c")
    with pytest.raises(treadle.ScheduleError, match="Its compute c reads A") as caught:
        te.decl_tensor_intrin(c.op, lambda *_: [], binds={a: tir.decl_buffer(a.shape, name="Ab")})
    assert f"({c.op.source})" in str(caught.value).splitlines()[0]


@pytest.mark.parametrize("target", ["cpu", "gfx906"])
def test_tensors_of_vectors_with_a_variable_split(target):
    n, factor, k = te.var("n"), te.var("factor"), te.reduce_axis((0, 3), "k")
    A = te.placeholder((n, 3), "float32x4", "A")
    B = te.compute(A.shape, lambda i, j: A[i, j] * 2 + j, name="B")
    C = te.compute((n,), lambda i: te.sum(B[i, k], axis=k), name="C")

    def rotate(ins, outs):
        ib = tir.ir_builder.create()
        with ib.for_range(0, n) as i:
            ib.buffer_ptr(outs[0])[i] = tir.Shuffle([ins[0][i]], [1, 2, 3, 0])
        return ib.get()

    D = te.extern(C.shape, [C], rotate, name="D")
    s = te.create_schedule(D.op)
    s[B].compute_at(s[C], s[C].split(C.op.axis[0], factor=factor)[1])
    f, a = quick_build(s, [A, D, factor], target), whole_numbers(7, 3, 4)
    for each in (3, 100, 0):
        f(a, d := np.zeros((7, 4), np.float32), each)
        np.testing.assert_array_equal(d, np.roll(2 * a.sum(axis=1) + 3, -1, axis=1))
