import numpy as np
import pytest

from tests.support.graphs import artifact_of, check, model_of, normal, weights
from tests.support.native import Native
from tests.support.processors import LEVELS
from treadle.codegen.lower import lower_to_llvm
from treadle.graph import ops
from treadle.ir.dtypes import DType
from treadle.kernels.cpu.tile import Tile, tile_function
from treadle.kernels.cpu.tiling import choose_tile
from treadle.plan.program import plan
from treadle.targets import parse_target


@pytest.mark.parametrize("accumulate", [0, 1])
@pytest.mark.parametrize("is_stranded", [False, True])
def test_the_tile_computes_what_it_says(accumulate, is_stranded):
    loop = {"unrolled": 3, "is_exact": False, "is_stranded": is_stranded}
    function = tile_function(Tile(5, 2, 4, 12, near_prefetch=16, streams=(2,), **loop))
    a, panel = normal(200), normal(3, 7, 12)
    rows, segments = np.array([40, 0, 7, 7, 90]), np.array([0, 50, 21])
    left = a[rows[:, None, None] + segments[:, None] + np.arange(7)]
    expected = normal(5, 10)
    expected[:, :8] = accumulate * expected[:, :8] + np.tensordot(left, panel[..., :8])
    c = normal(5, 10)
    arguments = a, rows, segments, 3, 7, panel, c, 10, accumulate, panel, 1
    Native([function]).call(function.name, *arguments)
    np.testing.assert_allclose(c, expected, atol=1e-5)


@pytest.mark.parametrize("name", ["x86-64-v2", "x86-64-v3", "x86-64-v4", "aarch64"])
def test_a_tile_fills_most_registers_and_no_more(name):
    target = parse_target(name)
    tile = choose_tile(target, 768)
    sums = tile.rows * tile.vectors
    assert target.vector_registers * 3 // 4 <= sums < target.vector_registers - tile.vectors


@pytest.mark.parametrize("target", LEVELS)
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(1, 1, 2), (1, 512, 1000), (49, 33, 80), (300, 17, 5), (13, 2311, 200), (700, 1100, 130)],
)
def test_by_weights(rows, depth, columns, target):
    def layer(x, residual):
        product = ops.add(ops.matmul(x, weights(depth, columns)), weights(columns))
        return ops.maximum(ops.add(product, residual), 0)

    assert check(layer, (rows, depth), (rows, columns), target=target) == ["matmul"]


@pytest.mark.parametrize("target", LEVELS)
@pytest.mark.parametrize(("rows", "depth"), [(48, 16), (53, 7), (1001, 64)])
def test_shallow_sums_need_no_tile_function(rows, depth, target):
    def layer(x, residual):
        product = ops.add(ops.matmul(x, weights(depth, 192)), residual)
        return product, ops.maximum(product, 0)

    shapes = (rows, depth), (rows, 192)
    assert check(layer, *shapes, target=target) == ["matmul"]
    code = artifact_of(model_of(layer, *shapes), target).manifest.code
    # Of many tiles, the few that are a row shorter are called.
    assert sum("tile" in name for name in code) <= (rows > 1000)


@pytest.mark.parametrize("head", [8, 24, 32, 40])
def test_splitting_into_heads_stores_whole_vectors(head):
    def heads(x):
        split = ops.reshape(ops.matmul(x, weights(80, 480)), (50, 480 // head, head))
        return ops.swap_axes(split, 0, 1)

    check(heads, (50, 80))
    target = parse_target("x86-64-v3")
    functions = plan(model_of(heads, (50, 80)), target, "default").functions
    assert not any("scatter" in lower_to_llvm(each, target, "default") for each in functions)


def test_symbolic_rows():
    sizes = [{"b": b, "n": n} for b, n in [(1, 1), (2, 7), (0, 3), (3, 0), (1, 13), (5, 101)]]
    check(lambda x: ops.matmul(x, weights(1000, 70)), ("b", "n", 1000), sizes=sizes)


@pytest.mark.parametrize("target", LEVELS)
@pytest.mark.parametrize("transposed", [False, True])
def test_every_size_symbolic(transposed, target):
    shapes = [(2, 3, 4, 5), (1, 20, 1700, 70), (3, 9, 0, 2), (1, 1, 1, 130), (2, 4, 4, 0)]
    sizes = [dict(zip("bmkn", shape, strict=True)) for shape in shapes]

    def product(a, b):
        return ops.matmul(a, ops.swap_axes(b, 1, 2) if transposed else b)

    right = ("b", "n", "k") if transposed else ("b", "k", "n")
    assert check(product, ("b", "m", "k"), right, sizes=sizes, target=target) == ["matmul"]


@pytest.mark.parametrize("target", LEVELS)
def test_f64_has_the_tile_too(target):
    def products(x, y):
        x, y = (ops.div(ops.cast(each, DType.f64), 3) for each in (x, y))
        constant = ops.constant(normal(1300, 37, dtype=np.float64))
        wide = ops.matmul(ops.swap_axes(x, 0, 1), x)
        return (
            ops.exp(ops.div(ops.matmul(x, constant), 50)),
            ops.matmul(x, ops.swap_axes(y, 0, 1)),
            wide,
        )

    sizes = [{"m": m, "n": n} for m, n in [(1, 1), (45, 70), (7, 9)]]
    kernels = check(products, ("m", 1300), ("n", 1300), sizes=sizes, target=target, tolerance=1e-14)
    assert kernels.count("matmul") == 3


def test_a_few_rows_by_a_transpose_read_it_in_place():
    def scores(queries, heads, keys, head_keys):
        plain = ops.matmul(queries, ops.swap_axes(keys, 0, 1))
        return ops.maximum(plain, 0), ops.matmul(heads, ops.swap_axes(head_keys, 1, 2))

    shapes = (2, 4, 50), (3, 5, 20), ("n", 50), (3, "n", 20)
    check(scores, *shapes, sizes=[{"n": n} for n in (0, 1, 301)])
    functions = plan(model_of(scores, *shapes), parse_target("x86-64-v3"), "default").functions
    tiles = [each.name for each in functions if each.name.startswith("tile")]
    assert tiles
    assert all("x8of8" in name for name in tiles)


def test_prologue_on_a_transposed_operand():
    def product(x):
        return ops.matmul(ops.exp(ops.swap_axes(x, 0, 1)), weights(37, 20))

    assert check(product, (37, 50)) == ["matmul"]


def test_batches_of_weights_and_broadcast_batches():
    check(lambda x: ops.matmul(x, weights(3, 8, 21)), (3, 5, 8))
    check(ops.matmul, (2, 1, 5, 8), (3, 8, 21))


def test_a_tensor_by_itself():
    check(lambda x: ops.add(ops.matmul(x, x), x), (40, 40))


@pytest.mark.parametrize("dtype", [np.float64, np.int32, np.int64, np.float16])
def test_other_dtypes(dtype):
    a, b = (normal(3, 9, 20) * 4).astype(dtype), (normal(20, 19) * 4).astype(dtype)
    check(ops.matmul, a, b, tolerance=1e-3 if dtype == np.float16 else 1e-12)


def test_nan_and_infinity_stay_in_their_rows():
    x = normal(9, 30)
    x[2, 3], x[5, 0] = np.nan, np.inf
    check(lambda x: ops.maximum(ops.matmul(x, weights(30, 21)), 0), x)


def test_products_by_a_vector_are_reductions():
    def products(rows, vector, batch):
        column, row = ops.unsqueeze(vector, [1]), ops.unsqueeze(vector, [0])
        turned = ops.swap_axes(batch, 1, 2)
        pairs = (rows, column), (rows, weights(70, 1)), (row, ops.swap_axes(rows, 0, 1))
        return tuple(
            ops.matmul(*pair) for pair in (*pairs, (batch, turned), (turned, weights(1, 1)))
        )

    kernels = check(products, ("n", 70), (70,), ("n", 1, 70), sizes=[{"n": n} for n in (0, 1, 33)])
    assert "matmul" not in kernels
