"""What is multiplied: D = alpha * op(A) * op(B) + beta * C, on column-major matrices."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from treadle.frozen import frozen
from treadle.gemm.elements import TYPES, Element
from treadle.ir.dtypes import DType
from treadle.targets.matrix import accumulator_of

#: M, N, batch and K, in Tensile's order.
Size: TypeAlias = tuple[int, int, int, int]
SIZE_NAMES = "m", "n", "batch", "k"
#: Of a size or a leading dimension.
MAX_SIZE = (1 << 31) - 1

#: "C" is the conjugate transpose, which only complex types have.
TRANSPOSES = tuple(a + b for a in "NTC" for b in "NTC")

#: Whose arguments and grids the kernels take: Treadle's, or Tensile's from ROCm 6.1 on or before.
Convention: TypeAlias = Literal["treadle", "rocblas", "rocblas5"]
CONVENTIONS: tuple[Convention, ...] = get_args(Convention)
#: What a caller may ask for: f16 that keeps subnormal numbers, f32 that need not be exact, or
#: 8-bit results that are rounded at random.
Mode: TypeAlias = Literal["", "Fp16AltImpl", "XFloat32", "StochasticRounding"]
MODE_SUFFIXES = {"": "", "Fp16AltImpl": "R", "XFloat32": "_MX", "StochasticRounding": "_SR"}


@dataclass(frozen=True, order=True)
class ProblemType:
    #: A key of `TYPES`.
    types: str
    #: One of `TRANSPOSES`.
    transposes: str
    #: Whether each matrix is given as a table of pointers, and not as a pointer and a stride.
    has_tables: bool = False
    mode: Mode = ""
    convention: Convention = "treadle"

    def element(self, matrix: str) -> Element:
        """Of "a", "b", "c" or "d"."""
        types = TYPES[self.types]
        return {"a": types.a, "b": types.b}.get(matrix, types.result)

    @property
    def scalar(self) -> Element:
        return TYPES[self.types].scalar

    @property
    def dtype(self) -> DType:
        """What the parts of A and B are multiplied as. Every 8-bit float is a normal bf16."""
        return DType.bf16 if self.element("a").is_float8 else self.element("a").part

    @property
    def is_complex(self) -> bool:
        return self.scalar.is_complex

    @property
    def sum_bytes(self) -> int:
        """Of one element of D, while it is being added up."""
        return accumulator_of(self.dtype).size * self.scalar.parts

    @property
    def trans_a(self) -> bool:
        return self.transposes[0] != "N"

    @property
    def trans_b(self) -> bool:
        return self.transposes[1] != "N"

    @property
    def operands(self) -> str:
        """Their indices, as Tensile spells them."""
        spelt = {"N": ("Ailk", "Bljk"), "T": ("Alik", "Bjlk"), "C": ("AlikC", "BjlkC")}
        return f"{spelt[self.transposes[0]][0]}_{spelt[self.transposes[1]][1]}"

    @property
    def name(self) -> str:
        types = TYPES[self.types]
        name = f"{types.inputs}B" if types.a == types.scalar else f"{self.types}_BH"
        return f"Cijk_{self.operands}_{name}{MODE_SUFFIXES[self.mode]}" + "_GB" * self.has_tables

    def called_by(self, convention: Convention) -> ProblemType:
        """Treadle's own calls have no scalars in f16, and never ask for less than f32."""
        if convention != "treadle":
            return replace(self, convention=convention)
        types = "HHS" if self.types == "HHH" else self.types
        mode = "" if self.mode == "XFloat32" else self.mode
        return replace(self, types=types, mode=mode, convention=convention)

    def stored_shapes(self, size: Size) -> dict[str, tuple[int, int]]:
        """The rows and columns of each matrix as it lies in memory."""
        m, n, _, k = size
        a, b = (k, m) if self.trans_a else (m, k), (n, k) if self.trans_b else (k, n)
        return {"d": (m, n), "c": (m, n), "a": a, "b": b}


@frozen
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
    alpha: complex = 1
    beta: complex = 0
    c_is_d: bool = False
    #: For stochastic rounding.
    seed: int = 0
    #: How many elements after its pointer each of D, C, A and B starts, if the kernel asks.
    offsets: tuple[int, int, int, int] = (0, 0, 0, 0)

    @staticmethod
    def dense(kind: ProblemType, size: Size, alpha: complex = 1, beta: complex = 0) -> Problem:
        """With no gaps in any matrix, and C as its own result."""
        steps: dict[str, Any] = {}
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
