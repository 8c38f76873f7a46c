"""`treadle.InferenceSession`, beside ONNX Runtime's."""

import gc
import json
import queue
import threading
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

import treadle
from tests.frontends.onnx.texts import parse
from tests.support.drivers import StandIn, build_library
from tests.support.linear import BIAS, WEIGHTS, linear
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
    with pytest.raises(treadle.InputError, match="give providers by keyword"):
        treadle.InferenceSession(path, [CPU])
    with pytest.raises(treadle.InputError, match="Give a RunOptions"):
        session.run(None, {"x": X}, {"terminate": True})


def options_with_overrides(engine, path, by_name):
    """The caller must keep the value alive, for ONNX Runtime's sake."""
    model = linear()
    model.ir_version = 8
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    onnx.save(model, path)
    options, value = engine.SessionOptions(), engine.OrtValue.ortvalue_from_numpy(-WEIGHTS)
    options.intra_op_num_threads = 3
    options.execution_order = type(options.execution_order)(1)
    options.add_initializer("w", value)
    options.add_initializer("of another model", value)
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if by_name:
        options.add_free_dimension_override_by_name("rows", 3)
    else:
        options.add_free_dimension_override_by_denotation("data_batch", 3)
    return options, value


@pytest.mark.parametrize("by_name", [True, False])
@pytest.mark.parametrize("maker", [treadle, onnxruntime])
def test_overrides_take_effect_in_either_kind_of_options(path, maker, by_name):
    options, _kept = options_with_overrides(maker, path, by_name)
    reference, _also_kept = options_with_overrides(onnxruntime, path, by_name)
    ours = treadle.InferenceSession(path, options, disabled_optimizers=["ConstantFolding"])
    theirs = onnxruntime.InferenceSession(path, reference)
    assert ours.get_inputs()[0].shape == theirs.get_inputs()[0].shape == [3, 30]
    assert ours.module.threads == 3 and ours.get_session_options() is options
    for session in (ours, theirs):
        np.testing.assert_allclose(session.run(None, {"x": X})[0], BIAS - X @ WEIGHTS, atol=1e-3)


def test_a_branchs_initializer_is_replaced_beside_others_of_rare_types():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        g (bool c, float[2] x) => (float[2] y) {
            y = If(c) <
                then_branch = a () => (float[2] p) <float[2] w = {1, 2}> { p = Add(x, w) },
                else_branch = b () => (float[2] q) { q = Neg(x) }>
        }""")
    for kind in (TensorProto.BFLOAT16, TensorProto.INT4):
        model.graph.initializer.append(helper.make_tensor(f"unused {kind}", kind, [2], [1, 2]))
    options = onnxruntime.SessionOptions()
    options.add_initializer("w", value := onnxruntime.OrtValue.ortvalue_from_numpy(X[1, :2]))
    for engine in (onnxruntime, treadle):
        session = engine.InferenceSession(model.SerializeToString(), options)
        (y,) = session.run(None, {"c": np.array(True), "x": X[0, :2]})
        np.testing.assert_array_equal(y, X[0, :2] + value.numpy())


@pytest.mark.parametrize("maker", [treadle, onnxruntime])
@pytest.mark.parametrize(
    ("key", "value", "error"),
    [
        ("session.gqa_value_layout", "BNHS", treadle.InputError),
        ("ep.context_enable", "1", treadle.InputError),
        ("session.disable_cpu_ep_fallback", "1", treadle.Error),
    ],
)
def test_an_entry_that_matters_is_not_ignored(path, maker, key, value, error):
    options = maker.SessionOptions()
    with pytest.raises(RuntimeError):
        options.get_session_config_entry(key)
    with pytest.raises(error, match=f"{key}|fallback"):
        options.add_session_config_entry(key, value)
        treadle.InferenceSession(path, options)


@pytest.mark.parametrize("maker", [treadle, onnxruntime])
def test_external_initializers_are_refused(path, maker):
    options, value = maker.SessionOptions(), maker.OrtValue.ortvalue_from_numpy(-WEIGHTS)
    with pytest.raises(treadle.InputError, match="external"):
        options.add_external_initializers(["w"], [value])
        treadle.InferenceSession(path, options)


@pytest.mark.parametrize("maker", [treadle, onnxruntime])
def test_the_optimized_model_is_a_model(path, tmp_path, maker):
    options, expected = maker.SessionOptions(), onnxruntime.InferenceSession(path)
    for name, engine in [("saved.onnx", onnxruntime), ("saved.trd", treadle)]:
        options.optimized_model_filepath = str(tmp_path / name)
        treadle.InferenceSession(path, options)
        again = engine.InferenceSession(tmp_path / name)
        assert describe(again)[0][:2] == describe(expected)[0][:2]
        assert again.get_provider_options() == expected.get_provider_options()
        pairs = (each.run(["y"], {"x": X.tolist()}) for each in (again, expected))
        np.testing.assert_allclose(*pairs, rtol=1e-5)
    for model, name in [(path, "saved.ort"), (tmp_path / "saved.trd", "again.onnx")]:
        options.optimized_model_filepath = str(tmp_path / name)
        with pytest.raises(treadle.InputError, match="cannot write"):
            treadle.InferenceSession(model, options)
        assert not (tmp_path / name).exists()


@pytest.mark.parametrize("maker", [treadle, onnxruntime])
def test_a_profile_has_onnx_runtimes_form(path, tmp_path, maker):
    def events(engine, options):
        options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
        session = engine.InferenceSession(path, options)
        for _ in range(3):
            session.run(None, {"x": X})
        assert session.get_profiling_start_time_ns() > 0
        return json.loads(Path(session.end_profiling()).read_text())

    ours = events(treadle, maker.SessionOptions())
    assert len(list(tmp_path.glob("trace*"))) == 1
    theirs = events(onnxruntime, onnxruntime.SessionOptions())
    assert {frozenset(each) for each in ours} == {frozenset(each) for each in theirs}
    runs = [each["dur"] for each in ours if each["name"] == "model_run"]
    kernels = [each["dur"] for each in ours if each["cat"] == "Node"]
    assert len(runs) == 3 and kernels and len(kernels) % 3 == 0 and sum(kernels) <= sum(runs)
    assert treadle.InferenceSession(path).end_profiling() == ""


def test_run_async_reports_outputs_and_errors(path):
    answers, options = queue.Queue(), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    for engine in (treadle, onnxruntime):
        session = engine.InferenceSession(path, options)
        for x in (X, X[:, :5].copy()):
            session.run_async(["y"], {"x": x}, lambda *answer: answers.put(answer), x.shape)
            outputs, data, error = answers.get(timeout=60)
            assert data == x.shape and bool(error) == (x is not X) != bool(outputs)
            if outputs:
                np.testing.assert_allclose(outputs[0], X @ WEIGHTS + BIAS, atol=1e-3)


def test_terminate_ends_a_run_in_progress_and_refuses_new_ones():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        g (int64 n, bool go, float[4] x) => (float[4] y) {
            y = Loop(n, go, x) <body = b (int64 i, bool c, float[4] a) => (bool d, float[4] z) {
                d = Identity(c)
                z = Cos(a)
            }>
        }""").SerializeToString()
    short = {"n": np.array(3), "go": np.array(True), "x": X[0, :4]}
    session, options = treadle.InferenceSession(model), treadle.RunOptions()
    threading.Timer(0.1, setattr, (options, "terminate", True)).start()
    theirs = onnxruntime.RunOptions()
    theirs.terminate = True
    for feed, given in [
        ({**short, "n": np.array(2**62)}, options),
        (short, options),
        (short, theirs),
    ]:
        with pytest.raises(treadle.Error, match="terminate flag"):
            session.run(None, feed, given)
    options.terminate = False
    expected = onnxruntime.InferenceSession(model).run(None, short)
    np.testing.assert_allclose(session.run(None, short, options), expected, rtol=1e-5)


def test_providers_can_be_changed(path, tmp_path, drivers, monkeypatch):
    monkeypatch.setenv("STAND_IN_CHIP", "sm_80")
    compiled = treadle.compile(path, "sm_80")
    compiled.save(tmp_path / "gpu.trd")
    stand_in = StandIn(drivers, parse_target("sm_80"), compiled._artifact.kernels)
    options = treadle.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    session = treadle.InferenceSession(path, options)
    session.disable_fallback()
    stand_in.failing = {"load": 222}
    with pytest.raises(treadle.Error):
        session.set_providers([CUDA])
    with pytest.raises(treadle.InputError, match="user_compute_stream"):
        session.set_providers([CUDA], [{"user_compute_stream": "64"}])
    assert (session.get_providers(), treadle.get_device()) == ([CPU], "GPU")
    stand_in.failing = {}
    session.set_providers([(CUDA, {"device_id": 0, "cudnn_conv_algo_search": "DEFAULT"})])
    for each in (session, treadle.InferenceSession(tmp_path / "gpu.trd")):
        assert each.get_provider_options() == {CUDA: {"device_id": "0"}}
        np.testing.assert_allclose(each.run(["y"], {"x": X})[0], X @ WEIGHTS + BIAS, atol=1e-3)
    events = json.loads(Path(session.end_profiling()).read_text())
    assert {each["args"]["provider"] for each in events if each["cat"] == "Node"} == {CUDA}
    del session, each
    gc.collect()
    assert (stand_in.complaints, stand_in.retained) == ([], 0)


def test_values_answer_as_onnx_runtimes_do(path):
    def answers(engine):
        bits = engine.OrtValue.ortvalue_from_numpy_with_onnx_type(
            X.view("u2"), TensorProto.BFLOAT16
        )
        value = engine.OrtValue.from_dlpack(array := np.zeros_like(X))
        value.update_inplace(engine.OrtValue.ortvalue_from_numpy(X))
        np.testing.assert_array_equal(array, X)
        (y,) = engine.InferenceSession(path).run(["y"], {"x": value})
        np.testing.assert_allclose(y, X @ WEIGHTS + BIAS, atol=1e-3)
        asked = "data_type has_value is_sparse_tensor is_tensor_sequence shape tensor_size_in_bytes"
        return [getattr(each, name)() for each in (bits, value) for name in asked.split()]

    assert answers(treadle) == answers(onnxruntime)


def test_sequences_and_optionals_are_described_and_fed():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 18]>
        g (seq(float[2]) s, float[2] x, optional(float[2]) o) => (seq(float[2]) t, bool has) {
            t = SequenceInsert(s, x)
            has = OptionalHasElement(o)
        }""").SerializeToString()
    ours, theirs = treadle.InferenceSession(model), onnxruntime.InferenceSession(model)
    assert describe(ours)[0] == describe(theirs)[0]
    feed = {"s": [X[0, :2]], "x": [1, 2], "o": X[1, :2]}
    np.testing.assert_equal(ours.run(None, feed), theirs.run(None, feed))


def test_a_compiled_model_does_not_ask_for_its_entropy(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 18]>
        g (float[3, 30] x) => (float[3, 30] y) { y = RandomUniformLike(x) }""")
    treadle.compile(model).save(tmp_path / "random.trd")
    session = treadle.InferenceSession(tmp_path / "random.trd")
    assert [each.name for each in session.get_inputs()] == ["x"]
    assert 0.3 < session.run(None, {"x": X})[0].mean() < 0.7


def test_an_adapter_is_refused(tmp_path):
    proto = parse(
        "(float[2] x, float[2] w) => (float[2] y) <float[2] w = {0, 0}> { y = Add(x, w) }"
    )
    x, file, adapter = np.float32([1, 2]), onnxruntime.AdapterFormat(), onnxruntime.LoraAdapter()
    file.set_parameters({"w": onnxruntime.OrtValue.ortvalue_from_numpy(x)})
    file.export_adapter(str(tmp_path / "a.onnx_adapter"))
    adapter.Load(str(tmp_path / "a.onnx_adapter"))
    session, options = treadle.InferenceSession(proto), onnxruntime.RunOptions()
    assert session.run(None, {"x": x}, options)[0].tolist() == [1, 2]
    options.add_active_adapter(adapter)
    with pytest.raises(treadle.InputError, match="LoRA adapter"):
        session.run(None, {"x": x}, options)
    with pytest.raises(treadle.InputError, match="LoRA adapter"):
        treadle.RunOptions().add_active_adapter(adapter)
    theirs = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"x": x}, options)
    assert session.run(None, {"x": x, "w": x})[0].tolist() == theirs[0].tolist() == [2, 4]


def test_a_compiled_model_leaves_unnamed_dimensions_unnamed(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 18]>
        g (float[?, n, 2] x) => (float[?, n, 2] y) { y = Neg(x) }""")
    treadle.compile(model).save(tmp_path / "open.trd")
    session = treadle.InferenceSession(tmp_path / "open.trd")
    assert [x.shape for x in session.get_inputs() + session.get_outputs()] == [[None, "n", 2]] * 2
