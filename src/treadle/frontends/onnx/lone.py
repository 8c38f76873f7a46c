"""Operators on one element whose rank differs from run to run.

Paddle's exporter mixes scalars with tensors of shape [1] in the branches and state of its loops.
"""

from collections.abc import Sequence

from treadle.frontends.onnx.items import Item, Lone
from treadle.graph.nodes import Value

_ELEMENTWISE = frozenset(
    {
        *("Abs", "Add", "Cast", "Div", "Identity", "Max", "Min", "Mod", "Mul", "Neg", "Sub"),
        *("And", "Not", "Or", "Where", "Xor"),
        *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
    }
)
_BLIND_TO_RANK = frozenset({"If", "Reshape"})


def operands(kind: str, inputs: Sequence[Item | None]) -> list[Item | None]:
    """With a scalar for each lone element that an operator of this kind can take as one."""
    count = len(inputs) if kind in _ELEMENTWISE else int(kind in _BLIND_TO_RANK)
    return [x.scalar if isinstance(x, Lone) and n < count else x for n, x in enumerate(inputs)]


def result(kind: str, inputs: Sequence[Item | None], y: Item | None) -> Item | None:
    """`y` was made from the `operands` of these inputs."""
    widest = max((x for x in inputs if isinstance(x, Lone)), key=lambda x: x.rank, default=None)
    if not (widest and kind in _ELEMENTWISE and isinstance(y, Value)):
        return y
    return y if len(y.shape) >= widest.rank else widest.like(y)
