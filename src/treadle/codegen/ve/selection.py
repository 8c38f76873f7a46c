"""Chooses the instructions for a function that is flat and has only primitive operations."""

from __future__ import annotations

from dataclasses import replace
from functools import partial, reduce

from treadle.codegen.ve.lengths import Lengths
from treadle.codegen.ve.memory import Memory, Place
from treadle.codegen.ve.unit import MASK, PREFIX, Unit, lane_bits, lane_value
from treadle.ir import expr as ex
from treadle.ir import index as ix
from treadle.ir import nodes as ir
from treadle.ir import traverse
from treadle.ir.dtypes import DType
from treadle.ir.index import Index
from treadle.ir.nodes import Block, Expr, Function, Stmt, Var
from treadle.ir.operations import identity

#: In place of an extent that a launch does not know.
_NO_EXTENT = -1
_SIGN = 1 << 63
_COMMUTATIVE = ("add", "mul", "and", "or", "xor")
_MIRRORED = {"lt": "gt", "le": "ge", "eq": "eq", "ne": "ne"}
#: The unsigned forms, which give the same bits and never raise an overflow.
_INTEGER = {"add": "vaddul", "sub": "vsubul", "mul": "vmulul"}


def select_instructions(function: Function) -> Function:
    selector = _Selector(Lengths(function))
    body = selector.block(function.body)
    return replace(function, body=(*selector.memory.allocations, *body))


class _Selector:
    def __init__(self, lengths: Lengths) -> None:
        self._lengths, self._unit = lengths, Unit()
        self.memory = Memory(self._unit)
        self._registers: dict[Expr, Expr] = {}

    def block(self, block: Block) -> Block:
        with self._unit.capture() as statements:
            for statement in block:
                self._unit.source = statement.source
                self._statement(statement)
        return tuple(statements)

    def _statement(self, statement: Stmt) -> None:
        unit = self._unit
        match statement:
            case ir.Let(Var() as variable, value) if value.type.lanes > 1:
                if (length := self._lengths.of(variable)) is not None:
                    define = unit.variable if variable.mutable else unit.let
                    self._registers[variable] = define(self._vector(value, length))
            case ir.Assign(variable, value) if value.type.lanes > 1:
                if (length := self._lengths.of(variable)) is not None:
                    register = self._registers[variable]
                    assert isinstance(register, Var)
                    unit.assign(register, self._vector(value, length))
            case ir.Store(pointer, offset, value, mask) if value.type.lanes > 1:
                length = self._lengths.guard(mask, value.type.lanes).length
                words = unit.words(self._vector(value, length), length)
                self.memory.store(self._place(pointer, offset, mask, value, length), words)
            case ir.Let(_, ir.ReduceLanes(_, operation, value)):
                unit.add(replace(statement, value=self._reduce(operation, value)))
            case ir.Let(_, ir.Shuffle(type_, first, second, (lane,))) if first.type.lanes > 1:
                which, lane = divmod(lane, first.type.lanes)
                words = unit.words(self._vector((first, second)[which], lane + 1), lane + 1)
                unit.add(replace(statement, value=unit.lane(words, lane, type_.dtype)))
            case ir.Launch(arguments=arguments, extents=extents):
                # Kernels ignore the words after their own. The simulator finds its bounds there.
                extents = extents or (_NO_EXTENT,) * sum(bool(a.type.scope) for a in arguments)
                words_ = (*arguments, *map(ex.as_expr, extents))
                unit.add(replace(statement, arguments=words_, extents=()))
            case _:
                unit.add(traverse.map_blocks(statement, self.block))

    def _vector(self, node: Expr, length: Index) -> Expr:
        """A register whose first `length` lanes are those of `node`."""
        unit, dtype = self._unit, node.type.dtype
        if scalar := _scalar_of(node):
            return unit.from_words(unit.broadcast(lane_bits(scalar), length), dtype, length)
        match node:
            case Var():
                return self._registers[node]
            case ir.FromIndex(_, start, stride):
                return self.memory.ramp(start, stride, length)
            case ir.ActiveLanes(_, count):
                order = unit.vector("vcmpsl", count, self.memory.ramp(0, 1, length), length=length)
                return unit.instruction("vfmklgt", MASK, order, length=length)
            case ir.Load(_, pointer, offset, mask):
                place = self._place(pointer, offset, mask, node, length)
                words = self.memory.load(place)
                if place.length != length:
                    words = unit.extended(words, place.length, unit.broadcast(0, length))
                return unit.from_words(words, dtype, length)
            case ir.Apply(_, "select", operands):
                return self._select(*operands, length=length)
            case ir.Apply(_, operation, operands):
                return self._apply(operation, operands, length)
            case ir.Convert(_, value):
                return self._convert(self._vector(value, length), value.type.dtype, dtype, length)
            case ir.Reinterpret(_, value):
                return self._reinterpret(value, dtype, length)
            case ir.Shuffle(_, first, second, lanes):
                return unit.from_words(self._shuffle(first, second, lanes), dtype, length)
        assert isinstance(node, ir.Intrinsic), type(node).__name__
        name = node.name.removeprefix(PREFIX).partition(".")[0]
        values = [x if x.type.lanes == 1 else self._vector(x, length) for x in node.operands]
        return unit.vector(name, *values, length=length)

    def _operand(self, node: Expr, length: Index) -> Expr:
        """For the place in an instruction that takes either a scalar or a register."""
        scalar = _scalar_of(node)
        if scalar is None:
            return self._vector(node, length)
        return scalar if node.type.dtype.is_float else lane_bits(scalar)

    def _limited(self, length: Index, conditions: tuple[Expr, ...]) -> Index:
        """A condition that rules all lanes is a vector length that may be 0."""
        if not conditions:
            return length
        chosen = ex.select(ex.both(*conditions), ex.as_expr(length), 0)
        return self._unit.symbol(chosen, "length", 0, length)

    def _place(
        self, pointer: Expr, offset: Index | Expr, mask: Expr | None, value: Expr, length: Index
    ) -> Place:
        guard = self._lengths.guard(mask, value.type.lanes)
        length = self._limited(ix.minimum(guard.length, length), guard.conditions)
        masks = [self._vector(each, length) for each in guard.masks]
        mask = reduce(partial(self._unit.logic, "and"), masks) if masks else None
        if isinstance(offset, ir.FromIndex):
            return Place(pointer, offset.index, offset.stride, length, mask)
        start = self._vector(offset, length) if isinstance(offset, Expr) else offset
        return Place(pointer, start, 1, length, mask)

    def _select(self, *operands: Expr, length: Index) -> Expr:
        unit, (mask, then, otherwise) = self._unit, operands
        guard = self._lengths.guard(mask, mask.type.lanes)
        if not guard.masks:
            taken = self._limited(ix.minimum(guard.length, length), guard.conditions)
            first = self._vector(then, taken)
            if taken == length:
                return first
            return unit.extended(first, taken, self._vector(otherwise, length))
        chosen = self._vector(mask, length)
        if _scalar_of(then) and not _scalar_of(otherwise):
            chosen, then, otherwise = unit.logic("not", chosen), otherwise, then
        scalar = _scalar_of(otherwise)
        rest = lane_bits(scalar) if scalar else self._vector(otherwise, length)
        return unit.merge(chosen, self._vector(then, length), rest, length)

    def _apply(self, operation: str, operands: tuple[Expr, ...], length: Index) -> Expr:
        unit, dtype = self._unit, operands[0].type.dtype
        vector, either = partial(self._vector, length=length), partial(self._operand, length=length)
        emit, precision = partial(unit.vector, length=length), "s" if dtype is DType.f32 else "d"
        if dtype is DType.bool_:
            return unit.logic(operation, *map(vector, operands))
        x, y = operands[0], operands[-1]
        match operation:
            case "neg":
                return emit("vxor", _SIGN, vector(x))
            case "abs":
                return emit("vand", _SIGN - 1, vector(x))
            case "sqrt":
                return emit(f"vfsqrt{precision}", vector(x))
            case "fma":
                factor, other = sorted(operands[:2], key=lambda each: _scalar_of(each) is None)
                addend = vector(y) if _scalar_of(factor) else either(y)
                return emit(f"vfmad{precision}", addend, either(factor), vector(other))
            case "shr":
                return emit("vsral" if dtype.is_signed else "vsrl", vector(x), either(y))
            case "shl":
                return unit.wrapped(emit("vsll", vector(x), either(y)), dtype, length)
        if _scalar_of(y) and operation in (*_COMMUTATIVE, *_MIRRORED):
            x, y, operation = y, x, _MIRRORED.get(operation, operation)
        values, sign = (either(x), vector(y)), "s" if dtype.is_signed else "u"
        if operation in (*_MIRRORED, "gt", "ge"):
            order = emit(f"vfcmp{precision}" if dtype.is_float else f"vcmp{sign}l", *values)
            unordered = "nan" if dtype.is_float and operation == "ne" else ""
            name = f"vfmk{precision if dtype.is_float else 'l'}{operation}{unordered}"
            return unit.instruction(name, MASK, order, length=length)
        if dtype.is_float:
            return emit(f"vf{operation}{precision}", *values)
        if operation in _INTEGER:
            return unit.wrapped(emit(_INTEGER[operation], *values), dtype, length)
        return emit(f"vdiv{sign}l" if operation == "div" else f"v{operation}", *values)

    def _convert(self, register: Expr, old: DType, new: DType, length: Index) -> Expr:
        if old.is_float or new.is_float:
            letters = {DType.f32: "s", DType.f64: "d", DType.i64: "l"}
            rounding = "" if new.is_float else "rz"
            name = f"vcvt{letters[new]}{letters[old]}{rounding}"
            return self._unit.vector(name, register, length=length)
        fits = new.lowest <= old.lowest and old.highest <= new.highest
        return register if fits else self._unit.wrapped(register, new, length)

    def _reinterpret(self, value: Expr, new: DType, length: Index) -> Expr:
        unit, old = self._unit, value.type.dtype
        words = unit.words(self._vector(value, length), length)
        if old is DType.f32:
            return unit.vector("vsral" if new.is_signed else "vsrl", words, 32, length=length)
        if new is DType.f32:
            return unit.vector("vsll", words, 32, length=length)
        words = words if old.is_signed == new.is_signed else unit.wrapped(words, new, length)
        return unit.from_words(words, new, length)

    def _shuffle(self, first: Expr, second: Expr, lanes: tuple[int, ...]) -> Expr:
        count = first.type.lanes
        needed = min(max(lanes) + 1, count), max(*lanes, count) + 1 - count
        sources = [
            self.memory.dumped(name, self._vector(ex.splat(value, max(count, 2)), length), length)
            for name, value, length in zip(
                ("first", "second"), (first, second), needed, strict=True
            )
        ]
        return self.memory.shuffle(sources, count, lanes)

    def _reduce(self, operation: str, value: Expr) -> Expr:
        unit, dtype, lanes = self._unit, value.type.dtype, value.type.lanes
        register = unit.words(self._vector(value, lanes), lanes)
        precision = "s" if dtype is DType.f32 else "d"
        if operation == "add":
            name = f"vfsum{precision}" if dtype.is_float else "vsuml"
        elif operation != "mul" and dtype is not DType.u64:
            name = f"vfr{operation}{precision}fst" if dtype.is_float else f"vr{operation}slfst"
        else:
            words = self.memory.dumped("values", register, lanes)
            total = unit.variable(ex.as_expr(identity(operation, dtype), dtype), "total")
            with unit.loop("lane", lanes) as lane:
                term = lane_value(ex.load(words, lane), dtype)
                unit.assign(total, ex.apply(operation, total, term))
            return total
        result = unit.lane(unit.vector(name, register, length=lanes), 0, dtype)
        if operation == "add" or not dtype.is_float:
            return result
        # The instruction is not relied on to pass a NaN on.
        is_nan = unit.instruction(f"vfmk{precision}nan", MASK, register, length=lanes)
        has_none = ex.apply("eq", unit.instruction("pcvm", ir.I64, is_nan, length=lanes), 0)
        return ex.select(has_none, result, float("nan"))


def _scalar_of(node: Expr) -> Expr | None:
    """The value in every lane of a constant or a splat."""
    if isinstance(node, ir.Const):
        return ir.Const(ir.Type(node.type.dtype), node.value)
    return node.value if isinstance(node, ir.Splat) else None
