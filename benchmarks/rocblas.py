"""Has a real rocBLAS multiply random matrices with a library that Treadle built for it.

rocBLAS, and Tensile's host library in it, read the files, choose kernels and pack arguments. A
stand-in for HIP runs each launch in the simulator. The exit status is 1 unless every result is
NumPy's. It needs a C compiler, and the libraries that rocBLAS links to, except HIP.
"""

import argparse
import ctypes
import os
import re
import sys
import tempfile
from ctypes import c_int, c_int64, c_void_p
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.emulator import ARCHITECTURES, Emulator, open_emulator
from benchmarks.rocblas_hip import StandIn, build_library
from treadle.gemm.index import read_index
from treadle.gemm.launch import Scratch
from treadle.gemm.problem import Problem
from treadle.gemm.selection import select
from treadle.gemm.validation import mismatch, random_matrix
from treadle.sim import Simulator
from treadle.targets import parse_target

#: From rocblas-types.h.
OPERATIONS = {"N": 111, "T": 112, "C": 113}
DATATYPES = {"H": 150, "S": 151, "D": 152, "C": 154, "Z": 155, "I8": 160, "4xi8": 160, "I": 162}
DATATYPES |= {"B": 168, "F8": 170, "B8": 171}
COMPUTE_F32, PACK_INT8X4 = 300, 1
FLAGS = {"Fp16AltImpl": 4, "StochasticRounding": 32}
#: The most M, N, batch and K of small, flat, large and deep problems, and the share of each.
SHAPES = {(70, 70, 4, 70): 0.4, (300, 20, 3, 300): 0.25, (2800, 1400, 1, 12): 0.1}
SHAPES |= {(70, 70, 2, 6000): 0.25}
EMULATED_SHAPES = {(70, 70, 2, 40): 1.0}


def random_problem(kind, random, shapes):
    most = list(shapes)[random.choice(len(shapes), p=list(shapes.values()))]
    size = [int(random.integers(1 + each // 2 * (each > 1000), each + 1)) for each in most]
    size[3] *= random.random() > 0.04
    scalars = [int(each) for each in random.choice([0, 1, -1, 2, -3], 4, p=[0.1, 0.3, *[0.2] * 3])]
    alpha, beta = (complex(*scalars[n::2]) if kind.is_complex else scalars[n] for n in (0, 1))
    problem = Problem.dense(kind, tuple(size), alpha, beta * (random.random() > 0.25))
    steps = {"c_is_d": bool(random.integers(2))}
    for matrix, (rows, columns) in kind.stored_shapes(problem.size).items():
        leading = max(rows, 1) + int(random.choice([0, 0, 1, 5]))
        stride = leading * columns + int(random.choice([0, 3]))
        is_shared = matrix in "ab" and random.random() < 0.1
        steps |= {f"ld{matrix}": leading, f"stride_{matrix}": 0 if is_shared else stride}
    if steps["c_is_d"]:
        steps |= {"ldc": steps["ldd"], "stride_c": steps["stride_d"]}
    return replace(problem, **steps)


class RocBlas:
    def __init__(self, path, hip):
        self._library, self.hip, self._handle = ctypes.CDLL(str(path)), hip, c_void_p()
        assert self._library.rocblas_create_handle(ctypes.byref(self._handle)) == 0, hip.faults
        self._library.rocblas_get_version_string(text := ctypes.create_string_buffer(200), 200)
        self.version = text.value.decode()

    def initialize(self):
        self._library.rocblas_initialize()

    def fault_in(self, kind, problem, random):
        """None if the result is right."""
        hip = self.hip
        arrays = {matrix: random_matrix(kind, problem, matrix, random) for matrix in "abdc"}
        found = np.empty_like(arrays["d"])
        with Scratch(hip.device) as memory:
            spans = {matrix: memory.upload(matrix, array) for matrix, array in arrays.items()}
            given = memory.as_arguments(kind, problem, spans)
            if problem.c_is_d:
                arrays["c"], given["c"] = arrays["d"], given["d"]
            own = {span.address: span for span in given.values()}
            hip.spans |= own
            status = self._gemm(kind, problem, given)
            hip.spans = {at: span for at, span in hip.spans.items() if at not in own}
            hip.device.download(found.ctypes.data, spans["d"].address, found.nbytes)
        if status or hip.faults:
            return f"status {status}. " + "".join(hip.faults.pop() for _ in list(hip.faults))
        return mismatch(kind, problem, arrays, found)

    def _gemm(self, kind, problem, spans):
        is_float8, packing = kind.element("a").is_float8, 1 + 3 * kind.element("a").is_packed
        alpha, beta = (np.array(each, kind.scalar.numpy) for each in (problem.alpha, problem.beta))

        def matrix(name):
            """rocBLAS counts packed bytes one by one, but not from one pack to the next along K."""
            (leading, stride), each = problem.steps(name), packing if name in "ab" else 1
            leading *= each if (kind.trans_a if name == "a" else not kind.trans_b) else 1
            pointer, datatype = c_void_p(spans[name].address), DATATYPES[kind.element(name).letter]
            return pointer, datatype, leading, *[c_int64(stride * each)] * (not kind.has_tables)

        if hasattr(self._library, "rocblas_set_math_mode"):
            self._library.rocblas_set_math_mode(self._handle, int(kind.mode == "XFloat32"))
        name = f"rocblas_gemm{'_strided' * (not kind.has_tables)}_batched_ex{'3' * is_float8}"
        return getattr(self._library, name)(
            self._handle,
            *[OPERATIONS[each] for each in kind.transposes],
            *(problem.m, problem.n, problem.k * packing),
            *(c_void_p(alpha.ctypes.data), *matrix("a"), *matrix("b")),
            *(c_void_p(beta.ctypes.data), *matrix("c"), *matrix("d")),
            problem.batch,
            COMPUTE_F32 if is_float8 else DATATYPES[kind.scalar.letter],
            *(0, 0, c_int(FLAGS.get(kind.mode, 0) | PACK_INT8X4 * (packing > 1))),
        )


def judge(rocblas, tables, count, seed, shapes):
    """Goes round the tables. Gives whether all was right."""
    hip, random = rocblas.hip, np.random.default_rng(seed)
    order, judged, right, alike, passed_over = random.permutation(len(tables)), 0, 0, 0, 0
    while judged < count:
        table = tables[order[judged % len(order)]]
        problem, first = random_problem(table.kind, random, shapes), len(hip.launched)
        hip.built_in_launches = 0
        fault = rocblas.fault_in(table.kind, problem, random)
        if hip.built_in_launches or not (fault or hip.launched[first:]):
            if (passed_over := passed_over + 1) > 10 * count:
                raise SystemExit(f"rocBLAS does not use Tensile for {table.kind.name} on this chip")
            continue
        judged, right = judged + 1, right + (fault is None)
        alike += hip.launched[first:][:1] == [select(table, problem).entry.kernel]
        if fault:
            print(f"Wrong: {table.kind.name}, {problem}: {fault}", file=sys.stderr)
    print(
        f"rocBLAS {rocblas.version} on {hip.target.name}: {right} of {judged} right, by "
        f"{len(set(hip.launched))} kernels. It chose as Treadle does for {alike}. "
        f"{passed_over} more problems did not reach Tensile."
    )
    return right == judged


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rocblas", description=__doc__)
    parser.add_argument("rocblas", type=Path, help="the file librocblas.so")
    parser.add_argument("library", type=Path, help="what `treadle gemm build` made for it")
    parser.add_argument("--arch", help="by default the library's first")
    parser.add_argument("--problems", type=int, default=125)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--initialize", action="store_true", help="load all files at the start")
    parser.add_argument(
        "--emulator", type=Path, help="a checkout of tinygrad, to run the code objects themselves"
    )
    options = parser.parse_args()
    index = read_index(options.library)
    chip = options.arch or index.architectures[0]
    device, shapes = Simulator(parse_target(chip)), SHAPES
    if options.emulator:
        if device.target.cpu not in ARCHITECTURES:
            parser.error(f"the emulator has only {', '.join(ARCHITECTURES)}")
        device, shapes = Emulator(device.target, open_emulator(options.emulator)), EMULATED_SHAPES
    os.environ["ROCBLAS_TENSILE_LIBPATH"] = str(options.library)
    with options.rocblas.open("rb") as file, tempfile.TemporaryDirectory() as folder:
        soname = re.search(rb"libamdhip64\.so\.\d+", file.read(64 << 20))[0].decode()
        build_library(Path(folder, soname))
        hip = StandIn(Path(folder, soname), options.library, device)
    rocblas = RocBlas(options.rocblas, hip)
    if options.initialize:
        rocblas.initialize()
    tables = [table for table in index.tables if table.architecture == chip]
    return 0 if judge(rocblas, tables, options.problems, options.seed, shapes) else 1


if __name__ == "__main__":
    sys.exit(main())
