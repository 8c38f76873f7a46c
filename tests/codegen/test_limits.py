"""What a GPU cannot run is refused before LLVM sees it."""

import textwrap

import pytest

from treadle.codegen.lower import lower_to_llvm
from treadle.errors import ScheduleError
from treadle.ir.parser import parse
from treadle.targets import parse_target


def lower(body, target="gfx906", threads=64, scope="global"):
    text = f"@kernel(workgroup={threads})\n"
    text += f"def softmax(task: index, thread: index, x: {scope}_i64, n: index):\n"
    text += textwrap.indent(f'# from "model.py:7"\n{body}', "    ")
    return lower_to_llvm(parse(text)[0], parse_target(target), "default")


MFMA = "c: f32x4 = matrix_multiply('mfma_f32_16x16x4f32', {0}(1), {0}(1), f32x4(0))"


@pytest.mark.parametrize(
    ("body", "options", "message"),
    [
        ("a: shared_f32 = allocate(16385)", {}, "65600 bytes of shared memory.* is 65536"),
        ("a: shared_f32 = allocate(32768)", {"target": "sm_86"}, "the most is 101376"),
        ("barrier()", {"threads": 2048}, "2048 threads, but the most is 1024"),
        ("barrier()", {"target": "cpu"}, "only a GPU has"),
        ("barrier()", {"scope": "shared"}, "parameter x points to shared memory"),
        ("p: shared_i64 = reinterpret(x, shared_i64)", {}, "another address space"),
        ("call('puts', x)", {}, "cannot call a function"),
        ("v: f32 = intrinsic('llvm.nvvm.ex2.approx.f', f32, f32(1))", {}, "another kind of"),
        (MFMA.format("f32"), {}, "lacks the matrix instruction mfma_f32_16x16x4f32"),
        (MFMA.format("f16"), {"target": "gfx90a"}, "takes f32, f32, f32x4 in each lane"),
        (MFMA.format("f32"), {"target": "gfx90a", "threads": 32}, "needs whole waves"),
    ],
)
def test_refusal(body, options, message):
    with pytest.raises(ScheduleError, match=rf"(?s)kernel softmax \(from model.py:7\).*{message}"):
        lower(body, **options)


@pytest.mark.parametrize(
    "body",
    [
        "if index(thread) < index(n):\n  barrier()",
        "for i in range(thread):\n  barrier()",
        "t: index = load(x, thread)\nif index(t) < i64(3):\n  pass\nelse:\n  barrier()",
        "if index(thread) == i64(0):\n  return\nbarrier()",
        "for i in range(n):\n  barrier()\n  if index(thread) == index(i):\n    return",
        "v: mutable[i64] = i64(0)\nwhile v < i64(9):\n  barrier()\n  v = v + index(thread)",
        "v: mutable[bool] = bool(0)\nif index(thread) < i64(1):\n  v = bool(1)\nif v:\n  barrier()",
        "old: i64 = atomic('add', x, 0, i64(1))\nif old == i64(0):\n  barrier()",
    ],
)
def test_a_barrier_that_some_threads_miss(body):
    with pytest.raises(ScheduleError, match="Some threads may not reach it"):
        lower(body)


@pytest.mark.parametrize(
    "body",
    [
        "if index(task) < load(x, n):\n  barrier()",
        "for i in range(thread, thread + n):\n  barrier()",
        "if index(thread) < index(n):\n  store(x, thread, i64(0))\nbarrier()",
        "if index(task) == i64(0):\n  return\nbarrier()",
    ],
)
def test_a_barrier_that_all_threads_reach(body):
    assert "s.barrier" in lower(body)
