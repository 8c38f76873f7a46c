"""Chooses the template for each group, and builds equal groups once."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import TypeAlias

from treadle.graph import match
from treadle.graph import nodes as g
from treadle.graph.nodes import Node, Value
from treadle.graph.quantized import weight_range
from treadle.ir.nodes import Function
from treadle.ir.sizes import spelled
from treadle.kernels.choices import Tuning
from treadle.kernels.cpu.recovery import has_extreme_weights
from treadle.kernels.cpu.sparse.choice import follows_relu
from treadle.kernels.frame import Frame, Machine
from treadle.kernels.group import Chain, Group, Kernel, constant_of
from treadle.plan.families import planning_for
from treadle.plan.layout import row_major
from treadle.plan.planning import Choice

#: Is told of each function as soon as it is built, and maybe again.
OnBuilt: TypeAlias = Callable[[Function], None]

_COMMUTATIVE = g.Elementwise("add"), g.Elementwise("mul")


def can_keep_whole(node: Node, machine: Machine) -> bool:
    """Whether a softmax, or another composite, has a template. No other kernel can build it."""
    minor = {value: row_major(value.shape) for value in (*node.inputs, *node.outputs)}
    alone = Group(node, (), (), node.inputs, node.outputs, minor)
    return planning_for(machine.target).choose(alone, machine) is not None


class Kernels:
    """The kernels of one model."""

    def __init__(
        self, machine: Machine, tuning: Tuning, on_built: OnBuilt = lambda _: None
    ) -> None:
        self._machine, self._tuning, self._on_built = machine, tuning, on_built
        self._built: dict[Hashable, list[Kernel]] = {}
        self._found: dict[Hashable, list[Kernel]] = {}
        #: Those that may give way to shared code. `on_built` is not told of them.
        self.sharable: list[Function] = []
        is_checked = machine.target.debug or machine.target.family.has_simulator
        self._shares = not is_checked and "share" not in machine.disabled

    def kernels_for(self, group: Group) -> list[Kernel]:
        """In the order in which they are launched."""
        signature, is_rectified = _signature(group, self._machine), follows_relu(group)
        if (signature, is_rectified) not in self._found:
            description = _describe(group)
            machine = replace(self._machine, choices=self._tuning.choices_for(description))
            choices = _choose(group, machine)
            # A ReLU ahead only bears on which template is chosen, but a chain chooses for itself.
            key = (
                signature,
                *(kind for kind, _ in choices),
                is_rectified and isinstance(group, Chain),
            )
            if key not in self._built:
                self._built[key] = [self._build(group, machine, each) for each in choices]
                names = (kernel.function.name for kernel in self._built[key])
                self._tuning.description_of |= dict.fromkeys(names, description)
            self._found[signature, is_rectified] = self._built[key]
        return self._found[signature, is_rectified]

    def _build(self, group: Group, machine: Machine, choice: Choice) -> Kernel:
        (kind, template), frame = choice, Frame(group, machine)
        name = f"{kind}_{len(self._built)}"
        try:
            template(frame)
        except Exception as error:
            error.add_note(f"while building {name} (from {', '.join(group.sources)})")
            raise
        kernel = frame.finish(name)
        if kernel.may_share and self._shares:
            self.sharable.append(kernel.function)
        else:
            self._on_built(kernel.function)
        for function in kernel.callees:
            self._on_built(function)
        return kernel

    def functions(self) -> list[Function]:
        kernels = [kernel for each in self._built.values() for kernel in each]
        shared = {callee.name: callee for kernel in kernels for callee in kernel.callees}
        return [*(kernel.function for kernel in kernels), *shared.values()]


def _choose(group: Group, machine: Machine) -> Sequence[Choice]:
    planning, name = planning_for(machine.target), f"generic_{type(group.root.op).__name__.lower()}"
    return planning.several(group) or [planning.choose(group, machine) or (name, planning.generic)]


def _describe(group: Group) -> str:
    """What a kernel's best choices depend on. Tuning records name kernels so, across releases."""

    def stage(node: Node) -> str:
        shapes = (f"{x.dtype}[{','.join(map(spelled, x.shape))}]" for x in node.inputs)
        text = f"{type(node.op).__name__} {' '.join(shapes)}"
        if (weights := match.packed_right(node)) and (matrix := match.packed(weights)):
            text += f" {matrix.format}"
        if isinstance(node.op, g.Conv | g.Pool):
            window = node.op.window
            text += f" taps{list(window.taps)} strides{list(window.strides)}".replace(", ", ",")
        return text

    stages = group.stages if isinstance(group, Chain) else (group,)
    return " + ".join(stage(each.root) for each in stages)


def _signature(group: Group, machine: Machine) -> Hashable:
    """Everything that a template's code depends on."""
    numbers: dict[Value, int] = {}

    def describe(value: Value) -> Hashable:
        number = numbers.setdefault(value, len(numbers))
        layout = group.minor[value], group.wholes.get(value)
        matrix = match.packed(value)
        kind = (matrix.format, machine.layout_of(value)) if matrix else constant_of(value) is None
        return number, value.dtype, value.shape, layout, kind

    def operator(node: Node) -> Hashable:
        return node.op.array.tobytes() if isinstance(node.op, g.Constant) else node.op

    own = {value for node in (group.root, *group.epilogue) for value in node.outputs}

    def operands(node: Node) -> Sequence[Value]:
        """A residual sum is the same from either side."""
        commutes = isinstance(node.op, g.Elementwise) and node.op in _COMMUTATIVE
        return sorted(node.inputs, key=own.__contains__) if commutes else node.inputs

    nodes = tuple((operator(n), *map(describe, (*operands(n), *n.outputs))) for n in group.nodes)
    counts, tensors = (len(group.inlined), len(group.inputs)), tuple(map(describe, group.tensors))
    facts = weight_range(group.root), has_extreme_weights(group)
    return nodes, counts, tensors, facts
