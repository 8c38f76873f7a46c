"""Tensors, and the operations that define them: `placeholder`, `compute` and `scan`."""

from __future__ import annotations

import inspect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import field, replace
from functools import cached_property
from typing import Any

from treadle.errors import ScheduleError
from treadle.frozen import frozen
from treadle.ir import index as ix
from treadle.ir.index import Shape
from treadle.ir.nodes import Type
from treadle.schedule.axis import Axis, Size, as_shape, as_size
from treadle.schedule.language.reducers import Combiner, Reduce, Reduced, as_tuple
from treadle.schedule.refusals import caller, refusal
from treadle.schedule.terms import (
    Arithmetic,
    IndexTerm,
    Node,
    Term,
    as_term,
    axis_symbols,
    parse_type,
    symbols_in,
    type_name,
    walk,
)


class Tensor(Node, Arithmetic):
    op: Op
    value_index: int
    extents: Shape
    type: Type

    #: Python would otherwise iterate by indexing, and never stop.
    __iter__ = None

    @property
    def name(self) -> str:
        return self.op.name + (f".v{self.value_index}" if self.op.num_outputs > 1 else "")

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(map(as_size, self.extents))

    @property
    def ndim(self) -> int:
        return len(self.extents)

    @property
    def dtype(self) -> str:
        return type_name(self.type)

    def as_term(self) -> Term:
        return self()

    def __call__(self, *indices: object) -> Term:
        terms = tuple(map(as_term, indices))
        if len(terms) != self.ndim or not all(each.type.dtype.is_integer for each in terms):
            remedy = f"Give it {self.ndim} indices, each a whole number."
            cause = f"Its shape is {list(self.extents)}."
            raise refusal(f"read {self.name}{list(terms)}", cause, remedy)
        return Read(self.type, terms, self)

    def __getitem__(self, indices: object) -> Any:
        return _Row(self, ())[indices]

    def __repr__(self) -> str:
        return f"Tensor(shape={list(self.extents)}, op.name={self.op.name})"


@frozen(eq=False)
class _Row:
    """`A[i]`, on the way to `A[i][j]`."""

    tensor: Tensor
    indices: tuple[object, ...]

    def __getitem__(self, indices: object) -> Any:
        given = self.indices + as_tuple(indices)
        if len(given) < self.tensor.ndim:
            return _Row(self.tensor, given)
        has_ranges = any(isinstance(each, slice) for each in given)
        return Slice(self.tensor, given) if has_ranges else self.tensor(*given)

    def __repr__(self) -> str:
        return f"{self.tensor.name}{list(self.indices)}"


@frozen(eq=False)
class Slice:
    """`A[i, 0:16]`, which an intrinsic can be called on."""

    tensor: Tensor
    indices: tuple[object, ...]

    def __repr__(self) -> str:
        return f"{self.tensor.name}{list(self.indices)}"


class Tiled(ABC):
    """What a compute's function gives for a whole tile: its last axes, or one element."""

    @abstractmethod
    def over(self, name: str, outer: Sequence[Axis], inner: Shape, **fields: Any) -> ComputeOp: ...


class Read(Term):
    """An element of a tensor. The operands are its indices."""

    tensor: Tensor

    def __repr__(self) -> str:
        return f"{self.tensor.name}{list(self.operands)}"


def reads_in(terms: Iterable[Term]) -> list[Read]:
    return [each for each in walk(terms) if isinstance(each, Read)]


class Op(Node):
    """What defines one or more tensors."""

    name: str
    #: The shape and type of each result.
    results: tuple[tuple[Shape, Type], ...]
    tag: str = field(default="", kw_only=True)
    attrs: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    source: str = field(default_factory=caller, kw_only=True)
    #: A later operation has a higher one.
    serial: int = field(default_factory=itertools.count().__next__, kw_only=True)

    @cached_property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(Tensor(self, n, *result) for n, result in enumerate(self.results))

    @property
    def num_outputs(self) -> int:
        return len(self.results)

    @property
    def input_tensors(self) -> list[Tensor]:
        return []

    def output(self, index: int) -> Tensor:
        return self.outputs[index]

    def unpacked(self) -> Any:
        """The one result, or all of several."""
        return self.outputs[0] if self.num_outputs == 1 else self.outputs

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name})"


class PlaceholderOp(Op):
    """Its result is given by the caller."""


class ComputeOp(Op):
    """Each result is one of `terms`, or with a combiner, its terms combined over `reduce_axis`."""

    axis: tuple[Axis, ...]
    terms: tuple[Term, ...]
    combiner: Combiner | None = None
    reduce_axis: tuple[Axis, ...] = ()
    #: A term counts only where all of these hold.
    conditions: tuple[Term, ...] = ()
    initial: tuple[Term, ...] = ()
    #: If it is a call of an intrinsic: that, and the axes of the tile.
    called: tuple[Any, tuple[Axis, ...]] | None = None

    @staticmethod
    def of(name: str, axes: Sequence[Axis], terms: Sequence[Term], **fields: Any) -> ComputeOp:
        results = tuple((tuple(axis.extent for axis in axes), term.type) for term in terms)
        return ComputeOp(name, results, tuple(axes), tuple(terms), **fields)

    @property
    def body(self) -> tuple[Term, ...]:
        """What its function gave."""
        if self.combiner is None:
            return self.terms
        whole = Reduced(self.combiner, self.reduce_axis, self.terms, self.conditions, self.initial)
        return tuple(Reduce(term.type, (), whole, n) for n, term in enumerate(self.terms))

    @property
    def expressions(self) -> tuple[Term, ...]:
        return *self.terms, *self.conditions, *self.initial

    @property
    def input_tensors(self) -> list[Tensor]:
        return list(dict.fromkeys(read.tensor for read in reads_in(self.expressions)))

    def changed(self, change: Callable[[Sequence[Term]], tuple[Term, ...]]) -> ComputeOp:
        """The same operation with other expressions."""
        terms, conditions, initial = map(change, (self.terms, self.conditions, self.initial))
        return replace(self, terms=terms, conditions=conditions, initial=initial)


class ScanOp(Op):
    """Each result starts with the rows of `init`, and goes on with those of `update`."""

    scan_axis: Axis
    init: tuple[Tensor, ...]
    update: tuple[Tensor, ...]
    state_placeholder: tuple[Tensor, ...]

    @property
    def input_tensors(self) -> list[Tensor]:
        return [*self.init, *self.update]


def placeholder(shape: object, dtype: object = None, name: str = "placeholder") -> Tensor:
    """An input tensor, by default of float32."""
    action = f"make the placeholder {name}"
    result = as_shape(shape, action), parse_type(dtype or "float32")
    return PlaceholderOp(name, (result,)).output(0)


def compute(
    shape: object,
    fcompute: Callable[..., Any],
    name: str = "compute",
    tag: str = "",
    attrs: Mapping[str, Any] | None = None,
    varargs_names: Sequence[str] | None = None,
) -> Any:
    """The tensor whose element at `indices` is `fcompute(*indices)`. A tuple makes several."""
    action = f"compute {name}"
    extents = as_shape(shape, action)
    names = _axis_names(fcompute, len(extents), varargs_names or (), action)
    axes = [Axis.over(*each) for each in zip(names, extents, strict=False)]
    body, fields = fcompute(*axes), dict[str, Any](tag=tag, attrs=attrs or {})
    if isinstance(body, Tiled):
        _check_body(op := body.over(name, axes, extents[len(axes) :], **fields), action)
        return op.unpacked()
    if len(axes) < len(extents):
        raise _miscounted(fcompute, len(extents), action)
    terms = [as_term(each) for each in as_tuple(body)]
    if terms and isinstance(terms[0], Reduce):
        whole = terms[0].whole
        numbers = [t.value_index for t in terms if isinstance(t, Reduce) and t.whole is whole]
        if len(numbers) == len(terms) and numbers == list(range(len(whole.terms))):
            terms = list(whole.terms)
            fields.update(combiner=whole.combiner, reduce_axis=whole.axes)
            fields.update(conditions=whole.conditions, initial=whole.initial)
    op = ComputeOp.of(name, axes, terms, **fields)
    _check_body(op, action)
    return op.unpacked()


def _axis_names(
    function: Callable[..., Any], count: int, extra: Sequence[str], action: str
) -> list[str]:
    """There are fewer than `count` if the function takes no more, as for a tile."""
    signature = inspect.signature(function)
    kinds = [p.kind for p in signature.parameters.values()]
    named = [p.name for p in signature.parameters.values() if p.kind < p.VAR_POSITIONAL]
    taken = count if inspect.Parameter.VAR_POSITIONAL in kinds else min(count, len(named))
    try:
        signature.bind(*range(taken))
    except TypeError:
        raise _miscounted(function, count, action) from None
    return [*named, *extra, *(f"i{n}" for n in range(len(named) + len(extra), count))][:taken]


def _miscounted(function: Callable[..., Any], count: int, action: str) -> ScheduleError:
    cause = f"Its shape has {count} axes, but its function takes {inspect.signature(function)}."
    return refusal(action, cause, "Give the function one parameter for each axis.")


def _check_body(op: ComputeOp, action: str) -> None:
    if not op.terms or any(isinstance(each, Reduce) for each in walk(op.expressions)):
        cause = (
            "Its body must be expressions, or all the results of one reduction and nothing else."
        )
        raise refusal(action, cause, "Give each reduction a compute of its own.")
    combining = (*op.combiner.results, *op.combiner.identity) if op.combiner else ()
    if reads_in(combining) or axis_symbols(*symbols_in(combining)):
        cause = "Its reducer's fcombine or fidentity uses an axis or reads a tensor."
        raise refusal(action, cause, "Put that in the reduced expression, or in init=.")
    spatial = {axis.index for axis in op.axis}
    own = spatial | {axis.index for axis in op.reduce_axis}
    strays = axis_symbols(*(symbols_in(op.expressions) - own), *(symbols_in(op.initial) - spatial))
    if strays:
        cause = f"It uses the axis {min(each.name for each in strays)}, but does not run over it."
        raise refusal(action, cause, "Name that axis in the reduction, as in te.sum(x, axis=k).")


def scan(
    init: Any,
    update: Any,
    state_placeholder: Any,
    inputs: Any = None,
    name: str = "scan",
    tag: str = "",
    attrs: Mapping[str, Any] | None = None,
) -> Any:
    """A recurrence along the first axis. `update` reads earlier rows from `state_placeholder`."""
    action = f"make the scan {name}"
    inits, updates, states = map(as_tuple, (init, update, state_placeholder))
    tensors = (*inits, *updates, *states)
    if (
        not len(inits) == len(updates) == len(states) > 0
        or not all(isinstance(each, Tensor) and each.ndim for each in tensors)
        or not all(isinstance(each.op, ComputeOp) for each in (*inits, *updates))
        or not all(isinstance(each.op, PlaceholderOp) for each in states)
        or len(set(tensors)) != len(tensors)
    ):
        cause = "Each state needs a placeholder, and an init and an update from te.compute."
        raise refusal(action, cause, "Give each state three tensors of its own.")
    start, stop = inits[0].extents[0], states[0].extents[0]
    for first, step, state in zip(inits, updates, states, strict=True):
        row = state.extents[1:]
        for tensor, shape in (first, (start, *row)), (step, (stop, *row)), (state, (stop, *row)):
            if (tensor.extents, tensor.type) != (shape, state.type):
                cause = f"{tensor.name} is {tensor.dtype} {list(tensor.extents)}."
                raise refusal(action, cause, f"Make it {state.dtype} {list(shape)}.")
    _check_recurrence(updates, states, action)
    results = tuple((state.extents, state.type) for state in states)
    axis = Axis.over(f"{name}.idx", stop - start, start=start)
    return ScanOp(
        name, results, axis, inits, updates, states, tag=tag, attrs=attrs or {}
    ).unpacked()


def _check_recurrence(updates: Sequence[Tensor], states: Sequence[Tensor], action: str) -> None:
    """Row t may need only earlier rows of a state, and row t of what is computed from one."""
    recurrent = {*states, *updates}
    for op in in_order(each.op for each in updates):
        if recurrent.isdisjoint(op.input_tensors):
            continue
        if not isinstance(op, ComputeOp) or not op.axis:
            cause = f"{op.name} depends on the state, and has no axis for the time."
            raise refusal(action, cause, "Make it with te.compute, with the time first.")
        recurrent.update(op.outputs)
        now = op.axis[0].index
        for read in (each for each in reads_in(op.expressions) if each.tensor in recurrent):
            when, is_state = read.operands[0], read.tensor in states
            if not isinstance(when, IndexTerm) or not (
                ix.at_most(when.index + 1, now) if is_state else when.index == now
            ):
                cause = f"{op.name} reads {read}, which may not be ready at step {now}."
                remedy = f"Read a state before step {now}, and the step's other tensors at it."
                raise refusal(action, cause, remedy)


def in_order(outputs: Iterable[Op]) -> list[Op]:
    """These operations and all that they need, each after its inputs."""
    done: dict[Op, None] = {}
    waiting = [(op, False) for op in outputs][::-1]
    while waiting:
        op, is_ready = waiting.pop()
        if is_ready:
            done[op] = None
        elif op not in done:
            waiting += [(op, True), *((each.op, False) for each in op.input_tensors[::-1])]
    return list(done)
