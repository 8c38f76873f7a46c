"""An entry with many steps takes another path through LLVM."""

import numpy as np
import pytest

from benchmarks import growth
from tests.support.graphs import artifact_of, assert_close, engines
from treadle.codegen import effort
from treadle.frontends.onnx.importer import import_model


def test_a_long_entry_runs():
    evaluate, run = engines(import_model(growth.model("checks", 500)))
    inputs = {"t0": np.linspace(0, 0.9, 24, dtype=np.float32).reshape(3, 8)}
    assert_close(run(inputs)["t125"], evaluate(inputs)["t125"])


@pytest.mark.parametrize("target", ["aarch64", "riscv64", "ve"])
def test_it_compiles_for_other_machines(monkeypatch, target):
    monkeypatch.setattr(effort, "_MOST_OPTIMIZED_STEPS", 0)
    assert artifact_of(import_model(growth.model("checks", 4)), target).code
