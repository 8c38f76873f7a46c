"""Tuning for a GPU: on a real one, and with a stand-in for its driver."""

import gc
from contextlib import nullcontext

import pytest

import treadle
from tests.support.drivers import StandIn, build_library
from tests.support.graphs import assert_close, normal
from tests.support.linear import BIAS, WEIGHTS, linear
from treadle.artifact import Artifact
from treadle.artifact.records import Records
from treadle.codegen.executor import Executor
from treadle.module import load
from treadle.targets import installed, parse_target
from treadle.tuning import race, search, subjects

X = normal(100, 30)


class InThisProcess(Executor):
    def __init__(self):
        pass

    def run(self, function, jobs):
        return ((job, function(job)) for job in jobs)


@pytest.fixture(autouse=True)
def _short_races(monkeypatch):
    monkeypatch.setattr(search, "_TRIAL_SECONDS", 0)
    monkeypatch.setattr(search, "_FINAL_SECONDS", 0)


def tune(target, path):
    outcome = treadle.tune(linear(), path, {"x": X}, target=target, trials=2)
    [history] = Records.open(path).kernels.values()
    assert (outcome.trials, outcome.faults) == (2, 0)
    assert len({trial.picks["tile"] for trial in history.trials}) == 2
    return history


def test_candidates_are_checked_and_timed_by_the_driver(tmp_path, monkeypatch):
    build_library(library := tmp_path / "libcuda.so.1", "nvidia")
    monkeypatch.setattr(installed, "CUDA_LIBRARIES", [str(library)])
    monkeypatch.setenv("STAND_IN_CHIP", "sm_80")
    driver = StandIn(library, parse_target("sm_80"))

    def served(path, threads):
        driver.serve(Artifact.open(path).kernels)
        return load(path, threads=threads)

    monkeypatch.setattr(race, "load", served)
    monkeypatch.setattr(subjects, "open_executor", lambda *_, **__: nullcontext(InThisProcess()))
    assert [trial.ratio for trial in tune("cuda", tmp_path / "records.json").trials] == [1, 1]
    gc.collect()  # while the stand-in can still answer
    assert driver.calls["elapsed"] and (driver.complaints, driver.leaks()) == ([], [])
    with pytest.raises(treadle.TargetError, match="cannot tune for sm_86"):
        treadle.tune(linear(), tmp_path / "other.json", target="sm_86")


@pytest.mark.gpu
def test_a_real_gpu(tmp_path):
    if not (chips := installed.usable_chips("nvidia") or installed.usable_chips("amd")):
        pytest.skip("needs a GPU")
    tune(chips[0], path := tmp_path / "records.json")
    module = treadle.compile(linear(), chips[0], tuning_records=path)
    assert_close(module.run({"x": X})["y"], X @ WEIGHTS + BIAS)
