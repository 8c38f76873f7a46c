"""Finds where a compiled model goes wrong: in which kernel, or else in which rewrite."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from treadle.debug.check import Difference, compare, difference, place_of
from treadle.driver.compiler import build
from treadle.driver.options import Options
from treadle.errors import InputError
from treadle.frontends.source import Source
from treadle.frozen import frozen
from treadle.graph import nodes as g
from treadle.graph.evaluator import Bindings, evaluate
from treadle.graph.nodes import Graph, Model, Value
from treadle.ir.dtypes import Array, DType
from treadle.ir.operations import OPERATIONS
from treadle.kernels.group import Group
from treadle.module import Module
from treadle.plan.probes import Probe
from treadle.plan.steps import Plan

#: Where a kernel rounds or compares, this share of its elements may fall on the other side.
_CLOSE_CALLS = 1e-3


@frozen
class Step:
    """A launch, or a branch or a loop with all of its launches."""

    kernels: tuple[str, ...]
    sources: tuple[str, ...]
    #: Among the launch sites, from 1.
    number: int
    #: "If" or "Loop", for one of those.
    control: str = ""


@frozen
class FirstNan:
    step: Step
    place: tuple[int, ...]
    #: Whether the evaluator makes a NaN there too.
    is_expected: bool


@frozen
class Diagnosis:
    launches: int
    #: The first step whose result is not what the evaluator makes of the same operands.
    step: Step | None = None
    difference: Difference | None = None
    #: Whether it differs only as a tiny error would make it, in a kernel that magnifies those.
    is_close_call: bool = False
    #: If no kernel is clearly wrong: the first pass after which the graph gives other outputs.
    wrong_pass: str | None = None
    nan: FirstNan | None = None


def diagnose(
    source: Source,
    options: Options,
    inputs: Mapping[str, Array],
    tolerance: float | None = None,
    threads: int | None = None,
    device: str | None = None,
    magnified: Mapping[str, float] | None = None,
) -> Diagnosis:
    """Compiles the model again, with a copy of every tensor that a kernel stores.

    `magnified` has the errors that rounding alone gives some nodes, which their kernels may have.
    """
    results: dict[str, object] = {}

    def keep(name: str, result: object, _: float) -> None:
        results[name] = result

    built = build(source, replace(options, probed=True), watch=keep)
    plan = results["plan"]
    assert isinstance(plan, Plan)
    outputs = list(Module(built.artifact, threads, device).run(inputs).values())
    judge = _Judge(plan, outputs[len(plan.model.output_names) :], tolerance, magnified or {})
    # After a wrong tensor, one of the model's own checks may fail.
    with suppress(InputError):
        evaluate(plan.model, inputs, judge.inspect)
    found = judge.diagnosis()
    if found.step and not found.is_close_call:
        return found
    return replace(found, wrong_pass=_first_wrong_pass(results, inputs, tolerance))


class _Judge:
    """The evaluator goes on with each tensor that the program got right.

    Rounding errors then do not add up, and a kernel answers only for its own work.
    """

    def __init__(
        self,
        plan: Plan,
        memories: list[Array],
        tolerance: float | None,
        magnified: Mapping[str, float],
    ) -> None:
        self._plan, self._tolerance, self._magnified = plan, tolerance, magnified
        self._probes = {p.value: (p, m) for p, m in zip(plan.probes, memories, strict=True)}
        self._differences: dict[Value, Difference] = {}
        self._nans: dict[Value, FirstNan] = {}

    def inspect(self, value: Value, expected: Array, sizes: Bindings) -> Array:
        if value not in self._probes:
            return expected
        probe, memory = self._probes.pop(value)
        actual = probe.tensor(memory, sizes)
        actual = memory if actual is None else actual
        if value.dtype.is_float and (nans := np.isnan(actual)).any():
            place = place_of(nans)
            is_expected = actual.shape == expected.shape and bool(np.isnan(expected[place]))
            self._nans[value] = FirstNan(self._step(probe), place, is_expected)
        if found := difference(actual, expected, self._tolerance):
            self._differences[value] = found
        return expected if found and not self._is_close_call(probe, found) else actual

    def diagnosis(self) -> Diagnosis:
        probes, launches = self._plan.probes, len(self._plan.sites)
        nan = next((self._nans[p.value] for p in probes if p.value in self._nans), None)
        wrong = [(p, self._differences[p.value]) for p in probes if p.value in self._differences]
        if not wrong:
            return Diagnosis(launches, nan=nan)
        probe, found = min(wrong, key=lambda pair: self._is_close_call(*pair))
        is_close_call = self._is_close_call(probe, found)
        return Diagnosis(launches, self._step(probe), found, is_close_call, nan=nan)

    def _is_close_call(self, probe: Probe, found: Difference) -> bool:
        excused = max((self._magnified.get(each, 0) for each in probe.step.sources), default=0)
        return found.error <= excused < math.inf or _is_rare_jump(probe, found)

    def _step(self, probe: Probe) -> Step:
        kernels = dict.fromkeys(self._plan.sites[site].kernel for site in probe.sites)
        control = "" if isinstance(probe.step, Group) else type(probe.step.op).__name__
        return Step(tuple(kernels), probe.step.sources, probe.sites.start + 1, control)


def _is_rare_jump(probe: Probe, found: Difference) -> bool:
    is_rare = (
        found.count <= max(1, _CLOSE_CALLS * math.prod(found.shape)) and found.error < math.inf
    )
    return isinstance(probe.step, Group) and is_rare and any(map(_jumps, probe.step.nodes))


def _jumps(node: g.Node) -> bool:
    """Whether the least change in a float can change the result by much."""
    if not any(x.dtype.is_float for x in node.inputs):
        return False
    if isinstance(node.op, g.Elementwise):
        name = node.op.function
        return OPERATIONS[name].compares or name in ("round", "floor", "ceil", "trunc")
    return isinstance(node.op, g.Cast) and node.outputs[0].dtype not in (DType.f32, DType.f64)


def _first_wrong_pass(
    results: Mapping[str, object], inputs: Mapping[str, Array], tolerance: float | None
) -> str | None:
    model = results["import"]
    assert isinstance(model, Model)
    expected = evaluate(model, inputs)
    for name, graph in results.items():
        if isinstance(graph, Graph):
            actual = evaluate(replace(model, graph=graph), inputs)
            if not all(each.passed for each in compare(actual, expected, tolerance)):
                return name
    return None
