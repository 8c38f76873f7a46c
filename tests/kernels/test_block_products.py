"""The CPU's products by block weights, with every instruction, against f64."""

import re
from dataclasses import replace

import numpy as np
import pytest

from tests.kernels.test_dots import AVX512_VNNI, AVX_VNNI, NEOVERSE, assembly_of
from tests.kernels.test_layouts import linear
from tests.support.blocks import FORMATS, random_matrix
from tests.support.graphs import artifact_of, assert_close, model_of, normal, runners
from treadle.graph import ops
from treadle.graph.blocks import BlockFormat, BlockMatrix, Blocks
from treadle.ir.dtypes import DType
from treadle.kernels.cpu.blocks.layout import Panel, Panels
from treadle.targets import parse_target

SDOT = "llvm -mtriple=aarch64 -mcpu=neoverse-n1"
QUANTIZED = {name: form for name, form in FORMATS.items() if not form.is_half}
QUANTIZED["odd"] = BlockFormat(7, 48, DType.f32, zero=3, has_offsets=True)
#: Between them, every way in which codes reach an instruction.
VARIED = "q4_0", "q8_0", "q6_k", "q5_k", "iq4_xs", "nbits8", "bnb4"


def whole_steps(rows, length):
    """Rounding to bytes changes none of these. Most are at the limits, where sums may saturate."""
    rng = np.random.default_rng([rows, length])
    steps = rng.integers(-300, 300, (rows, length)).clip(-127, 127)
    steps[:, ::16] = rng.choice([-127, 127], steps[:, ::16].shape)
    scales = 2.0 ** rng.integers(-8, -4, (rows, -(-length // 64)))
    return (steps * scales.repeat(64, 1)[:, :length]).astype(np.float32)


def check_products(cases, target="cpu", heights=(3,), threads=(2,)):
    """One model has a product for each (matrix, its weights). Several heights make it symbolic."""
    length = cases[0][0].shape[1]
    shape = ("rows" if len(heights) > 1 else heights[0], length)
    model = model_of(lambda x: tuple(linear(x, matrix) for matrix, _ in cases), shape)
    compiled = artifact_of(model, target)
    assert all(site.kernel.startswith("matmul_blocks") for site in compiled.manifest.sites)
    for run in runners(compiled, threads):
        for x in (whole_steps(rows, length) for rows in heights):
            for actual, (_, weights) in zip(run({"x0": x}).values(), cases, strict=True):
                assert_close(actual, (x @ weights.T).astype(np.float32), 1e-5)


def cases_of(names, columns=70, length=330, permissions=(True, False)):
    return [
        random_matrix(replace(QUANTIZED[name], byte_activations=allowed), columns, length)
        for name in names
        for allowed in permissions
    ]


def test_one_kernel_serves_every_number_of_rows():
    heights = (*range(10), 17, 70, 700)
    check_products(cases_of(["q4_0"], 100, 576), heights=heights, threads=(1, 3))


def test_threads_share_many_columns():
    check_products(cases_of(["q8"], 13_000, 128, [True]), heights=(1, 9), threads=(2, 3))


@pytest.mark.parametrize("name", QUANTIZED)
def test_every_format(name):
    check_products(cases_of([name]))


@pytest.mark.parametrize(
    "target", ["x86-64-v2", "x86-64-v3", "x86-64-v4", AVX_VNNI, SDOT, NEOVERSE]
)
def test_every_instruction_set(target):
    floats = cases_of(["q3_k", "bnb4"], permissions=[False])
    check_products(cases_of(VARIED[:-1], permissions=[True]) + floats, target)


@pytest.mark.parametrize("target", ["x86-64-v3", "cpu"])
def test_the_largest_codes_saturate_no_sum(target):
    def extremes(bits):
        form = BlockFormat(bits, 64, DType.f32, byte_activations=True)
        codes = np.repeat(np.array([[0], [(1 << bits) - 1]], np.uint8), 64, axis=1)
        blocks = Blocks(form, codes, np.ones((2, 1), np.float32))
        return BlockMatrix(form, codes.shape, lambda _: blocks)

    x, widths = np.array([[127] * 64, [-127] * 64], np.float32), range(2, 9)
    model = model_of(lambda x: tuple(linear(x, extremes(bits)) for bits in widths), x)
    (run,) = runners(artifact_of(model, target), [1])
    for bits, actual in zip(widths, run({"x0": x}).values(), strict=True):
        assert_close(actual, x.sum(1, keepdims=True) * np.float32([0, (1 << bits) - 1]), 1e-6)


def test_activations_are_rounded_to_the_nearest_step_of_their_own_block():
    form = replace(FORMATS["q4_0"], byte_activations=True)
    identity = Blocks(form, np.eye(96, dtype=np.uint8) + 8, np.ones((96, 3), np.float16))
    matrix = BlockMatrix(form, (96, 96), lambda _: identity)
    x = normal(7, 96) * np.float32([1e-30, 1, 1e30]).repeat(32)
    x[3], x[4, 40], x[5, 40], x[6] = 0, np.nan, np.inf, 1e-44
    (run,) = runners(artifact_of(model_of(lambda x: linear(x, matrix), x)), [1])
    y = run({"x0": x})["y0"]
    steps = np.abs(x[:4]).reshape(4, 3, 32).max(2).repeat(32, 1) / 127
    assert (np.abs(y[:4] - x[:4]) <= 0.501 * steps).all()
    assert not np.isfinite(y[4:6]).any()
    assert (np.abs(y[6]) <= 1e-44).all()


@pytest.mark.parametrize("debug", [False, True])
def test_prologues_and_epilogues_fuse(debug):
    ((matrix, weights),) = cases_of(["q4_k"], 48, 200, [True])
    x, bias = whole_steps(10, 200).reshape(2, 5, 2, 100), normal(48)

    def layer(heads):
        merged = ops.reshape(ops.neg(ops.swap_axes(heads, 1, 2)), (2, 5, 200))
        return ops.maximum(ops.add(linear(merged, matrix), ops.constant(bias)), 0)

    heads = np.ascontiguousarray(x.swapaxes(1, 2))
    compiled = artifact_of(model_of(layer, heads), replace(parse_target("cpu"), debug=debug))
    (run,) = runners(compiled, [2])
    expected = np.maximum(bias - x.reshape(2, 5, 200) @ weights.T, 0)
    assert_close(run({"x0": heads})["y0"], expected.astype(np.float32), 1e-5)
    assert len(compiled.manifest.sites) == 1


def test_a_long_sum_is_carried():
    check_products(cases_of(["q4_0"], 3, 70_000), heights=(2,))


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ("x86-64-v3", r"vpmaddubsw\s.*ymm"),
        (AVX_VNNI, r"\{vex\}\s+vpdpbusd\s.*ymm"),
        (AVX512_VNNI, r"vpdpbusd\s.*zmm"),
        (SDOT, r"sdot\s+v\d+\.4s.*\.4b\[\d\]"),
        (NEOVERSE, r"smmla\s+v\d+\.4s"),
    ],
)
def test_bytes_are_multiplied_only_where_that_is_allowed(target, instruction):
    for matrix, _ in cases_of(["q4_0"], 32, 64):
        assembly = assembly_of(model_of(lambda x, w=matrix: linear(x, w), (2, 64)), target)
        assert bool(re.search(instruction, assembly)) == matrix.format.byte_activations


@pytest.mark.parametrize("name", [name for name in FORMATS if name in QUANTIZED])
def test_panels_are_hardly_larger_than_their_source(name):
    matrix, _ = random_matrix(FORMATS[name], 64, 2816)
    layout = Panels(Panel(matrix.format, 32), matrix.shape)
    assert layout.pack(matrix).nbytes == layout.nbytes <= 1.1 * matrix.nbytes
