"""How each kind of file or model becomes a `Program`."""

from __future__ import annotations

from dataclasses import replace
from functools import singledispatch
from typing import TYPE_CHECKING

from treadle.driver.compilation import Compilation
from treadle.driver.options import Options
from treadle.errors import InputError
from treadle.frontends.language.source import LanguageSource
from treadle.frontends.mlir.text import MlirFile
from treadle.frontends.source import Source
from treadle.ir.program import Program

if TYPE_CHECKING:
    from treadle.graph.nodes import Model


def model_of(source: Source, options: Options) -> Model:
    """The graph that a compile starts from, with the weights that it was asked for."""
    from treadle.graph.packing import with_weights

    return with_weights(source.load(options.input_shapes, options.binding), options.weights)


@singledispatch
def program_of(source: Source, run: Compilation) -> Program:
    """Most sources give a graph."""
    options = run.options
    if not options.bounds_checks:
        raise InputError(f"only MLIR's bounds checks can be turned off, and {run.name} is a model.")
    model = run.passes.run("import", model_of, source, options)
    return _planned(model, run)


def _planned(model: Model, run: Compilation) -> Program:
    # Imported here, while the workers start, because a cache hit needs none of them.
    from treadle.graph import text
    from treadle.graph.passes import optimize
    from treadle.kernels.choices import Tuning
    from treadle.plan.program import plan

    options, target, math, passes = run.options, run.target, run.math, run.passes
    if options.binding.keeps_state and not model.state:
        raise InputError(f"only an ONNX decoder's past can become state, and {run.name} is none.")
    run.report("Optimizing the graph", 0.2)
    model = optimize(model, math, passes)
    if "graph" in run.dumps:
        run.dumps["graph"] = text.show(model)
    run.report("Building kernels", 0.3)
    tuning, probed, precision = Tuning(options.picks), options.probed, options.precision
    return plan(
        model, target, math, precision, passes, tuning=tuning, probed=probed, on_built=run.has_built
    )


@program_of.register(MlirFile)
def _translate(source: MlirFile, run: Compilation) -> Program:
    options = run.options
    if source.is_model:
        return program_of.dispatch(object)(source, run)
    for is_asked, what, remedy in (
        (options.input_shapes, "input shapes", "Write the sizes in its memref types."),
        (options.precision != "f32", "a precision", "Write the types that it should use."),
        (options.weights, "a format for weights", "Write the types that it should use."),
        (options.binding.keeps_state, "state", "Its functions update buffers in place."),
        ("graph" in run.dumps, "the dump of a graph", "Dump ir, ll or asm."),
    ):
        if is_asked:
            raise InputError(
                f"{source.name} has functions on memrefs, which cannot have {what}. {remedy}"
            )
    return run.passes.run(
        "kernels", source.translate, run.target, run.math, options.bounds_checks or options.debug
    )


@program_of.register(LanguageSource)
def _decoder(source: LanguageSource, run: Compilation) -> Program:
    """It converts its own weights, as it reads them."""
    if weights := run.options.weights:
        source = replace(source, weights=weights)
    model = run.passes.run("import", source.load, run.options.input_shapes)
    attachments = source.attachments()
    return replace(_planned(model, run), attachments=attachments)
