"""What is recorded about each launch, for the profiler and for reports."""

from __future__ import annotations

from collections.abc import Callable

from treadle.graph.nodes import Value
from treadle.ir import index as ix
from treadle.ir.program import LaunchSite
from treadle.ir.sizes import spelled
from treadle.kernels.group import Group
from treadle.plan.memory import bytes_of
from treadle.plan.selection import count_flops


class Sites:
    def __init__(self, is_known: Callable[..., bool]) -> None:
        self.entries: list[LaunchSite] = []
        self._is_known = is_known
        self._writers: dict[Value, frozenset[int]] = {}

    def __len__(self) -> int:
        return len(self.entries)

    def add(self, kernel: str, group: Group, buffers: tuple[str, ...]) -> int:
        number, result = len(self), group.outputs[0]
        counts = count_flops(group), ix.total(map(bytes_of, group.tensors))
        flops, traffic = (count if self._is_known(count) else None for count in counts)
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
