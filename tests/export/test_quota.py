"""With 0 threads, a library starts no more than its control groups have time for."""

import subprocess

import pytest

from tests.support import c_programs
from tests.support.programs import artifact, visits
from tests.system.test_machine import V1_MOUNTS, V2_MOUNT, fill, version_2
from treadle.module import Module
from treadle.system import machine
from treadle.targets import parse_target

#: Has 8 processors, finds the system's files under its argument, and exits with its thread count.
PROGRAM = """
#include <stdio.h>
#include <string.h>
#include "libmodel.h"

static const char *root;
static int threads = 1;
FILE *__real_fopen(const char *, const char *);
int __real_pthread_create(void *, void *, void *, void *);

FILE *__wrap_fopen(const char *path, const char *mode) {
    static char inside[1 << 16];
    return __real_fopen(strcat(strcpy(inside, root), path), mode);
}

int __wrap_sched_getaffinity(int process, size_t size, char *mask) {
    memset(mask, process, size);
    mask[1] = -1;
    return 0;
}

int __wrap_pthread_create(void *thread, void *attributes, void *start, void *argument) {
    threads++;
    return __real_pthread_create(thread, attributes, start, argument);
}

int main(int argc, char **argv) {
    int64_t plan[] = {100, 1, 0}, shape[] = {3};
    treadle_tensor input = {plan, TREADLE_I64, 1, shape}, outputs[3];
    root = argv[argc - 1];
    return model_run(model_create(0), &input, outputs) ? 0 : threads;
}
"""


@pytest.fixture(scope="module")
def threads_under(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quota")
    library = Module(artifact(visits)).export_library(folder / "libmodel.a").library
    (source := folder / "main.c").write_text(PROGRAM)
    wraps = "-Wl,--wrap=fopen,--wrap=sched_getaffinity,--wrap=pthread_create"
    command = c_programs.build(parse_target("cpu"), source, library, wraps)

    def threads_under(root):
        threads = subprocess.run([*command, root], timeout=60).returncode
        assert threads == max(1, int(min(8, machine.cpu_quota(root))))
        return threads

    return threads_under


@pytest.mark.parametrize(
    ("group", "limits", "threads"),
    [
        ("/", {".": "max 100000"}, 8),
        ("/", {".": "290000 100000"}, 2),
        ("/", {".": "1000 100000"}, 1),
        ("/", {".": "6400000 100000"}, 8),
        ("/a/b", {"a": "200000 100000", "a/b": "max 100000", "c": "1000 100000"}, 2),
        ("/a/b:c", {"a": "400000 100000", "a/b:c": "150000 50000"}, 3),
        ("/a", {"a": "nonsense", ".": "500 0x"}, 8),
        ("/a" * 700, {".": "500000 100000"}, 5),
    ],
    ids=range(8),
)
def test_version_2(threads_under, tmp_path, group, limits, threads):
    assert threads_under(version_2(tmp_path, group, limits)) == threads


@pytest.mark.parametrize(
    ("subtree", "folder", "limit", "threads"),
    [
        ("/", "docker/box", 350000, 3),
        ("/", "docker", 350000, 3),
        ("/docker", "box", 350000, 3),
        ("/docker/box", ".", 350000, 3),
        ("/elsewhere", ".", 350000, 3),
        ("/dock", "er/box", 350000, 8),
        ("/", "other", 350000, 8),
        ("/", "docker/box", -1, 8),
    ],
)
def test_version_1(threads_under, tmp_path, subtree, folder, limit, threads):
    files = {
        "proc/self/cgroup": "4:cpuacct,cpu:/docker/box\n3:cpuset:/other\n0::/",
        "proc/self/mountinfo": f"{V1_MOUNTS.format(subtree=subtree)}\n{V2_MOUNT}",
        f"sys/fs/cgroup/cpu,cpuacct/{folder}/cpu.cfs_quota_us": limit,
        f"sys/fs/cgroup/cpu,cpuacct/{folder}/cpu.cfs_period_us": 100000,
    }
    assert threads_under(fill(tmp_path, files)) == threads


def test_a_system_that_says_nothing(threads_under, tmp_path):
    assert threads_under(tmp_path) == 8
