"""Looking between the passes, leaving them out, and what is saved when one fails."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support import faults
from treadle.ir.pass_runner import OPTIONAL

pytestmark = pytest.mark.usefixtures("workshop")


def test_every_pass_is_printed_and_timed(treadle):
    out = treadle("compile net.onnx --print-ir-after all --print-pass-times").out
    printed = list(dict.fromkeys(re.findall(r"^[#;] after (\w+)$", out, re.MULTILINE)))
    graphs = ["import", "recognize", "regroup", "widen", "decompose", "extend", "decoders"]
    graphs += ["masks", "quantize", "thin", "divide", "rows", "relayout"]
    assert printed == [*graphs, "plan", "kernels", "legalize", "emit", "llvm"]
    assert all(text in out for text in ("= Conv(", "launch 0:", "@kernel", "\ndefine ", ".globl"))
    times = dict(re.findall(r"^(\w+) +(\d+\.\d)$", out.partition("ms in workers")[2], re.MULTILINE))
    assert {*printed, "verify", "write"} == times.keys() and float(times["llvm"]) > 0


@pytest.mark.parametrize("target", ["cpu", "gfx906"])
def test_a_printed_kernel_compiles_and_checks(treadle, target):
    name = json.loads(treadle(f"inspect net.onnx --target {target} --json").out)["kernels"][-1][
        "name"
    ]
    text = treadle(f"compile net.onnx --target {target} --kernel {name}").out
    assert text.count("@kernel") == 1 and f"def {name}(" in text
    Path("kernel.tir").write_text(text)
    treadle(f"compile kernel.tir --target {target} -o k.trd --dump-code asm")
    assert f"{name}:" in Path("k.trd.asm").read_text()
    assert "cannot be run" in treadle("run k.trd", status=1).err
    if target == "cpu":
        assert "matches the interpreter" in treadle("check kernel.tir").out


def test_a_model_is_right_without_any_optional_pass(treadle):
    def launches(flags=""):
        kernels = json.loads(treadle(f"inspect net.onnx --json {flags}").out)["kernels"]
        return sum(kernel["launches"] for kernel in kernels)

    everything = f"--disabled-pass {','.join(OPTIONAL)}"
    treadle(f"check net.onnx {everything}")
    assert launches() < launches("--disabled-pass concats") < launches(everything)


def test_winograd_can_be_disabled(treadle):
    signature = "(float[1, 32, 16, 16] x) => (float[1, 32, 14, 14] y)"
    weights = np.ones((32, 32, 3, 3), np.float32)
    onnx.save(faults.model_from(signature, "y = Conv(x, w)", w=weights), "conv.onnx")
    assert "winograd" in treadle("inspect conv.onnx").out
    assert "conv3x3" in treadle("inspect conv.onnx --disabled-pass winograd").out


@pytest.mark.parametrize(
    ("fault", "target", "stage", "cause"),
    [
        (faults.abort_in_llvm, "cpu", "llvm", "Cannot select"),
        (faults.invalid_ir, "cpu", "verify", "xor is not defined for f32"),
        (faults.invalid_ir, "sm_80", "verify", "xor is not defined for f32"),
    ],
)
def test_a_reproducer_replays_the_failure(treadle, monkeypatch, fault, target, stage, cause):
    with monkeypatch.context() as patch:
        faults.plant(patch, "right", fault)
        err = treadle(f"compile net.onnx --target {target}", status=1).err
    assert re.match(rf"cannot compile \w+ \(from right\) for {target}, in the pass {stage}\n", err)
    assert cause in err and not Path("module.trd").exists()
    folder = Path(re.search(r"files in (.*)\.$", err)[1])
    files = {"error.txt", "kernel.tir", "replay.sh", "versions.txt"}
    assert {x.name for x in folder.iterdir()} == files | (
        {"kernel.ll"} if stage == "llvm" else set()
    )
    assert re.search(r"treadle \d.*LLVM \d", (folder / "versions.txt").read_text(), re.DOTALL)

    monkeypatch.chdir(folder)
    again = treadle(Path("replay.sh").read_text().removeprefix("treadle "), status=1).err
    assert cause in again and f"in the pass {stage}" in again


def test_a_failure_before_there_is_loop_ir(treadle, monkeypatch):
    faults.plant(monkeypatch, "right", faults.exception)
    err = treadle("compile net.onnx", status=1).err
    assert err.startswith("cannot compile net.onnx for cpu, in the pass plan\n")
    assert re.search(r"KeyError: 'planted'\n  while building conv1x1_2 \(from right\)", err)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compile net.onnx --print-ir-after fuse", "Choose from: import, recognize"),
        ("compile net.onnx --disabled-pass legalize", "that can be disabled"),
        ("compile net.onnx --kernel absent", "There are: treadle_run, conv1x1_0"),
        ("compile absent.tir", "cannot read absent.tir"),
        ("compile empty.tir", "holds no loop IR"),
        ("compile bad.tir", "line 2 of the loop IR"),
        ("compile bad.tir -o libbad.so", "no entry for a library"),
    ],
)
def test_mistakes(treadle, line, message):
    Path("empty.tir").touch()
    Path("bad.tir").write_text("def f():\n    frobnicate()\n")
    assert message in treadle(line, status=1).err
    assert not Path("module.trd").exists()
