import getpass
import platform
import subprocess
import sys
from dataclasses import replace

import pytest

from tests.support import trials
from tests.support.compilers import InProcess
from treadle.errors import InputError, TargetError
from treadle.selftest import isolation, report, speed, suite
from treadle.selftest.cases import CASES
from treadle.selftest.trials import Bench, Outcome, try_case
from treadle.system import machine
from treadle.targets import parse_target


def test_the_command_writes_a_report(tmp_path):
    flags = ["--target", "sm_80", "--device", "sim", "--only", "arithmetic"]
    command = [sys.executable, "-m", "treadle", "selftest", *flags]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    text = (tmp_path / "treadle-selftest.md").read_text()
    assert "1 of 1 cases passed" in text and "- Target: sm_80" in text
    assert "| arithmetic i64 | 0.0e+00 | 0e+00 | generic_" in text


@pytest.mark.parametrize("case", CASES[:-2], ids=lambda case: case.name)
def test_every_case_has_a_graph(case):
    model, inputs = case.make()
    assert model.input_names == tuple(inputs) and model.graph.nodes


def test_a_wrong_result_fails_its_case(monkeypatch):
    named = {case.name: case for case in CASES}
    bench, load = Bench("cpu", None, InProcess()), Bench.load
    assert not try_case(bench, named["scatter last f32"]).fault
    other, _ = named["scatter last f32"].make()
    monkeypatch.setattr(Bench, "load", lambda self, *_: load(self, other))
    assert try_case(bench, named["scatter sum f32"]).fault == "These outputs are wrong: y0."


def test_a_crash_or_an_error_fails_only_its_own_trial():
    good = trials.gives_its_process
    found = list(isolation.outcomes([good, good, trials.crashes, trials.raises, good], "cpu", None))
    faults = ["", "", "Its process ended: Killed.", "ValueError: no such thing", ""]
    assert [each.fault for each in found] == faults
    assert found[0] == found[1] != found[4]


def test_a_hang_is_ended(monkeypatch):
    monkeypatch.setattr(isolation, "PATIENCE_SECONDS", 1)
    (outcome,) = isolation.outcomes([trials.hangs], "cpu", None)
    assert "did not end" in outcome.fault


def test_speed_is_a_ratio_of_equal_results():
    race = next(each for each in speed.races(parse_target("cpu")) if each.name == "softmax")
    race, bench = replace(race, shapes=((64, 2048),)), Bench("cpu", None, InProcess())
    outcome = speed.try_race(bench, race)
    assert not outcome.fault and all(float(figure) >= 0 for figure in outcome.figures)
    assert "from PyTorch's" in speed.try_race(bench, replace(race, theirs=lambda _, x: x)).fault


def test_nothing_personal_is_reported(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(platform, "node", lambda: "engine.example.org")
    fault = "cannot open '/home/Ada Lovelace/x.so' for 3/4 of it\nada@engine has no ~/secret"
    text = report.markdown(parse_target("sm_80"), None, {"case": Outcome(fault=fault)}, {})
    assert "    cannot open '<path>' for 3/4 of it\n    <name>@<name> has no <path>\n" in text


def test_a_gpu_is_described_by_its_model_alone(tmp_path):
    (folder := tmp_path / "proc/driver/nvidia/gpus/0000:01:00.0").mkdir(parents=True)
    (folder / "information").write_text("Model: \t NVIDIA H100\nGPU UUID: \t GPU-1234\n")
    assert machine.gpu_facts(tmp_path) == {"NVIDIA GPUs": "NVIDIA H100"}


def test_what_cannot_be_tried_is_refused():
    with pytest.raises(TargetError, match=r"has no ve .*\n.*--device sim"):
        suite.choose(parse_target("ve"), None, [])
    with pytest.raises(InputError, match=r"no case is named 'speed'\n.*attention"):
        suite.choose(parse_target("sm_80"), "sim", ["speed"])
