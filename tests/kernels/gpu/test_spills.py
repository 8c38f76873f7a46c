"""By ptxas, the dense kernels that real sizes get keep everything in registers."""

from functools import partial

import pytest

from tests.support import needs
from tests.support.graphs import artifact_of
from treadle.graph import ops
from treadle.graph.formulas import activations
from treadle.ir.dtypes import DType
from treadle.reports.resources import find_ptxas, resources_of
from treadle.selftest.cases import conv_layer
from treadle.selftest.tensors import model_of

pytestmark = pytest.mark.simulator


def operand(t, *shape):
    """Nothing runs, so an input needs no contents."""
    return t.given(t.random.random(1).astype(t.dtype.numpy), shape)


def product(t):
    return ops.matmul(operand(t, 4096, 4096), operand(t, 4096, 4096))


def feed_forward(t):
    x = ops.normalize(operand(t, 4096, 768), 1, 1e-5, centered=True)
    return activations.gelu(ops.add(ops.matmul(x, t.weights(768, 3072)), t.weights(3072)))


def convolution(t):
    return conv_layer(t, ops.transpose(operand(t, 32, 28, 28, 128), (0, 3, 1, 2)), 128, 3)


def attention(t, size):
    q, k, v = (operand(t, 8, 12, 1024, size) for _ in range(3))
    return ops.attention(q, ops.swap_axes(k, 2, 3), v, 0.125, operand(t, 8, 1, 1, 1024), None)


@pytest.mark.parametrize(
    ("chip", "dtype", "recipe"),
    [
        *[("sm_90", DType.f16, recipe) for recipe in (product, feed_forward, convolution)],
        ("sm_90", DType.f16, partial(attention, size=128)),
        ("sm_80", DType.f32, product),
        ("sm_80", DType.bf16, feed_forward),
        ("sm_120", DType.f16, partial(attention, size=64)),
    ],
)
def test_nothing_spills(chip, dtype, recipe):
    find_ptxas() or needs.missing("needs ptxas (pip install nvidia-cuda-nvcc)")
    artifact = artifact_of(model_of(recipe, dtype)[0], chip, back_end=True)
    assert artifact.kernels
    for kernel in artifact.kernels:
        resources = resources_of(kernel, artifact.manifest.target)
        assert resources.spills == resources.private_bytes == 0, kernel.name
