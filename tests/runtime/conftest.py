"""A stand-in for each vendor's driver, which must be left with no complaint and no leak."""

import gc

import pytest

from tests.runtime.on_stand_in import built
from tests.support.drivers import StandIn, build_library
from treadle.targets import installed, parse_target


@pytest.fixture(scope="session")
def driver_folders(tmp_path_factory):
    folders = {vendor: tmp_path_factory.mktemp(vendor) for vendor in ("amd", "nvidia")}
    for vendor, folder in folders.items():
        build_library(folder / "lib/libamdhip64.so", vendor)
    return folders


@pytest.fixture(params=["gfx906", "sm_90"])
def driver(request, driver_folders, monkeypatch):
    target = parse_target(request.param)
    folder = driver_folders[target.gpu.vendor]
    monkeypatch.setenv("ROCM_PATH", str(folder))
    monkeypatch.setattr(installed, "CUDA_LIBRARIES", [str(path := folder / "lib/libamdhip64.so")])
    stand_in = StandIn(path, target, built(request.param).kernels)
    stand_in.artifact, stand_in.chip = built(request.param), request.param
    yield stand_in
    gc.collect()  # while the stand-in can still answer
    assert stand_in.complaints == []
    assert stand_in.leaks() == []
