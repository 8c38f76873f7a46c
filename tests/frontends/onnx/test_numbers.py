"""Quantization, bit patterns, negative indices, and results that rounding could change."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from onnx.helper import np_dtype_to_tensor_dtype

from tests.frontends.onnx.engines import compiled, folded, reference
from tests.frontends.onnx.texts import compare_node, giving, ints, one_node, parse
from tests.support.floats import assert_identical, division_operands
from tests.support.graphs import normal
from treadle.graph import match, nodes


def codes(*shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


def test_a_quotient_that_is_rounded_is_not_taken_by_a_reciprocal():
    halves = np.arange(-300, 300, dtype=np.float32) * np.float32(41 / 2)
    node = """s = Constant<value_float=41.0>() z = Constant<value=int8{3}>()
        y = QuantizeLinear(a, s, z)  q = Div(a, s)  f = Floor(q)"""
    compare_node(node, halves, outputs="y, f")


def test_an_integer_convolution_is_an_ordinary_one_on_centred_operands():
    node = "y = QLinearConv<pads=[1, 1, 1, 1], group=2>(a, b, c, d, e, f, g, c, h)"
    scales = np.float32([0.01, 0.02, 0.005, 0.03])
    inputs = codes(1, 4, 5, 5), np.float32(0.1), np.uint8(120), codes(4, 2, 3, 3), scales
    model = compare_node(
        node, *inputs, np.uint8([128] * 4), np.float32(0.7), np.int32([5, -900, 0, 70])
    )
    (conv,) = (each for each in model.graph.nodes if isinstance(each.op, nodes.Conv))
    assert all(match.made_by(match.operands(x, "sub")[0], nodes.Cast) for x in conv.inputs)


def test_zero_points_for_each_row_and_column():
    a, b, rows, columns = codes(3, 3), codes(3, 2, dtype=np.int8), codes(3), codes(2, dtype=np.int8)
    expected = (a.astype(np.int32) - rows[:, None]) @ (b.astype(np.int32) - columns)
    compare_node("y = MatMulInteger(a, b, c, d)", a, b, rows, columns, oracle=giving(expected))


@pytest.mark.parametrize(
    ("kind", "size"),
    [
        ("q4_0", 18),
        ("q4_1", 20),
        ("q5_0", 22),
        ("q5_1", 24),
        ("q8_0", 34),
        ("q8_1", 36),
        ("iq4_nl", 18),
        ("mxfp4", 17),
    ],
)
def test_packed_blocks(kind, size):
    node = f'y = DequantizePacked<format="gguf:{kind}", shape=[2, 64]>(a)'
    compare_node(node, codes(4 * size), opset=29, oracle=reference)


@pytest.mark.parametrize(
    ("dtype", "code", "back"),
    [(np.float16, 10, 4), (ml_dtypes.bfloat16, 16, 4), (np.float32, 1, 12), (np.float64, 11, 13)],
)
def test_bit_patterns_of_every_exponent(dtype, code, back):
    info = ml_dtypes.finfo(dtype)
    edges = np.arange(2 << info.nexp, dtype=f"u{info.bits // 8}") << info.nmant
    bits = np.concatenate([edges, edges + 1, edges - 1])
    with np.errstate(invalid="ignore"):
        bits = bits[~np.isnan(bits.view(dtype))]
    graph = one_node(f"y = BitCast<to={code}>(a) z = BitCast<to={back}>(y)", bits, outputs="y, z")
    results = compiled(parse(graph, 26))({"a": bits})
    assert results["y"].tobytes() == results["z"].tobytes() == bits.tobytes()


@pytest.mark.parametrize(
    ("node", "indices"),
    [
        ("y = Gather<axis=-1>(a, b)", ints(-1, 0, -4)),
        ("y = GatherElements<axis=-2>(a, b)", ints(-1, -3, 2, 0).reshape(1, 4)),
        ("y = GatherND(a, b)", ints(-1, -4, 0, -2).reshape(2, 2)),
        ("y = ScatterElements<axis=-1>(a, b, a)", np.tile(ints(-1, 0, -2, 1), (3, 1))),
        ('y = ScatterND<reduction="add">(a, b, a)', ints(-1, 2, -3).reshape(3, 1)),
    ],
)
def test_negative_indices_in_compiled_and_folded_code(node, indices):
    inputs = {"a": normal(3, 4), "b": indices}
    compare_node(node, *inputs.values(), symbolic=True)
    compare_node(node, *inputs.values(), oracle=folded)


@pytest.mark.parametrize(
    "node",
    [
        "y = Cast<to=6>(a)",
        "y = Cast<to=2>(a)",
        "y = Round(a)",
        "y = Mod<fmod=1>(a, b)",
        "y = Pow(a, b)",
        "y = Max(a, b)",
        "y = Clip(a, c)",
        "y = LogSoftmax(a)",
        "y = ArgMax(a)",
        "y = ReduceMin(a)",
        "y = QuantizeLinear(a, c)",
        "i = Cast<to=6>(a) j = Cast<to=6>(b) d = Div(i, j) m = Mod(i, j) y = Sub(d, m)",
    ],
)
def test_the_folder_agrees_with_compiled_code_at_the_extremes(node):
    special = np.float32([0, -0.0, 0.5, -1, 2.5, -7, 3e9, -3e9, np.inf, -np.inf, np.nan])
    compare_node(node, *np.meshgrid(special, special), np.float32(0.5), oracle=folded)


FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
MACHINES = [("cpu", None), ("gfx90a", "sim"), ("sm_80", "sim"), ("ve", "sim")]


@pytest.mark.parametrize(
    ("dtype", "target", "device"),
    [(dtype, *MACHINES[0]) for dtype in FLOATS[:2]]
    + [(dtype, *machine) for dtype in FLOATS[2:] for machine in MACHINES],
)
def test_mod_of_floats_is_exact(dtype, target, device):
    a, b = division_operands(dtype)
    proto = parse(one_node("y = Mod<fmod=1>(a, b) z = Mod(a, b)", a, b, outputs="y, z"), 28)
    found = compiled(proto, target, device)({"a": a, "b": b})
    with np.errstate(all="ignore"):
        assert_identical(found["y"], np.fmod(a, b))
        assert_identical(found["z"], np.mod(a, b))


@pytest.mark.parametrize("dtype", FLOATS)
def test_bit_cast_keeps_the_payload_of_a_nan(dtype):
    unsigned = np.dtype(f"u{np.dtype(dtype).itemsize}")
    infinity, sign = (int(np.array(x, dtype).view(unsigned)) for x in (np.inf, -0.0))
    bits = np.array([infinity + 1, sign + infinity + 5, sign - 1, sign, 1], unsigned)
    to_float, to_bits = (np_dtype_to_tensor_dtype(np.dtype(x)) for x in (dtype, unsigned))
    node = f"""y = BitCast<to={to_float}>(a)  z = BitCast<to={to_bits}>(b)
        one = Constant<value={unsigned.name} {{{bits[0]}}}>()  nan = BitCast<to={to_float}>(one)
        shape = Shape(a)  w = Expand(nan, shape)"""
    inputs = {"a": bits, "b": bits.view(dtype)}
    proto = parse(one_node(node, *inputs.values(), outputs="y, z, w"), 26)
    for run in (folded(proto), *(compiled(proto, *machine) for machine in MACHINES[:2])):
        found = [each.view(unsigned).tolist() for each in run(inputs).values()]
        assert found == [bits.tolist(), bits.tolist(), [bits[0]] * 5]


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.uint32, np.int64, np.uint64])
def test_a_mean_of_integers_does_not_overflow(dtype):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, (12, 200), dtype)
    x[0], x[1], x[2, 1:] = limits.max, limits.min, limits.min
    node = """y = ReduceMean<axes=[1], keepdims=0>(a)  z = Mean(a, a, a)"""
    means = [int(Fraction(sum(row), len(row))) for row in x.tolist()]
    for symbolic in (False, True):
        proto = parse(one_node(node, x, outputs="y, z", symbolic=symbolic), 13)
        for run in (compiled(proto), folded(proto)):
            assert [each.tolist() for each in run({"a": x}).values()] == [means, x.tolist()]


def test_a_scattered_mean_does_not_overflow():
    a, b, c = (
        ints(2**62, -(2**62), 7),
        ints(0, 0, 1, 1),
        ints(2**62, 2**62 + 4, -(2**62), -(2**62) - 1),
    )
    proto = parse(one_node('y = ScatterElements<reduction="mean">(a, b, c)', a, b, c), 29)
    found = compiled(proto)({"a": a, "b": b, "c": c})["y"]
    assert found.tolist() == [2**62 + 1, -(2**62) - 1, 7]


@pytest.mark.parametrize("attributes", ["", "<is_causal=1>", "<softcap=2.0>"])
def test_the_mask_of_attention_does_not_hide_a_nan(attributes):
    q, k, v = normal(3, 1, 2, 6, 4)
    k[0, 0, 4, 0] = q[0, 1, 0, 0] = q[0, 1, 3, 0] = np.nan
    keep = np.tril(np.ones((6, 6), bool), -1)
    compare_node(
        f"y = Attention{attributes}(a, b, c, d)", q, k, v, keep, opset=24, oracle=reference
    )
