"""Builds the code for one element of a tensor, through the nodes that were fused into a kernel.

This is all that fusion amounts to. Reading goes backward, from an index of a node's result to
loads of the kernel's inputs. An epilogue goes forward, from an element of the root's result.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from treadle.errors import InternalError
from treadle.graph import nodes as g
from treadle.graph.nodes import Node, Value
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.buffer import Buffer
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Expr, Type
from treadle.kernels.layouts import Stored

#: An index that costs more than this is computed once, so that the next reshape does not copy it.
#: A name hides that a vector's lanes lie side by side, so a cheaper index is left as it is.
_MOST_UNNAMED_COST = 96


class Elements:
    """Remembers each element that it has built, so one serves a single block of statements."""

    def __init__(self, b: Builder, memory_of: Callable[[Value], Buffer | Stored | None]) -> None:
        self._b, self._memory_of = b, memory_of
        self._known: dict[tuple[Value, Shape, Expr | None], Expr] = {}
        self._names: dict[Index, Index] = {}

    def read(self, value: Value, indices: Shape, guard: Expr | None = None) -> Expr:
        """Where `guard` is false, the indices may be out of range and the result is arbitrary."""
        key = value, indices, guard
        if key not in self._known:
            if isinstance(memory := self._memory_of(value), Buffer):
                self._known[key] = self._b.let(memory.load(*indices, mask=guard))
            elif memory:
                row, k = indices
                weight = memory.layout.element(self._b, memory.pointer, row, k, guard)
                self._known[key] = self._b.let(weight)
            else:
                assert value.node
                self._known[key] = self.compute(value.node, indices, guard)
        return self._known[key]

    def compute(self, node: Node, indices: Shape, guard: Expr | None = None) -> Expr:
        """An element of a node's result from its operands, even if the result has a buffer."""
        element = self._element(node, indices, guard)
        outer = self._b.source
        self._b.source = node.sources[0] if node.sources else outer
        element, self._b.source = self._b.let(element), outer
        return element

    def forward(
        self, root: Value, indices: Shape, element: Expr, epilogue: Sequence[Node]
    ) -> dict[Value, tuple[Shape, Expr]]:
        """The index and the element of each epilogue result that an element of `root` becomes."""
        results = {root: (indices, self._b.let(element))}
        self._known[root, indices, None] = results[root][1]
        for node in epilogue:
            (result,) = node.outputs
            operand = next(value for value in node.inputs if value in results)
            indices, element = results[operand]
            match node.op:
                case g.Reshape():
                    indices = reshape_indices(self._cheap(indices), operand.shape, result.shape)
                case g.Transpose(order):
                    indices = tuple(indices[axis] for axis in order)
                case _:
                    element = self.compute(node, indices)
            results[result] = indices, element
            self._known[result, indices, None] = element
        return results

    def _cheap(self, indices: Shape) -> Shape:
        for index in indices:
            if ix.cost_of(index) > _MOST_UNNAMED_COST and index not in self._names:
                low = 0 if ix.is_nonnegative(index) else None
                self._names[index] = self._b.symbol(index, "index", low)
        return tuple(self._names.get(index, index) for index in indices)

    def _element(self, node: Node, indices: Shape, guard: Expr | None) -> Expr:
        result = node.outputs[0]
        if regroups(node):
            indices = self._cheap(indices)
        if (viewed := view_indices(node, indices)) is not None:
            return self.read(node.inputs[0], viewed, guard)
        match node.op:
            case g.Constant(array) if array.item() != array.item():
                # A Python float would lose a NaN's payload.
                bits = array.view(f"u{array.itemsize}")
                return ex.reinterpret(ex.as_expr(bits.item(), DType.of(bits)), Type(result.dtype))
            case g.Constant(array):
                return ex.as_expr(array.item(), result.dtype)
            case g.Iota():
                return ex.as_expr(indices[0])
            case g.Sizes(values):
                flat, element = ix.ravel(indices, result.shape), ex.as_expr(0)
                for position, size in enumerate(values):
                    chosen = ex.select(ex.apply("eq", flat, position), ex.as_expr(size), element)
                    element = self._b.let(chosen)
                return element
            case g.Elementwise(function):
                return ex.apply(function, *[self.read(x, indices, guard) for x in node.inputs])
            case g.Cast():
                return ex.convert(self.read(node.inputs[0], indices, guard), result.dtype)
            case g.Reinterpret():
                return ex.reinterpret(self.read(node.inputs[0], indices, guard), Type(result.dtype))
            case g.Pad(before):
                x, fill = node.inputs
                inner = tuple(index - skip for index, skip in zip(indices, before, strict=True))
                padded = [axis for axis, size in enumerate(x.shape) if size != result.shape[axis]]
                padded += [axis for axis, skip in enumerate(before) if skip != 0]
                inside = ex.both(*[ex.within(inner[a], x.shape[a]) for a in sorted(set(padded))])
                inside = inside and self._b.let(inside, "inside")
                element = self.read(x, inner, ex.both(guard, inside))
                return ex.select(inside, element, self.read(fill, ()))
            case g.Gather(axis):
                x, chosen_by = node.inputs
                end = axis + len(chosen_by.shape)
                index = self._b.symbol(self.read(chosen_by, indices[axis:end], guard), "index")
                return self.read(x, (*indices[:axis], index, *indices[end:]), guard)
        raise InternalError(f"{type(node.op).__name__} cannot be computed element by element")


def view_indices(node: Node, indices: Shape) -> Shape | None:
    """If the node only looks at its operand in another way, the index there of this element."""
    match node.op:
        case g.Reshape():
            return reshape_indices(indices, node.outputs[0].shape, node.inputs[0].shape)
        case g.Transpose(order):
            return tuple(indices[order.index(axis)] for axis in range(len(order)))
        case g.Slice(starts, steps):
            return tuple(a + i * step for i, a, step in zip(indices, starts, steps, strict=True))
        case g.Broadcast():
            sizes = zip(indices, node.inputs[0].shape, node.outputs[0].shape, strict=True)
            return tuple(_broadcast_index(*each) for each in sizes)
    return None


def regroups(node: Node) -> bool:
    """Whether it is a reshape that does more than add or drop axes of size 1."""
    if not isinstance(node.op, g.Reshape):
        return False
    before, after = ([n for n in x.shape if n != 1] for x in (*node.inputs, *node.outputs))
    return before != after


def _broadcast_index(index: Index, size: Index, full_size: Index) -> Index:
    if size == 1 or size == full_size or isinstance(size, int):
        return 0 if size == 1 else index
    return index * ix.minimum(size // 2, 1)


def reshape_indices(indices: Shape, shape: Shape, new_shape: Shape) -> Shape:
    """The same element's index in another shape. Only axes that are regrouped get divisions."""
    result: list[Index] = [0] * len(new_shape)
    old = [axis for axis, size in enumerate(shape) if size != 1]
    new = [axis for axis, size in enumerate(new_shape) if size != 1]
    while old and new:
        taken, made = _common_run([shape[a] for a in old], [new_shape[a] for a in new])
        flat = ix.ravel([indices[a] for a in old[:taken]], [shape[a] for a in old[:taken]])
        parts = ix.unravel(flat, [new_shape[a] for a in new[:made]])
        for axis, part in zip(new, parts, strict=False):
            result[axis] = part
        old, new = old[taken:], new[made:]
    return tuple(result)


def _common_run(old: Sequence[Index], new: Sequence[Index]) -> tuple[int, int]:
    """The fewest leading axes of each shape that hold the same number of elements."""
    counts = {ix.product(new[:made]): made for made in range(len(new), 0, -1)}
    for taken in range(1, len(old) + 1):
        if made := counts.get(ix.product(old[:taken])):
            return taken, made
    return len(old), len(new)
