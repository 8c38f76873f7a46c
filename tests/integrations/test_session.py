"""`treadle.InferenceSession`, beside ONNX Runtime's."""

import gc
from contextlib import nullcontext

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

import treadle
from tests.support.drivers import StandIn, build_library
from tests.support.linear import linear
from treadle.targets import installed, parse_target

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
X = np.random.default_rng(0).random((3, 30), np.float32)


@pytest.fixture
def path(tmp_path):
    model = linear()
    model.ir_version, model.model_version = 8, 7
    model.producer_name, model.domain, model.doc_string = "loom", "org.example", "One layer."
    helper.set_model_props(model, {"author": "nobody"})
    graph = model.graph
    graph.input.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, [30, 40]))
    graph.node.append(helper.make_node("ArgMax", ["y"], ["best"], axis=1))
    graph.output.append(helper.make_tensor_value_info("best", TensorProto.INT64, ["rows", 1]))
    onnx.save(model, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def describe(session):
    sides = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    meta = session.get_modelmeta()
    return (
        [[(each.name, each.type, each.shape) for each in side] for side in sides],
        {name: getattr(meta, name) for name in dir(meta) if not name.startswith("_")},
        session.get_providers(),
    )


def test_it_answers_as_onnx_runtime_does(path):
    ours, theirs = (
        engine.InferenceSession(path, providers=["CPUExecutionProvider"])
        for engine in (treadle, onnxruntime)
    )
    assert describe(ours) == describe(theirs)
    for names, feed in [
        (None, {"x": X}),
        (["best", "y"], {"x": X.tolist()}),
        (["y"], {"x": X, "w": -np.ones((30, 40), np.float32)}),
    ]:
        for actual, expected in zip(ours.run(names, feed), theirs.run(names, feed), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-5, strict=True)


def test_options_set_the_threads_and_fix_dimensions(path):
    options = treadle.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = 3, 5
    options.add_free_dimension_override_by_name("rows", 3)
    session = treadle.InferenceSession(path.read_bytes(), sess_options=options)
    assert session.module.threads == 3
    assert session.get_inputs()[0].shape == list(session.module.inputs[0].shape) == [3, 30]
    options.execution_mode = treadle.ExecutionMode.ORT_PARALLEL
    assert treadle.InferenceSession(path, options).module.threads == 5
    with pytest.raises(AttributeError):
        options.intra_op_threads = 2


@pytest.fixture
def drivers(tmp_path, monkeypatch):
    """Stand-ins for both vendors' libraries. `STAND_IN_CHIP` gives them a GPU."""
    build_library(cuda := tmp_path / "libcuda.so.1", "nvidia")
    build_library(tmp_path / "lib/libamdhip64.so", "amd")
    monkeypatch.setattr(installed, "CUDA_LIBRARIES", [str(cuda)])
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    return cuda


@pytest.mark.parametrize(
    ("provider", "chip"),
    [("CoreML", None), ("CUDA", None), ("CUDA", "sm_61"), ("ROCM", None), ("ROCM", "gfx700")],
)
def test_a_missing_provider_gets_onnx_runtimes_warning(path, drivers, monkeypatch, provider, chip):
    """It is missing too if only the kernel knows the GPU, or if the chip is too old."""
    monkeypatch.setattr(installed, "_amd_chips_in_kernel", lambda root: ["gfx906"])
    if chip:
        monkeypatch.setenv("STAND_IN_CHIP", chip)
    providers, said = [(f"{provider}ExecutionProvider", {"device_id": 1}), CPU], []
    for engine in (onnxruntime, treadle):
        with pytest.warns(UserWarning) as caught:
            session = engine.InferenceSession(path, providers=providers)
        said.append(str(caught[0].message).replace("AzureExecutionProvider, ", ""))
        assert session.get_providers() == [CPU]
    assert said[0] == said[1] and caught[0].filename == __file__


def test_listing_providers_does_not_start_a_driver(drivers, monkeypatch):
    monkeypatch.setenv("STAND_IN_CHIP", "sm_80")
    stand_in = StandIn(drivers, parse_target("sm_80"))
    assert treadle.get_available_providers()[0] == CUDA
    assert not stand_in.calls


@pytest.mark.parametrize("failing", [{}, {"load": 222}, {"allocate": 2}], ids=str)
def test_a_gpu_that_cannot_take_the_model_is_passed_over(path, drivers, monkeypatch, failing):
    monkeypatch.setenv("STAND_IN_CHIP", "sm_80")
    kernels = treadle.compile(path, "sm_80")._artifact.kernels
    stand_in = StandIn(drivers, parse_target("sm_80"), kernels)
    stand_in.failing = failing
    warning = pytest.warns(UserWarning, match=f"(?s)Failed to create {CUDA}.*back to {CPU}")
    with warning if failing else nullcontext():
        session = treadle.InferenceSession(path, providers=[CUDA, CPU])
    assert session.get_providers() == [CPU if failing else CUDA]
    expected = onnxruntime.InferenceSession(path).run(["y"], {"x": X})
    np.testing.assert_allclose(session.run(["y"], {"x": X}), expected, rtol=1e-5)
    del session
    gc.collect()  # while the stand-in can still answer
    assert (stand_in.complaints, stand_in.retained) == ([], 0)


def test_mistakes(path):
    session = treadle.InferenceSession(path)
    with pytest.raises(treadle.InputError, match="no output 'z'"):
        session.run(["z"], {"x": X})
    with pytest.raises(treadle.InputError, match="'x' is not an array"):
        session.run(None, {"x": [[1], [2, 3]]})
    with pytest.raises(treadle.InputError, match=r"Give a treadle\.SessionOptions"):
        treadle.InferenceSession(path, onnxruntime.SessionOptions())
