"""Treadle's results beside the source framework's and ONNX Runtime's."""

import numpy as np

import treadle
from benchmarks import engines, models
from benchmarks.report import Table
from treadle.data.inputs import example_inputs
from treadle.debug.check import relative_error

TOLERANCE = 1e-4


def accuracy(options):
    table = Table(
        "Accuracy",
        "The largest error, as a share of the largest output, against PyTorch (for MiniLM, against "
        "ONNX Runtime). Each file is compiled once, with its symbolic dimensions. The padded case "
        "has three rows of 45 tokens, each with a different mask.",
        ("Model", "Exporter", "Plain", "Padded"),
    )
    for name in options.pretrained:
        reference = models.reference(name)
        for exporter in models.exporters(name):
            module = treadle.compile(models.path(name, exporter))
            cells = {"plain": "", "padded": ""}
            for case, inputs in models.cases(name).items():
                error = relative_error(next(iter(module.run(inputs).values())), reference[case])
                cells[case] = f"{error:.1e}"
                expect_accurate(table, error, f"{name} ({exporter}, {case})")
            table.add(name, exporter, *cells.values())
    return table


def zoo(options):
    table = Table(
        "Built-in networks",
        "The largest error against ONNX Runtime, as a share of the largest output.",
        ("Network", "Error"),
    )
    for name in treadle.zoo.names():
        module = treadle.compile(f"zoo:{name}")
        inputs = example_inputs(module.inputs).arrays
        model = treadle.zoo.model(name).SerializeToString()
        expected = engines.onnxruntime_session(model, max(options.threads)).run(None, inputs)
        error = np.max(list(map(relative_error, module.run(inputs).values(), expected)))
        table.add(name, f"{error:.1e}")
        expect_accurate(table, error, f"zoo:{name}")
    return table


def expect_accurate(table, error, what):
    table.expect(error <= TOLERANCE, f"{what}: an error of {error:.1e}, above {TOLERANCE:.0e}")
