"""Attention over a paged cache, against attention over whole sequences in NumPy."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.decoders import Layer
from tests.support.graphs import artifact_of, assert_close, normal, runners
from tests.support.processors import is_native
from treadle.driver.options import Options, target_of
from treadle.errors import InputError
from treadle.graph.builder import building
from treadle.graph.evaluator import evaluate
from treadle.graph.formulas.decoding import Paging
from treadle.graph.nodes import Model
from treadle.ir.dtypes import DType
from treadle.ir.index import Symbol
from treadle.ir.pass_runner import Passes
from treadle.module import Module
from treadle.plan.program import plan
from treadle.targets import parse_target

#: The tokens that each call brings to each of three sequences. The first is long, to be divided.
LONG = [
    (1030, 0, 0),
    (1, 70, 3),
    (1, 1, 1),
    (17, 0, 57),
    (0, 0, 4),
    (0, 0, 1),
    (2, 1, 0),
    (1, 0, 0),
]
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

    follow(ODD, SHORT, start)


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


@pytest.mark.parametrize(
    "target", [parse_target("aarch64"), target_of(Options(vectorize=False))], ids=["neon", "scalar"]
)
def test_without_state_the_cache_is_a_copy(target):
    model, positions = replace(ODD.model(), state=()), np.r_[560:600, 3]
    inputs = {"x": normal(41, ODD.width, ODD.size), "positions": positions}
    inputs |= {"sequences": np.repeat([0, 1], [40, 1]), "table": np.arange(20).reshape(2, 10)}
    inputs["cache"] = normal(*ODD.cache(20).shape)
    expected = evaluate(model, inputs).values()
    for found, wanted in zip(
        runners(artifact_of(model, target))[-1](inputs).values(), expected, strict=True
    ):
        assert_close(found, wanted)


def test_no_tokens_and_places_that_are_out_of_range():
    layer = Layer()
    module = Module(artifact_of(layer.model()))
    inputs = {
        "positions": np.array([1 << 40]),
        "sequences": np.array([-7]),
        "table": np.array([[9]]),
    }
    inputs["x"], state = normal(1, layer.width, layer.size), module.state(pages=1)
    assert np.isfinite(module.run(inputs, state=state)["y"]).all()
    assert module.run({n: x[:0] for n, x in inputs.items()}, state=state)["y"].shape == (0, 6, 32)
    with pytest.raises(InputError, match="has no room for a token"):
        module.run(inputs, state=module.state(pages=0))


def test_equal_layers_share_their_kernels():
    def kernels(layers):
        layer, pages = Layer(), Symbol("pages")
        x, *places = Layer().model().graph.inputs[:4]
        caches, results = [layer.cache(pages) for _ in range(layers)], []
        with building() as builder:
            where, turn = Paging.of(*places, pages), layer.rotation(places[0])
            for cache in caches:
                results += layer.attend(x, cache, where, turn)
        graph = builder.finish([x, *places, *caches], results)
        names = [
            tuple(f"{side}{n}" for n in range(count))
            for side, count in (("x", len(graph.inputs)), ("y", len(results)))
        ]
        state = tuple(zip(names[0][4:], names[1][1::2], strict=True))
        program = plan(Model(graph, *names, state=state), parse_target("cpu"), "default")
        return len(program.functions), len(program.sites)

    (functions, launches), (more_functions, more_launches) = kernels(2), kernels(30)
    assert (more_functions, more_launches) == (functions, launches + 3 * 28)
