"""Settings that every test shares."""

import gc
import os

import pytest
from hypothesis import HealthCheck, settings

# ONNX Runtime reads this when it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# The tests already have a process on each core, and these libraries' idle threads spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")

# Seeded, so that a failure repeats; without deadlines, because an example may run the compiler.
settings.register_profile(
    "quick",
    max_examples=50,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=2000)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption(
        "--sample",
        type=int,
        metavar="N",
        help="run only the first case of each file's first N tests, as `make check` does",
    )
    parser.addoption(
        "--on-gpu",
        action="store_true",
        help="run the tests of GPU kernels on the installed GPU, and not in the simulator",
    )


def pytest_configure(config):
    if config.getoption("on_gpu"):
        from tests.support.hardware import OnGpu

        config.pluginmanager.register(OnGpu())


def pytest_collection_modifyitems(config, items):
    """A file starts with its commonest use, so a sample needs no marks."""
    if (count := config.getoption("sample")) is None:
        return
    files = {}
    for item in items:
        files.setdefault(item.path, {}).setdefault(item.originalname, item)
    sample = [item for tests in files.values() for item in list(tests.values())[:count]]
    config.hook.pytest_deselected(items=list(set(items) - set(sample)))
    items[:] = sample


def pytest_collection_finish():
    """The collector would else walk thousands of tests and their libraries again and again."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session", autouse=True)
def _temporary_compile_cache(tmp_path_factory):
    """Tests neither read nor fill the user's compile cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TREADLE_CACHE_DIR", str(tmp_path_factory.mktemp("compile-cache")))
        yield
