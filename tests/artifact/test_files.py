"""Every kind of save reaches the disk before it takes its name, and so does the name."""

import errno
import os
from pathlib import Path

import pytest

from tests.support.programs import artifact, lookup, write_without_code
from treadle.artifact import cache
from treadle.artifact.records import Conditions, Records
from treadle.errors import ArtifactError, InputError
from treadle.gemm.store import open_store
from treadle.module import Module


def build_gemm_library(folder):
    with open_store(folder) as store:
        store["job"] = b"result"
        for name in ("index.json", "kernels.hsaco"):
            (store.staging / name).write_text("{}")
        store.publish()


SAVES = {
    "artifact": lambda folder: Module(artifact(lookup)).save(folder / "model.trd"),
    "cache": lambda folder: cache.get_or_build("a" * 64, write_without_code),
    "records": lambda folder: Records(Conditions("x", 32, "f32", "fast", 1)).save(folder / "r"),
    "gemm": build_gemm_library,
    "library": lambda folder: Module(artifact(lookup)).export_library(folder / "libmodel.a"),
}


@pytest.mark.parametrize("kind", SAVES)
def test_a_save_syncs_the_whole_file_then_renames_then_syncs_the_folder(
    kind, tmp_path, monkeypatch
):
    def state(status):
        return status.st_ino, status.st_size

    def replace(draft, place):
        events.append(("rename", Path(place)))
        rename(draft, place)

    events, rename = [], os.replace
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(os, "fsync", lambda file: events.append(("sync", *state(os.fstat(file)))))
    monkeypatch.setattr(os, "replace", replace)
    SAVES[kind](tmp_path)
    written = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert written
    for path in written:
        renamed = events.index(("rename", path))
        assert ("sync", *state(path.stat())) in events[:renamed]
        assert events[renamed + 1][:2] == ("sync", path.parent.stat().st_ino)


def test_a_save_that_cannot_be_synced_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.EIO, "Input/output error")

    (path := tmp_path / "model.trd").write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(ArtifactError, match="Input/output error"):
        write_without_code(path)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("name", ["f.o", "F.O", "libf.so", "LIB.SO", "libf.so.1", "f.a", "f.ll"])
def test_an_artifact_is_not_saved_under_the_name_of_another_format(tmp_path, name):
    with pytest.raises(InputError, match=r"writes a Treadle artifact, not a \..* End the name in"):
        Module(artifact(lookup)).save(tmp_path / name)
    assert not any(tmp_path.iterdir())
