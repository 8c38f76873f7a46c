"""Compiles whole models for every GPU, reads the code with other tools, and runs it simulated.

Needs no GPU, but LLVM's llvm-readelf and llvm-objdump, and NVIDIA's ptxas. The table goes to the
standard output as Markdown, and progress to the standard error. The exit status is 1 if a kernel
spills, a tool rejects one, or a result differs from ONNX Runtime's.
"""

import argparse
import os
import sys
import time
from tempfile import TemporaryDirectory
from unittest import mock

import treadle
from benchmarks import code_objects, engines, models
from benchmarks.report import Table
from treadle.data.inputs import example_inputs
from treadle.debug.check import relative_error
from treadle.driver.compiler import build
from treadle.driver.options import Options
from treadle.frontends.source import open_source
from treadle.targets.gpus import CHIPS

MODELS = (
    "resnet18", "resnet50", "resnet50v2", "mobilenet", "vgg16", "densenet121", "squeezenet1.1",
    "bert-base", "minilm",
)  # fmt: skip
#: Between them: both vendors, both wave sizes, and chips with and without matrix instructions.
SIMULATED = ("gfx906", "gfx90a", "gfx1100", "sm_80")
TOLERANCES = {"f32": 1e-4, "f16": 1e-2}


def parse_arguments(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.devices", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--chips", nargs="+", choices=CHIPS, default=tuple(CHIPS), metavar="CHIP")
    parser.add_argument(
        "--simulate",
        nargs="*",
        choices=CHIPS,
        default=SIMULATED,
        metavar="CHIP",
        help=f"which of the chips are also simulated (default: {' '.join(SIMULATED)})",
    )
    parser.add_argument("--checks", action="store_true", help="run the simulator's costly checks")
    parser.add_argument("--precision", choices=TOLERANCES, default="f32")
    return parser.parse_args(arguments)


def new_table():
    return Table(
        "Models on GPUs",
        "Registers are the most that any kernel has for a thread. Spills count the kernels that "
        "spill or use stack memory. The error is the largest against ONNX Runtime, as a share of "
        "the largest output. It comes from the simulator, whose time says nothing of a GPU's.",
        ("Model", "Chip", "Kernels", "Registers", "Spills", "Error", "Compile", "Simulation"),
    )


def add_rows(table, name, model, options, inputs=None):
    """`model` is the path or the bytes of an ONNX file."""
    expected = None
    for chip in options.chips:
        what, start = f"{name} on {chip}", time.perf_counter()
        try:
            artifact = compile_afresh(model, Options(chip, precision=options.precision))
            compiling = f"{time.perf_counter() - start:.1f} s"
            usages = code_objects.read(artifact.kernels, artifact.manifest.target)
            error, simulating = None, ""
            if chip in options.simulate:
                module = treadle.Module(artifact, device="sim:check" if options.checks else "sim")
                inputs = inputs or example_inputs(module.inputs).arrays
                expected = expected or engines.onnxruntime_session(model, 1).run(None, inputs)
                start = time.perf_counter()
                error = max(map(relative_error, module.run(inputs).values(), expected))
                simulating = f"{time.perf_counter() - start:.1f} s"
        except (treadle.Error, code_objects.Rejected) as failure:
            table.add(name, chip, "failed", *[""] * 5)
            table.expect(False, f"{what}: {failure}")
            continue
        spilling = [usage.kernel for usage in usages if usage.spills]
        table.expect(not spilling, f"{what}: spills in {', '.join(spilling)}")
        if error is not None:
            table.expect(error <= TOLERANCES[options.precision], f"{what}: an error of {error:.1e}")
        counts = len(usages), max(usage.registers for usage in usages), len(spilling)
        table.add(
            name, chip, *counts, "" if error is None else f"{error:.1e}", compiling, simulating
        )


def compile_afresh(model, options):
    """The whole matrix would put tens of gigabytes into the user's cache."""
    with TemporaryDirectory() as cache, mock.patch.dict(os.environ, TREADLE_CACHE_DIR=cache):
        return build(open_source(model), options).artifact


def model_and_inputs(name):
    """MiniLM has symbolic dimensions, and gets two padded rows of an odd length."""
    if name != "minilm":
        return treadle.zoo.model(name).SerializeToString(), None
    models.prepare([name])
    return str(models.path(name)), models.inputs(name, batch=2, tokens=45, padded=True)


def main():
    options, table = parse_arguments(), new_table()
    if missing := code_objects.missing_tools(options.chips):
        return "\n".join(f"needs {tool}: {remedy}" for tool, remedy in missing.items())
    for name in options.models:
        model, inputs = model_and_inputs(name)
        add_rows(table, name, model, options, inputs)
    print(table)
    for miss in table.missed:
        print(f"- Missed: {miss}")
    return 1 if table.missed else 0


if __name__ == "__main__":
    sys.exit(main())
