import runpy
from pathlib import Path

import numpy as np
import pytest

from benchmarks import models
from tests.support import needs

EXAMPLES = Path(__file__).parents[1] / "examples"
#: These need downloads, and have tests of their own.
EMBEDDING = EXAMPLES / "embed_sentences.py"
GENERATE_TEXT = EXAMPLES / "generate_text.py"


@pytest.mark.parametrize(
    "path",
    sorted({*EXAMPLES.glob("*.py")} - {EMBEDDING, GENERATE_TEXT}),
    ids=lambda path: path.stem,
)
def test_an_example_passes_its_own_check(path, capsys):
    main = runpy.run_path(str(path))["main"]
    main(*[150] * (path.stem == "gemm_steps"))
    assert capsys.readouterr().out


def test_generated_text_is_that_of_transformers(capsys):
    for file in ("config.json", "tokenizer.json", "model.safetensors"):
        needs.download("distilbert/distilgpt2", file)
    models.prepare(["distilgpt2-cache"])
    runpy.run_path(str(GENERATE_TEXT))["main"](models.path("distilgpt2-cache"))
    assert "All 40 tokens" in capsys.readouterr().out


def test_the_embeddings_are_the_same_with_the_import_changed_back():
    for file in ("tokenizer.json", "onnx/model.onnx"):
        needs.download("Xenova/all-MiniLM-L6-v2", file)
    ours, theirs = runpy.run_path(str(EMBEDDING)), {"__name__": "original"}
    exec(EMBEDDING.read_text().replace("import treadle as", "import onnxruntime as"), theirs)
    assert theirs["ort"].__name__ == "onnxruntime"
    ours["main"]()
    actual, expected = (each["embed"](ours["SENTENCES"]) for each in (ours, theirs))
    np.testing.assert_allclose(actual, expected, atol=1e-5)
