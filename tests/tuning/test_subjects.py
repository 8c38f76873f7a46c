"""Tuning as users do it."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import treadle
from tests.support.graphs import assert_close, normal
from tests.support.linear import BIAS, WEIGHTS, linear
from treadle import te, tir
from treadle.artifact.records import Records
from treadle.tuning import search

FIXTURE = Path(__file__).parent.parent / "fixtures" / "records1.json"


@pytest.fixture(autouse=True)
def _short_races(monkeypatch):
    monkeypatch.setattr(search, "_TRIAL_SECONDS", 0)
    monkeypatch.setattr(search, "_FINAL_SECONDS", 0)


def test_the_commands(tmp_path):
    def run(*words):
        command = [sys.executable, "-m", "treadle", *words]
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True)

    onnx.save(linear(), tmp_path / "model.onnx")
    assert "nothing was measured" in run("tune", "model.onnx", "--time-limit", "0.001").stdout
    assert "1 trial, 0 faults" in run("tune", "model.onnx", "--trials", "1").stdout
    run("compile", "model.onnx", "--tuning-records", "records.json")
    x = normal(9, 30)
    assert_close(treadle.load(tmp_path / "module.trd").run({"x": x})["y"], x @ WEIGHTS + BIAS)


def test_the_frozen_records_change_the_code_and_not_the_result(tmp_path, caplog):
    x, made = normal(9, 30), []
    for records in (None, FIXTURE):
        module = treadle.compile(linear(), "x86-64-v2", tuning_records=records)
        assert_close(module.run({"x": x})["y"], x @ WEIGHTS + BIAS)
        module.save(tmp_path / "model.trd")
        made.append((tmp_path / "model.trd").read_bytes())
    assert made[0] != made[1] and not caplog.text
    treadle.compile(linear(), "x86-64-v3", tuning_records=FIXTURE)
    assert "Ignoring" in caplog.text


def test_a_schedule_survives_candidates_that_crash_are_wrong_or_are_refused(tmp_path):
    def double(choose):
        way = choose("way", ["plain", "crash", "wrong", "refused", "split"])
        A = te.placeholder((100,), name="A")

        def element(i):
            if way == "crash":
                return tir.call_extern("float32", "abort")
            return A[i] * (3 if way == "wrong" else 2)

        B = te.compute((100,), element, name="B")
        s = te.create_schedule(B.op)
        if way in ("split", "refused"):
            s[B].split(B.op.axis[0], factor=8 if way == "split" else -1)
        return s, [A, B]

    a, b, path = normal(100), np.zeros(100, np.float32), tmp_path / "records.json"
    for trials in (9, 0):
        function = treadle.tune_schedule(double, [a, b], path, trials=trials)
        assert not b.any()
        function(a, out := b.copy())
        assert_close(out, 2 * a)
    (history,) = Records.open(path).kernels.values()
    faults = {trial.picks["way"]: trial.fault for trial in history.trials}
    assert "Aborted" in faults["crash"] and "differs" in faults["wrong"]
    assert "split" in faults["refused"] and faults["split"] == ""


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "damaged"),
        ("[1]", "damaged"),
        ('{"format": "treadle-tuning", "format_version": 1, "kernels": 3}', "damaged"),
        (json.dumps({"format": "treadle-tuning", "format_version": 2}), "format version 2"),
    ],
)
def test_another_file_is_neither_used_nor_replaced(text, message, tmp_path):
    (path := tmp_path / "records.json").write_text(text)
    with pytest.raises(treadle.InputError, match=message):
        treadle.compile(linear(), tuning_records=path)
    with pytest.raises(treadle.InputError, match=message):
        treadle.tune(linear(), path, trials=1)
    assert path.read_text() == text


def test_refusals(tmp_path):
    records, path = Records.open(FIXTURE), tmp_path / "records.json"
    replace(records, conditions=replace(records.conditions, threads=77)).save(path)
    with pytest.raises(treadle.InputError, match=r"was measured for .* threads 77"):
        treadle.tune(linear(), path, target="x86-64-v2")
    with pytest.raises(treadle.TargetError, match="cannot tune for gfx906"):
        treadle.tune(linear(), path, target="gfx906")
    with pytest.raises(treadle.InputError, match="trials must be"):
        treadle.tune(linear(), path, trials=-1)
