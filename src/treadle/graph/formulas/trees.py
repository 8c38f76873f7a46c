"""Ensembles of decision trees, as the tables of a `Forest`.

Features become unsigned keys in the same order. A missing value is the lowest key for the nodes
that send it to their first child, and the highest for the others, so a feature may have two
columns, and a node has nothing to do but compare.
"""

from __future__ import annotations

import numpy as np

from treadle.errors import ModelError
from treadle.frozen import frozen
from treadle.graph import ops
from treadle.graph.nodes import TREE_GROUP, Forest, Reducer, Value
from treadle.ir.dtypes import Array, DType
from treadle.ir.operations import identity

#: A position in the table of nodes must fit in 32 bits.
_MAX_BRANCHES = 1 << 28


@frozen
class Trees:
    """A node is a branch's position, or `~n` for leaf `n`. Subtrees may be shared."""

    roots: Array
    #: [branches, 2]. A row goes to the first if its feature is at most the f64 threshold.
    children: Array
    features: Array
    thresholds: Array
    #: Whether NaN goes to the first child.
    is_nan_first: Array
    #: Each vote has a leaf, a target and a weight. A leaf may have any number of them.
    voters: Array
    targets: Array
    weights: Array


def predict(x: Value, trees: Trees, targets: int, reducer: Reducer) -> Value:
    """f64 [rows, targets], for f32 or f64 [rows, features]. Without a vote it is the identity.

    Sums in f64 do not depend on the order of the trees, so equal votes stay a tie.
    """
    if len(trees.children) > _MAX_BRANCHES:
        raise ModelError(f"its trees have more than {_MAX_BRANCHES:,} branches")
    if not len(trees.children):
        x = ops.full((x.shape[0], 1), 0, x.dtype)
    wanted = int(trees.features.max(initial=0))
    ops.require(wanted + 1, "le", x.shape[1], f"a tree reads feature {wanted} of ", x.shape[1])
    # One more leaf has no votes, and fills up the groups.
    spare = int(max(~trees.children.min(initial=0), ~trees.roots.min(initial=0), -1)) + 1
    spare = max(spare, int(trees.voters.max(initial=-1)) + 1, 1)
    depths, lowest, highest = _survey(trees, spare, targets)
    width = 1 if (highest <= lowest).all() else targets
    roots, groups = _groups(trees.roots, depths, np.maximum(highest, 0) * (width == 1), ~spare)

    leaves = np.full((spare + 1, width), identity(reducer, DType.f64), trees.weights.dtype)
    combine = {"add": np.add, "min": np.minimum, "max": np.maximum}[reducer]
    combine.at(leaves, (trees.voters, trees.targets * (width > 1)), trees.weights)
    kinds, columns = np.unique(2 * trees.features + trees.is_nan_first, return_inverse=True)
    keys = _keys(x, kinds if len(kinds) else np.zeros(1, np.int64))
    tables = _nodes(trees, roots, columns, x.dtype), groups, leaves
    return ops.emit(
        Forest(reducer), [keys, *map(ops.constant, tables)], DType.f64, (x.shape[0], targets)
    )


def _survey(trees: Trees, leaves: int, targets: int) -> tuple[Array, Array, Array]:
    """For each tree: its depth, and the lowest and the highest target that it votes for."""
    count = len(trees.children) + leaves
    depths, lowest, highest = np.zeros(count, np.int64), np.full(count, targets), np.full(count, -1)
    np.minimum.at(lowest, ~trees.voters, trees.targets)
    np.maximum.at(highest, ~trees.voters, trees.targets)
    for level in reversed(_levels(trees.children)):
        first, second = trees.children[level].T
        depths[level] = np.maximum(depths[first], depths[second]) + 1
        lowest[level] = np.minimum(lowest[first], lowest[second])
        highest[level] = np.maximum(highest[first], highest[second])
    return depths[trees.roots], lowest[trees.roots], highest[trees.roots]


def _levels(children: Array) -> list[Array]:
    """The branches, each in a later level than all of its parents."""
    parents = np.bincount(children[children >= 0], minlength=len(children))
    levels, level = [], np.flatnonzero(parents == 0)
    while len(level):
        levels.append(level)
        below = children[level]
        below, counts = np.unique(below[below >= 0], return_counts=True)
        parents[below] -= counts
        level = below[parents[below] == 0]
    if parents.any():
        raise ModelError("a branch of one of its trees leads back to itself")
    return levels


def _groups(roots: Array, depths: Array, starts: Array, filler: int) -> tuple[Array, Array]:
    """The roots in their new order, and the groups. Trees of like depth waste the fewest steps."""
    ordered, groups = [], []
    for start in np.unique(starts) if len(starts) else [0]:
        members = np.flatnonzero(starts == start)
        members = members[np.argsort(-depths[members], kind="stable")]
        for first in range(0, max(len(members), 1), TREE_GROUP):
            group = members[first : first + TREE_GROUP]
            ordered += [*roots[group], *[filler] * (TREE_GROUP - len(group))]
            groups.append((depths[group].max(initial=0), start))
    return np.array(ordered, np.int64), np.array(groups, np.int64)


def _nodes(trees: Trees, roots: Array, columns: Array, dtype: DType) -> Array:
    """Each branch has a pair of its own, with copies of its children."""
    nodes, unsigned = np.concatenate([roots, trees.children.ravel()]), np.dtype(f"u{dtype.size}")
    places, is_branch = np.arange(len(nodes)), nodes >= 0
    table = np.zeros((4, len(nodes)), unsigned)
    table[0], table[2] = np.iinfo(unsigned).max, 8 * (places // 2) + places % 2
    table[3, ~is_branch] = ~nodes[~is_branch]
    branches = nodes[is_branch]
    table[0, is_branch] = _threshold_keys(trees.thresholds, dtype)[branches]
    table[1, is_branch] = columns[branches]
    table[2, is_branch] = 8 * (len(roots) // 2 + branches)
    return np.ascontiguousarray(table.reshape(4, -1, 2).swapaxes(0, 1))


def _threshold_keys(thresholds: Array, dtype: DType) -> Array:
    """Of the largest number of that dtype that is not above each. No number is at most NaN."""
    with np.errstate(over="ignore"):
        near = thresholds.astype(dtype.numpy)
        near = np.where(near > thresholds, np.nextafter(near, -np.inf), near) + 0  # no -0.0
    bits = near.view(f"u{dtype.size}")
    keys = np.where(near < 0, ~bits, bits | 1 << 8 * dtype.size - 1)
    return np.where(np.isnan(near), 0, keys)


def _keys(x: Value, kinds: Array) -> Value:
    """A kind is twice a feature, and one more if NaN is lowest."""
    bits, features = 8 * x.dtype.size, kinds // 2
    signed, unsigned = DType[f"i{bits}"], DType[f"u{bits}"]
    if not np.array_equal(features, range(len(features))):
        x = ops.take(x, ops.constant(features), 1)
    x = ops.slice_axis(x, 1, 0, len(features))
    word = ops.reinterpret(x, signed)
    flips = ops.elementwise("or", ops.elementwise("shr", word, bits - 1), signed.lowest)
    missing = ops.constant(kinds % 2 - 1, signed)
    return ops.cast(
        ops.where(ops.is_nan(x), missing, ops.elementwise("xor", word, flips)), unsigned
    )
