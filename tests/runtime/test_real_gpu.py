"""Streams, graphs and DLPack on a real GPU, with PyTorch as the other library."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import treadle
from tests.runtime.on_stand_in import STEERED, built, compare, run_and_compare, steer
from tests.support.graphs import artifact_of, assert_close, model_of, normal, weights
from treadle.graph import ops
from treadle.graph.evaluator import evaluate
from treadle.module import Module
from treadle.targets import installed

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def chip():
    chips = installed.usable_chips("nvidia") or installed.usable_chips("amd")
    return chips[0] if chips else pytest.skip("needs a GPU")


@pytest.fixture
def torch(chip):
    import torch

    return torch if torch.cuda.is_available() else pytest.skip("needs PyTorch for the GPU")


def late(torch, x):
    """A tensor that has its elements only after the current stream has been busy for a while."""
    source = torch.from_numpy(x).cuda()
    tensor = torch.full_like(source, torch.nan)
    torch.cuda._sleep(20_000_000)
    return tensor.copy_(source)


def on_host(torch, outputs):
    return {name: torch.from_dlpack(each).cpu().numpy() for name, each in outputs.items()}


def test_a_graph_serves_every_size(chip):
    module = Module(built(chip))
    for rows in (3, 3, 3, 70, 0, 1, 9000, 3):
        run_and_compare(module, rows)


def test_loops_and_branches(chip):
    steer(Module(artifact_of(STEERED, chip, back_end=True)))


def test_a_signal_stops_an_endless_loop(chip):
    def endless(x):
        return ops.loop([ops.less(0, x), x], lambda state: (ops.less(0, state[1]), state[1]))[1]

    module = Module(artifact_of(model_of(endless, ()), chip, back_end=True))
    module.run(zero := {"x0": np.array(0, np.float32)})
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        module.run({"x0": np.array(1, np.float32)})
    assert module.run(zero)["y0"] == 0


def test_threads_run_at_once(chip):
    module = Module(built(chip))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda rows: run_and_compare(module, rows), range(1, 60)))


def test_the_profile_has_each_kernels_time(chip):
    module = Module(built(chip))
    small, large = (module.profile({"x0": normal(n, 40)}, 3) for n in (1, 1_000_000))
    assert len(small) == 4
    assert all(0 < a.seconds < b.seconds for a, b in zip(small, large, strict=True))


def test_indices_are_checked(chip):
    good = {"x0": np.array([8, -9, 0])}
    model = model_of(lambda ids: ops.softmax(ops.gather(weights(9, 8), ids, 0), axis=1), good["x0"])
    module = Module(artifact_of(model, chip, back_end=True))
    for bad in (9, -10, 1 << 60):
        with pytest.raises(treadle.InputError, match=f"index {bad} is out of range"):
            module.run({"x0": np.array([0, bad, 1])})
        assert_close(module.run(good)["y0"], evaluate(model, good)["y0"])


@pytest.mark.parametrize("is_default", [True, False])
def test_runs_in_flight_keep_their_own_tensors(chip, torch, is_default):
    module, xs = Module(built(chip)), [normal(5, 40, seed=n) for n in range(8)]
    with torch.cuda.stream(torch.cuda.default_stream() if is_default else torch.cuda.Stream()):
        tensors = late(torch, np.stack(xs))  # some of which are not aligned
        outputs = [module.run({"x0": each}) for each in tensors]
        assert torch.from_dlpack(outputs[0]["y0"]).data_ptr() == outputs[0]["y0"].address
        for found, x in zip(outputs, xs, strict=True):
            compare(on_host(torch, found), x)


def test_three_streams_are_ordered(chip, torch):
    module, (producer, ours, consumer) = Module(built(chip)), (torch.cuda.Stream() for _ in "abc")
    for seed in range(3):
        with torch.cuda.stream(producer):
            outputs = module.run({"x0": late(torch, x := normal(4, 40, seed=seed))}, stream=ours)
            again = module.run({"x0": late(torch, x)})
        with torch.cuda.stream(consumer):
            compare(on_host(torch, again), x)
            compare(on_host(torch, outputs), x)


def test_out_and_mistakes(chip, torch):
    module, x = Module(built(chip)), normal(4, 40)
    out = {name: torch.empty(4, 40, device="cuda") for name in ("y0", "y1")}
    module.run({"x0": late(torch, x)}, out)
    compare(on_host(torch, out), x)
    with pytest.raises(treadle.InputError, match="not contiguous"):
        module.run({"x0": torch.empty(40, 4, device="cuda").T})
    halves = torch.from_dlpack(module.to_device(x.astype("bfloat16")))
    assert torch.equal(halves.cpu(), torch.from_numpy(x).bfloat16())
    with pytest.raises(treadle.InputError, match="captured"):
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            module.run({"x0": out["y1"].add_(0)})
