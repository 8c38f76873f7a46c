from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.programs import artifact, in_new_process, visits
from treadle.codegen.support.layout import MOST_TEAMS
from treadle.module import Module


def visit(module, tasks, launches=1, microseconds=0):
    """Checks that each launch ran each task once, and gives the threads of the last one."""
    outputs = module.run({"plan": np.array([tasks, launches, microseconds])})
    per_slot = (tasks - np.arange(min(tasks, 1024)) + 1023) // 1024
    np.testing.assert_array_equal(outputs["sums"], per_slot * launches * (launches + 1) // 2)
    assert outputs["early"] == 0
    assert set(outputs["threads"]) <= set(range(module.threads))
    return outputs["threads"]


@pytest.mark.parametrize("threads", [1, 2, 3, 8])
@pytest.mark.parametrize("tasks", [0, 1, 2, 3, 7, 64, 1500])
def test_each_task_runs_once(threads, tasks):
    visit(Module(artifact(visits), threads), tasks, launches=100_000 // (tasks + 4))


def test_more_tasks_than_one_round_holds():
    visit(Module(artifact(visits), 2), (1 << 24) + 5)


def test_sleeping_workers_are_woken_and_start_on_their_own_shares():
    module = Module(artifact(visits), 3)
    visit(module, 3)
    visit(module, 1, microseconds=50_000)
    # A worker that the system is slow to schedule is not waited for, so allow it many chances.
    starts = (list(visit(module, 6, microseconds=5000)[::2]) for _ in range(200))
    assert [0, 1, 2] in starts


def test_modules_with_different_thread_counts_share_the_pool():
    def run(threads):
        module = Module(artifact(visits), threads)
        for tasks in range(1, 60):
            visit(module, tasks, launches=50, microseconds=int(tasks == 5))

    with ThreadPoolExecutor(4) as callers:
        list(callers.map(run, [2, 3, 5, 8] * 2))


def test_calls_at_once_share_a_worker_or_get_one_each_where_there_are_processors(tmp_path):
    script = """
        import os, threading, time
        from treadle.targets import host

        host.default_threads = lambda: PROCESSORS
        module, before = load(path, threads=2), len(os.listdir("/proc/self/task"))

        def workers():
            return len(os.listdir("/proc/self/task")) - before - 1

        # This one launch holds its threads for as long as the process lasts.
        endless = {"plan": np.array([1 << 19, 1, 2000])}
        threading.Thread(target=module.run, args=[endless], daemon=True).start()
        while workers() < 1:
            time.sleep(0.001)
        runs = (module.run({"plan": np.array([50, 1, 2000])}) for _ in range(100))
        assert any(each["threads"].sum() > 10 for each in runs)
        assert workers() == PROCESSORS // 2
    """
    for processors in (2, 4):
        in_new_process(visits, tmp_path, script.replace("PROCESSORS", str(processors)))


def test_more_calls_at_once_than_there_are_teams():
    module = Module(artifact(visits), 3)
    with ThreadPoolExecutor(MOST_TEAMS + 6) as callers:
        list(callers.map(lambda _: visit(module, 9, 4, 10_000), range(MOST_TEAMS + 6)))


def test_workers_start_lazily_block_signals_and_are_shared(tmp_path):
    script = """
        import os, pathlib, re, signal, time

        before = set(os.listdir("/proc/self/task"))

        def workers_after(threads, tasks):
            load(path, threads=threads).run({"plan": np.array([tasks, 1, 0])})
            return set(os.listdir("/proc/self/task")) - before

        counts = [len(workers_after(*run)) for run in [(1, 9), (4, 1), (2, 9), (4, 9), (3, 9)]]
        assert counts == [0, 0, 1, 3, 3], counts
        assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
        for worker in workers_after(2, 9):
            status = pathlib.Path(f"/proc/self/task/{worker}/status")
            while "(sleeping)" not in status.read_text():
                time.sleep(0.01)
            blocked = int(re.search(r"SigBlk:\\s*(\\w+)", status.read_text())[1], 16)
            assert blocked >> (signal.SIGINT - 1) & 1
    """
    in_new_process(visits, tmp_path, script)


def test_fork_while_another_thread_runs_and_exit_while_it_still_does(tmp_path):
    script = """
        import os, threading

        module = load(path, threads=3)
        started = threading.Event()

        def keep_running():
            while True:
                module.run({"plan": np.array([6, 5, 1000])})
                started.set()

        def uses_workers(module):
            for _ in range(200):
                outputs = module.run({"plan": np.array([6, 2, 1000])})
                assert list(outputs["sums"]) == [3] * 6
                if outputs["threads"].any():
                    return True

        threading.Thread(target=keep_running, daemon=True).start()
        started.wait()
        for _ in range(5):
            if (child := os.fork()) == 0:
                os._exit(0 if uses_workers(module) and uses_workers(load(path, threads=2)) else 1)
            assert os.waitpid(child, 0)[1] == 0
    """
    in_new_process(visits, tmp_path, script)


def test_a_run_goes_on_when_no_thread_can_be_started(tmp_path):
    script = """
        import mmap, resource

        module = load(path, threads=64)
        with open("/proc/self/statm") as sizes:
            limit = int(sizes.read().split()[0]) * mmap.PAGESIZE + (16 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        assert list(module.run({"plan": np.array([99, 2, 0])})["sums"]) == [3] * 99
    """
    in_new_process(visits, tmp_path, script)
