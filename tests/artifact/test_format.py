import json
import os
import time
import weakref
import zipfile
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from tests.support.programs import TABLE, lookup, write_without_code
from treadle.artifact import Artifact, formula
from treadle.artifact.writer import formula_of
from treadle.errors import ArtifactError, InternalError
from treadle.ir import index as ix
from treadle.ir.program import Weight
from treadle.targets import parse_target


@pytest.fixture
def path(tmp_path):
    write_without_code(tmp_path / "model.trd")
    return tmp_path / "model.trd"


def test_round_trip(path):
    artifact, program = Artifact.open(path), lookup()
    manifest = artifact.manifest
    assert (manifest.target, manifest.math) == (parse_target("x86-64-v2"), "fast")
    assert (manifest.inputs, manifest.outputs) == (program.inputs, program.outputs)
    assert manifest.checks == program.checks
    assert (artifact.code, artifact.support) == ((b"first code", b"more code"), (b"support",))
    assert artifact.weights.tobytes() == b"\7" + bytes(63) + TABLE.tobytes() + bytes(32)
    assert artifact.weights.ctypes.data % 4096 == 0


def test_it_is_a_plain_zip(path):
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
        assert {member.compress_type for member in archive.infolist()} == {zipfile.ZIP_STORED}
        assert json.loads(archive.read("manifest.json"))["format_version"] == 1


def test_members_beyond_the_reach_of_32_bits(tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)
    write_without_code(tmp_path / "large.trd")
    assert Artifact.open(tmp_path / "large.trd").weights[0] == 7


def test_bytes_do_not_depend_on_the_time(path, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1e9)
    write_without_code(path.with_name("again.trd"))
    assert path.with_name("again.trd").read_bytes() == path.read_bytes()


def test_weights_are_made_one_at_a_time(tmp_path):
    made = []

    def make():
        assert all(earlier() is None for earlier in made)
        weight = np.ones(16, np.float32)
        made.append(weakref.ref(weight))
        return weight

    program = replace(lookup(), weights=tuple(Weight(64 * n, make) for n in range(3)))
    write_without_code(tmp_path / "model.trd", program)
    assert len(made) == 3


@pytest.mark.parametrize("weights", [(), (Weight(0, lambda: np.zeros((0, 3))),)])
def test_no_weights(path, weights):
    write_without_code(path, replace(lookup(), weights=weights, weight_bytes=0))
    assert Artifact.open(path).weights.size == 0


def test_weights_that_span_huge_pages(path):
    data = np.random.default_rng(0).integers(0, 256, 9 << 20, np.uint8)
    edges = [0, 64, (2 << 20) - 4096, 3 << 20, (8 << 20) + 64, data.size]
    weights = tuple(Weight(start, data[start:end].copy) for start, end in pairwise(edges))
    write_without_code(path, replace(lookup(), weights=weights, weight_bytes=data.size))
    assert np.array_equal(Artifact.open(path).weights, data)


def test_overlapping_weights(path):
    with pytest.raises(InternalError, match="overruns"):
        write_without_code(path, replace(lookup(), weights=(Weight(0, lambda: TABLE),) * 2))


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_a_failed_write_leaves_the_folder_as_it_was(path, error):
    def fail():
        raise error

    before = path.read_bytes()
    with pytest.raises(error):
        write_without_code(path, replace(lookup(), weights=(Weight(0, fail),)))
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == before


def test_places_that_cannot_be_written(path):
    artifact = Artifact.open(path)
    os.mkfifo(path.with_name("pipe"))
    for name, cause in [("no/x.trd", "No such file"), (".", "a folder"), ("pipe", "not a regular")]:
        with pytest.raises(ArtifactError, match=f"cannot write .*{cause}"):
            artifact.save(path.parent / name)


def test_saving_writes_through_a_link(path):
    path.with_name("link").symlink_to("real")
    Artifact.open(path).save(path.with_name("link"))
    assert path.with_name("real").read_bytes() == path.read_bytes()


def test_an_artifact_outlasts_its_file(path):
    artifact, before = Artifact.open(path), path.read_bytes()
    write_without_code(path, replace(lookup(), weights=()))
    assert artifact.weights[0] == 7
    path.unlink()
    artifact.save(path)
    Artifact.open(path).save(path)
    assert path.read_bytes() == before


def test_files_that_are_not_artifacts(tmp_path):
    with pytest.raises(ArtifactError, match="No such file"):
        Artifact.open(tmp_path / "missing.trd")
    with pytest.raises(ArtifactError, match="not a file"):
        Artifact.open(tmp_path)
    (tmp_path / "empty").touch()
    (tmp_path / "text").write_text("not an artifact")
    np.savez(tmp_path / "arrays.npz", x=TABLE)
    with zipfile.ZipFile(tmp_path / "other.zip", "w") as archive:
        archive.writestr("manifest.json", "[]")
    for path in tmp_path.iterdir():
        with pytest.raises(ArtifactError, match="not a Treadle artifact"):
            Artifact.open(path)


def test_truncation(path):
    for size in range(path.stat().st_size - 1, 4, -97):
        os.truncate(path, size)
        with pytest.raises(ArtifactError, match="truncated or damaged"):
            Artifact.open(path)


def test_damage_outside_the_weights_is_refused_or_harmless(path):
    original, data = Artifact.open(path), path.read_bytes()
    for position in [*range(64), *range(4096 + 256, len(data), 7)]:
        damaged = path.with_name(f"{position}.trd")
        damaged.write_bytes(data[:position] + bytes([data[position] ^ 0x41]) + data[position + 1 :])
        try:
            artifact = Artifact.open(damaged)
        except ArtifactError:
            continue
        assert artifact.manifest == original.manifest
        assert (artifact.code, artifact.support) == (original.code, original.support)
        assert np.array_equal(artifact.weights, original.weights)


@pytest.mark.parametrize("size", [400, (9 << 20) + 64])
def test_a_flipped_bit_anywhere_in_the_weights_is_refused(path, size):
    data = np.random.default_rng(0).random(size // 4, np.float32)
    write_without_code(path, replace(lookup(), weights=(Weight(0, data.copy),), weight_bytes=size))
    edges = range((2 << 20) - 4096, size, 2 << 20)
    with path.open("r+b", buffering=0) as file:
        for position in (0, size // 2, size - 1, *edges, *(edge - 1 for edge in edges)):
            good = data.view(np.uint8)[position]
            os.pwrite(file.fileno(), bytes([good ^ 1]), 4096 + position)
            with pytest.raises(ArtifactError, match="do not match their checksum"):
                Artifact.open(path)
            with pytest.raises(ArtifactError, match="do not match their checksum"):
                Artifact.from_bytes(path.read_bytes(), "a pickle")
            os.pwrite(file.fileno(), bytes([good]), 4096 + position)
    assert Artifact.open(path).weights.tobytes() == data.tobytes()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 4, "inputs": None}, "format version 4.*Upgrade Treadle"),
        ({"abi_version": 0}, "ABI version 0.*Compile the model again"),
        ({"inputs": None}, "damaged"),
        ({}, "moved or compressed"),
    ],
)
def test_repacked_artifacts(path, changes, message):
    repacked = path.with_name("repacked.trd")
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(repacked, "w") as new:
        for name in old.namelist():
            data = old.read(name)
            if name == "manifest.json":
                data = json.dumps(json.loads(data) | changes)
            new.writestr(name, data)
    with pytest.raises(ArtifactError, match=message):
        Artifact.open(repacked)


def test_formulas_are_data():
    n, m = ix.Symbol("n"), ix.Symbol("batch size")
    index = 3 * n * n * m - (n + 5) // 2 + ix.minimum(n, m) * ix.maximum(n, 7) + n // m + 1
    stored = json.loads(json.dumps(formula_of(index)))
    assert formula.evaluate(stored, {"n": 10, "batch size": 3}) == ix.evaluate(index, {n: 10, m: 3})
