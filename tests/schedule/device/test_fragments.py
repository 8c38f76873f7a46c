"""Products through the `wmma` scopes, on a CPU and in the simulator."""

import numpy as np
import pytest

import treadle
from tests.support.schedules import quick_build, whole_numbers
from treadle import te, tir


def buffer(tensor, scope, strides=None):
    factor = 1 if strides else tensor.shape[0] * tensor.shape[1]
    return tir.decl_buffer(
        tensor.shape, tensor.dtype, scope=scope, strides=strides, offset_factor=factor
    )


def fragment(each):
    return each.data, each.elem_offset // (each.shape[0] * each.shape[1])


def moving(shape, extents, dtype, scope, layout="row_major"):
    x = te.placeholder(extents, dtype, "x")
    y = te.compute(extents, lambda i, j: x[i, j], name="y")
    is_store = scope == "wmma.accumulator"
    held, memory = buffer(x, scope), buffer(x, "", [te.var("stride"), 1])
    name = "tir.tvm_store_matrix_sync" if is_store else "tir.tvm_load_matrix_sync"
    (data, index), place = fragment(held), (memory.access_ptr("rw"), memory.strides[0], layout)
    binds = dict(zip((x, y), (held, memory) if is_store else (memory, held), strict=True))
    statement = tir.call_intrin("handle", name, data, *shape, index, *place)
    return te.decl_tensor_intrin(y.op, lambda *_: statement, binds=binds)


def product(rows, columns, depth, dtype, wide):
    """The right operand is transposed."""
    A, B = te.placeholder((rows, depth), dtype, "A"), te.placeholder((columns, depth), dtype, "B")
    k = te.reduce_axis((0, depth), "k")

    def term(i, j):
        return te.sum(A[i, k].astype(wide) * B[j, k].astype(wide), axis=k)

    return A, B, te.compute((rows, columns), term, name="C")


def multiplying(shape, dtype, wide):
    tensors = product(*shape, dtype, wide)
    scopes = "wmma.matrix_a", "wmma.matrix_b", "wmma.accumulator"
    binds = dict(zip(tensors, map(buffer, tensors, scopes), strict=True))
    a, b, c = map(fragment, binds.values())
    code = None, tir.tvm_fill_fragment(c[0], *shape, c[1], 0), tir.tvm_mma_sync(*c, *a, *b, *c)
    return te.decl_tensor_intrin(tensors[2].op, lambda *_: code, binds=binds)


def scheduled(shape=(16, 16, 16), dtype="float16", wide="float32", rows=64, loads=True):
    (m, n, k), (A, B, C) = shape, product(rows, 32, 64, dtype, wide)
    s = te.create_schedule(C.op)
    AS = s.cache_read(A, "shared", [C])
    AF, BF = s.cache_read(AS, "wmma.matrix_a", [C]), s.cache_read(B, "wmma.matrix_b", [C])
    CF = s.cache_write(C, "wmma.accumulator")
    down, across, row, _ = s[C].tile(*C.op.axis, 2 * m, n)
    pair, row = s[C].split(row, m)
    s[C].bind(down, te.thread_axis("blockIdx.x"))
    s[C].bind(across, te.thread_axis("threadIdx.y"))
    s[C].tensorize(row, moving(shape, (m, n), wide, "wmma.accumulator"))
    s[CF].compute_at(s[C], across)
    (pair, row), (step, inner) = s[CF].split(CF.op.axis[0], m), s[CF].split(CF.op.reduce_axis[0], k)
    s[CF].reorder(step, pair, row, CF.op.axis[1], inner)
    s[CF].tensorize(row, multiplying(shape, dtype, wide))
    for stage in (AS, AF, BF):
        s[stage].compute_at(s[CF], step)
    s[AS].bind(AS.op.axis[1], te.thread_axis("threadIdx.x"))
    if loads:
        s[AF].tensorize(s[AF].split(AF.op.axis[0], m)[1], moving(shape, (m, k), dtype, s[AF].scope))
    s[BF].tensorize(BF.op.axis[0], moving(shape, (n, k), dtype, s[BF].scope, "col_major"))
    return s, [A, B, C]


@pytest.mark.parametrize(
    ("target", "shape", "dtype", "wide"),
    [
        *[(x, (16, 16, 16), "float16", "float32") for x in ("cpu", "sm_80", "gfx942", "gfx1100")],
        ("sm_75", (32, 8, 16), "float16", "float16"),
        ("sm_80", (16, 16, 16), "int8", "int32"),
    ],
)
def test_a_product(target, shape, dtype, wide):
    s, tensors = scheduled(shape, dtype, wide)
    a, b = ((whole_numbers(*x.shape) % 5 - 2).astype(dtype) for x in tensors[:2])
    quick_build(s, tensors, target)(a, b, c := np.zeros((64, 32), wide))
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b.T)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("sm_80", {"loads": False}, "is in fragments, and no intrinsic"),
        ("sm_80", {"rows": 56}, "cut short"),
        ("gfx906", {}, "gfx906 has no matrix instruction"),
    ],
)
def test_refusals(target, options, message):
    with pytest.raises(treadle.ScheduleError, match=message):
        treadle.lower(*scheduled(**options), target=target)
