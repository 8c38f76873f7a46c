"""Binds a declared buffer to the memory of a tile or a tensor, if that is as it was declared."""

from __future__ import annotations

from collections.abc import Callable

from treadle.errors import ScheduleError
from treadle.frozen import frozen
from treadle.ir import abi
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.buffer import Buffer
from treadle.ir.index import Index, Symbol
from treadle.ir.nodes import Expr
from treadle.schedule.language.buffers import DeclaredBuffer

#: Makes the error from a cause and a remedy.
Refuse = Callable[[str, str], ScheduleError]


@frozen
class Memory:
    name: str
    view: Buffer
    scope: str
    #: The caller can be asked to align an argument. Anything else has the ABI's alignment.
    is_argument: bool


def bind(
    declared: DeclaredBuffer, memory: Memory, sizes: dict[Symbol, Index], refuse: Refuse
) -> Expr:
    """Gives the buffer's `data`, and adds the values of its variables to `sizes`."""
    view, name = memory.view, memory.name
    buffer = f"the buffer for `{declared.name}`"

    def takes(wanted: Index, found: Index) -> bool:
        if isinstance(wanted, Symbol):
            fits = wanted.low is None or not ix.at_most(found, -1)
            return fits and sizes.setdefault(wanted, found) == found
        return ix.substitute(wanted, sizes) == found

    if declared.declared_scope not in ("", memory.scope):
        raise refuse(
            f"{name} is in scope {memory.scope!r}, but {buffer} is {declared.declared_scope!r}.",
            f"Use cache_read or cache_write with {declared.declared_scope!r}, or declare no scope.",
        )
    axes = list(zip(declared.steps, view.strides, view.shape, strict=True))
    # The stride of an axis with one position means nothing. A formula needs its variables first.
    ordered = sorted(axes, key=lambda axis: not isinstance(axis[0], Symbol))
    if not all(takes(wanted, found) for wanted, found, size in ordered if size != 1):
        steps = [ix.substitute(each, sizes) for each in declared.steps]
        kind = "has strides" if declared.declared_strides else "is compact:"
        free = [f'te.var("s{n}")' for n in range(len(steps))]
        if view.strides[-1] == 1:
            free[-1] = "1"
        raise refuse(
            f"The tile of {name} is a slice with strides {list(view.strides)}, "
            f"but {buffer} {kind} {steps}.",
            f"Declare it with strides=[{', '.join(free)}], "
            f"or pack {name} first with cache_read or cache_write.",
        )
    for wanted, found, _ in axes:
        if isinstance(wanted, Symbol):
            sizes.setdefault(wanted, found)

    # With a fixed `elem_offset`, it is `data` that moves to the tile.
    is_free = isinstance(declared.offset, Symbol) and declared.offset not in sizes
    moved = 0 if is_free else view.offset - ix.substitute(declared.offset, sizes)
    if is_free:
        takes(declared.offset, view.offset)
    unit = max(declared.data_alignment // (declared.item.dtype.size * declared.item.lanes), 1)
    if view.offset % declared.offset_factor != 0 or moved % unit != 0:
        factor = declared.offset_factor if moved % unit == 0 else unit
        raise refuse(
            f"The tile of {name} starts at element {view.offset}, "
            f"but the alignment of {buffer} needs a multiple of {factor}.",
            "Lower its offset_factor or data_alignment, or pad the rows with storage_align.",
        )
    if declared.data_alignment > abi.ALIGNMENT and not memory.is_argument:
        raise refuse(
            f"{name} is aligned to {abi.ALIGNMENT} bytes, "
            f"but {buffer} has data_alignment={declared.data_alignment}.",
            f"Ask for {abi.ALIGNMENT} or less.",
        )
    return ex.address(view.pointer, moved * declared.item.lanes)
