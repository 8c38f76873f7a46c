import numpy as np
import pytest

import treadle
from tests.support.processors import LEVELS, need_native
from tests.support.schedules import (
    check_matmul,
    gemm_intrin,
    matmul,
    quick_build,
    run,
    whole_numbers,
)
from treadle import ScheduleError, te, tir
from treadle.targets import parse_target

AXPY = """
define i32 @axpy(ptr %c, float %a, ptr %b) {
  %x = load <4 x float>, ptr %b, align 4
  %y = load <4 x float>, ptr %c, align 4
  %one = insertelement <4 x float> poison, float %a, i32 0
  %all = shufflevector <4 x float> %one, <4 x float> poison, <4 x i32> zeroinitializer
  %product = fmul <4 x float> %all, %x
  %sum = fadd <4 x float> %y, %product
  store <4 x float> %sum, ptr %c, align 4
  ret i32 0
}
"""


def tiled(intrin, sizes=(9, 13, 11), tile=(2, 4, 3)):
    s, A, B, C = matmul(*sizes)
    outer, inner = zip(*map(s[C].split, s[C].leaf_iter_vars, tile), strict=True)
    s[C].reorder(*outer, *inner[::-1])
    s[C].tensorize(inner[-1], intrin)
    return s, A, B, C


def row_intrin(update):
    """Four columns and one step of the sum, with unit loops for the rest."""
    a, b, k = (
        te.placeholder((1,), name="a"),
        te.placeholder((1, 4), name="b"),
        te.reduce_axis((0, 1)),
    )
    c = te.compute((4,), lambda j: te.sum(a[k] * b[k, j], axis=k), name="c")

    def code(ins, outs):
        return None, outs[0].vstore(0, tir.const(0, "float32x4")), update(*ins, *outs)

    return te.decl_tensor_intrin(c.op, code, "row")


def calling(name):
    return row_intrin(
        lambda a, b, c: te.call_extern("int32", name, c.access_ptr("rw"), a[0], b.access_ptr("r"))
    )


def test_full_tiles_use_the_intrinsic_and_edges_do_not():
    intrin = row_intrin(lambda a, b, c: c.vstore(0, tir.const(-1, "float32x4")))
    s, A, B, C = tiled(intrin, (2, 6, 3), (1, 4, 1))
    a, b = whole_numbers(2, 3), whole_numbers(3, 6)
    np.testing.assert_array_equal(run(s, [A, B, C], a, b), np.c_[-np.ones((2, 4)), (a @ b)[:, 4:]])


def test_a_tile_matches_in_any_order_and_with_commuted_operands():
    check_matmul(*tiled(gemm_intrin(2, 4, 3, offset_factor=1)))


def test_a_transposed_operand_binds_through_its_strides():
    A, B, k = te.placeholder((7, 5)), te.placeholder((2, 6, 7)), te.reduce_axis((0, 7))
    C = te.compute((5, 6), lambda i, j: te.sum(A[k, i] * B[1, 5 - j, k], axis=k))
    s = te.create_schedule(C.op)
    s[C].tensorize(C.op.axis[0], gemm_intrin(*map(te.var, "mnk"), parts=1))
    a, b = whole_numbers(7, 5), whole_numbers(2, 6, 7)
    np.testing.assert_array_equal(run(s, [A, B, C], a, b), a.T @ b[1, ::-1].T)


def test_a_body_may_be_an_llvm_intrinsic():
    def update(a, b, c):
        operands = a[0].astype("float32x4"), b.vload([0, 0], "float32x4"), c.vload(0, "float32x4")
        count = tir.const(3, "uint32")
        return c.vstore(0, te.call_llvm_pure_intrin("float32x4", "llvm.fmuladd", count, *operands))

    check_matmul(*tiled(row_intrin(update), tile=(1, 4, 1)))


@pytest.mark.parametrize("parameters", ["ptr, i64, float", "ptr, i32, double", "ptr, i32"])
def test_a_call_must_fit_the_imported_definition(parameters):
    def code(ins, outs):
        return te.call_extern("", "fill", outs[0].data, outs[0].shape[0], 1.0)

    Y = te.extern((4,), [], code, dtype="float32")
    Z = te.compute((4,), lambda i: Y[i])
    s = te.create_schedule(Z.op)
    s[Z].pragma(Z.op.axis[0], "import_llvm", f"define void @fill({parameters}) {{\nret void\n}}")
    with pytest.raises(ScheduleError, match=rf"takes \({parameters}\), .* \(ptr, i32, float\)"):
        treadle.build(s, [Z])


def test_a_body_may_call_imported_llvm_ir(tmp_path):
    s, A, B, C = tiled(calling("axpy"), tile=(1, 4, 1))
    (path := tmp_path / "axpy.ll").write_text(AXPY, "utf-8-sig", newline="\r\n")
    s[C].pragma(s[C].leaf_iter_vars[0], "import_llvm", path)
    treadle.build(s, [A, B, C], target="llvm", name="gemm").save(tmp_path / "gemm.trd")
    a, b, c = whole_numbers(9, 11), whole_numbers(11, 13), np.empty((9, 13), np.float32)
    treadle.load(tmp_path / "gemm.trd")(a, b, c)
    np.testing.assert_array_equal(c, a @ b)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("axpi", AXPY, "call axpi .*\n.*undefined"),
        ("axpy", "define nonsense", "import LLVM IR .*\n.*LLVM says"),
        ("axpy", AXPY + "@count = global i32 1", "no global variables"),
        ("llvm.ctpop", AXPY, "call llvm.ctpop"),
    ],
)
def test_a_call_that_cannot_be_linked_is_refused(name, text, message):
    s, A, B, C = tiled(calling(name), tile=(1, 4, 1))
    s[C].pragma(s[C].leaf_iter_vars[0], "import_llvm", text)
    with pytest.raises(ScheduleError, match=message) as caught:
        treadle.build(s, [A, B, C])
    assert "(test_tensorize.py:" in str(caught.value)


@pytest.mark.parametrize(
    ("intrin", "message"),
    [
        (gemm_intrin(2, 4, 3, strided=False), r"strides \[13, 1\], but .* is compact: \[4, 1\]"),
        (gemm_intrin(2, 8, 3), r"extents \[2, 4\] .* extents \[2, 8\]"),
        (gemm_intrin(2, 4, 3, dtype="float64"), "dtypes .*float32.*float64"),
        (gemm_intrin(2, 4, 3, scope="local"), "in scope 'global'"),
        (gemm_intrin(2, 4, 3, offset_factor=4), "alignment .* a multiple of 4"),
        (gemm_intrin(2, 4, 3, data_alignment=32), "alignment .* a multiple of 8"),
        (gemm_intrin(2, 4, 3, parts=1), "k.outer is outside the tile.* no reset and update"),
    ],
)
def test_an_intrinsic_that_does_not_fit_is_refused(intrin, message):
    s, *tensors = tiled(intrin)
    with pytest.raises(ScheduleError, match=rf"with gemm \(test_tensorize.py:\d+\)\n.*{message}"):
        treadle.lower(s, tensors)


@pytest.mark.parametrize(
    "body",
    [
        lambda A, i, j, k: te.sum(A[i, k] + A[k, j], axis=k),
        lambda A, i, j, k: te.max(A[i, k] * A[k, j], axis=k),
        lambda A, i, j, k: te.sum(A[i, k] * A[i, j], axis=k),
        lambda A, i, j, k: te.sum(A[i, k // 2] * A[k, j], axis=k),
        lambda A, i, j, k: te.sum(A[i, k] * A[k, j], axis=k, init=1.0),
        lambda A, i, j, k: te.sum(A[i, k] * A[k, j], axis=k, where=A[i, k] > 0),
    ],
)
def test_another_body_is_refused(body):
    A, k = te.placeholder((4, 4), name="A"), te.reduce_axis((0, 4), "k")
    C = te.compute((4, 4), lambda i, j: body(A, i, j, k))
    s = te.create_schedule(C.op)
    s[C].tensorize(C.op.axis[0], gemm_intrin(4, 4, 4))
    with pytest.raises(ScheduleError, match=r"The tile's body is .* but the intrinsic's is"):
        treadle.lower(s, [A, C])


def test_a_reorder_that_breaks_the_tile_is_refused():
    s, A, B, C = tiled(gemm_intrin(2, 4, 3))
    loops = s[C].leaf_iter_vars
    s[C].reorder(loops[-1], loops[0])
    with pytest.raises(ScheduleError, match="The tile has extents"):
        treadle.lower(s, [A, B, C])


def test_binding_the_outer_tensor_names_the_one_that_was_meant():
    A, a, b = (te.placeholder((4,), name=name) for name in "Aab")
    c = te.compute((4,), lambda i: b[i] + a[i])
    with pytest.raises(ScheduleError, match=r"the tensor A .*\n  Did you mean `a`"):
        te.decl_tensor_intrin(c.op, lambda ins, outs: 0, binds={A: te.decl_buffer((4,))})


@pytest.mark.parametrize("target", LEVELS)
def test_the_compilers_micro_kernel(target):
    need_native(parse_target(target))
    s, A, B, C = matmul(30, 100, 23)
    panel = s.cache_read(B, "local", [C])
    outer, inner = zip(*map(s[C].split, s[C].leaf_iter_vars, (13, 48, 10)), strict=True)
    s[C].reorder(*outer, *inner)
    s[panel].compute_at(s[C], outer[-1])
    s[C].tensorize(inner[0], te.matmul_intrin(13, 48, target))
    a, b, c = whole_numbers(30, 23), whole_numbers(23, 100), np.empty((30, 100), np.float32)
    quick_build(s, [A, B, C], target)(a, b, c)
    np.testing.assert_array_equal(c, a @ b)


@pytest.mark.parametrize(
    ("intrin", "text"),
    [(calling("axpy"), AXPY), (te.matmul_intrin(7, 16), None)],
    ids=["llvm", "own"],
)
def test_check_intrin_accepts_what_is_right(intrin, text):
    assert te.check_intrin(intrin, import_llvm=text) is None


def test_check_intrin_finds_an_update_that_overwrites():
    intrin = row_intrin(lambda a, b, c: c.vstore(0, a[0] * b.vload([0, 0], "float32x4")))
    with pytest.raises(ScheduleError, match=r"its reset and update gave c\[0\]"):
        te.check_intrin(intrin)


@pytest.mark.parametrize(
    ("row", "width", "message"),
    [
        (3, lambda i: 3, "its body gave"),
        (None, lambda i: 4 - i, "wrote to memory of"),
        (None, lambda i: 4, "memory that is not its own"),
    ],
)
def test_check_intrin_finds_ignored_strides_and_stray_writes(row, width, message):
    c = te.compute((2, 3), lambda i, j: 5, name="c")

    def code(ins, outs):
        ib = tir.ir_builder.create()
        out, stride = ib.buffer_ptr(outs[0]), row or outs[0].strides[0]
        with ib.for_range(0, 2) as i, ib.for_range(0, width(i)) as j:
            out[i * stride + j] = 5
        return ib.get()

    binds = {c: te.decl_buffer(c.shape, c.dtype, strides=[te.var("ld"), 1])}
    with pytest.raises(ScheduleError, match=message):
        te.check_intrin(te.decl_tensor_intrin(c.op, code, binds=binds))
