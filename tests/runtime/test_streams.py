"""Graphs, streams and tensors on the device, against stand-ins that put all work off."""

import gc
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import treadle
from tests.runtime.on_stand_in import STEERED, compare, run_and_compare, steer
from tests.support.drivers import KERNEL_SECONDS
from tests.support.foreign import Foreign, read_later, with_exchange
from tests.support.graphs import artifact_of, assert_close, model_of, normal, weights
from treadle import te
from treadle.graph import ops
from treadle.graph.evaluator import evaluate
from treadle.ir.dtypes import DType
from treadle.module import Module

X = normal(3, 40)


def calls_of(driver, action):
    before = driver.calls.copy()
    action()
    return driver.calls - before


def test_the_second_run_builds_a_graph_and_later_ones_replay_it(driver):
    module = Module(driver.artifact)
    first, second, third = (calls_of(driver, lambda: run_and_compare(module, 3)) for _ in range(3))
    assert (first["launch"] + first["launch_with"], first["replay"]) == (4, 0)
    assert (second["add_kernel"], second["instantiate"], second["replay"]) == (4, 1, 1)
    assert third["replay"] == third["wait"] == 1
    assert not third.keys() & {"launch", "launch_with", "update", "instantiate", "allocate"}
    assert driver.early_starts == (4 + 3 if driver.vendor == "nvidia" else 0)


def test_other_sizes_update_the_same_graph(driver):
    module = Module(driver.artifact)
    for rows in (3, 3, 70, 0, 1, 900, 3):
        run_and_compare(module, rows)
    assert (driver.calls["instantiate"], driver.calls["replay"]) == (1, 5)


def test_tensors_on_the_device_are_not_copied_or_waited_for(driver):
    module, stream = Module(driver.artifact), driver.stream()
    kind, xs = with_exchange(lambda: stream), [normal(3, 40, seed=n) for n in range(6)]
    tensors = [kind(driver, x, stream) for x in xs]
    outputs = [module.run({"x0": each}) for each in tensors[:2]]
    calls = calls_of(driver, lambda: outputs.extend(module.run({"x0": x}) for x in tensors[2:]))
    assert (calls["replay"], calls["update"]) == (4, 4 * 2)
    assert not calls.keys() & {"upload", "download", "synchronize", "launch", "launch_with"}
    assert driver.pending and (driver.vendor == "amd" or not calls["wait"])
    for found, x in zip(outputs, xs, strict=True):
        assert found["y0"].stream == stream
        compare(found, x)


def test_dropped_outputs_are_used_again(driver):
    module = Module(driver.artifact)
    inputs = {"x0": module.to_device(X)}
    for _ in range(3):
        module.run(inputs)
    calls = calls_of(driver, lambda: compare(module.run(inputs), X))
    assert not calls.keys() & {"allocate", "free", "update", "synchronize"}


@pytest.mark.parametrize("has_exchange", [False, True])
@pytest.mark.parametrize("offset", [0, 4])
def test_a_tensor_from_another_stream_comes_first(driver, has_exchange, offset):
    """Its library may reuse it as soon as the run returns."""
    theirs, ours = driver.stream(), driver.stream()
    tensor = (with_exchange(lambda: theirs) if has_exchange else Foreign)(driver, X, theirs, offset)
    outputs = Module(driver.artifact).run({"x0": tensor}, stream=ours)
    assert not driver.pending
    compare(outputs, X)


def test_a_consumer_on_another_stream_sees_the_result_though_it_lets_go(driver):
    module, ours, theirs = Module(driver.artifact), driver.stream(), driver.stream()
    read = read_later(driver, module.run({"x0": X}, stream=ours)["y1"], theirs)
    for _ in range(2):
        compare(module.run({"x0": 2 * X}, stream=ours), 2 * X)
    np.testing.assert_array_equal(read(), X)


@pytest.mark.parametrize("rows", [3, 500])
def test_the_caller_may_change_its_arrays_at_once(driver, rows):
    module, x, stream = Module(driver.artifact), normal(rows, 40), driver.stream()
    outputs = []
    for _ in range(3):
        outputs.append((module.run({"x0": x}, stream=stream), x.copy()))
        x += 1
    for each in outputs:
        compare(*each)


def test_outputs_outlive_their_module_and_feed_another(driver):
    y = Module(driver.artifact).run({"x0": X}, stream=driver.stream())["y1"]
    gc.collect()
    assert not driver.modules
    compare(Module(driver.artifact).run({"x0": y}, stream=driver.stream()), X)


def test_out_takes_tensors_on_the_device_and_arrays(driver):
    module, kind = Module(driver.artifact), with_exchange(lambda: 0)
    out = {"y0": kind(driver, np.zeros_like(X)), "y1": np.zeros_like(X)}
    found = module.run({"x0": X}, out)
    assert found["y0"] is out["y0"] and found["y1"] is out["y1"]
    compare({"y0": out["y0"].numpy(), "y1": out["y1"]}, X)
    with pytest.raises(treadle.InputError, match="overlap"):
        module.run({"x0": X}, {"y0": out["y0"], "y1": out["y0"]})


def test_threads_run_at_once_on_streams_of_their_own(driver):
    module, barrier = Module(driver.artifact), threading.Barrier(4)

    def work(rows):
        stream = driver.stream() if rows % 2 else None
        barrier.wait()
        for seed in range(4):
            compare(module.run({"x0": (x := normal(rows, 40, seed=seed))}, stream=stream), x)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(1, 5)))


def test_many_streams_do_not_keep_many_arenas(driver):
    module, counts = Module(driver.artifact), []
    for _ in range(12):
        module.run({"x0": X}, stream=driver.stream())
        counts.append(len(driver.blocks))
    assert counts[-1] == counts[-3]


def test_each_gpu_takes_its_own_tensors(driver):
    driver.chips *= 2
    kind = "rocm" if driver.vendor == "amd" else "cuda"
    first, second = (Module(driver.artifact, device=f"{kind}:{n}") for n in range(2))
    tensor = Foreign(driver, X, device=1)
    outputs = second.run({"x0": tensor})
    assert outputs["y0"].device == f"{kind}:1" and driver.used == {1}
    compare(outputs, X)
    for each in (tensor, outputs["y1"]):
        with pytest.raises(treadle.InputError, match=f"'x0' .* on {kind}:1, .* runs on {kind}:0"):
            first.run({"x0": each})
    with pytest.raises(treadle.TargetError, match=f"no device '{kind}:2': the driver sees 2"):
        run_and_compare(Module(driver.artifact, device=f"{kind}:2"), 1)


def test_the_profile_is_by_the_devices_clock(driver):
    module = Module(driver.artifact)
    for x in (X, Foreign(driver, X)):
        seconds = [each.seconds for each in module.profile({"x0": x}, repeat=2)]
        assert seconds == pytest.approx([KERNEL_SECONDS] * 4)


def test_spare_blocks_go_when_memory_is_short(driver):
    module = Module(driver.artifact)
    run_and_compare(module, 1000)
    driver.room = sum(driver.blocks.values())
    for rows in (700, 850, 1000):
        run_and_compare(module, rows)


def test_mistakes(driver):
    module, stream = Module(driver.artifact), driver.stream()
    for inputs, options, message in [
        ({"x0": Foreign(driver, X, strides=(1, 3))}, {}, "'x0' .* not contiguous"),
        ({"x0": Foreign(driver, X.astype(np.float16))}, {}, "has dtype float16"),
        ({"x0": Foreign(driver, X.T.copy())}, {}, r"has shape \[40, 3\]"),
        ({"x0": X}, {"stream": "first"}, "stream must be"),
        ({"x0": X}, {"stream": 2}, "per-thread"),
    ]:
        with pytest.raises(treadle.InputError, match=message):
            module.run(inputs, **options)
    for _ in range(2):
        driver.stream(stream).is_capturing = True
        with pytest.raises(treadle.InputError, match="being captured"):
            module.run({"x0": X}, stream=stream)
        driver.stream(stream).is_capturing = False
        outputs = module.run({"x0": X}, stream=stream)
    with pytest.raises(treadle.InputError, match="cannot be copied or pickled"):
        pickle.dumps(outputs["y0"])
    with pytest.raises(treadle.InputError, match=r"a stream needs .* a real GPU"):
        Module(driver.artifact, device="sim").run({"x0": X}, stream=stream)


@pytest.mark.parametrize("driver", ["sm_90"], indirect=True)
def test_every_dtype_crosses_dlpack(driver):
    module = Module(driver.artifact)
    for dtype in DType:
        for x in (np.arange(6).reshape(2, 3), np.array(1), np.empty((0, 2))):
            array = module.to_device(x := x.astype(dtype.numpy))
            assert_close(read_later(driver, array, 0)(), x, 0)
    np.testing.assert_array_equal(np.from_dlpack(module.to_device(X), device="cpu"), X)


def test_an_artifact_whose_copies_name_no_context_still_runs(driver, monkeypatch):
    older = replace(driver.artifact.manifest, copy_takes_context=False)
    monkeypatch.setattr(driver.artifact, "manifest", older)
    run_and_compare(Module(driver.artifact), 3)


def test_indices_are_checked_after_the_last_launch(driver):
    def embed(words, places):
        pairs = (weights(9, 8), words), (weights(5, 8), places)
        y = ops.add(*(ops.gather(table, ids, 0) for table, ids in pairs))
        return ops.softmax(ops.softmax(y, axis=1), axis=1)

    good = {"x0": np.array([8, -9, 0]), "x1": np.array([4, 0, -1])}
    model = model_of(embed, *good.values())
    driver.serve((artifact := artifact_of(model, driver.chip, back_end=True)).kernels)
    module = Module(artifact)
    for name, bad in (("x0", 9), ("x1", -6), ("x0", 1 << 60), ("x1", 5)):
        assert_close(module.run(good)["y0"], evaluate(model, good)["y0"])
        with pytest.raises(treadle.InputError, match=f"index {bad} is out of range"):
            module.run(good | {name: np.array([0, bad, 1])}, stream=0)
    calls = calls_of(driver, lambda: module.run(good))
    assert calls["replay"] == 1 and not calls.keys() & {"launch", "launch_with"}


def test_a_named_function_works_in_place_on_the_device(driver):
    x = te.placeholder((3, 40), name="x")
    y = te.compute(x.shape, lambda i, j: x[i, j] * 2, name="y")
    schedule = te.create_schedule(y.op)
    schedule[y].bind(y.op.axis[0], te.thread_axis("blockIdx.x"))
    function = treadle.build(schedule, [x, y], target=driver.chip)
    driver.serve(function._artifact.kernels)
    function.device  # noqa: B018
    given, found = (Foreign(driver, each, driver.stream()) for each in (X, np.zeros_like(X)))
    assert not calls_of(driver, lambda: function(given, found)).keys() & {"upload", "download"}
    np.testing.assert_array_equal(found.numpy(), 2 * X)
    function(given, on_host := np.zeros_like(X))
    np.testing.assert_array_equal(on_host, 2 * X)
    for arguments, message in [
        ((given, given), "overlap"),
        ((Foreign(driver, X, offset=4), found), "aligned to 64"),
        ((Foreign(driver, X, strides=(1, 3)), found), r"has strides \[1, 3\]"),
    ]:
        with pytest.raises(treadle.InputError, match=message):
            function(*arguments)


def test_a_named_function_replays_as_a_graph(driver):
    stages = [te.placeholder((3, 40), name="x")]
    for _ in range(4):
        stages.append(te.compute((3, 40), lambda i, j: stages[-1][i, j] * 2))
    schedule = te.create_schedule(stages[-1].op)
    for each in stages[1:]:
        schedule[each].bind(each.op.axis[0], te.thread_axis("blockIdx.x"))
    function = treadle.build(schedule, [stages[0], stages[-1]], target=driver.chip)
    driver.serve(function._artifact.kernels)
    for x in (X, X + 1, X + 2):
        given, found = (Foreign(driver, each, driver.stream()) for each in (x, np.zeros_like(x)))
        calls = calls_of(driver, partial(function, given, found))
        np.testing.assert_array_equal(found.numpy(), 16 * x)
    assert calls["replay"] == 1 and not calls.keys() & {"launch", "launch_with"}


def test_a_state_stays_on_the_device_and_its_step_replays(driver):
    def step(x, total):
        total = ops.add(total, ops.softmax(ops.softmax(x, axis=1), axis=1))
        return ops.softmax(total, axis=1), total

    pure = model_of(step, (3, 40), (3, 40))
    model = replace(pure, state=(("x1", "y1"),))
    driver.serve((artifact := artifact_of(model, driver.chip, back_end=True)).kernels)
    module, total = Module(artifact), np.zeros_like(X)
    state = module.state()
    for stream in (None, None, None, driver.stream(), None):
        expected, total = evaluate(pure, {"x0": X, "x1": total}).values()
        assert_close(np.asarray(module.run({"x0": X}, state=state, stream=stream)["y0"]), expected)
    assert driver.calls["replay"] == 3
    assert_close(state["x1"], total)


def test_loops_and_branches(driver):
    driver.serve((artifact := artifact_of(STEERED, driver.chip, back_end=True)).kernels)
    steer(Module(artifact))
    assert driver.calls["replay"]


@pytest.mark.parametrize("driver", ["sm_90"], indirect=True)
def test_a_kernel_gets_all_the_shared_memory_that_it_asks_for(driver, monkeypatch):
    more = b".extern .shared .align 64 .b8 dynamic_shared_70000[];"
    kernels = [replace(each, code=each.code + more) for each in driver.artifact.kernels]
    assert {each.dynamic_shared for each in kernels} == {70_000}
    monkeypatch.setattr(driver.artifact, "kernels", kernels)
    driver.serve(kernels)
    module = Module(driver.artifact)
    for rows in (3, 3, 4):
        run_and_compare(module, rows)
    assert driver.calls["set_attribute"] == len(kernels) and driver.calls["update"]
