"""How a kernel reads A and B, and what it makes of a sum.

A complex product is a real one with twice the rows and twice the depth. B and D are their parts
as they lie in memory, and each element x + yi of alpha * A stands for the block [[x, -y], [y, x]].
That takes the usual four multiplications for each term.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from treadle.gemm import float8
from treadle.gemm.given import Given
from treadle.gemm.problem import ProblemType
from treadle.gemm.solution import along_depth
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.ir.nodes import Expr
from treadle.kernels.product import Operand

_Decode: TypeAlias = Callable[[Expr, Index, Index], Expr]


def operand(
    b: Builder, kind: ProblemType, given: Given, matrix: str, batch: Index, first: Index
) -> Operand:
    """A or B, from part `first` of its depth on."""
    element, is_a = kind.element(matrix), matrix == "a"
    pointer, parts = given.matrix(matrix, batch, ex.less(0, given["k"])), element.parts
    leading, has_blocks = given[f"ld{matrix}"] * parts, is_a and kind.is_complex

    def read(_: Index, line: Index, at: Index, guard: Expr | None) -> Expr:
        k = first + at
        if kind.trans_a if is_a else not kind.trans_b:
            position = (line // 2 if has_blocks else line) * leading + k
        else:
            position = k // parts * leading + (line if has_blocks else line * parts + k % parts)
        return ex.load(pointer, position, 1, guard)

    def widen(codes: Expr, *_: Index) -> Expr:
        return float8.decode(b, element, codes)

    decode: _Decode | None = widen if element.is_float8 else None
    return Operand(
        read,
        along_depth(kind)[is_a],
        decode=_blocks(b, kind, given.scalar("alpha")) if has_blocks else decode,
    )


def _blocks(b: Builder, kind: ProblemType, alpha: list[Expr]) -> _Decode:
    """Makes each element of A into a column of its block, or along K into a row."""
    real, imaginary = alpha
    conjugates_a, conjugates_b = (each == "C" for each in kind.transposes)

    def factor(row: int, column: int, part: int) -> Expr:
        """Of a part of A's element, in a place of the block. Powers of i carry all the signs."""
        turns = part * (-1 if conjugates_a else 1) + column * (-1 if conjugates_b else 1) - row
        value = imaginary if turns % 2 else real
        return ex.apply("neg", value) if turns % 4 in (1, 2) else value

    def decode(vector: Expr, line: Index, k: Index) -> Expr:
        lanes = range(vector.type.lanes)
        is_second = ex.apply("ne", (line if kind.trans_a else k) % 2, 0)

        def term(part: int) -> tuple[Expr, Expr]:
            places = [[(n, m) if kind.trans_a else (m, n) for n in (1, 0)] for m in (0, 1)]
            pair = [ex.select(is_second, *[factor(*at, part) for at in each]) for each in places]
            return (
                ex.shuffle(vector, vector, tuple(n - n % 2 + part for n in lanes)),
                ex.shuffle(pair[0], pair[1], tuple(n % 2 for n in lanes)),
            )

        return ex.fma(*term(0), ex.mul(*term(1)))

    return decode


class Epilogue:
    """Scales a sum, adds C unless beta is 0, and stores it in D.

    C may be D, so both parts of a complex number must be in one vector.
    """

    def __init__(self, b: Builder, kind: ProblemType, given: Given, batch: Index) -> None:
        self._b, self._kind, self._given, self._batch = b, kind, given, batch
        self._alpha, self._beta = given.scalar("alpha")[0], given.scalar("beta")
        first, *others = (ex.apply("ne", each, 0) for each in self._beta)
        self._reads_c = b.let(ex.apply("or", first, others[0]) if others else first)
        self._c, self._d = given.matrix("c", batch, self._reads_c), given.matrix("d", batch)

    def __call__(self, _: Index, j: Index, i: Index, total: Expr) -> None:
        """`i` counts parts."""
        element, given = self._kind.element("d"), self._given
        column = j * given["ldc"] * element.parts
        if element.is_complex:
            (p, q), (x, y) = self._beta, (self._old(column + i // 2 * 2 + n, total) for n in (0, 1))
            real, imaginary = ex.sub(ex.mul(p, x), ex.mul(q, y)), ex.fma(p, y, ex.mul(q, x))
            result = ex.add(total, ex.select(ex.apply("eq", i % 2, 0), real, imaginary))
        else:
            scaled = ex.mul(self._beta[0], self._old(column + i, total))
            result = ex.add(ex.mul(self._alpha, total), scaled)
        if element.is_float8:
            result = float8.encode(self._b, element, result, self._noise(j, i))
        position = j * given["ldd"] * element.parts + i
        self._b.store(self._d, position, ex.convert(result, element.part))

    def _old(self, position: Index, total: Expr) -> Expr:
        element, old = self._kind.element("c"), ex.load(self._c, position, mask=self._reads_c)
        old = float8.decode(self._b, element, old) if element.is_float8 else old
        return self._b.let(ex.convert(old, total.type.dtype))

    def _noise(self, j: Index, i: Index) -> Expr | None:
        if self._kind.mode != "StochasticRounding":
            return None
        given = self._given
        position = ix.ravel((self._batch, j, i), (given["batch"], given["n"], given["m"]))
        return float8.noise(self._b, given.seed, ex.convert(ex.as_expr(position), DType.u32))
