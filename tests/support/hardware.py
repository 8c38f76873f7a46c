"""`pytest --on-gpu`: the installed GPU takes the simulator's place in the tests of kernels.

A graph or schedule for a chip whose code this GPU cannot run is compiled for the installed chip.
A test that builds such code by hand is skipped, as is one that asks for the simulator's counts.
"""

import os
import re

import pytest

from treadle.errors import TargetError
from treadle.runtime import open_device
from treadle.sim import Simulator
from treadle.targets import installed, parse_target

#: Every test in these runs a GPU's code.
WHOLE = (
    "tests/kernels/gpu/",
    "tests/schedule/device/",
    "tests/schedule/test_workgroup.py",
    "tests/codegen/test_device.py::test_exchange",
)
#: In these, the cases that name a GPU do.
BY_CHIP = (
    "tests/kernels/",
    "tests/plan/",
    "tests/llm/",
    "tests/frontends/onnx/",
    "tests/codegen/test_device.py",
    "tests/sim/test_matrix.py",
)
#: With the option, the target of the installed GPU.
gpu = None


def can_run(target):
    """PTX also runs on later chips."""
    if target.gpu.vendor == gpu.gpu.vendor == "nvidia":
        own, wanted = (int(re.search(r"\d+", each.cpu)[0]) for each in (gpu, target))
        return wanted <= own
    return target.cpu == gpu.cpu


def target_for(target):
    """What a test that asks for a target, or its name, gets."""
    target = parse_target(target) if isinstance(target, str) else target
    return gpu if gpu and target.gpu and not can_run(target) else target


def _real_device(_, target, checks=False):
    if not can_run(target):
        pytest.skip(f"{gpu.name} does not run code for {target.name}")
    device = open_device(None, target)
    type(device).counts = property(lambda _: pytest.skip("only the simulator counts"))
    return device


def _is_for_a_gpu(item):
    if item.get_closest_marker("simulator"):
        return False
    names_chip = re.search(r"\[.*(gfx\d|sm_\d|mma_|mfma_)", item.nodeid)
    return item.nodeid.startswith(WHOLE) or (names_chip and item.nodeid.startswith(BY_CHIP))


class OnGpu:
    """The plugin."""

    def __init__(self):
        global gpu
        if not (chips := installed.usable_chips("nvidia") or installed.usable_chips("amd")):
            raise pytest.UsageError("--on-gpu needs a GPU that Treadle knows, and its driver")
        gpu, self.has_faulted = parse_target(chips[0]), False
        # This also keeps the driver's context from being made anew for each test.
        self.device = None

    def pytest_report_header(self):
        return f"in place of the simulator: {gpu.name}"

    def pytest_collection_modifyitems(self, config, items):
        is_kept = {x: x.get_closest_marker("gpu") or _is_for_a_gpu(x) for x in items}
        config.hook.pytest_deselected(items=[x for x in items if not is_kept[x]])
        items[:] = filter(is_kept.get, items)

    def pytest_runtest_setup(self):
        self.device = self.device or open_device(None, gpu)
        Simulator.__new__ = _real_device

    def pytest_runtest_logreport(self, report):
        if report.failed and self.device:
            try:
                self.device.synchronize()
            except TargetError:
                self.has_faulted = True

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logfinish(self):
        """After a kernel's fault a driver refuses the process, so xdist must start another."""
        if self.has_faulted:
            if "PYTEST_XDIST_WORKER" in os.environ:
                os._exit(1)
            pytest.exit("a kernel faulted, and the driver refuses all further work", 1)
