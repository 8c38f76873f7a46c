"""The instructions that multiply a step of codes by a step of activations, which are signed bytes.

Each kind builds the i32 sums of a tile over one block, in straight-line code.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeAlias

from treadle.frozen import frozen
from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.nodes import Expr, Type
from treadle.targets.target import Target

#: The size of the largest activation.
LARGEST = 127

#: By row and vector.
Sums: TypeAlias = list[list[Expr]]


@frozen
class Block:
    """The operands of a tile over one block."""

    #: Their number is a multiple of four.
    steps: int
    #: Builds the words of one step for each vector. No byte is above `largest`, unless signed.
    weights: Callable[[int], list[Expr]]
    largest: int
    #: For each row, a pointer to the words of its steps.
    rows: Sequence[Expr]


class Instructions(Protocol):
    @property
    def lookup(self) -> str:
        """The intrinsic that looks bytes up in each 16 bytes of a table."""

    def takes_signed(self, largest: int) -> bool:
        """Whether weights of up to this size must come as signed bytes, which are 128 less."""

    def add(self, b: Builder, sums: Sums, block: Block) -> Sums: ...


@frozen
class _Vnni:
    lookup: str
    dot: str

    def takes_signed(self, largest: int) -> bool:
        return False

    def add(self, b: Builder, sums: Sums, block: Block) -> Sums:
        for step in range(block.steps):
            weights = block.weights(step)
            sums = [
                [b.let(_dot(self.dot, total, w, x)) for total, w in zip(own, weights, strict=True)]
                for own, x in zip(sums, _repeated(b, block, step, weights[0]), strict=True)
            ]
        return sums


@frozen
class _Pairs:
    """x86 without VNNI adds pairs of products in 16 bits, where several steps of small codes fit.

    Whole bytes would saturate, so they are signed, and give their signs to the activations.
    """

    lookup: str
    pair: str
    widen: str
    sign: str

    def takes_signed(self, largest: int) -> bool:
        return largest > 128

    def add(self, b: Builder, sums: Sums, block: Block) -> Sums:
        is_signed = self.takes_signed(block.largest)
        fitting = DType.i16.highest // (2 * LARGEST * min(block.largest, 128))
        # Unless the whole block fits, registers hold both kinds of sum, and so few of each.
        run = block.steps if fitting >= block.steps else min(int(fitting), 2)
        for first in range(0, block.steps, run):
            halves: list[list[Expr | None]] = [[None] * len(own) for own in sums]
            for step in range(first, first + run):
                weights = [as_bytes(each) for each in block.weights(step)]
                sizes = [b.let(ex.apply("abs", w)) if is_signed else w for w in weights]
                for own, x in zip(halves, _repeated(b, block, step, sums[0][0]), strict=True):
                    for n, (weight, size) in enumerate(zip(weights, sizes, strict=True)):
                        factor = self._signed_like(x, weight) if is_signed else as_bytes(x)
                        pairs = ir.Intrinsic(_halves(x), self.pair, (size, factor))
                        so_far = own[n]
                        own[n] = b.let(ex.add(so_far, pairs) if so_far else pairs)
            sums = [
                [b.let(self._add_wide(total, half)) for total, half in zip(*each, strict=True)]
                for each in zip(sums, halves, strict=True)
            ]
        return sums

    def _signed_like(self, x: Expr, weight: Expr) -> Expr:
        if self.sign:
            return ir.Intrinsic(weight.type, self.sign, (as_bytes(x), weight))
        return ex.select(ex.apply("lt", weight, 0), ex.apply("neg", as_bytes(x)), as_bytes(x))

    def _add_wide(self, total: Expr, halves: Expr | None) -> Expr:
        assert halves
        ones = ir.Const(halves.type, 1)
        return ex.add(total, ir.Intrinsic(total.type, self.widen, (halves, ones)))


@frozen
class _Arm:
    """`sdot`, and for two rows together `smmla`, which multiplies 2 by 8 bytes by 8 by 2."""

    has_matrices: bool
    lookup: str = "llvm.aarch64.neon.tbl1.v16i8"

    def takes_signed(self, largest: int) -> bool:
        return largest > 127

    def add(self, b: Builder, sums: Sums, block: Block) -> Sums:
        paired = len(sums) // 2 * 2 if self.has_matrices else 0
        sums = _exchange_halves(b, sums, paired)
        for first in range(0, block.steps, 4):
            rows = [b.let(ex.load(row, first, 4), "x") for row in block.rows]
            for step in (0, 2):
                by_vector = zip(*(block.weights(first + step + n) for n in (0, 1)), strict=True)
                for vector, (even, odd) in enumerate(by_vector):
                    for row in range(paired):
                        upper, half = row // 2 * 2, row % 2 * 2
                        x = ex.shuffle(rows[upper], rows[upper + 1], _halves_at(step))
                        columns = ex.shuffle(even, odd, (half, half + 4, half + 1, half + 5))
                        sums[row][vector] = b.let(_dot(_SMMLA, sums[row][vector], x, columns))
                    for row in range(paired, len(sums)):
                        for lane, weight in enumerate((even, odd), step):
                            x = ex.shuffle(rows[row], rows[row], (lane,) * 4)
                            sums[row][vector] = b.let(_dot(_SDOT, sums[row][vector], weight, x))
        return _exchange_halves(b, sums, paired)


def _exchange_halves(b: Builder, sums: Sums, paired: int) -> Sums:
    """Turns two rows of four columns into two squares, or back."""
    exchanged = [
        [
            b.let(ex.shuffle(upper, lower, _halves_at(row % 2 * 2)))
            for upper, lower in zip(sums[row // 2 * 2], sums[row // 2 * 2 + 1], strict=True)
        ]
        for row in range(paired)
    ]
    return exchanged + [list(own) for own in sums[paired:]]


def _halves_at(lane: int) -> tuple[int, ...]:
    return lane, lane + 1, lane + 4, lane + 5


def _repeated(b: Builder, block: Block, step: int, like: Expr) -> Iterable[Expr]:
    """Each row's word in every lane, loaded just before it is used."""
    return (b.let(ex.splat(ex.load(row, step), like.type.lanes), "x") for row in block.rows)


def _dot(name: str, total: Expr, first: Expr, second: Expr) -> Expr:
    return ir.Intrinsic(total.type, name, (total, as_bytes(first), as_bytes(second)))


def as_bytes(words: Expr) -> Expr:
    return ex.reinterpret(words, Type(DType.i8, 4 * words.type.lanes))


def _halves(words: Expr) -> Type:
    return Type(DType.i16, 2 * words.type.lanes)


_SDOT, _SMMLA = (f"llvm.aarch64.neon.{name}.v4i32.v16i8" for name in ("sdot", "smmla"))
_AVX512, _AVX2, _SSSE3 = (f"llvm.x86.{name}" for name in ("avx512", "avx2", "ssse3"))
_LOOKUP_512, _LOOKUP_256 = f"{_AVX512}.pshuf.b.512", f"{_AVX2}.pshuf.b"

#: The features and the vector width that each needs, with the best first.
_INSTRUCTIONS: tuple[tuple[set[str], int, Instructions], ...] = (
    ({"avx512vnni", "avx512bw"}, 64, _Vnni(_LOOKUP_512, f"{_AVX512}.vpdpbusd.512")),
    ({"avxvnni"}, 32, _Vnni(_LOOKUP_256, f"{_AVX512}.vpdpbusd.256")),
    ({"dotprod", "i8mm"}, 16, _Arm(has_matrices=True)),
    ({"dotprod"}, 16, _Arm(has_matrices=False)),
    (
        {"avx512bw"},
        64,
        _Pairs(_LOOKUP_512, f"{_AVX512}.pmaddubs.w.512", f"{_AVX512}.pmaddw.d.512", ""),
    ),
    (
        {"avx2"},
        32,
        _Pairs(_LOOKUP_256, f"{_AVX2}.pmadd.ub.sw", f"{_AVX2}.pmadd.wd", f"{_AVX2}.psign.b"),
    ),
    (
        {"ssse3"},
        16,
        _Pairs(
            f"{_SSSE3}.pshuf.b.128",
            f"{_SSSE3}.pmadd.ub.sw.128",
            "llvm.x86.sse2.pmadd.wd",
            f"{_SSSE3}.psign.b.128",
        ),
    ),
)


def instructions_of(target: Target) -> Instructions | None:
    """None where bytes are multiplied no faster than floats."""
    for features, vector_bytes, instructions in _INSTRUCTIONS:
        if features <= target.features and vector_bytes == target.vector_bytes:
            return instructions
    return None
