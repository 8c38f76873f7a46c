"""Any vector, dtype and operation compiles for every CPU, and needs no library."""

import re
from dataclasses import replace

import numpy as np
import pytest

from tests.codegen.test_operations import samples
from tests.support import networks
from tests.support.graphs import artifact_of, assert_close
from tests.support.loop_texts import PROGRAMS, SIZE
from tests.support.loops import elementwise, pointer
from tests.support.native import Native, serial_context
from tests.support.processors import LEVELS
from treadle.codegen.lower import lower_to_llvm
from treadle.codegen.workers import Workers
from treadle.ir import expr as ex
from treadle.ir import meanings
from treadle.ir import nodes as ir
from treadle.ir.builder import Builder
from treadle.ir.dtypes import DType
from treadle.ir.index import Symbol
from treadle.ir.interpreter import Interpreter
from treadle.ir.operations import OPERATIONS
from treadle.ir.parser import parse
from treadle.module import Module
from treadle.objects.elf import ObjectFile
from treadle.plan.program import plan
from treadle.targets import parse_target

OLDEST_X86 = "llvm -mtriple=x86_64-linux-gnu"
TARGETS = [OLDEST_X86, "x86-64-v3", "x86-64-v4", "aarch64", "riscv64", "llvm -mcpu=sifive-u74"]
SCALAR = replace(parse_target("cpu"), most_lanes=1, vector_bytes=16)


def mixture(rng, dtype, lanes):
    """`run(count, x, y)`: a few operations, a conversion, and each kind of access and shuffle."""
    b, count, x, y = Builder("mixture"), Symbol("count"), pointer("x", dtype), pointer("y", dtype)
    mask = ir.ActiveLanes(ir.Type(DType.bool_, lanes), count)
    strided = ir.FromIndex(ir.Type(DType.i64, lanes), 1, int(rng.integers(2, 4)))
    first = b.let(ex.load(x, 0, lanes, mask))
    second = b.let(ir.Load(ir.Type(dtype, lanes), x, strided, mask if rng.integers(2) else None))
    names = [n for n, each in OPERATIONS.items() if dtype in each.dtypes and each.arity < 3]
    for name in rng.choice(names, 2):
        result = ex.apply(str(name), *(first, second)[: OPERATIONS[name].arity])
        second = b.let(ex.convert(result, dtype))
    converted = ex.convert(ex.convert(second, rng.choice(list(DType))), dtype)
    mixed = b.let(ex.shuffle(converted, first, tuple(rng.integers(0, 2 * lanes, lanes).tolist())))
    b.store(y, 0, mixed, mask)
    b.add(ir.Store(ex.address(y, lanes), strided, second, mask))
    b.store(y, 0, ex.reduce_lanes("max", first))
    return ir.Function("run", (count, x, y), b.finish())


def test_every_target_compiles_any_vector():
    rng = np.random.default_rng(0)
    with Workers(1) as workers:
        for target in TARGETS:
            dtypes = rng.choice(list(DType), 4, replace=False)
            lengths = 1, rng.integers(2, 17), rng.integers(17, 65), rng.integers(65, 130)
            functions = [
                mixture(rng, *each) for each in zip(dtypes, map(int, lengths), strict=True)
            ]
            for each in workers.submit(functions, parse_target(target), "default").result():
                symbols = ObjectFile(each.code).symbols()
                assert [s.name for s in symbols if s.is_global and not s.section] == []


@pytest.mark.parametrize(("dtype", "lanes"), [(DType.i32, 600), (DType.u8, 65), (DType.i64, 129)])
def test_long_vectors_keep_their_meaning(dtype, lanes):
    rng = np.random.default_rng(lanes)
    function = mixture(rng, dtype, lanes)
    native, x = Native([function]), rng.integers(0, 100, 4 * lanes).astype(dtype.numpy)
    for count in (0, 64, lanes - 1, lanes):
        found, expected = np.zeros((2, 5 * lanes), dtype.numpy)
        native.call("run", count, x, found)
        Interpreter([function]).call("run", count, x, expected)
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("most_lanes", [1, 3])
@pytest.mark.parametrize("name", PROGRAMS)
def test_split_programs_agree_with_the_interpreter(name, most_lanes):
    functions = parse(PROGRAMS[name])
    native = Native(functions, replace(SCALAR, most_lanes=most_lanes), "strict")
    x = np.random.default_rng(0).normal(0, 3, SIZE).astype(np.float32)
    for n in (0, 1, 7, 20):
        found, expected = np.full((2, SIZE), -1.0)
        native.call("run", serial_context(), n, x, found)
        Interpreter(functions).call("run", serial_context(), n, x, expected)
        np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_a_vector_is_read_before_any_piece_of_it_is_stored():
    b, x = Builder(), pointer("x")
    turning = b.variable(ex.load(x, 0, 4))
    b.assign(turning, ex.shuffle(turning, turning, (3, 0, 1, 2)))
    b.store(x, 0, turning)
    b.store(x, 1, ex.load(x, 0, 4))
    found = np.arange(5, dtype=np.float32)
    Native([ir.Function("run", (x,), b.finish())], SCALAR).call("run", found)
    assert found.tolist() == [3, 3, 0, 1, 2]


@pytest.mark.parametrize("dtype", [DType.f32, DType.f64], ids=str)
def test_rounding_without_an_instruction_for_it(dtype):
    names = "round", "floor", "ceil", "trunc"
    near_limits = [2**23 - 0.5, 2**23 + 1, 2**52 - 0.5, 2**52 + 1, 0.3]
    x = np.concatenate([samples(dtype), near_limits]).astype(dtype.numpy)
    x = np.concatenate([x, -x])
    function = elementwise([lambda v, n=name: ex.apply(n, v) for name in names], [dtype], 2)
    target = parse_target(OLDEST_X86 if "cpu" not in LEVELS else "cpu")
    assert not re.search(
        "llvm.(round|floor|ceil)", lower_to_llvm(function, parse_target(OLDEST_X86), "fast")
    )
    outputs = np.zeros((4, len(x)), dtype.numpy)
    Native([function], target).call("run", len(x) // 2, x, *outputs)
    for name, found in zip(names, outputs, strict=True):
        np.testing.assert_array_equal(found, meanings.apply(name, x))
        assert (np.signbit(found) == np.signbit(x))[~np.isnan(x)].all()


def test_a_model_as_scalar_code():
    model, inputs, expected = networks.both()
    for function in plan(model, SCALAR, "default").functions:
        assert not re.search(r"<\d+ x ", lower_to_llvm(function, SCALAR, "default"))
    for name, found in Module(artifact_of(model, SCALAR)).run(inputs).items():
        assert_close(found, expected[name])
