"""`as_strided` and its inverse, which address a tensor's memory and not its elements."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping
from typing import Any

from torch import fx

from treadle.errors import ModelError
from treadle.frontends.torch.sizes import Sizes
from treadle.frontends.torch.tensors import memory_order
from treadle.graph import ops
from treadle.graph.nodes import Value
from treadle.ir import index as ix
from treadle.ir.dtypes import DType

_READ, _WRITE = "aten.as_strided.default", "aten.as_strided_scatter.default"


def is_view(node: fx.Node) -> bool:
    maker = node.args[0] if node.target is operator.getitem else node
    return getattr(maker.target, "is_view", False) or str(maker.target).startswith("aten._unsafe_v")


def is_strided(node: fx.Node) -> bool:
    return str(node.target) in (_READ, _WRITE)


def addresses_an_input(node: fx.Node) -> bool:
    """Whether a node's meaning depends on where in its storage an input starts."""
    if not is_strided(node):
        return False
    # These give their results the offset of their first operand.
    while is_view(node) or str(node.target).endswith(("_scatter.default", "aten.copy.default")):
        node = node.args[0]
    return bool(node.op == "placeholder")


def translate(node: fx.Node, values: Mapping[fx.Node, Any], sizes: Sizes) -> Value:
    """A gather from the tensor that owns the memory, or a scatter into it."""
    if _only_restrides(node):
        same: Value = values[node.args[0]]
        return same
    is_read = str(node.target) == _READ
    owner = node.args[0]
    while is_read and is_view(owner):
        owner = owner.args[0]
    example, order = owner.meta["val"], memory_order(owner.meta["val"])
    stored = ops.transpose(values[owner], order)
    strides = sizes.shape([example.stride(axis) for axis in order])
    has_gaps = any(
        size != 1 and strides[axis] != ix.product(stored.shape[axis + 1 :])
        for axis, size in enumerate(stored.shape)
    )
    if has_gaps or example.dtype != node.meta["val"].dtype:
        raise ModelError("it is supported only where the elements of its tensor fill their memory")
    length = ix.product(stored.shape)
    shape, steps, *given = fx.map_arg(node.args[1 if is_read else 2 :], lambda n: n.meta["val"])
    offset = (
        given[0] if given and given[0] is not None else node.args[0].meta["val"].storage_offset()
    )
    wanted, first = sizes.shape([offset, example.storage_offset()])
    positions = _positions(sizes.shape(shape), sizes.shape(steps), wanted - first, length)
    if is_read:
        return ops.take(ops.reshape(stored, [length]), positions, 0)
    count = ix.product(positions.shape)
    updates = ops.reshape(ops.cast(values[node.args[1]], stored.dtype), [count, 1])
    table = ops.scatter(ops.reshape(stored, [length, 1]), ops.reshape(positions, [count]), updates)
    return ops.transpose(ops.reshape(table, stored.shape), [*map(order.index, range(len(order)))])


def _positions(shape: ix.Shape, strides: ix.Shape, first: ix.Index, length: ix.Index) -> Value:
    if 0 in shape:
        return ops.full(shape, 0, DType.i64)
    last = first + ix.total((size - 1) * step for size, step in zip(shape, strides, strict=True))
    for low, high in ((0, first), (last + 1, length)):
        ops.require(low, "le", high, "it reaches memory outside its tensor")
    terms = (ops.mul(ops.iota(shape[n], n, len(shape)), strides[n]) for n in range(len(shape)))
    return functools.reduce(ops.add, terms, ops.scalar(first))


def _only_restrides(node: fx.Node) -> bool:
    """Pooling marks its result as channels-last by changing the strides of axes of size 1."""

    def layout(x: Any) -> str:
        steps = [step for size, step in zip(x.shape, x.stride(), strict=True) if str(size) != "1"]
        return str((x.shape, steps, x.storage_offset()))  # as text, which adds no guard

    return str(node.target) == _READ and layout(node.meta["val"]) == layout(
        node.args[0].meta["val"]
    )
