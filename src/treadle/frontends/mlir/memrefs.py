"""What a memref is while compiling: pointers with their scopes, and a layout of indices."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from treadle.frontends.mlir.location import Location
from treadle.frontends.mlir.ranges import modular
from treadle.frontends.mlir.syntax import MemrefType, Operation
from treadle.frozen import frozen
from treadle.ir import index as ix
from treadle.ir.buffer import dense_strides
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Shape
from treadle.ir.nodes import Expr, Var

#: Tells what was allocated after a point of the translation from what was before.
clock = itertools.count()


@dataclass(eq=False)
class Root:
    """One piece of memory, or with `choices`, any of several."""

    #: The operation that made it, if it ends with its scope.
    alloca: Operation | None = None
    is_constant: bool = False
    #: A caller's memory, which may be any other.
    is_unknown: bool = False
    #: A loop adds to these after its body has used them.
    choices: set[Root] | None = None
    made_at: int = field(default_factory=clock.__next__)

    def leaves(self) -> set[Root]:
        seen, pending = {self}, [self]
        while pending:
            new = (pending.pop().choices or set()) - seen
            seen |= new
            pending += new
        return {each for each in seen if each.choices is None}

    def may_alias(self, other: Root) -> bool:
        first, second = self.leaves(), other.leaves()
        return bool(first & second) or any(each.is_unknown for each in first | second)


class Place(NamedTuple):
    """A device has no pointer that serves all scopes, so a memref has one for each it may be in."""

    pointer: Var
    #: Whether it is there. None if it always is.
    condition: Expr | None = None


@frozen(eq=False)
class Memref:
    """A view never moves a pointer: it keeps the scope, the alignment and the extent.

    Its sizes fit and are not negative. With rank 1 or more, all its elements are in the extent.
    """

    places: tuple[Place, ...]
    root: Root
    #: The elements from the pointer on.
    capacity: Index
    #: Where MLIR's offsets count from, since a caller gives the first element and no base.
    base: Index
    offset: Index
    shape: Shape
    strides: Shape
    #: The start, shape and strides of a tensor that this is a slice of, if its elements are known
    #: to be distinct. Its subscripts are affine where a position, with run-time strides, is not.
    whole: Shape | None = None
    in_whole: Callable[[Shape], Shape] = tuple

    @staticmethod
    def dense(pointer: Var, root: Root, shape: Shape) -> Memref:
        empty = Memref((Place(pointer),), root, ix.product(shape), 0, 0, (), ())
        return empty.laid_out(0, shape, dense_strides(shape))

    @property
    def pointer(self) -> Var:
        """In host code there is only one."""
        (place,) = self.places
        return place.pointer

    @property
    def dtype(self) -> DType:
        return self.places[0].pointer.type.dtype

    def position(self, indices: Sequence[Index]) -> Index:
        steps = [index * stride for index, stride in zip(indices, self.strides, strict=True)]
        return modular(ix.total([self.base, self.offset, *steps]))

    def laid_out(
        self, offset: Index, shape: Shape, strides: Shape, is_distinct: bool = False
    ) -> Memref:
        """The same memory as another tensor."""
        is_distinct = is_distinct or strides == dense_strides(shape)
        whole = (self.base + offset, *shape, *strides) if is_distinct else None
        return replace(
            self, offset=offset, shape=shape, strides=strides, whole=whole, in_whole=tuple
        )

    def sliced(self, starts: Shape, sizes: Shape, steps: Shape, kept: Sequence[int]) -> Memref:
        """`kept` are the axes that remain, in their new order."""

        def in_whole(indices: Shape) -> Shape:
            moved = dict(zip(kept, indices, strict=True))
            axes = range(len(starts))
            return self.in_whole(tuple(starts[a] + steps[a] * moved.get(a, 0) for a in axes))

        return replace(
            self,
            offset=self.position(starts) - self.base,
            shape=tuple(sizes[axis] for axis in kept),
            strides=tuple(self.strides[axis] * steps[axis] for axis in kept),
            in_whole=in_whole,
        )

    def numbers(self, type_: MemrefType) -> list[Index]:
        """All that the type leaves open, for `described` to put together again."""
        own = zip(_layout(type_), (self.offset, *self.shape, *self.strides), strict=False)
        open_ = [number for fixed, number in own if fixed is None]
        return [modular(each) for each in (self.capacity, self.base, *open_)]

    @staticmethod
    def described(
        type_: MemrefType, places: Sequence[Place], root: Root, numbers: Sequence[Index]
    ) -> Memref:
        capacity, base, *rest = numbers
        return Memref(tuple(places), root, capacity, base, 0, (), ()).laid_out(
            *layout_of(type_, iter(rest))
        )


class Access(NamedTuple):
    """What a load or a store stands for, for the tests of dependence and of bounds."""

    memref: Memref
    indices: Shape
    location: Location


def count_numbers(type_: MemrefType) -> int:
    return 2 + _layout(type_).count(None)


def layout_of(type_: MemrefType, open_: Iterator[Index]) -> tuple[Index, Shape, Shape]:
    """The offset, shape and strides. `open_` gives each that the type leaves open, in turn."""
    offset, *rest = [next(open_) if each is None else each for each in _layout(type_)]
    shape, strides = tuple(rest[: len(type_.shape)]), tuple(rest[len(type_.shape) :])
    return offset, shape, dense_strides(shape) if type_.strides is None else strides


def reach(shape: Shape, strides: Shape) -> Index:
    """The elements from a tensor's first to its last."""
    if strides == dense_strides(shape):
        return ix.product(shape)
    last = ix.total((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return ix.product(ix.minimum(size, 1) for size in shape) * (last + 1)


def _layout(type_: MemrefType) -> list[int | None]:
    return [type_.offset, *type_.shape, *(type_.strides or ())]
