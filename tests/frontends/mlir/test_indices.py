"""Integer operations, affine maps and loops at the ends of the range, against Python's integers."""

import itertools
import operator
import random
import re

import numpy as np
import pytest

from tests.support import mlir

LEAST, MOST = -(1 << 63), (1 << 63) - 1


def edges(bits):
    top = 1 << bits - 1
    return [-top, 1 - top, -top // 2, -7, -1, 0, 1, 2, 7, top // 2, top - 7, top - 1]


def wrapped(number, bits=64):
    return (number + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def ceildiv(a, b):
    return -(-a // b)


def truncdiv(a, b):
    return a // b if (a < 0) == (b < 0) else ceildiv(a, b)


SIGNED = {
    **{f"{x}i": getattr(operator, x) for x in ("add", "sub", "mul", "xor")},
    "andi": operator.and_,
    "ori": operator.or_,
    "minsi": min,
    "maxsi": max,
    "divsi": truncdiv,
    "floordivsi": operator.floordiv,
    "ceildivsi": ceildiv,
    "remsi": lambda a, b: a - truncdiv(a, b) * b,
    "shli": operator.lshift,
    "shrsi": operator.rshift,
}
UNSIGNED = {
    "divui": operator.floordiv,
    "remui": operator.mod,
    "ceildivui": ceildiv,
    "minui": min,
    "maxui": max,
    "shrui": operator.rshift,
}
RELATIONS = [f"{sign}{x}" for sign in "su" for x in ("lt", "le", "gt", "ge")]
NAMES = [*SIGNED, *UNSIGNED]


def computed(name, a, b, bits=64):
    """None where MLIR leaves it undefined."""
    if a is None or b is None:
        return None
    if name in UNSIGNED or name[0] == "u":
        a, b = a % (1 << bits), b % (1 << bits)
    if name in RELATIONS:
        return int(getattr(operator, name[1:])(a, b))
    if "div" in name or "rem" in name:
        if b == 0 or (a, b) == (-(1 << bits - 1), -1):
            return None
    elif name.startswith("sh") and not 0 <= b < bits:
        return None
    return wrapped((SIGNED | UNSIGNED)[name](a, b), bits)


def operation(result, name, a, b, type_="index", dialect="arith"):
    if name in RELATIONS:
        cast = "index_castui" if type_ == "index" else "extui"
        test = f"{result}_is = arith.cmpi {name}, {a}, {b} : {type_}"
        return f"{test}\n{result} = arith.{cast} {result}_is : i1 to {type_}"
    if dialect == "index":
        return f"{result} = index.{name[:-1]} {a}, {b}"
    return f"{result} = arith.{name} {a}, {b} : {type_}"


def function(name, rows, type_="index"):
    """Row `n` is code that makes %r`n` of %a and %b. It is stored."""
    out = f"memref<{len(rows)}x{type_}>"
    lines = [f"func.func @{name}(%a: {type_}, %b: {type_}, %out: {out}) {{"]
    for n, row in enumerate(rows):
        lines += [row, f"affine.store %r{n}, %out[{n}] : {out}"]
    return "\n".join([*lines, "return", "}"])


def compare(module, name, rows, expected, type_="index", bits=64):
    """`expected` gives the value of each row for `a` and `b`."""
    out = np.zeros(len(rows), mlir.DTYPES[type_])
    for a, b in itertools.product(edges(bits), repeat=2):
        module.call(name, a, b, out)
        for row, found, wanted in zip(rows, out.tolist(), expected(a, b), strict=True):
            assert wanted is None or found == wanted, f"{row}\nfor {a} and {b}"


@pytest.mark.parametrize(
    ("type_", "bits", "dialect"),
    [("index", 64, "arith"), ("index", 64, "index"), *((f"i{n}", n, "arith") for n in (8, 32, 64))],
)
def test_each_operation_on_arguments_and_constants(tmp_path, type_, bits, dialect):
    constants = [*edges(bits)[:: 1 if type_ == "index" else 4], bits - 1]
    pairs = [("a", "b"), *(("a", n) for n in constants), *((n, "b") for n in constants[::3])]
    pairs += itertools.product(constants[::3], [-7, 7, edges(bits)[-1]])
    cases = list(itertools.product(NAMES + RELATIONS * (dialect == "arith"), pairs))

    def row(n, name, pair):
        operands = [f"%{x}" if isinstance(x, str) else f"%k{n}_{k}" for k, x in enumerate(pair)]
        named = zip(operands, pair, strict=True)
        lines = [f"{x} = arith.constant {k} : {type_}" for x, k in named if isinstance(k, int)]
        return "\n".join([*lines, operation(f"%r{n}", name, *operands, type_, dialect)])

    def expected(a, b):
        given = {"a": a, "b": b}
        return [computed(name, given.get(x, x), given.get(y, y), bits) for name, (x, y) in cases]

    rows = [row(n, *case) for n, case in enumerate(cases)]
    module = mlir.compiled(tmp_path, function("f", rows, type_))
    compare(module, "f", rows, expected, type_, bits)


@pytest.mark.parametrize("seed", range(3))
def test_chains_of_operations(tmp_path, seed):
    """The compiler rewrites these as polynomials, which must not assume that nothing wraps."""
    draw, constants = random.Random(seed), [1, 2, 3, 7, 8, -1, -5, 1 << 30, 1 << 40, MOST, LEAST]
    names = [*NAMES, *RELATIONS[::3], *["addi", "subi", "muli", "floordivsi", "ceildivsi"] * 2]
    steps, rows = [], []
    for n in range(400):
        earlier = ["a", "b", *(f"r{k}" for k in range(n - n % 8, n))]
        x, y = (
            draw.choice(earlier[-2:]),
            draw.choice([*earlier, f"k{n}", *[f"k{n}"] * len(earlier)]),
        )
        steps.append((draw.choice(names), x, y, draw.choice(constants)))
        constant = f"%k{n} = arith.constant {steps[-1][3]} : index\n"
        rows.append(constant + operation(f"%r{n}", steps[-1][0], f"%{x}", f"%{y}"))

    def expected(a, b):
        values = {"a": a, "b": b}
        for n, (name, x, y, constant) in enumerate(steps):
            values[f"r{n}"] = computed(name, values[x], values.get(y, constant))
            yield values[f"r{n}"]

    compare(mlir.compiled(tmp_path, function("f", rows)), "f", rows, expected)


def test_a_long_chain(tmp_path):
    steps = [("floordivsi", "%c"), ("addi", "%a"), ("minsi", "%b")] * 400
    lines = ["%c = arith.constant 3 : index", "%v0 = arith.addi %a, %b : index"]
    lines += [operation(f"%v{n + 1}", name, f"%v{n}", x) for n, (name, x) in enumerate(steps)]
    rows = ["\n".join([*lines, operation("%r0", "addi", f"%v{len(steps)}", "%c")])]

    def expected(a, b):
        value = wrapped(a + b)
        for name, x in steps:
            value = computed(name, value, {"%a": a, "%b": b, "%c": 3}[x])
        return [wrapped(value + 3)]

    compare(mlir.compiled(tmp_path, function("f", rows)), "f", ["the chain"], expected)


class Exact(int):
    """Its arithmetic raises where 64 bits would overflow. `@` is ceildiv."""

    def _checked(compute):
        def method(self, other):
            result = compute(int(self), int(other))
            if result != wrapped(result) or (compute in DIVISIONS and other <= 0):
                raise OverflowError
            return Exact(result)

        return method

    __add__, __sub__, __mul__ = map(_checked, (operator.add, operator.sub, operator.mul))
    __floordiv__, __mod__, __matmul__ = map(_checked, (operator.floordiv, operator.mod, ceildiv))


DIVISIONS = operator.floordiv, operator.mod, ceildiv
EXPRESSIONS = [
    f"{dividend} {name} {divisor}"
    for dividend in ("a", "(a - 1)", "(a + 6)", "(a - b)", "(a * 2 + b)", "(a floordiv 3)")
    for name in ("floordiv", "ceildiv", "mod")
    for divisor in (2, 7, 1 << 40, MOST, "b")
]


@pytest.mark.parametrize("target", ["cpu", "sm_80"])
def test_affine_expressions(tmp_path, target):
    rows = [
        f"%r{n} = affine.apply affine_map<(a)[b] -> ({each})>(%a)[%b]"
        for n, each in enumerate(EXPRESSIONS)
    ]
    launch = """%one = arith.constant 1 : index
    gpu.launch blocks(%bx, %by, %bz) in (%gx = %one, %gy = %one, %gz = %one)
               threads(%tx, %ty, %tz) in (%sx = %one, %sy = %one, %sz = %one) {"""
    text = function("f", rows).replace("{\n", f"{{\n{launch}\n", 1)
    text = text.replace("return", "gpu.terminator }\nreturn")

    def expected(a, b):
        for each in EXPRESSIONS:
            python = each.replace("floordiv", "//").replace("ceildiv", "@").replace("mod", "%")
            try:
                yield eval(python, {"a": Exact(a), "b": Exact(b)})
            except (OverflowError, ZeroDivisionError):
                yield None

    compare(mlir.compiled(tmp_path, text, target), "f", rows, expected)


LOOP = """func.func @NAME(%from: T, %to: T, %step: T) -> (T, T) {
  %zero = arith.constant 0 : T
  %one = arith.constant 1 : T
  %seven = arith.constant 7 : T
  %r:2 = LOOP iter_args(%n = %zero, %last = %zero) -> (T, T) SUFFIX {
    %more = arith.addi %n, %one : T
    DIALECT.yield %more, %i : T, T
  }
  return %r#0, %r#1 : T, T
}"""


def test_loops_whose_limits_are_far_apart(tmp_path):
    #: The loop, its type and bits, and its start and step if they are fixed.
    loops = [
        ("scf.for %i = %from to %to step %step", "index", 64, None, None),
        ("scf.for %i = %zero to %to step %step", "index", 64, 0, None),
        ("scf.for %i = %from to %to step %seven", "index", 64, None, 7),
        ("scf.for %i = %from to %to step %one", "index", 64, None, 1),
        ("scf.for %i = %seven to %to step %one", "index", 64, 7, 1),
        (f"affine.for %i = %from to %to step {1 << 62}", "index", 64, None, 1 << 62),
        (f"affine.for %i = -7 to %to step {MOST}", "index", 64, -7, MOST),
        *(
            (f"scf.for {sign} %i = %from to %to step %step", f"i{bits}", bits, None, None)
            for sign in ("", "unsigned")
            for bits in (8, 64)
        ),
    ]
    texts = [
        re.sub(r"\bT\b", type_, LOOP.replace("SUFFIX", f": {type_}" * (type_ != "index")))
        .replace("NAME", f"f{n}")
        .replace("LOOP", loop)
        .replace("DIALECT", loop.partition(".")[0])
        for n, (loop, type_, *_) in enumerate(loops)
    ]
    module = mlir.compiled(tmp_path, "\n".join(texts))
    for n, (loop, _, bits, start, step) in enumerate(loops):
        for given in itertools.product(edges(bits), edges(bits), edges(bits)[-6:]):
            a, b, by = (x % (1 << bits) if "unsigned" in loop else x for x in given)
            passes = range(a if start is None else start, b, step or by)
            if not passes[1000:]:
                expected = [wrapped(x, bits) for x in (len(passes), passes[-1] if passes else 0)]
                assert list(module.call(f"f{n}", *given)) == expected, (loop, given)
