"""A solution: a tiling of the product template, with its predicates and its name.

D's columns are contiguous, and the template's rows are. So the template computes D's transpose:
its left operand is B, and each of Tensile's pairs (M, N) is reversed on the way in. It counts
parts of elements, so for complex numbers its M and K are doubled, and for packed bytes its K is
four times as long.
"""

from __future__ import annotations

from dataclasses import replace

from treadle.frozen import frozen
from treadle.gemm.assertions import allowed_values
from treadle.gemm.geometry import Pair
from treadle.gemm.problem import SIZE_NAMES, Predicate, ProblemType
from treadle.ir.dtypes import DType
from treadle.kernels.gpu.gemm import Tiling, choose_tiling
from treadle.kernels.gpu.gemm.tiling import VECTOR_BYTES
from treadle.targets import Target
from treadle.targets.matrix import accumulator_of


@frozen
class Solution:
    """All that a generated kernel depends on, apart from the chip."""

    kind: ProblemType
    tiling: Tiling
    global_split: int = 1
    predicates: tuple[Predicate, ...] = ()

    @property
    def tile(self) -> tuple[int, int, int]:
        """M, N and K, in whole elements."""
        (n, m), kind = self.tiling.tile, self.kind
        return m // kind.scalar.parts, n, self.tiling.depth // kind.element("a").parts

    @property
    def name(self) -> str:
        """No two solutions share one."""
        t = self.tiling
        words = [self.kind.name, "MT{}x{}x{}".format(*self.tile)]
        words += ["MI{}x{}x{}x1".format(*t.unit)] if t.matrix else []
        words += ["MIF32"] if t.matrix and t.matrix.is_widened else []
        stagger = (t.stagger, t.stagger_bytes) if t.stagger > 1 else (0, 0)
        words += [f"GRVW{_pair(t.read_widths)}", "SU{}_SUS{}".format(*stagger), f"WGM{t.mapping}"]
        words += [f"GSU{self.global_split}"] * (self.global_split > 1)
        words += ["1LDSB1"] * (t.prefetch > 0 and not t.double_buffer)
        words += [f"LPE{_pair(t.pad_every)}"] * (t.pad_every != (1, 1))
        words += [f"LPA{t.padding[1]}_LPB{t.padding[0]}_PGR{t.prefetch}_SVW{t.store_width}"]
        repeats, grid = ("MIWT", "MIWG") if t.matrix else ("TT", "WG")
        words += [f"{repeats}{t.repeats[1]}_{t.repeats[0]}", f"VW{t.vector_width}"]
        words += [f"{grid}{t.grid[1]}_{t.grid[0]}_{t.local_split}"]
        words += map(_abbreviate, self.predicates)
        return "_".join(words).replace("-", "n")

    @property
    def conditions(self) -> tuple[Predicate, ...]:
        """Its predicates, and a limit on K if it lacks the registers to sum in blocks."""
        most = self.tiling.plain_depth // self.kind.element("a").parts * self.global_split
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
    return Solution(kind, tiling_for(kind, target, 64, 64, 1 << 16))


def tiling_for(kind: ProblemType, target: Target, m: int, n: int, k: int) -> Tiling:
    """What a model would have for these sizes, which count parts."""
    widths = *widest_reads(kind), min(VECTOR_BYTES // kind.dtype.size, 4)
    tiling = choose_tiling(target, kind.dtype, (1, n, m, k), along_depth(kind), widths)
    store_width = 2 if kind.is_complex else tiling.store_width
    return replace(tiling, mapping=8, store_width=store_width, splits_edges=True)


def along_depth(kind: ProblemType) -> tuple[bool, bool]:
    """Of B and A. Where an element's parts lie along K, that is the way to read it."""
    b, a = kind.element("b"), kind.element("a")
    return not kind.trans_b or b.parts > 1, kind.trans_a or a.is_packed


def widest_reads(kind: ProblemType) -> Pair:
    """Of B and A, in parts. One that is read across its columns has just an element together."""
    stored, most = (not kind.trans_b, kind.trans_a), VECTOR_BYTES // kind.dtype.size
    b, a = (
        most if is_read == is_stored else kind.element("a").parts
        for is_read, is_stored in zip(along_depth(kind), stored, strict=True)
    )
    return b, a
