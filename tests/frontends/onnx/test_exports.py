"""The benchmark's transformers, made small, as PyTorch's two exporters write them."""

from collections import Counter

import pytest
import transformers

from benchmarks import models
from tests.support import needs
from treadle.frontends.onnx.files import OnnxFile
from treadle.frontends.onnx.importer import import_model
from treadle.graph.nodes import Attention, Elementwise, Normalize
from treadle.graph.passes import optimize

_SMALL = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
CONFIGS = {
    "bert-base": transformers.BertConfig(intermediate_size=96, **_SMALL),
    "vit-base": transformers.ViTConfig(intermediate_size=96, **_SMALL),
    "distilgpt2": transformers.GPT2Config(**_SMALL),
}


@pytest.mark.parametrize("exporter", models.EXPORTERS)
@pytest.mark.parametrize("name", CONFIGS)
def test_every_layer_of_an_export_is_recognised(name, exporter, tmp_path):
    model = models.torch_model(name, CONFIGS[name])
    for weight in model.parameters():
        weight.data.normal_(0, 0.1)  # An exporter drops a bias of zeros, and a scale of ones.
    models.write_onnx(name, model, exporter, tmp_path / "model.onnx")
    assert_recognised(name, tmp_path / "model.onnx", layers=2)


def test_every_layer_of_minilm_as_published_is_recognised():
    assert_recognised("minilm", needs.download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), 6)


def assert_recognised(name, path, layers):
    file = OnnxFile.open(path, name)
    graph = optimize(import_model(file.proto, file.read_tensor), "default").graph
    counts = Counter(
        node.op.function if isinstance(node.op, Elementwise) else type(node.op)
        for node in graph.nodes
    )
    assert counts[Attention] == counts["gelu"] + counts["gelu_tanh"] == layers
    assert counts[Normalize] == 2 * layers + 1
    for node in graph.nodes:
        if isinstance(node.op, Attention):
            batch, _, tokens, _ = node.outputs[0].shape
            assert name == "vit-base" or (batch, tokens) == graph.inputs[0].shape
