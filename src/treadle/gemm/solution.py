"""Turns Tensile's parameters into a tiling of the product template, and names the result.

D's columns are contiguous, and the template's rows are. So the template computes D's transpose:
its left operand is B, and each of Tensile's pairs (M, N) is reversed on the way in.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from treadle.gemm.problem import MAX_SIZE, SIZE_NAMES, Predicate, ProblemType
from treadle.ir.dtypes import DType
from treadle.kernels.gpu.gemm import Tiling, choose_tiling, shared_bytes, why_invalid
from treadle.kernels.gpu.gemm.tiling import VECTOR_BYTES, widest
from treadle.targets import Target
from treadle.targets.matrix import INSTRUCTIONS, accumulator_of

#: Values by Tensile's names. Lists are tuples, and a map is a tuple of its pairs.
Parameters: TypeAlias = Mapping[str, Any]
Pair: TypeAlias = tuple[int, int]

_MULTIPLES = {
    "AssertFree0ElementMultiple": "m",
    "AssertFree1ElementMultiple": "n",
    "AssertSummationElementMultiple": "k",
}
_SIZE_RELATIONS = {
    "AssertSizeEqual": "==",
    "AssertSizeGreaterThan": ">",
    "AssertSizeLessThan": "<",
    "AssertSizeMultiple": "%",
}
#: Tensile's MFMA forms that `targets.matrix` lacks. One that it has may cover the same tile.
_OTHER_MFMA = {
    DType.f32: "32x32x1x2 16x16x1x4 4x4x1x16",
    DType.f64: "4x4x4x4",
    DType.f16: "32x32x4x2 16x16x4x4 4x4x4x16",
    DType.bf16: "32x32x2x2 32x32x4x1 16x16x2x4 16x16x8x1 4x4x2x16 "
    "32x32x4x2 32x32x8x1 16x16x4x4 4x4x4x16",
    DType.i8: "32x32x4x2 32x32x8x1 16x16x4x4 4x4x4x16 32x32x16x1",
}


class RejectedError(Exception):
    """These parameters make no kernel, for the reason given."""


@dataclass(frozen=True)
class Geometry:
    """How a workgroup covers its tile, in pairs of (M, N)."""

    #: M, N, K and the blocks, or nothing.
    instruction: tuple[int, ...]
    tile: Pair
    repeats: Pair
    grid: Pair
    local_split: int
    depth: int


@dataclass(frozen=True)
class Solution:
    """All that a generated kernel depends on, apart from the chip."""

    kind: ProblemType
    tiling: Tiling
    global_split: int = 1
    predicates: tuple[Predicate, ...] = ()

    @property
    def name(self) -> str:
        """No two solutions share one."""
        t = self.tiling
        words = [self.kind.name, f"MT{t.tile[1]}x{t.tile[0]}x{t.depth}"]
        words += ["MI{}x{}x{}x1".format(*t.unit)] if t.matrix else []
        words += ["MIF32"] if t.matrix and t.matrix.is_widened else []
        stagger = (t.stagger, t.stagger_bytes) if t.stagger > 1 else (0, 0)
        words += [f"GRVW{_pair(t.read_widths)}", "SU{}_SUS{}".format(*stagger), f"WGM{t.mapping}"]
        words += [f"GSU{self.global_split}"] * (self.global_split > 1)
        words += ["1LDSB1"] * (t.prefetch > 0 and not t.double_buffer)
        words += [f"LPA{t.padding[1]}_LPB{t.padding[0]}_PGR{t.prefetch}_SVW{t.store_width}"]
        repeats, grid = ("MIWT", "MIWG") if t.matrix else ("TT", "WG")
        words += [f"{repeats}{t.repeats[1]}_{t.repeats[0]}", f"VW{t.vector_width}"]
        words += [f"{grid}{t.grid[1]}_{t.grid[0]}_{t.local_split}"]
        words += map(_abbreviate, self.predicates)
        return "_".join(words).replace("-", "n")

    @property
    def conditions(self) -> tuple[Predicate, ...]:
        """Its predicates, and a limit on K if it lacks the registers to sum in blocks."""
        most = self.tiling.plain_depth * self.global_split
        least, greatest, _ = allowed_values("k", self.predicates)
        is_crowded = self.tiling.is_crowded and accumulator_of(self.kind.dtype) is DType.f32
        is_limited = is_crowded and least <= most < greatest
        return (*self.predicates, Predicate("k", "<", most + 1)) if is_limited else self.predicates


def _pair(widths: Pair) -> str:
    return str(widths[0]) if widths[0] == widths[1] else f"{widths[1]}_{widths[0]}"


def _abbreviate(predicate: Predicate) -> str:
    quantity, relation, value = predicate
    if quantity in SIZE_NAMES:
        kind = {"==": "E", ">": "GT", "<": "LT", "%": "M"}[relation]
        return f"AS{kind}{SIZE_NAMES.index(quantity)}_{value}"
    if quantity.startswith(("ld", "stride")):
        return f"AS{quantity[-1].upper()}E{1 + quantity.startswith('stride')}_{value}"
    return {"alpha": "AAV", "beta": "ABV", "c_is_d": "ACED"}[quantity] + str(value)


def fallback(kind: ProblemType, target: Target) -> Solution:
    """For any size: a model's tiling for a small product, which has room to sum in blocks."""
    width = VECTOR_BYTES // kind.dtype.size
    widths = width, width, min(width, 4)
    tiling = choose_tiling(target, kind.dtype, (1, 64, 64, 1 << 16), along_depth(kind), widths)
    return Solution(kind, replace(tiling, mapping=8, splits_edges=True))


def along_depth(kind: ProblemType) -> tuple[bool, bool]:
    return not kind.trans_b, kind.trans_a


def derive(given: Parameters, kind: ProblemType, target: Target) -> Solution:
    """What is left out, or given as -1, takes Tensile's default where that suits the template."""
    assert target.gpu
    shape, size, layout = geometry(given), kind.dtype.size, along_depth(kind)
    tile, depth, per_vector = shape.tile[::-1], shape.depth, VECTOR_BYTES // size

    def chosen(default: int, *names: str, least: int = 1) -> int:
        return next((given[name] for name in names if given.get(name, -1) >= least), default)

    natural = widest(math.gcd(*shape.repeats), per_vector)
    vector = chosen(per_vector if shape.instruction else natural, "VectorWidth")
    reads, pads = [], []
    for side, matrix in enumerate("BA"):
        fitting = widest(depth if layout[side] else tile[side], vector)
        reads.append(chosen(fitting, f"GlobalLoadVectorWidth{matrix}", "GlobalReadVectorWidth"))
        pads.append(chosen(vector * layout[side], f"LdsPad{matrix}", "LdsPad", least=0))
    if (width := max(*reads, vector)) > per_vector:
        raise RejectedError(f"a vector of {width} {kind.dtype} is over {VECTOR_BYTES} bytes")
    stagger = max(given.get("StaggerU", 32), 1)
    stride = stagger_steps(given, depth * size) * depth * size
    prefetch = given.get("PrefetchGlobalRead", 1)
    instruction, repeats = _find_instruction(shape, kind, target)
    tiling = Tiling(
        instruction,
        repeats[::-1],
        shape.grid[::-1],
        depth,
        shape.local_split,
        read_widths=(reads[0], reads[1]),
        vector_width=vector,
        store_width=chosen(widest(tile[1], min(per_vector, 4)), "StoreVectorWidth"),
        padding=(pads[0], pads[1]),
        prefetch=prefetch,
        mapping=given.get("WorkGroupMapping", 8) or 1,
        stagger=stagger,
        stagger_bytes=stride if stagger > 1 else 1,
        splits_edges=True,
    )
    fits = shared_bytes(tiling, kind.dtype, layout) <= target.gpu.shared_bytes
    if not prefetch or not fits or given.get("1LDSBuffer") == 1:
        tiling = replace(tiling, double_buffer=False, prefetch=min(prefetch, 1))
    if reason := why_invalid(tiling, kind.dtype, layout, target):
        raise RejectedError(reason.replace("the left", "B's").replace("the right", "A's"))
    return Solution(kind, tiling, given.get("GlobalSplitU", 1), predicates_of(given))


def stagger_steps(given: Parameters, step_bytes: int) -> int:
    """The steps between two starting places. Tensile rounds them up to a power of two."""
    steps = -(-given.get("StaggerUStride", 256) // step_bytes)
    return 1 << max(steps - 1, 0).bit_length()


def geometry(given: Parameters) -> Geometry:
    numbers = given.get("MatrixInstruction", ())
    *group, split = given.get("WorkGroup", (16, 16, 1))
    if split not in (1, wanted := given.get("LocalSplitU", split)):
        raise RejectedError(f"LocalSplitU is {wanted}, but WorkGroup's third number is {split}")
    macro = given.get("MacroTile") or (given.get("MacroTile0", 0), given.get("MacroTile1", 0))
    unit, repeats, grid = _spread(given, numbers, (group[0], group[1]))

    def share(other: Pair) -> Pair:
        return macro[0] // (unit[0] * other[0]), macro[1] // (unit[1] * other[1])

    if all(macro) and len(numbers) != 9:
        if "ThreadTile" not in given:
            repeats = share(grid)
        elif "WorkGroup" not in given and all(repeats):
            grid = share(repeats)
    tile = unit[0] * repeats[0] * grid[0], unit[1] * repeats[1] * grid[1]
    if all(macro) and tile != macro:
        raise RejectedError(
            f"MacroTile is {macro[0]}x{macro[1]}, but the threads cover {tile[0]}x{tile[1]}"
        )
    depth = given.get("DepthU", -1)
    if depth < 1:
        depth = math.lcm(16, wanted * (numbers[2] if numbers else 1))
    return Geometry(numbers[:4], tile, repeats, grid, wanted, depth)


def _spread(given: Parameters, numbers: tuple[int, ...], group: Pair) -> tuple[Pair, Pair, Pair]:
    """What one thread or instruction makes, how often, and how many threads or waves do so."""
    high, wide = given.get("ThreadTile", (4, 4))
    if not numbers:
        return (1, 1), (high, wide), group
    m, n, _, blocks = numbers[:4]
    blocks_down = min(numbers[4] if len(numbers) == 9 else max(group[0] // m, 1), blocks)
    unit = m * blocks_down, n * (blocks // blocks_down)
    if len(numbers) == 9:
        return unit, (numbers[5], numbers[6]), (numbers[7], numbers[8])
    if "ThreadTile" in given and wide % n:
        raise RejectedError(f"ThreadTile's second number, {wide}, is not a multiple of {n}")
    waves, rest = divmod(group[0] * group[1], given.get("WavefrontSize", 64))
    down = min(max(group[0] // unit[0], 1), waves)
    if rest or waves % down:
        raise RejectedError(f"a WorkGroup of {group[0]}x{group[1]} is not a grid of whole waves")
    return unit, (high, max(wide // n, 1)), (down, waves // down)


def _find_instruction(
    shape: Geometry, kind: ProblemType, target: Target
) -> tuple[str | None, Pair]:
    """With how often each wave repeats it."""
    assert target.gpu
    if not (numbers := shape.instruction):
        return None, shape.repeats
    rows = [INSTRUCTIONS[name] for name in target.gpu.matrix_instructions]
    rows = [row for row in rows if row.dtype is kind.dtype and not row.is_widened]
    offered = {(*row.shape, 1): row.name for row in rows}
    if numbers in offered:
        return offered[numbers], shape.repeats
    high, wide = (shape.tile[side] // shape.grid[side] for side in (0, 1))
    if "x".join(map(str, numbers)) in _OTHER_MFMA[kind.dtype].split():
        for (m, n, k, _), name in sorted(
            offered.items(), key=lambda each: each[0][0] != numbers[0]
        ):
            if name.startswith("mfma") and not (
                high % m or wide % n or shape.depth // shape.local_split % k
            ):
                return name, (high // m, wide // n)
    others = " and ".join(str(list(each)) for each in offered) or "none"
    raise RejectedError(
        f"MatrixInstruction {list(numbers)} is not available for {kind.dtype} on "
        f"{target.cpu}, where Treadle has {others}"
    )


def predicates_of(given: Parameters) -> tuple[Predicate, ...]:
    found = tuple(sorted(set(_predicates(given))))
    for name in SIZE_NAMES:
        low, high, _ = allowed_values(name, found)
        if low > high:
            rules = " and ".join(str(each) for each in found if each.quantity == name)
            raise RejectedError(f"no size has {rules}")
    return found


def allowed_values(
    quantity: str, predicates: tuple[Predicate, ...], most: int = MAX_SIZE
) -> tuple[int, int, int]:
    """The least and the greatest value that a size or a stride may have, and the step between."""
    low, high, step = 0, most, 1
    for _, relation, value in (each for each in predicates if each.quantity == quantity):
        step = math.lcm(step, value) if relation == "%" else step
        low = max(low, {"==": value, ">": value + 1}.get(relation, 0))
        high = min(high, {"==": value, "<": value - 1}.get(relation, most))
    return low + -low % step, high - high % step, step


def _predicates(given: Parameters) -> Iterator[Predicate]:
    for name, quantity in _MULTIPLES.items():
        if given.get(name, 1) > 1:
            yield Predicate(quantity, "%", given[name])
    for name, relation in _SIZE_RELATIONS.items():
        for index, value in given.get(name, ()):
            if (relation, value) == ("%", 0):
                raise RejectedError("AssertSizeMultiple asks for a multiple of 0")
            if (relation, value) != ("%", 1):
                yield Predicate(SIZE_NAMES[index], relation, value)
    for matrix in "abcd":
        for index, value in given.get(f"AssertStride{matrix.upper()}Equal", ()):
            if index:
                yield Predicate(("ld" if index == 1 else "stride_") + matrix, "==", value)
            elif value != 1:
                raise RejectedError(f"a column's elements are 1 apart, and never {value}")
    scalars = {"AssertAlphaValue": "alpha", "AssertBetaValue": "beta", "AssertCEqualsD": "c_is_d"}
    for name, quantity in scalars.items():
        if given.get(name):
            yield Predicate(quantity, "==", given[name])
