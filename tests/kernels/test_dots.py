"""Products in bf16 and in 8-bit integers, with every instruction: emitted, and then run."""

import re
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from onnx.numpy_helper import from_array
from onnxruntime import quantization

import treadle
from tests.frontends.onnx.texts import parse
from tests.kernels.test_conv import window_of
from tests.support.graphs import artifact_of, assert_close, check, model_of, normal, runners
from tests.support.processors import LEVELS, X86_LEVELS
from treadle.codegen.backend import compile_function
from treadle.graph import ops
from treadle.graph.evaluator import evaluate
from treadle.graph.nodes import Attention
from treadle.ir.dtypes import DType
from treadle.kernels.cpu.peak import TASKS, peak_program
from treadle.plan.program import plan
from treadle.targets import parse_target

SCALAR = {"most_lanes": 1, "vector_bytes": 16}
NEOVERSE = "llvm -mtriple=aarch64 -mcpu=neoverse-v1"
AVX_VNNI, AVX512_VNNI, AVX512_BF16 = (
    f"llvm -mtriple=x86_64 -mcpu={level} -mattr=+{feature}"
    for level, feature in (
        ("x86-64-v3", "avxvnni"),
        ("x86-64-v4", "avx512vnni"),
        ("x86-64-v4", "avx512bf16"),
    )
)
TARGETS = [*X86_LEVELS, AVX_VNNI, AVX512_VNNI]
TARGETS += [replace(parse_target("cpu"), **change) for change in (SCALAR, {"debug": True})]

#: The input's shape, the weights' shape, and for a convolution its options.
LAYERS = [
    ((37, 64), (64, 70), None),
    ((2, 5, 19), (19, 3), None),
    ((9, 5000), (5000, 20), None),
    ((1, 3, 29, 31), (20, 3, 7, 7), {"stride": 2, "pads": (3, 3)}),
    ((2, 18, 9, 8), (38, 9, 3, 2), {"groups": 2, "pads": (1, 0)}),
    ((1, 24, 7, 7), (40, 24, 1, 1), {"stride": 2}),
    ((1, 40, 13, 9), (64, 40, 1, 1), {"stride": 2}),
]


def product(x, weights, options):
    if options is None:
        return ops.matmul(x, weights)
    window = {key: value for key, value in options.items() if key != "groups"}
    return ops.conv(
        x, weights, *window_of(x, weights.shape[2:], **window), options.get("groups", 1)
    )


def integers(shape, dtype, seed=0):
    """Half are at the limits, where a saturating instruction would go wrong."""
    limits = np.iinfo(dtype)
    wide = np.random.default_rng(seed).integers(limits.min - 128, limits.max + 128, shape)
    return wide.clip(limits.min, limits.max).astype(dtype)


def centred(x, zero):
    return ops.sub(ops.cast(x, DType.i32), zero)


def assembly_of(model, target, **planning):
    target = parse_target(target)
    functions = plan(model, target, "default", **planning).functions
    tiles = [each for each in functions if each.name.startswith("tile")]
    return "".join(compile_function(each, target, want_text=True).assembly for each in tiles)


@pytest.mark.parametrize(
    ("target", "zero", "instruction"),
    [
        ("x86-64-v2", 0, r"\spmaddubsw\s.*xmm"),
        ("x86-64-v2", 9, r"\spmaddwd\s.*xmm"),
        ("x86-64-v3", 0, r"vpmaddubsw\s.*ymm"),
        ("x86-64-v3", 9, r"vpmaddwd\s.*ymm"),
        ("x86-64-v4", 0, r"vpmaddubsw\s.*zmm"),
        ("x86-64-v4", 9, r"vpmaddwd\s.*zmm"),
        (AVX_VNNI, 9, r"\{vex\}\s+vpdpbusd\s.*ymm"),
        (AVX512_VNNI, 9, r"vpdpbusd\s.*zmm"),
        (NEOVERSE, 9, r"sdot\s+v\d+\.4s"),
        ("aarch64", 9, r"mla\s+v\d+\.4s"),
        ("riscv64", 9, r"vm(acc|add)\.v"),
    ],
)
def test_the_instruction_for_bytes(target, zero, instruction):
    weights, x = np.full((512, 64), 127, np.int32), np.zeros((4, 512), np.uint8)
    model = model_of(lambda x: ops.matmul(centred(x, zero), ops.constant(weights)), x)
    assembly = assembly_of(model, target)
    assert re.search(instruction, assembly)
    assert ("pmaddubsw" in assembly) == ("pmaddubsw" in instruction)


@pytest.mark.parametrize(
    ("target", "instruction"), [(AVX512_BF16, "vdpbf16ps"), (NEOVERSE, "bfdot")]
)
def test_the_instruction_for_bf16(target, instruction):
    model = model_of(lambda x: ops.matmul(x, ops.constant(normal(512, 64))), (4, 512))
    assert instruction in assembly_of(model, target, precision="bf16")
    assert instruction not in assembly_of(model, target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("shape", "weight_shape", "options"), LAYERS)
def test_integer_products_are_exact(shape, weight_shape, options, target):
    weights = integers(weight_shape, np.int8, seed=1).astype(np.int32)

    def function(x, zero):
        return product(centred(x, ops.cast(zero, DType.i32)), ops.constant(weights), options)

    kernels = check(function, integers(shape, np.uint8), np.array(201, np.uint8), target=target)
    assert any(name.endswith("_i8") for name in kernels)


def test_the_peak_of_bytes_counts_the_instructions_that_it_runs():
    target = parse_target(AVX512_VNNI)
    program = peak_program(target, steps=1000, of_bytes=True)
    assembly = compile_function(program.functions[1], target, want_text=True).assembly
    assert program.sites[0].flops == assembly.count("vpdpbusd") * 128 * 1000 * TASKS


def rectified(shape, share):
    """Mostly small, with a few neighbours on both sides of the sum that can saturate."""
    rng = np.random.default_rng(0)
    x = rng.integers(0, 100, shape)
    return np.where(rng.random(shape) < share, rng.choice([127, 128, 129, 255], shape), x)


@pytest.mark.parametrize("target", LEVELS)
@pytest.mark.parametrize(("shape", "weight_shape", "options"), LAYERS)
def test_products_of_rectified_bytes_are_exact(shape, weight_shape, options, target):
    weights = integers(weight_shape, np.int8, seed=1).astype(np.int32)

    def function(*inputs):
        return tuple(product(centred(x, 0), ops.constant(weights), options) for x in inputs)

    # The first has few enough large pairs to repair, and the second has too many.
    inputs = rectified(shape, 0.05), rectified(shape, 0.6), np.full(shape, 255), np.full(shape, 128)
    check(function, *(x.astype(np.uint8) for x in inputs), target=target, tolerance=0)


@pytest.mark.parametrize("target", LEVELS)
def test_layers_of_one_shape_whose_weights_differ_in_range(target):
    """Only the second can saturate, so they must not share a kernel."""

    def function(x):
        ranges = (np.full((40, 20), most, np.int32) for most in (64, 65))
        return tuple(ops.matmul(centred(x, 0), ops.constant(each)) for each in ranges)

    check(function, np.full((7, 40), 255, np.uint8), target=target, tolerance=0)


@pytest.mark.parametrize(
    ("zero", "most", "as_bytes"), [(0, 127, True), (9, 64, True), (9, 127, False)]
)
def test_avx2_multiplies_bytes_where_few_sums_saturate(zero, most, as_bytes):
    weights = np.full((8, 8), most, np.int32)
    model = model_of(
        lambda x: ops.matmul(centred(x, zero), ops.constant(weights)), np.zeros((9, 8), np.uint8)
    )
    code = artifact_of(model, "x86-64-v3").manifest.code
    assert any("tile_u8" in name for name in code) == as_bytes


@pytest.mark.parametrize(
    ("channels", "taps", "dtype", "zero", "extreme", "kernel"),
    [
        (64, (3, 3), np.uint8, 0, False, "winograd4x4_i8"),
        (37, (3, 3), np.int8, 5, False, "winograd4x4_i8"),
        (64, (1, 3), np.uint8, 200, False, "winograd1x4_i8"),
        (48, (4, 2), np.uint8, 0, False, "winograd"),
        # The largest sums that the largest patch can hold, and then the first that it cannot.
        (113, (3, 3), np.uint8, 0, True, "winograd4x4_i8"),
        (114, (3, 3), np.uint8, 0, True, "winograd"),
    ],
)
def test_winograd_in_integers_is_exact(channels, taps, dtype, zero, extreme, kernel):
    shape, weights = (2, channels, 23, 20), integers((40, channels, *taps), np.int8, seed=1)
    x = integers(shape, dtype)
    if extreme:
        weights[0], weights[1], x[0] = -128, 127, 255

    def function(x):
        return product(centred(x, zero), ops.constant(weights.astype(np.int32)), {"pads": (1, 1)})

    kernels = check(function, x, target="x86-64-v3", math="strict", tolerance=0)
    assert any(name.startswith(kernel) for name in kernels)
    assert ("winograd4x4_i8" in kernels) == (kernel == "winograd4x4_i8")


@pytest.mark.parametrize(("dtype", "zero"), [(np.int8, -128), (np.int8, 5), (np.uint8, 0)])
@pytest.mark.parametrize("layer", [0, 3])
def test_weights_with_a_zero_point_of_their_own(dtype, zero, layer):
    shape, weight_shape, options = LAYERS[layer]
    weights = integers(weight_shape, np.uint8).astype(np.int32) - 37

    def function(x):
        return product(centred(x, zero), ops.constant(weights), options)

    assert weights.max() > 127
    assert sum(name.endswith("_i8") for name in check(function, integers(shape, dtype))) == 2


@pytest.mark.parametrize("most", [127, 50, 1])
@pytest.mark.parametrize("layer", [0, 3, 4])
def test_dequantized_operands_are_multiplied_as_integers(most, layer):
    shape, weight_shape, options = LAYERS[layer]
    steps = normal(weight_shape[-1]) if options is None else normal(weight_shape[0], 1, 1, 1)
    whole = np.random.default_rng(0).integers(-most, most + 1, weight_shape).astype(np.float32)

    def network(weights):
        def function(x):
            real = ops.mul(ops.cast(centred(x, 77), DType.f32), 0.013)
            return product(real, ops.constant(weights), options)

        return function

    x = integers(shape, np.uint8)
    assert any(name.endswith("_i8") for name in check(network(whole * steps), x))
    for kernels in (
        check(network(whole * steps), x, math="strict"),
        check(network(whole * steps + normal(*weight_shape) / 1e4), x),
    ):
        assert not any(name.endswith("_i8") for name in kernels)


@pytest.mark.parametrize(
    ("taps", "kernel"), [((3, 3), "conv_across_pixels"), ((39, 15), "generic_conv")]
)
def test_depthwise_sums_are_in_f32_where_that_is_exact(taps, kernel):
    weights = np.full((20, 1, *taps), 255, np.int32) - integers((20, 1, *taps), np.uint8) // 64

    def function(x):
        return product(centred(x, 0), ops.constant(weights), {"groups": 20, "pads": (1, 1)})

    assert kernel in check(function, 255 - integers((1, 20, 40, 17), np.uint8) // 64)


@pytest.mark.parametrize("target", [AVX_VNNI, AVX512_VNNI, NEOVERSE])
def test_depthwise_convolutions_multiply_bytes(target):
    layers = [
        ((3, 3), 0, {"pads": (1, 1)}),
        ((5, 5), 9, {"pads": (2, 2), "stride": 2}),
        ((2, 3), 0, {"dilation": 3}),
    ]

    def function(x):
        return tuple(
            product(
                centred(ops.move_axis(x, 3, 1), zero),
                ops.constant(integers((21, 1, *taps), np.int8, seed=1).astype(np.int32)),
                {"groups": 21, **options},
            )
            for taps, zero, options in layers
        )

    kernels = check(function, integers((2, 9, 19, 21), np.uint8), target=target, tolerance=0)
    assert kernels.count("depthwise_i8") == len(layers)


@pytest.mark.parametrize(
    ("target", "depth"), [(AVX512_BF16, 64), (AVX512_BF16, 19), (NEOVERSE, 19)]
)
def test_attention_in_bf16(target, depth):
    def rounded(array):
        return array.astype(ml_dtypes.bfloat16).astype(np.float64)

    def attention(q, k, v):
        operands = q, ops.swap_axes(k, 1, 2), v
        return ops.emit(Attention(0.25, False, None, False, False), operands, q.dtype, (2, 13, 21))

    model = model_of(attention, (2, 13, depth), (2, "keys", depth), (2, "keys", 21))
    (run,) = runners(artifact_of(model, target, precision="bf16"), [2])
    for keys in (37, 2200) if target != NEOVERSE else (37,):
        q, k, v = normal(2, 13, depth), normal(2, keys, depth), normal(2, keys, 21)
        # Weights are rounded as shares of the largest so far, so that comes first.
        q[..., 0], k[:, 0], k[:, 0, 0] = 4, 0, 3 * depth**0.5 / 2 + 4
        scores = rounded(q) @ rounded(k).swapaxes(1, 2) / 4
        assert not scores.argmax(-1).any()
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        expected = rounded(weights) @ rounded(v) / weights.sum(-1, keepdims=True)
        # A weight near a tie may round the other way. In f32 the difference is ten times this.
        assert_close(run({"x0": q, "x1": k, "x2": v})["y0"], expected.astype(np.float32), 3e-4)


def test_weights_wider_than_a_byte_take_the_generic_kernel():
    weights = integers((20, 7), np.int8).astype(np.int32) * 3
    x = integers((5, 20), np.uint8)
    assert check(lambda x: ops.matmul(centred(x, 9), ops.constant(weights)), x) == [
        "generic_matmul"
    ]


@pytest.mark.parametrize(("shape", "weight_shape", "options"), LAYERS)
def test_bf16_rounds_the_operands_and_sums_in_f32(shape, weight_shape, options):
    def rounded(array):
        return array.astype(ml_dtypes.bfloat16).astype(np.float32)

    def model(weights):
        return model_of(lambda x: product(x, ops.constant(weights), options), shape)

    x, weights = normal(*shape), normal(*weight_shape, seed=1)
    (run,) = runners(artifact_of(model(weights), AVX512_BF16, precision="bf16"), [2])
    assert_close(run({"x0": x})["y0"], evaluate(model(rounded(weights)), {"x0": rounded(x)})["y0"])


@pytest.mark.parametrize(
    ("target", "layers"), [(NEOVERSE, LAYERS), ("aarch64", LAYERS[3:4]), ("riscv64", LAYERS[3:4])]
)
def test_other_machines_under_qemu(target, layers):
    """All the layers are one model, because linking it is most of the time."""

    def products(*inputs):
        for x, (_, weight_shape, options) in zip(inputs, layers, strict=True):
            whole = integers(weight_shape, np.int8)
            yield product(centred(x, 9), ops.constant(whole.astype(np.int32)), options)
            # These are exact in bf16. The negation keeps them from being taken for integers.
            pixels = ops.neg(ops.cast(x, DType.f32))
            yield product(pixels, ops.constant(whole.astype(np.float32)), options)

    inputs = {f"x{n}": integers(shape, np.uint8) for n, (shape, _, _) in enumerate(layers)}
    model = model_of(lambda *given: tuple(products(*given)), *inputs.values())
    (run,) = runners(artifact_of(model, target, precision="bf16"), [1])
    expected = evaluate(model, inputs)
    for name, found in run(inputs).items():
        assert_close(found, expected[name])


@pytest.mark.parametrize(("dtype", "zero"), [(DType.u8, 0), (DType.u8, 185), (DType.i8, -3)])
def test_quantizing_and_dequantizing_is_rounding_and_clipping(dtype, zero):
    def function(x):
        quantized = ops.cast(ops.add(ops.elementwise("round", x), zero), dtype)
        return ops.cast(centred(quantized, zero), DType.f32)

    x = np.array([*np.arange(-300, 300, 0.5), np.nan, np.inf, -np.inf, 1e30], np.float32)
    check(function, x, tolerance=0)


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_a_network_as_onnx_runtime_quantizes_it(form, tmp_path):
    model = parse("""(float[1, 3, 20, 20] x) => (float[1, 10] y) {
        a = Conv<pads=[1, 1, 1, 1]>(x, w1)  b = Relu(a)  c = Conv<strides=[2, 2]>(b, w2)
        d = Flatten(c)  y = MatMul(d, w3) }""")
    shapes = {"w1": (16, 3, 3, 3), "w2": (8, 16, 2, 2), "w3": (800, 10)}
    model.graph.initializer.extend(from_array(normal(*shape), n) for n, shape in shapes.items())
    inputs, path = {"x": normal(1, 3, 20, 20)}, tmp_path / "quantized.onnx"
    if form == "dynamic":
        quantization.quantize_dynamic(model, path, weight_type=quantization.QuantType.QUInt8)
    else:
        reader = SimpleNamespace(get_next=partial(next, iter([inputs]), None))
        quantization.quantize_static(model, path, reader, quantization.QuantFormat[form])

    module = treadle.compile(path)
    assert sum("_i8" in each.kernel for each in module.profile(inputs, 1)) >= 3
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (expected,) = onnxruntime.InferenceSession(path, options).run(None, inputs)
    # A sum that falls on a tie may round to the neighbouring step.
    assert_close(module.run(inputs)["y"], expected, 0.02)
