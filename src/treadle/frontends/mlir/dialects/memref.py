"""The memref dialect."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from treadle.frontends.mlir import views
from treadle.frontends.mlir.dialects.cf import run_region
from treadle.frontends.mlir.lifetimes import DEALLOC
from treadle.frontends.mlir.memrefs import Memref, Root, clock, layout_of, reach
from treadle.frontends.mlir.ranges import SAFE
from treadle.frontends.mlir.syntax import TEMPORARY, MemrefType, Operation, Value, kept_axes, mixed
from treadle.frontends.mlir.translator import Item, Translator, translates
from treadle.frontends.mlir.unit import WEIGHTS
from treadle.ir import abi
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.buffer import dense_strides
from treadle.ir.index import MOST_ELEMENTS, Index, Shape
from treadle.ir.nodes import Expr, Scope
from treadle.ir.program import Weight

#: On the host, a larger alloca, or one that takes its function past its share, is on the heap.
_MOST_ON_STACK, _STACK_SHARE = 64 << 10, 256 << 10
#: AMD's limit for a thread is 128 KiB, with its spills.
_MOST_PRIVATE = 112 << 10

_Placer = Callable[[ir.Var, Root], Memref]


def type_of(value: Value) -> MemrefType:
    assert isinstance(value.type, MemrefType)
    return value.type


def _layout(t: Translator, type_: MemrefType, sizes: Shape) -> tuple[Index, _Placer]:
    """Of a new allocation: the elements that it needs, and what makes a memref of them."""
    if any(each is None or each < 0 for each in (type_.offset, *(type_.strides or ()))):
        cause = "an allocation's offset and strides must be constants, and not negative"
        raise t.error(cause, "Allocate a plain memref, and take a subview of it.")
    offset, shape, strides = layout_of(type_, iter(sizes))
    count = offset + reach(shape, strides)
    return count, lambda at, root: Memref.dense(at, root, (count,)).laid_out(offset, shape, strides)


def in_device_memory(t: Translator, value: Value, scope: Scope) -> Memref:
    kernel, type_ = t.in_kernel(), type_of(value)
    if None in type_.shape:
        cause = f"%{value.name} has a dynamic size, and is in device code"
        raise t.error(cause, "Give it the largest size that it needs, and take a subview.")
    count, placed = _layout(t, type_, ())
    assert isinstance(count, int)
    kernel.private_bytes += count * type_.dtype.size * (scope == "private")
    if kernel.private_bytes > _MOST_PRIVATE:
        cause = f"a thread needs {kernel.private_bytes} private bytes, and may have {_MOST_PRIVATE}"
        raise t.error(cause, "Pass the kernel a buffer for it.")
    kernel.allocations.source = t.b.source
    pointer = kernel.allocations.allocate(type_.dtype, [count], value.name, scope).pointer
    assert isinstance(pointer, ir.Var)
    return placed(pointer, Root(t.operation if scope == "private" else None))


def _on_heap(t: Translator, value: Value, sizes: Shape, root: Root) -> Memref:
    type_ = type_of(value)
    count, placed = _layout(t, type_, sizes)
    if is_modest := t.unit.ranges.test([MOST_ELEMENTS - count]):
        with t.b.if_(ex.apply("not", is_modest)):
            t.b.return_(abi.OUT_OF_MEMORY)
    return placed(t.allocate(type_.dtype, count, value.name), root)


def allocated(t: Translator, value: Value, sizes: Sequence[Index]) -> Memref:
    memref = _on_heap(t, value, views.checked_sizes(t, sizes, value.name), Root())
    t.unit.heap.add(memref.pointer)
    return memref


@translates("memref.alloca")
def _alloca(t: Translator, op: Operation, *sizes: Index) -> Memref:
    value, type_ = op.results[0], type_of(op.results[0])
    if t.kernel:
        return in_device_memory(t, value, "shared" if type_.space == "shared" else "private")
    sizes = views.checked_sizes(t, sizes, value.name)
    count, placed = _layout(t, type_, sizes)
    room = min(_MOST_ON_STACK, _STACK_SHARE - t.stack_bytes) // type_.dtype.size
    if not isinstance(count, int) or not 0 <= count <= room:
        memref = _on_heap(t, value, sizes, Root(op))
        t.borrowed.append(memref.pointer)
        return memref
    t.stack_bytes += count * type_.dtype.size
    return placed(t.unit.allocate_on_stack(t.b, type_.dtype, count, value.name), Root(op))


@translates("memref.alloc")
def _alloc(t: Translator, op: Operation, *sizes: Index) -> Memref:
    if TEMPORARY in op.attributes and not t.kernel:
        value = op.results[0]
        memref = _on_heap(t, value, views.checked_sizes(t, sizes, value.name), Root())
        t.borrowed.append(memref.pointer)
        return memref
    if not t.kernel:
        return allocated(t, op.results[0], sizes)
    space = type_of(op.results[0]).space
    if space not in ("shared", "private"):
        raise t.error("device code has no heap", "Use memref.alloca, or pass the kernel a buffer.")
    return in_device_memory(t, op.results[0], space)


@translates("memref.dealloc")
def dealloc(t: Translator, op: Operation, memref: Memref) -> None:
    if t.kernel and all(place.pointer.type.scope != "global" for place in memref.places):
        return
    t.on_host()
    if not (memref.pointer in t.unit.heap or memref.root.is_unknown or memref.root.choices):
        cause = "it frees an argument, a global or an alloca"
        raise t.error(cause, "Free only what memref.alloc or gpu.alloc gave.")
    t.b.call(DEALLOC, memref.pointer)


@translates("memref.alloca_scope")
def _alloca_scope(t: Translator, op: Operation) -> list[Item]:
    return run_region(t, op.regions[0], [], op.results, since=next(clock))


@translates("memref.get_global")
def _get_global(t: Translator, op: Operation) -> Memref:
    declared, unit = op.lookup("name"), t.unit
    type_, name = declared["type"], declared["sym_name"]
    if t.kernel and type_.space == "shared":
        if declared not in t.kernel.shared_globals:
            t.kernel.shared_globals[declared] = in_device_memory(t, Value(type_, name), "shared")
        return t.kernel.shared_globals[declared]
    count = math.prod(type_.shape)
    if declared not in unit.globals:
        initial = declared.attributes.get("initial_value")
        if initial is None or type_.strides is not None:
            cause = f"@{name} has no dense initial value, or has a layout"
            remedy = "Give it a plain type, and `= dense<...>` or `= uninitialized`."
            raise declared.location.error(cause, remedy)
        if initial is True:
            initial = np.broadcast_to(np.zeros((), type_.dtype.numpy), type_.shape)
        root = Root(is_constant="constant" in declared.attributes)
        unit.globals[declared] = unit.weight_bytes, root
        unit.weights.append(Weight(unit.weight_bytes, partial(np.ascontiguousarray, initial)))
        unit.weight_bytes += ix.evaluate(ix.round_up(count * type_.dtype.size, abi.ALIGNMENT), {})
    if declared not in t.globals:
        offset, root = unit.globals[declared]
        address = ex.reinterpret(ex.address(WEIGHTS, offset), ir.pointer_to(type_.dtype))
        with t.b.capture() as definition:
            t.globals[declared] = Memref.dense(t.pointer(address, count, name), root, type_.shape)
        t.prologue.add(*definition)
    return t.globals[declared]


@translates("memref.load")
def _load(t: Translator, op: Operation, memref: Memref, *indices: Index) -> Expr:
    return t.load(memref, indices)


@translates("memref.store")
def _store(t: Translator, op: Operation, value: Expr, memref: Memref, *indices: Index) -> None:
    t.store(memref, indices, value)


@translates("memref.copy")
def copy(t: Translator, op: Operation, source: Memref, destination: Memref) -> None:
    if len(source.shape) != len(destination.shape):
        raise t.error("it copies between memrefs of different ranks", "Reshape one of them.")
    for axis, sizes in enumerate(zip(destination.shape, source.shape, strict=True)):
        t.require_equal(*sizes, f"size {axis} of the destination")
    with t.loops(source.shape) as indices:
        t.store(replace(destination, shape=source.shape), indices, t.load(source, indices))


@translates("memref.dim")
def _dim(t: Translator, op: Operation, memref: Memref, axis: Index) -> Index | Expr:
    if isinstance(axis, int):
        if not 0 <= axis < len(memref.shape):
            raise t.error(f"the memref has no axis {axis}", "Count the axes from 0.")
        return memref.shape[axis]
    t.require_below(axis, len(memref.shape), "the memref has no axis ", axis, ". Count from 0.")
    size = ex.as_expr(0)
    for number, each in enumerate(memref.shape):
        size = ex.select(ex.apply("eq", axis, number), ex.as_expr(each), size)
    return size


@translates("memref.rank")
def _rank(t: Translator, op: Operation, memref: Memref) -> Index:
    return len(memref.shape)


def _view_of(
    t: Translator, op: Operation, operands: Sequence[Item]
) -> tuple[Memref, Shape, Shape, Shape]:
    """The source, offsets, sizes and strides."""
    (source,), *given = op.segments(operands)
    names = "static_offsets", "static_sizes", "static_strides"
    offsets, sizes, strides = map(mixed, [op[name] for name in names], given)
    return source, offsets, views.checked_sizes(t, sizes, op.results[0].name), strides


@translates("memref.subview")
def _subview(t: Translator, op: Operation, *operands: Item) -> Memref:
    source, starts, sizes, steps = _view_of(t, op, operands)
    views.check_slice(t, source, starts, sizes, steps)
    return source.sliced(starts, sizes, steps, kept_axes(op, type_of(op.results[0]).shape))


@translates("memref.cast")
def _cast(t: Translator, op: Operation, source: Memref) -> Memref:
    type_ = op.results[0].type
    if not isinstance(type_, MemrefType):
        return source
    if len(type_.shape) != len(source.shape):
        raise t.error(f"the memref has rank {len(source.shape)}", "Cast it to that rank.")
    offset, shape, strides = layout_of(type_, iter(source.numbers(type_)[2:]))
    has_elements = ix.product(ix.minimum(size, 1) for size in shape)
    for axis, size in enumerate(shape):
        t.require_equal(source.shape[axis], size, f"size {axis}")
        # A stride that is never stepped may be anything.
        steps = ix.minimum(ix.maximum(size - 1, 0), 1) * has_elements
        t.require_equal(source.strides[axis] * steps, strides[axis] * steps, f"stride {axis}")
    base = source.base + source.offset - offset
    return replace(source, base=base, offset=offset, shape=shape, strides=strides)


@translates("memref.memory_space_cast")
def _memory_space_cast(t: Translator, op: Operation, source: Memref) -> Memref:
    type_ = op.results[0].type
    space = type_.space if isinstance(type_, MemrefType) else None
    is_private = all(place.pointer.type.scope == "private" for place in source.places)
    if is_private and space in ("global", "shared"):
        cause = "a private pointer escapes: it is cast to memory that other threads can reach"
        raise t.error(cause, "Copy the data there, or cast to a type with no memory space.")
    return source


@translates("memref.assume_alignment")
def _assume_alignment(t: Translator, op: Operation, source: Memref) -> Memref:
    return source


@translates("memref.extract_aligned_pointer_as_index")
def _address(t: Translator, op: Operation, source: Memref) -> None:
    is_private = any(leaf.alloca for leaf in source.root.leaves())
    cause = "a private pointer escapes as a number" if is_private else "an address is not portable"
    raise t.error(cause, "Pass the memref itself.")


@translates("memref.extract_strided_metadata")
def _metadata(t: Translator, op: Operation, source: Memref) -> list[Item]:
    return [source.laid_out(0, (), ()), source.offset, *source.shape, *source.strides]


@translates("memref.reinterpret_cast")
def _reinterpret_cast(t: Translator, op: Operation, *operands: Item) -> Memref:
    source, (offset,), shape, strides = _view_of(t, op, operands)
    view = source.laid_out(offset, shape, strides)
    views.check_layout(t, view)
    return view


@translates("memref.reshape")
def _reshape(t: Translator, op: Operation, source: Memref, sizes: Memref) -> Memref:
    if not isinstance(rank := sizes.shape[0], int):
        raise t.error("the rank of its result is open", "Give the shape a fixed length.")
    given = [t.index(t.load(sizes, [axis]), "size") for axis in range(rank)]
    fixed = zip(type_of(op.results[0]).shape, given, strict=True)
    shape = views.checked_sizes(t, [x if n is None else n for n, x in fixed], op.results[0].name)
    view = source.laid_out(source.offset, shape, dense_strides(shape))
    views.check_layout(t, view)
    t.require_equal(ix.product(shape), ix.product(source.shape), "the number of elements")
    return view


@translates("memref.transpose")
def _transpose(t: Translator, op: Operation, source: Memref) -> Memref:
    rank = len(source.shape)
    return source.sliced((0,) * rank, source.shape, (1,) * rank, op["permutation"].positions)


@translates("memref.expand_shape")
def _expand_shape(t: Translator, op: Operation, source: Memref, *sizes: Index) -> Memref:
    shape = views.checked_sizes(t, mixed(op["static_output_shape"], sizes), op.results[0].name)
    if not source.shape:
        t.require_inside(source, ())
    strides: list[Index] = []
    for axis, group in enumerate(op["reassociation"]):
        parts = tuple(shape[each] for each in group)
        if not t.unit.ranges.fits(ix.product(parts)):
            rooms = [SAFE // 2 - ix.product(parts)]
            message = f"the parts of axis {axis} are too large. Make the shapes agree."
            t.require(t.unit.ranges.test(rooms), message, rooms=rooms)
        t.require_equal(source.shape[axis], ix.product(parts), f"size {axis}")
        strides += [source.strides[axis] * each for each in dense_strides(parts)]
    return source.laid_out(source.offset, shape, tuple(strides) or dense_strides(shape))


@translates("memref.collapse_shape")
def _collapse_shape(t: Translator, op: Operation, source: Memref) -> Memref:
    groups, strides = op["reassociation"], []
    for first, *others in groups:
        stride = source.strides[first]
        for axis in others:
            size, inner = source.shape[axis], source.strides[axis]
            views.check_contiguous(t, source, source.shape[first:axis], stride, axis)
            # The innermost axis that is longer than 1 decides.
            is_long = 1 if stride == size * inner else ix.minimum(ix.maximum(size - 1, 0), 1)
            stride += is_long * (inner - stride)
        strides.append(stride)
    shape = tuple(ix.product(source.shape[axis] for axis in group) for group in groups)
    return source.laid_out(source.offset, shape, tuple(strides))
