"""ResNet-50 and BERT through `torch.compile`, beside Inductor and eager PyTorch."""

import statistics
import time
from contextlib import ExitStack

import numpy as np

from benchmarks import models
from benchmarks.processes import Contestant, Latency, take_turns
from benchmarks.report import Table, milliseconds

NAMES = "resnet50", "bert-base"
TREADLE, FROZEN, EAGER = "Treadle", "Treadle, frozen", "Eager"
#: The keywords of `torch.compile`. Both compilers read live weights unless they are frozen.
BACKENDS = {
    TREADLE: {"backend": "treadle", "options": {"fallback": False}},
    FROZEN: {"backend": "treadle", "options": {"fallback": False, "freezing": True}},
    "Inductor": {"backend": "inductor"},
    "Inductor, frozen": {"backend": "inductor", "options": {"freezing": True}},
    EAGER: None,
}
#: The largest difference from eager PyTorch, as a share of its largest value.
TOLERANCE = 1e-4


class TorchLatency(Latency):
    def __init__(self, name, backend, threads):
        import torch
        from torch._inductor import config

        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        keywords, model = BACKENDS[backend], models.torch_model(name)
        # Inductor looks at this setting before it looks at its options.
        config.freezing = backend == "Inductor, frozen"
        compiled = torch.compile(model, **keywords) if keywords else model
        self._run = lambda inputs: compiled(*inputs).numpy()
        self._inputs = [torch.from_numpy(array) for array in models.inputs(name).values()]
        start = time.perf_counter()
        self.warm_up()
        self._first_call = time.perf_counter() - start

    def first_call(self):
        return self._first_call


def pytorch(options):
    table = Table(
        "torch.compile",
        "Median latency at batch 1, with the seconds of the first call, which compiles unless the "
        "backend's cache has the model. The error is Treadle's largest difference from eager "
        "PyTorch, as a share of the largest output.",
        ("Model", "Threads", *BACKENDS, "Error"),
    )
    for name in (each for each in NAMES if each in options.models):
        for threads in options.threads:
            with ExitStack() as stack:
                contestants, first = {}, {}
                for backend in BACKENDS:  # one at a time, so that each compile has the machine
                    contestant = Contestant(TorchLatency, name, backend, threads)
                    contestants[backend] = stack.enter_context(contestant)
                    first[backend] = contestant.call("first_call")
                compared = TREADLE, FROZEN, EAGER
                *actual, expected = (contestants[each].call("warm_up") for each in compared)
                results = take_turns(contestants, options.rounds)
            error = np.abs(np.stack(actual) - expected).max() / np.abs(expected).max()
            cells = [
                f"{milliseconds(statistics.median(results[backend]))} ({first[backend]:.0f} s)"
                for backend in BACKENDS
            ]
            table.add(name, threads, *cells, f"{error:.1e}")
            table.expect(error <= TOLERANCE, f"{name} through torch.compile matches eager PyTorch")
    return table
