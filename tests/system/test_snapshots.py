"""What has been read does not depend on what becomes of its file."""

import os
import zlib

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.support.programs import in_new_process, lookup
from treadle.frontends.onnx.files import OnnxFile
from treadle.system.snapshots import Snapshot, crc32_of

MIB = 1 << 20


def test_the_checksum_of_any_range():
    data = np.random.default_rng(0).bytes(9 * MIB + 5)
    snapshot = Snapshot.of_bytes(data, zlib.crc32)
    assert snapshot.data == data
    assert np.frombuffer(snapshot.data, np.uint8).ctypes.data % (2 * MIB) == 0
    for start, stop in [(0, 0), (5, 9), (0, 4 * MIB), (4096, len(data)), (2 * MIB, 6 * MIB + 1)]:
        assert crc32_of(snapshot, start, stop) == zlib.crc32(data[start:stop])


@pytest.mark.parametrize("size", [10, 9 * MIB])
def test_a_file_that_changes_while_it_is_read_is_refused(tmp_path, monkeypatch, size):
    (path := tmp_path / "file").write_bytes(bytes(8 * MIB))
    read = os.preadv
    monkeypatch.setattr(os, "preadv", lambda *given: os.truncate(path, size) or read(*given))
    with path.open("rb") as file, pytest.raises(OSError, match="changed while it was being read"):
        Snapshot.of_file(file, len)


def test_a_module_outlasts_writes_to_its_file(tmp_path):
    script = """
        import pathlib, pickle

        file, module = pathlib.Path(path), load(path)
        original = file.read_bytes()
        inputs = {"ids": np.array([9]), "values": np.zeros((1, 4), "f")}
        for contents in (b"\\1" * len(original), b""):
            file.write_bytes(contents)
            module.save(path + ".again")
            assert pathlib.Path(path + ".again").read_bytes() == original
            for each in (module, pickle.loads(pickle.dumps(module))):
                assert each.run(inputs)["rows"].tolist() == [[36, 37, 38, 39]]
    """
    in_new_process(lookup, tmp_path, script)


@pytest.mark.parametrize("is_external", [False, True])
def test_an_onnx_model_outlasts_writes_to_its_files(tmp_path, is_external):
    weight = np.arange(1 << 16, dtype=np.float32)
    output = helper.make_tensor_value_info("w", TensorProto.FLOAT, weight.shape)
    graph = helper.make_graph([], "g", [], [output], [numpy_helper.from_array(weight, "w")])
    onnx.save(helper.make_model(graph), tmp_path / "m.onnx", save_as_external_data=is_external)
    model = OnnxFile.open(tmp_path / "m.onnx", "m.onnx")
    fingerprint = model.fingerprint()
    for path in tmp_path.iterdir():
        path.write_bytes(bytes(path.stat().st_size))
    assert model.fingerprint() == fingerprint
    assert np.array_equal(model.read_tensor(model.proto.graph.initializer[0]), weight)
