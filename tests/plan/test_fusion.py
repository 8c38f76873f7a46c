"""Each test runs the compiled graph too, so a fusion that is wrong cannot pass."""

from tests.support.graphs import artifact_of, check, model_of, weights
from treadle.graph import ops
from treadle.ir.dtypes import DType

SQUARE = (32, 32)


def dense(x, seed=1):
    return ops.matmul(x, weights(x.shape[-1], 32, seed=seed))


def test_an_epilogue_has_several_outputs():
    def graph(x):
        y = ops.add(dense(x), x)
        return y, ops.maximum(y, 0)

    assert check(graph, SQUARE) == ["matmul"]


def test_a_sum_of_two_products_joins_the_later():
    assert check(lambda x: ops.add(dense(x), dense(x, seed=2)), SQUARE) == ["matmul"] * 2


def test_halves_that_a_later_kernel_widens_are_stored_as_halves():
    def graph(x):
        first = ops.cast(dense(x), DType.f16)
        return ops.add(ops.cast(first, DType.f32), dense(x, seed=2))

    assert check(graph, SQUARE, tolerance=1e-3) == ["matmul"] * 2
    assert artifact_of(model_of(graph, SQUARE)).manifest.sites[0].result.startswith("f16")


def test_a_node_that_needs_two_elements_of_a_result_is_not_its_epilogue():
    def graph(x):
        y = dense(x)
        return ops.add(y, ops.swap_axes(y, 0, 1))

    assert check(graph, SQUARE) == ["matmul", "generic_elementwise"]


def test_a_value_that_two_kernels_read_is_computed_once():
    def graph(x):
        y = ops.exp(x)
        return dense(y), dense(y, seed=2)

    assert check(graph, SQUARE) == ["generic_elementwise", "matmul", "matmul"]


def test_views_between_kernels_cost_no_kernel():
    def graph(x):
        heads = ops.transpose(ops.reshape(dense(x), (32, 2, 16)), (1, 0, 2))
        return dense(ops.slice_axis(heads, 1, 3, 9, 2))

    assert check(graph, SQUARE) == ["matmul"] * 2


def test_code_does_not_grow_exponentially():
    def graph(x):
        for _ in range(24):
            x = ops.mul(ops.add(x, ops.flip(ops.swap_axes(x, 0, 1), 0)), 0.6)
        return x

    assert 1 < len(check(graph, SQUARE)) < 24


def test_outputs_that_no_kernel_makes():
    def graph(x):
        y = ops.exp(x)
        return x, y, y, weights(3), ops.scalar(2)

    assert check(graph, SQUARE) == ["generic_elementwise"]
