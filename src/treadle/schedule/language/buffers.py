"""Buffers as users declare them, and `extern`, which fills tensors by statements over them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from treadle.ir.buffer import dense_strides
from treadle.ir.index import Index, Shape, Symbol
from treadle.ir.nodes import Type, pointer_to
from treadle.schedule.axis import Size, as_index, as_shape, as_size
from treadle.schedule.language.fragments import FRAGMENT_AXES
from treadle.schedule.language.reducers import as_tuple
from treadle.schedule.language.statements import (
    AddressOf,
    Statement,
    as_statement,
    element_offset,
    fetch,
    write,
)
from treadle.schedule.language.tensor import Op, Tensor
from treadle.schedule.refusals import caller, refusal
from treadle.schedule.terms import (
    Named,
    Node,
    Term,
    TermLike,
    as_term,
    index_term,
    parse_type,
    type_name,
)

SCOPES = ("global", "shared", "shared.dyn", "local", "warp", *FRAGMENT_AXES)


def checked_scope(scope: object, action: str) -> str:
    if scope not in SCOPES:
        raise refusal(action, f"There is no scope {scope!r}.", f"Use one of {', '.join(SCOPES)}.")
    return str(scope)


class DeclaredBuffer(Node):
    """What some code expects of the memory that it is given. Its variables take what they find."""

    name: str
    data: Named
    #: Extents, strides and offsets count these, which may be vectors.
    item: Type
    extents: Shape
    #: None for a compact buffer.
    declared_strides: Shape | None
    offset: Index
    offset_factor: int
    #: Of `data`, in bytes.
    data_alignment: int
    #: "" for any.
    declared_scope: str
    source: str
    is_input: bool = False

    __iter__ = None

    def as_input(self) -> DeclaredBuffer:
        """The same memory, which a Python function can then only read."""
        return replace(self, is_input=True)

    @property
    def steps(self) -> Shape:
        return self.declared_strides or dense_strides(self.extents)

    @property
    def layout(self) -> tuple[Shape, Shape]:
        """The shape and strides of its array, in which a vector's lanes are a last axis."""
        if (lanes := self.item.lanes) == 1:
            return self.extents, self.steps
        return (*self.extents, lanes), (*(step * lanes for step in self.steps), 1)

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(map(as_size, self.extents))

    @property
    def strides(self) -> tuple[Size, ...]:
        return tuple(map(as_size, self.steps))

    @property
    def elem_offset(self) -> Size:
        return as_size(self.offset)

    @property
    def dtype(self) -> str:
        return type_name(self.item)

    def scope(self) -> str:
        return self.declared_scope or "global"

    def access_ptr(
        self,
        access_mask: object,
        ptr_type: str = "handle",
        content_lanes: int = 1,
        offset: TermLike = 0,
        extent: object = None,
    ) -> Term:
        """The address of the first element, moved by `offset` elements."""
        return AddressOf(
            self.data.type, (self.data, (index_term(self.offset) + offset) * self.item.lanes)
        )

    def vload(self, begin: object, dtype: object = None) -> Term:
        """The element at `begin`, or with a dtype such as "float32x8", a vector from there on."""
        type_ = parse_type(dtype or self.dtype)
        return fetch(self.data, self._position(begin, type_), type_)

    def vstore(self, begin: object, value: TermLike) -> Statement:
        if as_term(value).type.lanes < self.item.lanes:
            value = as_term(value).astype(self.dtype)
        return write(self.data, self._position(begin, as_term(value).type), value)

    def __getitem__(self, indices: object) -> Term:
        return self.vload(indices)

    def _position(self, indices: object, type_: Type) -> Term:
        if type_.lanes > self.item.lanes and self.steps and self.steps[-1] != 1:
            cause = f"Its strides are {list(self.steps)}, so a row's elements may not be adjacent."
            raise refusal(f"use a vector of {self.name}", cause, "Declare the last stride as 1.")
        items = element_offset(self.name, as_tuple(indices), self.steps) + index_term(self.offset)
        return items * self.item.lanes

    def __repr__(self) -> str:
        return f"Buffer({self.name}, {self.dtype} {list(self.extents)})"


def decl_buffer(
    shape: object,
    dtype: object = None,
    name: str = "buffer",
    *,
    strides: Sequence[Size] | None = None,
    elem_offset: Size | None = None,
    scope: str = "",
    data_alignment: int = -1,
    offset_factor: int = 0,
) -> DeclaredBuffer:
    """Without `strides` it is compact. `elem_offset` is a multiple of any `offset_factor`."""
    action = f"declare the buffer {name}"
    extents, item = as_shape(shape, action), parse_type(dtype or "float32")
    steps = tuple(as_index(each, action) for each in strides) if strides else None
    if steps and len(steps) != len(extents):
        cause = f"It has {len(extents)} axes and {len(steps)} strides."
        raise refusal(action, cause, "Give one stride for each axis.")
    alignment = max(operator.index(data_alignment), item.dtype.size)
    if alignment & (alignment - 1) or offset_factor < 0:
        cause = f"data_alignment is {data_alignment} and offset_factor is {offset_factor}."
        raise refusal(action, cause, "Use a power of two, and a factor that is not negative.")
    offset: Index = Symbol(f"{name}_elem_offset", low=None) if offset_factor else 0
    return DeclaredBuffer(
        name,
        Named(pointer_to(item.dtype), (), name),
        item,
        extents,
        steps,
        offset if elem_offset is None else as_index(elem_offset, action),
        offset_factor or 1,
        alignment,
        scope and checked_scope(scope, action),
        caller(),
    )


def buffer_for(tensor: Tensor, given: object, action: str, **defaults: Any) -> DeclaredBuffer:
    """The buffer that was given for a tensor, or else a compact one."""
    if given is None:
        return decl_buffer(tensor.shape, tensor.dtype, tensor.name, **defaults)
    if not isinstance(given, DeclaredBuffer):
        raise refusal(action, f"{given!r} is not a buffer.", "Make one with decl_buffer.")
    if (given.extents, given.dtype) != (tensor.extents, tensor.dtype):
        cause = (
            f"{tensor.name} is {tensor.dtype} {list(tensor.extents)}, "
            f"but its buffer {given.name} is {given.dtype} {list(given.extents)}."
        )
        raise refusal(action, cause, "Declare the buffer with the tensor's shape and dtype.")
    return given


class ExternOp(Op):
    inputs: tuple[Tensor, ...]
    #: For the inputs and then the results.
    buffers: tuple[DeclaredBuffer, ...]
    body: Statement

    @property
    def input_tensors(self) -> list[Tensor]:
        return list(self.inputs)


def extern(
    shape: Any,
    inputs: Sequence[Tensor],
    fcompute: Callable[[list[DeclaredBuffer], list[DeclaredBuffer]], object],
    name: str = "extern",
    dtype: Any = None,
    in_buffers: Any = None,
    out_buffers: Any = None,
    tag: str = "",
    attrs: Mapping[str, Any] | None = None,
) -> Any:
    """Tensors that the statement `fcompute(ins, outs)` fills. A list of shapes makes several."""
    action = f"make the extern {name}"
    if not all(isinstance(each, Tensor) for each in inputs):
        raise refusal(action, f"Its inputs are {list(inputs)}.", "Give a list of tensors.")
    is_list = isinstance(shape, list | tuple) and shape and isinstance(shape[0], list | tuple)
    shapes = [as_shape(each, action) for each in (shape if is_list else [shape])]
    if dtype is None and out_buffers:
        dtype = [each.dtype for each in as_tuple(out_buffers)]
    dtypes = as_tuple(dtype) if dtype is not None else tuple({each.dtype for each in inputs})
    if len(dtypes) != 1 and (dtype is None or len(dtypes) != len(shapes)):
        raise refusal(
            action, "The dtypes of its results are not clear.", "Give one each in dtype=."
        )
    types = [parse_type(each) for each in dtypes] * (len(shapes) // len(dtypes))
    results = tuple(zip(shapes, types, strict=True))

    def buffers(tensors: Sequence[Tensor], given: Any) -> list[DeclaredBuffer]:
        found = as_tuple(given) if given else [None] * len(tensors)
        if len(found) != len(tensors):
            cause = f"It has {len(found)} buffers for {len(tensors)} tensors."
            raise refusal(action, cause, "Give one for each.")
        return [buffer_for(*pair, action) for pair in zip(tensors, found, strict=True)]

    ins, outs = buffers(inputs, in_buffers), buffers(Op(name, results).outputs, out_buffers)
    body = as_statement(fcompute([each.as_input() for each in ins], list(outs)))
    op = ExternOp(name, results, tuple(inputs), (*ins, *outs), body, tag=tag, attrs=attrs or {})
    return op.unpacked()
