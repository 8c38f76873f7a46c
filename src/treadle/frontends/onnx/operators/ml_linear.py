"""Linear models and support vector machines."""

import itertools
from collections.abc import Sequence

import numpy as np

from treadle.errors import ModelError
from treadle.frontends.onnx import ml
from treadle.frontends.onnx.items import Strings, as_tensor
from treadle.frontends.onnx.registry import operator
from treadle.graph import ops
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType

#: libsvm's limit on the rounds that turn the probabilities of pairs into those of classes.
_MOST_ROUNDS = 100


def _operands(x: Value, numbers: Sequence[float], count: int, what: str) -> tuple[Value, Value]:
    """The input's rows, and a matrix of `count` rows that are as long."""
    if count < 1 or not numbers or len(numbers) % count:
        raise ModelError(f"its {len(numbers)} {what} do not make {count} rows")
    rows, features = ml.rows_of(as_tensor(x, "its input")), len(numbers) // count
    rows = ops.with_shape(rows, (rows.shape[0], features), "the input")
    return rows, ml.floats(numbers, count, features)


def _linear(x: Value, coefficients: Sequence[float], count: int, bias: Sequence[float]) -> Value:
    rows, weights = _operands(x, coefficients, count, "coefficients")
    y = ops.matmul(rows, ops.swap_axes(weights, 0, 1))
    return ops.add(y, ml.floats(bias, count, what="the intercepts")) if bias else y


@operator(f"{ml.DOMAIN}.LinearRegressor", since=1)
def linear_regressor(
    x: Value,
    *,
    coefficients: Sequence[float] = (),
    intercepts: Sequence[float] = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Value:
    return ml.transformed(_linear(x, coefficients, targets, intercepts), post_transform)


@operator(f"{ml.DOMAIN}.LinearClassifier", since=1, strings=True)
def linear_classifier(
    x: Value,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Strings | None = None,
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> tuple[ml.Tensor, Value]:
    """`multi_class` says how the model was trained, and changes nothing."""
    labels = ml.labels_of(classlabels_ints, classlabels_strings)
    classes = len(ml.numbers_of(labels))
    scores = _linear(x, coefficients, len(intercepts) or classes, intercepts)
    if len(intercepts) == 1 and classes == 2:
        label = ml.chosen(labels, ops.less(0, ops.squeeze(scores, [1])))
        return label, ml.both_classes(scores, post_transform, is_probability=True)
    if intercepts:
        ops.check_length("intercepts", intercepts, classes)
    return ml.chosen(labels, ml.best(scores)), ml.transformed(scores, post_transform)


def _similarities(
    x: Value, vectors: Sequence[float], count: int, kind: str, parameters: Sequence[float]
) -> Value:
    """[rows, support vectors], by the kernel function."""
    ops.check_choice("kernel_type", kind, ("LINEAR", "POLY", "RBF", "SIGMOID"))
    ops.check_length("kernel_params", parameters := parameters or (0, 0, 0), 3)
    gamma, offset, degree = parameters
    rows, supports = _operands(x, vectors, count, "support_vectors")
    columns = ops.swap_axes(supports, 0, 1)
    if kind == "RBF":
        # A product would be faster, and would lose the distance between near points.
        distances = ops.reduce(ops.square(ops.sub(ops.unsqueeze(rows, [2]), columns)), "add", [1])
        return ops.exp(ops.mul(ops.squeeze(distances, [1]), -gamma))
    products = ops.matmul(rows, columns)
    if kind == "LINEAR":
        return products
    products = ops.add(ops.mul(products, gamma), offset)
    if kind == "SIGMOID":
        return ops.elementwise("tanh", products)
    if degree in (2, 3):
        return ops.mul(ops.square(products), products) if degree == 3 else ops.square(products)
    return ops.elementwise("pow", products, degree)


@operator(f"{ml.DOMAIN}.SVMRegressor", since=1)
def svm_regressor(
    x: Value,
    *,
    coefficients: Sequence[float] = (),
    rho: Sequence[float] = (),
    n_supports: int = 0,
    support_vectors: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (),
    one_class: int = 0,
    post_transform: str = "NONE",
) -> Value:
    """As in ONNX Runtime, its one column takes no transform."""
    ops.check_choice("post_transform", post_transform, ml.TRANSFORMS)
    if n_supports:
        x = _similarities(x, support_vectors, n_supports, kernel_type, kernel_params)
    y = _linear(x, coefficients, 1, rho[:1])
    return ops.where(ops.less(0, y), ops.scalar(1, y.dtype), -1) if one_class else y


@operator(f"{ml.DOMAIN}.SVMClassifier", since=1, strings=True)
def svm_classifier(
    x: Value,
    *,
    coefficients: Sequence[float] = (),
    rho: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
    support_vectors: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (),
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Strings | None = None,
    post_transform: str = "NONE",
) -> tuple[ml.Tensor, Value]:
    """As libsvm: each pair of classes has a margin, whose sign is a vote for one of the two."""
    labels = ml.labels_of(classlabels_ints, classlabels_strings)
    classes, count = len(ml.numbers_of(labels)), sum(vectors_per_class)
    if not count:
        scores = _linear(x, coefficients, classes, [*rho[:1]] * classes)
        winners = ml.best(scores)
        if classes == 2 and not prob_a:
            highest = ops.squeeze(ops.reduce(scores, "max", [1]), [1])
            is_positive = min(coefficients) >= 0
            is_sure = ops.less_equal(0.5, highest) if is_positive else ops.less(0, highest)
            winners = ops.where(is_sure, 1, winners)
        return ml.chosen(labels, winners), ml.transformed(scores, post_transform)

    ops.check_extents("the number of classes", [classes], 2)
    ops.check_extents("vectors_per_class", vectors_per_class, 0)
    ops.check_length("vectors_per_class", vectors_per_class, classes)
    ops.check_length("coefficients", coefficients, (classes - 1) * count)
    ops.check_length("rho", rho, classes * (classes - 1) // 2)
    similarities = _similarities(x, support_vectors, count, kernel_type, kernel_params)
    margins = ops.add(_margins(similarities, coefficients, vectors_per_class), ml.floats(rho))
    wins = ops.cast(ops.less(0, margins), DType.f32)
    label = ml.chosen(
        labels, ml.best(ops.squeeze(ops.reduce(_duels(wins, classes), "add", [2]), [2]))
    )
    if prob_a:
        slope, bias = (ml.floats(x, len(rho), what="prob_a and prob_b") for x in (prob_a, prob_b))
        chances = ops.elementwise("sigmoid", ops.neg(ops.add(ops.mul(margins, slope), bias)))
        scores = _coupled(_duels(ops.clip(chances, 1e-7, 1 - 1e-7), classes), classes)
    elif classes == 2:
        is_probability = post_transform != "NONE"
        return label, ml.both_classes(margins, post_transform, is_probability=is_probability)
    else:
        scores = margins
    return label, ml.transformed(scores, post_transform)


def _margins(similarities: Value, coefficients: Sequence[float], counts: Sequence[int]) -> Value:
    """[rows, pairs]. A class's vectors have a coefficient against each other class."""
    classes = len(counts)
    table = np.array(coefficients, np.float32).reshape(classes - 1, -1).T
    parts = []
    for count, end in zip(counts, itertools.accumulate(counts), strict=True):
        own = ops.slice_axis(similarities, 1, end - count, count)
        parts.append(ops.matmul(own, ops.constant(table[end - count : end].copy())))
    against, (first, second) = ops.concat(parts, 1), np.triu_indices(classes, 1)
    places = first * (classes - 1) + second - 1, second * (classes - 1) + first
    return ops.add(*(ops.take(against, ops.constant(each), 1) for each in places))


def _duels(firsts: Value, classes: int) -> Value:
    """[rows, i, j]: the share of i against j, from that of the first of each pair."""
    pairs = np.zeros((classes, classes), np.int64)
    pairs[np.triu_indices(classes, 1)] = range(classes * (classes - 1) // 2)
    shares, i, j = (
        ops.take(firsts, ops.constant(pairs + pairs.T), 1),
        ops.iota(classes, 0, 2),
        ops.iota(classes),
    )
    return ops.where(ops.equal(i, j), 0, ops.where(ops.less(i, j), shares, ops.sub(1, shares)))


def _coupled(duels: Value, classes: int) -> Value:
    """The probability of each class, by the second method of Wu, Lin and Weng (2004).

    It descends on p'Qp a class at a time. libsvm stops early, so each row stops where it does.
    """
    turned, each = ops.swap_axes(duels, 1, 2), ops.iota(classes)
    diagonal = ops.reduce(ops.square(turned), "add", [2])
    is_diagonal = ops.equal(ops.iota(classes, 0, 2), each)
    q = ops.where(is_diagonal, diagonal, ops.neg(ops.mul(duels, turned)))

    def slopes(p: Value) -> Value:
        """Qp less p'Qp."""
        qp = ops.squeeze(ops.reduce(ops.mul(q, ops.unsqueeze(p, [1])), "add", [2]), [2])
        return ops.sub(qp, ops.reduce(ops.mul(p, qp), "add", [1]))

    def is_unsettled(p: Value) -> Value:
        return ops.less_equal(0.005 / classes, ops.reduce(ops.absolute(slopes(p)), "max", [1]))

    def sweep(state: Sequence[Value]) -> list[Value]:
        _, rounds, p = state
        moves = is_unsettled(p)

        def descend(i: Value, inner: Sequence[Value]) -> list[Value]:
            (p,) = inner
            step = ops.div(ops.unsqueeze(ops.take(slopes(p), i, 1), [1]), ops.take(diagonal, i, 1))
            step = ops.where(moves, step, 0)
            return [ops.div(ops.where(ops.equal(each, i), ops.sub(p, step), p), ops.sub(1, step))]

        (p,), rounds = ops.repeat(classes, [p], descend), ops.add(rounds, 1)
        goes_on = ops.both(ops.reduce_all(is_unsettled(p), "max"), ops.less(rounds, _MOST_ROUNDS))
        return [goes_on, rounds, p]

    even = ops.full((duels.shape[0], classes), 1 / classes, DType.f32)
    return ops.loop([ops.scalar(True, DType.bool_), ops.scalar(0), even], sweep)[2]


@operator("com.microsoft.CDist", since=1)
def distances(a: Value, b: Value, *, metric: str = "sqeuclidean") -> Value:
    """From each row of a to each of b. skl2onnx writes it for neighbours and Gaussian processes."""
    ops.check_choice("metric", metric, ("euclidean", "sqeuclidean"))
    ops.check_rank(a, "the first input", 2, 2)
    ops.check_rank(b, "the second input", 2, 2)
    b = ops.with_shape(b, (b.shape[0], a.shape[1]), "the second input")
    squares = ops.reduce(ops.square(ops.sub(ops.unsqueeze(a, [1]), b)), "add", [2])
    squares = ops.squeeze(squares, [2])
    return ops.sqrt(squares) if metric == "euclidean" else squares
