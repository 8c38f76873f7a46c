"""Saved models whose inputs and outputs are not plain tensors."""

import pickle
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx.parser
import pytest

import treadle
from tests.frontends.onnx.node_cases import assert_same
from tests.frontends.onnx.texts import parse
from tests.support.graphs import normal
from tests.support.processors import is_native
from treadle.artifact import Artifact
from treadle.export.header import header
from treadle.targets import parse_target

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format3.trd"
#: The fixture was compiled from this.
MODEL = """<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3]>
    model (string[n] words, seq(float[?]) s, optional(float[n]) more, int4[2] small,
        map(string, float[]) counts)
    => (string[n] same, seq(map(string, float[])) maps, seq(float[?]) longer,
        optional(float[?]) again, float8e4m3fn[2] wider) {
        same = ai.onnx.ml.LabelEncoder<keys_strings=["a", "*/"], values_strings=["é", "a"]>(words)
        row = ai.onnx.ml.DictVectorizer<string_vocabulary=["p", "q"]>(counts)
        maps = ai.onnx.ml.ZipMap<classlabels_strings=["P", "Q"]>(row)
        all = ConcatFromSequence<axis=0>(s)  longer = SequenceInsert(s, all)
        again = Identity(more)  wider = Cast<to=17>(small) }"""
INPUTS = {
    "words": np.array(["*/", "new", "a"]),
    "s": [np.float32([1, 2]), np.float32([3])],
    "small": np.array([-8, 3], ml_dtypes.int4),
    "counts": {"q": 2.5, "r": 1.0},
}


def check(module):
    for more in None, normal(3):
        expected = {
            "same": np.array(["a", "_Unused", "é"], object),
            "maps": [{"P": 0.0, "Q": 2.5}],
            "longer": [*INPUTS["s"], np.float32([1, 2, 3])],
            "again": more,
            "wider": np.array([-8, 3], ml_dtypes.float8_e4m3fn),
        }
        found = module.run({**INPUTS, "more": more})
        assert [*found] == [*expected] == [each.name for each in module.outputs]
        assert_same([*found.values()], [*expected.values()])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model.trd"
    treadle.compile(onnx.parser.parse_model(MODEL)).save(path)
    return path


def test_a_saved_module_converts_as_the_compiled_one(saved):
    compiled = treadle.compile(onnx.parser.parse_model(MODEL))
    for module in compiled, treadle.load(saved), pickle.loads(pickle.dumps(compiled)):
        check(module)


def test_a_session_of_it_has_the_types_of_the_model(saved):
    ours, declared = map(treadle.InferenceSession, (saved, onnx.parser.parse_model(MODEL)))
    for side in "get_inputs", "get_outputs":
        found, expected = ([(x.name, x.type) for x in getattr(s, side)()] for s in (ours, declared))
        assert found == expected
    assert ours.get_outputs()[1].type == "seq(map(string,tensor(float)))"
    assert ours.run(["same"], {**INPUTS, "words": ["a"]})[0].tolist() == ["é"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"s": [normal(2, 2)]}, r"'s' has a tensor of shape \[2, 2\], but the model takes \[\?\]"),
        ({"s": [np.zeros(2)]}, "'s' has a tensor of float64"),
        ({"small": np.int8([1, 2])}, "array of ml_dtypes.int4"),
        ({"counts": [1.0]}, "'counts' is a map"),
        ({"words": None}, "no value was given for 'words'"),
    ],
)
def test_a_wrong_input(saved, change, message):
    with pytest.raises(treadle.InputError, match=message):
        treadle.load(saved).run({**INPUTS, **change})


def test_codes_are_not_written_to_a_destination(saved):
    with pytest.raises(treadle.InputError, match="out has 'same'"):
        treadle.load(saved).run(INPUTS, out={"same": np.zeros(3, np.int64)})


def test_the_command_line_converts_strings(saved, tmp_path):
    np.save(tmp_path / "words.npy", INPUTS["words"])
    line = "run", saved, "-i", f"words={tmp_path}/words.npy", "--fill-mode=zeros", "-o", "out.npz"
    subprocess.run([sys.executable, "-m", "treadle", *line], cwd=tmp_path, check=True)
    assert np.load(tmp_path / "out.npz")["output_0"].tolist() == ["a", "_Unused", "é"]


def test_a_header_has_the_codes(saved):
    manifest = Artifact.open(saved).manifest
    text = header("m", manifest)
    assert f"  {manifest.interface.strings.index('*/')}: '*\\u002f'\n" in text
    assert "The columns of 'maps' are for ['P', 'Q']." in text


def test_a_sequence_of_unknown_rank_is_saved_with_its_shape(tmp_path):
    proto = parse("(seq(float[]) s) => (float[] y) { y = ConcatFromSequence<axis=0>(s) }")
    with pytest.raises(treadle.ModelError, match=r"(?s)'s' has no declared rank.*input_shapes"):
        treadle.compile(proto).save(tmp_path / "m.trd")
    treadle.compile(proto, input_shapes={"s": [2]}).save(tmp_path / "m.trd")
    assert_same(
        treadle.load(tmp_path / "m.trd").run({"s": [*normal(3, 2)]})["y"], normal(3, 2).ravel()
    )


@pytest.mark.skipif(not is_native(parse_target("x86-64-v2")), reason="its code is for x86-64")
def test_an_artifact_of_format_3_still_runs():
    check(treadle.load(FIXTURE))
