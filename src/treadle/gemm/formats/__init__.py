"""The files that describe a library: Tensile's configs and library logic, and a short form."""

from __future__ import annotations

from pathlib import Path

from treadle.errors import ModelError
from treadle.gemm.formats import config, document
from treadle.gemm.formats.logic import read_decision_trees, read_logic
from treadle.gemm.formats.source import Source


def read_source(path: Path) -> Source:
    try:
        text = document.read(path)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}. Name a YAML file.") from None
    source = Source(str(path))
    root = document.parse(text, source.name, source.warnings)
    if isinstance(root.value, list):
        read_logic(root, source)
    elif not isinstance(root.value, dict):
        raise root.mistyped("the file", "a Tensile config, library logic or the short form")
    elif root.get("LibraryType").value == "DecisionTree":
        read_decision_trees(root, source)
    elif (
        root.fields("the file", (*config.CONFIG_KEYS, *config.SHORT_KEYS)).keys()
        & config.SHORT_KEYS
    ):
        config.read_short_form(root, source)
    else:
        config.read_config(root, source)
    if not source.requests:
        raise root.error("the file has no problems. Add `BenchmarkProblems`, or `problems`.")
    # It says how many waves a WorkGroup is. The width of the kernel's own waves is the target's.
    candidates = [each.parameters for request in source.requests for each in request.candidates]
    if any(
        "WavefrontSize" in each and len(each.get("MatrixInstruction", ())) != 4
        for each in candidates
    ):
        source.unused.add("WavefrontSize")
    return source
