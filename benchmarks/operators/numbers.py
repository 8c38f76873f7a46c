"""Cases that compute on each element, or along an axis."""

import numpy as np

from benchmarks.operators.case import (
    case,
    integers,
    mask,
    n_log_n,
    normal,
    uniform,
    weights,
)

TOKENS, IMAGE, LOGITS = "1, n=256, 768", "1, 64, n=56, w=56", "n=4, 32000"
_STEP, _ZERO = np.float32(0.05), np.uint8(128)

_OF_ANY = """Abs Asinh Atan Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish IsNaN
    LeakyRelu Mish Relu Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Tan Tanh"""
_OF_FRACTIONS = "Acos Asin Atanh Log Reciprocal Sqrt"


def _of(name, node, shape, **more):
    return case(name, node, x=normal(shape), **more)


def _reduce(operator, name, shape, *axes, x=normal):
    return case(f"{operator} {name}", f"{operator}(x, axes)", x=x(shape), axes=list(axes))


def _cast(name, x, to):
    return case(f"Cast {name}", f"Cast<to = {to}>(x)", x=x)


def _scaled(name, node, shape, channels, **more):
    return _of(name, node, shape, gain=weights(channels), bias=weights(channels), **more)


CASES = [
    *(_of(name, f"{name}(x)", TOKENS) for name in _OF_ANY.split()),
    *(case(name, f"{name}(x)", x=uniform(TOKENS, 0.01, 0.99)) for name in _OF_FRACTIONS.split()),
    _of("Gelu by tanh", 'Gelu<approximate = "tanh">(x)', TOKENS),
    _of("Clip", "Clip(x, low, high)", IMAGE, low=np.float32(0), high=np.float32(6)),
    _of("PRelu", "PRelu(x, slope)", IMAGE, slope=weights(64, 1, 1)),
    _of("Add", "Add(x, z)", TOKENS, z=normal(TOKENS)),
    _of("Add a row", "Add(x, z)", TOKENS, z=normal("768")),
    _of("Add to small planes", "Add(x, z)", "n=2, 2048, h=7, w=7", z=normal("2048, 1, 1")),
    _of("Sub from pixels", "Sub(x, z)", "1, n=224, w=224, 3", z=normal("3")),
    _of("Sub all pairs", "Sub(x, z)", "n=300, 1, 2", z=normal("1, m=300, 2")),
    _of("Mul by channel", "Mul(x, z)", IMAGE, z=normal("1, 64, 1, 1")),
    _of("Div by a column", "Div(x, z)", TOKENS, z=uniform("1, n=256, 1", 1, 2)),
    _of("Pow of 2", "Pow(x, z)", TOKENS, z=np.float32(2)),
    case("Pow", "Pow(x, z)", x=uniform(TOKENS), z=np.float32(0.3)),
    _of("Max", "Max(x, z)", TOKENS, z=normal(TOKENS)),
    _of("Less", "Less(x, z)", TOKENS, z=normal(TOKENS)),
    _of("Mod of floats", "Mod<fmod = 1>(x, z)", TOKENS, z=np.float32(0.7)),
    case("Mod of i64", "Mod(x, z)", x=integers("n=100000", 10**6), z=np.int64(80)),
    case("Div of i64", "Div(x, z)", x=integers("n=100000", 10**6), z=integers("1", 99, start=2)),
    case("And", "And(x, z)", x=mask("n=1024, 1024"), z=mask("n=1024, 1024")),
    _of("Where", "Where(keep, x, z)", "n=12, m=128, m=128", keep=mask("m=128, m=128"), z=_STEP),
    case("Add in f16", "Add(x, z)", x=normal(TOKENS, "f2"), z=normal(TOKENS, "f2"), tolerance=1e-3),
    _cast("f32 to f16", normal(TOKENS), 10),
    _cast("f16 to f32", normal(TOKENS, "f2"), 1),
    _cast("u8 to f32", integers("1, n=320, w=640, 3", 256, "u1"), 1),
    _cast("f32 to u8", uniform("1, n=320, w=640, 3", 0, 255), 2),
    _cast("f32 to i64", uniform(TOKENS, 0, 1000), 7),
    _cast("i64 to f32", integers(TOKENS, 1000), 1),
    _cast("bool to f32", mask(TOKENS), 1),
    _of("QuantizeLinear", "QuantizeLinear(x, s, z)", "n=1024, 768", s=_STEP, z=_ZERO),
    _of(
        "QuantizeLinear by channel",
        "QuantizeLinear(x, s)",
        IMAGE,
        s=np.linspace(0.01, 0.1, 64, dtype="f4"),
    ),
    case(
        "DequantizeLinear",
        "DequantizeLinear(x, s, z)",
        x=integers("n=1024, 768", 256, "u1"),
        s=_STEP,
        z=_ZERO,
    ),
    case(
        "DequantizeLinear by block",
        "DequantizeLinear<block_size = 32>(x, s)",
        x=integers("n=256, 768", 128, "i1"),
        s=uniform("n=256, 24"),
    ),
    _of("DynamicQuantizeLinear", "DynamicQuantizeLinear(x)", TOKENS, outputs=3, tolerance=0.005),
    case(
        "QLinearAdd",
        "com.microsoft.QLinearAdd(a, s, z, b, s, z, s, z)",
        a=integers("1, 256, n=56, w=56", 256, "u1"),
        b=integers("1, 256, n=56, w=56", 256, "u1"),
        s=_STEP,
        z=_ZERO,
        tolerance=0.005,
    ),
    _reduce("ReduceSum", "of rows", "n=1024, 768", 1),
    _reduce("ReduceSum", "of columns", "n=1024, 768", 0),
    _reduce("ReduceSum", "of wide columns", "16, n=50000", 0),
    _reduce("ReduceSum", "of narrow columns", "n=100000, 3", 0),
    _reduce("ReduceSum", "of short rows", "n=100000, 4", 1),
    _reduce("ReduceSum", "of all", "n=1024, 768", 0, 1),
    _reduce("ReduceMean", "of tokens", "n=8, m=128, 384", 1),
    _reduce("ReduceMean", "of channels", IMAGE, 1),
    _reduce("ReduceMean", "of a batch by channel", "n=8, 64, h=28, w=28", 0, 2, 3),
    _reduce("ReduceMax", "of rows", "1, n=8400, 80", 2),
    _reduce("ReduceMax", "of columns", "1, 80, n=8400", 1),
    _reduce("ReduceMin", "of all", "n=1024, 768", 0, 1),
    _reduce("ReduceL2", "of rows", TOKENS, 2),
    _reduce("ReduceLogSumExp", "of rows", LOGITS, 1),
    _reduce("ReduceProd", "of short rows", "n=50000, 2", 1),
    _of("GlobalAveragePool 7x7", "GlobalAveragePool(x)", "n=2, 2048, h=7, w=7"),
    _of("GlobalAveragePool", "GlobalAveragePool(x)", "1, 96, n=56, w=56"),
    _of("GlobalMaxPool", "GlobalMaxPool(x)", "1, 96, n=56, w=56"),
    _of("ArgMax of logits", "ArgMax<axis = 1>(x)", LOGITS),
    _of("ArgMax of rows", "ArgMax<axis = 2>(x)", "1, n=8400, 80"),
    _of("ArgMax of channels", "ArgMax<axis = 1>(x)", "1, 21, n=128, w=256"),
    _of("ArgMin of short rows", "ArgMin<axis = 1>(x)", "n=50000, 4"),
    _of("Hardmax", "Hardmax(x)", "n=1000, 80"),
    _of("CumSum of rows", "CumSum(x, axis)", "n=256, 1024", axis=np.int64(1)),
    _of("CumSum of columns", "CumSum(x, axis)", "1, n=256, 768", axis=np.int64(1)),
    _of("CumSum of narrow columns", "CumSum(x, axis)", "1, n=20000, 9", axis=np.int64(1)),
    case("CumSum of i64", "CumSum(x, axis)", x=integers("n=100000", 2), axis=np.int64(0)),
    _of("Softmax of scores", "Softmax(x)", "n=12, m=128, m=128"),
    _of("Softmax of logits", "Softmax(x)", LOGITS),
    _of("Softmax of short rows", "Softmax(x)", "n=20000, 2"),
    _of("Softmax of channels", "Softmax<axis = 1>(x)", "1, 21, n=64, w=128"),
    _of("Softmax of bins", "Softmax<axis = 1>(x)", "1, 16, 4, n=2100"),
    _of("LogSoftmax", "LogSoftmax(x)", LOGITS),
    case(
        "SoftmaxCrossEntropyLoss",
        "SoftmaxCrossEntropyLoss(x, labels)",
        x=normal("n=128, 1000"),
        labels=integers("n=128", 1000),
    ),
    _scaled("LayerNormalization", "LayerNormalization(x, gain, bias)", TOKENS, 768),
    _scaled("LayerNormalization narrow", "LayerNormalization(x, gain, bias)", "n=3136, 96", 96),
    _of("RMSNormalization", "RMSNormalization(x, gain)", TOKENS, gain=weights(768), opset=23),
    _scaled("InstanceNormalization", "InstanceNormalization(x, gain, bias)", IMAGE, 64),
    _scaled("GroupNormalization", "GroupNormalization<num_groups=8>(x, gain, bias)", IMAGE, 64),
    _scaled(
        "BatchNormalization",
        "BatchNormalization(x, gain, bias, bias, variance)",
        IMAGE,
        64,
        variance=np.ones(64, "f4"),
    ),
    _scaled(
        "SkipLayerNormalization",
        "com.microsoft.SkipLayerNormalization(x, skip, gain, bias)",
        TOKENS,
        768,
        skip=normal(TOKENS),
    ),
    _of("LpNormalization", "LpNormalization<axis = 1>(x)", IMAGE),
    _of("MeanVarianceNormalization", "MeanVarianceNormalization(x)", IMAGE),
    _of("LRN", "LRN<size = 5>(x)", IMAGE),
    _of(
        "RotaryEmbedding",
        "RotaryEmbedding(x, cosines, sines)",
        "1, 12, n=256, 64",
        cosines=normal("1, n=256, 32"),
        sines=normal("1, n=256, 32"),
        opset=23,
    ),
    _of("DFT of frames", "DFT<onesided = 1>(x)", "n=100, 512, 1"),
    _of("DFT inverse", "DFT<inverse = 1>(x)", "n=50, 400, 2", tolerance=1e-3),
    _of("DFT of a signal", "DFT(x)", "1, n=512, 2", cost=n_log_n, tolerance=1e-3),
    _of(
        "STFT",
        "STFT(x, hop, window)",
        "1, n=16000, 1",
        hop=np.int64(160),
        window=np.hanning(512).astype("f4"),
    ),
]
