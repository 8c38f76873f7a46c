"""The graph under construction. `graph.ops` appends to the current one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from treadle.graph.liveness import prune
from treadle.graph.nodes import Graph, Node, Op, Value
from treadle.ir.dtypes import DType
from treadle.ir.index import Atom, Index, Shape, Symbol, is_nonnegative, symbols_of, terms_of

#: How many of the latest checks on a symbol are tried, so that a question's cost is bounded.
_MOST_FACTS = 16


class Entry(NamedTuple):
    """An element of a small integer tensor. It is `value` if each of `narrowed` fits in an i32."""

    value: Index
    narrowed: tuple[Index, ...] = ()


class Builder:
    """Nodes in the order in which they run, and what is known once they have."""

    def __init__(self, outer: Builder | None = None) -> None:
        self.nodes: list[Node] = []
        self.sources: tuple[str, ...] = outer.sources if outer else ()
        #: The result of everything computed so far, so that nothing is computed twice.
        self.results: dict[Hashable, Value] = {}
        #: The symbol that stands for each scalar that has been read.
        self.symbols: dict[Value, Symbol] = {}
        #: How many simplifications are under way.
        self.nesting = 0
        #: During a rewrite, how often the finished graph will read each value.
        self.readers: Counter[Value] = Counter()
        #: Indices that earlier checks have shown not to be negative, by the symbols they mention.
        self._facts: dict[Symbol, tuple[Index, ...]] = dict(outer._facts) if outer else {}
        #: The least value that earlier checks leave an atom.
        self._floors: dict[Atom, int] = dict(outer._floors) if outer else {}
        #: Whether each index was shown not to be negative, since the last check. Layers repeat.
        self._answers: dict[Index, bool] = {}
        #: The elements of tensors that depend on a size which was cast to i32.
        self.entries: dict[Value, list[Entry]] = outer.entries if outer else {}
        #: For the size that several open sizes broadcast to: those.
        self.stretched: dict[Index, list[Index]] = outer.stretched if outer else {}

    def append(
        self, op: Op, inputs: Sequence[Value], types: Iterable[tuple[DType, Shape]] = ()
    ) -> tuple[Value, ...]:
        """Adds a node just as it is given."""
        outputs = tuple([Value(dtype, shape) for dtype, shape in types])
        node = Node(op, tuple(inputs), outputs, self.sources)
        for output in outputs:
            output.node = node
        self.nodes.append(node)
        return outputs

    def assume(self, left: Index, right: Index) -> None:
        """Notes that `left <= right` from here on."""
        slack = right - left
        self._answers.clear()
        match [term for term in terms_of(slack) if term[0]]:
            case [((atom,), factor)] if factor > 0:
                rest = slack - atom * factor
                assert isinstance(rest, int)
                floor = -(rest // factor)
                self._floors[atom] = max(floor, self._floors.get(atom, floor))
            case _:
                for symbol in symbols_of(slack):
                    self._facts[symbol] = (slack, *self._facts.get(symbol, ()))[:_MOST_FACTS]

    def proves(self, left: Index, right: Index) -> bool:
        """Whether `left <= right` follows from the floors and one other earlier check."""
        slack = right - left
        if slack not in self._answers:
            self._answers[slack] = self._is_nonnegative(slack)
        return self._answers[slack]

    def _is_nonnegative(self, slack: Index) -> bool:
        if is_nonnegative(slack, self._floors):
            return True
        facts = {fact for symbol in symbols_of(slack) for fact in self._facts.get(symbol, ())}
        return any(is_nonnegative(slack - fact, self._floors) for fact in facts)

    def finish(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> Graph:
        """The graph, without its dead nodes."""
        return Graph(tuple(inputs), prune(self.nodes, outputs), tuple(outputs))


_current: ContextVar[Builder] = ContextVar("builder")


def current() -> Builder:
    return _current.get()


@contextmanager
def building(outer: Builder | None = None) -> Iterator[Builder]:
    """Makes a new builder current. That of a subgraph knows what `outer` has checked."""
    builder = Builder(outer)
    token = _current.set(builder)
    try:
        yield builder
    finally:
        _current.reset(token)


@contextmanager
def sourced(*sources: str) -> Iterator[None]:
    """Attributes the nodes that are made inside to these nodes of the model."""
    builder = current()
    before, builder.sources = builder.sources, sources
    try:
        yield
    finally:
        builder.sources = before
