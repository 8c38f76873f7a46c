"""Products by matrices of blocks, in the simulator with every check, against f64."""

import numpy as np
import pytest

from tests.kernels.gpu.test_product_counts import simulate
from tests.support import needs
from tests.support.blocks import FORMATS, random_matrix
from tests.support.graphs import artifact_of, assert_close, kernel_of, model_of, normal, runners
from treadle.graph import ops
from treadle.graph.blocks import BlockMatrix
from treadle.graph.evaluator import evaluate
from treadle.graph.nodes import Normalize
from treadle.ir.dtypes import DType
from treadle.ir.parser import parse
from treadle.ir.pass_runner import Passes
from treadle.ir.text import show
from treadle.plan.program import plan
from treadle.reports.resources import find_ptxas, resources_of
from treadle.targets import parse_target

CHIPS = "sm_90", "gfx906", "gfx942", "gfx1100", "sm_75"
EPSILON = 1e-5


def times(x, matrix):
    return ops.matmul(x, ops.swap_axes(ops.packed(matrix), 0, 1))


def whole_steps(rows, depth):
    """Rows that rounding to bytes leaves as they are, in blocks of 16 or 32."""
    rng = np.random.default_rng([rows, depth])
    steps = rng.integers(-127, 128, (rows, depth))
    steps[:, ::16] = 127
    sizes = rng.uniform(0.001, 0.03, (rows, depth))
    return (steps * sizes[:, np.arange(depth) // 32]).astype(np.float32)


def compiled(function, *inputs, chip, **planning):
    artifact = artifact_of(model_of(function, *inputs), chip, **planning)
    (run,) = runners(artifact)
    kernels = [site.kernel.rpartition("_")[0] for site in artifact.manifest.sites]
    return (lambda *arrays: run({f"x{n}": x for n, x in enumerate(arrays)})["y0"]), kernels


def feed_forward(matrix, gain, gate="sigmoid"):
    def layer(x, residual):
        normalized = ops.emit(Normalize(EPSILON, centered=False), [x], x.dtype, x.shape)
        both, half = times(ops.mul(normalized, ops.constant(gain)), matrix), matrix.shape[0] // 2
        first, second = (ops.slice_axis(both, 1, start, half) for start in (0, half))
        opened = ops.elementwise(gate, first)
        opened = ops.mul(first, opened) if gate == "sigmoid" else opened
        return ops.add(ops.mul(opened, second), residual)

    return layer


@pytest.mark.parametrize(
    ("chip", "name", "as_bytes"),
    [("sm_90", "q4_k", True), ("gfx942", "q6_k", True), ("gfx1201", "q4_1", False)],
)
def test_one_compile_of_a_layer_serves_any_number_of_rows(chip, name, as_bytes):
    matrix, weights = random_matrix(FORMATS[name], 140, 256)
    gain = 2 ** np.random.default_rng(0).integers(-2, 3, 256).astype(np.float32)
    layer = feed_forward(matrix.with_byte_activations() if as_bytes else matrix, gain)
    run, kernels = compiled(layer, ("rows", 256), ("rows", 70), chip=chip)
    assert kernels == ["project_row", "project_rows", "project"]
    for rows in (1, 2, 32, 33, 70, 0):
        x, residual = whole_steps(rows, 256) / gain, normal(rows, 70)
        norms = np.sqrt(np.mean(np.square(x, dtype=np.float64), 1, keepdims=True) + EPSILON)
        gate, up = np.split(x * gain / norms @ weights.T, 2, axis=1)
        expected = gate / (1 + np.exp(-gate)) * up + residual
        assert_close(run(x, residual), expected.astype(np.float32), 1e-5)


@pytest.mark.parametrize(
    ("name", "rows", "as_bytes", "chip"),
    [
        (name, (1, 3, 35)[n % 3], n % 2 == 0, CHIPS[n % len(CHIPS)])
        for n, name in enumerate([*FORMATS, "q3_k", "q2_k", "nbits2", "nbits4", "channels", "q8"])
    ],
)
def test_every_format(name, rows, as_bytes, chip):
    depth = 340 if name == "channels" else 300
    matrix, weights = random_matrix(FORMATS[name], 21, depth)
    matrix = matrix.with_byte_activations() if as_bytes else matrix
    x = whole_steps(rows, depth) if as_bytes else normal(rows, depth)
    run, kernels = compiled(lambda x: times(x, matrix), x, chip=chip)
    assert len(kernels) == 1 and kernels[0].startswith("project")
    assert_close(run(x), (x @ weights.T).astype(np.float32), 1e-5)


@pytest.mark.parametrize(
    ("chip", "name", "rows", "columns", "depth", "as_bytes"),
    [
        ("sm_90", "q4_0", 1, 16, 17 * 1024, True),
        ("gfx906", "q8", 4, 20, 2176, False),
        ("sm_87", "q5_k", 1, 4000, 768, True),
        ("gfx900", "q4", 2, 3, 5, True),
    ],
)
def test_deep_wide_and_tiny_matrices(chip, name, rows, columns, depth, as_bytes):
    matrix, weights = random_matrix(FORMATS[name], columns, depth)
    matrix, x = matrix.with_byte_activations() if as_bytes else matrix, whole_steps(rows, depth)
    run, _ = compiled(lambda x: times(x, matrix), x, chip=chip)
    assert_close(run(x), (x @ weights.T).astype(np.float32), 1e-5)


@pytest.mark.parametrize("name", ["q4_0", "q6_k"])
def test_one_row_reads_each_weight_once_in_whole_lines(name):
    matrix = random_matrix(FORMATS[name], 32, 2048)[0].with_byte_activations()
    _, _, (counts,), _ = simulate(lambda x: times(x, matrix), (1, 2048), chip="sm_90")
    assert counts.bytes_loaded - counts.workgroups * 4 * 2048 <= 1.02 * matrix.nbytes
    assert counts.coalescing >= 0.95 and counts.worst_conflict == 1


@pytest.mark.parametrize("rows", [4, 40])
def test_rows_are_rounded_to_the_nearest_byte_and_keep_what_is_not_a_number(rows):
    matrix, weights = random_matrix(FORMATS["q8_0"], 16, 64)
    x = normal(rows, 64)
    x[1], x[2, 5], x[3, 40] = 0, np.nan, np.inf
    y = compiled(lambda x: times(x, matrix.with_byte_activations()), x, chip="sm_80")[0](x)
    steps = np.abs(x[0]).reshape(2, 32).max(1).repeat(32) / 127
    assert_close(y[0], (np.rint(x[0] / steps) * steps @ weights.T).astype(np.float32), 1e-5)
    assert not y[1].any() and np.isnan(y[2]).all() and not np.isfinite(y[3]).any()


def test_a_gate_and_a_normalization_mean_the_same_to_the_evaluator():
    matrix, _ = random_matrix(FORMATS["q4_0"], 24, 64)
    x, residual, plans = normal(2, 64), normal(2, 12), {}
    model = model_of(feed_forward(matrix, normal(64), "gelu_tanh"), x, residual)
    passes = Passes(watch=lambda name, result, _: plans.setdefault(name, result))
    (run,) = runners(artifact_of(model, "sm_80", passes=passes))
    inputs = {"x0": x, "x1": residual}
    expected = evaluate(model, inputs)["y0"]
    assert_close(evaluate(plans["plan"].model, inputs)["y0"], expected)
    assert_close(run(inputs)["y0"], expected)


def test_f16_precision_takes_the_matrix_instruction():
    matrix, weights = random_matrix(FORMATS["f16"], 40, 100)
    x = normal(40, 100).astype(np.float16).astype(np.float32)
    run, _ = compiled(lambda x: times(x, matrix), x, chip="sm_80", precision="f16")
    assert_close(run(x), (x @ weights.T).astype(np.float32), 1e-5)


@pytest.mark.parametrize(("result", "tolerance"), [(DType.f16, 2e-3), (DType.f32, 1e-5)])
def test_weights_are_rounded_to_halves_only_where_the_result_is(result, tolerance):
    matrix, weights = random_matrix(FORMATS["nbits4"], 16, 128)
    x = normal(40, 128, dtype=np.float16)

    def layer(x):
        return ops.cast(times(ops.cast(x, DType.f32), matrix), result)

    run, _ = compiled(layer, x, chip="gfx1100")
    assert_close(run(x), (x @ weights.T).astype(result.numpy), tolerance)


@pytest.mark.parametrize(
    ("chip", "name", "as_bytes", "instructions"),
    [
        ("sm_90", "q4_k", True, ("dp4a", "dp4a", "mma.sync.aligned.m16n8k32")),
        ("sm_90", "q6_k", False, ("ld.global.v4",) * 3),
        ("gfx906", "q4", True, ()),
    ],
)
def test_nothing_spills(chip, name, as_bytes, instructions):
    find_ptxas() or needs.missing("needs ptxas (pip install nvidia-cuda-nvcc)")
    matrix, target = BlockMatrix(FORMATS[name], (16384, 2048), read=None), parse_target(chip)
    layer = feed_forward(matrix.with_byte_activations() if as_bytes else matrix, normal(2048))
    _, *functions = plan(model_of(layer, ("m", 2048), ("m", 8192)), target, "default").functions
    kernels = [kernel_of(function, target, back_end=True) for function in functions]
    for kernel in kernels:
        resources = resources_of(kernel, target)
        assert resources.spills == resources.private_bytes == 0, kernel.name
    assert not instructions or resources_of(kernels[0], target).registers <= 64
    (parsed,) = parse(show(functions[0]))
    assert parsed.resident == functions[0].resident == 4
    for kernel, instruction in zip(kernels, instructions, strict=False):
        assert instruction.encode() in kernel.code
