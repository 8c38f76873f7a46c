"""From an optimized model to a whole program in loop IR."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from treadle.graph.decompose import decompose, unpack_results
from treadle.graph.nodes import Model, Value
from treadle.graph.packing import only_looked_up
from treadle.graph.widening import widen
from treadle.ir.index import Symbol
from treadle.ir.pass_runner import Passes
from treadle.ir.program import Program, TensorInfo
from treadle.ir.sizes import spelled
from treadle.kernels.choices import Tuning
from treadle.kernels.frame import Machine
from treadle.loops.sharing import find_shared, with_shared
from treadle.plan.debug import instrument
from treadle.plan.families import planning_for
from treadle.plan.growth import change_in_place
from treadle.plan.host import host_function
from treadle.plan.memory import whole_map
from treadle.plan.planner import decide
from treadle.plan.selection import OnBuilt, can_keep_whole
from treadle.plan.state import given_outputs
from treadle.plan.steps import Plan
from treadle.targets.target import MathMode, Target


def plan(
    model: Model,
    target: Target,
    math: MathMode,
    precision: str = "f32",
    passes: Passes | None = None,
    *,
    tuning: Tuning | None = None,
    probed: bool = False,
    on_built: OnBuilt = lambda _: None,
) -> Program:
    """If it is `probed`, the program also gives every tensor that a kernel stores."""
    passes = passes or Passes()
    planning, threads = planning_for(target), Symbol("threads", low=1)
    machine = Machine(
        target,
        math,
        threads,
        precision,
        disabled=frozenset(passes.disabled),
        block_layout=planning.block_layout,
    )
    graph, keep = unpack_results(model.graph), planning.widens_itself
    graph = passes.run("widen", widen, graph, keep, stays_wide=not keep and math != "strict")
    graph = passes.run("decompose", decompose, graph, partial(can_keep_whole, machine=machine))
    graph = passes.improve("extend", partial(change_in_place, scatters=planning.overwrites), graph)
    for name, improve in planning.passes.items():
        graph = passes.improve(name, partial(improve, machine), graph)
    machine = replace(machine, tables=only_looked_up(graph))
    model, tuning = replace(model, graph=graph), tuning or Tuning()
    decided = passes.run("plan", decide, model, machine, tuning, probed, on_built)
    return passes.run("kernels", _program, decided)


def _program(plan: Plan) -> Program:
    model, graph = plan.model, plan.model.graph
    # A probe's name is longer than any output's, so that the two cannot clash.
    stem = max(model.output_names, key=len, default="")
    probe_names = [f"{stem} probe {number}" for number in range(len(plan.probes))]
    inputs, outputs = dict(zip(model.input_names, graph.inputs, strict=True)), given_outputs(model)
    state = {name: inputs.pop(name) for name, _ in model.state}
    outputs |= zip(probe_names, [probe.memory for probe in plan.probes], strict=True)
    shared = find_shared(plan.sharable, {each.name for each in plan.kernels})
    program = Program(
        functions=tuple(with_shared((host_function(plan), *plan.kernels), shared)),
        stand_ins={name: each.function.name for name, each in shared.items()},
        inputs=describe([*inputs], [*inputs.values()]),
        outputs=describe([*outputs], [*outputs.values()]),
        state=describe([*state], [*state.values()]),
        weights=plan.weights,
        weight_bytes=plan.weight_bytes,
        checks=plan.checks,
        sites=plan.sites,
        operators=model.operators,
        interface=model.interface,
        arena=whole_map(plan.region),
    )
    return instrument(program) if plan.machine.target.debug else program


def describe(names: Sequence[str], values: Sequence[Value]) -> tuple[TensorInfo, ...]:
    return tuple(
        TensorInfo(name, x.dtype, tuple(n if isinstance(n, int) else spelled(n) for n in x.shape))
        for name, x in zip(names, values, strict=True)
    )
