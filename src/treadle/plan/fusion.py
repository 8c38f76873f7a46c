"""Divides a graph into kernels.

An *anchor* is a node with loops of its own, such as a convolution. It takes the elementwise
nodes after it as its epilogue. Any other node is computed inside the kernel that reads it, and
gets a kernel of its own only where it would otherwise be computed more than once.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Mapping
from itertools import chain

from treadle.graph import match
from treadle.graph import nodes as g
from treadle.graph.nodes import Graph, Node, Value
from treadle.ir import index as ix
from treadle.ir.index import Shape
from treadle.ir.operations import OPERATIONS
from treadle.kernels.axes import memory_order
from treadle.kernels.elements import regroups
from treadle.kernels.group import Group
from treadle.kernels.nests import SHORT_ROW
from treadle.kernels.rowwise import planes_in_a_row
from treadle.plan import indexing
from treadle.plan.layout import axis_after_reshape, transposed_table

VIEWS = g.Reshape, g.Transpose, g.Slice, g.Broadcast
#: Nodes whose elements cost nothing to make again.
FREE = *VIEWS, g.Iota, g.Sizes
INLINABLE = *FREE, g.Elementwise, g.Cast, g.Reinterpret, g.Pad, g.Gather
#: Nodes that the host function runs. Nothing moves across one, as it may guard what follows.
BARRIERS = g.ReadSize, g.If, g.Loop, g.Extend
WITHOUT_EPILOGUE = g.Concat, g.Scatter, g.TruePositions, g.InPlace

#: Bounds the code for one element, which a chain of shared operands would make exponential.
MOST_INLINED = 96
#: Of the different indices at which a value is read, the costliest few stand for all.
_MOST_FOLLOWED = 4


def fuse(
    graph: Graph,
    minor: Mapping[Value, int],
    lanes: int,
    recomputed: Container[Value] = (),
    *,
    epilogues: bool = True,
) -> list[Group | Node]:
    """The kernels, and the nodes that the host function runs itself, in order."""
    return _Fusion(graph, minor, lanes, recomputed).steps(epilogues)


class _Fusion:
    def __init__(
        self, graph: Graph, minor: Mapping[Value, int], lanes: int, recomputed: Container[Value]
    ) -> None:
        self.graph, self.minor, self.lanes, self.recomputed = graph, minor, lanes, recomputed
        self.position = {node: position for position, node in enumerate(graph.nodes)}
        self.readers: dict[Value, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for value in dict.fromkeys(node.inputs):
                self.readers[value].append(node)
        #: The position of the last anchor or barrier that must run before a node can.
        self.after: dict[Node | None, int] = {None: -1}
        #: For an anchor's result and its epilogue's: the anchor, and the value whose index it has.
        self.place: dict[Value, tuple[Node, Value]] = {}
        self.epilogues: dict[Node, list[Node]] = {}
        self.stored = {*graph.inputs, *graph.outputs}
        self.indexing = indexing.Indexing()
        #: For an epilogue's result: its element that an element of the anchor becomes.
        self.written: dict[Value, Shape] = {}

    def steps(self, epilogues: bool) -> list[Group | Node]:
        self._grow_epilogues(epilogues)
        self._widen_where_read()
        self._store_for_gathers()
        self._store_shared_values()
        self._store_large_expressions()
        self._store_costly_views()
        ordered: list[tuple[tuple[int, bool, int], Group | Node]] = []
        groups = self._groups()
        for node, position in self.position.items():
            # Checks come as early as they can, ahead of any kernel that relies on them.
            is_kernel = self.after[node] != position and not isinstance(node.op, g.Require)
            if node in groups or isinstance(node.op, (*BARRIERS, g.Require)):
                ordered.append(((self.after[node], is_kernel, position), groups.get(node, node)))
        return [step for _, step in sorted(ordered, key=lambda pair: pair[0])]

    def _grow_epilogues(self, may_join: bool) -> None:
        barrier = -1
        for node, position in self.position.items():
            if isinstance(node.op, g.Constant | g.Require):
                self.after[node] = barrier if isinstance(node.op, g.Require) else -1
                self.stored.update(x for x in node.outputs if ix.product(x.shape) != 1)
            elif isinstance(node.op, g.Packed):
                self.after[node] = -1
                self.stored.update(node.outputs)
            elif isinstance(node.op, BARRIERS):
                self.after[node] = barrier = position
                self.stored.update(node.inputs, node.outputs)
            elif isinstance(node.op, INLINABLE):
                self.after[node] = max([barrier, *(self.after[x.node] for x in node.inputs)])
                if may_join and node.outputs[0] not in self.recomputed:
                    self._join_epilogue(node)
            else:
                self.after[node], self.epilogues[node] = position, []
                self.place[node.outputs[0]] = node, node.outputs[0]
                self.stored.update(node.inputs[:1] if isinstance(node.op, g.InPlace) else ())
                # Made in its kernel, they might read what it has overwritten.
                self.stored.update(node.inputs if isinstance(node.op, g.Overwrite) else ())

    def _join_epilogue(self, node: Node) -> None:
        """A node can join the last anchor that it needs, if it needs just one element of it."""
        newest = [x for x in node.inputs if self.after[x.node] == self.after[node]]
        places = {self.place.get(x) for x in newest}
        place = places.pop() if len(places) == 1 else None
        if place is None or isinstance(place[0].op, WITHOUT_EPILOGUE):
            return
        if len(self.epilogues[place[0]]) == MOST_INLINED:
            return
        (result,), x = node.outputs, node.inputs[0]
        if isinstance(node.op, g.Cast) and x.dtype.size == 1 and len(self.readers[x]) > 1:
            # These bytes are stored anyway, and are cheaper to read than their wider copy.
            return
        if isinstance(node.op, g.Elementwise | g.Cast | g.Reinterpret):
            self.place[result] = place
        elif self._is_free_to_store_as(node):
            indices = self.written.get(place[1]) or self.indexing.plain(x.shape)
            if not indexing.is_cheap(indices := indexing.forward(node, indices)):
                return
            self.place[result], self.written[result] = (place[0], result), indices
        else:
            return
        self.epilogues[place[0]].append(node)

    def _is_free_to_store_as(self, view: Node) -> bool:
        """Whether storing the view, in place of its operand, keeps a vector's lanes together."""
        x, result = view.inputs[0], view.outputs[0]
        if len(self.readers[x]) > 1 or x in self.stored or not x.shape:
            return False
        if isinstance(view.op, g.Transpose):
            return view.op.order[self.minor[result]] == self.minor[x]
        axis = axis_after_reshape(x.shape, self.minor[x], result.shape)
        if not isinstance(view.op, g.Reshape) or axis != self.minor[result]:
            return False
        if match.made_by(x, g.Normalize) and planes_in_a_row(x.shape, result.shape):
            return True
        size = result.shape[self.minor[result]]
        return size % x.shape[self.minor[x]] == 0 or size % self.lanes == 0

    def _widen_where_read(self) -> None:
        """Halves that one later kernel takes as f32 are stored as they are, in half the bytes."""
        for epilogue in self.epilogues.values():
            for node in [each for each in epilogue if isinstance(each.op, g.Cast)]:
                (x,), (result,) = node.inputs, node.outputs
                is_widening = x.dtype.is_float and x.dtype.size == 2 < result.dtype.size
                if is_widening and result not in self.stored and len(self.readers[result]) == 1:
                    (reader,) = self.readers[result]
                    if isinstance(reader.op, g.Elementwise) and reader not in epilogue:
                        epilogue.remove(node)
                        del self.place[result]

    def _store_for_gathers(self) -> None:
        """What is slow to read, if a gather would read it again and again."""
        gathered: set[Value] = set()
        #: Those of them that are gathered an element, or a few, at a time.
        scattered: set[Value] = set()
        for node in self.graph.nodes:
            for each in (gathered, scattered):
                if isinstance(node.op, g.Elementwise | g.Cast) and not each.isdisjoint(node.inputs):
                    each.update(node.outputs)
            if (table := transposed_table(node)) and table.node and self._reorders(table.node):
                self.stored.add(table)
            if not isinstance(node.op, g.Gather):
                continue
            (x, indices), (result,), axis = node.inputs, node.outputs, node.op.axis
            if x in scattered and not ix.at_most(ix.product(indices.shape), x.shape[axis]):
                self.stored.add(x)
            is_blend = x in gathered and match.made_by(x, g.Elementwise)
            if is_blend and self.minor[x] == axis and len(self.readers[x]) > 1:
                self.stored.add(x)
            gathered.add(result)
            if self.minor[x] == axis or ix.at_most(x.shape[self.minor[x]], SHORT_ROW):
                scattered.add(result)

    def _reorders(self, transpose: Node) -> bool:
        """Whether its result, as it is laid out, differs in memory from its operand."""
        assert isinstance(transpose.op, g.Transpose)
        (x,), (result,), order = transpose.inputs, transpose.outputs, transpose.op.order
        before, after = (memory_order(len(order), self.minor[each]) for each in (x, result))
        moved = [order[axis] for axis in after if result.shape[axis] != 1]
        return moved != [axis for axis in before if x.shape[axis] != 1]

    def _store_shared_values(self) -> None:
        """From the last node to the first, so that each knows the kernels that will read it."""
        kernels: dict[Node, set[Node]] = {}
        repeated: set[Value] = set()
        for node in reversed(self.graph.nodes):
            if not isinstance(node.op, INLINABLE) or node.outputs[0] in self.place:
                owner = self.place.get(node.outputs[0]) if node.outputs else None
                kernels[node] = {owner[0] if owner else node}
                repeated.update(_read_repeatedly(node))
                continue
            (result,) = node.outputs
            kernels[node] = set().union(*(kernels[reader] for reader in self.readers[result]))
            is_free = (
                isinstance(node.op, FREE) or match.widened(result) or result in self.recomputed
            )
            is_shared = len(kernels[node]) > 1 and not self._is_cheaper_again(node, kernels[node])
            if not is_free and (is_shared or result in repeated):
                self.stored.add(result)
            if result in self.stored:
                kernels[node] = {node}
            elif result in repeated:
                repeated.update(node.inputs)
            repeated.update(_read_repeatedly(node))

    def _is_cheaper_again(self, node: Node, kernels: set[Node]) -> bool:
        """Whether reductions read it, and it is one step from a tensor that is stored anyway."""
        if not isinstance(node.op, g.Elementwise) or OPERATIONS[node.op.function].approximate:
            return False
        roots = [type(kernel.op) for kernel in kernels]
        if g.Reduce not in roots or not {g.Reduce, *INLINABLE}.issuperset(roots):
            return False
        whole = {x for x in node.inputs if not match.made_by(x, g.Broadcast)}
        if len(whole) != 1:
            return False
        (x,) = whole
        while x not in self.stored and x not in self.place:
            if not (inner := match.made_by(x, g.Reshape) or match.made_by(x, g.Transpose)):
                return False
            (x,) = inner
        return True

    def _store_large_expressions(self) -> None:
        """Elementwise nodes keep their index, so each counts once, however often it is read."""
        parts: dict[Value, dict[Value, int]] = {}
        for node in self.graph.nodes:
            if isinstance(node.op, INLINABLE) and (result := node.outputs[0]) not in self.place:
                operands = [parts.get(x, {}) for x in set(node.inputs) - self.stored]
                own = {x: size for operand in operands for x, size in operand.items()}
                size = 1 + sum(own.values())
                keeps_index = isinstance(node.op, g.Elementwise | g.Cast | g.Reinterpret)
                parts[result] = own | {result: 1} if keeps_index else {result: size}
                if size > MOST_INLINED:
                    self.stored.add(result)

    def _store_costly_views(self) -> None:
        """From the last node to the first, as a kernel's indices go."""
        read_at: dict[Value, dict[Shape, None]] = defaultdict(dict)
        regroupings: dict[Value, int] = defaultdict(int)
        for node in reversed(self.graph.nodes):
            if not isinstance(node.op, INLINABLE) or (result := node.outputs[0]) in self.place:
                continue
            plain = self.indexing.plain(result.shape)
            places = sorted(read_at.pop(result, ()), key=indexing.cost)[-_MOST_FOLLOWED:]
            places = [plain] if result in self.stored or not places else places
            reads = [self.indexing.backward(node, indices) for indices in places]
            is_cheap = places == [plain] or all(map(indexing.is_cheap, chain(*reads)))
            if not is_cheap or regroupings[result] + regroups(node) > indexing.MOST_REGROUPINGS:
                self.stored.add(result)
                reads = [self.indexing.backward(node, plain)]
            count = regroups(node) + (0 if result in self.stored else regroupings[result])
            for each in reads:
                for operand, indices in zip(node.inputs, each, strict=True):
                    read_at[operand][indices] = None
                    regroupings[operand] = max(regroupings[operand], count)

    def _groups(self) -> dict[Node, Group]:
        roots = {
            node: self.epilogues.get(node, [])
            for node in self.graph.nodes
            if node in self.epilogues
            or (
                isinstance(node.op, INLINABLE)
                and node.outputs[0] in self.stored
                and node.outputs[0] not in self.place
            )
        }
        operands = {root: self._operands([root, *epilogue]) for root, epilogue in roots.items()}
        needed = self.stored.union(*(inputs for _, inputs in operands.values()))
        groups = {}
        for root, epilogue in roots.items():
            inlined, inputs = operands[root]
            results = [node.outputs[0] for node in (root, *epilogue)]
            outputs = tuple(value for value in results if value in needed)
            groups[root] = Group(root, tuple(epilogue), inlined, inputs, outputs, self.minor)
        return groups

    def _operands(self, own: list[Node]) -> tuple[tuple[Node, ...], tuple[Value, ...]]:
        """The nodes that a kernel computes where it reads them, and the tensors that it loads."""
        inlined: list[Node] = []
        inputs: list[Value] = []
        seen = {node.outputs[0] for node in own}
        pending = [value for node in reversed(own) for value in reversed(node.inputs)]
        while pending:
            value = pending.pop()
            if value in seen:
                continue
            seen.add(value)
            if value.node is None or value in self.stored or value in self.place:
                inputs.append(value)
            else:
                inlined.append(value.node)
                pending.extend(reversed(value.node.inputs))
        return tuple(inlined), tuple(inputs)


def _read_repeatedly(node: Node) -> tuple[Value, ...]:
    """The operands of which a node reads each element several times."""
    match node.op:
        case g.Broadcast() | g.Pool() | g.Forest():
            return node.inputs
        case g.MatMul():
            return node.inputs[1:]
        case g.Gather(axis) if ix.product(node.inputs[0].shape[:axis]) != 1:
            return node.inputs[1:] if ix.product(node.inputs[1].shape) != 1 else ()
        case g.Conv(window):
            return node.inputs[1:] if set(window.taps) == {1} else node.inputs
    return ()
