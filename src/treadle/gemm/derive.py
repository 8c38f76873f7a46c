"""Turns Tensile's parameters into a solution.

The template lays out shared memory in its own way, and lacks some matrix instructions. So where
Tensile could build what the template cannot, the nearest tiling that fits takes its place. That
has the same macro tile and the same number of threads.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from treadle.gemm.arguments import can_split
from treadle.gemm.assertions import predicates_of
from treadle.gemm.geometry import (
    Geometry,
    Pair,
    Parameters,
    RejectedError,
    geometry,
    stagger_steps,
)
from treadle.gemm.problem import ProblemType
from treadle.gemm.solution import Solution, along_depth, widest_reads
from treadle.ir.dtypes import DType
from treadle.kernels.gpu.gemm import Tiling, why_invalid
from treadle.kernels.gpu.gemm.tiling import VECTOR_BYTES, widest
from treadle.targets import Target
from treadle.targets.dots import byte_dot_of
from treadle.targets.matrix import INSTRUCTIONS, MatrixInstruction

#: Tensile's MFMA forms, by what memory holds. A u8 is an 8-bit float.
_MFMA = {
    DType.f32: "32x32x1x2 32x32x2x1 16x16x1x4 16x16x4x1 4x4x1x16 32x32x4x1 16x16x8x1",
    DType.f64: "16x16x4x1 4x4x4x4",
    DType.f16: "32x32x4x2 32x32x8x1 16x16x4x4 16x16x16x1 4x4x4x16",
    DType.bf16: "32x32x2x2 32x32x4x1 16x16x2x4 16x16x8x1 4x4x2x16 "
    "32x32x4x2 32x32x8x1 16x16x4x4 16x16x16x1 4x4x4x16",
    DType.i8: "32x32x4x2 32x32x8x1 16x16x4x4 16x16x16x1 4x4x4x16 32x32x16x1 16x16x32x1",
    DType.u8: "32x32x16x1 16x16x32x1",
}


def derive(given: Parameters, kind: ProblemType, target: Target) -> Solution:
    """What is left out, or given as -1, takes Tensile's default where that suits the template."""
    shape, predicates, reasons = geometry(given), predicates_of(given), []
    _check_widths(given, kind)
    if kind.convention != "treadle":
        # rocBLAS remembers its choice without these, and then fails a product that differs in one.
        predicates = tuple(p for p in predicates if p.quantity not in ("alpha", "beta", "c_is_d"))
    parts = given.get("GlobalSplitU", 1) if can_split(kind) else 1
    for tiling in _tilings(given, shape, kind, target):
        if not (reason := why_invalid(tiling, kind.dtype, along_depth(kind), target)):
            return Solution(kind, tiling, parts, predicates)
        reasons.append(reason)
        if len(reasons) == 2 and not _fits_in_tensile(given, shape, kind, target):
            break
    raise RejectedError(reasons[1].replace("the left", "B's").replace("the right", "A's"))


def departures(given: Parameters, solution: Solution) -> list[str]:
    """The parameters that `derive` could not follow."""
    shape, tiling = geometry(given), solution.tiling
    pads = [_chosen(given, -1, f"LdsPad{each}", "LdsPad", least=0) for each in "BA"]
    parts = solution.kind.element("a").parts
    differs = {
        "MatrixInstruction": shape.instruction != ((*tiling.unit, 1) if tiling.matrix else ()),
        "WorkGroup": (shape.grid[::-1], shape.local_split) != (tiling.grid, tiling.local_split),
        "DepthU": shape.depth != solution.tile[2],
        "LdsPad": any(each * parts > own for each, own in zip(pads, tiling.padding, strict=True)),
        "GlobalSplitU": given.get("GlobalSplitU", 1) != solution.global_split,
    }
    return [name for name, is_other in differs.items() if is_other]


def _chosen(given: Parameters, default: int, *names: str, least: int = 1) -> int:
    return next((given[name] for name in names if given.get(name, -1) >= least), default)


def _check_widths(given: Parameters, kind: ProblemType) -> None:
    widths = [
        _chosen(given, 1, f"GlobalLoadVectorWidth{each}", "GlobalReadVectorWidth") for each in "AB"
    ]
    if max(widths) * (element := kind.element("a")).size > VECTOR_BYTES:
        what = element.name if element.holder or element.is_packed else element.part
        raise RejectedError(f"a vector of {max(widths)} {what} is over {VECTOR_BYTES} bytes")


def _fits_in_tensile(given: Parameters, shape: Geometry, kind: ProblemType, target: Target) -> bool:
    """Whether one copy of the tiles does. An operand may go straight to registers there."""
    assert target.gpu
    sides = zip(shape.tile, ("DirectToVgprA", "DirectToVgprB"), strict=True)
    lines = [count for count, name in sides if not given.get(name)]
    return sum(lines) * shape.depth * kind.element("a").size <= target.gpu.shared_bytes


def _tilings(
    given: Parameters, shape: Geometry, kind: ProblemType, target: Target
) -> Iterator[Tiling]:
    """What was asked for, then that with one shared tile, and then ever less like it."""
    parts = kind.element("a").parts
    for bare in _arrangements(shape, kind, target):
        step = math.lcm(bare.unit[2] * bare.local_split, parts)
        depth = shape.depth * parts
        if shape.instruction and shape.instruction[2] != bare.unit[2]:
            depth += -depth % step
        while True:
            tiling = _completed(given, replace(bare, depth=depth), shape, kind, target)
            yield tiling
            yield (tiling := replace(tiling, double_buffer=False, prefetch=min(tiling.prefetch, 1)))
            if depth % step:
                return
            if depth % (2 * step):
                yield replace(tiling, padding=(0, 0), pad_every=(1, 1))
                break
            depth //= 2


def _arrangements(shape: Geometry, kind: ProblemType, target: Target) -> Iterator[Tiling]:
    """The ways in which the same threads can cover the tile, the likest first."""
    tile = shape.tile[1], shape.tile[0] * kind.scalar.parts
    rows = _instructions(shape, kind, target)
    for row in (*rows, None):
        unit = row.shape if row else (1, 1, 1)
        lanes = rows[0].wave_size if rows and not row else 1
        for split in dict.fromkeys((shape.local_split, 1)):
            count = shape.grid[0] * shape.grid[1] * lanes * shape.local_split // split
            grids = [(n, count // n) for n in range(1, count + 1) if count % n == 0]
            # Each thread loads least if its part is square.
            grids.sort(key=lambda g: (g != shape.grid[::-1], tile[0] // g[0] + tile[1] // g[1]))
            for grid in grids:
                (high, over), (wide, rest) = (divmod(tile[n], unit[n] * grid[n]) for n in (0, 1))
                if not over and not rest:
                    yield Tiling(row.name if row else None, (high, wide), grid, unit[2], split)


def _instructions(shape: Geometry, kind: ProblemType, target: Target) -> list[MatrixInstruction]:
    """Those that could serve for the one that is asked for, the likest first."""
    assert target.gpu
    if not (numbers := shape.instruction):
        return []
    rows = [INSTRUCTIONS[name] for name in target.gpu.matrix_instructions]
    rows = [row for row in rows if row.dtype is kind.dtype]
    widened = [row for row in rows if row.is_widened]
    keeps_subnormals = kind.mode == "Fp16AltImpl" and widened
    rows = widened if keeps_subnormals else [row for row in rows if not row.is_widened]
    forms = [(*row.shape, 1) for row in rows]
    is_mfma = "x".join(map(str, numbers)) in _MFMA[kind.element("a").part].split()
    if numbers not in forms and not (is_mfma and rows and rows[0].name.startswith("mfma")):
        others = " and ".join(str(list(each)) for each in forms) or "none"
        raise RejectedError(
            f"MatrixInstruction {list(numbers)} is not available for {kind.dtype} on "
            f"{target.cpu}, where Treadle has {others}"
        )
    return sorted(rows, key=lambda row: ((*row.shape, 1) != numbers, row.shape[0] != numbers[0]))


def _completed(
    given: Parameters, bare: Tiling, shape: Geometry, kind: ProblemType, target: Target
) -> Tiling:
    """With the vectors, the padding and the order that the parameters ask for."""
    element, layout = kind.element("a"), along_depth(kind)
    parts, per_vector = element.parts, VECTOR_BYTES // kind.dtype.size
    natural = per_vector if bare.matrix else widest(math.gcd(*bare.repeats), per_vector)
    vector = min(_chosen(given, 0, "VectorWidth") * parts or natural, per_vector)
    sides = []
    for side, matrix in enumerate("BA"):
        run = bare.depth if layout[side] else bare.tile[side]
        read = _chosen(given, 0, f"GlobalLoadVectorWidth{matrix}", "GlobalReadVectorWidth") * parts
        read = widest(run, min(read or max(vector, parts), widest_reads(kind)[side]))
        pad = _chosen(given, -1, f"LdsPad{matrix}", "LdsPad", least=0) * parts
        pad = vector * layout[side] if pad < 0 else pad
        block = _chosen(given, 0, f"LdsBlockSizePerPad{matrix}", "LdsBlockSizePerPad", least=0)
        every = 1 << max(block // (run * kind.dtype.size), 1).bit_length() - 1
        if layout[side]:
            every = widest(bare.unit[side] * bare.grid[side], every)
        sides.append((read, pad, every if pad else 1))
    reads, pads, pad_every = (_pair(*each) for each in zip(*sides, strict=True))
    stagger, step_bytes = max(given.get("StaggerU", 32), 1), shape.depth * element.size
    stores = widest(bare.tile[1], _chosen(given, min(per_vector, 4), "StoreVectorWidth"))
    prefetch = given.get("PrefetchGlobalRead", 1)
    has_two = prefetch > 0 and given.get("1LDSBuffer") != 1
    return replace(
        bare,
        read_widths=reads,
        vector_width=vector,
        store_width=2 if kind.is_complex else stores,
        padding=pads,
        pad_every=pad_every,
        prefetch=prefetch if has_two else min(prefetch, 1),
        double_buffer=has_two,
        mapping=given.get("WorkGroupMapping", 8) or 1,
        stagger=stagger,
        stagger_bytes=stagger_steps(given, step_bytes) * step_bytes if stagger > 1 else 1,
        splits_edges=True,
        dot=byte_dot_of(target) if kind.dtype is DType.i8 else None,
    )


def _pair(left: int, right: int) -> Pair:
    return left, right
