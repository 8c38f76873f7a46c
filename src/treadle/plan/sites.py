"""What is recorded about each launch, for the profiler and for reports."""

from __future__ import annotations

from collections.abc import Callable

from treadle.graph import nodes as g
from treadle.graph.nodes import Node, Value
from treadle.ir import index as ix
from treadle.ir.index import Index
from treadle.ir.program import LaunchSite
from treadle.ir.sizes import spelled
from treadle.kernels.group import Group
from treadle.plan.sizes import bytes_of


class Sites:
    def __init__(self, is_known: Callable[..., bool]) -> None:
        self.entries: list[LaunchSite] = []
        self._is_known = is_known
        self._writers: dict[Value, frozenset[int]] = {}

    def __len__(self) -> int:
        return len(self.entries)

    def add(self, kernel: str, group: Group, buffers: tuple[str, ...]) -> int:
        number, result = len(self), group.outputs[0]
        counts = ix.total(map(_flops, group.nodes)), _traffic(group)
        # How much of a cache is read depends on the positions.
        is_counted = not isinstance(group.root.op, g.CachedAttention)
        flops, traffic = (n if is_counted and self._is_known(n) else None for n in counts)
        reads = tuple(sorted({site for x in group.inputs for site in self._writers_of(x)}))
        shown = f"{result.dtype}[{','.join(map(spelled, result.shape))}]"
        site = LaunchSite(kernel, group.sources, flops, buffers, traffic, reads, shown)
        self.entries.append(site)
        self._writers |= dict.fromkeys(group.outputs, frozenset([number]))
        return number

    def _writers_of(self, value: Value) -> frozenset[int]:
        """What no kernel makes, as a concatenation in place, comes from what it is made of."""
        if value not in self._writers:
            writers, seen, waiting = set[int](), {value}, [value]
            while waiting:
                if (part := waiting.pop()) in self._writers:
                    writers |= self._writers[part]
                elif part.node:
                    waiting += set(part.node.inputs) - seen
                    seen.update(part.node.inputs)
            self._writers[value] = frozenset(writers)
        return self._writers[value]


def _traffic(group: Group) -> Index:
    if isinstance(group.root.op, g.Append):
        return 2 * ix.total(map(bytes_of, group.root.inputs[3:]))
    if isinstance(group.root.op, g.Update | g.Overwrite):
        return 2 * bytes_of(group.root.inputs[2])
    return ix.total(map(bytes_of, group.tensors))


def _flops(node: Node) -> Index:
    """By the operators' definitions, so Winograd can seem to pass the machine's peak."""
    (result,) = node.outputs
    is_arithmetic = result.dtype.is_float or isinstance(node.op, g.MatMul | g.Conv)
    elements = ix.product(result.shape) if is_arithmetic else 0
    match node.op:
        case g.MatMul():
            return 2 * elements * node.inputs[0].shape[-1]
        case g.Project():
            return 2 * ix.product((*result.shape[:-1], *node.inputs[1].shape))
        case g.Conv():
            return 2 * elements * ix.product(node.inputs[1].shape[1:])
        case g.Attention():
            q, _, v, *_ = node.inputs
            return 2 * (ix.product(q.shape) + elements) * v.shape[-2]
        case g.Pool(_, shape):
            return elements * ix.product(shape.taps)
        case g.Reduce() if result.dtype.is_float:
            return ix.product(node.inputs[0].shape)
        case g.RowWise():
            return 5 * elements
        case g.Elementwise() | g.Scan():
            return elements
    return 0
