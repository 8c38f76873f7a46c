"""I/O binding: on the CPU against ONNX Runtime's own, and on a stand-in GPU."""

import gc

import numpy as np
import onnxruntime
import pytest

import treadle
from tests.frontends.onnx.node_cases import assert_same
from tests.frontends.onnx.texts import parse
from tests.support.drivers import StandIn, build_library
from tests.support.foreign import Foreign
from tests.support.graphs import assert_close, normal
from tests.support.linear import BIAS, WEIGHTS, linear
from treadle.integrations import io_binding
from treadle.targets import installed, parse_target

MODEL, X = linear().SerializeToString(), normal(3, 30)
Y = X @ WEIGHTS + BIAS


def use(ort, session, device, number=0):
    """Each way to bind an output. Gives what was seen."""
    x = ort.OrtValue.ortvalue_from_numpy(np.zeros_like(X), device, number)
    y = ort.OrtValue.ortvalue_from_shape_and_type([3, 40], np.float32, device, number)
    x.update_inplace(X)
    binding, seen = session.io_binding(), []
    binding.bind_input("x", device, number, np.float32, x.shape(), x.data_ptr())
    for bind in (
        lambda: binding.bind_output("y"),
        lambda: binding.bind_output("y", device, number),
        lambda: binding.bind_ortvalue_output("y", y),
        lambda: binding.bind_output("y", device, number, np.float32, [3, 40], y.data_ptr()),
    ):
        binding.clear_binding_outputs()
        bind()
        session.run_with_iobinding(binding)
        [found] = binding.get_outputs()
        assert_close(binding.copy_outputs_to_cpu()[0], Y)
        seen.append((found.device_name(), found.data_ptr() == y.data_ptr()))
    [found] = session.run_with_ort_values(["y"], {"x": x})
    for each in (found, y):
        assert_close(each.numpy(), Y)
    return [*seen, (found.device_name(), found.data_type(), found.shape(), found.element_type())]


def test_it_answers_as_onnx_runtime_does():
    ours, theirs = (use(ort, ort.InferenceSession(MODEL), "cpu") for ort in (treadle, onnxruntime))
    assert ours == theirs


def test_tensors_stay_on_the_sessions_gpu(tmp_path, monkeypatch):
    build_library(path := tmp_path / "libcuda.so.1", "nvidia")
    monkeypatch.setattr(installed, "CUDA_LIBRARIES", [str(path)])
    monkeypatch.setenv("STAND_IN_CHIP", "sm_80")
    driver = StandIn(path, parse_target("sm_80"), treadle.compile(MODEL, "sm_80")._artifact.kernels)
    driver.chips *= 2
    session = treadle.InferenceSession(
        MODEL, providers=[("CUDAExecutionProvider", {"device_id": 1})]
    )
    *bound, last = use(treadle, session, "cuda", 1)
    assert bound == [("cpu", False), ("cuda", False), ("cuda", True), ("cuda", True)]
    assert last[0] == "cuda" and driver.used == {1}

    binding, before = session.io_binding(), driver.calls.copy()
    binding.bind_input("x", "cuda", 1, 1, X.shape, Foreign(driver, X, device=1).address)
    binding.bind_output("y", "cuda", 1)
    session.run_with_iobinding(binding)
    assert not driver.pending and not (driver.calls - before).keys() & {
        "upload",
        "download",
        "copy",
    }
    assert_close(binding.copy_outputs_to_cpu()[0], Y)
    del session, binding
    io_binding._gpu.cache_clear()
    gc.collect()  # while the stand-in can still answer
    assert (driver.complaints, driver.leaks()) == ([], [])


def test_mistakes():
    session, other = (treadle.InferenceSession(MODEL) for _ in range(2))
    binding, value = session.io_binding(), treadle.OrtValue.ortvalue_from_numpy(X.copy())
    for mistake, message in [
        (lambda: session.run_with_iobinding(binding), "no output is bound"),
        (lambda: other.run_with_iobinding(binding), "another session's"),
        (lambda: binding.bind_output("z"), "no output 'z'"),
        (lambda: binding.bind_output("y", "npu"), "device type is 'npu'"),
        (lambda: binding.bind_output("y", buffer_ptr=64), "element_type and shape"),
        (lambda: binding.bind_input("x", "cpu", 0, np.float32, [3, 30], 0), "the address 0"),
        (lambda: value.update_inplace(X[0]), "of the same kind"),
    ]:
        with pytest.raises(treadle.InputError, match=message):
            mistake()


def test_a_sequence_passes_from_run_to_run():
    first = parse("(float[n] x) => (seq(float[?]) s) { s = SequenceConstruct(x, x) }")
    second = parse(
        "(seq(float[?]) s, float[n] x) => (seq(float[?]) t) { t = SequenceInsert(s, x) }"
    )
    seen = []
    for ort in onnxruntime, treadle:
        makes, extends = (ort.InferenceSession(x.SerializeToString()) for x in (first, second))
        (s,) = makes.run_with_ort_values(None, {"x": ort.OrtValue.ortvalue_from_numpy(X[0])})
        binding = extends.io_binding()
        binding.bind_ortvalue_input("s", s)
        binding.bind_cpu_input("x", Y[0])
        binding.bind_output("t")
        extends.run_with_iobinding(binding)
        (t,) = binding.get_outputs()
        seen.append([(x.data_type(), x.is_tensor(), x.is_tensor_sequence()) for x in (s, t)])
        assert_same(binding.copy_outputs_to_cpu(), [[X[0], X[0], Y[0]]])
    assert seen[0] == seen[1]
    with pytest.raises(treadle.InputError, match="not a tensor"):
        t.numpy()
