"""Carries sequences and optionals out of branches and around loops, which take only tensors.

Every item that passes through one place must be spelled by the same tensors. The first items set
that spelling, and the branch or loop is built again whenever a later one needs a wider one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import field, replace
from typing import NoReturn, TypeVar

from treadle.errors import ModelError
from treadle.frontends.onnx import ragged, stacks
from treadle.frontends.onnx.items import (
    Item,
    Lone,
    Maybe,
    Nothing,
    OpenSequence,
    Ragged,
    Stack,
    Tensors,
    as_tensor,
    presence,
)
from treadle.frozen import frozen
from treadle.graph import ops
from treadle.graph.nodes import Value
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Symbol
from treadle.ir.sizes import roots_of

T = TypeVar("T")


@frozen
class _Form:
    """What is true of all the items seen in one place."""

    is_optional: bool = False
    is_sequence: bool = False
    #: None until a tensor has been seen.
    dtype: DType | None = None
    #: None for a size that varies.
    shape: tuple[Index | None, ...] = ()
    #: One of them, if each is one element and their ranks differ.
    lone: Lone | None = field(default=None, compare=False)
    most_rank: int = 0

    @property
    def is_plain(self) -> bool:
        return not (self.is_optional or self.is_sequence or self.lone)

    def including(self, dtype: DType, shape: Sequence[Index | None]) -> _Form:
        if self.dtype is None or self.is_plain:
            return replace(self, dtype=dtype, shape=tuple(shape))
        if (dtype, len(shape)) != (self.dtype, len(self.shape)):
            raise ModelError("the tensors of a sequence or an optional differ in type or rank")
        pairs = zip(self.shape, shape, strict=True)
        return replace(self, shape=tuple(a if a == b else None for a, b in pairs))


class _Widened(Exception):
    """Tensors that were made earlier no longer spell their items as later ones will."""


class Crossing:
    def __init__(self, condition: Value | None = None) -> None:
        """`condition` is a branch's."""
        self._condition = condition
        #: A symbol that is newer than this has no value outside the branch or loop.
        self._newest = Symbol("newest")
        self._forms: dict[int, _Form] = {}

    def settled(self, build: Callable[[], T]) -> T:
        """Calls `build` until all that it flattens is spelled alike."""
        while True:
            try:
                return build()
            except _Widened:
                continue

    def start_again(self) -> NoReturn:
        """Ends this call of `build`, and forgets the items seen so far."""
        self._forms.clear()
        raise _Widened

    def flatten(self, items: Sequence[Item]) -> list[Value]:
        before = dict(self._forms)
        for place, item in enumerate(items):
            self._forms[place] = self._widened(before.get(place, _Form()), item)
        if any(old != self._forms[n] and not self._forms[n].is_plain for n, old in before.items()):
            raise _Widened
        return [x for n, item in enumerate(items) for x in _spelled(item, self._forms[n])]

    def restore(self, tensors: Sequence[Value]) -> list[Item]:
        """The items, and then any further tensors as they are."""
        rest = iter(tensors)
        return [*(_read(rest, form) for form in self._forms.values()), *rest]

    def _widened(self, form: _Form, item: Item) -> _Form:
        if isinstance(item, Value) and (form.lone or _differ_only_in_rank(form, item)):
            condition = form.lone.condition if form.lone else self._condition
            item = Lone(item, len(item.shape), condition).like(item)
        match item:
            case Lone() if form.lone or (form.is_plain and set(form.shape) <= {1}):
                rank = max(form.most_rank, len(form.shape), item.rank)
                return _Form(dtype=item.scalar.dtype, lone=form.lone or item, most_rank=rank)
            case Nothing():
                return replace(form, is_optional=True)
            case Maybe(element=element):
                return self._widened(replace(form, is_optional=True), element)
            case Tensors(items):
                form = replace(form, is_sequence=True)
                for x in items:
                    form = form.including(x.dtype, self.outer(x.shape))
                return form
            case Stack() | Ragged():
                return replace(form, is_sequence=True).including(item.dtype, self.outer(item.sizes))
        x = as_tensor(item, "a value of its subgraph")
        return form.including(x.dtype, self.outer(x.shape))

    def outer(self, shape: Sequence[Index | None]) -> list[Index | None]:
        """With None for each size that has no value outside."""

        def is_older(size: Index | None) -> bool:
            return size is not None and all(s.key < self._newest.key for s in roots_of(size))

        return [size if is_older(size) else None for size in shape]


def _differ_only_in_rank(form: _Form, x: Value) -> bool:
    is_same = form.is_plain and form.dtype is x.dtype and {*form.shape, *x.shape} == {1}
    return is_same and len(form.shape) != len(x.shape)


def _spelled(item: Item, form: _Form) -> list[Value]:
    if form.lone:
        x = item if isinstance(item, Lone) else form.lone.like(as_tensor(item, "a value"))
        return [x.scalar]
    flag = [presence(item)] if form.is_optional else []
    element = item.element if isinstance(item, Maybe) else item
    if not isinstance(element, Nothing) and isinstance(element, Value) == form.is_sequence:
        raise ModelError("its subgraphs have a tensor and a sequence in one place")
    if form.dtype is None:
        return flag
    least = tuple(0 if size is None else size for size in form.shape)
    if not form.is_sequence:
        return [*flag, element if isinstance(element, Value) else ops.full(least, 0, form.dtype)]
    if isinstance(element, Tensors) and element.items:
        element = stacks.of_tensors(element.items)
    if not isinstance(element, OpenSequence):
        element = Stack(ops.full((0, *least), 0, form.dtype))
    if isinstance(element, Stack) and None not in form.shape:
        return [*flag, element.data]
    element = ragged.of(element)
    return [*flag, element.elements, element.table]


def _read(tensors: Iterator[Value], form: _Form) -> Item:
    if form.lone:
        return Lone(next(tensors), form.most_rank, form.lone.condition)
    flag = next(tensors) if form.is_optional else None
    element: Value | Tensors | OpenSequence
    if form.dtype is None:
        if not form.is_sequence:
            return Nothing()
        element = Tensors(())
    elif form.is_sequence:
        data = next(tensors)
        element = Ragged(data, next(tensors), form.shape) if None in form.shape else Stack(data)
    else:
        element = next(tensors)
    return Maybe(flag, element) if flag else element
