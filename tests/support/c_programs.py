"""Links exported libraries with C programs and runs them, under QEMU if need be."""

import io
import subprocess
from pathlib import Path

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype, tensor_dtype_to_np_dtype

from tests.support import needs, processors
from treadle.export.linking import program_flags
from treadle.targets import parse_target

STRICT = ("-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-Wl,--fatal-warnings")
_DRIVER = Path(__file__).with_name("driver.c")
_QEMU_CPUS = {"aarch64": "cortex-a53", "riscv64": "rv64,v=true,vlen=128,vext_spec=v1.0"}


def tools(target):
    """The C compiler for a target, and what comes before a program in the command that runs it."""
    if processors.is_native(target):
        return needs.tool("gcc"), []
    processors.need_emulated(target)
    machine = target.triple.partition("-")[0]
    qemu = needs.tool(f"qemu-{machine}", "qemu-user")
    if target.triple == parse_target("cpu").triple:
        return needs.tool("gcc"), [qemu, "-cpu", "max"]
    package = f"gcc-{machine.replace('_', '-')}-linux-gnu"
    compiler = needs.tool(f"{machine}-linux-gnu-gcc", package)
    cpu = "max" if "dotprod" in target.features else _QEMU_CPUS.get(machine, "max")
    return compiler, [qemu, "-cpu", cpu, "-L", f"/usr/{machine}-linux-gnu"]


def build(target, source, *libraries):
    """Gives the command that runs the program."""
    (compiler, runner), folder = tools(target), libraries[0].parent
    program = folder / "program"
    command = [compiler, *STRICT, "-I", folder, source, *libraries, "-Wl,-rpath,$ORIGIN"]
    subprocess.run([*command, *program_flags(target), "-o", program], check=True)
    return [*runner, program]


def driver(target, library, arrays, threads):
    """The command that runs a `libmodel` on the arrays."""
    inputs, outputs = library.with_name("inputs"), library.with_name("outputs")
    with open(inputs, "wb") as file:
        for array in arrays:
            head = np_dtype_to_tensor_dtype(array.dtype), array.nbytes, array.ndim, *array.shape
            file.write(np.array(head, np.int64).tobytes() + array.tobytes())
    return [*build(target, _DRIVER, library), str(threads), inputs, outputs]


def run(target, library, arrays, threads=3):
    """A `libmodel`'s outputs, and how many threads it started."""
    command = driver(target, library, arrays, threads)
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    file, outputs = io.BytesIO(command[-1].read_bytes()), []
    while head := file.read(24):
        dtype, size, rank = np.frombuffer(head, np.int64).tolist()
        shape = np.frombuffer(file.read(8 * rank), np.int64)
        elements = np.frombuffer(file.read(size), tensor_dtype_to_np_dtype(dtype))
        outputs.append(elements.reshape(shape))
    return outputs, int(done.stdout)
