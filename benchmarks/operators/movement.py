"""Cases that move, choose, order or interpolate elements."""

from benchmarks.operators.case import (
    boxes,
    case,
    distinct,
    floats,
    integers,
    mask,
    n_log_n,
    normal,
    uniform,
    weights,
)
from benchmarks.operators.numbers import IMAGE, LOGITS, TOKENS


def _of(name, node, shape, **more):
    return case(name, node, x=normal(shape), **more)


def _transpose(name, x, order):
    return case(f"Transpose {name}", f"Transpose<perm = {order}>(x)", x=x)


def _slice(name, shape, start, end, axis, step=1):
    bounds = {"starts": [start], "ends": [end], "axes": [axis], "steps": [step]}
    return _of(f"Slice {name}", "Slice(x, starts, ends, axes, steps)", shape, **bounds)


def _pad(mode, shape, pads, name=""):
    return _of(f"Pad {mode}{name}", f'Pad<mode = "{mode}">(x, pads)', shape, pads=pads)


def _resize(name, mode, shape, *scales, more=""):
    node = f'Resize<mode = "{mode}"{more}>(x, "", scales)'
    return _of(f"Resize {mode} {name}", node, shape, scales=floats(*scales), tolerance=1e-3)


def _top(name, x, k, **more):
    return case(f"TopK {name}", "TopK(x, k)", x=x, k=[k], outputs=2, **more)


def _suppression(name, count, classes, most, least_score):
    return case(
        f"NonMaxSuppression {name}",
        "NonMaxSuppression(corners, scores, most, overlap, least)",
        corners=boxes(f"1, n={count}, 4", 640, 200),
        scores=uniform(f"1, {classes}, n={count}"),
        most=[most],
        overlap=floats(0.5),
        least=floats(least_score),
        cost=n_log_n,
    )


def _regions(name, ratio):
    return _of(
        name,
        f"RoiAlign<output_height = 7, output_width = 7, sampling_ratio = {ratio}>(x, rois, images)",
        "1, 256, h=50, w=50",
        rois=boxes("n=30, 4", 50, 25),
        images=integers("n=30", 1),
    )


def _grid(name, x, points, attributes=""):
    node = f"GridSample{attributes}(x, grid)"
    return _of(f"GridSample {name}", node, x, grid=uniform(points, -1.05, 1.05), tolerance=1e-3)


_END = 2**62

CASES = [
    _transpose("of a matrix", normal("n=512, m=768"), [1, 0]),
    _transpose("to channels last", normal(IMAGE), [0, 2, 3, 1]),
    _transpose("to channels first", normal("1, n=56, w=56, 64"), [0, 3, 1, 2]),
    _transpose("of pixels", normal("1, n=224, w=224, 3"), [0, 3, 1, 2]),
    _transpose("to pixels", normal("1, 3, n=224, w=224"), [0, 2, 3, 1]),
    _transpose("of u8 pixels", integers("1, n=320, w=640, 3", 256, "u1"), [0, 3, 1, 2]),
    _transpose("of f16", normal("n=512, m=768", "f2"), [1, 0]),
    _transpose("of heads", normal("1, n=256, 12, 64"), [0, 2, 1, 3]),
    _transpose("of keys", normal("1, n=256, 12, 64"), [0, 2, 3, 1]),
    _transpose("of shuffled channels", normal("1, 2, 58, n=28, w=28"), [0, 2, 1, 3, 4]),
    _of("DepthToSpace", 'DepthToSpace<blocksize = 2, mode = "CRD">(x)', IMAGE),
    _of("SpaceToDepth", "SpaceToDepth<blocksize = 2>(x)", IMAGE),
    _of("Concat of channels", "Concat<axis = 1>(x, z)", IMAGE, z=normal(IMAGE)),
    _of("Concat to a cache", "Concat<axis=2>(x, z)", "1, 8, n=512, 64", z=normal("1, 8, 1, 64")),
    _of("Concat of columns", "Concat<axis = 1>(x, z)", "n=25000, 2", z=normal("n=25000, 2")),
    _of("Split of channels", "Split<axis = 1, num_outputs = 2>(x)", IMAGE, outputs=2),
    _of("Split of rows", "Split<axis = 2, num_outputs = 3>(x)", TOKENS, outputs=3),
    _of("Split of columns", "Split<axis = 1, num_outputs = 4>(x)", "n=25000, 4", outputs=4),
    _slice("of rows", "n=1024, 768", 0, 384, 1),
    _slice("of boxes", "1, n=25200, 85", 0, 4, 2),
    _slice("with a step", IMAGE, 0, _END, 3, 2),
    _slice("backward", TOKENS, -1, -_END, 2, -1),
    _pad("constant", IMAGE, [0, 0, 1, 1] * 2),
    _pad("constant", "1, n=224, w=224, 3", [0, 3, 3, 0] * 2, " of pixels"),
    _pad("reflect", IMAGE, [0, 0, 1, 1] * 2),
    _pad("edge", "1, 80, n=3000", [0, 0, 4] * 2),
    _of("Tile", "Tile(x, repeats)", "n=64, 256", repeats=[4, 4]),
    _of("Tile of short rows", "Tile(x, repeats)", "n=20000, 2", repeats=[1, 4]),
    _of("Expand", "Expand(x, to)", "1, 2, 1, n=512, 64", to=[1, 1, 4, 1, 1]),
    _of("Trilu", "Trilu(x)", "n=512, m=512"),
    case(
        "OneHot",
        "OneHot(x, depth, values)",
        x=integers("n=2000", 80),
        depth=[80],
        values=floats(0, 1),
    ),
    case("Gather of embeddings", "Gather(w, at)", w=weights(8000, 768), at=integers("n=256", 8000)),
    _of("Gather of columns", "Gather<axis = 1>(x, at)", "n=256, 768", at=integers("m=384", 768)),
    _of("Gather of boxes", "Gather(x, at)", "n=25000, 4", at=integers("n=25000", "n")),
    _of("Gather of elements", "Gather(x, at)", "1000", at=integers("n=100000", 1000)),
    _of(
        "GatherElements",
        "GatherElements<axis=1>(x, at)",
        "n=256, 512",
        at=integers("n=256, 256", 512),
    ),
    _of("GatherND of rows", "GatherND(x, at)", "64, 64, 256", at=integers("n=1000, 2", 64)),
    _of("GatherND of elements", "GatherND(x, at)", "256, 256", at=integers("n=50000, 2", 256)),
    _of(
        "ScatterElements",
        "ScatterElements<axis = 1>(x, at, new)",
        "n=256, 768",
        at=integers("n=256, 1", 768),
        new=normal("n=256, 1"),
    ),
    _of(
        "ScatterElements adding",
        'ScatterElements<reduction = "add">(x, at, new)',
        "1000, 64",
        at=integers("n=2000, 64", 1000),
        new=normal("n=2000, 64"),
    ),
    _of(
        "ScatterND of rows",
        "ScatterND(x, at, new)",
        "n=1024, 768",
        at=distinct("64, 1"),
        new=normal("64, 768"),
    ),
    _of(
        "ScatterND of elements",
        "ScatterND(x, at, new)",
        "n=50000",
        at=distinct("n=50000, 1"),
        new=normal("n=50000"),
    ),
    _of(
        "TensorScatter",
        "TensorScatter(x, new, at)",
        "1, 8, n=512, 64",
        new=normal("1, 8, 1, 64"),
        at=integers("1", "n"),
        opset=24,
    ),
    _of("ReverseSequence", "ReverseSequence(x, ends)", "n=100, 8, 256", ends=integers("8", "n")),
    _of(
        "Col2Im",
        "Col2Im<pads = [1, 1, 1, 1]>(x, image, block)",
        "n=1, 288, 784",
        image=[28, 28],
        block=[3, 3],
    ),
    case("NonZero", "NonZero(x)", x=mask("n=256, w=512")),
    case("NonZero of few", "NonZero(x)", x=mask("n=8400, 80", 0.001)),
    _of("Compress", "Compress(x, keep)", "n=100000", keep=mask("n=100000")),
    _of("Compress of rows", "Compress<axis = 0>(x, keep)", "n=8400, 84", keep=mask("n=8400")),
    case("Unique", "Unique(x)", x=integers("n=10000", "n"), outputs=4, cost=n_log_n),
    case("Unique of few", "Unique(x)", x=integers("n=10000", 20), cost=n_log_n),
    _top("1 of logits", normal(LOGITS), 1),
    _top("50 of logits", normal("1, n=128000"), 50),
    _top("300 of boxes", normal("1, n=24000"), 300),
    _top("5 of classes", normal("n=64, 1000"), 5),
    _top("2 of experts", normal("n=4096, 8"), 2),
    _top("8 of experts", normal("n=512, 64"), 8),
    _top("20 of neighbours", normal("n=256, 1024"), 20),
    _top("of i64", integers("1, n=50000", 10**12), 100),
    _top("sorting rows", normal("n=64, 256"), 256),
    _top("sorting a long row", normal("n=1, 32000"), 32000),
    _suppression("of one class", 1000, 1, 300, 0),
    _suppression("of many classes", 2000, 80, 100, 0.99),
    _suppression("of few from many", 8400, 1, 100, 0.25),
    _resize("x2", "nearest", IMAGE, 1, 1, 2, 2),
    _resize("x2", "linear", IMAGE, 1, 1, 2, 2),
    _resize("x8 of classes", "linear", "1, 21, n=16, w=32", 1, 1, 8, 8),
    _resize("of a photograph", "linear", "1, 3, n=480, w=640", 1, 1, 0.35, 0.35),
    _resize("of pixels", "linear", "1, n=120, w=160, 3", 1, 2, 2, 1),
    _resize("1-D", "linear", "1, 80, n=500", 1, 1, 4),
    _resize("3-D", "linear", "1, 8, n=8, 24, 24", 1, 1, 2, 2, 2),
    _resize("antialiased", "linear", "1, 3, n=240, w=320", 1, 1, 0.4, 0.4, more=", antialias = 1"),
    _resize("x2", "cubic", "1, 3, n=64, w=128", 1, 1, 2, 2),
    _grid("of an image", "1, 3, h=256, w=256", "1, n=128, m=256, 2"),
    _grid("of features", "8, 32, h=40, w=40", "8, n=300, 4, 2"),
    _grid("of costs", "n=512, 1, h=24, w=32", "n=512, 9, 9, 2"),
    _grid("nearest", "1, 3, h=256, w=256", "1, n=128, m=256, 2", '<mode = "nearest">'),
    _regions("RoiAlign", 2),
    _regions("RoiAlign adaptive", 0),
]
