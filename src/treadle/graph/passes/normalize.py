"""Recognises y / sqrt(mean(y * y) + epsilon) over the last axes, where y may be x - mean(x)."""

from treadle.graph import match, ops
from treadle.graph.builder import sourced
from treadle.graph.nodes import Cast, Node, Reduce, Reshape, Value
from treadle.graph.rewrite import sources_between
from treadle.graph.sizes import indices_of
from treadle.ir.dtypes import DType
from treadle.ir.index import product


def recognize_normalize(node: Node) -> Value | None:
    if not (found := _over_root(node.outputs[0])):
        return None
    y, radicand = found

    def bare(value: Value) -> Value:
        """In a model of 16-bit floats, a power and a mean each go through f32 and back."""
        while y.dtype.size == 2 and (inner := match.made_by(value, Cast)):
            if inner[0].dtype not in (y.dtype, DType.f32):
                break
            value = inner[0]
        return value

    def mean_of(value: Value) -> tuple[Value, int] | None:
        mean = _mean(bare(match.unbroadcast(value)))
        return mean and (bare(mean[0]), mean[1])

    for variance, addend in match.either_order(radicand, "add"):
        epsilon, mean = match.uniform(addend), mean_of(variance)
        if epsilon is None or mean is None:
            continue
        if [*map(bare, match.operands(mean[0], "mul"))] != [bare(y)] * 2:
            continue
        axis, difference = mean[1], match.operands(y, "sub")
        centered = bool(difference) and mean_of(difference[1]) == (bare(difference[0]), axis)
        x = difference[0] if centered else y
        with sourced(*sources_between(node, [x])):
            return ops.normalize(x, axis, float(epsilon), centered=centered)
    return None


def _over_root(value: Value) -> tuple[Value, Value] | None:
    """`y` and `v` if the value is y / sqrt(v)."""
    if (quotient := match.quotient(value)) and (root := match.operands(quotient[1], "sqrt")):
        return quotient[0], root[0]
    for y, other in match.either_order(value, "mul"):
        power = match.operands(match.unbroadcast(other), "pow")
        if power and match.uniform(power[1]) == -0.5:
            return y, power[0]
    return None


def _mean(value: Value) -> tuple[Value, int] | None:
    """`x` and `axis` if the value is the mean of x over every axis from `axis` on."""
    value = match.unbroadcast(value)
    scaling = match.scaling(value)
    total = scaling[0] if scaling else next(iter(match.operands(value, "div")), value)
    op = match.producer(total)
    if total is value or not isinstance(op, Reduce) or op.reducer != "add":
        return None
    (x,), axis = match.made_by(total, Reduce), op.axes[0]
    if any(size != 1 for size in total.shape[axis:]):
        return None
    count = product(x.shape[axis:])
    if scaling:
        exact = isinstance(count, int) and match.is_close(scaling[1] * count, 1, x.dtype)
    else:
        divisor = match.made_by(_scalar_behind(match.operands(value, "div")[1]), Cast)
        exact = bool(divisor) and indices_of(divisor[0]) == [count]
    return (x, axis) if exact else None


def _scalar_behind(value: Value) -> Value:
    value = match.unbroadcast(value)
    return next(iter(match.made_by(value, Reshape)), value)
