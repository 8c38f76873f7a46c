"""Tensor intrinsics that are described by a tensor expression, which `tensorize` can match."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from treadle.frozen import frozen
from treadle.ir import index as ix
from treadle.ir.index import Index, Shape, Symbol
from treadle.schedule.axis import Axis, as_index
from treadle.schedule.language.buffers import DeclaredBuffer, buffer_for
from treadle.schedule.language.reducers import as_tuple
from treadle.schedule.language.statements import Statement, as_statement
from treadle.schedule.language.tensor import ComputeOp, PlaceholderOp, Read, Slice, Tensor, Tiled
from treadle.schedule.refusals import refusal
from treadle.schedule.terms import Named, Term, Variable, as_term, rewrite, substitute


@frozen
class DeclaredIntrinsic:
    """Code for a small tile, with a tensor expression that says what it computes."""

    name: str

    op: ComputeOp
    #: For its inputs and then its results.
    buffers: Mapping[Tensor, DeclaredBuffer]
    #: Computes the results; sets them to the reduction's identity; adds this tile's terms to them.
    whole: Statement | None
    reset: Statement | None
    update: Statement | None
    scalar_params: tuple[Term, ...]
    #: Their values, in a compute that calls it.
    scalars: tuple[Term, ...]

    def __call__(self, *arguments: Any, reduce_axis: Any = ()) -> Tiled:
        """As a compute's body: on a slice for each input, and a value for each scalar parameter."""
        slices = [
            Slice(each.tensor, each.operands) if isinstance(each, Read) else each
            for each in arguments
            if isinstance(each, Slice | Read)
        ]
        scalars = [each for each in arguments if not isinstance(each, Slice | Read)]
        counts = len(self.op.input_tensors), len(self.scalar_params)
        if (len(slices), len(scalars)) != counts or (
            as_tuple(reduce_axis) and not self.op.combiner
        ):
            cause = f"It was given {list(arguments)}."
            remedy = (
                f"Give {counts[0]} slices and {counts[1]} scalars. Only a reduction takes axes."
            )
            raise refusal(f"call {self.name}", cause, remedy)
        pairs = zip(scalars, self.scalar_params, strict=True)
        values = tuple(as_term(value).astype(each.dtype) for value, each in pairs)
        return _Called(replace(self, scalars=values), slices, as_tuple(reduce_axis))

    def __repr__(self) -> str:
        return f"TensorIntrin({self.name})"


def with_values(terms: Sequence[Term], values: Mapping[Term, Term]) -> tuple[Term, ...]:
    """With each variable replaced."""
    indices = {x.index: each for x, each in values.items() if isinstance(x, Variable)}
    return rewrite(substitute(terms, indices), lambda term: values.get(term, term))


@frozen
class _Called(Tiled):
    """It becomes an ordinary compute, whose stage starts out tensorized."""

    intrinsic: DeclaredIntrinsic
    slices: Sequence[Slice]
    reduce_axis: tuple[Axis, ...]

    def over(self, name: str, outer: Sequence[Axis], inner: Shape, **fields: Any) -> ComputeOp:
        intrinsic, op, sizes = self.intrinsic, self.intrinsic.op, dict[Symbol, Index]()
        self._fit(op.output(0), inner, sizes)
        origins = {}
        for tensor, given in zip(op.input_tensors, self.slices, strict=True):
            starts, extents = _box(given, f"call {intrinsic.name}")
            self._fit(tensor, extents, sizes)
            origins[tensor] = given.tensor, starts
        tile = [Axis.over(f"ax{n}", size) for n, size in enumerate(inner)]
        reduced = [
            Axis.over(x.name, ix.substitute(x.extent, sizes), True, ix.substitute(x.start, sizes))
            for x in op.reduce_axis
        ]
        own = _last([0] * len(op.axis) + [each.index for each in tile], len(op.axis))
        at = dict(zip((x.index for x in op.axis), own, strict=True)) | sizes
        at |= {x.index: each.index for x, each in zip(op.reduce_axis, reduced, strict=True)}
        scalars = dict(zip(intrinsic.scalar_params, intrinsic.scalars, strict=True))

        def moved(term: Term) -> Term:
            if not isinstance(term, Read):
                return term
            tensor, starts = origins[term.tensor]
            steps = _last([0] * len(starts) + [*term.operands], len(starts))
            return tensor(*(start + step for start, step in zip(starts, steps, strict=True)))

        op = op.changed(lambda terms: with_values(rewrite(substitute(terms, at), moved), scalars))
        return ComputeOp.of(
            name,
            [*outer, *tile],
            op.terms,
            combiner=op.combiner,
            reduce_axis=(*self.reduce_axis, *reduced),
            conditions=(*op.conditions, *(x for axis in self.reduce_axis for x in axis.conditions)),
            initial=op.initial,
            called=(intrinsic, (*tile, *reduced)),
            **fields,
        )

    def _fit(self, tensor: Tensor, extents: Shape, sizes: dict[Symbol, Index]) -> None:
        """Shapes are aligned at their ends, and what either has beyond the other is 1."""
        rank = max(tensor.ndim, len(extents))
        wanted, found = (_last([1] * rank + [*each], rank) for each in (tensor.extents, extents))
        for size, extent in zip(wanted, found, strict=True):
            if isinstance(size, Symbol):
                sizes.setdefault(size, extent)
        if [ix.substitute(each, sizes) for each in wanted] != found:
            cause = f"Its {tensor.name} has shape {list(tensor.extents)}, not {list(extents)}."
            raise refusal(f"call {self.intrinsic.name}", cause, "Use slices and a tile that fit.")


def _last(items: list[Any], count: int) -> list[Any]:
    return items[len(items) - count :]


def _box(given: Slice, action: str) -> tuple[list[Term], Shape]:
    """Where a slice starts, and its extents."""
    ranges = [x for x in given.indices if isinstance(x, slice)]
    if len(given.indices) != given.tensor.ndim or any(x.step is not None for x in ranges):
        remedy = "Give each axis a position, or a range with no step."
        raise refusal(action, f"{given} is not a slice.", remedy)
    starts, extents = [], []
    for each, size in zip(given.indices, given.tensor.shape, strict=True):
        first, stop = (each.start, each.stop) if isinstance(each, slice) else (each, None)
        starts.append(start := as_term(0 if first is None else first))
        is_range = isinstance(each, slice)
        extents.append(
            as_index((size if stop is None else stop) - start, action) if is_range else 1
        )
    return starts, tuple(extents)


def decl_tensor_intrin(
    op: Any,
    fcompute: Callable[..., Any],
    name: str = "tensor_intrin",
    binds: Mapping[Tensor, DeclaredBuffer] | None = None,
    default_buffer_params: Mapping[str, Any] | None = None,
    *,
    scalar_params: Sequence[Term] | None = None,
) -> DeclaredIntrinsic:
    """`op` says what it computes. `fcompute(ins, outs)` gives `body` or `(body, reset, update)`.

    With `scalar_params`, variables that each call gives values, it takes their list too.
    """
    action = f"declare the intrinsic {name}"
    if not isinstance(op, ComputeOp) or not all(
        isinstance(each.op, PlaceholderOp) for each in op.input_tensors
    ):
        remedy = "Give c.op, where c is one te.compute over placeholders."
        raise refusal(action, f"{op!r} cannot describe it.", remedy)
    tensors, given = [*op.input_tensors, *op.outputs], dict(binds or {})
    for key, buffer in given.items():
        if key not in tensors:
            unbound = [each for each in tensors if each not in given] or tensors
            _refuse_stranger(op, key, buffer, unbound, action)
    defaults = default_buffer_params or {}
    buffers = {each: buffer_for(each, given.get(each), action, **defaults) for each in tensors}
    if len({each.data for each in buffers.values()}) < len(tensors):
        raise refusal(action, "Two of its tensors have the same buffer.", "Declare one for each.")
    sides = [buffers[x].as_input() for x in op.input_tensors], [buffers[x] for x in op.outputs]
    scalars = tuple(scalar_params or ())
    if not all(isinstance(each, Variable | Named) for each in scalars):
        raise refusal(action, f"Its scalar_params are {list(scalars)}.", "Make each with te.var.")
    whole, reset, update = _statements(fcompute(*sides, *[list(scalars)] * bool(scalars)), action)
    if whole is None and not op.combiner:
        raise refusal(action, "It is no reduction, so it has nothing to update.", "Return a body.")
    return DeclaredIntrinsic(name, op, buffers, whole, reset, update, scalars, ())


def _statements(code: Any, action: str) -> list[Statement | None]:
    parts = list(code) if isinstance(code, list | tuple) else [code]
    body, reset, update = (*parts, None, None, None)[:3]
    if len(parts) not in (1, 3) or (body is None and (reset is None or update is None)):
        cause = "Its function gives neither a body, nor a reset and an update."
        raise refusal(action, cause, "Return body, or (body, reset, update).")
    return [None if each is None else as_statement(each) for each in (body, reset, update)]


def _refuse_stranger(
    op: ComputeOp, key: object, buffer: object, unbound: Sequence[Tensor], action: str
) -> None:
    def likeness(tensor: Tensor) -> tuple[bool, ...]:
        names = [str(getattr(each, "name", "")).lower() for each in (key, buffer)]
        same_shape = getattr(buffer, "extents", None) == tensor.extents
        return *(each == tensor.name.lower() for each in names), same_shape

    meant = max(unbound, key=likeness)
    if isinstance(key, Tensor) and meant in op.input_tensors and _is_own(key, meant, buffer):
        raise refusal(
            action,
            f"Its compute {op.name} reads {meant.name} ({meant.op.source}), a tensor from outside, "
            f"and never its own `{key.name}` ({key.op.source}), which binds has.",
            f"Did you mean `{key.name}`? Read that in the compute.",
            op.source,
        )
    what = f"the tensor {key.name} ({key.op.source})" if isinstance(key, Tensor) else repr(key)
    raise refusal(
        action,
        f"binds has {what}, which is not one of the intrinsic's own tensors.",
        f"Did you mean `{meant.name}` ({meant.op.source})? Use that as the key.",
    )


def _is_own(key: Tensor, read: Tensor, buffer: object) -> bool:
    """Of the two, the intrinsic's own has the buffer's shape, or else was made later."""
    fits, other = (getattr(buffer, "extents", None) == each.extents for each in (key, read))
    is_later = key.op.serial > read.op.serial
    return isinstance(key.op, PlaceholderOp) and (is_later if fits == other else fits)
