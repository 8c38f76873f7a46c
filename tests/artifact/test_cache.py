import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.programs import write, write_without_code
from treadle.artifact import cache
from treadle.artifact.writer import Code
from treadle.errors import ArtifactError, InputError
from treadle.ir.program import Program, Weight
from treadle.system import calls
from treadle.targets import parse_target

A, B, C = (letter * 64 for letter in "abc")
LARGE = np.arange(3 << 20).view(np.uint8)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def never(file):
    pytest.fail("the entry was built again")


def no_room(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def write_large(file, array=LARGE):
    program = Program((), (), (), (Weight(0, lambda: array),), array.nbytes, (), ())
    write(file, program, parse_target("cpu"), "default", Code({}, {}))


def test_a_hit_builds_nothing():
    built = cache.get_or_build(A, write_without_code)
    assert cache.get_or_build(A, never).manifest == built.manifest


def test_the_key_depends_on_all_that_makes_the_artifact(monkeypatch):
    v2, v3 = parse_target("x86-64-v2"), parse_target("x86-64-v3")
    options = {"math": "fast", "shapes": {"x": [1, 2]}}
    key = cache.key("model", options, v2)
    assert key == cache.key("model", dict(reversed(options.items())), v2)
    assert key != cache.key("other", options, v2)
    assert key != cache.key("model", {**options, "math": "strict"}, v2)
    assert key != cache.key("model", options, v3)
    monkeypatch.setattr(cache, "compiler_fingerprint", lambda: "another compiler")
    assert key != cache.key("model", options, v2)


@pytest.mark.parametrize(
    "damage",
    [lambda file: file.truncate(5000), lambda file: os.pwrite(file.fileno(), b"\x55", 4096 + 100)],
    ids=["truncated", "flipped"],
)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    in_use = cache.get_or_build(A, write_without_code)
    entry, builds = folder / f"{A}.trd", []
    good = entry.read_bytes()
    with open(entry, "r+b") as file:
        damage(file)
    rebuilt = cache.get_or_build(A, lambda file: builds.append(write_without_code(file)))
    assert len(builds) == 1
    assert entry.read_bytes() == rebuilt.contents() == in_use.contents() == good
    cache.get_or_build(A, never)


def test_a_failed_build_leaves_nothing(folder):
    def interrupted(file):
        file.write(b"half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.get_or_build(A, interrupted)
    assert not any(folder.iterdir())


def test_concurrent_builds(folder):
    barrier = threading.Barrier(4)

    def build(file):
        barrier.wait(60)
        write_without_code(file)

    with ThreadPoolExecutor(4) as threads:
        artifacts = list(threads.map(lambda _: cache.get_or_build(A, build), range(4)))
    assert [artifact.weights[0] for artifact in artifacts] == [7] * 4
    assert [path.name for path in folder.iterdir()] == [f"{A}.trd"]


def test_the_least_recently_used_is_evicted(folder, monkeypatch):
    opened = {key: cache.get_or_build(key, write_without_code) for key in (A, B)}
    for age, key in enumerate(opened):
        os.utime(folder / f"{key}.trd", (age, age))
    monkeypatch.setenv("TREADLE_CACHE_BYTES", str(cache.info().size_bytes + 1000))
    cache.get_or_build(A, never)
    cache.get_or_build(C, write_without_code)
    assert {path.stem for path in folder.iterdir()} == {A, C}
    opened[B].save(folder.parent / "evicted.trd")


def test_a_limit_of_zero_keeps_nothing(monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE_BYTES", "0")
    assert cache.get_or_build(A, write_without_code).weights[0] == 7
    assert cache.info().entries == 0


def test_a_bad_limit(monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE_BYTES", "lots")
    with pytest.raises(InputError, match="TREADLE_CACHE_BYTES"):
        cache.get_or_build(A, never)


def test_clear_removes_only_entries_and_abandoned_drafts(folder):
    assert cache.clear().entries == 0
    cache.get_or_build(A, write_without_code)
    abandoned, in_use = (folder / f".treadle-{digit * 16}.tmp" for digit in "01")
    others = {folder / "model.trd", folder / "notes.txt", in_use}
    for path in (*others, abandoned):
        path.write_text("data")
    os.utime(abandoned, (0, 0))
    size = (folder / f"{A}.trd").stat().st_size
    before = cache.clear()
    assert (before.folder, before.entries, before.size_bytes) == (folder, 1, size)
    assert set(folder.iterdir()) == others


def test_a_folder_that_cannot_be_written(folder):
    folder.write_text("a file is in the way")
    assert cache.get_or_build(A, write_without_code).weights[0] == 7
    assert cache.info().entries == 0


@pytest.mark.parametrize("call", ["write_at", "write_past_cache"])
def test_a_full_disk_costs_no_second_build(folder, monkeypatch, call):
    monkeypatch.setattr(calls, call, no_room)
    attempts = iter([write_large, never])
    assert (cache.get_or_build(A, lambda file: next(attempts)(file)).weights == LARGE).all()
    assert not any(folder.iterdir())


def test_a_build_that_the_system_refuses(folder):
    with pytest.raises(ArtifactError, match=r"cannot make the compiled model.*No space left"):
        cache.get_or_build(A, no_room)
    assert not any(folder.iterdir())


def test_a_large_entry_is_what_was_built(folder):
    built = cache.get_or_build(A, write_large)
    assert (folder / f"{A}.trd").read_bytes() == built.contents()
    assert (cache.get_or_build(A, never).weights == LARGE).all()


def test_a_view_is_stored_in_row_major_order():
    view = LARGE.view(np.int32).reshape(2, 768, -1, 64).swapaxes(1, 2)
    built = cache.get_or_build(A, lambda file: write_large(file, view))
    assert built.weights.tobytes() == view.tobytes()


def test_rebuilding_replaces_the_entry():
    cache.get_or_build(A, write_without_code)
    cache.get_or_build(A, lambda file: write_without_code(file, target="aarch64"), rebuild=True)
    assert cache.get_or_build(A, never).manifest.target.name == "aarch64"
