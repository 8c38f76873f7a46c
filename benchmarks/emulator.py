"""Runs whole models, from their final code objects, in tinygrad's emulator of AMD's instructions.

That tests what the simulator cannot: LLVM's back end, the linker, the kernel descriptors, and our
reading of the matrix instructions. It needs a checkout of tinygrad (its wheel lacks the emulator)
and clang. The exit status is 1 if a result differs from NumPy's, or a model cannot be run.
"""

import argparse
import ctypes
import os
import struct
import sys
import time
from functools import partial
from pathlib import Path

from benchmarks import code_objects, emulator_repairs
from benchmarks.report import Table
from treadle.codegen.workers import Workers
from treadle.debug.check import TOLERANCES, relative_error
from treadle.graph import ops
from treadle.graph.evaluator import evaluate
from treadle.graph.formulas import activations, windows
from treadle.ir.device import Span
from treadle.ir.dtypes import DType
from treadle.objects.elf import ObjectFile
from treadle.runtime.device_executable import DeviceExecutable
from treadle.selftest import cases, packed
from treadle.selftest.tensors import model_of
from treadle.selftest.trials import Bench
from treadle.sim import Simulator
from treadle.targets import parse_target

#: The emulator's name for each chip's instruction set.
ARCHITECTURES = {
    **dict.fromkeys(("gfx90a", "gfx942", "gfx950"), "cdna"),
    **dict.fromkeys(("gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151"), "rdna3"),
    **dict.fromkeys(("gfx1200", "gfx1201"), "rdna4"),
}
#: From "Kernel Descriptor" in LLVM's AMDGPU guide: the bytes of shared and of private memory, the
#: distance to the code, COMPUTE_PGM_RSRC2, and which values the first scalar registers get.
DESCRIPTOR = struct.Struct("<II8xq28xIH")
SCRATCH_BUFFER, ARGUMENTS, FLAT_SCRATCH, ANY_VALUE = 1, 8, 32, 127
#: Where a dispatch puts the size of shared memory in COMPUTE_PGM_RSRC2, and in what unit.
SHARED_SHIFT, SHARED_UNIT = 15, 512
#: The emulator has no caches, and does not decode these. They are replaced with s_nop.
CACHE_CONTROL, NO_OPERATION = (
    "buffer_gl[01]_inv|global_inv|global_wb",
    struct.pack("<I", 0xBF800000),
)


class Emulator(Simulator):
    """It has the simulator's memory, which is the host's, and nothing else of it."""

    def __init__(self, target, run_asm):
        super().__init__(target)
        self._run_asm, self._loaded = run_asm, {}

    def load(self, kernels):
        for kernel in kernels:
            file = ObjectFile(kernel.code)
            placed = [(file.headers[n].address, each.contents) for n, each in file.sections()]
            # The decoder reads a little past an instruction.
            image = ctypes.create_string_buffer(max(at + len(x) for at, x in placed) + 16)
            for at, contents in placed:
                image[at : at + len(contents)] = contents
            for at, words in code_objects.instructions(kernel, self.target, CACHE_CONTROL):
                image[at : at + 4 * words] = NO_OPERATION * words
            (at,) = (each.offset for each in file.symbols() if each.name == f"{kernel.name}.kd")
            self._loaded[kernel.name] = kernel, image, at

    def launch_grid(self, name, grid, arguments):
        values = [each.address if isinstance(each, Span) else each for each in arguments]
        self.launch_packed(name, grid, bytes((ctypes.c_int64 * len(values))(*values)))

    def launch_packed(self, name, grid, arguments):
        kernel, image, at = self._loaded[name]
        shared, private, distance, resources, wanted = DESCRIPTOR.unpack_from(image, at)
        if wanted & ANY_VALUE & ~(SCRATCH_BUFFER | ARGUMENTS | FLAT_SCRATCH) or kernel.takes_table:
            raise NotImplementedError(f"{name} takes more than its arguments")
        # Wide loads may pass the last.
        words = ctypes.create_string_buffer(arguments, len(arguments) + 128)
        high, low = divmod(ctypes.addressof(words), 1 << 32)
        self._run_asm(
            *(ctypes.addressof(image) + at + distance, len(image) - at - distance),
            *(*grid, kernel.workgroup, 1, 1, ctypes.addressof(words)),
            rsrc2=resources | -(-shared // SHARED_UNIT) << SHARED_SHIFT,
            scratch_size=private,
            arch=ARCHITECTURES[self.target.cpu],
            user_data=[0] * 4 * bool(wanted & SCRATCH_BUFFER) + [low, high],
        )


def open_emulator(checkout):
    os.environ.setdefault("CC", str(code_objects.find_tool("clang")))
    sys.path.insert(0, str(checkout))
    from test.mockgpu.amd import emu

    emulator_repairs.repair(emu)
    return emu.run_asm


def cnn(t):
    """A stem, a pool, a residual block, a depthwise layer and a classifier."""
    x = cases.conv_layer(t, t.floats(1, 3, 16, 16), 16, 3)
    (x,) = windows.max_pool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, outputs=1)
    x = cases.conv_layer(t, ops.add(x, cases.conv_layer(t, x, 16, 3)), 16, 3, groups=16)
    x = ops.flatten(ops.mean(x, [2, 3]), 1)
    return ops.add(ops.matmul(x, t.weights(16, 10)), t.weights(10))


def transformer(t, tokens=20, width=32):
    """An embedding, and a layer of BERT's kind with two heads."""

    def dense(x):
        return ops.add(ops.matmul(x, t.weights(width, width)), t.weights(width))

    x = ops.gather(t.weights(50, width), t.integers(50, tokens), 0)
    q, k, v = (ops.swap_axes(ops.reshape(dense(x), (tokens, 2, width // 2)), 0, 1) for _ in "qkv")
    y = ops.attention(q, ops.swap_axes(k, 1, 2), v, 0.25, t.floats(tokens), None)
    x = ops.add(x, dense(ops.flatten(ops.swap_axes(y, 0, 1), 1)))
    x = ops.normalize(x, 1, 1e-5, centered=True)
    return ops.softmax(ops.add(x, dense(activations.gelu(dense(x)))))


#: Each model's graph, its dtype, and its tolerance.
MODELS = {
    **{
        f"{recipe.__name__}-{dtype}": (recipe, dtype, TOLERANCES[dtype])
        for recipe in (cnn, transformer)
        for dtype in (DType.f32, DType.f16)
    },
    **{
        f"decoder-{name}": (
            partial(packed.decoder, tokens=n, width=64),
            DType.f32,
            cases.BYTE_TOLERANCE,
        )
        for name, n in (("token", 1), ("prompt", 18))
    },
}


def errors_of(name, chip, workers, run_asm):
    """Against NumPy and against the simulator, and the number of kernels."""
    model, inputs = model_of(*MODELS[name][:2])
    artifact, target = Bench(chip, None, workers).build(model), parse_target(chip)
    emulated, simulated = (
        DeviceExecutable(artifact, device).run(list(inputs.values()))["y0"]
        for device in (Emulator(target, run_asm), Simulator(target))
    )
    expected = evaluate(model, inputs)["y0"], simulated
    return *(relative_error(emulated, each) for each in expected), len(artifact.kernels)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.emulator", description=__doc__)
    parser.add_argument("tinygrad", type=Path, help="the folder of the checkout")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--chips", nargs="+", choices=ARCHITECTURES, default=ARCHITECTURES)
    options = parser.parse_args()
    if not (options.tinygrad / "test/mockgpu/amd/emu.py").is_file():
        parser.error(f"{options.tinygrad} has no test/mockgpu/amd/emu.py")
    if not all(map(code_objects.find_tool, ("clang", "llvm-objdump"))):
        return "needs clang and llvm-objdump: apt-get install clang-22 llvm-22"
    run_asm = open_emulator(options.tinygrad)
    table = Table(
        "Models in tinygrad's emulator",
        "Errors are shares of the largest output.",
        ("Model", "Chip", "Kernels", "From NumPy", "From the simulator", "Seconds"),
    )
    with Workers() as workers:
        for chip in options.chips:
            for name in options.models:
                what, start = f"{name} on {chip}", time.perf_counter()
                try:
                    *errors, kernels = errors_of(name, chip, workers, run_asm)
                except (RuntimeError, ValueError) as failure:  # An instruction that it lacks.
                    table.expect(False, f"{what}: {failure}")
                    continue
                seconds = f"{time.perf_counter() - start:.0f}"
                table.add(name, chip, kernels, *(f"{each:.1e}" for each in errors), seconds)
                table.expect(errors[0] <= MODELS[name][2], f"{what}: an error of {errors[0]:.1e}")
                print(*table.rows[-1], file=sys.stderr)
    print(table, *(f"- Missed: {miss}" for miss in table.missed), sep="\n")
    return 1 if table.missed else 0


if __name__ == "__main__":
    sys.exit(main())
