"""Kernels that copy their tiles asynchronously, in the simulator with every check."""

from functools import partial

import numpy as np
import pytest

from tests.kernels.test_attention import attend
from tests.kernels.test_conv import window_of
from tests.support.graphs import artifact_of, assert_close, check, model_of, normal, runners
from treadle.graph import ops
from treadle.graph.evaluator import evaluate
from treadle.graph.folding import constant
from treadle.ir.dtypes import DType
from treadle.kernels.choices import Tuning
from treadle.targets import direct_loads, ptx

F16, BF16 = DType.f16, DType.bf16
TOLERANCE = {F16: 2e-3, BF16: 1.6e-2}
CHIPS = "sm_90", "gfx950"


def halves(*shape, dtype=F16, seed=0):
    return normal(*shape, seed=seed, dtype=dtype.numpy)


def weights(*shape, dtype=F16):
    return constant((normal(*shape, seed=1) / 8).astype(dtype.numpy))


def dense(x, residual, dtype=F16):
    columns = residual.shape[-1]
    y = ops.matmul(x, weights(x.shape[-1], columns, dtype=dtype))
    return ops.add(ops.maximum(ops.add(y, weights(columns, dtype=dtype)), 0), residual)


def conv(x, filters, taps, groups=1, **window):
    kernel = weights(filters, x.shape[1] // groups, *taps)
    return ops.conv(x, kernel, *window_of(x, taps, **window), groups)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(("sizes", "dtype"), [((70, 712, 72), F16), ((33, 75, 37), BF16)])
def test_packed_weights_with_an_epilogue(chip, sizes, dtype):
    rows, depth, columns = sizes
    inputs = halves(rows, depth, dtype=dtype), halves(rows, columns, dtype=dtype)
    layer = partial(dense, dtype=dtype)
    assert check(layer, *inputs, target=chip, tolerance=TOLERANCE[dtype]) == ["matmul"]


@pytest.mark.parametrize(
    ("chip", "pipeline"),
    [("sm_90", "128x64x4"), ("sm_90", "64x128x2"), ("sm_80", "128x128x3")],
)
@pytest.mark.parametrize("is_packed", [True, False])
def test_each_kind_of_pipeline(chip, pipeline, is_packed):
    """Unpacked, both operands run along their lines."""

    def product(a, b):
        return ops.matmul(ops.swap_axes(a, 0, 1), weights(400, 264) if is_packed else b)

    inputs = halves(400, 136), halves(400, 264)
    model, description = model_of(product, *inputs), "MatMul f16[136,400] f16[400,264]"
    tuning = Tuning({description: {"pipeline": pipeline}})
    (run,) = runners(artifact_of(model, chip, tuning=tuning))
    assert pipeline in tuning.choices[description].offered["pipeline"]
    arrays = dict(zip(("x0", "x1"), inputs, strict=True))
    assert_close(run(arrays)["y0"], evaluate(model, arrays)["y0"], TOLERANCE[F16])


@pytest.mark.parametrize(
    ("pipeline", "dtype"), [("128x128x2", F16), ("64x32x2", BF16), ("128x32x2", F16)]
)
def test_direct_loads(pipeline, dtype):
    """Both operands are tensors, with edges in every direction."""
    inputs = halves(136, 200, dtype=dtype), halves(150, 200, dtype=dtype, seed=1)
    model = model_of(lambda a, b: ops.matmul(a, ops.swap_axes(b, 0, 1)), *inputs)
    description = f"MatMul {dtype}[136,200] {dtype}[200,150]"
    tuning = Tuning({description: {"pipeline": pipeline}})
    artifact = artifact_of(model, "gfx950", tuning=tuning)
    assert pipeline in tuning.choices[description].offered["pipeline"]
    (run,), arrays = runners(artifact), dict(zip(("x0", "x1"), inputs, strict=True))
    assert_close(run(arrays)["y0"], evaluate(model, arrays)["y0"], TOLERANCE[dtype])


def test_a_prologue_a_batch_and_a_transposed_result():
    def product(a, b):
        return ops.swap_axes(ops.matmul(ops.maximum(a, 0.5), ops.swap_axes(b, 1, 2)), 1, 2)

    check(product, halves(2, 40, 136), halves(2, 24, 136), target="sm_80", tolerance=TOLERANCE[F16])


def test_rows_of_any_number_from_f32():
    def product(x):
        return ops.matmul(ops.cast(x, F16), weights(96, 40))

    sizes = [{"b": 1, "m": 1}, {"b": 3, "m": 50}, {"b": 0, "m": 4}]
    check(product, ("b", "m", 96), sizes=sizes, target="sm_90", tolerance=TOLERANCE[F16])


@pytest.mark.parametrize("chip", CHIPS)
def test_convolutions_and_a_pool(chip):
    def network(x):
        y = ops.maximum(conv(x, 24, (7, 7), stride=2, pads=(3, 3)), 0)
        y = ops.pool(y, "max", *window_of(y, (3, 3), pads=(1, 1)))
        y = conv(conv(y, 24, (3, 3), groups=24, pads=(1, 1)), 40, (3, 3), groups=2, pads=(1, 0))
        return conv(conv(y, 64, (3, 3), dilation=2, pads=(2, 2)), 10, (1, 1))

    names = check(network, halves(2, 3, 19, 16), target=chip, tolerance=2 * TOLERANCE[F16])
    assert names == ["conv7x7", "pool", "depthwise", "conv3x3", "conv3x3", "conv1x1"]


@pytest.mark.parametrize("chip", ["sm_90", "gfx1100"])
def test_deep_products_with_few_tiles_are_divided(chip):
    def network(x):
        y = conv(conv(x, 256, (1, 1)), 16, (3, 3), pads=(1, 1))
        return dense(ops.reshape(ops.broadcast_to(y, (128, 16, 4, 4)), (16, 2048)), weights(16, 24))

    names = check(network, halves(1, 8, 4, 4), target=chip, tolerance=2 * TOLERANCE[F16])
    assert names == ["conv1x1", "conv3x3", "generic_reduce", "matmul", "generic_reduce"]


@pytest.mark.parametrize(
    ("queries", "keys", "depth", "features", "dtype"),
    [(70, 200, 64, 64, F16), (7, 33, 20, 27, BF16), (1, 65, 128, 80, F16)],
)
def test_attention(queries, keys, depth, features, dtype):
    shapes = (queries, depth), (keys, depth), (keys, features)
    inputs = [halves(1, n, 2, size, dtype=dtype, seed=at) for at, (n, size) in enumerate(shapes)]
    assert check(attend, *inputs, target="sm_80", tolerance=TOLERANCE[dtype]) == ["attention"]


def test_attention_over_symbolic_tokens_with_a_bias():
    def block(*inputs):
        return attend(*(ops.cast(x, F16) for x in inputs), bias=True)

    sizes = [dict(zip("bmn", shape, strict=True)) for shape in [(1, 1, 1), (2, 9, 70), (1, 3, 0)]]
    q, k, bias = ("b", "m", 3, 32), ("b", "n", 3, 32), ("b", 1, 1, "n")
    check(block, q, k, k, bias, sizes=sizes, target="sm_90", tolerance=TOLERANCE[F16])


@pytest.mark.parametrize(
    ("options", "math"),
    [
        ({"fill": -np.inf}, "default"),
        ({"fill": -np.inf, "zero_nan": True}, "strict"),
        ({"fill": -np.inf, "zero_masked": True}, "default"),
        ({"fill": -6e4}, "default"),
    ],
)
def test_masked_blocks_and_a_wholly_masked_row(options, math):
    keep, x = np.triu(np.ones((1, 1, 140, 140), bool), 1), halves(1, 140, 1, 16)
    masked = partial(attend, **options)
    check(masked, x, x, x, keep, target="sm_80", math=math, tolerance=TOLERANCE[F16])


@pytest.mark.simulator
@pytest.mark.parametrize("chip", ["sm_80", "gfx906"])
def test_blocks_that_are_masked_are_skipped(chip):
    x = halves(1, 256, 1, 16)

    def flops(keep):
        model = model_of(partial(attend, fill=-np.inf), x, x, x, keep)
        (run,) = runners(artifact_of(model, chip))
        run({"x0": x, "x1": x, "x2": x, "x3": keep})
        return run.__self__.device.counts[-1].flops

    everything = np.ones((1, 1, 256, 256), bool)
    assert flops(np.tril(everything)) < 0.7 * flops(everything)


@pytest.mark.simulator
@pytest.mark.parametrize("chip", ["sm_80", "gfx950"])
def test_the_simulator_shows_a_copy_that_is_not_awaited(monkeypatch, chip):
    name_of = ptx.name_of
    monkeypatch.setattr(ptx, "name_of", lambda key, *n: name_of(key, *[each + 1 for each in n]))
    monkeypatch.setattr(direct_loads, "ALL_LOADS", direct_loads.ALL_LOADS + 1)
    inputs = {"x0": halves(16, 64), "x1": halves(16, 16)}
    (run,) = runners(artifact_of(model_of(dense, *inputs.values()), chip))
    assert np.isnan(run(inputs)["y0"]).all()
