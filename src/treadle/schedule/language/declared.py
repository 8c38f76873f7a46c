"""Tensor intrinsics that are described by a tensor expression, which `tensorize` can match."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from treadle.schedule.language.buffers import DeclaredBuffer, buffer_for
from treadle.schedule.language.statements import Statement, as_statement
from treadle.schedule.language.tensor import ComputeOp, PlaceholderOp, Tensor
from treadle.schedule.refusals import refusal


@dataclass(frozen=True)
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

    def __repr__(self) -> str:
        return f"TensorIntrin({self.name})"


def decl_tensor_intrin(
    op: Any,
    fcompute: Callable[[list[DeclaredBuffer], list[DeclaredBuffer]], Any],
    name: str = "tensor_intrin",
    binds: Mapping[Tensor, DeclaredBuffer] | None = None,
    default_buffer_params: Mapping[str, Any] | None = None,
) -> DeclaredIntrinsic:
    """`op` says what it computes. `fcompute(ins, outs)` gives `body` or `(body, reset, update)`."""
    action = f"declare the intrinsic {name}"
    if not isinstance(op, ComputeOp) or not all(
        isinstance(each.op, PlaceholderOp) for each in op.input_tensors
    ):
        remedy = "Give c.op, where c is one te.compute over placeholders."
        raise refusal(action, f"{op!r} cannot describe it.", remedy)
    tensors, given = [*op.input_tensors, *op.outputs], dict(binds or {})
    for key, buffer in given.items():
        if key not in tensors:
            _refuse_stranger(key, buffer, [x for x in tensors if x not in given] or tensors, action)
    defaults = default_buffer_params or {}
    buffers = {each: buffer_for(each, given.get(each), action, **defaults) for each in tensors}
    if len({each.data for each in buffers.values()}) < len(tensors):
        raise refusal(action, "Two of its tensors have the same buffer.", "Declare one for each.")
    sides = ([buffers[each] for each in side] for side in (op.input_tensors, op.outputs))
    whole, reset, update = _statements(fcompute(*sides), action)
    if whole is None and not op.combiner:
        raise refusal(action, "It is no reduction, so it has nothing to update.", "Return a body.")
    return DeclaredIntrinsic(name, op, buffers, whole, reset, update)


def _statements(code: Any, action: str) -> list[Statement | None]:
    parts = list(code) if isinstance(code, list | tuple) else [code]
    body, reset, update = (*parts, None, None, None)[:3]
    if len(parts) not in (1, 3) or (body is None and (reset is None or update is None)):
        cause = "Its function gives neither a body, nor a reset and an update."
        raise refusal(action, cause, "Return body, or (body, reset, update).")
    return [None if each is None else as_statement(each) for each in (body, reset, update)]


def _refuse_stranger(key: object, buffer: object, unbound: Sequence[Tensor], action: str) -> None:
    def likeness(tensor: Tensor) -> tuple[bool, ...]:
        names = [str(getattr(each, "name", "")).lower() for each in (key, buffer)]
        same_shape = getattr(buffer, "extents", None) == tensor.extents
        return *(each == tensor.name.lower() for each in names), same_shape

    meant = max(unbound, key=likeness)
    what = f"the tensor {key.name} ({key.op.source})" if isinstance(key, Tensor) else repr(key)
    raise refusal(
        action,
        f"binds has {what}, which is not one of the intrinsic's own tensors.",
        f"Did you mean `{meant.name}` ({meant.op.source})? Use that as the key.",
    )
