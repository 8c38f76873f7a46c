"""A matrix product in the kernel language, against OpenBLAS: `python -m benchmarks.kernels`."""

import argparse
import ctypes
import importlib
import os
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.processes import Contestant, Latency, Roof, in_fresh_process, take_turns

#: OpenBLAS falls back to old kernels on a processor that it does not know, so these race too.
CORE_TYPES = {"avx512f": "SkylakeX", "avx2": "Haswell"}


def build(size, threads):
    import treadle
    from examples.gemm_steps import STEPS, matmul

    tensors = matmul(size, size, size)
    return treadle.build(STEPS[-1](*tensors), tensors, name="gemm", threads=threads)


def build_seconds(size):
    """To import the language, and then to start workers, lower and build, with an empty cache."""
    with tempfile.TemporaryDirectory() as os.environ["TREADLE_CACHE_DIR"]:
        start = time.perf_counter()
        importlib.import_module("treadle.te")
        imported = time.perf_counter()
        build(size, 1)
        return imported - start, time.perf_counter() - imported


class Product(Latency):
    """Both engines read plain row-major operands, so packing is part of the time."""

    def __init__(self, engine, size, threads):
        import numpy as np

        a, b = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
        c = np.empty_like(a)
        multiply = build(size, threads) if engine == "treadle" else np.matmul
        self._run, self._inputs = lambda arrays: multiply(*arrays), (a, b, c)
        self.warm_up()
        np.testing.assert_allclose(c[::97], a[::97].astype(float) @ b, atol=2e-6 * size)

    def core(self):
        """The kernels that NumPy's OpenBLAS chose."""
        maps = Path("/proc/self/maps").read_text().split()
        library = ctypes.CDLL(next(each for each in maps if "openblas" in each))
        names = "scipy_openblas_get_corename64_", "openblas_get_corename"
        function = next(getattr(library, name) for name in names if hasattr(library, name))
        function.restype = ctypes.c_char_p
        return function().decode()


def compare(size, threads, rounds):
    from treadle.targets import host

    forced = [core for feature, core in CORE_TYPES.items() if feature in host.features()][:1]
    with ExitStack() as stack:

        def start(core, blas_threads, *arguments):
            # OpenBLAS reads these as it loads, and a new process may load it before it runs us.
            os.environ.pop("OPENBLAS_CORETYPE", None)
            os.environ.update({"OPENBLAS_CORETYPE": core} if core else {})
            os.environ["OPENBLAS_NUM_THREADS"] = str(blas_threads)
            return stack.enter_context(Contestant(*arguments))

        peers = [start(core, threads, Product, "openblas", size, threads) for core in ["", *forced]]
        named = {f"OpenBLAS ({each.call('core')})": each for each in peers}
        ours = start("", 1, Product, "treadle", size, threads)
        results = take_turns(
            {**named, "Treadle": ours, "peak": start("", 1, Roof, "PeakMeter", threads)}, rounds
        )

    flops, peaks = 2 * size**3, results.pop("peak")
    for name, seconds in results.items():
        share = statistics.median(flops / t / peak for t, peak in zip(seconds, peaks, strict=True))
        rate = flops / statistics.median(seconds) / 1e9
        print(f"  {name:24} {rate:6.1f} GFLOP/s, {share:4.0%} of peak")
    ratios = (
        statistics.median(a / b for a, b in zip(results[name], results["Treadle"], strict=True))
        for name in named
    )
    print(f"  Treadle runs at {min(ratios):.2f} times the speed of the faster OpenBLAS")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1024)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    importing, building = in_fresh_process(build_seconds, options.size)
    print(f"Importing takes {importing:.2f} s, and lowering and building {building:.2f} s")
    for threads in options.threads:
        print(f"{options.size} x {options.size} x {options.size}, {threads} thread(s)")
        compare(options.size, threads, options.rounds)


if __name__ == "__main__":
    main()
