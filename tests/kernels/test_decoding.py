"""Attention over a paged cache, against attention over whole sequences in NumPy."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.decoders import Layer
from tests.support.graphs import artifact_of, assert_close, normal
from tests.support.processors import is_native
from treadle.graph.evaluator import evaluate
from treadle.ir.dtypes import DType
from treadle.ir.pass_runner import Passes
from treadle.module import Module
from treadle.targets import parse_target

#: The tokens that each call brings to each of three sequences.
LONG = [(300, 0, 0), (1, 70, 3), (1, 1, 1), (17, 0, 57), (0, 0, 4), (0, 0, 1), (2, 1, 0), (1, 0, 0)]
SHORT = [(66, 0, 0), (1, 5, 2), (1, 1, 1)]
ODD = Layer(7, 1, 20, 12, interleaved=True, window=70, cap=2.0)


def follow(layer, calls, start):
    """`start(cache)` gives the function from a call's inputs to its result."""
    lengths, done = np.sum(calls, 0), np.zeros(3, np.int64)
    whole = [normal(n, layer.width, layer.size, seed=s) for s, n in enumerate(lengths)]
    expected = [layer.reference(x) for x in whole]
    table = np.random.default_rng(0).permutation(3 * -(-lengths.max() // layer.page)).reshape(3, -1)
    # No row that has not been written may be read.
    run = start(np.full(layer.cache(table.size).shape, np.nan, layer.dtype.numpy))
    for counts in calls:
        spans = [np.arange(first, first + n) for first, n in zip(done, counts, strict=True)]
        x, wanted = (
            np.concatenate([*map(np.ndarray.__getitem__, each, spans)])
            for each in (whole, expected)
        )
        places = {"positions": np.concatenate(spans), "sequences": np.repeat(range(3), counts)}
        tolerance = {DType.f32: 2e-5, DType.f16: 1e-3, DType.bf16: 1e-2}[layer.dtype]
        assert_close(run({"x": x, "table": table, **places}), wanted, tolerance)
        done += counts


def compiled(module):
    def start(cache):
        state = module.state(pages=len(cache))
        state["cache"] = cache
        return lambda inputs: module.run(inputs, state=state)["y"]

    return start


@pytest.mark.parametrize(
    "layer",
    [
        Layer(9, 3, 64, 64, dtype=DType.f16),
        ODD,
        Layer(2, 2, 80, 32, window=9, dtype=DType.bf16, page=128),
        Layer(page=24),
    ],
    ids=["grouped", "odd", "ungrouped", "small pages"],
)
def test_sequences_of_different_lengths_share_calls(layer):
    follow(layer, LONG, compiled(Module(artifact_of(layer.model()), 3)))


def test_the_evaluator_agrees():
    def start(cache):
        def run(inputs):
            y, cache[...] = evaluate(ODD.model(), {**inputs, "cache": cache}).values()
            return y

        return run

    follow(ODD, LONG, start)


@pytest.mark.parametrize("target", ["x86-64-v2", "x86-64-v3"])
def test_shorter_vectors_undivided_and_with_checked_accesses(target):
    target, layer = replace(parse_target(target), debug=True), replace(ODD, dtype=DType.f16)
    if not is_native(target):
        pytest.skip("this processor cannot run the code")
    follow(
        layer,
        LONG,
        compiled(Module(artifact_of(layer.model(), target, passes=Passes(["divide"])), 2)),
    )


@pytest.mark.parametrize(
    ("target", "device"), [("sm_80", "sim:check"), ("gfx90a", "sim"), ("ve", "sim")]
)
def test_simulated_machines(target, device):
    layer = replace(ODD, window=40, dtype=DType.f16)
    follow(layer, SHORT, compiled(Module(artifact_of(layer.model(), target), device=device)))
