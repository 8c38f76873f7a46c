"""An access out of bounds is an error with its line, and touches nothing."""

import itertools
import random
import re

import numpy as np
import pytest

import treadle
from tests.support import mlir
from tests.support.linear import linear
from treadle.ir import nodes as ir
from treadle.ir import traverse

TEXT = (mlir.PROGRAMS / "bounds.mlir").read_text()
LINES = {x.partition(" // ")[2]: n for n, x in enumerate(TEXT.split("\n"), 1)}
LEAST, MOST = -(1 << 63), (1 << 63) - 1


@pytest.fixture(scope="module", params=["cpu", "gfx906", "sm_80", "ve"])
def module(request, tmp_path_factory):
    return mlir.compiled(tmp_path_factory.mktemp("bounds"), TEXT, request.param)


def fails(module, line, *call, saying=""):
    with pytest.raises(treadle.InputError, match=rf"^k\.mlir:{LINES[line]}:\d+: .*{saying}"):
        module.call(*call)


def numbers(*values):
    return np.array(values, np.int32)


@pytest.fixture
def x():
    """Four zeros, in the middle of memory that must stay as it is."""
    memory = np.zeros(204, np.int32)
    yield memory[100:104]
    assert not memory[:100].any() and not memory[104:].any()


def test_single_accesses(module, x):
    for i in (-1, 4, 1 << 32, 1 << 62, LEAST, MOST):
        fails(module, "load", "load", x, i, saying=f"index 0 is {i}, and that axis has size 4")
        fails(module, "store", "store", x.reshape(2, 2), i, 0, saying="index 0")
        fails(module, "alloca", "local", i, 9)
    fails(module, "load", "load", x[:0], 0)
    fails(module, "store", "store", x.reshape(2, 2), 0, 1, saying="index 1 is 2")
    fails(module, "store", "store", x.reshape(2, 2), 0, MOST)
    fails(module, "either", "either", x, x[:2], False, 3, saying="size 2")
    fails(module, "heap", "local", 3, 3)
    fails(module, "size", "local", 0, -2)
    fails(module, "base", "base", x[:0])
    fails(module, "dim", "dim", x.reshape(2, 2), 2)
    with pytest.raises(treadle.Error, match="out of memory"):
        module.call("local", 0, 1 << 32)
    module.call("store", x.reshape(2, 2), 1, 0)
    assert module.call("load", x, 3) == module.call("either", x, x[:2], True, 3) == 1


def test_loops(module, x):
    for limits in [(0, 5, 1), (-1, 4, 1), (0, MOST, 1), (LEAST, 4, 1), (0, MOST, 1 << 62)]:
        fails(module, "fill", "fill", x, *limits)
    fails(module, "step", "fill", x, 0, 4, 0)
    x[:] = 0
    fails(module, "search", "search", x, saying="is 4")
    for limits in [(9, 9, 1), (MOST, -2, 1), (1, LEAST, 1), (3, MOST, MOST), (1, 5, 4)]:
        module.call("fill", x, *limits)
    assert x.tolist() == [0, 1, 0, 1]


def test_indices_that_are_data(module, x):
    places = np.full(70_000 if module.target.name == "cpu" else 300, 2, np.int32)
    module.call("scatter", x, places[:1])
    assert x.tolist() == [0, 0, 2, 0]
    places = np.arange(places.size, dtype=np.int32)
    places[-7] = -3
    fails(module, "scatter", "scatter", np.zeros_like(places), places, saying="is -3")


def test_views(module, x):
    y = numbers(0, 0)
    for start, step in [(3, 1), (-1, 1), (0, 4), (0, -1), (4, -1), (1, MOST), (1, LEAST)]:
        fails(module, "subview", "subview", x, y, start, 2, step)
        fails(module, "layout", "reinterpret", x, start, 2, step)
    fails(module, "subview", "subview", x, y, 0, -1, 1)
    fails(module, "layout", "reinterpret", x, 0, (1 << 32) + 1, 1 << 32)
    fails(module, "copy", "subview", x, y, 0, 3, 1)
    for sizes in [(2, 3), (-2, -2), (4, (1 << 62) + 1)]:
        fails(module, "expand", "expand", x, *sizes)
    fails(module, "collapse", "collapse", np.zeros((2, 3), np.int32)[:, :2])
    fails(module, "linalg", "reverse", x[:3], y, saying="is 3")
    module.call("expand", x, 2, 2)
    module.call("subview", x, y[:0], 4, 0, 1)
    module.call("reinterpret", x, 3, 2, -3)
    module.call("subview", x, y, 3, 2, -1)
    assert x.tolist() == [1, 0, 0, 1] and y.tolist() == [1, 0]
    module.call("collapse", x.reshape(2, 2))
    assert x.all()


def test_kernels(module, x):
    fails(module, "kernel", "kernel", x, 5, saying="is 4")
    fails(module, "launch", "kernel", x, MOST)
    module.call("kernel", x, 4)
    assert x.all()
    x[:] = 1, 2, 1 << 30, 0
    fails(module, "shared", "permute", x, 4, saying=f"is {1 << 30}")
    x[:] = 1, 2, 0, 0
    fails(module, "before", "permute", x[:3], 4)
    x[:] = 1, 2, 0, 9
    module.call("permute", x, 3)
    assert x.tolist() == [2, 0, 1, 9]


def test_recursion(module, x):
    fails(module, "callee", "recurse", x, 4, 3)
    if module.target.name != "ve":
        fails(module, "recursion", "recurse", x, 0, 10**9, saying="too deeply")
    assert module.call("recurse", numbers(7), 0, 1000) == 7


def test_memory_that_was_freed(module):
    assert module.call("free", False, False, 5) == 32
    assert module.call("free", False, True, 0) == 1
    fails(module, "freed", "free", False, True, 2)
    fails(module, "freed", "free", True, True, 0)
    fails(module, "twice", "free", True, False, 3)


def test_checks_can_be_turned_off(tmp_path):
    text, memory = TEXT[: TEXT.index("func.func @store")], numbers(1, 2, 3)
    assert mlir.compiled(tmp_path, text, bounds_checks=False).call("load", memory[:1], 2) == 3
    fails(mlir.compiled(tmp_path, text), "load", "load", memory[:1], 2)
    with pytest.raises(treadle.InputError, match="only MLIR's"):
        treadle.compile(linear(), bounds_checks=False)


def fast_kernels(text, target="cpu"):
    """Those with no check. On a CPU, their stores must be vectors."""
    kernels = [each for each in mlir.translated(text, target).functions if each.is_kernel]
    inside = [list(traverse.statements(each.body)) for each in kernels]
    return [
        each
        for each in inside
        if not any(isinstance(x, ir.Atomic) for x in each)
        and (
            target != "cpu" or any(isinstance(x, ir.Store) and x.value.type.lanes > 1 for x in each)
        )
    ]


@pytest.mark.parametrize("name", ["median.mlir", "tiled_matmul.mlir"])
@pytest.mark.parametrize("target", ["cpu", "gfx906"])
def test_what_is_proved_has_no_check(name, target):
    assert mlir.translated((mlir.EXAMPLES / name).read_text(), target).checks == ()


STENCIL = """func.func @f(%x: memref<?x?xf32>, %y: memref<?x?xf32>, %m: index, %n: index) {
  affine.for %i = 1 to %m { affine.for %j = 1 to %n {
    %v = affine.load %x[%i - 1, %j + 1] : memref<?x?xf32>
    affine.store %v, %y[%i, %j] : memref<?x?xf32>
  }}
  return
}"""


@pytest.mark.parametrize("target", ["cpu", "gfx906"])
def test_checks_leave_loops_and_kernels(target):
    kernel = TEXT[TEXT.index("func.func @kernel") : TEXT.index("func.func @permute")]
    triangle = STENCIL.replace("%j = 1", "%j = affine_map<(i) -> (i + 1)>(%i)")
    tiled = mlir.optimized(STENCIL, "--affine-loop-tile=tile-size=32")
    for text in (STENCIL, triangle, tiled, kernel.replace("!row", "memref<?xi32>")):
        assert len(fast_kernels(text, target)) == 1, text


def random_nest(name, draw):
    """Two loops around a guarded store, as MLIR and as the Python that yields its subscripts."""

    def expression(names, depth):
        if not depth:
            return draw.choice([*names, *names, str(draw.randint(0, 5))])
        left, number = expression(names, depth - 1), draw.randint(1, 4)
        right = expression(names, draw.randrange(depth))
        forms = "L + R", "L - R", "L + R", "L * K", "L floordiv K", "L ceildiv K", "L mod K"
        return (
            f"({draw.choice(forms)})".replace("K", str(number))
            .replace("R", right)
            .replace("L", left)
        )

    low, high, other = (expression("imn", draw.randint(0, 1)) for _ in range(3))
    guard, at = expression("ijmn", 2), expression("ijmn", draw.randint(1, 3))
    outer, inner, row = draw.randint(1, 3), draw.randint(1, 3), "memref<?xi32>"
    guard = draw.choice([guard, "0", at, f"n - {at}"])
    text = f"""func.func @{name}(%x: {row}, %m: index, %n: index) {{
      %one = arith.constant 1 : i32
      affine.for %i = {draw.choice(["0", "%m"])} to %n step {outer} {{
        affine.for %j = affine_map<(i)[m, n] -> ({low})>(%i)[%m, %n]
            to min affine_map<(i)[m, n] -> ({high} + 3, {other} + 4)>(%i)[%m, %n] step {inner} {{
          affine.if affine_set<(i, j)[m, n] : ({guard} >= 0)>(%i, %j)[%m, %n] {{
            %at = affine.apply affine_map<(i, j)[m, n] -> ({at})>(%i, %j)[%m, %n]
            memref.store %one, %x[%at] : {row}
      }}}}}}
      return
    }}"""
    start = "m" if "%i = %m" in text else "0"
    python = f"""[{at} for i in range({start}, n, {outer})
        for j in range({low}, min({high} + 3, {other} + 4), {inner}) if {guard} >= 0]"""
    python = python.replace("floordiv", "//").replace("mod", "%")
    return text, re.sub(r"ceildiv (\d)", r"// -\1 * -1", python)


@pytest.mark.parametrize("seed", range(2))
def test_random_nests_fail_just_where_python_is_out_of_bounds(tmp_path, seed):
    draw = random.Random(seed)
    nests = {f"f{n}": random_nest(f"f{n}", draw) for n in range(25)}
    module = mlir.compiled(tmp_path, "\n".join(text for text, _ in nests.values()))
    outcomes = set()
    for name, (text, python) in nests.items():
        for m, n in itertools.product([-3, 0, 1, 4], [-1, 1, 2, 7, 12]):
            places = eval(python, {"m": m, "n": n})
            for size in {max([0, *places]), max([0, *places]) + 1}:
                memory = np.zeros(size + 2000, np.int32)
                outcomes.add(is_inside := all(0 <= each < size for each in places))
                if is_inside:
                    module.call(name, memory[1000:-1000], m, n)
                    assert set(np.flatnonzero(memory) - 1000) == set(places), (text, m, n)
                else:
                    with pytest.raises(treadle.InputError, match="that axis has size"):
                        module.call(name, memory[1000:-1000], m, n)
                    assert not memory[:1000].any() and not memory[-1000:].any()
    assert outcomes == {False, True}
