"""Turns gathers and scatters whose lanes lie in a few known places into shuffles of whole vectors.

A gather takes a cycle or two for each lane, and a scatter more. A small stride, a reversal, and
the short rows that share a vector all give lanes whose distances are known while compiling.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from treadle.frozen import frozen
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir import traverse
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Symbol
from treadle.ir.nodes import Block, Expr, Stmt, Type, Var
from treadle.targets.target import Target

_INDEX_OPERATIONS: dict[str, Callable[[Index, Index], Index]] = {
    "add": operator.add,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
}


@frozen
class _Window:
    """A vector's worth of memory."""

    start: Index
    #: For each lane of the access that lies in it, where.
    places: dict[int, int]
    #: Whether all of it lies between elements that the access touches.
    is_whole: bool

    @property
    def owners(self) -> dict[int, int]:
        """The first lane at each place."""
        return {place: lane for lane, place in sorted(self.places.items(), reverse=True)}


def without_gather(load: ir.Load, target: Target) -> Expr:
    lanes, mask = load.type.lanes, load.mask
    if isinstance(load.offset, ir.FromIndex) and ix.range_of(load.offset.stride) == (0, 1):
        return _stretched(load, load.offset)
    active, is_fixed = _active_lanes(mask, lanes)
    if not (windows := _windows(load.offset, active, lanes)):
        return load
    can_mask = "avx512bw" in target.features or (
        "avx2" in target.features and load.type.dtype.size >= 4
    )
    if not can_mask and not (is_fixed and all(window.is_whole for window in windows)):
        return load
    is_shared = any(len(window.owners) < len(window.places) for window in windows)
    if mask and is_shared and not isinstance(mask, ir.ActiveLanes):
        return load
    result: Expr | None = None
    for window in windows:
        own: Expr | None = None
        if not is_fixed:
            own = _moved_mask(mask, window, lanes)
        elif not window.is_whole:
            own = ir.ActiveLanes(Type(DType.bool_, lanes), max(window.places.values()) + 1)
        part, places = ex.load(load.pointer, window.start, lanes, own), window.places
        if result is None:
            result = ex.shuffle(part, part, tuple(places.get(lane, 0) for lane in range(lanes)))
        else:
            chosen = (lanes + places[lane] if lane in places else lane for lane in range(lanes))
            result = ex.shuffle(result, part, tuple(chosen))
    assert result
    return ex.select(mask, result, 0)


def _stretched(load: ir.Load, offset: ir.FromIndex) -> Expr:
    """Along an axis that is broadcast, or is not, as only the run's sizes tell."""
    mask = load.mask
    if mask and not isinstance(mask, ir.ActiveLanes):
        return load
    moves = ex.apply("eq", offset.stride, 1)
    has_lanes = ex.less(0, mask.count) if isinstance(mask, ir.ActiveLanes) else None
    stays = ex.both(ex.apply("not", moves), has_lanes)
    vector = ex.load(load.pointer, offset.index, load.type.lanes, ex.both(moves, mask))
    element = ex.load(load.pointer, offset.index, mask=stays)
    return ex.select(moves, vector, ex.select(mask, element, 0))


def without_scatters(block: Block, target: Target) -> Block:
    """Elsewhere a masked store is no quicker than a scatter."""
    if "avx512bw" not in target.features:
        return block
    changed: list[Stmt] = []
    for statement in block:
        inner = traverse.map_blocks(statement, lambda each: without_scatters(each, target))
        changed += _stores(statement) if isinstance(statement, ir.Store) else [inner]
    return tuple(changed)


def _stores(store: ir.Store) -> list[Stmt]:
    lanes, source = store.value.type.lanes, store.source
    windows = _windows(store.offset, _active_lanes(store.mask, lanes)[0], lanes)
    # Lanes in different windows may be at one address, and then their order matters.
    is_ordered = len({_parts(window.start)[0] for window in windows}) == 1
    if not is_ordered or any(len(window.owners) < len(window.places) for window in windows):
        return [store]
    value, mask = Var(store.value.type, "stored"), Var(Type(DType.bool_, lanes), "mask")
    guard = ex.splat(store.mask or ir.Const(ir.BOOL, 1), lanes)
    statements: list[Stmt] = [
        ir.Let(value, store.value, source=source),
        ir.Let(mask, guard, source=source),
    ]
    for window in windows:
        owners = window.owners
        moved = ex.shuffle(value, value, tuple(owners.get(place, 0) for place in range(lanes)))
        own = _moved_mask(mask, window, lanes)
        statements.append(replace(store, offset=window.start, value=moved, mask=own))
    return statements


def _active_lanes(mask: Expr | None, lanes: int) -> tuple[int, bool]:
    """How many lanes may be active, and whether just those are."""
    if isinstance(mask, ir.ActiveLanes) and isinstance(mask.count, int):
        return min(mask.count, lanes), True
    return lanes, mask is None


def _moved_mask(mask: Expr | None, window: _Window, lanes: int) -> Expr:
    assert mask
    owners, none = window.owners, ex.splat(ex.FALSE, lanes)
    return ex.shuffle(
        ex.splat(mask, lanes), none, tuple(owners.get(n, lanes) for n in range(lanes))
    )


def _windows(offset: Index | Expr, active: int, lanes: int) -> list[_Window]:
    """None, unless a few hold all the active lanes."""
    if not isinstance(offset, Expr) or lanes == 1:
        return []
    lane = Symbol("lane", 0, lanes - 1)
    if (index := _as_index(offset, lane)) is None:
        return []
    groups: dict[Index, dict[int, int]] = defaultdict(dict)
    for number in range(active):
        base, distance = _parts(ix.substitute(index, {lane: number}))
        groups[base][number] = distance
        if len(groups) > lanes // 2:
            return []
    windows = []
    for base, left in groups.items():
        low, high = min(left.values()), max(left.values())
        is_whole = high - low + 1 >= lanes
        while left:
            start = min(min(left.values()), high + 1 - lanes) if is_whole else low
            places = {n: at - start for n, at in left.items() if at < start + lanes}
            windows.append(_Window(base + start, places, is_whole))
            left = {n: at for n, at in left.items() if n not in places}
    return windows if len(windows) <= lanes // 2 else []


def _parts(index: Index) -> tuple[Index, int]:
    number = dict(ix.terms_of(index)).get((), 0)
    return index - number, number


def _as_index(offset: Expr, lane: Symbol) -> Index | None:
    match offset:
        case ir.FromIndex(_, start, stride):
            return start + lane * stride
        case ir.Const(_, int(number)):
            return number
        case ir.Splat(_, value):
            return _as_index(value, lane)
        case ir.Apply(_, operation, (first, second)) if operation in _INDEX_OPERATIONS:
            left, right = _as_index(first, lane), _as_index(second, lane)
            if left is None or right is None:
                return None
            is_known = ix.symbols_of(left) <= {lane} and isinstance(right, int) and right > 0
            if operation != "floordiv" or is_known:
                return _INDEX_OPERATIONS[operation](left, right)
    return None
