"""Whole builds: what they write, that it is always the same, and what survives a failure."""

import random
import shutil
import subprocess
import sys

import pytest

from benchmarks import gemm_build
from tests.support.cluster import local_cluster
from tests.support.gemm import CONFIG, CUSTOM, SMALL, contents, custom_kernel, write
from treadle import ArtifactError, InternalError, gemm
from treadle.codegen.executor import Executor
from treadle.gemm import jobs
from treadle.gemm.store import WORK_FOLDER, open_store


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    assert gemm.build(write(folder, SMALL), folder / "out", jobs=1).compiled == 3
    return folder / "out"


def test_the_report(tmp_path):
    write(tmp_path, custom_kernel(), f"{CUSTOM}.s")
    # No thread has more than 2 neighbouring elements to load, so these come to the same code.
    forks = "{DepthU: [2, 4096], VectorWidth: [2, 4], LdsPad: [0], GlobalReadVectorWidth: [1]}"
    path = write(tmp_path, CONFIG.replace("DepthU: [4, 4096]", forks))
    built = gemm.build(path, tmp_path / "out", custom_kernels=tmp_path, validate=True, jobs=1)
    assert built == gemm.Summary(9, 4, 2, 2, 2, 1, [])
    report = (tmp_path / "out/report.txt").read_text()
    assert "not used\n  EdgeType, GlobalParameters.PrintLevel, PrefetchLocalRead\n" in report
    assert "Rejected: input.yaml:8 DepthU=4096 VectorWidth=4 (and 1 that differ only in" in report
    assert "bytes of shared memory, and gfx90a has 65536" in report
    assert "_VW4_WG8_8_1: the same code as Cijk_" in report
    assert "the general fallback; validated on 5 sizes" in report
    assert f"{CUSTOM}: custom; not validated; rows: 1" in report
    assert '"ranked_by": "model"' in (tmp_path / "out/index.json").read_text()


def test_workers_order_hash_seed_and_folder_make_no_difference(tmp_path, reference, monkeypatch):
    path, run = write(tmp_path, SMALL), Executor.run
    command = [sys.executable, "-m", "treadle", "gemm", "build", path, "-o", tmp_path / "a", "-j8"]
    monkeypatch.setenv("PYTHONHASHSEED", "12345")
    said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "Generated 3 kernels: 3 compiled, 0 reused." in said
    assert contents(tmp_path / "a") == contents(reference)

    def shuffled(self, function, work):
        random.Random(1).shuffle(work := list(work))
        return run(self, function, work)

    monkeypatch.setenv("PYTHONHASHSEED", "7")
    monkeypatch.setattr(Executor, "run", shuffled)
    gemm.build(path, tmp_path / "b", "gfx906:xnack-;gfx90a", jobs=1)
    of_chip = {name: data for name, data in contents(reference).items() if "gfx90a" in name}
    assert of_chip and of_chip.items() <= contents(tmp_path / "b").items()
    assert gemm.build(path, tmp_path / "b").compiled == 0
    assert contents(tmp_path / "b") == contents(reference)


def test_a_cluster_that_loses_a_worker(tmp_path, reference):
    with local_cluster(tmp_path, workers=2) as (address, workers):

        def kill_one(stage, done):
            if stage == "compiling":
                workers[0].kill()

        gemm.build(write(tmp_path, SMALL), tmp_path / "out", scheduler=address, progress=kill_one)
        assert workers[0].wait() < 0
    assert contents(tmp_path / "out") == contents(reference)


def test_a_build_resumes(tmp_path, reference):
    def interrupt(stage, done):
        if stage == "compiling":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        gemm.build(path := write(tmp_path, SMALL), tmp_path / "out", jobs=1, progress=interrupt)
    assert contents(tmp_path / "out") == {}
    assert gemm.build(path, tmp_path / "out", jobs=1).compiled == 2
    for result in (tmp_path / "out" / WORK_FOLDER).glob("*/*"):
        result.write_bytes(result.read_bytes()[:100])
    assert gemm.build(path, tmp_path / "out", jobs=1).compiled == 3
    assert contents(tmp_path / "out") == contents(reference)


def test_a_worker_that_keeps_dying(tmp_path, reference, monkeypatch):
    shutil.copytree(reference, tmp_path / "out")
    monkeypatch.setattr(jobs, "compile_", sys.exit)
    path = write(tmp_path, SMALL.replace("[2, 2]", "[2, 1]"))
    with pytest.raises(
        InternalError, match=r"compiling Cijk\w+MT16x8x4\w+ for gfx90a failed\n.*died"
    ):
        gemm.build(path, tmp_path / "out", jobs=1)
    assert contents(tmp_path / "out") == contents(reference)


def test_a_worker_with_another_compiler():
    with pytest.raises(InternalError, match="Install the same everywhere"):
        jobs.compile_(jobs.Job("kernel", "gfx906", "another", ""))


def test_folders_that_are_refused(tmp_path):
    path = write(tmp_path, SMALL)
    with open_store(tmp_path / "out"), pytest.raises(ArtifactError, match="another build is"):
        gemm.build(path, tmp_path / "out")
    with pytest.raises(ArtifactError, match="cannot write the library"):
        gemm.build(path, path)
    write(tmp_path, "{}", "index.json")
    with pytest.raises(ArtifactError, match="that is not a GEMM library's"):
        gemm.build(path, tmp_path)


def test_the_benchmark():
    result = gemm_build.measure(2, jobs=1)
    assert result.kernels == 3 and result.cpu_seconds > 0 and result.worker_bytes > 10e6
