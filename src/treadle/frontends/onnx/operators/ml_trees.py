"""Ensembles of decision trees."""

from collections.abc import Mapping, Sequence, Sized
from typing import Any

import numpy as np

from treadle.errors import ModelError
from treadle.frontends.onnx import ml, splits
from treadle.frontends.onnx.items import Strings, as_tensor
from treadle.frontends.onnx.registry import operator
from treadle.graph import ops
from treadle.graph.formulas.trees import Trees, predict
from treadle.graph.nodes import Reducer, Value
from treadle.ir.dtypes import Array, DType
from treadle.ir.operations import FLOATS, identity

#: In the order of their numbers.
_AGGREGATES: dict[str, Reducer] = {"AVERAGE": "add", "SUM": "add", "MIN": "min", "MAX": "max"}
_LEAF = len(splits.MODES)


def _listed(
    votes: Sequence[Sequence[int]],
    weights: Array,
    *,
    nodes_treeids: Sequence[int] = (),
    nodes_nodeids: Sequence[int] = (),
    nodes_featureids: Sequence[int] = (),
    nodes_modes: Sequence[str] = (),
    nodes_truenodeids: Sequence[int] = (),
    nodes_falsenodeids: Sequence[int] = (),
    nodes_values: Sequence[float] = (),
    nodes_values_as_tensor: Value | None = None,
    nodes_missing_value_tracks_true: Sequence[int] = (),
    nodes_hitrates: object = None,
    nodes_hitrates_as_tensor: object = None,
) -> Trees:
    """Before opset 5, nodes have numbers within their trees, and a tree's first is its root.

    `votes` are the trees, nodes and targets of the weights. `nodes_hitrates` and
    `nodes_hitrates_as_tensor` are hints.
    """
    values = _either(nodes_values, nodes_values_as_tensor)
    tracks = nodes_missing_value_tracks_true or [0] * len(nodes_modes)
    lists = nodes_treeids, nodes_nodeids, nodes_featureids, nodes_truenodeids, nodes_falsenodeids
    _check_alike("nodes", *lists, nodes_modes, values, tracks)
    _check_alike("weights", *votes, weights)
    trees, numbers, features, *ways = (np.array(each, np.int64) for each in lists)
    known = {name: n for n, name in enumerate((*splits.MODES[: splits.MEMBER], "", "LEAF")) if name}
    for name in set(nodes_modes):
        ops.check_choice("a node's mode", name, known)
    modes = np.array([known[name] for name in nodes_modes], np.int64)
    is_branch = modes != _LEAF
    nodes = np.where(is_branch, np.cumsum(is_branch) - 1, -np.cumsum(~is_branch))
    find = _Finder(trees, numbers)
    children = [nodes[find(trees[is_branch], each[is_branch])] for each in ways]
    voting_trees, voting_nodes, targets = (np.array(each, np.int64) for each in votes)
    voters = nodes[find(voting_trees, voting_nodes)]
    counts = voters < 0  # Some exporters give weights to branches too.
    found = Trees(
        nodes[np.unique(trees, return_index=True)[1]],
        np.stack(children, 1),
        features[is_branch],
        values[is_branch].astype(np.float64),
        np.array(tracks, bool)[is_branch],
        ~voters[counts],
        targets[counts],
        weights[counts],
    )
    return splits.as_comparisons(found, modes[is_branch], {})


class _Finder:
    """The positions of nodes, by their trees and their numbers."""

    def __init__(self, trees: Array, numbers: Array) -> None:
        self._trees, self._numbers = trees, numbers
        self._span = int(numbers.max(initial=0)) + 1
        _check_range("nodes_treeids and nodes_nodeids", np.append(trees, numbers), 1 << 31)
        self._order = np.argsort(trees * self._span + numbers, kind="stable")
        self._keys = (trees * self._span + numbers)[self._order]
        if (np.diff(self._keys) == 0).any():
            raise ModelError("two nodes of one tree have the same number")

    def __call__(self, trees: Array, numbers: Array) -> Array:
        places: Array = np.searchsorted(self._keys, trees * self._span + numbers)
        is_wrong = places == len(self._keys)
        if not is_wrong.any():
            places = self._order[places]
            is_wrong = (self._trees[places] != trees) | (self._numbers[places] != numbers)
        if is_wrong.any():
            raise ModelError(f"tree {trees[is_wrong][0]} has no node {numbers[is_wrong][0]}")
        return places


def _either(numbers: Sequence[float], tensor: Value | None) -> Array:
    if tensor is None:
        return np.array(numbers, np.float32)
    array = ml.numbers_of(as_tensor(tensor, "an attribute"))
    return array.astype(np.float64 if array.itemsize > 4 else np.float32)


def _check_alike(what: str, *lists: Sized) -> None:
    if len(lengths := sorted({*map(len, lists)})) > 1:
        raise ModelError(f"the attributes that list its {what} have different lengths: {lengths}")


def _check_range(what: str, numbers: Array, count: int) -> None:
    if len(wrong := numbers[(numbers < 0) | (numbers >= count)]):
        raise ModelError(f"{what} must be from 0 to {count - 1}, not {wrong[0]}")


def _totals(x: Value, trees: Trees, targets: int, aggregate: str = "SUM") -> Value:
    """In f64."""
    ops.check_choice("aggregate_function", aggregate, _AGGREGATES)
    ops.check_extents("the number of targets", [targets])
    _check_range("a leaf's target", trees.targets, targets)
    _check_range("nodes_featureids", trees.features, 1 << 31)
    reducer, rows = (
        _AGGREGATES[aggregate],
        ml.rows_of(x, DType.f64 if x.dtype is DType.f64 else DType.f32),
    )
    totals = predict(rows, trees, targets, reducer)
    if reducer != "add":
        return ops.where(ops.equal(totals, identity(reducer, DType.f64)), 0, totals)
    return ops.div(totals, max(len(trees.roots), 1)) if aggregate == "AVERAGE" else totals


def _with_bases(totals: Value, bases: Array) -> Value:
    """In f32."""
    if len(bases):
        count = totals.shape[1]
        assert isinstance(count, int)
        ops.check_length("base_values", bases, count)
        totals = ops.add(totals, ops.constant(bases, DType.f64))
    return ops.cast(totals, DType.f32)


@operator(f"{ml.DOMAIN}.TreeEnsembleRegressor", since=1, shares=_listed)
def regressor(
    x: Value,
    *,
    n_targets: int = 1,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    base_values: Sequence[float] = (),
    base_values_as_tensor: Value | None = None,
    target_treeids: Sequence[int] = (),
    target_nodeids: Sequence[int] = (),
    target_ids: Sequence[int] = (),
    target_weights: Sequence[float] = (),
    target_weights_as_tensor: Value | None = None,
    **nodes: Any,
) -> Value:
    weights = _either(target_weights, target_weights_as_tensor)
    trees = _listed((target_treeids, target_nodeids, target_ids), weights, **nodes)
    totals = _totals(x, trees, n_targets, aggregate_function)
    return ml.transformed(
        _with_bases(totals, _either(base_values, base_values_as_tensor)), post_transform
    )


@operator(f"{ml.DOMAIN}.TreeEnsembleClassifier", since=1, shares=_listed, strings=True)
def classifier(
    x: Value,
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Strings | None = None,
    post_transform: str = "NONE",
    base_values: Sequence[float] = (),
    base_values_as_tensor: Value | None = None,
    class_treeids: Sequence[int] = (),
    class_nodeids: Sequence[int] = (),
    class_ids: Sequence[int] = (),
    class_weights: Sequence[float] = (),
    class_weights_as_tensor: Value | None = None,
    **nodes: Any,
) -> tuple[ml.Tensor, Value]:
    x, labels = as_tensor(x, "its input"), ml.labels_of(classlabels_int64s, classlabels_strings)
    weights = _either(class_weights, class_weights_as_tensor)
    bases, classes = _either(base_values, base_values_as_tensor), len(ml.numbers_of(labels))
    trees = _listed((class_treeids, class_nodeids, class_ids), weights, **nodes)
    voted, is_probability = np.unique(trees.targets).tolist(), bool((weights >= 0).all())
    # Of two classes, exporters give weights to one. Whichever that is, they are the second's.
    if classes == 2 and voted == [0] and len(bases) < 2:
        score = _with_bases(_totals(x, trees, 1), bases)
        scores = ml.both_classes(score, post_transform, is_probability=is_probability)
    else:
        bases = np.append(bases, 0) if (classes, len(bases)) == (2, 1) else bases
        totals = _with_bases(_totals(x, trees, classes), bases)
        scores = ml.transformed(totals, post_transform)
        if classes != 2 or len(voted) != 1:
            return ml.chosen(labels, ml.best(totals)), scores
        score = ops.slice_axis(totals, 1, voted[0], 1)
    is_second = ops.less(0.5 if is_probability else 0, ops.squeeze(score, [1]))
    return ml.chosen(labels, is_second), scores


@operator(f"{ml.DOMAIN}.TreeEnsemble", since=5)
def ensemble(
    x: Value,
    *,
    tree_roots: Sequence[int],
    nodes_featureids: Sequence[int],
    nodes_modes: Value,
    nodes_splits: Value,
    nodes_truenodeids: Sequence[int],
    nodes_trueleafs: Sequence[int],
    nodes_falsenodeids: Sequence[int],
    nodes_falseleafs: Sequence[int],
    leaf_targetids: Sequence[int],
    leaf_weights: Value,
    n_targets: int = 1,
    aggregate_function: int = 1,
    post_transform: int = 0,
    membership_values: Value | None = None,
    nodes_missing_value_tracks_true: Sequence[int] = (),
    nodes_hitrates: object = None,
) -> Value:
    """`nodes_hitrates` is a hint."""
    ops.common_dtype([x], FLOATS, "TreeEnsemble")
    ops.check_choice("aggregate_function", aggregate_function, range(len(_AGGREGATES)))
    ops.check_choice("post_transform", post_transform, range(len(ml.TRANSFORMS)))
    modes, values = ml.numbers_of(nodes_modes), _either((), nodes_splits).astype(np.float64)
    tracks, weights = nodes_missing_value_tracks_true or [0] * len(modes), _either((), leaf_weights)
    ways = (nodes_truenodeids, nodes_trueleafs), (nodes_falsenodeids, nodes_falseleafs)
    _check_alike("nodes", modes, values, tracks, nodes_featureids, *ways[0], *ways[1])
    _check_alike("leaves", weights, leaf_targetids)
    _check_range("nodes_modes", modes, len(splits.MODES))
    numbers, is_leaf = np.array(ways, np.int64).transpose(1, 2, 0)
    _check_range("a child that is a leaf", numbers[is_leaf != 0], len(weights))
    _check_range("a child or a root", np.append(numbers[is_leaf == 0], tree_roots), len(modes))
    trees = Trees(
        np.array(tree_roots, np.int64),
        np.where(is_leaf, ~numbers, numbers),
        np.array(nodes_featureids, np.int64),
        values,
        np.array(tracks, bool),
        np.arange(len(weights)),
        np.array(leaf_targetids, np.int64),
        weights,
    )
    trees = splits.as_comparisons(trees, modes, _sets(modes, _either((), membership_values)))
    totals = _totals(x, trees, n_targets, [*_AGGREGATES][aggregate_function])
    scores = ops.cast(totals, DType.f64 if x.dtype is DType.f64 else DType.f32)
    return ops.cast(ml.transformed(scores, ml.TRANSFORMS[post_transform]), x.dtype)


def _sets(modes: Array, values: Array) -> Mapping[int, Array]:
    """A NaN ends each."""
    branches = np.flatnonzero(modes == splits.MEMBER).tolist()
    ends = np.flatnonzero(np.isnan(values[:-1])) + 1
    sets = np.split(values, ends) if len(values) else []
    ops.check_length("the sets of membership_values", sets, len(branches))
    return dict(zip(branches, sets, strict=True))
