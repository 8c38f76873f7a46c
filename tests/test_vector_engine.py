"""The target `ve` as a user meets it."""

import re

import numpy as np
import onnx
import pytest

import treadle
from benchmarks.vector_engine import SYMBOLS, undefined_symbols
from tests.support import needs, networks
from tests.support.graphs import artifact_of, assert_close, model_of, normal, weights
from tests.support.schedules import matmul, whole_numbers
from treadle import te
from treadle.codegen.backend import compile_function
from treadle.driver.options import Options, target_of
from treadle.graph import ops
from treadle.graph.evaluator import evaluate
from treadle.module import Module
from treadle.plan.program import plan
from treadle.targets import parse_target

CBLAS = "llvm -mtriple=ve-linux -libs=cblas"


@pytest.fixture(scope="module")
def network():
    return networks.both()


def test_a_library_needs_only_the_listed_symbols_and_its_link_command_is_given(network, tmp_path):
    needs.tool("readelf", "binutils")
    module = Module(artifact_of(network[0], "llvm -mtriple=ve-linux", "fast"))
    with pytest.warns(UserWarning, match=r"Link it with: ncc -shared -o \S*libmodel.so"):
        export = module.export_library(tmp_path / "libmodel.so")
    assert undefined_symbols(export.library) == SYMBOLS


def test_every_kernel_is_vector_code_and_products_are_packed(network):
    target = parse_target("ve")
    families = set()
    for kernel in plan(network[0], target, "fast").functions[1:]:
        assembly = compile_function(kernel, target, "fast", want_text=True).assembly
        families.add(family := kernel.name.rpartition("_")[0])
        is_product = family in ("matmul", "conv", "attention")
        assert re.search(r"\tpvfmad\b" if is_product else r"\tvf(add|mad|cmp)\.s", assembly), family
    assert families >= {"matmul", "conv", "attention", "softmax", "normalize", "generic_pool"}


@pytest.mark.parametrize(
    "options",
    [Options(CBLAS), Options("ve", debug=True), Options("ve", vectorize=False)],
    ids=["cblas", "debug", "scalar"],
)
def test_each_kind_of_build_runs_in_the_simulator(options, capfd):
    def layer(x):
        return ops.normalize(ops.matmul(x, weights(30, 8)), 1, 1e-5, centered=True)

    inputs = {"x0": normal(2, 30)}
    model = model_of(layer, *inputs.values())
    expected = evaluate(model, inputs)
    module = Module(artifact_of(model, target_of(options)), device="sim")
    for name, found in module.run(inputs).items():
        assert_close(found, expected[name])
    counts = module.device.counts
    assert any(name.startswith("cblas") for name in counts) == (options.target == CBLAS)
    assert ("treadle: kernel matmul" in capfd.readouterr().err) == options.debug
    assert (module.device.total.vector_share > 0.5) == options.vectorize


def test_a_saved_model_runs_only_in_the_simulator(tmp_path):
    text = '<ir_version: 8, opset_import: ["" : 17]> g (float[n] x) => (float[n] y) { y = Exp(x) }'
    treadle.compile(onnx.parser.parse_model(text), target="ve").save(tmp_path / "m.trd")
    with pytest.raises(treadle.ArtifactError, match=r"built for 've'.*Use the device 'sim'"):
        treadle.load(tmp_path / "m.trd")
    with pytest.raises(treadle.TargetError, match="Use the device 'sim'"):
        treadle.load(tmp_path / "m.trd", device="sim:check")
    module, x = treadle.load(tmp_path / "m.trd", device="sim"), np.linspace(-5, 5, 700, dtype="f4")
    assert module.threads == 8
    np.testing.assert_allclose(module.run({"x": x})["y"], np.exp(x), rtol=3e-7)


def test_a_schedule_is_built_and_simulated():
    s, A, B, C = matmul(9, 300, 5)
    (i, j), (k,) = C.op.axis, C.op.reduce_axis
    s[C].reorder(i, k, j)
    s[C].vectorize(j)
    s[C].parallel(i)
    f = treadle.build(s, [A, B, C], target="ve", device="sim")
    a, b, c = whole_numbers(9, 5), whole_numbers(5, 300), np.zeros((9, 300), np.float32)
    f(a, b, c)
    np.testing.assert_array_equal(c, a @ b)
    assert (f.device.total.vector_flops, f.device.total.scalar_flops) == (2 * 9 * 300 * 5, 0)


def test_a_gather_outside_its_array_is_reported():
    X, I = te.placeholder((8,), name="X"), te.placeholder((4,), "int64", name="I")  # noqa: E741
    Y = te.compute((4,), lambda i: X[I[i]], "Y")
    s = te.create_schedule(Y.op)
    s[Y].vectorize(Y.op.axis[0])
    for is_checked, error, message in (
        (True, treadle.InputError, "a read is outside X"),
        (False, treadle.SimulationError, "4 bytes at byte 32 of a buffer of 32"),
    ):
        f = treadle.build(s, [X, I, Y], target="ve", device="sim", bounds_checks=is_checked)
        with pytest.raises(error, match=message):
            f(np.zeros(8, np.float32), np.array([0, 7, 8, 1]), np.zeros(4, np.float32))
