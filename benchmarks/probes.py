"""Measurements that need a fresh process. This module imports no engine before its clock runs."""

import importlib
import os
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks import engines


class Start(NamedTuple):
    """Seconds and bytes from a fresh process to a model's first result."""

    load: float
    import_and_load: float
    first_run: float
    #: Less what was resident once the library had been imported.
    model_memory: int
    peak_memory: int


def cold_compile(path, empty_cache):
    """Seconds from before `import treadle` to a module that is ready to run."""
    os.environ["TREADLE_CACHE_DIR"] = empty_cache
    start = time.perf_counter()
    import treadle

    treadle.compile(path)
    return time.perf_counter() - start


def start_up(setup, inputs):
    """The measurements, and the model's output."""
    before_import = time.perf_counter()
    for library in engines.LIBRARIES[setup.engine]:
        importlib.import_module(library)
    before_load = time.perf_counter()
    library_memory = memory("VmRSS")
    run = engines.start(setup)
    loaded = time.perf_counter()
    run(inputs)
    first_run = time.perf_counter() - loaded
    # ONNX Runtime settles on its memory plan in the second run.
    output = run(inputs)
    peak = memory("VmHWM")
    times = loaded - before_load, loaded - before_import, first_run
    return Start(*times, peak - library_memory, peak), output


def memory(field, process="self"):
    # Not getrusage, whose peak a process inherits from its parent.
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    status = dict(line.split(":", 1) for line in lines)
    return int(status[field].split()[0]) * 1024
