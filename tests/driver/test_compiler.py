"""`treadle.compile`, as a program calls it."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import treadle
from tests.frontends.onnx.texts import parse
from tests.support.graphs import assert_close, normal
from tests.support.linear import linear
from tests.support.needs import missing
from treadle.artifact import cache
from treadle.codegen.processes import Process
from treadle.driver import compilation
from treadle.targets import host

#: tests/fixtures/format1.trd is this model for x86-64-v2, and is never built again.
EMBEDDING = """(int64[batch, tokens] ids) => (float[batch, tokens, 3] y)
    <float[4, 2] table = {1, 2, -3, 4, 5, -6, 0.5, 0}, float[2, 3] w = {1, 0, -1, 2, 1, 0.5}> {
    rows = Gather(table, ids)  product = MatMul(rows, w)  y = Relu(product) }"""
TABLE = np.array([[1, 2], [-3, 4], [5, -6], [0.5, 0]], np.float32)
ROWS = np.maximum(TABLE @ np.array([[1, 0, -1], [2, 1, 0.5]], np.float32), 0)


@pytest.fixture(scope="module")
def module():
    return treadle.compile(parse(EMBEDDING), threads=2)


def check_lookup(module, seed):
    ids = np.random.default_rng(seed).integers(-4, 4, (1 + seed % 3, 1 + seed * 97))
    assert_close(module.run({"ids": ids})["y"], ROWS[ids])


def test_an_index_out_of_range_leaves_the_module_usable(module):
    with pytest.raises(treadle.InputError, match=r"'rows': index 1000000000 .* \[-4, 3\]"):
        module.run({"ids": np.array([[1, 10**9]])})
    check_lookup(module, 5)


def test_python_threads_share_a_module(module):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check_lookup, [module] * 100, range(100)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_module_works_after_fork(module):
    check_lookup(module, 50)
    child = multiprocessing.get_context("fork").Process(target=check_lookup, args=(module, 60))
    child.start()
    child.join()
    assert child.exitcode == 0


def test_the_cache_tells_models_and_options_apart(monkeypatch, tmp_path):
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path))
    model, x = parse("(float[n] x) => (float[n] y) { y = Neg(x) }"), normal(5)
    treadle.compile(model)
    treadle.compile(model, math="strict")
    assert treadle.compile(model, input_shapes={"x": (np.int64(5),)}).inputs[0].shape == (5,)
    model.graph.node[0].op_type = "Abs"
    treadle.compile(model)
    assert cache.info().entries == 4
    monkeypatch.setattr(compilation, "Workers", None)
    hit = treadle.compile(model.SerializeToString(), threads=1)
    assert_close(hit.run({"x": x})["y"], np.abs(x))


def test_what_is_compiled_while_planning_is_what_the_artifact_needs(monkeypatch):
    names, ask = [], Process.ask

    def noting(process, call):
        names.append((compiled := ask(process, call)).name)
        return compiled

    monkeypatch.setattr(Process, "ask", noting)
    treadle.compile(parse("(float[n, 37] x, float[37, m] w) => (y) { y = MatMul(x, w) }"))
    assert "matmul_0" in names and len(names) == len(set(names))


def test_compiling_again_gives_the_same_bytes(module, monkeypatch, tmp_path):
    monkeypatch.setenv("TREADLE_CACHE_BYTES", "0")
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path / "cache"))
    module.save(tmp_path / "first.trd")
    treadle.compile(parse(EMBEDDING)).save(tmp_path / "second.trd")
    assert (tmp_path / "first.trd").read_bytes() == (tmp_path / "second.trd").read_bytes()


def test_an_artifact_of_format_1_still_runs():
    if host.architecture().name != "x86-64":
        missing("needs an x86-64 processor")
    check_lookup(treadle.load(Path(__file__).parents[1] / "fixtures" / "format1.trd"), 7)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"math": "quick"}, treadle.InputError, "Use 'strict', 'default' or 'fast'"),
        ({"precision": "f16"}, treadle.TargetError, "cannot lower a model's precision"),
        ({"precision": "int4"}, treadle.InputError, "Use 'f32'"),
        ({"input_shapes": {"ids": [1.5, 2]}}, treadle.InputError, "whole numbers"),
        ({"input_shapes": "ids:[1,2]"}, treadle.InputError, "whole numbers"),
        ({"target": "x86-65-v3"}, treadle.TargetError, "x86-64-v3"),
        ({"device": "sim"}, treadle.TargetError, "device 'sim'"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        treadle.compile(parse(EMBEDDING), **options)


def test_every_public_name_resolves():
    assert all(getattr(treadle, name) for name in treadle.__all__)
    assert not hasattr(treadle, "compile_model")


def test_bf16_without_the_instruction_says_so_and_keeps_f32(caplog):
    module = treadle.compile(linear(), "x86-64-v2", precision="bf16")
    assert "will not be faster" in caplog.text
    x = np.ones((2, 30), np.float32)
    expected = treadle.compile(linear(), "x86-64-v2").run({"x": x})
    np.testing.assert_equal(module.run({"x": x}), expected)
