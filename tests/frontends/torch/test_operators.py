"""ATen operators, compiled through `treadle.compile`, against eager PyTorch.

Each group is one model with many outputs, since a trace and a compile have a fixed cost.
"""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import treadle
from tests.support.floats import assert_identical, division_operands


class Cases(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y):
        return self.function(x, y)


def pointwise(x, y):
    whole, positive = (x * 4).to(torch.int32), x.abs() + 0.5
    return {
        "promotion": (whole + 0.5) * y.double() - torch.add(whole, whole > 0, alpha=3) + (2 - x),
        "division": whole / 3 + whole // 3 + whole % 3 + torch.div(whole, 3, rounding_mode="trunc"),
        "real division": x // positive + x % 0.7 + torch.fmod(x, 0.7),
        "comparison": ((whole < 0.5) & (x >= y)) | ~(whole != 2) ^ torch.logical_and(x, whole),
        "powers": positive**y + 2**x + x**2 + positive.rsqrt() + positive.log2() + 1 / positive,
        "rounding": x.round() + x.floor() + x.ceil() + x.trunc() + x.sign() + whole.floor(),
        "angles": x.sin() + x.cos() + x.atan() + x.tanh() + x.erf() + x.sinh(),
        "activations": F.gelu(x) + F.gelu(x, approximate="tanh") + F.silu(x) + F.elu(x, 0.3),
        "more": F.hardswish(x) + F.relu6(x * 9) + F.leaky_relu(x) + F.softplus(x) + F.selu(x),
        "choice": x.masked_fill(y > 0, -1).clamp(min=y) + torch.where(x.log().isnan(), 1, x),
        "half": ((x.half() + 1) * y.bfloat16().float()).float(),
    }


def shapes(x, y):
    changed = x.clone()
    changed[:, 1::2] = 7
    changed[..., -1] += 1
    changed[changed > 1] = 3
    rows, columns = torch.tensor([2, -1, 0]), torch.tensor([[1], [3]])
    put = x.clone()
    put[:, rows] = y
    return {
        "views": x.permute(2, 0, 1).reshape(5, -1)[1:-1, ::3].t().unsqueeze(0).expand(2, -1, -1),
        "pieces": torch.stack([*x.unbind(0), torch.cat(x[0].split(3)[::-1])]).flip(1).roll(2, 2),
        "borders": F.pad(x, (1, -1, 0, 2), value=3)[:, :4]
        + F.pad(x, (0, 0, 1, 0), "reflect")[:, 1:],
        "repeat": y.repeat(2, 3) + torch.arange(1, 31, 2) + torch.ones(2, 15).triu(3),
        "assigned": changed + put,
        "neighbours": x[:, rows, columns],
        "apart": x[torch.tensor([1, 0, 1]), :, rows],
        "gathered": x.gather(2, x.argsort(2)) + x.index_select(1, torch.tensor([3, 3, 0, 1])),
        "scattered": x.scatter(1, x.argmax(1, True), 0.0).scatter_add(2, x.argmin(2, True), x),
    }


def reductions(x, y):
    values, places = x.max(1)
    return {
        "sums": x.sum() + x.mean((0, -1)).sum() + x.prod(0).amax() + (x > 0).sum() + x.min(),
        "spread": x.var(1, keepdim=True) + x.std(correction=0) + x.norm(dim=2, keepdim=True),
        "logic": (x > 1).any(1) & (x > -1).all(1),
        "extremes": values + places + x.argmax() + x.topk(2, 1).values[:, 1],
        "running": x.cumsum(1) + x.softmax(1) + x.log_softmax(0) + x.logsumexp(2, True),
        "products": x @ y + torch.einsum("bij,bkj->bik", x, x).sum(2),
    }


def layers(x, y):
    image, kernel = x[None], x[:, :, :4].reshape(2, 1, 4, 4)[:, :, :3, :3]
    blind = torch.arange(4)[:, None] > torch.arange(4)  # the first query sees no key
    return {
        "conv": F.conv2d(image, kernel, y[:2], 2, 1, groups=2),
        "transposed": F.conv_transpose2d(image, kernel, None, 2, 1, 1),
        "line": F.conv1d(x, x[:, :, :2], dilation=2),
        "peaks": sum(F.max_pool2d(image, 3, 2, 1, ceil_mode=True, return_indices=True)),
        "means": F.avg_pool2d(x, 2, padding=1) + F.adaptive_avg_pool2d(image, 3),
        "regions": F.adaptive_max_pool2d(image, (2, 1)),
        "norms": F.group_norm(x, 2, y[:4]) + F.instance_norm(x) + F.rms_norm(x, [5], y),
        "layer": F.layer_norm(x, [4, 5]) + F.batch_norm(x, y[:4], y[1:].exp()),
        "resized": F.interpolate(image, (8, 10)) + F.interpolate(image, None, 2, "bilinear"),
        "masked": F.scaled_dot_product_attention(image, image, image, blind),
        "causal": F.scaled_dot_product_attention(
            image, image[:, :1], image[:, 1:], is_causal=True, scale=0.3, enable_gqa=True
        ),
    }


@pytest.mark.parametrize("function", [pointwise, shapes, reductions, layers])
def test_operators_match_eager(function):
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(2, 4, 5, generator=generator), torch.randn(5, generator=generator)
    actual = treadle.compile(Cases(function), example_inputs=(x, y)).run({"x": x, "y": y})
    expected = function(x, y)
    assert list(actual) == list(expected)
    for name, tensor in expected.items():
        np.testing.assert_allclose(
            actual[name], tensor.numpy(), 2e-5, 2e-5, err_msg=name, strict=True
        )


def both(function, x, y):
    actual = treadle.compile(Cases(function), example_inputs=(x, y)).run({"x": x, "y": y})
    return [(name, actual[name], tensor.numpy()) for name, tensor in function(x, y).items()]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_remainders_are_exact(dtype):
    """Against NumPy, because PyTorch's own vector code gives NaN where the quotient overflows."""
    x, y = division_operands(dtype)

    def function(x, y):
        return {"fmod": x.fmod(y), "mod": x % y, "floor_divide": x // y}

    for name, actual, _ in both(function, torch.tensor(x), torch.tensor(y)):
        with np.errstate(all="ignore"):
            expected = getattr(np, name)(x, y)
        if name == "mod":
            expected = np.where(expected == 0, np.copysign(0, x), expected)
        assert_identical(actual, expected, name)


def test_attention_has_nan_and_zeros_where_eager_does():
    def function(x, keep):
        (q, k, v), attend = x, F.scaled_dot_product_attention
        bias, scores = torch.where(keep, 0, -torch.inf), q @ k.mT
        return {
            "bool": attend(q, k, v, keep),
            "float": attend(q, k, v, bias),
            "causal": attend(q, k, v, is_causal=True),
            "unfused": attend(q[0], k[0], v[0], keep),
            "unfused causal": attend(q[0], k[0], v[0], is_causal=True),
            "filled": (q @ k.mT).masked_fill(~keep, -torch.inf).softmax(-1) @ v,
            "added": (scores * 0.5 + bias).softmax(-1) @ v,
        }

    # With fewer keys than a vector holds, PyTorch's fused kernel takes a row of NaN for masked.
    x = torch.randn(3, 1, 4, 32, 16, generator=torch.Generator().manual_seed(0))
    # The first query sees no key. The last head has no NaN.
    x[0, 0, 0, 3, 0] = x[1, 0, 1, 5, 0] = x[2, 0, 2, 6, 1] = torch.nan
    for name, actual, expected in both(function, x, torch.ones(32, 32).bool().tril(-1)):
        np.testing.assert_allclose(actual, expected, 2e-5, 2e-5, err_msg=name)


def test_bits_and_the_types_of_reductions():
    def function(x, y):
        small = (y * 3).to(torch.uint8)
        return {
            "bits": x.view(torch.float32).flip(0).view(torch.int32),
            "sum": x.sum() + y.sum(dtype=torch.int32) + x.cumsum(0) + small.cumprod(0),
            "truth": small.any() + small.all() + (y > 1).sum(dtype=torch.bool),
        }

    x = torch.tensor([0x7F800001, -5, 2_000_000_000], dtype=torch.int32)
    for name, actual, expected in both(function, x, torch.tensor([0.7, 1.6, 2.9])):
        np.testing.assert_array_equal(actual, expected, err_msg=name, strict=True)
