"""The tensor graph: values, nodes, and the few operators that every model is reduced to.

An operator holds only what its node's input and output shapes do not already say. Nothing
broadcasts by itself, axes are never negative, and indices are always in range: `graph.ops`
builds the broadcasts and the checks that make it so.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from treadle.frozen import frozen
from treadle.graph.blocks import BlockMatrix
from treadle.ir.dtypes import Array, DType
from treadle.ir.index import Index, Shape, Symbol
from treadle.ir.interface import Interface

Reducer: TypeAlias = Literal["add", "mul", "min", "max"]


@dataclass(eq=False, slots=True)
class Value:
    """A tensor. One with no node is an input of its graph."""

    dtype: DType
    shape: Shape
    node: Node | None = field(default=None, repr=False)


@frozen(eq=False, slots=True)
class Node:
    op: Op
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    #: The names of the model's own nodes that this one stands for.
    sources: tuple[str, ...]


@frozen(eq=False, slots=True)
class Graph:
    """Nodes in the order in which they run.

    A subgraph uses no value of the graph around it, only its own inputs and constants. It may
    use the symbols that are defined at its node.
    """

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]


@frozen(eq=False, slots=True)
class Model:
    """A graph with named inputs and outputs. An input's dimension is a number or a symbol."""

    graph: Graph
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    #: How many nodes of each kind the model had, as it was written.
    operators: tuple[tuple[str, int], ...] = ()
    #: Pairs of an input and the output that is its next value. Compiled code keeps both in one
    #: buffer, which outlives the call.
    state: tuple[tuple[str, str], ...] = ()
    #: What the tensors stand for, unless that is just themselves.
    interface: Interface | None = None

    def state_values(self) -> dict[Value, Value]:
        """The next value of each input that is state."""
        inputs = dict(zip(self.input_names, self.graph.inputs, strict=True))
        outputs = dict(zip(self.output_names, self.graph.outputs, strict=True))
        return {inputs[old]: outputs[new] for old, new in self.state}


class Op:
    """An operator. Those that hold no array or subgraph compare by value."""

    __slots__ = ()


@frozen(eq=False)
class Origin:
    """A constant that was not folded from larger ones."""

    elements: int


@frozen(eq=False)
class Constant(Op):
    """() -> the array, which may be a read-only or strided view."""

    array: Array
    #: What it was folded from, which bounds what may be folded from it.
    origins: frozenset[Origin] = frozenset()


@frozen
class Packed(Op):
    """() -> the f32 weights that a matrix stands for. Kernels decode what they read."""

    matrix: BlockMatrix
    #: Its transpose, if blocks can run either way. A product wants them along its sum.
    turned: BlockMatrix | None = None


@frozen
class Sizes(Op):
    """() -> a small i64 tensor that holds these indices, in row-major order."""

    values: tuple[Index, ...]


@frozen
class Iota(Op):
    """() -> the i64 vector 0, 1, 2, ..."""


@frozen
class Elementwise(Op):
    """An operation of `ir.operations` on operands that all have the output's shape."""

    function: str


@frozen
class Cast(Op):
    """(x) -> x in the output's dtype."""


@frozen
class Reinterpret(Op):
    """(x) -> the bits of x as the output's dtype, which is as wide. Neither is bool."""


@frozen
class Reshape(Op):
    """(x) -> the same elements in row-major order."""


@frozen
class Transpose(Op):
    """(x) -> a tensor whose axis `i` is axis `order[i]` of x."""

    order: tuple[int, ...]


@frozen
class Slice(Op):
    """(x) -> out[i] = x[starts + i * steps], on every axis."""

    starts: tuple[Index, ...]
    steps: tuple[int, ...]


@frozen
class Broadcast(Op):
    """(x) -> x repeated, at the same rank. At run time each size is the output's, or 1."""


@frozen
class Pad(Op):
    """(x, scalar fill) -> out[i] = x[i - before] where that lies in x, and `fill` elsewhere."""

    before: tuple[Index, ...]


@frozen
class Concat(Op):
    axis: int


@frozen
class Extend(Op):
    """(x, *parts) -> the elements of each in turn, in row-major order. Only a plan makes this node.

    The host runs it, in the memory of x if nothing else needs that.
    """


@frozen
class Gather(Op):
    """(x, i64 indices) -> `numpy.take(x, indices, axis)`, for indices in [0, size)."""

    axis: int
    #: A hint that x is read so often that it is worth a copy, if it is not row-major.
    is_thorough: bool = False


@frozen
class Scatter(Op):
    """(x [n, m], i64 indices [k], updates [k, m]) -> x with its rows updated, in order."""

    reducer: Reducer | None
    #: No row but the last is updated twice, and nothing reads that one.
    has_spare_row: bool = False


@frozen
class TruePositions(Op):
    """(bool x [n]) -> i64 [k], the positions of its k true elements, in order."""


@frozen
class InPlace(Op):
    """Its kernel writes only what differs from its first operand, whose memory it takes over."""


@frozen
class Overwrite(InPlace):
    """As `Scatter`, but x and the result may have any shape with as many elements."""

    reducer: Reducer | None


@frozen
class Update(InPlace):
    """As `Scatter`, but it skips negative indices.

    Without a reducer the others differ. With one, equal indices are neighbours unless it is atomic.
    """

    reducer: Reducer | None
    #: For the "max" of signed integers.
    is_atomic: bool


@frozen
class Sort(Op):
    """(i64 x [n, m]) -> x with each row ascending, or each run of `run` elements in a row.

    Without `run` the result may be [n, k], and is then the least k of each row.
    """

    run: int | None = None


@frozen
class Suppress(Op):
    """(top, bottom, left, right, bool candidates: each [n, m]; scalar threshold) -> i64 [n, k].

    Goes along each row of boxes, and keeps a candidate unless its intersection over union with one
    that was kept is above the threshold. It gives the positions of the first k kept, and then m.
    """


@frozen
class Merge(Op):
    """(i64 x [n, m] in sorted runs, their length as a scalar) -> x in runs of twice that."""


@frozen
class Scan(Op):
    """(x) -> the inclusive running sum, product or extreme along an axis."""

    reducer: Reducer
    axis: int


@frozen
class Reduce(Op):
    """(x) -> x reduced over sorted `axes`, which stay with size 1."""

    reducer: Reducer
    axes: tuple[int, ...]


@frozen
class MatMul(Op):
    """(a [*batch, m, k], b [*batch, k, n] or [k, n]) -> [*batch, m, n]."""


@frozen
class Project(Op):
    """(x [*batch, k], packed weights [n, k], gain [*batch, k]?) -> (x * gain) @ transpose(weights).

    With `epsilon`, x is first normalized by its root mean square. With `gate`, each pair of columns
    (a, b) becomes one: gate(a) * b, or a * gate(a) * b if that is "sigmoid". The result is f32,
    though x may be f16 or bf16. Only a plan makes this node.
    """

    epsilon: float | None = None
    gate: str | None = None


@frozen
class Window:
    """Along each spatial axis, output `o` reads `o * stride - before + tap * dilation`."""

    taps: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: tuple[Index, ...]

    def reach(self, axis: int, outputs: Index) -> Index:
        """How much of the padded input this many neighbouring outputs read."""
        return (outputs - 1) * self.strides[axis] + (self.taps[axis] - 1) * self.dilations[axis] + 1


@frozen
class Conv(Op):
    """(x [n, c, *space], weights [m, c / groups, *taps]) -> [n, m, *space']. Outside x is 0."""

    window: Window
    groups: int


@frozen
class Pool(Op):
    """(x [n, c, *space]) -> [n, c, *space'], reducing the part of each window that lies in x."""

    reducer: Reducer
    window: Window


@frozen
class RowWise(Op):
    """(x) -> a tensor of its shape, in which each element depends on all its row."""


@frozen
class Softmax(RowWise):
    """(x) -> its softmax along the last axis."""


@frozen
class LogSoftmax(RowWise):
    """(x) -> the logarithm of its softmax along the last axis."""


@frozen
class Extremes(Op):
    """(x) -> [2, parts]. The least of the first row and the greatest of the second are those of x.

    Only a plan makes this node.
    """


@frozen
class Normalize(RowWise):
    """(x) -> y / sqrt(mean(y * y) + epsilon) along the last axis.

    y is x less its mean if `centered` (layer normalization), and x itself otherwise (RMS).
    """

    epsilon: float
    centered: bool


@frozen
class Attention(Op):
    """(q [*batch, m, d], k [*batch, d, n], v [*batch, n, e], bias?, keep?) -> [*batch, m, e].

    It is `softmax(where(keep, q @ k * scale, fill) + bias) @ v`. `bias` and the bool `keep` are
    [*batch, m, n]; `keep` is there when `fill` is not None. With `zero_nan`, a row whose softmax
    is NaN has weights of zero, as PyTorch's ONNX exports spell it. With `zero_masked`, only a row
    whose scores are all minus infinity has, as in PyTorch itself.

    If it `has_spans`, a last operand [*batch, m, 3] has the `KeySpans` of its masks.
    """

    scale: float
    has_bias: bool
    fill: float | None
    zero_nan: bool
    zero_masked: bool = False
    has_spans: bool = False


#: A key whose bias is this far below its row's largest has no weight. f16's lowest is -65504.
HIDDEN_BY = 30000.0


@frozen
class KeySpans(Op):
    """(bias [*batch, n]) -> i64 [*batch, 3]: a start, a middle and a stop for each row.

    The keys before the start and from the stop on are `HIDDEN_BY` the bias, and it is 0 from the
    start until the middle. Only a CPU's plan makes this node.
    """


@frozen
class Append(InPlace):
    """(cache [p, h, s, d], i64 pages [t], i64 slots [t], *parts [t, h_i, d]) -> the cache.

    Row `[pages[i], :, slots[i]]` becomes row `i` of the parts, joined along their heads. No two
    rows are the same, and none held anything that is still wanted: the cache is updated in place.
    """


#: The trees in a group of a `Forest`, which a kernel walks side by side.
TREE_GROUP = 8


@frozen
class Forest(Op):
    """(keys [n, c], nodes [p, 4, 2], i64 groups [g, 2], leaves [l, w]) -> f64 [n, m].

    `nodes[i, :, j]` is a node's threshold, column, first child and leaf, unsigned as the keys are.
    A node is named by the flat position of its threshold, so siblings are neighbours. A step leads
    a row to the first child, or to the second if the row's key in that column is above the
    threshold. From a leaf it leads to that leaf again. The first nodes are the roots of the groups.

    A group is a number of steps, and the first of the `w` columns of the result that take in the
    `leaves` which its trees then reach. `w` is 1 or `m`.
    """

    reducer: Reducer


#: A partial attention deals its keys to the parts in blocks of this many.
KEY_BLOCK = 64


@frozen
class CachedAttention(Op):
    """(q [t, h, d], keys [p, g, s, d], values [p, g, s, e], table [n, w], sequences [t],
    positions [t], bias [t, keys]?) -> [t, h, e], in f32 whatever floats the cache has.

    Token `i` sees the keys up to `positions[i]`, or the last `window` of them. Key `j` lies in slot
    `j % s` of page `table[sequences[i], j // s]`, and each of its `g` heads serves `h / g` heads of
    q. A score is `q . k * scale`, and with a `cap`, `cap * tanh(score / cap)`. Then the bias
    is added, which only a CPU's plan gives.

    If it `is_partial`, the result is [t, h, parts, e + 2], where part `j // KEY_BLOCK % parts` has
    key `j`: the sum of `exp(score - m) * value`, the largest score `m`, and the sum of the weights.
    """

    scale: float
    window: int | None = None
    cap: float | None = None
    is_partial: bool = False


@frozen
class MergeAttention(Op):
    """(a partial attention [t, h, parts, e + 2]) -> the whole one, [t, h, e]."""


@frozen(eq=False)
class ReadSize(Op):
    """(i64 scalar) -> (). Defines `symbol` as that value, for the nodes that follow."""

    symbol: Symbol


@frozen
class Require(Op):
    """() -> (). Ends the run with an `InputError` unless `left` and `right` are so related.

    The error's text is `message` joined: its strings as they are, its indices by their values.
    """

    left: Index
    relation: Literal["eq", "le"]
    right: Index
    message: tuple[str | Index, ...]


@frozen(eq=False)
class If(Op):
    """(bool scalar, *arguments) -> the outputs of one branch, run on the arguments.

    `defines` are the output dimensions that are known only when the branch has run.
    """

    then: Graph
    otherwise: Graph
    defines: tuple[Symbol, ...]


@frozen(eq=False)
class Loop(Op):
    """(*state, *arguments) -> state, after running `body` for as long as state[0] is true.

    The body maps (*state, *arguments) to the next state. A dimension of the state that changes
    is one of `varying` among the body's inputs, and one of `defines` among the node's outputs.

    The last `stacked` outputs are not state. Each has one row for every step, which is that
    step's further output of the body, so the number of steps is their first size. Where only
    the run can tell that number, it is one of `defines`.
    """

    body: Graph
    varying: tuple[Symbol, ...]
    defines: tuple[Symbol, ...]
    stacked: int = 0
