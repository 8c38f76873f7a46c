"""`torch.compile(model, backend="treadle")`, against eager PyTorch."""

import logging

import pytest
import torch
import transformers
from torch import nn
from torch._inductor import config as inductor

import treadle

pytestmark = pytest.mark.filterwarnings("error:Treadle leaves to PyTorch")


@pytest.fixture(autouse=True)
def _fresh(caplog):
    torch.compiler.reset()
    torch.manual_seed(0)
    caplog.set_level(logging.INFO, "treadle")


def compiles(caplog):
    return sum(each.message.startswith(("Compiled", "Found")) for each in caplog.records)


def check(compiled, model, *inputs, **keywords):
    with torch.no_grad():
        actual, expected = (each(*inputs, **keywords) for each in (compiled, model))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def test_a_resnet_takes_any_batch_and_size_after_one_compile(caplog):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
    model = transformers.ResNetForImageClassification(config)
    model(torch.randn(4, 3, 16, 16))  # gives the normalizations statistics
    compiled = torch.compile(model.eval(), backend="treadle", dynamic=True, fullgraph=True)
    for shape in ((2, 3, 32, 40), (5, 3, 37, 29)):
        check(compiled, model, torch.randn(shape))
    assert compiles(caplog) == 1


def test_a_bert_takes_any_batch_and_length_after_one_compile(caplog):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    model = transformers.BertModel(config).eval()
    compiled = torch.compile(model, backend="treadle", dynamic=True, fullgraph=True)
    for batch, tokens in ((3, 7), (4, 19)):
        mask = torch.arange(tokens) < tokens - torch.arange(batch)[:, None]
        check(compiled, model, torch.randint(50, (batch, tokens)), attention_mask=mask.long())
    assert compiles(caplog) == 1


def test_weights_at_odd_addresses_are_read_in_place(monkeypatch):
    """So they lie in many published safetensors files, which Transformers maps."""
    model = nn.Sequential(nn.Embedding(9, 20), nn.Conv2d(16, 32, 3), nn.Linear(18, 40)).eval()
    for weight in model.parameters():
        memory = bytearray(2) + weight.detach().numpy().tobytes()
        weight.data = torch.frombuffer(memory, dtype=torch.float, offset=2).view(weight.shape)
    monkeypatch.setattr("treadle.runtime.inputs._copy", None)
    compiled = torch.compile(model, backend="treadle", options={"fallback": False})
    check(compiled, model, torch.randint(9, (1, 16, 5)))


def test_a_jagged_tensor():
    def function(x):
        return (x.sin() + 1).values()

    x = torch.nested.nested_tensor([torch.randn(2, 3), torch.randn(4, 3)], layout=torch.jagged)
    check(torch.compile(function, backend="treadle"), function, x)


def test_the_fused_layers_of_torch_nn():
    layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True).eval()

    def encode(x, padding):
        x = layer(x, src_key_padding_mask=padding)
        image = x.view(2, 5, 1, 8).permute(0, 3, 1, 2)
        pooled = nn.functional.adaptive_avg_pool2d(image, 1)
        return layer.self_attn(x, x, x, key_padding_mask=padding), pooled + 1

    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    check(torch.compile(encode, backend="treadle"), encode, torch.randn(2, 5, 8), padding)


def test_any_write_to_any_weight_shows_without_a_compile(caplog):
    def build():
        layers = nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.Flatten(), nn.Linear(288, 1024)
        return nn.Sequential(*layers).eval()

    model, twin, x = build(), build(), torch.randn(2, 16, 5, 5)
    compiled, linear = torch.compile(model, backend="treadle"), model[3]
    check(compiled, model, x)
    linear.weight.data[517, 133] += 100
    check(compiled, model, x)
    linear.weight.detach().numpy()[3, 5] = 50
    model[0].weight.data[7, 9, 1, 2] = 3
    model[1].running_var.numpy()[30] = 9
    check(compiled, model, x)
    model(x).square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.01, fused=True).step()
    check(compiled, model, x)
    linear.weight.data, linear.bias = torch.randn(1024, 288) / 9, nn.Parameter(torch.ones(1024))
    check(compiled, model, x)
    check(torch.compile(twin, backend="treadle"), twin, x)
    assert compiles(caplog) == 1

    linear.weight.data = linear.weight.data.view(288, 1024).t()
    check(compiled, model, x)


@pytest.mark.parametrize("asked_by", ["freezing", "freeze", "config"])
def test_frozen_weights_are_compiled_in(asked_by, caplog):
    model, twin, x = nn.Linear(4, 3), nn.Linear(4, 3), torch.randn(2, 4)
    options = {"threads": 1} if asked_by == "config" else {asked_by: True}
    both = [torch.compile(each, backend="treadle", options=options) for each in (model, twin)]
    with inductor.patch(freezing=asked_by == "config"):
        for _ in range(2):
            check(both[0], model, x)
            check(both[1], twin, x)
        assert compiles(caplog) == 2

        model.load_state_dict(twin.state_dict())
        check(both[0], model, x)
        model.weight.data[1, 2] += 1  # PyTorch does not count this write
        check(both[0], model, x)
        model.bias = nn.Parameter(torch.ones(3))
        check(both[0], model, x)
    assert "weights have changed" in caplog.text


def test_changes_to_large_frozen_weights_are_noticed():
    model, ids = nn.Embedding(3000, 100), torch.tensor([1234, 7])
    compiled = torch.compile(model, backend="treadle", options={"freezing": True})
    check(compiled, model, ids)
    with torch.no_grad():
        model.weight[1234, 56] = 9
    check(compiled, model, ids)
    model.weight.data *= 2
    check(compiled, model, ids)


@pytest.mark.parametrize("name", ["freezing", "freeze"])
def test_the_option_overrides_inductors_setting(name, caplog):
    model, x = nn.Linear(4, 3), torch.randn(2, 4)
    compiled = torch.compile(model, backend="treadle", options={name: False})
    with inductor.patch(freezing=True):
        for _ in range(2):
            model.weight.data[0, 0] += 1
            check(compiled, model, x)
    assert compiles(caplog) == 1


def test_writes_views_and_numbers_keep_their_meaning():
    def step(x, total, count):
        total += x.sum(0) * count
        doubled = x * 2
        return x.t()[1:], doubled[1], doubled, x.shape[0] + count, x / x.shape[0] ** 0.5

    compiled = torch.compile(step, backend="treadle", dynamic=True, fullgraph=True)
    for rows, count in ((4, 5), (6, -7)):
        x, ours, theirs = torch.randn(rows, 3), torch.ones(3), torch.ones(3)
        actual = compiled(x, ours, count)
        torch.testing.assert_close((actual, ours), (step(x, theirs, count), theirs))
        assert actual[0].data_ptr() == x[0, 1].data_ptr()
        assert actual[1].data_ptr() == actual[2][1].data_ptr()


def test_without_fallback_a_refusal_is_an_error():
    model, x, strict = nn.Linear(4, 3), torch.randn(2, 4), {"fallback": False}
    compiled = torch.compile(model, backend="treadle", options=strict)
    with torch._dynamo.config.patch(suppress_errors=True):
        with pytest.raises(treadle.ModelError, match=r"need gradients.*\n.*torch.no_grad"):
            compiled(x)
        with pytest.raises(treadle.ModelError, match=r"aten\.special_airy_ai"):
            torch.compile(lambda x: torch.special.airy_ai(x), backend="treadle", options=strict)(x)
    with torch.inference_mode():
        torch.testing.assert_close(compiled(x), model(x))
    with pytest.raises(Exception, match="no option 'thread'"):
        torch.compile(lambda x: x + 1, backend="treadle", options={"thread": 1})(x)
