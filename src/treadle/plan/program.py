"""From an optimized model to a whole program in loop IR."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from treadle.graph.decompose import decompose, widen
from treadle.graph.nodes import Model, Value
from treadle.ir.index import Symbol
from treadle.ir.pass_runner import Passes
from treadle.ir.program import Program, TensorInfo
from treadle.ir.sizes import spelled
from treadle.kernels.choices import Tuning
from treadle.kernels.frame import Machine
from treadle.plan.debug import instrument
from treadle.plan.families import planning_for
from treadle.plan.host import Host
from treadle.plan.probes import Probe
from treadle.plan.selection import can_keep_whole
from treadle.targets.target import MathMode, Target


@dataclass(frozen=True)
class Plan:
    """The result of the pass `kernels`."""

    program: Program
    #: As the kernels compute it.
    model: Model
    probes: tuple[Probe, ...]


def plan(
    model: Model,
    target: Target,
    math: MathMode,
    precision: str = "f32",
    passes: Passes | None = None,
    *,
    tuning: Tuning | None = None,
    probed: bool = False,
) -> Program:
    """If it is `probed`, the program also gives every tensor that a kernel stores."""
    passes = passes or Passes()
    planning, threads = planning_for(target), Symbol("threads", low=1)
    machine = Machine(target, math, threads, precision, disabled=frozenset(passes.disabled))
    graph = passes.run("widen", widen, model.graph, keep=planning.widens_itself)
    graph = passes.run("decompose", decompose, graph, partial(can_keep_whole, machine=machine))
    for name, improve in planning.passes.items():
        graph = passes.improve(name, partial(improve, machine), graph)
    return passes.run(
        "kernels", _build, replace(model, graph=graph), machine, tuning, probed
    ).program


def _build(model: Model, machine: Machine, tuning: Tuning | None, probed: bool) -> Plan:
    graph, names = model.graph, (*model.output_names, *model.input_names)
    host = Host(machine, dict(zip((*graph.outputs, *graph.inputs), names, strict=True)), tuning)
    entry = host.entry(graph, probed=probed)
    # A probe's name is longer than any output's, so that the two cannot clash.
    stem = max(model.output_names, key=len, default="")
    probe_names = [f"{stem} probe {number}" for number in range(len(host.probes))]
    program = Program(
        functions=(entry, *host.kernels.functions()),
        inputs=describe(model.input_names, graph.inputs),
        outputs=describe(model.output_names, graph.outputs)
        + describe(probe_names, [probe.memory for probe in host.probes]),
        weights=tuple(host.weights.entries),
        weight_bytes=host.weights.size,
        checks=tuple(host.checks),
        sites=tuple(host.sites.entries),
        operators=model.operators,
        arena=host.arena_map(),
    )
    return Plan(instrument(program) if machine.target.debug else program, model, tuple(host.probes))


def describe(names: Sequence[str], values: Sequence[Value]) -> tuple[TensorInfo, ...]:
    return tuple(
        TensorInfo(name, x.dtype, tuple(n if isinstance(n, int) else spelled(n) for n in x.shape))
        for name, x in zip(names, values, strict=True)
    )
