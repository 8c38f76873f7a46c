"""The loop IR of a library's kernels. All take the same arguments, `ARGUMENTS`.

With GlobalSplitU, each part of K writes its sums to a workspace, which it gets as `d`. A second
kernel gets that as `a` and the number of parts as `k`, adds them in order, and applies alpha and
beta. So results are the same in every run.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from treadle.gemm.arguments import ARGUMENTS, SUM_THREADS
from treadle.gemm.problem import MAX_SIZE, Predicate, ProblemType
from treadle.gemm.solution import Solution, allowed_values, along_depth
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Symbol
from treadle.ir.nodes import Expr, Type, Var
from treadle.kernels.gpu import gemm
from treadle.kernels.gpu.gemm.staging import bounded
from treadle.targets.matrix import accumulator_of


@dataclass(frozen=True)
class PartSums:
    """Stands for the second kernel of every solution of a problem type that has GlobalSplitU."""

    kind: ProblemType

    @property
    def name(self) -> str:
        return f"{self.kind.name}_PostGSU"


def build_kernel(recipe: Solution | PartSums, name: str) -> ir.Function:
    return _product(recipe, name) if isinstance(recipe, Solution) else _part_sums(recipe.kind, name)


class _Arguments:
    """A kernel's parameters, and what its predicates let it assume of them."""

    def __init__(
        self, b: Builder, dtypes: dict[str, DType], predicates: tuple[Predicate, ...]
    ) -> None:
        self._b, self._predicates = b, predicates
        self.parameters: list[Var | Symbol] = []
        self.pointers: dict[str, Expr] = {}
        self._numbers: dict[str, Index] = {}
        for name in ARGUMENTS:
            if name in dtypes:
                self.parameters.append(pointer := Var(ir.pointer_to(dtypes[name]), name))
                # A parameter counts as aligned to 64 bytes, but a matrix may be part of another.
                self.pointers[name] = b.variable(pointer, name)
            else:
                self.parameters.append(symbol := Symbol(name, None))
                is_scalar = name in ("alpha", "beta")
                self._numbers[name] = symbol if is_scalar else self._assume(symbol)
        if Predicate("c_is_d", "==", 1) in predicates and dtypes["c"] is dtypes["d"]:
            self.pointers["c"] = self.pointers["d"]

    def __getitem__(self, name: str) -> Index:
        return self._numbers[name]

    def _assume(self, symbol: Symbol) -> Index:
        most = ix.MOST_ELEMENTS if symbol.name.startswith("stride") else MAX_SIZE
        low, high, step = allowed_values(symbol.name, self._predicates, most)
        if low == high:
            return low
        return self._b.symbol(symbol // step, symbol.name, low // step, high // step) * step

    def position(self, matrix: str, batch: Index, row: Index, column: Index) -> Index:
        return batch * self[f"stride_{matrix}"] + column * self[f"ld{matrix}"] + row

    def scalar(self, name: str, dtype: DType) -> Expr:
        """Alpha or beta, which comes as an i64 or as the bits of an f64."""
        for predicate in self._predicates:
            if predicate.quantity == name:
                return ir.Const(Type(dtype), predicate.value)
        word = ex.as_expr(self[name])
        number = ex.reinterpret(word, Type(DType.f64)) if dtype.is_float else word
        return self._b.let(ex.convert(number, dtype), name)


class _Epilogue:
    """Scales a sum, adds C unless beta is 0, and stores it in D."""

    def __init__(self, b: Builder, kind: ProblemType, given: _Arguments) -> None:
        self._b, self._kind, self._given = b, kind, given
        dtype = accumulator_of(kind.dtype)
        self._alpha, self._beta = given.scalar("alpha", dtype), given.scalar("beta", dtype)
        self._reads_c = b.let(ex.apply("ne", self._beta, 0))

    def __call__(self, batch: Index, j: Index, i: Index, total: Expr) -> None:
        given = self._given
        old = ex.load(given.pointers["c"], given.position("c", batch, i, j), mask=self._reads_c)
        scaled = ex.mul(self._beta, ex.convert(old, total.type.dtype))
        result = ex.convert(ex.add(ex.mul(self._alpha, total), scaled), self._kind.result_dtype)
        self._b.store(given.pointers["d"], given.position("d", batch, i, j), result)


def _product(solution: Solution, name: str) -> ir.Function:
    kind, tiling, parts = solution.kind, solution.tiling, solution.global_split
    b = Builder("gemm")
    written = kind.result_dtype if parts == 1 else accumulator_of(kind.dtype)
    dtypes = {"d": written, "c": kind.result_dtype, "a": kind.dtype, "b": kind.dtype}
    given = _Arguments(b, dtypes, solution.conditions)
    m, n, batches, k = given["m"], given["n"], given["batch"], given["k"]
    workgroup, thread = Symbol("workgroup"), Symbol("thread", 0, tiling.threads - 1)
    part = bounded(b, workgroup % parts, "part", parts)
    first, depth = _share_of_depth(b, k, part, solution)

    def operand(matrix: str, is_along_depth: bool) -> gemm.Operand:
        def read(batch: Index, line: Index, at: Index, guard: Expr | None) -> Expr:
            row, column = (first + at, line) if is_along_depth else (line, first + at)
            position = given.position(matrix, batch, row, column)
            return ex.load(given.pointers[matrix], position, 1, guard)

        return gemm.Operand(read, is_along_depth)

    def write_part(batch: Index, j: Index, i: Index, total: Expr) -> None:
        b.store(given.pointers["d"], ix.ravel((part, batch, j, i), (parts, batches, n, m)), total)

    left, right = map(operand, "ba", along_depth(kind))
    write = _Epilogue(b, kind, given) if parts == 1 else write_part
    product = gemm.Product(batches, n, m, depth, kind.dtype, left, right, write)
    gemm.build(b, product, tiling, workgroup // parts, thread)
    parameters = workgroup, thread, *given.parameters
    return ir.Function(name, parameters, b.finish(), None, True, tiling.threads)


def _share_of_depth(b: Builder, k: Index, part: Index, solution: Solution) -> tuple[Index, Index]:
    """Where a part of K starts, and its length. Each starts at a whole step."""
    parts, step = solution.global_split, solution.tiling.depth
    if parts == 1:
        return 0, k
    unit = math.gcd(step, *[factor for _, factor in ix.terms_of(k)])
    share = ix.ceildiv(k, parts * step) * (step // unit)
    first = b.symbol(ix.minimum(part * share, k // unit), "first", 0, MAX_SIZE // unit)
    longest = ix.ceildiv(allowed_values("k", solution.conditions)[1], parts * step) * step
    length = b.symbol(ix.minimum(share, k // unit - first), "length", 0, longest // unit)
    return first * unit, length * unit


def _part_sums(kind: ProblemType, name: str) -> ir.Function:
    b, dtype = Builder("gemm"), accumulator_of(kind.dtype)
    dtypes = {"d": kind.result_dtype, "c": kind.result_dtype, "a": dtype, "b": kind.dtype}
    given = _Arguments(b, dtypes, ())
    shape = given["batch"], given["n"], given["m"]
    workgroup, thread = Symbol("workgroup"), Symbol("thread", 0, SUM_THREADS - 1)
    element, count = workgroup * SUM_THREADS + thread, ix.product(shape)
    with b.if_(ex.less(element, count)):
        total = b.variable(ir.Const(Type(dtype), 0), "total")
        with b.loop("part", given["k"]) as part:
            b.assign(total, ex.add(total, ex.load(given.pointers["a"], part * count + element)))
        batch, j, i = ix.unravel(element, shape)
        _Epilogue(b, kind, given)(batch, j, i, total)
    parameters = workgroup, thread, *given.parameters
    return ir.Function(name, parameters, b.finish(), None, True, SUM_THREADS)
