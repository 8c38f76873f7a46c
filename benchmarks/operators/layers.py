"""Cases that multiply by weights, or slide a window: what most of a network's time goes to."""

import numpy as np

from benchmarks.operators.case import case, integers, normal, squared, uniform, weights

_STEP, _ZERO, _SIGNED_ZERO = np.float32(0.05), np.uint8(128), np.int8(0)


def _conv(name, shape, filters, attributes="", operator="Conv"):
    node = f"{operator}{attributes and f'<{attributes}>'}(x, w)"
    return case(f"{operator} {name}", node, x=normal(shape), w=weights(*filters), tolerance=1e-3)


def _pool(operator, name, shape, attributes="", outputs=1):
    node = f"{operator}{attributes and f'<{attributes}>'}(x)"
    return case(f"{operator} {name}".strip(), node, x=normal(shape), outputs=outputs)


def _recurrent(operator, gates, batch, direction="forward"):
    count = 1 + (direction != "forward")
    return case(
        f"{operator} {direction}, batch {batch}",
        f'{operator}<hidden_size = 128, direction = "{direction}">(x, w, r)',
        x=normal(f"n=40, {batch}, 128"),
        w=weights(count, gates * 128, 128),
        r=weights(count, gates * 128, 128),
    )


def _attention(name, attributes=""):
    heads = {each: normal("1, 4, n=128, 64") for each in "qkv"}
    return case(name, f"Attention{attributes}(q, k, v)", opset=23, cost=squared, **heads)


def _einsum(equation, a, b):
    node = f'Einsum<equation = "{equation}">(a, b)'
    return case(f"Einsum {equation}", node, a=normal(a), b=normal(b))


_SAME = "pads = [1, 1, 1, 1]"
_HALVING = "kernel_shape = [2, 2], strides = [2, 2]"

CASES = [
    _conv("3x3", "1, 64, n=28, w=56", (64, 64, 3, 3), _SAME),
    _conv("1x1", "1, 256, n=28, w=28", (128, 256, 1, 1)),
    _conv("7x7 stem", "1, 3, n=112, w=224", (64, 3, 7, 7), "pads=[3,3,3,3], strides=[2,2]"),
    _conv("dilated", "1, 64, n=32, w=32", (64, 64, 3, 3), "pads=[4,4,4,4], dilations=[4,4]"),
    _conv("depthwise", "1, 144, n=56, w=56", (144, 1, 3, 3), f"{_SAME}, group = 144"),
    _conv("depthwise 7x7", "1, 96, n=28, w=56", (96, 1, 7, 7), "pads=[3,3,3,3], group=96"),
    _conv("32 groups", "1, 128, n=28, w=56", (128, 4, 3, 3), f"{_SAME}, group = 32"),
    _conv("4 groups", "1, 128, n=28, w=28", (128, 32, 3, 3), f"{_SAME}, group = 4"),
    _conv("to one channel", "1, 32, n=128, w=128", (1, 32, 3, 3), _SAME),
    _conv("1-D", "1, 128, n=1000", (128, 128, 5), "pads = [2, 2]"),
    _conv("1-D depthwise", "1, 256, n=500", (256, 1, 31), "pads = [15, 15], group = 256"),
    _conv("3-D", "1, 16, n=4, 28, 28", (32, 16, 3, 3, 3), "pads = [1, 1, 1, 1, 1, 1]"),
    _conv("2x2", "1, 128, n=28, w=28", (128, 64, 2, 2), "strides = [2, 2]", "ConvTranspose"),
    _conv("4x4", "1, 64, n=28, w=28", (64, 32, 4, 4), f"{_SAME}, strides=[2,2]", "ConvTranspose"),
    _conv("1-D", "1, 128, n=200", (128, 64, 16), "pads = [4, 4], strides = [8]", "ConvTranspose"),
    case(
        "DeformConv",
        f"DeformConv<{_SAME}>(x, w, offsets)",
        x=normal("1, 64, n=14, w=28"),
        w=weights(64, 64, 3, 3),
        offsets=normal("1, 18, n=14, w=28"),
        opset=22,
    ),
    case(
        "ConvInteger",
        f"ConvInteger<{_SAME}>(x, w, zero)",
        x=integers("1, 64, n=28, w=28", 256, "u1"),
        w=weights(64, 64, 3, 3, dtype="u1"),
        zero=_ZERO,
    ),
    case(
        "QLinearConv",
        f"QLinearConv<{_SAME}>(x, step, zero, w, step, signed_zero, wide, zero)",
        x=integers("1, 64, n=28, w=56", 256, "u1"),
        w=weights(64, 64, 3, 3, dtype="i1"),
        step=_STEP,
        wide=np.float32(4),
        zero=_ZERO,
        signed_zero=_SIGNED_ZERO,
        tolerance=0.01,
    ),
    _pool("MaxPool", "3x3", "1, 64, n=112, w=112", f"kernel_shape=[3,3], strides=[2,2], {_SAME}"),
    _pool("MaxPool", "5x5", "1, 256, n=20, w=20", "kernel_shape = [5, 5], pads = [2, 2, 2, 2]"),
    _pool("MaxPool", "with indices", "1, 64, n=56, w=56", _HALVING, outputs=2),
    _pool("MaxPool", "1-D", "1, 128, n=2000", "kernel_shape = [3], strides = [3]"),
    _pool("MaxPool", "3-D", "1, 32, n=8, 56, 56", "kernel_shape = [2, 2, 2], strides = [2, 2, 2]"),
    _pool("AveragePool", "2x2", "1, 128, n=56, w=56", _HALVING),
    _pool("AveragePool", "3x3", "1, 192, n=35, w=35", f"kernel_shape = [3, 3], {_SAME}"),
    _pool("LpPool", "", "1, 64, n=56, w=56", _HALVING),
    case("MatMul by weights", "MatMul(x, w)", x=normal("n=64, 768"), w=weights(768, 768)),
    case("MatMul of one row", "MatMul(x, w)", x=normal("n=1, 2048"), w=weights(2048, 1000)),
    case(
        "MatMul of heads", "MatMul(a, b)", a=normal("n=12, m=128, 64"), b=normal("n=12, 64, m=128")
    ),
    case("MatMul of 3x3s", "MatMul(a, b)", a=normal("n=10000, 3, 3"), b=normal("n=10000, 3, 3")),
    case("MatMul by a vector", "MatMul(a, b)", a=normal("n=2000, 384"), b=normal("384, 1")),
    case("MatMul in f64", "MatMul(a, b)", a=normal("n=64, 256", "f8"), b=normal("256, 256", "f8")),
    case("Gemm transposed", "Gemm<transB=1>(a, b)", a=normal("8, 384"), b=normal("n=1000, 384")),
    case(
        "MatMulInteger",
        "MatMulInteger(x, w, zero)",
        x=integers("n=128, 768", 256, "u1"),
        w=weights(768, 768, dtype="i1"),
        zero=_ZERO,
    ),
    case(
        "MatMulNBits",
        "com.microsoft.MatMulNBits<K=2048, N=2048, bits=4, block_size=32, accuracy_level=4>"
        "(x, w, s)",
        x=normal("n=1, 2048"),
        w=weights(2048, 64, 16, dtype="u1"),
        s=weights(2048 * 64),
        tolerance=0.02,
    ),
    _einsum("bhqd,bhkd->bhqk", "n=1, 12, m=128, 64", "n=1, 12, m=128, 64"),
    _einsum("bqc,bchw->bqhw", "1, 100, 128", "1, 128, n=32, w=64"),
    _einsum("bhwc,hkc->bhwk", "n=12, 14, 14, 64", "14, 14, 64"),
    _einsum("bd,bd->b", "n=1000, 384", "n=1000, 384"),
    _einsum("i,j->ij", "n=2048", "64"),
    _attention("Attention"),
    _attention("Attention causal", "<is_causal = 1>"),
    _recurrent("LSTM", 4, 1),
    _recurrent("LSTM", 4, 8, "bidirectional"),
    _recurrent("GRU", 3, 1),
    _recurrent("RNN", 1, 1),
    case(
        "Scan of products",
        "Scan<num_scan_inputs = 1, body = step (float[1, 256] h, float[1, 256] row) => "
        "(float[1, 256] next) { p = MatMul(h, w) s = Add(p, row) next = Tanh(s) }>(first, x)",
        first=np.zeros((1, 256), "f4"),
        x=normal("n=100, 1, 256"),
        w=weights(256, 256),
    ),
    case("Det", "Det(x)", x=uniform("n=2000, 3, 3")),
]
