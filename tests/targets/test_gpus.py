"""The names of GPUs, and finding the installed one."""

import os
from pathlib import Path

import pytest

from tests.support.drivers import build_library
from treadle.targets import installed, parse_target


@pytest.mark.parametrize(
    ("text", "name", "wave_size"),
    [
        ("rocm -mcpu=gfx90a", "gfx90a", 64),
        ("rocm -mtriple=amdgcn-amd-amdhsa-hcc -mcpu=gfx1100", "gfx1100", 32),
        ("gfx906:xnack-:sramecc+", "gfx906:sramecc+:xnack-", 64),
        ("rocm -mcpu=gfx1201 -mattr=+wavefrontsize64", "gfx1201:wavefrontsize64+", 64),
        ("cuda -arch=sm_75", "sm_75", 32),
        ("nvptx -mcpu=sm_90", "sm_90", 32),
    ],
)
def test_spellings(text, name, wave_size):
    target = parse_target(text)
    assert (target.name, target.gpu.wave_size) == (name, wave_size)
    assert target == parse_target(name)


@pytest.fixture
def bare(monkeypatch, tmp_path):
    """An environment with none of the vendors' settings, and no library of theirs."""
    for name in list(os.environ):
        if name.endswith("_VISIBLE_DEVICES") or name.startswith(("HSA_", "ROCM_")):
            monkeypatch.delenv(name)
    monkeypatch.setattr(installed, "CUDA_LIBRARIES", [str(tmp_path / "libcuda.so.1")])
    return monkeypatch


@pytest.mark.parametrize(
    ("settings", "chips"),
    [
        ({}, "gfx90a gfx1031 gfx1102"),
        ({"HIP_VISIBLE_DEVICES": "2,0,2"}, "gfx1102 gfx90a"),
        ({"HIP_VISIBLE_DEVICES": "1,7,0", "CUDA_VISIBLE_DEVICES": "0"}, "gfx1031"),
        ({"HIP_VISIBLE_DEVICES": "-1"}, ""),
        ({"CUDA_VISIBLE_DEVICES": "2"}, "gfx1102"),
        ({"ROCR_VISIBLE_DEVICES": ""}, ""),
        ({"ROCR_VISIBLE_DEVICES": "GPU-000000000000000A,0"}, "gfx1102 gfx90a"),
        ({"ROCR_VISIBLE_DEVICES": "2,1", "HIP_VISIBLE_DEVICES": "1"}, "gfx1031"),
        ({"HSA_OVERRIDE_GFX_VERSION": "9.0.10", "HIP_VISIBLE_DEVICES": "1"}, "gfx90a"),
        ({"HSA_OVERRIDE_GFX_VERSION_3": "10.3.0"}, "gfx90a gfx1030 gfx1102"),
    ],
)
def test_without_rocm_the_kernel_lists_amd_chips(bare, tmp_path, settings, chips):
    for node, version in {0: 0, 2: 90010, 3: 100301, 10: 110002}.items():
        folder = tmp_path / f"sys/class/kfd/kfd/topology/nodes/{node}"
        folder.mkdir(parents=True)
        (folder / "properties").write_text(f"gfx_target_version {version}\nunique_id {node}\n")
    bare.setattr(installed, "_ask_driver", lambda vendor: [])
    for name, value in settings.items():
        bare.setenv(name, value)
    assert installed.amd_chips(tmp_path) == chips.split()


@pytest.mark.parametrize(
    "path", ["_rocm_sdk_core/lib/libamdhip64.so.7", "rocm/lib/libamdhip64.so.5"]
)
def test_hip_is_asked_for_the_chip(bare, tmp_path, path):
    """There is no list of the kernel's here, as under WSL2. The first ROCm is the one from pip."""
    build_library(tmp_path / path, "amd", is_rocm5=path.endswith("5"))
    bare.syspath_prepend(tmp_path)
    if path.startswith("rocm"):
        bare.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    for target_id, chip in (("gfx1201", "gfx1201"), ("gfx90a:sramecc+:xnack-", "gfx90a")):
        bare.setenv("STAND_IN_CHIP", target_id)
        assert parse_target("rocm").name == chip
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_cuda_is_asked_for_the_chip(bare, tmp_path):
    build_library(tmp_path / "libcuda.so.1", "nvidia")
    assert installed.nvidia_chips() == []
    for own, chip in (
        ("sm_86", "sm_86"),
        ("sm_120", "sm_120"),
        ("sm_130", "sm_121"),
        ("sm_61", "sm_61"),
    ):
        bare.setenv("STAND_IN_CHIP", own)
        assert installed.nvidia_chips() == [chip]


@pytest.mark.parametrize(
    ("kind", "found", "chip"),
    [
        ("rocm", [], "gfx906"),
        ("cuda", [], "sm_80"),
        ("rocm", ["gfx1036", "gfx1100"], "gfx1100"),
        ("rocm", ["gfx90c", "gfx1036"], "gfx1036"),
    ],
)
def test_the_installed_gpu_or_a_notice(monkeypatch, caplog, kind, found, chip):
    installed._common_chip.cache_clear()
    for finder in ("amd_chips", "nvidia_chips"):
        monkeypatch.setattr(installed, finder, lambda: found)
    assert parse_target(kind).name == chip
    assert (f"so the target is {chip}" in caplog.text) == (not found)
