"""What the vector instructions do, as host functions in loop IR.

This shares nothing with the code generator, which it checks. A register is 256 words in memory.
So is a mask, with all bits set in a lane that is on. Whatever the machine leaves undefined gets
all bits set: NaN as any float, -1 as an integer, and on in a mask.

A function takes the address of its result if that is a register, and then the intrinsic's operands
as words: an address for a register, and for a scalar the bits that it would have in a lane.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache, partial
from typing import TypeAlias

from treadle.codegen.math.number import Number, where
from treadle.codegen.support.words import WORD, WordBuilder, eq, lt
from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir.dtypes import DType
from treadle.ir.index import Index, Symbol
from treadle.ir.nodes import Expr, Function, Type
from treadle.ir.operations import identity
from treadle.targets import host

LANES = 256
#: Not an instruction: it moves a register where control flow joins.
COPY = "copy.vv"
#: What a load or store gives in place of a bad address. It also takes its buffer's base and size.
NO_FAULT = -1

_CHUNK = 8
_ALL = (1 << 64) - 1
_Meaning: TypeAlias = Callable[..., Number]

_ACCESS = re.compile(r"v(ld|st|gt|sc)(u|l|lsx|lzx|)")
_ARITHMETIC = re.compile(r"p?vf(add|sub|mul|div|sqrt|mad|sum)[sd]?")
_REDUCTION = re.compile(r"vfsum[sd]|vsuml|vfr(max|min)[sd]fst|vr(max|min)slfst")
_FORMATS = {"s": DType.f32, "d": DType.f64, "l": DType.i64, "u": DType.u64}


def access_width(name: str) -> int | None:
    """The bytes of each lane of a load or a store."""
    found = _ACCESS.fullmatch(name.partition(".")[0])
    return found and (4 if found[2] else 8)


def flops_per_lane(name: str) -> int:
    found = _ARITHMETIC.fullmatch(name.partition(".")[0])
    return (1 + (found[1] == "mad")) * (1 + name.startswith("p")) if found else 0


@cache
def host_function(name: str) -> Function | None:
    """For a name such as "vfadds.vsvl", or None if the simulator does not know it."""
    opcode, _, suffix = name.partition(".")
    b, words = WordBuilder(host.target(), name), [Symbol("word", low=None) for _ in suffix]
    if access_width(name):
        words += Symbol("base", low=None), Symbol("size")
        _access(b, opcode, suffix, *words)
    elif name == COPY:
        with b.if_(ex.apply("ne", *words)):
            b.call("memcpy", *words, LANES * WORD)
    elif name == "lvsl.svs":
        b.return_(b.get(words[1], words[2]))
    elif name == "pcvm.sml":
        b.return_(ex.apply("neg", _reduced(b, "add", "l", words[1], words[2]).expr))
    elif reduction := _REDUCTION.fullmatch(opcode):
        kind = opcode.removesuffix("fst")[-1]
        total = _reduced(b, reduction[1] or reduction[2] or "add", kind, words[1], words[2])
        b.call("memset", words[0], 0xFF, LANES * WORD)
        b.store(_lanes(words[0]), 0, _written(total).expr)
    elif opcode in _LANE_BY_LANE:
        _lane_by_lane(b, opcode, suffix, words)
    else:
        return None
    b.return_(NO_FAULT)
    parameters = words[1:] if suffix[0] == "s" else words
    return Function(f"treadle_sim_{opcode}_{suffix}", tuple(parameters), b.finish(), ir.I64)


def _read(lanes: Number, kind: str) -> Number:
    """A single-precision number is the upper half of its lane."""
    if kind == "s":
        return (lanes >> 32).to(DType.u32).as_float()
    return lanes.as_float() if kind == "d" else lanes.to(_FORMATS[kind])


def _written(value: Number) -> Number:
    if value.dtype is DType.bool_:
        return 0 - value.to(DType.u64)
    return value.bits().to(DType.u64) << 32 if value.dtype is DType.f32 else value.bits()


def _on(kind: str, meaning: _Meaning) -> _Meaning:
    return lambda *lanes: _written(meaning(*[_read(each, kind) for each in lanes]))


def _operation(name: str) -> _Meaning:
    return lambda first, *others: first.apply(name, *others)


def _compare(y: Number, z: Number) -> Number:
    """Has the sign of y - z. It is NaN if they are unordered."""
    order = (z < y).to(DType.i64) - (y < z).to(DType.i64)
    if not y.dtype.is_float:
        return order
    return where(y.is_nan() | z.is_nan(), float("nan"), order.to(y.dtype))


def _packed_multiply_add(y: Number, z: Number, w: Number) -> Number:
    y, z, w = (Number(ex.reinterpret(x.expr, Type(DType.f32, 2 * _CHUNK))) for x in (y, z, w))
    return Number(ex.reinterpret(z.fma(w, y).expr, Type(DType.u64, _CHUNK)))


def _truncated(x: Number) -> Number:
    return where((x < 2.0**63) & x.like(-(2.0**63)).apply("le", x), x.to(DType.i64), -1)


_CONDITIONS: dict[str, _Meaning] = {
    "gt": lambda x: x > 0,
    "lt": lambda x: x < 0,
    "eq": lambda x: x.equals(0),
    "ne": lambda x: (x > 0) | (x < 0),
    "ge": lambda x: (x > 0) | x.equals(0),
    "le": lambda x: (x < 0) | x.equals(0),
    "nan": lambda x: x.is_nan(),
    "nenan": lambda x: ~x.equals(0),
}

#: The number of operands, and the result. `vseq` is given the numbers of the lanes.
_LANE_BY_LANE: dict[str, tuple[int, _Meaning]] = {
    **{f"v{name}": (2, _operation(name)) for name in ("and", "or", "xor")},
    **{f"{name}m": (2, _operation(name)) for name in ("and", "or", "xor")},
    **{f"v{name}ul": (2, _operation(name)) for name in ("add", "sub", "mul", "div")},
    **{
        f"vf{name}{kind}": (1 if name == "sqrt" else 2, _on(kind, _operation(name)))
        for name in ("add", "sub", "mul", "div", "sqrt")
        for kind in "sd"
    },
    **{f"vfmad{kind}": (3, _on(kind, lambda y, z, w: z.fma(w, y))) for kind in "sd"},
    **{f"vfcmp{kind}": (2, _on(kind, _compare)) for kind in "sd"},
    **{
        f"vfmk{kind}{name}": (1, _on(kind, holds))
        for name, holds in _CONDITIONS.items()
        for kind in "sdl"
    },
    "pvfmad": (3, _packed_multiply_add),
    "vcmpsl": (2, _on("l", _compare)),
    "vcmpul": (2, _on("u", _compare)),
    "vdivsl": (2, _on("l", _operation("div"))),
    "vsll": (2, lambda z, y: z.apply("shl", y & 63)),
    "vsrl": (2, lambda z, y: z.apply("shr", y & 63)),
    "vsral": (2, _on("l", lambda z, y: z.apply("shr", y & 63))),
    "vsfa": (3, lambda z, shift, base: z.apply("shl", shift & 7) + base),
    "vcvtsd": (1, _on("d", partial(Number.to, dtype=DType.f32))),
    "vcvtds": (1, _on("s", partial(Number.to, dtype=DType.f64))),
    "vcvtdl": (1, _on("l", partial(Number.to, dtype=DType.f64))),
    "vcvtldrz": (1, _on("d", _truncated)),
    "vmrg": (3, lambda y, z, mask: z & mask | y & ~mask),
    "negm": (1, _operation("not")),
    "vbrdl": (1, lambda scalar: scalar),
    "vseq": (0, lambda numbers: numbers),
}


def _lanes(address: Index, dtype: DType = DType.u64) -> Expr:
    return ex.reinterpret(ex.as_expr(address), ir.pointer_to(dtype))


def _chunk(register: Index, first: Index) -> Number:
    return Number(ex.load(_lanes(register), first, _CHUNK))


def _active(count: Index) -> Expr:
    return ir.ActiveLanes(Type(DType.bool_, _CHUNK), count)


def _lane_by_lane(b: WordBuilder, opcode: str, suffix: str, words: list[Symbol]) -> None:
    arity, meaning = _LANE_BY_LANE[opcode]
    length: Index = words[-1] if suffix.endswith("l") else LANES

    def operand(position: int, first: Index) -> Number:
        if suffix[position] != "s":
            return _chunk(words[position], first)
        return Number(ex.splat(ex.convert(ex.as_expr(words[position]), DType.u64), _CHUNK))

    def result(first: Index) -> Expr:
        numbers = Number(ir.FromIndex(Type(DType.i64, _CHUNK), first, 1)).to(DType.u64)
        return meaning(*[operand(1 + n, first) for n in range(arity)] or [numbers]).expr

    with b.if_(eq(length, LANES)), b.loop("chunk", LANES // _CHUNK) as chunk:
        b.store(_lanes(words[0]), chunk * _CHUNK, result(chunk * _CHUNK))
    with b.else_(), b.loop("chunk", LANES // _CHUNK) as chunk:
        first = chunk * _CHUNK
        rest = operand(1 + arity, first).expr if suffix[1 + arity :] == "vl" else _ALL
        b.store(_lanes(words[0]), first, ex.select(_active(length - first), result(first), rest))


def _reduced(b: WordBuilder, operation: str, kind: str, register: Index, length: Index) -> Number:
    start = identity(operation, _FORMATS[kind])
    total = b.variable(ir.Const(Type(_FORMATS[kind], _CHUNK), start), "total")
    with b.loop("chunk", LANES // _CHUNK) as chunk:
        term = _read(_chunk(register, chunk * _CHUNK), kind).expr
        term = ex.select(_active(length - chunk * _CHUNK), term, start)
        b.assign(total, ex.apply(operation, total, term))
    return Number(b.let(ex.reduce_lanes(operation, total)))


def _access(b: WordBuilder, opcode: str, suffix: str, *words: Index) -> None:
    """A register, then a stride and an address or a register of addresses, and perhaps a mask."""
    register, step, start, *_, mask, length, base, size = words[:3] + words[2:]
    is_load, is_strided = opcode[1:3] in ("ld", "gt"), opcode[1:3] in ("ld", "st")
    half, is_masked = opcode[3:], "m" in suffix
    dtype = DType.u64 if not half else DType.i32 if half == "lsx" else DType.u32
    shift = 32 if half == "u" else 0

    def is_good(address: Index, width: Index) -> Expr:
        inside = ex.apply("and", lt(base - 1, address), lt(address + width - 1, base + size))
        return ex.apply("and", inside, eq(ex.apply("and", address, dtype.size - 1), 0))

    def move(address: Index, first: Index, count: int, active: Expr | None = None) -> None:
        if is_load:
            found = Number(ex.load(_lanes(address, dtype), 0, count, active)).to(DType.u64)
            b.store(_lanes(register), first, ex.select(active, (found << shift).expr, _ALL))
        else:
            lanes = Number(ex.load(_lanes(register), first, count))
            b.store(_lanes(address, dtype), 0, (lanes >> shift).to(dtype).expr, active)

    if is_strided and not is_masked:
        with b.if_(ex.apply("and", eq(step, dtype.size), is_good(start, length * dtype.size))):
            with b.loop("chunk", LANES // _CHUNK) as chunk:
                first = chunk * _CHUNK
                move(start + first * dtype.size, first, _CHUNK, _active(length - first))
            b.return_(NO_FAULT)
    with b.loop("lane", LANES) as lane:
        is_on = ex.both(lt(lane, length), lt(b.get(mask, lane), 0) if is_masked else None)
        with b.if_(is_on):
            address = b.word(start + lane * step) if is_strided else b.get(step, lane)
            b.return_if(ex.apply("not", is_good(address, dtype.size)), address)
            move(address, lane, 1)
        if is_load:
            with b.else_():
                b.set(register, lane, -1)
