"""Builds a schedule in this process, which is far quicker than starting workers for each test."""

import numpy as np

import treadle
from tests.support import hardware
from tests.support.compilers import emitted
from treadle import te
from treadle.targets import parse_target


def load_program(program, target="cpu"):
    """For a GPU, it has no code objects, and runs in the simulator with every check."""
    machine = parse_target(target)
    device = "sim:check" if machine.gpu else "sim" if machine.family.has_simulator else None
    return treadle.Module(emitted(program, machine), 2, device)


def quick_build(s, args, target="cpu", **options):
    if hardware.gpu:
        target = hardware.target_for(target).name
    return load_program(treadle.lower(s, args, target=target, **options).program, target)


def whole_numbers(*shape, dtype="float32", seed=0):
    """Their sums are exact in any order, so results can be compared for equality."""
    return np.random.default_rng([seed, *shape]).integers(-4, 5, shape).astype(dtype)


def run(s, args, *inputs, target="cpu"):
    """Gives the results, which are the arguments after the inputs."""
    results = [np.full(each.shape, 77, each.dtype) for each in args[len(inputs) :]]
    quick_build(s, args, target)(*inputs, *results)
    return results[0] if len(results) == 1 else results


def elementwise(function, *arrays):
    inputs = [te.placeholder(each.shape, each.dtype) for each in arrays]
    Y = te.compute(arrays[0].shape, lambda *i: function(*(each[i] for each in inputs)))
    s = te.create_schedule(Y.op)
    s[Y].vectorize(Y.op.axis[-1])
    return run(s, [*inputs, Y], *arrays)


def matmul(m, n, depth, dtype="float32"):
    A = te.placeholder((m, depth), dtype, name="A")
    B = te.placeholder((depth, n), dtype, name="B")
    k = te.reduce_axis((0, depth), name="k")
    C = te.compute((m, n), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name="C")
    return te.create_schedule(C.op), A, B, C


def check_matmul(s, A, B, C):
    a, b = whole_numbers(*A.shape), whole_numbers(*B.shape, seed=1)
    np.testing.assert_array_equal(run(s, [A, B, C], a, b), a @ b)


def gemm_intrin(m, n, depth, parts=3, dtype="float32", strided=True, **buffer):
    """A tile in plain loops, with the operands of its product commuted."""
    a, b = te.placeholder((m, depth), dtype, "a"), te.placeholder((depth, n), dtype, "b")
    k = te.reduce_axis((0, depth), name="kk")
    c = te.compute((m, n), lambda y, x: te.sum(b[k, x] * a[y, k], axis=k), name="c")

    def code(ins, outs):
        def loops(resets, updates):
            ib = te.ir_builder.create()
            right, left, out = map(ib.buffer_ptr, [*ins, *outs])
            with ib.for_range(0, m) as y, ib.for_range(0, n) as x:
                if resets:
                    out[y, x] = 0
                if updates:
                    with ib.for_range(0, depth) as z:
                        out[y, x] += left[y, z] * right[z, x]
            return ib.get()

        return (loops(True, True), loops(True, False), loops(False, True))[:parts]

    def declared(t):
        strides = [te.var("row"), te.var("column")] if strided else None
        return te.decl_buffer(t.shape, dtype, t.name, strides=strides, **buffer)

    return te.decl_tensor_intrin(c.op, code, "gemm", {t: declared(t) for t in (a, b, c)})
