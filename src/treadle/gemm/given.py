"""A generated kernel's arguments, as its loop IR sees them."""

from __future__ import annotations

from treadle.gemm.arguments import Field, fields_of, in_words
from treadle.gemm.assertions import allowed_values
from treadle.gemm.problem import MAX_SIZE, Predicate, ProblemType
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Symbol
from treadle.ir.nodes import Expr, Type, Var
from treadle.targets.matrix import accumulator_of

_UNSIGNED = {2: DType.u16, 4: DType.u32, 8: DType.u64}


class Given:
    """The parameters, and what the kernel's predicates let it assume of them."""

    def __init__(
        self,
        b: Builder,
        kind: ProblemType,
        predicates: tuple[Predicate, ...],
        workspace: str | None,
    ) -> None:
        """The workspace comes as "d" to the first kernel of two, and as "a" to the second."""
        self._b, self._kind, self._predicates = b, kind, predicates
        self.parameters: list[Var | Symbol] = []
        self._pointers: dict[str, Expr] = {}
        self._values: dict[str, Expr] = {}
        self._numbers: dict[str, Index] = {}
        for word in in_words(fields_of(kind, is_second=workspace == "a")):
            name = "_".join(field.name for field in word)
            if word[0].dtype:
                self._add_numbers(Symbol(name, None), word)
                continue
            dtype = DType.i64 if kind.has_tables else kind.element(name).part
            dtype = accumulator_of(kind.dtype) if name == workspace else dtype
            self.parameters.append(pointer := Var(ir.pointer_to(dtype), name))
            # A parameter counts as aligned to 64 bytes, but a matrix may be part of another.
            self._pointers[name] = b.variable(pointer, name)
        if workspace:
            self.workspace = self._pointers[workspace]
        elif Predicate("c_is_d", "==", 1) in predicates:
            self._pointers["c"] = self._pointers["d"]

    def _add_numbers(self, symbol: Symbol, fields: list[Field]) -> None:
        self.parameters.append(symbol)
        bits, shift = ex.reinterpret(ex.as_expr(symbol), Type(DType.u64)), 0
        for field in fields:
            assert field.dtype
            own = ex.convert(ex.apply("shr", bits, shift), _UNSIGNED[field.size])
            self._values[field.name] = ex.reinterpret(own, Type(field.dtype))
            shift += 8 * field.size
            if not field.name.startswith(("alpha", "beta", "seed")):
                self._numbers[field.name] = self._assume(field.name)

    def _assume(self, name: str) -> Index:
        value = ex.convert(self._values[name], DType.i64)
        if name.startswith("offset"):
            return self._b.symbol(value, name, -ix.MOST_ELEMENTS, ix.MOST_ELEMENTS)
        most = ix.MOST_ELEMENTS if name.startswith("stride") else MAX_SIZE
        low, high, step = allowed_values(name, self._predicates, most)
        if low == high:
            return low
        steps = ex.apply("floordiv", value, step) if step > 1 else value
        return self._b.symbol(steps, name, low // step, high // step) * step

    def __getitem__(self, name: str) -> Index:
        return self._numbers[name]

    def matrix(self, name: str, batch: Index, is_read: Expr | None = None) -> Expr:
        """A pointer to its first part. The table of a matrix that is not read may be null."""
        element, pointer = self._kind.element(name), self._pointers[name]
        start = self._numbers.get(f"offset_{name}", 0)
        if self._kind.has_tables:
            entry = ex.load(pointer, batch, mask=is_read)
            pointer = ex.reinterpret(entry, ir.pointer_to(element.part))
        else:
            start += batch * self[f"stride_{name}"]
        return self._b.let(ex.address(pointer, start * element.parts), name)

    def scalar(self, name: str) -> list[Expr]:
        """The parts of alpha or beta, in the dtype of the sums."""
        dtype, names = accumulator_of(self._kind.dtype), (name, f"{name}_im")
        fixed = [each.value for each in self._predicates if each.quantity == name]
        if fixed:
            parts: list[Expr] = [ir.Const(Type(dtype), each) for each in (fixed[0], 0)]
            return parts[: self._kind.scalar.parts]
        found = (each for each in names if each in self._values)
        return [self._b.let(ex.convert(self._values[each], dtype), each) for each in found]

    @property
    def seed(self) -> Expr:
        return ex.convert(self._values["seed"], DType.u32)
