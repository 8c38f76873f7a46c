"""Compiles a case, and compares its results with the NumPy evaluator's."""

from __future__ import annotations

from treadle.artifact import Artifact
from treadle.codegen.workers import Compiler
from treadle.debug.check import compare, tolerance_for
from treadle.driver.compiler import build_program
from treadle.driver.options import Options
from treadle.frozen import frozen
from treadle.graph.evaluator import evaluate
from treadle.graph.nodes import Model
from treadle.graph.passes import optimize
from treadle.module import Module
from treadle.plan.program import plan
from treadle.runtime.families import is_simulator
from treadle.selftest.cases import Case
from treadle.targets import parse_target

#: A GPU replays the later ones as a graph, and a race may spoil only some.
_RUNS = 4


@frozen
class Outcome:
    """A row of the report."""

    #: What was measured, as text.
    figures: tuple[str, ...] = ()
    #: What went wrong, if anything did.
    fault: str = ""


@frozen
class Bench:
    """What the cases are compiled for and run on."""

    target: str
    device: str | None
    compiler: Compiler

    def build(self, model: Model, precision: str = "f32") -> Artifact:
        """The compile cache is left alone."""
        program = plan(optimize(model, "default"), parse_target(self.target), "default", precision)
        return build_program(program, Options(self.target), self.compiler).artifact

    def load(self, model: Model, precision: str = "f32") -> tuple[Module, list[str]]:
        """The module, and its kernels' templates."""
        artifact = self.build(model, precision)
        templates = {site.kernel.rpartition("_")[0] for site in artifact.manifest.sites}
        return Module(artifact, device=self.device), sorted(templates)


def try_case(bench: Bench, case: Case) -> Outcome:
    precision = parse_target(bench.target).family.lower_precision if case.is_rounded else "f32"
    model, inputs = case.make()
    module, templates = bench.load(model, precision)
    expected, tolerance = evaluate(model, inputs), tolerance_for(precision, case.tolerance)
    runs = range(1 if is_simulator(bench.device) else _RUNS)
    outputs = [each for _ in runs for each in compare(module.run(inputs), expected, tolerance)]
    worst = max(outputs, key=lambda output: (not output.passed, output.error))
    wrong = ", ".join(dict.fromkeys(output.name for output in outputs if not output.passed))
    figures = f"{worst.error:.1e}", f"{worst.tolerance:.0e}", " ".join(templates)
    return Outcome(figures, wrong and f"These outputs are wrong: {wrong}.")
