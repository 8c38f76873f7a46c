"""Each refusal names the file, the line and the column, and shows the line."""

import numpy as np
import pytest

import treadle
from tests.support import mlir


def host(body, arguments="", results=""):
    return f"func.func @f({arguments}) {results} {{\n{body}\nreturn\n}}"


def kernel(body, helpers="", is_launched=True):
    launch = """
    func.func @main(%n: index) {
      gpu.launch_func @m::@k blocks in (%n, %n, %n) threads in (%n, %n, %n) args(%n : index)
      return
    }"""
    return f"""module attributes {{gpu.container_module}} {{ gpu.module @m {{ {helpers}
    gpu.func @k(%n: index) kernel {{\n{body}\ngpu.return }} }} {launch * is_launched} }}"""


CELL = "%cell = memref.alloca() : memref<f32>"
LEAK = f"func.func @leak() -> memref<f32> {{\n{CELL}\n»return %cell : memref<f32> }}"
MUTUAL = """func.func @a() { func.call @b() : () -> ()\nreturn }
func.func @b() {\n»func.call @a() : () -> ()\nreturn }"""
CARRIED = f"""%first = memref.alloca() : memref<f32>
%last = scf.for %i = %n to %n step %n iter_args(%old = %first) -> memref<f32> {{
{CELL}\n»scf.yield %cell : memref<f32>\n}}"""
IRREDUCIBLE = "cf.cond_br %c, ^a, ^b\n^a: »cf.br ^b\n^b: cf.cond_br %c, ^a, ^c\n^c:"
BEYOND = "affine.for %i = 1 to 6 step 2 {\n%a = »affine.load %x[%i * 2 - 1] : memref<9xi8> }"
TOO_WIDE = "%w = arith.constant 64 : i32\n%x, %y = »gpu.shuffle xor %w, %w, %w : i32"
CONSTANT = "memref.global constant @g : memref<i1> = dense<true>\n"

#: The place of the fault is marked.
CASES = [
    (host("%a = arith.constant 1 :»)"), "expected non-function type"),
    (host("%a = arith.addi »%b, %b : i32"), "undeclared SSA value"),
    (host("%a = »arith.addi %x, %x : f32", "%x: f32"), "must be signless-integer-like"),
    (
        host('%c = »complex.create %x, %x : complex<f32> loc("other.py":7:7)', "%x: f32"),
        "complex.create is not supported",
    ),
    (host("", "»%x: vector<[4]xf32>"), "the type vector<[4]xf32> is not supported"),
    (host("%a = »arith.constant 1 : i4"), "the type i4 is not supported"),
    (host("", "»%x: memref<4xf32, 9>"), "memory space of"),
    (host("", "»%x: memref<8xf32, affine_map<(i) -> (i mod 2, i floordiv 2)>>"), "the layout of"),
    (kernel("%a = »memref.alloca(%n) : memref<?xf32>"), "%a has a dynamic size"),
    (kernel("%a = »memref.alloca(%n) : memref<?xf32>", is_launched=False), "a dynamic size"),
    (kernel("%a = »memref.alloca() : memref<99999xf32>"), "399996 private bytes"),
    (kernel("%a = »memref.alloc() : memref<4xf32>"), "no heap"),
    (kernel("func.call @a() : () -> ()", MUTUAL), "@a is recursive"),
    (kernel("%a = func.call @leak() : () -> memref<f32>", LEAK), "a private pointer escapes"),
    (kernel(CARRIED), "a private pointer escapes"),
    (
        kernel(f"{CELL}\n%a = »memref.memory_space_cast %cell : memref<f32> to memref<f32, 1>"),
        "esc",
    ),
    (kernel("%a = »memref.alloca() : memref<memref<f32>>"), "escapes"),
    (kernel(TOO_WIDE), "64 wide, but a wave of sm_80 has 32"),
    (host("%x = »gpu.thread_id x"), "gpu.thread_id is in host code"),
    (host(BEYOND, "%x: memref<9xi8>"), "index 0 reaches 9, and that axis has size 9"),
    (host(IRREDUCIBLE, "%c: i1"), "irreducible"),
    ("func.func private @g()\n" + host("»func.call @g() : () -> ()"), "@g has no body"),
    (host("»memref.dealloc %x : memref<f32>", "%x: memref<f32>"), "frees an argument"),
    (
        "»func.func @f(%x: memref<f32>) -> memref<f32> { return %x : memref<f32> }",
        "returns a memref",
    ),
    (
        CONSTANT
        + host(
            "%g = memref.get_global @g : memref<i1>\n»memref.store %x, %g[] : memref<i1>", "%x: i1"
        ),
        "writes to a constant",
    ),
    ("»", "no function to call"),
]


@pytest.mark.parametrize(("marked", "cause"), CASES, ids=[cause for _, cause in CASES])
def test_a_refusal_points_at_its_place(marked, cause):
    before, text = marked.partition("»")[0].split("\n"), marked.replace("»", "")
    with pytest.raises(treadle.ModelError) as raised:
        mlir.translated(text, "sm_80")
    first, line, caret, remedy = str(raised.value).split("\n")
    assert first.startswith(f"k.mlir:{len(before)}:{len(before[-1]) + 1}: ") and cause in first
    assert line.strip() == text.split("\n")[len(before) - 1].strip()
    assert line[: caret.index("^")].strip() == before[-1].strip() and remedy.strip()


def test_checks_at_run_time(tmp_path):
    copy = "memref.copy %x, %y : memref<?xi8> to memref<?xi8>"
    text = host(f'cf.assert %ok, "not ok"\n{copy}', "%x: memref<?xi8>, %y: memref<?xi8>, %ok: i1")
    module, x = mlir.compiled(tmp_path, text), np.ones(4, np.int8)
    with pytest.raises(treadle.InputError, match=r"k\.mlir:2:1: an assertion failed: not ok"):
        module.call("f", x, x.copy(), False)
    with pytest.raises(treadle.InputError, match=r":3:1: size 0 .* is 3, but must be 4"):
        module.call("f", x, x[:3].copy(), True)
    with pytest.raises(treadle.InputError, match="x and y overlap, and y is written"):
        module.call("f", x, x, True)


def test_files_and_options_that_do_not_suit(tmp_path):
    with pytest.raises(treadle.ModelError, match="No such file"):
        treadle.compile(tmp_path / "absent.mlir")
    with pytest.raises(treadle.ModelError, match="it is bytecode"):
        (tmp_path / "b.mlir").write_bytes(b"ML\xefR\x01")
        treadle.compile(tmp_path / "b.mlir")
    with pytest.raises(treadle.InputError, match="cannot have input shapes"):
        mlir.compiled(tmp_path, host(""), input_shapes={"x": [1]})
