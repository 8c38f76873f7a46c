"""Compiles whole models for NEC's Vector Engine, reads their objects, and runs them simulated.

Needs no Vector Engine, but binutils and OpenBLAS. The table goes to the standard output as
Markdown, and progress to the standard error. The exit status is 1 if a target is missed.
"""

import argparse
import re
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import treadle
from benchmarks import engines, models
from benchmarks.devices import compile_afresh
from benchmarks.report import Table
from treadle.debug.check import relative_error
from treadle.driver.options import Options

MODELS = "bert-base", "minilm", "resnet18"
TARGETS = {"own": "llvm -mtriple=ve-linux", "CBLAS": "llvm -mtriple=ve-linux -libs=cblas"}
TOLERANCE = 1e-4
#: All that a library for the Vector Engine may leave undefined. The linker defines the last.
SYMBOLS = frozenset((
    "calloc", "clock_gettime", "free", "getpid", "malloc", "memmove", "mmap", "munmap",
    "pthread_create", "pthread_join", "pthread_self", "pthread_sigmask", "sched_yield",
    "sigfillset", "syscall", "_GLOBAL_OFFSET_TABLE_",
))  # fmt: skip
_TEMPLATE = re.compile(r"(matmul|conv|attention|softmax|normalize)_\d+")


def undefined_symbols(archive):
    """Raises if anything is thread-local."""
    command = ["readelf", "--syms", "--wide", archive]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    rows = [row for row in map(str.split, lines) if len(row) == 8 and row[0] != "Num:"]
    if any(row[3] == "TLS" for row in rows):
        raise ValueError(f"{archive} has thread-local storage")
    return {row[7] for row in rows} - {row[7] for row in rows if row[6] != "UND"}


def add_row(table, name, batch, products):
    what, path = f"{name} at batch {batch} ({products})", str(models.path(name))
    inputs = models.inputs(name, batch)
    shapes = {key: array.shape for key, array in inputs.items()}
    start = time.perf_counter()
    module = treadle.Module(compile_afresh(path, Options(TARGETS[products], shapes)), device="sim")
    cells = [name, batch, products, f"{time.perf_counter() - start:.1f} s"]
    with TemporaryDirectory() as folder:
        undefined = undefined_symbols(module.export_library(Path(folder, "libmodel.a")).library)
    unlisted = undefined - SYMBOLS - ({"cblas_sgemm"} if products == "CBLAS" else set())
    table.expect(not unlisted, f"{what}: needs {', '.join(sorted(unlisted))}")
    if batch > 1:
        table.add(*cells, *[""] * 4)
        return

    engine, start = module.device, time.perf_counter()
    outputs = module.run(inputs).values()
    seconds, total = time.perf_counter() - start, engine.total
    error = max(
        map(relative_error, outputs, engines.onnxruntime_session(path, 1).run(None, inputs))
    )
    table.expect(error <= TOLERANCE, f"{what}: an error of {error:.1e}")
    for kernel, counts in engine.counts.items():
        table.expect(counts.vector_flops or not _TEMPLATE.match(kernel), f"{what}: scalar {kernel}")
    counted = ["", ""]
    if products == "own":
        counted = [f"{total.vector_share:.3%}", f"{total.mean_length:.0f}"]
        is_long = total.vector_share >= 0.99 and total.mean_length >= 200
        table.expect(is_long or name != "bert-base", f"{what}: too little is in long vectors")
    table.add(*cells, f"{error:.1e}", *counted, f"{seconds:.1f} s")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vector_engine", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    names = parser.parse_args().models
    models.prepare(names)
    table = Table(
        "Models on the Vector Engine",
        "Pretrained models, with 128 tokens, in the simulator on 8 threads. The error is the "
        "largest against ONNX Runtime, as a share of the largest output. The time of a simulation "
        "says nothing of the machine's.",
        ("Model", "Batch", "Products", "Compile", "Error", "In vectors", "Length", "Simulation"),
    )
    for name in names:
        for products in TARGETS:
            add_row(table, name, 1, products)
        if name == "bert-base":
            add_row(table, name, 32, "own")
    print(table)
    for miss in table.missed:
        print(f"- Missed: {miss}")
    return 1 if table.missed else 0


if __name__ == "__main__":
    sys.exit(main())
