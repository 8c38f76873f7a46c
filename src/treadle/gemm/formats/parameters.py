"""Tensile's solution parameters: the values of those that are used, and the names of the rest."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, TypeAlias

from treadle.gemm.formats.document import Node
from treadle.gemm.problem import MAX_SIZE

#: Checks the value of a named parameter, and gives it as `solution.Parameters` has it.
Reader: TypeAlias = Callable[[Node, str], Any]


def _number(low: int, high: int) -> Reader:
    return lambda node, name: node.integer(name, low, high)


def _numbers(*lengths: int) -> Reader:
    def read(node: Node, name: str) -> tuple[int, ...]:
        if not isinstance(node.value, list) or len(node.value) not in lengths:
            counts = " or ".join(str(each) for each in lengths if each)
            raise node.mistyped(name, f"a list of {counts} numbers")
        return tuple(each.integer(f"each number of {name}", 1, 4096) for each in node.value)

    return read


def _by_index(count: int) -> Reader:
    def read(node: Node, name: str) -> tuple[tuple[int, int], ...]:
        pairs = []
        for index, value in node.fields(name).items():
            # JSON has no other way to write a number as a key.
            if str(index) not in map(str, range(count)):
                raise value.error(f"an index of {name} is from 0 to {count - 1}, not {index!r}.")
            pairs.append((int(index), value.integer(f"each value of {name}", -1, MAX_SIZE)))
        return tuple(sorted(pair for pair in pairs if pair[1] != -1))

    return read


def kernel_name(node: Node, name: str) -> str:
    if not re.fullmatch(r"([A-Za-z_]\w{0,199})?", node.text(name), re.ASCII):
        raise node.mistyped(name, "a name of up to 200 letters, digits and underscores")
    return node.text(name)


_WIDTH, _PAD = _number(-1, 16), _number(-1, 128)
USED: dict[str, Reader] = {
    "1LDSBuffer": _number(-1, 1),
    "AssertAlphaValue": _number(-1, 1),
    "AssertBetaValue": _number(-1, 1),
    "AssertCEqualsD": _number(0, 1),
    **{f"Assert{of}ElementMultiple": _number(1, 1024) for of in ("Free0", "Free1", "Summation")},
    **{
        f"AssertSize{how}": _by_index(4) for how in ("Equal", "GreaterThan", "LessThan", "Multiple")
    },
    **{f"AssertStride{matrix}Equal": _by_index(3) for matrix in "ABCD"},
    "CustomKernelName": kernel_name,
    "DepthU": _number(-16, 4096),
    "DirectToVgprA": _number(0, 1),
    "DirectToVgprB": _number(0, 1),
    "GlobalLoadVectorWidthA": _WIDTH,
    "GlobalLoadVectorWidthB": _WIDTH,
    "GlobalReadVectorWidth": _WIDTH,
    "GlobalSplitU": _number(1, 4096),
    **{f"LdsBlockSizePerPad{matrix}": _number(-1, 1 << 16) for matrix in ("", "A", "B")},
    "LdsPad": _PAD,
    "LdsPadA": _PAD,
    "LdsPadB": _PAD,
    "LocalSplitU": _number(1, 1024),
    "MacroTile": _numbers(2),
    "MacroTile0": _number(1, 4096),
    "MacroTile1": _number(1, 4096),
    "MatrixInstruction": _numbers(0, 4, 9),
    "PrefetchGlobalRead": _number(0, 2),
    "StaggerU": _number(0, 64),
    "StaggerUStride": _number(0, 2048),
    "StoreVectorWidth": _WIDTH,
    "ThreadTile": _numbers(2),
    "VectorWidth": _WIDTH,
    "WavefrontSize": _number(32, 64),
    "WorkGroup": _numbers(3),
    "WorkGroupMapping": _number(-1024, 1024),
}
#: Those of which one value is a list.
LISTS = "MacroTile", "MatrixInstruction", "ThreadTile", "WorkGroup", "ISA"

#: Most steer how Tensile schedules its own assembly, which here is LLVM's job.
_UNUSED = """
    AggressivePerfMode AssertAIGreaterThanEqual AssertAILessThanEqual AssertMinApproxSize
    AtomicAddC BufferLoad BufferStore CheckDimOverflow CheckTensorDimAsserts ClusterLocalRead
    DebugStreamK DelayRemainingArguments DepthULdsDivisor DirectToLds DirectToLdsA DirectToLdsB
    DisableAtomicFail DisableKernelPieces DisableVgprOverlapping
    EdgeType ExpandPointerSwap ExtraLatencyForLR ExtraMiLatencyLeft ForceStoreSC1 Fp16AltImpl
    Fp16AltImplRound FractionalLoad GlobalRead2A GlobalRead2B GlobalReadCoalesceGroupA
    GlobalReadCoalesceGroupB GlobalReadCoalesceVectorA GlobalReadCoalesceVectorB
    GlobalReadPerMfma GlobalSplitUAlgorithm GlobalSplitUAtomicAdd
    GlobalSplitUSummationAssignmentRoundRobin GlobalSplitUWorkGroupMappingRoundRobin
    GroupLoadStore ISA InnerUnroll InterleaveAlpha KernelLanguage LdcEqualsLdd
    LdsInitCVgprs LocalDotLayout
    LocalRead2A LocalRead2B LocalReadVectorWidth LocalWrite2A LocalWrite2B LocalWritePerMfma
    LoopDoWhile LoopTail MACInstruction MIArchVgpr MacroTileShapeMax MacroTileShapeMin
    MagicDivAlg MaxOccupancy MaxVgprNumber MemoryModifierFormat MinKForGSU MinVgprNumber
    NoReject NonTemporalA NonTemporalB NonTemporalC NonTemporalD NumElementsPerBatchStore
    NumLoadsCoalescedA NumLoadsCoalescedB OptNoLoadLoop OptPreLoopVmcnt PackBatchDims
    PackFreeDims PackGranularity PackSummationDims PerformanceSyncLocation PerformanceWaitCount
    PerformanceWaitLocation PersistentKernel PersistentKernelAlongBatch PrefetchAcrossPersistent
    PrefetchAcrossPersistentMode PrefetchLocalRead PreloadKernelArguments ReplacementKernel
    ScheduleGlobalRead ScheduleIterAlg ScheduleLocalWrite SourceSwap SplitGlobalRead
    StaggerUMapping StoreCInUnroll StoreCInUnrollExact StoreCInUnrollInterval
    StoreCInUnrollPostLoop StorePriorityOpt StoreRemapVectorWidth StoreSyncOpt StreamK
    StreamKAtomic StreamKXCCMapping SuppressNoLoadLoop ThreadSeparateGlobalReadA
    ThreadSeparateGlobalReadB TransposeLDS UnrollIncIsDepthU UnrollMajorLDSA UnrollMajorLDSB
    UnrollMemFence Use64bShadowLimit UseInstOffsetForGRO UseSgprForGRO VectorAtomicWidth
    VectorStore VectorWidthB VgprForLocalReadPacking WaveSeparateGlobalReadA
    WaveSeparateGlobalReadB WorkGroupMappingType
"""
NAMES = frozenset([*USED, *_UNUSED.split()])


def check_name(name: object, node: Node) -> None:
    if name not in NAMES:
        raise node.unknown("parameter", name, NAMES)


def read_used(nodes: dict[str, Node], is_batched: bool = True) -> dict[str, Any]:
    values = {name: USED[name](node, name) for name, node in nodes.items() if name in USED}
    if not is_batched:
        # Without a batch, K is index 2.
        for name in filter(lambda name: name.startswith("AssertSize"), values):
            values[name] = tuple((index + (index == 2), value) for index, value in values[name])
    return values
