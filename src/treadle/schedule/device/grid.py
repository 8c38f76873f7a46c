"""Which loops of a kernel's stages are bound to which axes of its grid."""

from __future__ import annotations

from collections.abc import Iterator

from treadle.ir import index as ix
from treadle.ir.index import Index
from treadle.schedule.device.matrix import runs_by_waves
from treadle.schedule.device.sharing import BLOCK_TAGS, LANE_TAG, THREAD_TAGS, tag_of
from treadle.schedule.nest import Loop
from treadle.schedule.program.placement import Placed
from treadle.schedule.refusals import refusal
from treadle.targets.target import Gpu


def stages_in(placed: Placed) -> Iterator[Placed]:
    """A stage, and all that are computed inside it."""
    yield placed
    for stages in placed.inside.values():
        for each in stages:
            yield from stages_in(each)


def bound_loops(placed: Placed, is_root: bool) -> dict[str, Loop]:
    """By tag. A workgroup needs all of an inner stage's window, so that stage has no blocks."""
    bound: dict[str, Loop] = {}
    for position, loop in enumerate(placed.nest.loops):
        tag = tag_of(loop)
        is_axis = tag in THREAD_TAGS or (is_root and tag in BLOCK_TAGS)
        if not loop.mark or not is_axis or loop.extent in (0, 1):
            continue
        if fault := _fault(placed, position, tag, bound.get(tag)):
            action = f"bind {loop.axis.name} of {placed.stage.name} to {tag}"
            raise refusal(action, *fault, loop.mark.source)
        bound[tag] = loop
    return bound


def _fault(placed: Placed, position: int, tag: str, other: Loop | None) -> tuple[str, str] | None:
    loop = placed.nest.loops[position]
    if other:
        return f"{other.axis.name} is bound to it too.", "Fuse the two, or use another axis."
    if tag in BLOCK_TAGS and loop.axis.is_reduction:
        cause = "It is a reduction axis, and workgroups cannot combine their results."
        return cause, "Bind it to a threadIdx, or use rfactor and bind the new stage's axis."
    if tag in THREAD_TAGS and not isinstance(loop.extent, int):
        cause = f"Its extent, {loop.extent}, is not fixed, as the size of a workgroup must be."
        return cause, "Split it, and bind the part whose extent is a number."
    if placed.stage.intrinsic and (position >= _tile_depth(placed) or loop.axis.is_reduction):
        cause = f"The stage is tensorized at {placed.stage.intrinsic.source}."
        return cause, "Bind only loops that are outside the tile, and are not reduced."
    if tag == LANE_TAG and runs_by_waves(placed.stage):
        cause = "That axis counts the lanes of the wave that runs the matrix instruction."
        return cause, "Bind the tiles to threadIdx.y or threadIdx.z."
    return None


def grid_extents(root: Placed, gpu: Gpu) -> dict[str, Index]:
    """Each axis is as long as the longest loop that is bound to it."""
    longest: dict[str, Loop] = {}
    for placed in stages_in(root):
        for tag, loop in bound_loops(placed, placed is root).items():
            if tag not in longest or ix.at_most(longest[tag].extent, loop.extent):
                longest[tag] = loop
    extents = {tag: loop.extent for tag, loop in longest.items()}
    if any(runs_by_waves(each.stage) for each in stages_in(root)):
        lanes, extents[LANE_TAG] = longest.get(LANE_TAG), gpu.wave_size
        if lanes and lanes.mark and not ix.at_most(lanes.extent, gpu.wave_size):
            raise refusal(
                f"bind {lanes.axis.name}, of extent {lanes.extent}, to {LANE_TAG}",
                f"With a matrix instruction, that axis counts a wave's {gpu.wave_size} lanes.",
                "Split the loop, and bind the outer part to threadIdx.y.",
                lanes.mark.source,
            )
    return extents


def free_loops(root: Placed) -> list[Loop]:
    """The loops to share out, if the schedule has not said how to divide the elements.

    Those inside a loop that holds another stage are left, or that stage's work would be repeated.
    """
    loops = root.nest.loops
    if any(tag_of(x) in (*BLOCK_TAGS, *THREAD_TAGS) and not x.axis.is_reduction for x in loops):
        return []
    depth = min([_tile_depth(root), *(loops.index(each) + 1 for each in root.inside)])
    spatial = (x for x in loops[:depth] if not x.axis.is_reduction and x.extent not in (0, 1))
    return [loop for loop in spatial if loop.kind in (None, "parallel")]


def _tile_depth(placed: Placed) -> int:
    loops, request = placed.nest.loops, placed.stage.intrinsic
    return loops.index(placed.loop_of(request, "tensorize")) if request else len(loops)
