"""What a kernel is made from, and what is made."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import field

from treadle.frozen import frozen
from treadle.graph import match
from treadle.graph import nodes as g
from treadle.graph.liveness import indices_in
from treadle.graph.nodes import Node, Value
from treadle.ir import index as ix
from treadle.ir.dtypes import Array
from treadle.ir.index import Index, Shape, Symbol
from treadle.ir.nodes import Function
from treadle.kernels.layouts import BlockLayout

_SHARED = g.Constant, g.Broadcast, g.Sizes, g.Iota


@frozen(eq=False)
class Group:
    """Nodes that run as one kernel, with nothing in memory between its inputs and outputs."""

    #: The node whose elements the kernel's loops run over.
    root: Node
    #: Nodes that take each element of the root's result further, to one element of their own.
    epilogue: tuple[Node, ...]
    #: Nodes whose elements are computed where they are read.
    inlined: tuple[Node, ...]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    #: The contiguous axis of each input and output, and of the root's operands and result.
    minor: Mapping[Value, int]
    #: For a tensor that lies within a larger one, and so has its strides: that one's shape.
    wholes: Mapping[Value, Shape] = field(default_factory=dict, kw_only=True)

    @property
    def nodes(self) -> tuple[Node, ...]:
        return *self.inlined, self.root, *self.epilogue

    @property
    def tensors(self) -> tuple[Value, ...]:
        return *self.inputs, *self.outputs

    @property
    def has_constant_weights(self) -> bool:
        """Whether the root's second operand can be packed while compiling."""
        return self.constant_weights is not None

    @property
    def constant_weights(self) -> Array | None:
        """They may be 16-bit floats, of which that operand is a cast."""
        weights = self.stored_as(self.root.inputs[1])
        return constant_of(weights) if weights in self.inputs else None

    def stored_as(self, value: Value) -> Value:
        """The 16-bit constant that the kernel widens to make a value, or else that value."""
        return value if value in self.inputs else match.widened(value) or value

    @property
    def block_weights(self) -> Value | None:
        """`w`, if the root is `x @ transpose(w)` for packed weights `w`."""
        weights = match.packed_right(self.root)
        return weights if weights in self.inputs else None

    @property
    def sources(self) -> tuple[str, ...]:
        nodes = self.root, *self.epilogue, *self.inlined
        # A constant and its broadcast may be shared, and are named after their first user.
        working = [n for n in nodes if n is self.root or not isinstance(n.op, _SHARED)]
        return tuple(dict.fromkeys(name for node in working for name in node.sources))

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        """The sizes that the kernel must be told."""
        indices = [index for node in self.nodes for index in indices_in(node)]
        indices += [size for node in self.nodes for x in node.inputs for size in x.shape]
        indices += [size for value in self.tensors for size in self.wholes.get(value, ())]
        return tuple(sorted(ix.symbols_of(*indices), key=lambda symbol: symbol.key))


@frozen(eq=False)
class Chain(Group):
    """Groups that run as one kernel. What one passes to the next, nothing else reads."""

    stages: tuple[Group, ...]

    @staticmethod
    def of(stages: Sequence[Group]) -> Chain:
        *earlier, last = stages
        inner = {stage.outputs[0] for stage in earlier}
        inputs = tuple(dict.fromkeys(x for each in stages for x in each.inputs if x not in inner))
        inlined = (*(node for stage in earlier for node in stage.nodes), *last.inlined)
        parts = last.root, last.epilogue, inlined, inputs, last.outputs, last.minor
        return Chain(*parts, tuple(stages))

    @property
    def sources(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for stage in self.stages for name in stage.sources))


@frozen
class Operand:
    """A pointer that a kernel takes."""

    #: A position in `Group.tensors`.
    tensor: int
    #: For a constant that the kernel wants in a layout of its own: the packing, and its bytes.
    packing: tuple[Callable[[Array], Array], int] | None = None
    #: For packed weights.
    layout: BlockLayout | None = None


@frozen
class Kernel:
    """Code for a group, and for every group that differs from it only in its tensors.

    The function takes its task and thread, a scratch pointer, the bytes of scratch from one
    thread to the next, the operands, and the sizes. A device kernel takes only the pointer,
    and only if it has scratch, which all its threads share.
    """

    function: Function
    callees: tuple[Function, ...]
    operands: tuple[Operand, ...]
    sizes: tuple[Index, ...]
    tasks: Index
    #: For each thread.
    scratch_bytes: Index
    #: Its time goes to its callees, so one code may serve layers of several sizes.
    may_share: bool = False


def constant_of(value: Value) -> Array | None:
    return value.node.op.array if value.node and isinstance(value.node.op, g.Constant) else None
