"""What a model's graph and its subgraphs have between them while they are planned."""

from __future__ import annotations

from treadle.graph import nodes as g
from treadle.graph.nodes import Model
from treadle.ir import abi
from treadle.ir.index import Index, Symbol
from treadle.ir.sizes import roots_of
from treadle.kernels.frame import Machine
from treadle.kernels.group import Group, Operand, constant_of
from treadle.plan import steps as s
from treadle.plan.families import planning_for
from treadle.plan.memory import Weights
from treadle.plan.selection import Kernels
from treadle.plan.sites import Sites
from treadle.plan.sizes import bytes_spanned


class Shared:
    """Kernels, weights, checks and launch sites."""

    def __init__(self, model: Model, machine: Machine, kernels: Kernels) -> None:
        self.machine, self.planning = machine, planning_for(machine.target)
        # A tensor starts a line of memory, or a wave's accesses would straddle one line more.
        self.alignment = max(abi.ALIGNMENT, machine.target.line_bytes)
        self.kernels, self.weights = kernels, Weights(self.alignment)
        self.checks: list[tuple[str, ...]] = []
        self.sites = Sites(self.is_known)
        graph, names = model.graph, (*model.output_names, *model.input_names)
        self._names = dict(zip((*graph.outputs, *graph.inputs), names, strict=True))
        #: The symbols that are known on entry. Only sizes made of these can be in the arena.
        #: Each has the words that tell a user where it comes from.
        self.known: dict[Symbol, str] = {}
        for value in graph.inputs:
            for axis, size in enumerate(value.shape):
                if isinstance(size, Symbol):
                    self.known.setdefault(size, f"axis {axis} of input {self._names[value]!r}")

    def is_known(self, *sizes: Index) -> bool:
        return roots_of(*sizes) <= self.known.keys()

    def check(self, *message: str) -> int:
        self.checks.append(message)
        return len(self.checks) - 1

    def requirement(self, op: g.Require) -> s.Require:
        pieces = [""]
        numbers: list[Index] = []
        for part in (*op.message, *self._causes(op)):
            if isinstance(part, str | int) or len(numbers) == abi.DETAILS:
                pieces[-1] += str(part)
            else:
                numbers.append(part)
                pieces.append("")
        return s.Require(self.check(*pieces), op.left, op.relation, op.right, tuple(numbers))

    def _causes(self, op: g.Require) -> list[str | Index]:
        """The part of a failed check's message that names the inputs' dimensions behind it."""
        involved = roots_of(op.left, op.right)
        parts: list[str | Index] = []
        for size, place in self.known.items():
            if size in involved:
                parts += ", and " if parts else "\n  Here, ", f"{place} ({size}) has size ", size
        return [*parts, ". Give the inputs sizes that the model was made for."] if parts else []

    def span(self, group: Group, operand: Operand) -> tuple[str, Index]:
        """The name and the bytes of the tensor that an argument points to."""
        value = group.tensors[operand.tensor]
        size = operand.packing[1] if operand.packing else bytes_spanned(group, value)
        if operand.layout:
            size = operand.layout.nbytes
        if value in self._names:
            return self._names[value], size
        if operand.layout or constant_of(value) is not None:
            return f"constant {operand.tensor} of {', '.join(group.sources[:1])}", size
        if value.node is None:
            return "argument of a subgraph", size
        return f"result of {', '.join(value.node.sources[-1:])}", size
