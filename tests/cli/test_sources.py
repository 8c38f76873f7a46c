"""Every command on every kind of source, twice, and what the files that they write hold."""

import ctypes
import shutil
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support import mlir
from tests.support.linear import linear

DOUBLE = """func.func @double(%x: memref<?xf32>, %ok: i1) {
  %n = index.constant 0
  %a = memref.load %x[%n] : memref<?xf32>
  %b = arith.addf %a, %a : f32
  memref.store %b, %x[%n] : memref<?xf32>
  return
}"""
COMPILE, RUN = "compile {} --dump-code ir,ll,asm", "run {} -o out.npz"
INSPECT = ["inspect {}", "inspect {} --json", "inspect {} --html page.html"]
OF_MODELS = [RUN, "run {} --trace trace.json --repeat 1", *INSPECT]
COMMANDS = {
    "m.onnx": [
        COMPILE,
        *OF_MODELS,
        "compile {} -o libm.so",
        "compile {} -o libm.a",
        "check {}",
        "reduce {} --test true",
        "tune {} --trials 0",
    ],
    "m.trd": OF_MODELS,
    "k.mlir": [COMPILE, RUN, *INSPECT],
    "k.trd": [RUN, *INSPECT],
    "k.tir": [COMPILE, "check {}", "reduce {} --test true"],
}
LOOPS = """def f(x: global_f32):
    store(x, 0, load(x, 1))
"""


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """A folder of sources, apart from the one that the commands run in."""
    folder = tmp_path / "private-folder"
    folder.mkdir()
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    onnx.save(linear(), folder / "m.onnx", save_as_external_data=True, size_threshold=0)
    (folder / "k.mlir").write_text(DOUBLE)
    (folder / "k.tir").write_text(LOOPS)
    return folder


def contents(path):
    if not zipfile.is_zipfile(path):
        return path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        return b"".join(map(archive.read, archive.namelist()))


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_runs_again_and_writes_no_path(treadle, sources, name):
    if source := {"m.trd": "m.onnx", "k.trd": "k.mlir"}.get(name):
        treadle(f"compile {sources / source} -o {sources / name}")
    shutil.copy(sources / name, sources / name.upper())
    for command in COMMANDS[name]:
        for each in (name, name.upper()):
            treadle(command.format(sources / each))
    written = list(Path().iterdir())
    assert written
    assert [x.name for x in written if sources.parent.name.encode() in contents(x)] == []


@pytest.mark.parametrize("name", ["m.onnx", "k.mlir", "k.tir"])
def test_a_source_is_never_overwritten(treadle, sources, name):
    before = (sources / name).read_bytes()
    Path("link").symlink_to(sources / name)
    Path("out.ir").symlink_to(sources / name)
    for flags in ("-o link", "-o out --dump-code ir"):
        assert "would overwrite" in treadle(f"compile {sources / name} {flags}", 1).err
    assert (sources / name).read_bytes() == before


@pytest.mark.parametrize("target", ["cpu", "gfx906"])
def test_an_artifact_is_the_same_from_any_folder(treadle, sources, target):
    shutil.copy(mlir.EXAMPLES / "median.mlir", ".")
    for n, path in enumerate(["median.mlir", mlir.EXAMPLES / "median.mlir"]):
        treadle(f"compile {path} --target {target} -o {n}.trd --dump-code ll")
    assert Path("0.trd").read_bytes() == Path("1.trd").read_bytes()


def test_an_ending_means_the_same_in_any_case(treadle, sources):
    treadle(f"compile {sources}/m.onnx -o LIB.SO")
    assert ctypes.CDLL(str(Path("LIB.SO").resolve())).LIB_run
    treadle(f"compile {sources}/m.onnx -o LIB.A")
    assert Path("LIB.A").read_bytes().startswith(b"!<arch>")


@pytest.mark.parametrize(
    "command",
    [
        *(f"compile {{}} -o {name}" for name in ("F.O", "LIB.SO.1", "f.ll", "f.onnx", "f.MLIR")),
        *(f"run {{}} -o {name}" for name in ("y.npy", "y.pb", "y.trd")),
        "reduce {} --test true -o small.tir",
    ],
)
def test_no_file_gets_the_ending_of_another_format(treadle, sources, command):
    assert "not write the kind of file" in treadle(command.format(sources / "m.onnx"), 1).err
    assert not list(Path().iterdir())


def test_bounds_checks_are_on_unless_they_are_turned_off(treadle, sources):
    error = treadle(f"run {sources}/k.mlir --input-shapes x:[0]", 1).err
    assert error.startswith("k.mlir:3:8: index 0 is 0, and that axis has size 0")
    for flag, has_check in [("", True), ("--no-bounds-checks", False)]:
        treadle(f"compile {sources}/k.mlir {flag}")
        assert (b"that axis" in contents(Path("module.trd"))) == has_check
    assert "compiled already" in treadle("run module.trd --no-bounds-checks", 1).err


@pytest.mark.parametrize("command", ["run", "inspect", "tune"])
def test_another_kind_of_source_is_not_called_a_damaged_model(treadle, sources, command):
    Path("k.mlirbc").write_bytes(b"ML\xefR\x01")
    assert "it is bytecode" in treadle(f"{command} k.mlirbc", 1).err
    assert "is loop IR" in treadle(f"{command} {sources}/k.tir", 1).err


def test_output_as_tvmc_spells_it(treadle, sources):
    treadle(f"run {sources}/k.mlir --fill-mode ones --input-shapes x:[2] --output y.npz")
    assert np.load("y.npz")["output_0"].tolist() == [2, 1]
