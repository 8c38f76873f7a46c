"""What happens at the ends of memory, disk and patience, and with names that look like code."""

import os
import resource
import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest

import treadle
from benchmarks import growth
from tests.frontends.onnx.engines import compiled
from tests.frontends.onnx.texts import parse
from tests.support.linear import BIAS, WEIGHTS, linear
from treadle.driver.compiler import build
from treadle.driver.options import Options
from treadle.frontends.source import open_source

COMMAND = [sys.executable, "-m", "treadle"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path


def files_in(folder):
    """But for the cache's single functions, each of which is whole by itself."""
    return [path.name for path in folder.rglob("*") if path.is_file() and path.suffix != ".object"]


def filled(*shape):
    return parse(
        f"(float x) => (y) <int64[2] shape = {{{', '.join(map(str, shape))}}}> "
        "{ zeros = ConstantOfShape(shape) rows = Softmax(zeros) y = Add(rows, x) }"
    )


def test_a_huge_constant_is_not_folded_and_its_run_is_an_error():
    run = compiled(filled(2**23, 2**23))
    with pytest.raises(treadle.Error, match="out of memory"):
        run({"x": np.float32(1)})
    with pytest.raises(treadle.ModelError, match=r"more than 2\^48 elements"):
        compiled(filled(2**40, 2**40))


def test_a_cycle_is_refused():
    with pytest.raises(treadle.ModelError, match="has a cycle"):
        compiled(parse("(float x) => (y) { y = Add(x, z) z = Neg(y) }"))


def test_deep_nesting_is_refused():
    body = "y = Identity(c)"
    for _ in range(9):
        body = f"y = If(c) <then_branch = a() => (y) {{ {body} }}, else_branch = b() => (c) {{}}>"
    with pytest.raises(treadle.ModelError, match="nested more than 8 deep"):
        compiled(parse(f"(bool c) => (y) {{ {body} }}"))


def test_offsets_beyond_31_bits(tmp_path):
    """The input is a sparse file, of which the model reads one element in each row."""
    x = np.memmap(tmp_path / "sparse", np.uint8, "w+", shape=(5, 2**30))
    x[:, -1] = range(1, 6)
    run = compiled(parse("(uint8[n, m] x) => (y) <int64 i = {-1}> { y = Gather<axis = 1>(x, i) }"))
    assert run({"x": x})["y"].tolist() == [1, 2, 3, 4, 5]


def test_names_stay_text(folder):
    name = '"}\n@evil = global i8 0 ; */ ../../\\ {0} %s 名'
    model = linear()
    gemm, x = model.graph.node[1], model.graph.input[0]
    gemm.name = gemm.input[0] = x.name = x.type.tensor_type.shape.dim[0].dim_param = name
    built = build(open_source(model), Options(), dump=["ll"])
    assert "\n@evil" not in built.dumps["ll"]
    y = treadle.Module(built.artifact).run({name: np.ones((2, 30), np.float32)})["y"]
    np.testing.assert_allclose(y[1], WEIGHTS.sum(0) + BIAS, rtol=1e-6)
    assert len(files_in(folder)) == 1


def test_a_disk_without_room_is_an_error(folder):
    onnx.save(linear(), "model.onnx")
    done = subprocess.run(
        [*COMMAND, "compile", "model.onnx"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000)),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, files_in(folder)) == (1, ["model.onnx"])
    assert done.stderr.startswith("cannot write") and "has room" in done.stderr


def test_ctrl_c_stops_the_workers_and_leaves_no_file(folder):
    command = [*COMMAND, "compile", "zoo:squeezenet1.1"]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        start_new_session=True,
        # A shell's background job ignores the signal, and its children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        # The weights are written while the workers compile.
        while not any(draft.stat().st_size for draft in folder.glob("cache/*.tmp")):
            assert process.poll() is None
            time.sleep(0.005)
        os.killpg(process.pid, signal.SIGINT)
        assert b"Traceback" not in process.stderr.read()
    assert (process.returncode, files_in(folder)) == (130, [])
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)


def test_memory_stays_flat_over_many_runs_and_loads():
    over_runs, over_loads = growth.long_use()
    assert over_runs < 512 and over_loads < 2048
