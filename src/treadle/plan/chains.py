"""Joins a depthwise convolution or a pool with its neighbours, where their tensors are large.

A direct convolution likewise takes in the copy that makes its result row-major.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from treadle.graph import match
from treadle.graph import nodes as g
from treadle.graph.nodes import Node, Value
from treadle.graph.quantized import is_byte_product
from treadle.ir import index as ix
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.ir.sizes import Values, roots_of
from treadle.kernels.cpu import chain, conv
from treadle.kernels.group import Chain, Group
from treadle.targets.target import Target

#: With shorter lines than this, the tiles of a product are ragged and its calls short.
_SHORTEST_LINE = 24
#: Stands in for an image's height or width, where that is known only at run time.
_USUAL_SIZE = 224


def join_chains(
    steps: Sequence[Group | Node], outputs: Collection[Value], target: Target
) -> list[Group | Node]:
    readers = Counter([*outputs, *(value for step in steps for value in step.inputs)])

    def feeds(first: Group, second: Group) -> bool:
        """Whether the second convolves the first's result, and nothing else reads that."""
        if not (_is_plain(first) and _is_plain(second)) or first.outputs != second.root.inputs[:1]:
            return False
        (value,) = first.outputs
        is_private = readers[value] == 1 and sum(value in n.inputs for n in second.nodes) == 1
        return is_private and first.minor[value] == 1 and _is_small_enough(first, second, target)

    joined: list[Group | Node] = []
    position = 0
    while position < len(steps):
        step, position = steps[position], position + 1
        if not isinstance(step, Group) or not _is_large_window(step, target):
            joined.append(step)
            continue
        stages = [step]
        before, after = next(reversed(joined), None), next(iter(steps[position:]), None)
        if isinstance(before, Group) and _is_dense(before) and feeds(before, step):
            stages.insert(0, before)
            joined.pop()
        if isinstance(after, Group) and feeds(step, after) and conv.keeps_pixels(after.root):
            stages.append(after)
            position += 1
        joined.append(Chain.of(stages) if len(stages) > 1 else step)
    return _without_last_copies(joined, readers)


def _without_last_copies(
    steps: Sequence[Group | Node], readers: Counter[Value]
) -> list[Group | Node]:
    """A direct convolution can turn its own results, while they are in the cache."""
    kept: list[Group | Node] = []
    makers: dict[Value, int] = {}
    for step in steps:
        is_copy = isinstance(step, Group) and isinstance(step.root.op, g.Concat)
        if is_copy and isinstance(step, Group) and len(step.root.inputs) == 1:
            (x,), (copy,) = step.root.inputs, step.root.outputs
            if x in makers and readers[x] == 1 and isinstance(maker := kept[makers[x]], Group):
                same = Node(g.Cast(), (x,), (copy,), step.root.sources)
                both = replace(maker, epilogue=(*maker.epilogue, same), outputs=(copy,))
                if conv.writes_planes(both):
                    kept[makers[x]] = both
                    continue
        if isinstance(step, Group) and _is_direct(step):
            makers[step.outputs[0]] = len(kept)
        kept.append(step)
    return kept


def _is_direct(group: Group) -> bool:
    """A convolution that Winograd will not take, with one output and no image in its epilogue."""
    op = group.root.op
    if isinstance(group, Chain) or not isinstance(op, g.Conv) or len(group.outputs) != 1:
        return False
    is_first = ix.at_most(group.root.inputs[0].shape[1], conv.MOST_PLANES)
    is_odd = op.groups > 1 or op.window.strides[-2:] != (1, 1) or op.window.taps[-2:] == (1, 1)
    own = {node.outputs[0] for node in (group.root, *group.epilogue)}
    others = (match.unbroadcast(x) for node in group.epilogue for x in node.inputs if x not in own)
    has_image = any(ix.product(x.shape[2:]) != 1 for x in others)
    return (is_first or is_odd) and not has_image


def _is_plain(group: Group) -> bool:
    """A 2-D pool or convolution with constant weights, whose epilogue leaves pixels in place."""
    node, (result, *_) = group.root, group.root.outputs
    if isinstance(group, Chain) or not isinstance(node.op, g.Conv | g.Pool):
        return False
    is_fixed = isinstance(result.shape[1], int) and 0 not in result.shape[1:]
    is_in_place = all(isinstance(each.op, g.Elementwise | g.Cast) for each in group.epilogue)
    has_template = result.dtype is DType.f32 or is_byte_product(node)
    is_constant = isinstance(node.op, g.Pool) or group.has_constant_weights
    return len(result.shape) == 4 and is_fixed and is_in_place and has_template and is_constant


def _is_dense(group: Group) -> bool:
    """A pointwise convolution, or a first layer. Others are better served by whole images."""
    if not _is_plain(group):
        return False
    op, x = group.root.op, group.root.inputs[0]
    is_first = (
        isinstance(op, g.Conv) and op.groups == 1 and ix.at_most(x.shape[1], conv.MOST_PLANES)
    )
    return conv.keeps_pixels(group.root) or is_first


def _is_large_window(group: Group, target: Target) -> bool:
    if not _is_plain(group) or not chain.is_window(group):
        return False
    x, (result,) = group.root.inputs[0], group.root.outputs
    is_large = target.l2_bytes // 2 <= 4 * math.prod(map(_usual, x.shape[1:]))
    return x.dtype is DType.f32 and is_large and _usual(result.shape[3]) >= _SHORTEST_LINE


def _usual(size: Index) -> int:
    return ix.evaluate(size, Values(dict.fromkeys(roots_of(size), _USUAL_SIZE)))


def _is_small_enough(first: Group, second: Group, target: Target) -> bool:
    """Every line reads all the weights, so they must stay in the cache."""
    weights = ix.total(
        ix.product(x.shape) for each in (first, second) for x in each.root.inputs[1:]
    )
    return ix.at_most(4 * weights, target.l2_bytes // 4)
