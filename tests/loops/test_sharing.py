import numpy as np
import pytest

from tests.kernels.test_conv import conv
from tests.support.graphs import check, model_of, weights
from tests.support.native import Native
from treadle.graph import ops
from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Symbol
from treadle.ir.pass_runner import Passes
from treadle.loops.sharing import find_shared
from treadle.plan.program import plan
from treadle.targets import parse_target


def kernel(name, body):
    output, b = ir.Var(ir.pointer_to(DType.i64), "output"), Builder()
    body(b, output)
    parameters = Symbol("task"), Symbol("thread"), output
    return ir.Function(name, parameters, b.finish(), is_kernel=True)


def quotients(start, count, divisor):
    def body(b, output):
        with b.loop("n", count) as n:
            b.store(output, n, b.symbol(n + start, "x", 0, start + count - 1) // divisor)

    return kernel(f"by_{divisor}", body)


def test_numbers_become_arguments_and_quotients_stay_exact():
    top = 1 << 20
    cases = (3, 40, 7), (5, top - 5, 14), (9, top - 9, top - 1), (1, top - 1, 3)
    shared = find_shared([quotients(*each) for each in cases], ())
    (function,) = {each.function for each in shared.values()}
    native = Native([function])
    for (start, count, divisor), each in zip(cases, shared.values(), strict=True):
        output = np.full(count + 1, -1)
        native.launch(function.name, 1, output, *(x.value for x in each.arguments))
        assert np.array_equal(output, [*np.arange(start, start + count) // divisor, -1])


def two_vectors(distance, number=0):
    def body(b, output):
        for offset in (0, distance):
            b.store(output, offset, ir.Const(ir.Type(DType.i64, 4), number))

    return kernel(f"at_{distance}_{number}", body)


def zero(sign):
    value = ex.reinterpret(ex.as_expr(sign * 0.0, DType.f64), ir.I64)
    return kernel(f"zero_{sign}", lambda b, output: b.store(output, 0, value))


@pytest.mark.parametrize(
    "kernels",
    [
        (quotients(1 << 20, 9, 7), quotients(1 << 20, 9, 5)),
        (two_vectors(4), two_vectors(8)),
        (two_vectors(4, 1), two_vectors(4, 2)),
        (zero(1), zero(-1)),
    ],
)
def test_kernels_stay_apart_for_a_number_that_is_not_free(kernels):
    assert not find_shared(kernels, ())


def test_layers_of_other_sizes_run_one_function():
    def network(x):
        for filters, stride in ((192, 1), (256, 2), (320, 1), (384, 2), (256, 1), (320, 1)):
            y = conv(x, filters, (1, 1), stride=stride)
            x = ops.maximum(ops.add(y, weights(filters, 1, 1)), 0)
        return ops.add(conv(x, 64, (1, 1)), 1)

    shape, target = (1, 128, 26, 26), parse_target("x86-64-v3")
    shared, apart = (
        plan(model_of(network, shape), target, "default", passes=Passes(disabled))
        for disabled in ((), ("share",))
    )
    assert len(shared.functions) <= len(apart.functions) - 2 and not apart.stand_ins
    assert [site.kernel for site in shared.sites] == [site.kernel for site in apart.sites]
    check(network, shape, target="x86-64-v3")
