"""Reductions across threads, defaults, statements and matrix instructions, in the simulator."""

import numpy as np
import pytest

import treadle
from tests.support.schedules import matmul, quick_build, run, whole_numbers
from treadle import ScheduleError, te, tir

BLOCK_X = te.thread_axis("blockIdx.x")
THREAD_X, THREAD_Y, THREAD_Z = (te.thread_axis(f"threadIdx.{each}") for each in "xyz")


@pytest.mark.parametrize(("threads", "target"), [(3, "sm_80"), (96, "sm_80"), (200, "gfx906")])
def test_an_argmax_over_any_number_of_threads(threads, target):
    def larger(a, b):
        is_first = te.any(a[1] > b[1], te.all(a[1] == b[1], a[0] < b[0]))
        return tuple(tir.Select(is_first, x, y) for x, y in zip(a, b, strict=True))

    argmax = te.comm_reducer(larger, lambda i, v: (te.max_value(i), te.min_value(v)))
    X, k = te.placeholder((2, 150), "float64"), te.reduce_axis((0, 150))
    where, peak = te.compute((2,), lambda i: argmax((k, X[i, k]), axis=k))
    s = te.create_schedule(where.op)
    s[where].bind(s[where].split(k, factor=threads)[1], THREAD_X)
    x = np.random.default_rng(0).random((2, 150)) - 5
    found = run(s, [X, where, peak], x, target=target)
    np.testing.assert_array_equal(found, [x.argmax(axis=1), x.max(axis=1)])


def test_a_reduction_over_two_axes_counts_its_initial_value_once():
    X = te.placeholder((5, 6, 4), "int16")
    j, k = te.reduce_axis((0, 6)), te.reduce_axis((0, 4))
    start = te.const(100, "int16")
    S = te.compute((5,), lambda i: te.sum(X[i, j, k], axis=[j, k], init=start))
    s = te.create_schedule(S.op)
    s[S].bind(j, THREAD_Z)
    s[S].bind(k, THREAD_X)
    s[S].bind(s[S].split(S.op.axis[0], factor=4)[1], THREAD_Y)
    x = whole_numbers(5, 6, 4, dtype="int16")
    np.testing.assert_array_equal(run(s, [X, S], x, target="sm_80"), x.sum(axis=(1, 2)) + 100)


def test_one_axis_is_bound_with_three_extents():
    X, k = te.placeholder((50,)), te.reduce_axis((0, 20))
    T = te.compute((50,), lambda i: X[i] * 2)
    low = te.compute((1,), lambda _: te.min(T[k + 30], axis=k))
    Y = te.compute((7,), lambda i: T[i * 7] - low[0])
    s = te.create_schedule(Y.op)
    s[Y].bind(Y.op.axis[0], THREAD_X)
    for tensor, axis in (T, T.op.axis[0]), (low, k):
        s[tensor].bind(axis, THREAD_X)
        s[tensor].compute_at(s[Y], Y.op.axis[0])
    x = whole_numbers(50) + 9
    expected = 2 * (x[:49:7] - x[30:].min())
    np.testing.assert_array_equal(run(s, [X, Y], x, target="gfx906"), expected)


def test_unbound_stages_are_shared_out_and_take_scalars():
    n, scale, negates = te.size_var("n"), te.var("scale", "float32"), te.var("negates", "bool")
    X, k = te.placeholder((n, 3)), te.reduce_axis((0, 3))
    T = te.compute(X.shape, lambda i, j: X[i, j] * te.if_then_else(negates, -scale, scale))
    S = te.compute((n,), lambda i: te.sum(T[i, k], axis=k))
    s, args = te.create_schedule(S.op), [X, scale, negates, S]
    assert repr(treadle.lower(s, args, target="gfx906")).count("workgroup=256") == 2
    x, sums = whole_numbers(300, 3), np.empty(300, np.float32)
    quick_build(s, args, "gfx906")(x, 0.5, True, sums)
    np.testing.assert_array_equal(sums, x.sum(axis=1) * -0.5)


def reverse_then_add(has_barrier=True):
    """Reverses each run of 32 through shared memory. A second kernel adds the other run."""

    def code(ins, outs):
        ib = tir.ir_builder.create()
        x, y = ib.buffer_ptr(ins[0]), ib.buffer_ptr(outs[0])
        between = ib.allocate("float32", (64,), "between")
        with ib.new_scope():
            ib.scope_attr(BLOCK_X, "thread_extent", 2)
            ib.scope_attr(THREAD_X, "thread_extent", 32)
            tile = ib.allocate("float32", (32,), "tile", scope="shared")
            tile[THREAD_X] = x[BLOCK_X * 32 + THREAD_X]
            if has_barrier:
                ib.emit(tir.call_intrin("int32", "tir.tvm_storage_sync", "shared"))
            between[BLOCK_X * 32 + THREAD_X] = tile[31 - THREAD_X]
        with ib.new_scope():
            ib.scope_attr(THREAD_X, "thread_extent", 32)
            y[THREAD_X] = between[THREAD_X] + between[THREAD_X + 32]
        return ib.get()

    X = te.placeholder((64,))
    Y = te.extern((32,), [X], code)
    return te.create_schedule(Y.op), [X, Y]


@pytest.mark.simulator
def test_statements_with_thread_extents_and_barriers():
    x = whole_numbers(64)
    np.testing.assert_array_equal(
        run(*reverse_then_add(), x, target="sm_80"), (x[:32] + x[32:])[::-1]
    )
    with pytest.raises(treadle.SimulationError, match="shared array 'tile'"):
        run(*reverse_then_add(has_barrier=False), x, target="sm_80")
    with pytest.raises(ScheduleError, match=r"place a barrier \(test_threads.py:\d+"):
        treadle.lower(*reverse_then_add())


def matrix_product(intrin, m, n, depth):
    """Two waves, each with a row of tiles, on a shared tile of A and a transposed B."""
    rows, columns, step = intrin.shape
    dtype, wide = intrin.op.input_tensors[0].dtype, intrin.op.output(0).dtype
    A, B = te.placeholder((m, depth), dtype), te.placeholder((n, depth), dtype)
    k = te.reduce_axis((0, depth))
    C = te.compute((m, n), lambda i, j: te.sum(A[i, k].astype(wide) * B[j, k].astype(wide), k))
    s = te.create_schedule(C.op)
    AA = s.cache_read(A, "shared", [C])
    i, j, row, column = s[C].tile(*C.op.axis, rows, columns)
    (block, wave), (outer, inner) = s[C].split(i, factor=2), s[C].split(k, factor=step)
    s[C].reorder(block, wave, outer, j, row, column, inner)
    s[C].bind(block, BLOCK_X)
    s[C].bind(wave, THREAD_Y)
    s[C].tensorize(row, intrin)
    s[AA].compute_at(s[C], outer)
    s[AA].bind(s[AA].split(s[AA].fuse(*AA.op.axis), factor=32)[1], THREAD_X)
    return s, [A, B, C]


@pytest.mark.parametrize(
    ("target", "dtype"),
    [("gfx90a", "float32"), ("gfx942", "int8"), ("gfx1100", "float16"), ("sm_80", "float16")],
)
def test_a_matrix_instruction_is_an_intrinsic(target, dtype):
    s, args = matrix_product(te.matrix_intrin(target, dtype), 48, 32, 64)
    assert "matrix_multiply(" in repr(treadle.lower(s, args, target=target))
    a, b = whole_numbers(48, 64, dtype=dtype), whole_numbers(32, 64, dtype=dtype)
    expected = a.astype("float32") @ b.T.astype("float32")
    np.testing.assert_array_equal(run(s, args, a, b, target=target), expected)
    np.testing.assert_array_equal(run(s, args, a, b), expected)


def bound(*pairs, m=8):
    s, A, B, C = matmul(m, 2000, 8)
    for loop, thread in pairs:
        s[C].bind(s[C].leaf_iter_vars[loop], thread)
    return s, [A, B, C]


def cached(scope):
    s, A, B, C = matmul(8, 4000, 8)
    s[C].bind(C.op.axis[0], THREAD_X)
    s[s.cache_read(B, scope, [C])].compute_at(s[C], C.op.axis[0])
    return s, [A, B, C]


def on_the_host():
    def code(ins, outs):
        ib = tir.ir_builder.create()
        ib.emit(outs[0].vstore([0], 1.0))
        ib.scope_attr(THREAD_X, "thread_extent", 2)
        return ib.get()

    Y = te.extern((1,), [], code, dtype="float32")
    return te.create_schedule(Y.op), [Y]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: bound((0, THREAD_X), (2, THREAD_X)), "is bound to it too"),
        (lambda: bound((2, BLOCK_X)), "workgroups cannot combine"),
        (lambda: bound((0, THREAD_X), m=te.var("m")), "Its extent, m, is not fixed"),
        (lambda: bound((1, THREAD_X)), "2000 threads, but the most is 1024"),
        (lambda: cached("shared"), "128000 bytes of shared memory"),
        (lambda: cached("local"), "A thread would need 128000 bytes"),
        (on_the_host, "outside every thread_extent"),
        (lambda: matrix_product(te.matrix_intrin("sm_80"), 32, 32, 20), "may be cut short"),
        (lambda: matrix_product(te.matrix_intrin("gfx90a"), 32, 32, 32), "lacks that instruction"),
        (lambda: te.matrix_intrin("gfx906"), "gfx906 has none for 'float16'"),
    ],
)
def test_what_a_gpu_cannot_run_is_refused_with_its_line(make, message):
    with pytest.raises(ScheduleError, match=rf"(?s)\.py:\d+.*{message}"):
        treadle.build(*make(), "sm_86", "sim")
