"""Device kernels: their meaning in the simulator, and their code as the vendors' tools read it."""

import functools
import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import treadle
from tests.codegen.test_operations import assert_same, samples
from tests.support import hardware, needs
from tests.support.graphs import kernel_of
from tests.support.loops import elementwise
from tests.support.simulated import simulate
from treadle import te
from treadle.codegen.backend import compile_function
from treadle.errors import InternalError, TargetError
from treadle.ir import expr as ex
from treadle.ir import meanings
from treadle.ir.dtypes import DType
from treadle.ir.index import Symbol
from treadle.ir.interpreter import Interpreter
from treadle.ir.operations import OPERATIONS
from treadle.ir.parser import parse
from treadle.ir.text import show
from treadle.objects import lld
from treadle.reports.resources import find_ptxas, resources_of
from treadle.targets import parse_target
from treadle.targets.gpus import CHIPS

AMD_CHIPS = [chip for chip in CHIPS if chip.startswith("gfx")]

#: Every kind of memory and of access, with indices on both sides of zero and beyond 32 bits.
[EVERYTHING] = parse("""
@kernel(workgroup=128)
def k(task: index[0, 2], thread: index, x: global_f32, out: global_f32, sums: global_i32, n: index):
    tile: shared_f32 = allocate(512)
    own: private_f32 = allocate(6)
    store(tile, thread * 4, load(x, task * 512 + thread * 4, 4, mask=index(thread) < index(n)))
    barrier()
    for i in range(6):
        store(own, i, load(tile, (thread * 7 - i * 130) % 512))
    other: f32 = exchange(load(own, (n + thread) % 6), (thread + 5) % 32)
    tail: f32x3 = load(x, thread // 3, 3, mask=active(n - thread, 3))
    far: f32x3 = gather(x, ramp((thread * 8589934592 + n * 17179869184) // 8589934593, 2, 3))
    scatter(out, ramp(task * 384 + thread, 128, 3), tail + far + splat(other, 3))
    old: i32 = atomic('add', sums, thread % 2, convert(index((thread - 40) // 7), i32))
""")


def tool_output(name, *arguments, code):
    command = [needs.tool(f"{name}-22", "llvm-22"), *arguments, "-"]
    return subprocess.run(command, input=code, capture_output=True, check=True).stdout.decode()


@functools.cache
def arithmetic(dtype):
    """A kernel with every operation and conversion of a dtype, and the meaning of each."""
    names = [name for name, each in OPERATIONS.items() if dtype in each.dtypes and each.arity < 3]
    cases = [
        (lambda *xs, n=name, m=module: m.apply(n, *xs[: OPERATIONS[n].arity]))
        for name in names
        for module in (ex, meanings)
    ]
    for to in DType:
        cases += [lambda a, _, t=to: ex.convert(a, t), lambda a, _, t=to: meanings.cast(a, t)]
    function = elementwise(cases[::2], [dtype, dtype], 1)
    parameters = Symbol("task"), Symbol("thread"), *function.parameters
    kernel = replace(function, parameters=parameters, is_kernel=True, workgroup=1)
    return kernel, dict(zip([*names, *DType], cases[1::2], strict=True))


@pytest.mark.parametrize("target", ["gfx906", "gfx1100:wavefrontsize64+", "sm_80"])
def test_the_simulator_agrees_with_the_interpreter(target):
    x = np.random.default_rng(0).random(1536, np.float32)
    found, expected = ([np.zeros(1152, np.float32), np.zeros(2, np.int32)] for _ in range(2))
    simulate(EVERYTHING, 3, x, *found, 50, target=target, checks=True)
    interpreter = Interpreter([EVERYTHING], wave_size=hardware.target_for(target).wave_size)
    for task in range(3):
        interpreter.call("k", task, 0, x, *expected, 50)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_the_interpreter_finds_a_barrier_that_some_threads_miss():
    text = "@kernel(workgroup=4)\ndef k(a: index, t: index):\n for i in range(t):\n  barrier()"
    with pytest.raises(InternalError, match="waits here for threads that never come"):
        Interpreter(parse(text)).call("k", 0, 0)


def test_the_text_of_a_kernel_and_its_launch_parses_back():
    text = show(EVERYTHING) + (
        "\n\ndef host(c: global_i64, n: index):\n"
        "    launch(c, 'k', 3, c, index(n), site=0, extents=[n * 4])\n"
        "    d: f32x4 = matrix_multiply('mfma', f32(1), f32(2), f32x4(0))\n"
    )
    assert show(parse(text)) == text


@pytest.mark.parametrize("dtype", DType, ids=str)
def test_exchange_of_every_dtype(dtype):
    [kernel] = parse(f"""
@kernel(workgroup=32)
def k(task: index, thread: index, x: global_{dtype}):
    other: {dtype} = exchange(load(x, thread), 31 - thread)
    store(x, thread, other)
""")
    for target in ("gfx1100", "sm_75"):
        before = np.resize(samples(dtype), 32)
        simulate(kernel, 1, after := before.copy(), target=target)
        assert after.tobytes() == before[::-1].tobytes()


@pytest.mark.parametrize(
    ("dtype", "target"),
    [("f32", "gfx906"), ("f64", "sm_75"), ("f16", "sm_80"), ("bf16", "gfx1201"), ("i64", "gfx900")],
)
def test_arithmetic_needs_no_device_library(dtype, target):
    kernel, expected = arithmetic(DType[dtype])
    a, b = (grid.ravel() for grid in np.meshgrid(*[samples(DType[dtype])] * 2))
    outputs = [np.zeros(len(a), each.type.dtype.numpy) for each in kernel.parameters[5:]]
    simulate(kernel, 1, len(a), a, b, *outputs, target=target)
    x = meanings.cast(a, DType.f64)
    # At minus infinity GELU's formula gives NaN, and the quick form gives its limit.
    domains = {"exp_flush": x <= 0, "gelu": x != -np.inf, "gelu_tanh": x != -np.inf}
    for (name, meaning), found in zip(expected.items(), outputs, strict=True):
        if name not in OPERATIONS or not OPERATIONS[name].approximate:
            assert_same(found, meaning(a, b), name)
        else:
            ours, theirs = (meanings.cast(each, DType.f64) for each in (found, meaning(a, b)))
            defined, atol = domains.get(name, ...), 3e-6 if name == "gelu_tanh" else 1e-7
            np.testing.assert_allclose(
                ours[defined], theirs[defined], rtol=32.0**-a.itemsize * 8, atol=atol, err_msg=name
            )
    # The linker refuses a code object that needs anything else.
    assert b".extern" not in kernel_of(kernel, parse_target(target), back_end=True).code


@pytest.mark.parametrize("chip", [*AMD_CHIPS, "gfx90a:sramecc+:xnack-", "gfx1100:wavefrontsize64+"])
def test_llvm_reads_the_code_object(chip):
    target = parse_target(chip)
    kernel = kernel_of(EVERYTHING, target, back_end=True)
    assert "addrspace(5)" in kernel.llvm_ir
    facts = tool_output("llvm-readelf", "--file-header", "--notes", code=kernel.code)
    assert re.search(r"ABI Version: +3\n +Type: +DYN", facts), "a code object of version 5"
    target_id = chip.removesuffix(":wavefrontsize64+")
    assert re.search(rf"amdhsa--{re.escape(target_id)}'?\n", facts) and "hidden_" not in facts
    assert re.search(rf"wavefront_size: +{target.gpu.wave_size}", facts)
    assembly = tool_output("llvm-objdump", "-d", code=kernel.code)
    for instruction in (
        "(global|flat)_load_(dwordx4|b128)",
        "s_barrier",
        "ds_bpermute",
        "atomic_add",
    ):
        assert re.search(instruction, assembly)
    resources = resources_of(kernel, target)
    assert resources.registers == int(re.search(r"\.vgpr_count: +(\d+)", facts)[1])
    assert resources.shared_bytes >= 2048 and resources.spills == 0 < resources.occupancy <= 1


@pytest.mark.parametrize("chip", [chip for chip in CHIPS if "sm_" in chip])
def test_ptxas_accepts_the_ptx(chip):
    find_ptxas() or needs.missing("needs ptxas (pip install nvidia-cuda-nvcc)")
    kernel = kernel_of(EVERYTHING, parse_target(chip), back_end=True)
    assert re.search(rb"ld\.global\.v(4|2\.b64)", kernel.code)
    resources = resources_of(kernel, parse_target(chip))
    assert (resources.shared_bytes, resources.spills) == (2048, 0) and resources.registers > 0


def test_bounds_give_32_bit_indices():
    text = """
@kernel(workgroup=64)
def k(task: {}, thread: index, x: global_f32):
    store(x, (task * 64 + thread) // 7, f32(0))
"""
    for bounds, type_ in [("index[0, 999]", "i32"), ("index", "i64")]:
        compiled = compile_function(parse(text.format(bounds))[0], parse_target("gfx906"))
        assert f"udiv {type_}" in compiled.llvm_ir


def test_a_symbol_that_is_defined_twice_has_the_range_of_each_place():
    [kernel] = parse("""
@kernel(workgroup=2)
def k(task: index, thread: index, x: global_i64):
    if bool(1):
        i: index = index(thread)
        store(x, thread, index(i // 3))
""")
    [first] = kernel.body
    define, store = first.then
    far = replace(define, value=ex.as_expr(kernel.parameters[1] + (3 << 40)))
    x = np.zeros(2, np.int64)
    simulate(replace(kernel, body=(first, replace(first, then=(far, store)))), 1, x)
    assert x.tolist() == [1 << 40] * 2


@pytest.mark.parametrize("chip", ["gfx906", "gfx90a", "gfx1100"])
def test_products_of_halves_keep_subnormal_numbers(chip):
    """The simulator runs the multiply-adds, and cannot tell if LLVM makes a v_dot2 of them."""
    a, b = (te.placeholder((64, 2), "float16", name) for name in "ab")
    c = te.placeholder((64,), name="c")

    def term(i, k):
        return a[i, k].astype("float32") * b[i, k].astype("float32")

    d = te.compute((64,), lambda i: c[i] + term(i, 0) + term(i, 1), name="d")
    function = treadle.build(te.create_schedule(d.op), [a, b, c, d], target=chip, device="sim")
    assembly = function.get_source("asm")
    assert "v_dot2" not in assembly and "v_fma" in assembly


def test_with_no_linker_the_remedy_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(lld.importlib.util, "find_spec", lambda name: None)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    with pytest.raises(TargetError, match="pip install ziglang"):
        lld.find_linker()
    (linker := tmp_path / "llvm/bin/ld.lld").parent.mkdir(parents=True)
    linker.write_text("#!/bin/sh\necho too old >&2; exit 1")
    linker.chmod(0o755)
    with pytest.raises(TargetError, match="could not link a kernel: too old"):
        lld.link_shared(lld.find_linker(), b"")
