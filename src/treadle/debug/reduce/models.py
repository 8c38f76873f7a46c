"""Reduces an ONNX model to a few of its nodes."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

from onnx import ModelProto

from treadle.data.given import Given, fit
from treadle.data.inputs import FillMode, example_inputs
from treadle.debug.check import check, tolerance_of
from treadle.debug.locate import diagnose
from treadle.debug.reduce.faults import Command, fault_of
from treadle.debug.reduce.pieces import Pieces
from treadle.debug.reduce.search import minimize
from treadle.driver.compiler import build
from treadle.driver.front_halves import model_of
from treadle.driver.options import Options, target_of
from treadle.errors import Error, InputError, TargetError
from treadle.frontends.source import Source, open_source
from treadle.frozen import frozen
from treadle.ir.dtypes import Array
from treadle.module import Module
from treadle.plan.program import describe
from treadle.runtime.families import runs_here


@frozen
class ReducedModel:
    model: ModelProto
    #: What its inputs held in a run of the whole model.
    inputs: dict[str, Array]
    fault: str
    nodes_before: int


@frozen
class ModelReducer:
    options: Options
    test: Command | None = None
    device: str | None = None
    threads: int | None = None
    tolerance: float | None = None
    fill_mode: FillMode = "random"

    def reduce(
        self, source: Source, given: Given, report: Callable[[int], None]
    ) -> ReducedModel | None:
        """None if there is no fault. `report` is told the nodes of each smaller model."""
        whole, inputs = source.to_onnx(), {str(name): array for name, array in given.items()}
        with suppress(Error):  # which is then the fault
            strings = {name: x for name, x in inputs.items() if x.dtype.kind in "OSU"}
            inputs = self._complete(source, given) | strings
        fault = self._fault(whole, inputs, None)
        if fault is None:
            return None
        pieces = Pieces(whole, self.options.input_shapes or {}, inputs)
        smallest = whole

        def fails(kept: list[int]) -> bool:
            nonlocal smallest
            model = pieces.model_of(kept)
            if model is None or self._fault(model, pieces.inputs_of(model), fault) != fault:
                return False
            smallest = model
            report(len(kept))
            return True

        minimize(range(len(whole.graph.node)), fails)
        return ReducedModel(smallest, pieces.inputs_of(smallest), fault, len(whole.graph.node))

    def _complete(self, source: Source, given: Given) -> dict[str, Array]:
        model = source.load(self.options.input_shapes)
        infos = describe(model.input_names, model.graph.inputs)
        arrays = fit(given, infos, model.interface)[0]
        return example_inputs(infos, arrays, self.options.input_shapes, self.fill_mode).arrays

    def _fault(
        self, model: ModelProto, inputs: Mapping[str, Array], wanted: str | None
    ) -> str | None:
        if self.test:
            return self.test.fault(".onnx", model.SerializeToString())
        names = [each.name for each in model.graph.input]
        shapes = {x: s for x, s in (self.options.input_shapes or {}).items() if x in names}
        # The first time, a shape for an input that the model lacks is the user's mistake.
        trial = (
            replace(self, options=replace(self.options, input_shapes=shapes)) if wanted else self
        )
        try:
            return trial._compile_and_check(open_source(model), inputs)
        except (InputError, TargetError):
            if wanted:
                return None
            raise
        except Error as error:
            return fault_of(error)

    def _compile_and_check(self, source: Source, given: Mapping[str, Array]) -> str | None:
        # Watched, so that candidates stay out of the compile cache.
        built = build(source, self.options, watch=lambda *_: None)
        if not self.device and not runs_here(target_of(self.options)):
            return None
        module = Module(built.artifact, self.threads, self.device)
        inputs = self._complete(source, dict(given.items()))
        graph = model_of(source, self.options)
        tolerance = tolerance_of(graph, self.tolerance)
        outputs = check(module, graph, inputs, tolerance)
        if all(each.passed for each in outputs):
            return None
        found = diagnose(source, self.options, inputs, tolerance, self.threads, self.device)
        if found.wrong_pass:
            return f"a mismatch from the pass {found.wrong_pass}"
        if found.step is None:
            return "a mismatch that no one kernel causes"
        kind = found.step.control or re.sub(r"_\d+$", "", found.step.kernels[0])
        return f"a mismatch in a {kind} kernel"
