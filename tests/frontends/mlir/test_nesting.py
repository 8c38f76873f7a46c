"""Text of any depth is compiled or refused. MLIR's own parser would crash on it."""

import numpy as np
import pytest

import treadle
from tests.support import mlir

DEEP = 20_000


def function(body="", arguments="", attributes=""):
    header = f"func.func @f(%c: i1, %n: index, %x: memref<?xi64>{arguments})"
    return f"{header} attributes {{{attributes}}} {{\n{body}\nreturn\n}}\n"


def applied(expression):
    return function(f"%r = affine.apply affine_map<(i) -> ({expression})>(%n)")


def aliases(first, later, count):
    lines = [later.replace("NEW", str(n + 1)).replace("OLD", str(n)) for n in range(count)]
    return "\n".join([first, *lines, ""])


TOO_DEEP = {
    "regions": function("scf.if %c {\n" * 3000 + "}" * 3000),
    "unclosed": function("scf.if %c {\n" * DEEP),
    "generic": '"builtin.module"() ({' * DEEP + "}) : () -> ()" * DEEP,
    "modules": "module {" * DEEP + "}" * DEEP,
    "tuples": function(arguments=", %t: " + "tuple<" * DEEP + ">" * DEEP),
    "functions": function(arguments=", %t: " + "(" * DEEP + ") -> i1" * DEEP),
    "arrays": function(attributes="a = " + "[" * DEEP + "]" * DEEP),
    "dictionaries": function(attributes="a = {" * DEEP + "}" * DEEP),
    "elements": function(attributes=f"a = dense<{'[' * DEEP}1{']' * DEEP}> : tensor<1xi8>"),
    "parentheses": applied("(" * DEEP + "i" + ")" * DEEP),
    "signs": applied("-" * DEEP + "i"),
    "quotients": applied("i" + " floordiv 3 + i" * DEEP),
    "left": applied("(" * 100 + "i" + (" mod 7 + i" * 300 + ")") * 100),
    "right": applied(("i mod 7 + " * 300 + "(") * 100 + "i" + ")" * 100),
    "subscripts": function(f"%r = affine.load %x[%n{' mod 7 + %n' * DEEP}] : memref<?xi64>"),
    "type aliases": aliases("!t0 = i1", "!tNEW = tuple<!tOLD>", DEEP) + function(),
    "attribute aliases": aliases("#a0 = 1", "#aNEW = {a = #aOLD}", DEEP) + function(),
    "what Python cannot follow": function("scf.if %c {\n" * 900 + "}" * 900),
}


@pytest.mark.parametrize("kind", TOO_DEEP)
def test_every_kind_of_nesting_is_refused(kind):
    with pytest.raises(treadle.ModelError, match=r"k\.mlir:\d+:\d+: .* nest too deeply"):
        mlir.translated(TOO_DEEP[kind])


def test_aliases_that_double():
    text = aliases("!t0 = i1", "!tNEW = tuple<!tOLD, !tOLD>", 60) + function("", ", %t: !t60")
    with pytest.raises(treadle.ModelError, match="too long when written out"):
        mlir.translated(text)


def test_long_flat_text_is_not_deep():
    numbers = ", ".join(["-1.0e-3"] * 2000)
    text = "#set = affine_set<(i) : (i - 1 >= 0, i <= 9)>\n!row = memref<1xi8>\n"
    text += f"// {'(' * 2000}\nmemref.global @all : memref<2000xf32> = dense<[{numbers}]>\n"
    text += "".join(f"memref.global @g{n} : !row = dense<-1>\n" for n in range(1100))
    text += "".join(f"memref.global @h{n} : memref<i8> = dense<-1>\n" for n in range(1100))
    text += "".join(f"func.func private @p{n}(!row)\n" for n in range(1100))
    place = "loc(" + "callsite(unknown at " * DEEP + "unknown" + ")" * (DEEP + 1)
    body = f'cf.assert %c, "{"[" * 2000}" {place}\n' + "affine.if #set(%n) {}\n" * 1100
    assert [each.name for each in mlir.translated(text + function(body)).exports] == ["f"]


@pytest.mark.parametrize("depth", [40, 120, 200, 280])
def test_what_is_not_refused_runs(tmp_path, depth):
    store = "%one = arith.constant 1 : i64\nmemref.store %one, %x[%n] : memref<?xi64>"
    x = np.zeros(3, np.int64)
    try:
        module = mlir.compiled(tmp_path, function("scf.if %c {\n" * depth + store + "}" * depth))
    except treadle.ModelError as error:
        assert depth > 40 and "nest too deeply" in str(error)
    else:
        module.call("f", True, 1, x)
        assert x.tolist() == [0, 1, 0]
