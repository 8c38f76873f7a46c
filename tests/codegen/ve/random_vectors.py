"""Random vector code in loop IR: any length, dtype, mask, stride, gather, shuffle and reduction."""

import random

import numpy as np

from tests.support.loops import pointer
from treadle.ir import expr as ex
from treadle.ir import meanings
from treadle.ir import nodes as ir
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Symbol
from treadle.ir.operations import OPERATIONS

SIZE = 4096
STEPS = 14
_NUMBERS = [dtype for dtype in DType if dtype is not DType.bool_]
_EXACT = [n for n, x in OPERATIONS.items() if x.arity < 3 and not (x.approximate or x.compares)]


class RandomProgram:
    """`name(n, table, x, out)` is exact in strict mode, so any two machines agree on every bit."""

    def __init__(self, seed):
        self._rng = rng = random.Random(seed)
        self.lanes = rng.choice([rng.randint(1, 600), rng.randint(1, 20), 256, 257, 512, 600])
        self.dtype = rng.choice([*_NUMBERS, DType.f32, DType.f32])
        self._b, self._n = Builder(f"seed {seed}"), Symbol("n")
        self._table, self._x = pointer("table", DType.i64), pointer("x", self.dtype)
        self._out, self._stored = pointer("out", self.dtype), 0
        self._values = [self._b.let(self._load())]
        for _ in range(STEPS):
            self._statement()
        parameters = self._n, self._table, self._x, self._out
        self.function = ir.Function(f"program{seed}", parameters, self._b.finish())

    def arguments(self):
        rng = np.random.default_rng(self.lanes)
        x = meanings.cast(rng.integers(-50, 50, SIZE) / 2, self.dtype)
        return rng.integers(0, SIZE, SIZE), x, np.ones(max(self._stored, 1) * SIZE, x.dtype)

    def _statement(self):
        b, rng = self._b, self._rng
        match rng.randrange(6):
            case 0 | 1:
                self._values.append(b.let(self._expression(2)))
            case 2:
                first, second = (b.variable(self._value()) for _ in range(2))
                with b.loop("i", self._n % 4):
                    old = b.let(first)
                    b.assign(first, ex.select(self._mask(), ex.add(second, self._load()), first))
                    b.assign(second, old)
                self._values += b.let(first), b.let(second)
            case 3:
                chosen = b.variable(self._value())
                with b.if_(self._condition()):
                    b.assign(chosen, self._expression(1))
                self._values.append(b.let(chosen))
            case _:
                out = ex.address(self._out, self._stored * SIZE)
                b.add(ir.Store(out, self._offset(), self._expression(1), self._mask()))
                self._stored += 1

    def _value(self):
        return self._rng.choice(self._values[-4:])

    def _expression(self, depth):
        rng, lanes, dtype = self._rng, self.lanes, self.dtype
        if not depth:
            number = ir.Const(ir.Type(dtype, lanes), rng.randint(1, 9))
            uniform = ex.splat(ex.load(self._x, self._n), lanes)
            return rng.choice([self._value(), self._value(), self._load(), number, uniform])
        first, second = self._expression(depth - 1), self._expression(depth - 1)
        match rng.randrange(8):
            case 0:
                return ex.select(self._mask(), first, second)
            case 1:
                return ex.convert(ex.convert(first, rng.choice(list(DType))), dtype)
            case 2:
                start, step = rng.randrange(lanes), rng.choice([-1, 0, 1, 2, 7])
                even = [(start + step * lane) % (2 * lanes) for lane in range(lanes)]
                chosen = rng.choice([even, rng.choices(range(2 * lanes), k=lanes)])
                return ex.shuffle(first, second, tuple(chosen))
            case 3:
                names = ["min", "max"] if dtype.is_float else ["min", "max", "add", "mul"]
                return ex.splat(ex.reduce_lanes(rng.choice(names), first), lanes)
            case 4 if dtype.is_integer:
                as_bytes = ex.reinterpret(first, ir.Type(DType.u8, lanes * dtype.size))
                return ex.reinterpret(ex.add(as_bytes, 77), first.type)
        name = rng.choice([each for each in _EXACT if dtype in OPERATIONS[each].dtypes])
        if name == "div" and dtype.is_float:
            second = ex.apply("abs", second)  # since which of two zeros `min` gives is not defined
        return ex.apply(name, *(first, second)[: OPERATIONS[name].arity])

    def _load(self):
        return ir.Load(ir.Type(self.dtype, self.lanes), self._x, self._offset(), self._mask())

    def _offset(self):
        rng, lanes = self._rng, self.lanes
        stride = rng.choice([-3, 0, 2, 3, self._n % 3])
        ramp = ir.FromIndex(ir.Type(DType.i64, lanes), SIZE // 2, stride)
        gathered = ex.load(self._table, rng.randrange(99), lanes)
        return rng.choice([self._n, rng.randrange(99), *([ramp, gathered] if lanes > 1 else [])])

    def _condition(self):
        return ex.apply("lt", self._n % 5, self._rng.randrange(5))

    def _mask(self):
        rng, lanes = self._rng, self.lanes
        tail = ir.ActiveLanes(ir.Type(DType.bool_, lanes), rng.choice([self._n, self._n - 9, 300]))
        by_lane = ex.apply("lt", ex.load(self._table, rng.randrange(99), lanes), SIZE // 2)
        masks = [tail, by_lane, self._condition(), ex.apply("not", tail)]
        return ex.both(*rng.sample(masks, rng.choice([0, 1, 1, 2])))
