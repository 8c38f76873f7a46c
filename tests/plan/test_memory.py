import pytest

from tests.support.graphs import check, model_of, weights
from treadle.graph import ops
from treadle.plan.program import plan
from treadle.targets import parse_target


def planned(function, *inputs):
    return plan(model_of(function, *inputs), parse_target("cpu"), "default")


def residual_network(x, layers=6):
    def dense(x, seed):
        return ops.elementwise("tanh", ops.matmul(x, weights(32, 32, seed=seed)))

    x = ops.softmax(x)
    for layer in range(layers):
        x = ops.add(x, dense(ops.mul(dense(x, 2 * layer), 0.1), 2 * layer + 1))
    return ops.softmax(x)


@pytest.mark.parametrize("rows", [40, "n"])
def test_a_residual_stream_is_updated_in_place(rows):
    assert len(planned(residual_network, (rows, 32)).arena.slots) == 2
    check(residual_network, (rows, 32), sizes=[{"n": 1}, {"n": 300}], tolerance=1e-3)


def test_equal_layers_share_their_code():
    program = planned(residual_network, (40, 32))
    assert (len(program.sites), len({site.kernel for site in program.sites})) == (14, 3)


def test_an_operand_of_the_product_is_not_overwritten():
    def graph(x):
        x = ops.softmax(x)
        return ops.softmax(ops.add(ops.matmul(x, weights(200, 200)), x))

    check(graph, (50, 200))


def test_a_constant_is_stored_only_in_the_layout_that_is_used():
    program = planned(lambda x: ops.matmul(x, weights(100, 64)), (8, 100))
    assert program.weight_bytes == 100 * 64 * 4
