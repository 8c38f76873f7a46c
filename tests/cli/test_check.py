"""`treadle check` finds planted faults, and says where they are."""

import re

import numpy as np
import onnx
import pytest

from tests.frontends.onnx.texts import parse
from tests.graph.test_packing import IDS, tied
from tests.support import faults
from treadle.graph import ops, passes
from treadle.graph.nodes import Elementwise
from treadle.ir import expr as ex

pytestmark = pytest.mark.usefixtures("workshop")


@pytest.mark.parametrize("target", ["cpu", "gfx906 --device sim", "sm_80 --device sim", "ve"])
def test_the_first_wrong_kernel_is_named(treadle, monkeypatch, target):
    faults.plant(monkeypatch, "right", faults.off_by_one)
    out = treadle(f"check net.onnx --target {target} --input-shapes x:[2,3,6,6]", status=1).out
    assert re.search(r"first kernel that differs is \w+, launch 3 of \d+\.\n  Nodes: +right\n", out)
    assert "576 of the 576 elements of [2,8,6,6], within [0:2,0:8,0:6,0:6]" in out
    actual, expected = map(float, re.search(r"Worst: +(\S+) for (\S+)", out).groups())
    assert actual - expected == pytest.approx(1, abs=1e-4)
    assert "No kernel makes a NaN" in out


def test_the_place_of_one_wrong_element_in_a_strided_tensor(treadle, monkeypatch):
    x = np.zeros((2, 3, 6, 6), np.float32)
    x[1, :, 4, 2] = 1
    np.savez("in.npz", x=x)
    faults.plant(monkeypatch, "left", lambda element: ex.mul(element, 2))
    out = treadle("check net.onnx -i in.npz", status=1).out
    assert (
        "4 of the 288 elements of [2,4,6,6], within [1:2,0:4,4:5,2:3]" in out and "MISMATCH" in out
    )
    treadle("check net.onnx -i in.npz --tolerance 100")


def test_the_first_nan(treadle, monkeypatch):
    x = np.ones((1, 3, 6, 6), np.float32)
    x[0, 1, 2, 3] = np.nan
    np.savez("in.npz", x=x)
    out = treadle("check net.onnx -i in.npz").out
    assert re.search(
        r"first NaN is at \[0,0,2,3\] in \w+, launch 1 .*\n.*stem.*\n.*has it too", out
    )

    faults.plant(monkeypatch, "left", faults.not_a_number)
    out = treadle("check net.onnx --math strict", status=1).out
    assert re.search(r"first NaN is at \[0,0,0,0\] in \w+, launch 2 .*\n  Nodes: +left\n$", out)


def test_a_wrong_rewrite_is_named_and_can_be_disabled(treadle, monkeypatch):
    def wrong(node):
        return ops.mul(*node.inputs) if node.op == Elementwise("div") else None

    monkeypatch.setattr(passes, "_REGROUPINGS", {"reciprocal": wrong})
    assert "change in the pass regroup" in treadle("check net.onnx", status=1).out
    treadle("check net.onnx --disabled-pass reciprocal")


def test_integer_products_are_not_blamed_for_a_later_fault(treadle, monkeypatch):
    weights = np.random.default_rng(0).integers(-127, 128, (64, 16), np.int8)
    body = "sums = MatMulInteger(x, w) real = Cast<to = 1>(sums) y = ReduceMax<axes = [1]>(real)"
    signature = "(uint8[4, 64] x) => (float[4, 1] y)"
    onnx.save(faults.model_from(signature, body, w=weights), "int8.onnx")
    faults.plant(monkeypatch, "y", lambda element: ex.mul(element, 2))
    assert re.search(r"launch 2 of 2\.\n  Nodes: +y\n", treadle("check int8.onnx", status=1).out)


def test_a_chain_of_convolutions_is_one_kernel(treadle, monkeypatch):
    body = "wide = Conv(x, w1) deep = Conv<group = 32>(wide, w2) y = Conv(deep, w3)"
    shapes = {"w1": (32, 8, 1, 1), "w2": (32, 1, 3, 3), "w3": (8, 32, 1, 1)}
    weights = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    signature = "(float[1, 8, 130, 130] x) => (float[1, 8, 128, 128] y)"
    onnx.save(faults.model_from(signature, body, **weights), "chain.onnx")
    faults.plant(monkeypatch, "y", faults.off_by_one)
    out = treadle("check chain.onnx", status=1).out
    assert re.search(r"differs is depthwise_chain_\d, .*\n  Nodes: +wide, deep, y\n", out)


def test_a_fault_inside_a_branch(treadle, monkeypatch):
    body = """y = If(c) <
        then_branch = a () => (float[8] p) { p = Exp(x) },
        else_branch = b () => (float[8] q) { q = Neg(x) }>"""
    onnx.save(faults.model_from("(bool c, float[8] x) => (float[8] y)", body), "if.onnx")
    faults.plant(monkeypatch, "p", faults.off_by_one)
    out = treadle("check if.onnx --fill-mode ones", status=1).out
    assert "inside a node of the kind If" in out and "8 of the 8 elements" in out


def test_the_cost_of_rounded_weights_is_reported(treadle):
    onnx.save(tied(), "tied.onnx")
    np.savez("in.npz", **IDS)
    out = treadle("check tied.onnx -i in.npz --weights q4").out
    error, cosine = map(float, re.search(r"q4 costs.*\n.*\n\W*y +(\S+) +(\S+)", out).groups())
    assert 0.05 < error < 0.25 and 0.98 < cosine < 0.997


@pytest.mark.parametrize(("column", "is_fragile"), [("0, 0, 0", True), ("3, 1, 2", False)])
def test_the_sign_of_a_sum_that_is_zero_but_for_rounding(treadle, column, is_fragile):
    graph = f"""(float[40, 3] x) => (float[] y)
        <float[2, 3] rows = {{1, 2, 3, {column}}}, float zero = {{0}}> {{
        w = Transpose(rows)  bins = MatMul(x, w)
        real, imaginary = Split<axis=1, num_outputs=2>(bins)
        side = Greater(imaginary, zero)  turned = Neg(real)  y = Where(side, real, turned) }}"""
    onnx.save(parse(graph), "phase.onnx")
    out = treadle("check phase.onnx").out
    named = re.search(r"fragile.*\n  Nodes: +side\n.* of its 40 elements.* 'y'", out)
    assert named if is_fragile else "fragile" not in out


@pytest.mark.parametrize("command", ["run", "check"])
@pytest.mark.parametrize(
    ("graph", "shape"),
    [
        ("(float[b, 3] x, float[n] z) => (float[] y) { y = Squeeze(x) }", "[3]"),
        ("(float[n, 3] x, float[n] z) => (float[] y) { y = Neg(x) }", "[1,3]"),
        ("(float[] x, float[n] z) => (float[] y) { y = Neg(x) }", "[1,3]"),
    ],
)
def test_a_model_that_is_compiled_for_the_shapes_of_its_inputs(treadle, command, graph, shape):
    onnx.save(parse(graph), "open.onnx")
    np.savez("in.npz", x=np.ones((1, 3), np.float32), z=np.ones(2, np.float32))
    assert shape in treadle(f"{command} open.onnx -i in.npz").out
