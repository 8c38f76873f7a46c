"""What is multiplied: D = alpha * op(A) * op(B) + beta * C, on column-major matrices."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from treadle.ir.dtypes import DType

#: M, N, batch and K, in Tensile's order.
Size: TypeAlias = tuple[int, int, int, int]
SIZE_NAMES = "m", "n", "batch", "k"
#: Of a size or a leading dimension.
MAX_SIZE = (1 << 31) - 1

#: By Tensile's name, the dtype of A and B, and that of C and D.
TYPES = {
    "S": (DType.f32, DType.f32),
    "D": (DType.f64, DType.f64),
    "HHS": (DType.f16, DType.f16),
    "HSS": (DType.f16, DType.f32),
    "BBS": (DType.bf16, DType.bf16),
    "BSS": (DType.bf16, DType.f32),
    "I8II": (DType.i8, DType.i32),
}
SHORT_TYPES = {"H": "HHS", "B": "BBS", "I8": "I8II"}
TRANSPOSES = "NN", "NT", "TN", "TT"


@dataclass(frozen=True, order=True)
class ProblemType:
    #: A key of `TYPES`.
    types: str
    #: One of `TRANSPOSES`.
    transposes: str

    @property
    def dtype(self) -> DType:
        return TYPES[self.types][0]

    @property
    def result_dtype(self) -> DType:
        return TYPES[self.types][1]

    @property
    def trans_a(self) -> bool:
        return self.transposes[0] == "T"

    @property
    def trans_b(self) -> bool:
        return self.transposes[1] == "T"

    @property
    def name(self) -> str:
        a, b = "Alik" if self.trans_a else "Ailk", "Bjlk" if self.trans_b else "Bljk"
        return f"Cijk_{a}_{b}_{self.types}{'B' if len(self.types) == 1 else '_BH'}"

    def stored_shapes(self, size: Size) -> dict[str, tuple[int, int]]:
        """The rows and columns of each matrix as it lies in memory."""
        m, n, _, k = size
        a, b = (k, m) if self.trans_a else (m, k), (n, k) if self.trans_b else (k, n)
        return {"d": (m, n), "c": (m, n), "a": a, "b": b}


@dataclass(frozen=True)
class Problem:
    """One call, but for its pointers. A `stride` leads to the next matrix of a batch."""

    m: int
    n: int
    batch: int
    k: int
    ldd: int
    stride_d: int
    ldc: int
    stride_c: int
    lda: int
    stride_a: int
    ldb: int
    stride_b: int
    alpha: float = 1
    beta: float = 0
    c_is_d: bool = False

    @staticmethod
    def dense(kind: ProblemType, size: Size, alpha: float = 1, beta: float = 0) -> Problem:
        """With no gaps in any matrix, and C as its own result."""
        steps: dict[str, int] = {}
        for matrix, (rows, columns) in kind.stored_shapes(size).items():
            steps |= {f"ld{matrix}": max(rows, 1), f"stride_{matrix}": rows * columns}
        return Problem(*size, **steps, alpha=alpha, beta=beta, c_is_d=True)

    @property
    def size(self) -> Size:
        return self.m, self.n, self.batch, self.k

    def steps(self, matrix: str) -> tuple[int, int]:
        """The leading dimension and the stride of "a", "b", "c" or "d"."""
        return getattr(self, f"ld{matrix}"), getattr(self, f"stride_{matrix}")

    def extent(self, kind: ProblemType, matrix: str) -> int:
        """From a matrix's first element to the last of its batch."""
        rows, columns = kind.stored_shapes(self.size)[matrix]
        leading, stride = self.steps(matrix)
        if not rows * columns * self.batch:
            return 0
        return (self.batch - 1) * stride + (columns - 1) * leading + rows

    def simplified(self) -> Problem:
        """As in BLAS, A and B are not read if alpha is 0, and alpha is not used if K is."""
        return self if self.alpha and self.k else replace(self, alpha=0, k=0)


_RELATIONS: dict[str, Callable[[float, int], bool]] = {
    "==": operator.eq,
    ">": operator.gt,
    "<": operator.lt,
    "%": lambda quantity, value: quantity % value == 0,
}


class Predicate(NamedTuple):
    """What a kernel assumes of a field of `Problem`. The relation "%" is "a multiple of"."""

    quantity: str
    relation: str
    value: int

    def holds(self, problem: Problem) -> bool:
        return _RELATIONS[self.relation](getattr(problem, self.quantity), self.value)

    def __str__(self) -> str:
        """Python and C read this alike."""
        return f"{self.quantity} {self.relation} {self.value}" + " == 0" * (self.relation == "%")


def first_failed(predicates: Iterable[Predicate], problem: Problem) -> Predicate | None:
    return next((each for each in predicates if not each.holds(problem)), None)
