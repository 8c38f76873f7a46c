"""Debug builds: the trace, the bounds checks, and what gdb and perf see."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.support import c_programs, needs, networks
from tests.support.graphs import artifact_of, assert_close, model_of, normal, weights
from tests.support.native import Native
from treadle.errors import InternalError
from treadle.graph import builder, ops
from treadle.ir import bounds
from treadle.ir.parser import parse
from treadle.module import Module
from treadle.plan import shared
from treadle.targets import parse_target

DEBUG = replace(parse_target("cpu"), debug=True)
X = normal(4, 8)


@pytest.fixture(autouse=True)
def perf_map():
    path = Path(f"/tmp/perf-{os.getpid()}.map")
    yield path
    path.unlink(missing_ok=True)


def dense(x):
    with builder.sourced("MatMul 'dense\x1b%s'"):
        return ops.matmul(x, weights(8, 16))


def test_no_perf_map_is_written_unless_it_is_asked_for(perf_map, monkeypatch):
    monkeypatch.delenv("TREADLE_PERF_MAP", raising=False)
    Module(artifact_of(model_of(dense, X), DEBUG)).run({"x0": X})
    assert not perf_map.exists()


def test_right_kernels_pass_and_are_traced(capfd, perf_map, monkeypatch):
    monkeypatch.setenv("TREADLE_PERF_MAP", "1")
    model, inputs, expected = networks.both()
    artifact = artifact_of(model, DEBUG)
    for name, found in Module(artifact, threads=3).run(inputs).items():
        assert_close(found, expected[name])
    kernels = [site.kernel for site in artifact.manifest.sites]
    assert re.findall(r"treadle: kernel (\w+) \(node\)\n", capfd.readouterr().err) == kernels
    assert set(kernels) < {line.split()[2] for line in perf_map.read_text().splitlines()}


def test_a_bad_access_names_its_kernel_and_node(monkeypatch, tmp_path):
    whole = shared.bytes_spanned
    monkeypatch.setattr(shared, "bytes_spanned", lambda g, x: whole(g, x) - 4 * (x.node is None))
    module = Module(artifact_of(model_of(dense, X), DEBUG))
    message = r"kernel matmul_0 (MatMul 'dense\x1b%s') went out of bounds: it asked for bytes "
    message += "124 to 127 of a block of 124 bytes."
    with pytest.raises(InternalError, match=re.escape(message)):
        module.run({"x0": X})
    library = module.export_library(tmp_path / "libmodel.a").library
    done = subprocess.run(c_programs.driver(DEBUG, library, [X], 1), capture_output=True, text=True)
    assert (done.returncode, done.stderr.splitlines()[-1]) == (3, message)


@pytest.mark.parametrize(
    ("statement", "fault"),
    [
        ("store(x, 6, f32x4(1), mask=active(2, 4))", None),
        ("store(x, 9, f32x4(1), mask=active(0, 4))", None),
        ("store(x, 6, f32x4(1), mask=active(3, 4))", [24, 35]),
        ("store(address(x, 2), -3, f32(1))", [-4, -1]),
        ("store(x, 0, gather(x, ramp(0, 3, 4)))", [0, 39]),
        ("while load(x, 8) < f32(0):\n        store(x, 0, f32(1))", [32, 35]),
    ],
)
def test_only_active_lanes_are_checked(statement, fault):
    (function,) = parse(f"def run(x: global_f32):\n    {statement}\n")
    x, record = np.zeros(8, np.float32), np.zeros(4, np.int64)
    native = Native([bounds.checked(function, ()), bounds.reporter()])
    native.call("run", x, x.ctypes.data, x.nbytes, record)
    assert record.tolist() == ([*fault, 32, 1] if fault else [0] * 4)


def backtrace(function, command):
    steps = (
        "set debuginfod enabled off",
        "set breakpoint pending on",
        f"break '{function}'",
        "run",
        "bt",
    )
    gdb = [needs.tool("gdb"), "-nx", "-batch", *(word for s in steps for word in ("-ex", s))]
    done = subprocess.run([*gdb, "--args", *command], capture_output=True, text=True, timeout=60)
    return re.findall(r"^#\d+ .* in (\S+) \(", done.stdout, re.MULTILINE)


def test_gdb_stops_in_a_kernel(tmp_path):
    module = Module(artifact_of(model_of(dense, X), DEBUG))
    library = module.export_library(tmp_path / "libmodel.so").library
    frames = backtrace("model.matmul_0", c_programs.driver(DEBUG, library, [X], 1))
    assert (frames[0], frames[-2:]) == ("model.matmul_0", ["model_run", "main"])

    module.save(tmp_path / "model.trd")
    program = (
        "import sys, numpy, treadle; module = treadle.load(sys.argv[1], threads=1);"
        "module.run({'x0': numpy.ones((4, 8), 'f')})"
    )
    frames = backtrace("matmul_0", [sys.executable, "-c", program, tmp_path / "model.trd"])
    assert frames[0] == "matmul_0"
    assert "treadle_run" in frames
