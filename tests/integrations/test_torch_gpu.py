"""`torch.compile` with tensors on a GPU, against eager PyTorch."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import treadle

on_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def gpu_test(test):
    return on_gpu[0](on_gpu[1](test))


pytestmark = pytest.mark.filterwarnings("error:Treadle leaves to PyTorch")


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    torch.compiler.reset()
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def check(model, *inputs, tolerance=1e-4, freezing=False, **keywords):
    """On a stream of its own, and often enough to replay a graph."""
    options = {"freezing": freezing}
    compiled = torch.compile(model, backend="treadle", fullgraph=True, options=options)
    torch.cuda.synchronize()
    with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            actual, expected = (each(*inputs, **keywords) for each in (compiled, model))
            torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def test_the_attention_operators_of_a_gpu_mean_what_the_general_one_does():
    class Fused(nn.Module):
        def forward(self, q, k, v, bias):
            aten = torch.ops.aten
            return (
                aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True, scale=0.3)[0],
                aten._scaled_dot_product_efficient_attention(q, k, v, bias, False, scale=0.3)[0],
                aten._scaled_dot_product_cudnn_attention(q, k, v, None, False, 0.0, True)[0],
            )

    *tensors, bias = inputs = (*torch.randn(3, 2, 2, 8, 16), torch.randn(2, 2, 8, 8))
    module = treadle.compile(Fused(), example_inputs=inputs)
    found = module.run(dict(zip(("q", "k", "v", "bias"), inputs, strict=True))).values()
    settings = (
        {"is_causal": True, "scale": 0.3},
        {"attn_mask": bias, "scale": 0.3},
        {"is_causal": True},
    )
    for actual, each in zip(found, settings, strict=True):
        expected = F.scaled_dot_product_attention(*tensors, **each)
        torch.testing.assert_close(torch.from_numpy(actual), expected)


@gpu_test
@pytest.mark.parametrize("freezing", [False, True])
def test_a_resnet(freezing):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
    model = transformers.ResNetForImageClassification(config).cuda().eval()
    x = torch.randn(2, 3, 32, 40, device="cuda").contiguous(memory_format=torch.channels_last)
    check(model, x, freezing=freezing)


@gpu_test
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 1e-2)])
def test_a_bert(dtype, tolerance):
    sizes = {"hidden_size": 64, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    model = transformers.BertModel(config).to("cuda", dtype).eval()
    mask = (torch.arange(7) < 7 - torch.arange(3)[:, None]).long().cuda()
    check(model, torch.randint(50, (3, 7)).cuda(), attention_mask=mask, tolerance=tolerance)


@gpu_test
def test_views_writes_and_both_devices():
    def function(x, y, scale):
        y.add_(1)
        z = (x.T * scale).relu()
        return z, z[::2], x.sum().cpu(), y.bfloat16()

    x, y, scale = torch.randn(6, 10).cuda()[:, ::2], torch.zeros(4).cuda(), torch.tensor(3.0)
    found = torch.compile(function, backend="treadle", fullgraph=True)(x, y, scale)
    torch.testing.assert_close(found, function(x, torch.zeros(4).cuda(), scale), check_stride=True)
    assert y.tolist() == [1] * 4
