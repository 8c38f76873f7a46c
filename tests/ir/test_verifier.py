"""Each rule of the loop IR, broken once."""

import re

import pytest

from tests.support.loop_texts import PROGRAMS
from tests.support.loops import pointer
from treadle.errors import InternalError
from treadle.ir import expr as ex
from treadle.ir import nodes as ir
from treadle.ir.builder import Builder
from treadle.ir.parser import parse
from treadle.ir.verifier import verify, verify_calls


@pytest.mark.parametrize("name", PROGRAMS)
def test_valid_programs_pass(name):
    functions = parse(PROGRAMS[name])
    verify_calls(functions)
    for function in functions:
        verify(function)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("store(x, 0, f64(1))", "the value is f64, but must be f32"),
        ("store(v, 0, v)", "which is not a pointer"),
        ("store(x, 0, v, mask=boolx2(1))", "the mask is boolx2, but must be boolx4"),
        ("scatter(x, i32x4(0), v)", "the vector of offsets is i32x4, but must be i64x4"),
        ("v = v", "v is not mutable"),
        ("y: index = i32(1)", "the value is i32, but must be i64"),
        ("y: f32x4 = v + f32(1)", "an operand of add is f32, but must be f32x4"),
        ("y: f32x4 = v & v", "and is not defined for f32"),
        ("y: f32x4 = exp(v, v)", "no operation exp of 2 operands"),
        ("y: f32x4 = select(v, v, v)", "the condition is f32x4"),
        ("y: f32 = neg(x)", "must not be a pointer"),
        ("y: i32 = i32(0.5)", "0.5 is not a value of i32"),
        ("y: i32 = convert(v, i32)", "is i32, but must be i32x4"),
        ("y: i32 = reinterpret(v, i32)", "f32x4 and i32 differ in size"),
        ("y: f32x8 = splat(v, 8)", "the value to splat is f32x4"),
        ("y: f32 = shuffle(v, v, [8])", "have lanes 0 to 7"),
        ("y: f32 = reduce('sub', v)", "cannot be reduced by sub"),
        ("y: f32 = intrinsic('sinf', f32)", "not the name of an intrinsic"),
        ("y: global_f32 = allocate(4)", "needs a private or shared pointer"),
        ("y: f32 = atomic('load', x, 0)", "needs a 32- or 64-bit integer"),
        ("prefetch(x, 0, level=4)", "a cache level is 1, 2 or 3"),
        ("call(x)", "the address of the function is global_f32"),
        ("launch(x, 'k', 1, v, site=0)", "is f32x4, but must be i64"),
        (f"store(x, {2**63}, f32(1))", f"{2**63} in an index does not fit"),
        ("return v", "the function returns None, not f32x4"),
    ],
)
def test_a_broken_rule_is_shown_with_its_statement(line, message):
    [function] = parse(f'def f(x: global_f32, v: f32x4):\n    # from "Add"\n    {line}')
    with pytest.raises(InternalError, match=rf"f \(from Add\): .*{re.escape(message)}") as raised:
        verify(function)
    assert str(raised.value).endswith(f"\n  {line}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("@kernel\ndef f(task: index): pass", "first two parameters must be symbols"),
        ("@kernel\ndef f(a: index, b: index, c: f32): pass", "must be pointers and symbols"),
        ("@named('llvm.f')\ndef f(): pass", "cannot be named"),
        ("def f(c: bool) -> bool:\n  if c: return c", "can end without returning"),
        ("def f(c: i32):\n  while c: pass", "the condition is i32"),
        ("def f(): pass\ndef f(): pass", "another function has the same name"),
        ("def f(): call('f', i32(0))", "takes 0 arguments, not 1"),
        ("def f(n: index): call('f', i32(0))", "the argument for n is i32"),
        ("def f(): y: i32 = call('f')", "returns None, not i32"),
        ("def f(): launch(i64(0), 'f', 1, site=0)", "there is no kernel f"),
        ("@kernel\ndef f(a: index, b: index): call('f')", "only a launch can run"),
    ],
)
def test_signatures_are_checked(text, message):
    functions = parse(text)
    with pytest.raises(InternalError, match=message):
        verify(functions[0])
        verify_calls(functions)


def test_definitions_end_with_their_block():
    b, x = Builder(), pointer("x")
    with b.loop("i", 4) as i:
        value = b.let(ex.load(x, i))
    [loop] = b.finish()
    for body, message in [
        ((loop, ir.Store(x, 0, value)), "value is not defined here"),
        ((loop, ir.Prefetch(x, i + 1, 1)), "i is not defined here"),
        ((ir.For(i, 0, 4, loop.body * 2),), "value is already defined"),
    ]:
        with pytest.raises(InternalError, match=message):
            verify(ir.Function("f", (x,), body))
