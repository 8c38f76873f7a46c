"""What the host function does for sizes: it computes each named one once, and checks their range.

Every tensor then has few enough elements that no index into it can overflow.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce

from treadle.graph import match
from treadle.graph.liveness import defined_symbols, indices_in
from treadle.graph.nodes import Graph, Node, Value
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir import traverse
from treadle.ir.buffer import dense_strides
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape, Symbol
from treadle.ir.nodes import Block, Expr, Stmt
from treadle.ir.sizes import Named, may_overflow, names_in, roots_of
from treadle.kernels.group import Group

#: No sum and no number of elements is larger. That leaves room for the few that an index adds up.
MOST_MAGNITUDE = 1 << 60


@dataclass
class Risks:
    """Sizes that only a run can show to be in range."""

    sums: list[Index] = field(default_factory=list)
    shapes: list[Shape] = field(default_factory=list)
    #: The model's nodes that read the last of their symbols from data.
    sources: tuple[str, ...] = ()

    @property
    def message(self) -> str:
        return "".join(f"node '{each}': " for each in self.sources[:1]) + (
            "a size that the model computes from these inputs is beyond 2^60, and could overflow. "
            "Give the inputs sizes that the model was made for."
        )


def risks_of(graph: Graph) -> dict[Node | None, Risks]:
    """By the node after which they can be computed. None stands for the graph's start."""
    definers = {
        symbol: (position, node)
        for position, node in enumerate(graph.nodes)
        for symbol in defined_symbols(node.op)
    }
    risks: dict[Node | None, Risks] = defaultdict(Risks)

    def place_of(*sizes: Index) -> Risks:
        found = [definers[symbol] for symbol in roots_of(*sizes) if symbol in definers]
        node = max(found, key=lambda pair: pair[0])[1] if found else None
        risks[node].sources = node.sources if node else ()
        return risks[node]

    indices = dict.fromkeys(index for node in graph.nodes for index in indices_in(node))
    definitions = [name.definition for name in names_in(*indices)]
    for each in dict.fromkeys(
        each for index in (*definitions, *indices) for each in may_overflow(index)
    ):
        place_of(each).sums.append(each)
    for shape in dict.fromkeys(value.shape for node in graph.nodes for value in node.outputs):
        if math.prod(ix.range_of(size)[1] for size in shape) > MOST_MAGNITUDE:
            place_of(*shape).shapes.append(shape)
    return risks


def with_names_defined(body: Block) -> Block:
    """Computes each name that the code uses, as soon as the symbols that it needs are there."""
    free = [each for each in traverse.free_variables(body) if isinstance(each, Named)]
    missing = {name: len(name.definition.symbols) for name in names_in(*free)}
    users: dict[Symbol, list[Named]] = defaultdict(list)
    for name in missing:
        for symbol in name.definition.symbols:
            users[symbol].append(name)

    def definitions_after(statement: ir.Let, symbol: Symbol) -> Iterator[Stmt]:
        defined = [symbol]
        while defined:
            for name in users.pop(defined.pop(), ()):
                missing[name] -= 1
                if not missing[name]:
                    yield ir.Let(name, ex.as_expr(name.definition), source=statement.source)
                    defined.append(name)

    def completed(block: Block) -> Block:
        statements: list[Stmt] = []
        for statement in block:
            statements.append(traverse.map_blocks(statement, completed))
            if isinstance(statement, ir.Let) and isinstance(statement.variable, Symbol):
                statements += definitions_after(statement, statement.variable)
        return tuple(statements)

    return completed(body) if missing else body


def bytes_of(value: Value) -> Index:
    matrix = match.packed(value)
    return matrix.nbytes if matrix else ix.product(value.shape) * value.dtype.size


def bytes_spanned(group: Group, value: Value) -> Index:
    """From a tensor's first element to the end of its last."""
    if value not in group.wholes:
        return bytes_of(value)
    strides = dense_strides(group.wholes[value], group.minor[value])
    last = ix.total((size - 1) * stride for size, stride in zip(value.shape, strides, strict=True))
    return ix.maximum(last + 1, 0) * value.dtype.size


def largest(sizes: Sequence[Index]) -> Index:
    """A balanced tree of maxima, so that it is not as deep as the model."""
    if len(sizes) <= 1:
        return sizes[0] if sizes else 0
    return ix.maximum(largest(sizes[: len(sizes) // 2]), largest(sizes[len(sizes) // 2 :]))


def elements(shape: Sequence[Index]) -> Expr:
    """As a float, which cannot overflow."""
    return reduce(ex.mul, [ex.convert(ex.as_expr(n), DType.f64) for n in shape or (1,)])


def magnitude(index: Index) -> Expr:
    """Its terms, each taken as positive, added up as floats."""
    terms = [
        ex.mul(ex.apply("abs", elements(atoms)), float(min(abs(factor), 2 * MOST_MAGNITUDE)))
        for atoms, factor in ix.terms_of(index)
    ]
    return reduce(ex.add, terms)
