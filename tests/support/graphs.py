"""Builds small graphs, compiles them in this process, and compares them with the evaluator."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from tests.support import c_programs, hardware
from tests.support.compilers import InProcess, emitted
from tests.support.processors import is_native
from treadle.codegen.device import device_kernels
from treadle.codegen.families import rules_of
from treadle.graph import builder
from treadle.graph.evaluator import evaluate
from treadle.graph.folding import constant
from treadle.graph.nodes import Model, Value
from treadle.ir.dtypes import DType
from treadle.ir.index import Symbol
from treadle.module import Module
from treadle.plan.program import plan


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def weights(*shape, seed=1):
    return constant(normal(*shape, seed=seed))


def model_of(function, *inputs):
    """Each input is an array, or the shape of an f32 tensor, in which a string is a symbol."""
    symbols = {}

    def value(each):
        if isinstance(each, np.ndarray):
            return Value(DType.of(each), each.shape)
        sizes = (symbols.setdefault(n, Symbol(n)) if isinstance(n, str) else n for n in each)
        return Value(DType.f32, tuple(sizes))

    values = tuple(map(value, inputs))
    with builder.building() as building, builder.sourced("node"):
        results = function(*values)
    results = results if isinstance(results, tuple) else (results,)
    names = [
        tuple(f"{side}{n}" for n in range(len(v))) for side, v in (("x", values), ("y", results))
    ]
    return Model(building.finish(values, results), *names)


def kernel_of(function, target, math="default", back_end=False):
    back_end = back_end or bool(hardware.gpu)
    objects = InProcess(back_end).submit([function], target, math).result()
    linker = rules_of(target).find_linker() if back_end else None
    return device_kernels([function], objects, linker)[0]


def artifact_of(model, target="cpu", math="default", back_end=False, **planning):
    target = hardware.target_for(target)
    return emitted(plan(model, target, math, **planning), target, math, back_end)


def engines(model, target="cpu"):
    """The evaluator and the compiled code, each as a function from inputs to outputs."""
    return partial(evaluate, model), *runners(artifact_of(model, target), [2])


def runners(compiled, threads=(1, 3)):
    """Functions from inputs to outputs: one for each number of threads, where code runs here."""
    target = compiled.manifest.target
    if target.family.has_simulator:
        return [Module(compiled, device="sim:check" if target.gpu else "sim").run]
    if is_native(target):
        return [Module(compiled, each).run for each in threads]
    return [partial(_emulate, Module(compiled), threads[-1])]


def _emulate(module, threads, inputs):
    with tempfile.TemporaryDirectory() as folder:
        library = module.export_library(Path(folder, "libmodel.a")).library
        outputs, _ = c_programs.run(module.target, library, list(inputs.values()), threads)
    return {f"y{n}": output for n, output in enumerate(outputs)}


def assert_close(actual, expected, tolerance=2e-5):
    """Floats are compared by the largest finite value, and everything else exactly."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if not DType.of(expected).is_float:
        np.testing.assert_array_equal(actual, expected)
        return
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * largest)


def check(function, *inputs, sizes=({},), target="cpu", math="default", tolerance=2e-5):
    """Runs one compile at each of `sizes`, and gives its kernels' names.

    A CPU runs it on one thread and on three. Any other is emulated, or simulated with checks.
    """
    model = model_of(function, *inputs)
    compiled = artifact_of(model, target, math)
    runs = runners(compiled)
    for size in sizes:
        arrays = {
            f"x{n}": x
            if isinstance(x, np.ndarray)
            else normal(*(size.get(d, d) for d in x), seed=n)
            for n, x in enumerate(inputs)
        }
        expected = evaluate(model, arrays)
        for run in runs:
            for name, actual in run(arrays).items():
                assert_close(actual, expected[name], tolerance)
    return [site.kernel.rpartition("_")[0] for site in compiled.manifest.sites]
