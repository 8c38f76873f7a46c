"""What the products' kernels cost, by the simulator's counts, and what precision does to them."""

from functools import partial

import numpy as np
import pytest
from ml_dtypes import finfo

from tests.kernels.test_attention import attend
from tests.kernels.test_conv import conv
from tests.support import graphs
from tests.support.graphs import artifact_of, model_of, normal, weights
from treadle.graph import ops
from treadle.graph.evaluator import evaluate
from treadle.ir.dtypes import DType
from treadle.runtime.device_executable import DeviceExecutable
from treadle.sim import Simulator


def simulate(function, *shapes, chip):
    """The outputs, the evaluator's, the counts of each launch, and the kernels' LLVM IR."""
    model = model_of(function, *shapes)
    artifact, arrays = artifact_of(model, chip), [normal(*x, seed=n) for n, x in enumerate(shapes)]
    simulator = Simulator(artifact.manifest.target, checks=True)
    actual = DeviceExecutable(artifact, simulator).run(arrays)["y0"]
    expected = evaluate(model, dict(zip(model.input_names, arrays, strict=True)))["y0"]
    return actual, expected, simulator.counts, [kernel.llvm_ir for kernel in artifact.kernels]


def assert_efficient(counts, flops, per_byte):
    """`flops` is the useful work, which leaves out what a tile does beyond the edges."""
    assert flops / counts.bytes_loaded >= per_byte
    assert min(counts.coalescing, counts.store_coalescing) >= 0.9
    assert counts.worst_conflict <= 2


@pytest.mark.parametrize("chip", ["gfx90a", "sm_80"])
def test_a_large_product(chip):
    """Every step along the depth costs the same, so a few stand for 1024."""
    actual, expected, (counts,), _ = simulate(ops.matmul, (1024, 64), (64, 1024), chip=chip)
    graphs.assert_close(actual, expected)
    assert_efficient(counts, 2 * 1024 * 1024 * 64, 24)


@pytest.mark.parametrize(
    ("chip", "channels", "size", "stride"), [("gfx906", 64, 56, 1), ("gfx1100", 512, 14, 2)]
)
def test_resnets_first_and_last_3x3_convolutions(chip, channels, size, stride):
    def network(x):
        y = conv(conv(x, channels, (1, 1)), channels, (3, 3), stride=stride, pads=(1, 1))
        return conv(ops.maximum(ops.add(y, weights(channels, 1, 1)), 0), 4, (1, 1))

    actual, expected, launches, _ = simulate(network, (1, 4, size, size), chip=chip)
    graphs.assert_close(actual, expected)
    (counts,) = (each for each in launches if each.kernel.startswith("conv3x3"))
    assert_efficient(counts, 2 * 9 * (size // stride * channels) ** 2, 12)
    assert counts.workgroups >= 48


def block(x, q):
    y = ops.reshape(ops.matmul(x, weights(50, 64)), (1, 40, 2, 32))
    return attend(q, ops.mul(y, 0.1), y)


@pytest.mark.parametrize(
    ("chip", "intrinsic"),
    [
        ("gfx906", None),
        ("gfx942", "mfma"),
        ("gfx1100", "wmma"),
        ("gfx1201:wavefrontsize64+", "wmma"),
        ("sm_75", "mma"),
        ("sm_80", "mma"),
    ],
)
def test_f16_precision_uses_the_matrix_cores(chip, intrinsic, monkeypatch):
    monkeypatch.setattr(graphs, "plan", partial(graphs.plan, precision="f16"))
    actual, expected, _, texts = simulate(block, (40, 50), (1, 40, 2, 32), chip=chip)
    assert 2e-5 < np.abs(actual - expected).max() / np.abs(expected).max() < 3e-3
    assert [f".{intrinsic}." in text for text in texts] == [intrinsic is not None] * 2


def test_f16_precision_sums_in_f32(monkeypatch):
    """In f16, a sum of ones stops at 2048, and nothing is above 65504."""
    monkeypatch.setattr(graphs, "plan", partial(graphs.plan, precision="f16"))
    a, b = np.ones((16, 2101), np.float32), np.full((2101, 16), 33, np.float32)
    graphs.check(ops.matmul, a, b, target="gfx1201", tolerance=0)


@pytest.mark.parametrize("dtype", [DType.f16, DType.bf16])
def test_gfx90a_keeps_subnormal_operands(dtype):
    """Its own instructions for halves take them as zero."""
    a = np.full((32, 32), finfo(dtype.numpy).smallest_normal / 2, dtype.numpy)
    graphs.check(ops.matmul, a, np.full((32, 32), 64, dtype.numpy), target="gfx90a", tolerance=0)


@pytest.mark.parametrize("asked", [{}, {"math": "fast"}, {"precision": "f16"}], ids=str)
def test_gfx90a_multiplies_halves_as_such_only_when_asked_to(asked):
    a, x = np.ones((32, 32), np.float16), np.ones((1, 32, 1, 32), np.float16)
    for model in (model_of(ops.matmul, a, a), model_of(attend, x, x, x)):
        [kernel] = artifact_of(model, "gfx90a", **asked).kernels
        assert f"mfma.f32.16x16x{'16f16' if asked else '4f32'}" in kernel.llvm_ir


def test_f32_is_never_rounded_for_the_matrix_cores():
    *_, texts = simulate(ops.matmul, (64, 64), (64, 64), chip="sm_90")
    assert "mma" not in texts[0]
