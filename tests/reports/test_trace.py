"""A trace, replayed as `docs/devices.md` tells another program to."""

import json
import zipfile

import numpy as np
import onnx
import pytest

import treadle
from tests.support.graphs import artifact_of, model_of
from treadle.artifact import Artifact
from treadle.graph import ops
from treadle.ir.device import Span
from treadle.reports.trace import trace_launches
from treadle.sim import Simulator

HEADER = (
    '<ir_version: 8, opset_import: ["": 17]> g (float[n, 4] x) => (float[a, b] y, float[n, 4] z)'
)
WEIGHT = "<float[4] w = {1, -2, 3, 0}>"
STRAIGHT = "{ t = Mul(x, w)  s = Softmax(t)  y = Transpose(s)  z = Identity(x) }"
STEERED = "{ z = Mul(x, w)  i = NonZero(z)  y = Cast<to = 1>(i) }"


def replay(path, trace, inputs):
    artifact, archive = Artifact.open(path), zipfile.ZipFile(path)
    device = Simulator(artifact.manifest.target)
    device.load(artifact.kernels)
    starts = {each["name"]: device.allocate(max(each["bytes"], 1)) for each in trace["buffers"]}

    def at(place):
        return starts[place["buffer"]] + place["offset"]

    for buffer in filter(lambda each: "contents" in each, trace["buffers"]):
        contents = np.frombuffer(archive.read(buffer["contents"]), np.uint8)
        device.upload(starts[buffer["name"]], contents.ctypes.data, buffer["bytes"])
    for each in trace["inputs"]:
        device.upload(at(each), inputs[each["name"]].ctypes.data, inputs[each["name"]].nbytes)
    for step in trace["steps"]:
        if step["kind"] == "copy":
            device.copy(at(step["to"]), at(step["from"]), step["bytes"])
        elif step["kind"] == "launch":
            assert step["symbol"].encode() in archive.read(step["code"])
            words = [
                each["value"] if "value" in each else Span(each["tensor"], at(each), each["bytes"])
                for each in step["arguments"]
            ]
            device.launch(step["symbol"], step["grid"][0], words)
    outputs = {each["name"]: np.empty(each["shape"], each["dtype"]) for each in trace["outputs"]}
    for each, array in zip(trace["outputs"], outputs.values(), strict=True):
        device.download(array.ctypes.data, at(each), array.nbytes)
    return outputs


@pytest.mark.parametrize(("body", "target"), [(STRAIGHT, "gfx1100"), (STEERED, "sm_80")])
def test_a_trace_is_enough_to_replay_a_model(tmp_path, body, target):
    model, path = onnx.parser.parse_model(HEADER + WEIGHT + body), tmp_path / "model.trd"
    inputs = {"x": np.random.default_rng(0).random((5, 4), np.float32)}
    treadle.compile(model, target).save(path)
    trace = json.loads(json.dumps(trace_launches(Artifact.open(path), inputs)))
    assert any(step["kind"] == "read" for step in trace["steps"]) == (body is STEERED)
    assert not any("takes_table" in step for step in trace["steps"])
    outputs = replay(path, trace, inputs)
    for name, expected in treadle.compile(model).run(inputs).items():
        np.testing.assert_allclose(outputs[name], expected, rtol=1e-5)


def test_a_trace_says_when_arguments_go_in_a_table(monkeypatch):
    monkeypatch.setattr("treadle.graph.ops.views.MOST_PIECES", 512)  # or else it is a tree
    inputs = {f"x{n}": np.ones(1, np.float32) for n in range(512)}
    model = model_of(lambda *xs: ops.concat(xs, 0), *inputs.values())
    [step] = trace_launches(artifact_of(model, "sm_80"), inputs)["steps"]
    assert step["takes_table"] and len(step["arguments"]) == 513
