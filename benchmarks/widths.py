"""How a model's work divides among more cores than this machine has.

Each kernel is cut into the tasks of that many threads. One thread runs them and times each, and
the pool's dealing and stealing are then played out with those times. Each launch is made twice, and
the second is timed, or the first task to read some weights would wait for them on behalf of all.
So the results of these runs mean nothing.
"""

import heapq
import itertools
import time
from collections import Counter, deque
from dataclasses import replace
from functools import partial
from statistics import median

import numpy as np

from benchmarks.report import Table
from benchmarks.workloads import WORKLOADS
from treadle.driver.compilation import Compilation
from treadle.driver.front_halves import program_of
from treadle.driver.options import Options
from treadle.frontends.source import open_source
from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.module import Module

WIDTHS = 16, 64
#: The least share of each width that a model's division must keep busy.
MUST = {16: 0.7, 64: 0.5}
_MODELS = (
    *("resnet18", "resnet50", "bert-base", "minilm", "vit-base", "distilgpt2", "zoo:mobilenetv2"),
    *("zoo:densenet121", "minilm-16x128", "minilm-int8", "whisper-encoder", "distilgpt2-cache"),
)
_MOST_TASKS = 1 << 20


class TimedTasks:
    """A build whose tasks each note their kernel, their number and the time as they start."""

    def __init__(self, path, shapes):
        # Its first words are the number of threads to divide for, and the number of notes.
        self._log = np.zeros((_MOST_TASKS, 4), np.int64)
        run = Compilation(str(path), Options("cpu", shapes), watch=lambda *_: None)
        built = run.build("", partial(self._program, open_source(path)))
        self._module = Module(built.artifact, threads=1)

    def launches(self, inputs, threads, rounds):
        """Each launch's kernel, and the least seconds of each of its tasks."""
        seconds = []
        for _ in range(rounds):
            self._log[0, :2] = threads, 0
            self._module.run(inputs)
            kernels, tasks, whole, nanoseconds = self._log[1 : self._log[0, 1] + 1].T
            seconds.append(np.diff(whole * 10**9 + nanoseconds) / 1e9)
        least, starts = np.min(seconds, 0), np.flatnonzero(tasks == 0)
        second = [*itertools.pairwise(starts)][1::2]
        return [(self._names[kernels[a]], least[a:b]) for a, b in second]

    def _program(self, source, run):
        program = program_of(source, run)
        host, *others = program.functions
        log = ex.reinterpret(ex.as_expr(self._log.ctypes.data), ir.pointer_to(DType.i64))

        def note(kernel, task):
            b = Builder()
            count = b.symbol(ex.add(ex.load(log, 1), 1), "count")
            b.store(log, 1, count)
            b.store(log, 4 * count, kernel)
            b.store(log, 4 * count + 1, task)
            b.call("clock_gettime", time.CLOCK_MONOTONIC, ex.address(log, 4 * count + 2))
            return b.finish()

        threads, *steps, end = host.body
        steps = [x for step in steps for x in [step] * (1 + isinstance(step, ir.Launch))]
        host = replace(
            host, body=(replace(threads, value=ex.load(log, 0)), *steps, *note(0, 0), end)
        )
        self._names = [each.name for each in others]
        others = (
            replace(each, body=note(n, each.parameters[0]) + each.body) if each.is_kernel else each
            for n, each in enumerate(others)
        )
        return replace(program, functions=(host, *others))


def makespan(seconds, threads):
    """A thread takes its own share from the front, and then the others' from the back."""
    threads = min(threads, len(seconds))
    edges = [-(-len(seconds) * n // threads) for n in range(threads + 1)]
    shares = [deque(seconds[a:b]) for a, b in itertools.pairwise(edges)]
    free = [(0.0, thread) for thread in range(threads)]
    for _ in seconds:
        now, thread = heapq.heappop(free)
        share = next(filter(None, shares[thread:] + shares[:thread]))
        heapq.heappush(
            free, (now + (share.popleft() if share is shares[thread] else share.pop()), thread)
        )
    return max(free)[0]


def widths(options):
    table = Table(
        "More cores",
        "Tasks are those of a launch: the fewest, and the median. Imbalance is the time of the "
        "slowest thread over the mean, and repeated work is that of all the tasks over one "
        "thread's. The speedup follows from both, and leaves out memory's and the pool's limits.",
        ("Model", "Threads", "Tasks", "Imbalance", "Repeated", "Speedup", "Idles most"),
    )
    for workload in (WORKLOADS[name] for name in options.models if name in _MODELS):
        case = workload.prepare()
        shapes = {name: x.shape for name, x in case.inputs.items()}
        path = case.files.get(options.exporter) or min(case.files.values())
        timed = TimedTasks(path, None if workload.is_symbolic else shapes)
        alone = sum(each.sum() for _, each in timed.launches(case.inputs, 1, options.rounds))
        for threads in WIDTHS:
            launches, idle = timed.launches(case.inputs, threads, options.rounds), Counter()
            for kernel, seconds in launches:
                idle[kernel.rpartition("_")[0]] += (
                    makespan(seconds, threads) - seconds.sum() / threads
                )
            work, counts = sum(x.sum() for _, x in launches), [len(x) for _, x in launches]
            span = work / threads + idle.total()
            table.add(
                *(workload.name, threads, f"{min(counts)}, {median(counts):.0f}"),
                *(f"{span * threads / work:.2f}", f"{work / alone:.2f}", f"{alone / span:.1f}"),
                f"`{idle.most_common(1)[0][0]}`",
            )
            table.expect(
                alone / span >= MUST[threads] * threads,
                f"{workload.name} keeps under {MUST[threads]:.0%} of {threads} cores busy",
            )
    return table
