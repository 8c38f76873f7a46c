"""From Python and from the command line, saved and loaded."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import treadle
from tests.support import mlir
from treadle.cli import main

COUNTER = """
memref.global "private" @count : memref<i32> = dense<40>
func.func @"count up"(%by: i32, %seen: memref<2xi32, strided<[3], offset: 5>>) -> (i32, i1) {
  %count = memref.get_global @count : memref<i32>
  %old = memref.load %count[] : memref<i32>
  %new = arith.addi %old, %by : i32
  memref.store %new, %count[] : memref<i32>
  %second = memref.reinterpret_cast %seen to offset: [8], sizes: [], strides: []
      : memref<2xi32, strided<[3], offset: 5>> to memref<i32, strided<[], offset: 8>>
  memref.store %old, %second[] : memref<i32, strided<[], offset: 8>>
  %grew = arith.cmpi sgt, %new, %old : i32
  return %new, %grew : i32, i1
}
"""


@pytest.mark.parametrize(("target", "device"), [("cpu", None), ("sm_80", "sim")])
def test_each_loaded_module_keeps_its_own_globals(tmp_path, target, device):
    module, seen = mlir.compiled(tmp_path, COUNTER, target), np.zeros(4, np.int32)
    assert module.call("count up", 2, seen[::3]) == (42, True)
    assert module.call("count up", -1, seen[::3]) == (41, False)
    assert seen.tolist() == [0, 0, 0, 42]
    module.save(tmp_path / "k.trd")
    assert treadle.load(tmp_path / "k.trd", device).call("count up", 1, seen[::3]) == (41, True)


def test_the_manual_runs(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(mlir.ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    (code,) = re.findall(
        r"```python\n(.*?)```", (mlir.ROOT / "docs/mlir.md").read_text(), re.DOTALL
    )
    exec(code, names := {})
    assert names["total"] == names["out"].sum() == 64 * 128


def test_the_command_line(tmp_path, monkeypatch, capsys):
    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["treadle", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code or 0, "".join(capsys.readouterr())

    source, saved, inputs, outputs = (
        mlir.EXAMPLES / "median.mlir",
        *(tmp_path / name for name in ("k.trd", "in.npz", "out.npz")),
    )
    status, said = command("compile", source, "--target", "gfx906", "-o", saved)
    assert status == 0 and "@median(in: f32[64,130], out: f32[64,128]) -> f32" in said
    x = np.random.default_rng(0).integers(0, 9, (64, 130)).astype(np.float32)
    np.savez(inputs, **{"in": x})
    expected = np.median([x[:, :-2], x[:, 1:-1], x[:, 2:]], axis=0)
    for model, flags in ((source, ["--entry", "median"]), (saved, ["--device", "sim"])):
        status, said = command("run", model, *flags, "-i", inputs, "-o", outputs)
        assert status == 0 and f"@median returned {expected.sum()}" in said
        np.testing.assert_array_equal(np.load(outputs)["output_0"], expected)
    status, said = command("run", source, "--entry", "middle")
    assert status == 1 and "Give --entry one of: median" in said
    assert "@median(in: f32[64,130]" in command("inspect", saved)[1]


def test_functions_are_checked_profiled_and_debugged():
    path = Path(__file__).parents[3] / "examples/mlir/tiled_matmul.mlir"
    command = [sys.executable, "-m", "treadle", "check", path, "--target", "gfx906"]
    assert (
        "@matmul %c" in subprocess.run(command, check=True, capture_output=True, text=True).stdout
    )
    module = treadle.compile(path, debug=True)
    a, b, c = (np.ones(shape, np.float32) for shape in [(16, 32), (32, 24), (16, 24)])
    [launch] = module.profile_call("matmul", a, b, c, repeat=1)
    assert launch.sources[0].startswith("tiled_matmul.mlir:") and launch.seconds > 0
