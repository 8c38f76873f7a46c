"""Exported libraries of programs with state, in C programs."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.runtime.test_state import totals
from tests.support import c_programs
from tests.support.decoders import Layer, placement
from tests.support.graphs import artifact_of, assert_close, normal
from treadle import InputError, Module
from treadle.graph import builder, ops
from treadle.graph.formulas.decoding import Paging
from treadle.graph.nodes import Model, Value
from treadle.ir.dtypes import DType
from treadle.ir.index import Symbol

LAYERS = Layer(), Layer(window=50, kv_heads=1, heads=8)
EMBEDDINGS = normal(192, 10, 32)


def language_model():
    """Its logits are the sums of two attentions' first 192 elements."""
    tokens, pages = Symbol("tokens"), Symbol("pages")
    inputs = {"ids": Value(DType.i64, (tokens,)), **placement(tokens)}
    inputs["rows"] = Value(DType.i64, (Symbol("wanted"),))
    ids, positions, sequences, table, rows = inputs.values()
    caches = [layer.cache(pages) for layer in LAYERS]
    with builder.building() as building, builder.sourced("model"):
        x, where = (
            ops.gather(ops.constant(EMBEDDINGS), ids, 0),
            Paging.of(positions, sequences, table, pages),
        )
        (y, first), (z, second) = (
            layer.attend(x, cache, where, layer.rotation(positions))
            for layer, cache in zip(LAYERS, caches, strict=True)
        )
        logits = ops.gather(ops.flatten(ops.add(y, ops.slice_axis(z, 1, 0, 6)), 1), rows, 0)
    graph = building.finish([*inputs.values(), *caches], [logits, first, second])
    return Model(graph, (*inputs, "a", "b"), ("logits", "c", "d"), state=(("a", "c"), ("b", "d")))


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    module = Module(artifact_of(language_model()))
    return module.target, module.export_library(
        tmp_path_factory.mktemp("c") / "libmodel.a", context=700
    )


def answers(library, commands):
    target, export = library
    program = c_programs.build(target, Path(__file__).with_name("sequences.c"), export.library)
    text = "\n".join(
        f"t {which} {what}"
        if isinstance(what, int)
        else f"e {which} {len(what)} {' '.join(map(str, what))}"
        for which, what in commands
    )
    done = subprocess.run(program, input=text, capture_output=True, text=True, check=True)
    return [line.split("|") for line in done.stdout.splitlines()]


def test_two_sequences_are_extended_and_truncated(library):
    ids, held = np.random.default_rng(0).integers(0, 192, 700).tolist(), [[], []]
    commands = [(0, ids[:63]), (1, ids[:600]), (0, [5]), (0, [6]), (1, [7]), (1, 70), (1, ids[:9])]
    commands += (0, 0), (0, [1, 2]), (1, ids[:621])
    for (which, what), (status, length, logits) in zip(
        commands, answers(library, commands), strict=True
    ):
        held[which] = held[which][:what] if isinstance(what, int) else held[which] + what
        assert (int(status), int(length)) == (0, len(held[which]))
        if not isinstance(what, int):
            expected = sum(layer.reference(EMBEDDINGS[held[which]])[-1, :6] for layer in LAYERS)
            assert_close(np.array(logits.split(), np.float32), expected.ravel(), 1e-4)


def test_a_refused_call_leaves_the_sequence(library):
    wrong = {
        "the id 192 is outside the vocabulary": [1, 192],
        "the id -1 is outside": [-1],
        "has 2 tokens, and 699 more do not fit in the context of 700": [0] * 699,
        "at least one id, not 0": [],
    }
    commands = [(0, [3, 4]), *((0, ids) for ids in wrong.values()), (0, 3), (2, [1])]
    _, *refusals, too_long, null, last, whole = answers(
        library, [*commands, (0, [5]), (1, [3, 4, 5])]
    )
    for (status, length, message), expected in zip(refusals, wrong, strict=True):
        assert (status, length) == ("2", "2") and expected in message
    assert too_long == ["2", "2", ""] and "the sequence is NULL" in null[2]
    assert last == whole


def test_the_example_generates(library):
    target, export = library
    printed = subprocess.check_output(c_programs.build(target, export.example, export.library))
    ids = [0]
    for _ in range(8):
        ids.append(sum(layer.reference(EMBEDDINGS[ids])[-1, :6] for layer in LAYERS).argmax())
    assert list(map(int, printed.split())) == ids[1:]


def test_any_state_is_the_last_inputs(tmp_path):
    module, source = Module(artifact_of(totals())), tmp_path / "main.c"
    with pytest.raises(InputError, match="only a language model has a context"):
        module.export_library(tmp_path / "libmodel.a", context=8)
    export = module.export_library(tmp_path / "libmodel.a")
    source.write_text("""
        #include <stdio.h>
        #include "libmodel.h"
        int main(void) {
            float x[] = {1, 2}, total[] = {10, 20};
            int64_t shape[] = {1, 2}, row = 0;
            treadle_tensor output, inputs[] = {
                {x, TREADLE_F32, 2, shape}, {&row, TREADLE_I64, 0, NULL},
                {total, TREADLE_F32, 2, shape}};
            model_model *model = model_create(1);
            for (int call = 0; call < 3; call++) {
                row = call == 1;
                printf("%d ", model_run(model, inputs, &output));
            }
            printf("%g %g %d", total[0], total[1], (int)model_state_count());
            model_destroy(model);
        }""")
    assert (
        subprocess.check_output(c_programs.build(module.target, source, export.library))
        == b"0 2 0 12 24 1"
    )
    subprocess.run(c_programs.build(module.target, export.example, export.library), check=True)
