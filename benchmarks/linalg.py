"""Compiles what torch-mlir emits for ResNet-18 and a BERT layer, and times it beside their ONNX.

It needs `pip install torch-mlir`. The exit status is 1 if a target is missed.
"""

import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from torch_mlir import fx

import treadle
from benchmarks import models
from benchmarks.report import Table, milliseconds
from treadle.runtime.timing import seconds_of

ROUNDS, TOLERANCE = 31, 1e-4


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        config = transformers.BertConfig(num_hidden_layers=1, vocab_size=8)
        self.layer = transformers.BertModel(config).encoder.layer[0]

    def forward(self, x):
        return self.layer(x)


def measure(table, name, model, x, must, folder):
    text, onnx = folder / "model.mlir", folder / "model.onnx"
    text.write_text(str(fx.export_and_import(model, x, output_type="linalg-on-tensors")))
    torch.onnx.export(model, (x,), onnx, dynamo=False)
    expected = model(x).numpy()
    for threads in (1, 2):
        modules = [treadle.compile(file, threads=threads) for file in (text, onnx)]
        runs = [partial(each.run, {each.inputs[0].name: x.numpy()}) for each in modules]
        error = np.abs(runs[0]()["result0"] - expected).max() / np.abs(expected).max()
        rounds = [[seconds_of(run, 3) for run in runs] for _ in range(ROUNDS)]
        ratio = statistics.median(theirs / ours for ours, theirs in rounds)
        times = (milliseconds(statistics.median(each)) for each in zip(*rounds, strict=True))
        table.add(name, threads, *times, f"{ratio:.2f}", must or "", f"{error:.0e}")
        table.expect(ratio >= must and error < TOLERANCE, f"{name} on {threads}")


def main():
    header = "Model", "Threads", "From MLIR", "From ONNX", "Ratio", "Must", "Error"
    table = Table("Models from linalg on tensors", "The error is against PyTorch.", header)
    torch.manual_seed(0)
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        image, tokens = torch.randn(1, 3, 224, 224), torch.randn(1, 128, 768)
        measure(table, "ResNet-18", models.torch_model("resnet18"), image, 0.8, Path(folder))
        measure(table, "A BERT layer", Layer().eval(), tokens, 0, Path(folder))
    print(table, *(f"- Missed: {miss}" for miss in table.missed), sep="\n")
    return 1 if table.missed else 0


if __name__ == "__main__":
    sys.exit(main())
