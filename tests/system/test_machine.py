import math
import os

import pytest

from treadle.system import machine
from treadle.targets import host

V2_MOUNT = "30 23 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1_MOUNTS = """\
39 36 0:35 {subtree} /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset
37 36 0:33 {subtree} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct"""


def fill(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def version_2(root, group, limits):
    files = {f"sys/fs/cgroup/{folder}/cpu.max": limit for folder, limit in limits.items()}
    return fill(root, {"proc/self/cgroup": f"0::{group}", "proc/self/mountinfo": V2_MOUNT, **files})


@pytest.mark.parametrize(
    ("group", "limits", "quota"),
    [
        ("/", {".": "max 100000"}, math.inf),
        ("/", {".": "150000 100000"}, 1.5),
        ("/a/b", {"a": "200000 100000", "a/b": "max 100000", "c": "1000 100000"}, 2),
        ("/a/b", {"a": "400000 100000", "a/b": "150000 50000"}, 3),
        ("/a", {"a": "nonsense"}, math.inf),
    ],
)
def test_version_2_quota(tmp_path, group, limits, quota):
    assert machine.cpu_quota(version_2(tmp_path, group, limits)) == quota


@pytest.mark.parametrize(
    ("subtree", "folder", "limit", "quota"),
    [
        ("/", "docker/box", 250000, 2.5),
        ("/", "docker", 250000, 2.5),
        ("/docker/box", ".", 250000, 2.5),
        ("/elsewhere", ".", 250000, 2.5),
        ("/", "docker/box", -1, math.inf),
    ],
)
def test_version_1_quota(tmp_path, subtree, folder, limit, quota):
    files = {
        "proc/self/cgroup": "4:cpu,cpuacct:/docker/box\n3:cpuset:/other\n0::/",
        "proc/self/mountinfo": V1_MOUNTS.format(subtree=subtree),
        f"sys/fs/cgroup/cpu,cpuacct/{folder}/cpu.cfs_quota_us": limit,
        f"sys/fs/cgroup/cpu,cpuacct/{folder}/cpu.cfs_period_us": 100000,
    }
    assert machine.cpu_quota(fill(tmp_path, files)) == quota


@pytest.mark.parametrize(("limit", "threads"), [("max", 4), (900, 4), (290, 2), (10, 1)])
def test_threads_follow_affinity_and_quota(tmp_path, monkeypatch, limit, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 2, 4, 6})
    assert host.default_threads(version_2(tmp_path, "/", {".": f"{limit} 100"})) == threads


def test_a_system_that_says_nothing(tmp_path):
    assert machine.cpu_quota(tmp_path) == math.inf
    assert machine.data_caches(tmp_path) == {}


def test_data_caches(tmp_path):
    caches = [(1, "Data", "48K"), (1, "Instruction", "32K"), (2, "Unified", "1024K")]
    for number, cache in enumerate(caches):
        folder = tmp_path / f"sys/devices/system/cpu/cpu0/cache/index{number}"
        fill(folder, dict(zip(("level", "type", "size"), cache, strict=True)))
    assert machine.data_caches(tmp_path) == {1: 48 << 10, 2: 1 << 20}
