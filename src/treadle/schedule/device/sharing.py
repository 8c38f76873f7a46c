"""Which kernel each stage belongs to, and which threads have its result in common."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.ir.index import Symbol
from treadle.ir.nodes import Scope
from treadle.schedule.device.matrix import runs_by_waves
from treadle.schedule.language.fragments import FRAGMENT_AXES
from treadle.schedule.language.schedule import Schedule
from treadle.schedule.language.stages import TensorStage
from treadle.schedule.language.tensor import ScanOp
from treadle.schedule.nest import Loop

#: The slowest first, as in the number of a workgroup or of a thread.
BLOCK_TAGS = "blockIdx.z", "blockIdx.y", "blockIdx.x"
THREAD_TAGS = "threadIdx.z", "threadIdx.y", "threadIdx.x"
#: Under a matrix instruction, this axis counts the lanes of a wave.
LANE_TAG = THREAD_TAGS[-1]


class Sharing:
    """A stage that is at the root, or in a step of a scan, is a kernel with all that it holds."""

    def __init__(self, schedule: Schedule) -> None:
        #: The stages of each one's kernel.
        self._kernel: dict[TensorStage, list[TensorStage]] = {}
        for stage in reversed(schedule.stages):
            parent = stage.attachment.what if stage.attachment else None
            is_inside = parent in self._kernel and parent and not isinstance(parent.op, ScanOp)
            self._kernel[stage] = self._kernel[parent] if parent and is_inside else []
            if not stage.inlined_by:
                self._kernel[stage].append(stage)
        self._homes: dict[TensorStage, Scope] = {}

    def home(self, stage: TensorStage) -> Scope:
        """Where the result of a stage that has been placed is kept."""
        return self._homes.get(stage, "global")

    def standing_still(self, stage: TensorStage, path: Sequence[Loop]) -> frozenset[Symbol]:
        """Of the loops around a stage, those of which each iteration has its own result."""
        self._homes[stage] = home = self._choose_home(stage, path)
        if home == "shared":
            apart = (x for x in path if tag_of(x) not in THREAD_TAGS)
            return frozenset(x.symbol for x in apart if not self.is_interleaved(stage, x))
        # Threads that reduce together must be working on the same elements.
        team = _thread_tags(stage, reduced=True)
        return frozenset(loop.symbol for loop in path if tag_of(loop) not in team)

    def is_interleaved(self, stage: TensorStage, loop: Loop) -> bool:
        """Whether a loop's iterations are virtual threads, which meet at each barrier inside it.

        Otherwise they take turns. They must, if the scratch memory of a reduction or an intrinsic
        would be in use by several at once.
        """
        is_virtual = tag_of(loop) not in ("", *BLOCK_TAGS, *THREAD_TAGS)
        is_fit = is_virtual and not loop.axis.is_reduction and isinstance(loop.extent, int)
        others = self._kernel[stage]
        return is_fit and not any(x.intrinsic or _thread_tags(x, reduced=True) for x in others)

    def _choose_home(self, stage: TensorStage, path: Sequence[Loop]) -> Scope:
        kernel = self._kernel[stage]
        if stage is kernel[0]:
            return "global"
        if stage.scope in FRAGMENT_AXES:
            return "private"
        if not any(_is_divided(each) or _thread_tags(each, reduced=True) for each in kernel):
            return "private"
        if _is_divided(stage) or stage.scope not in ("global", "local"):
            return "shared"
        in_thread = any(tag_of(loop) in THREAD_TAGS for loop in path)
        is_own = stage.scope == "local" or in_thread or _thread_tags(stage, reduced=True)
        return "private" if is_own else "shared"


def tag_of(loop: Loop) -> str:
    return loop.mark.thread if loop.mark else ""


def _thread_tags(stage: TensorStage, *, reduced: bool) -> set[str]:
    marks = (mark for axis, mark in stage.marks.items() if axis.is_reduction == reduced)
    return {mark.thread for mark in marks if mark.thread in THREAD_TAGS}


def _is_divided(stage: TensorStage) -> bool:
    """Whether different threads compute different elements."""
    return bool(_thread_tags(stage, reduced=False)) or runs_by_waves(stage)
